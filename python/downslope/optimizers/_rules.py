"""The optimizers of the SGD and AdaGrad families. Each is an entry of the registry of rules."""

from typing import Unpack

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import LearningRate, SharedKeywords
from downslope.optimizers._base import Optimizer, Params


class SGD(Optimizer):
    """Gradient descent, with optional momentum: b = μb + (1 - dampening)·g, then w -= ηb.

    Equal to torch.optim.SGD. Polyak, 1964; Sutskever et al., 2013.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        momentum: μ.
        dampening: As above. The first step is not dampened.
        nesterov: Step by w -= η(g + μb). The array then holds the look-ahead point.
        lr_in_velocity: Take the textbook form v = μv - ηg, w += v, which differs once η varies.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.SGD(w, lr=0.1).step([1, -2])
        >>> w.round(3)
        array([0.9, 1.2])
    """

    _rule = RULES["SGD"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        lr_in_velocity: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class ASGD(Optimizer):
    """Averaged SGD: w = (1 - λη)w - ηg, with η = lr / (1 + λ·lr·t)^α.

    `averaged` is the mean of the iterates after step t0, and until then the last one. Equal to
    torch.optim.ASGD, where a change of lr takes effect one step late. Polyak and Juditsky, 1992.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The first rate, as a number or a schedule.
        lambd, alpha: λ and α.
        t0: The step after which averaging starts.
        **shared: See `Optimizer`. It refuses `state_dtype`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.ASGD(w).step([1, -2])
        >>> w.round(3)
        array([0.99, 1.02])
    """

    _rule = RULES["ASGD"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class AdaGrad(Optimizer):
    """r += g², then w -= ηg / (√r + ε), with η = lr / (1 + t·lr_decay).

    Equal to torch.optim.Adagrad. Duchi et al., 2011.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr, lr_decay, eps: As above. lr is a number or a schedule.
        initial_accumulator_value: The first r.
        eps_inside_sqrt: Divide by √(r + ε) instead, as Optax does.
        rowwise: Keep one r for each row of a C-ordered table, which adds the mean of the row's g².
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.AdaGrad(w).step([1, -2])
        >>> w.round(3)
        array([0.99, 1.01])
    """

    _rule = RULES["AdaGrad"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        eps_inside_sqrt: bool = False,
        rowwise: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class RMSProp(Optimizer):
    """r = αr + (1 - α)g², then w -= ηg / (√r + ε).

    Equal to torch.optim.RMSprop. Tieleman and Hinton, 2012.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        alpha, eps: α and ε.
        momentum: Pass the quotient through a buffer that decays by this factor.
        centered: Subtract the squared running mean of g from r.
        eps_inside_sqrt: Divide by √(r + ε) instead, as Optax does.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.RMSProp(w).step([1, -2])
        >>> w.round(3)
        array([0.9, 1.1])
    """

    _rule = RULES["RMSProp"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class Adadelta(Optimizer):
    """r = ρr + (1 - ρ)g², d = g·√(u + ε) / √(r + ε), u = ρu + (1 - ρ)d², then w -= ηd.

    Equal to torch.optim.Adadelta. Zeiler, 2012.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        rho, eps: ρ and ε. The first steps are about √(ε / (1 - ρ)) long.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Adadelta(w).step([1, -2])
        >>> w.round(3)
        array([0.997, 1.003])
    """

    _rule = RULES["Adadelta"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class Rprop(Optimizer):
    """Each entry moves against the sign of its gradient, by a step size of its own.

    The size grows while the sign holds. When the sign turns, the size shrinks and the entry sits
    out one step. It suits exact gradients, not minibatches. Equal to torch.optim.Rprop. Riedmiller
    and Braun, 1993.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The first step size.
        etas: The factors by which a size shrinks and grows.
        step_sizes: The least and the greatest size.
        **shared: See `Optimizer`. It refuses `l1`, and any set but a box.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Rprop(w).step([1, -2])
        >>> w.round(3)
        array([0.99, 1.01])
    """

    _rule = RULES["Rprop"]

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)
