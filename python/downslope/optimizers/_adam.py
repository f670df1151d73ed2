"""The optimizers of the Adam family. Each is an entry of the registry of rules."""

from typing import Unpack

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import LearningRate, SharedKeywords
from downslope.optimizers._base import Optimizer, Params


class Adam(Optimizer):
    """s = β₁s + (1 - β₁)g, r = β₂r + (1 - β₂)g², then w -= ηŝ / (√r̂ + ε).

    A hat divides by 1 - βᵗ. Equal to torch.optim.Adam. Kingma and Ba, 2015.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: (β₁, β₂) and ε.
        amsgrad: Divide by the largest r so far.
        eps_inside_sqrt: Divide by √(r̂ + ε) instead.
        cautious: Entries whose step disagrees in sign with the gradient stay still. The others'
            steps are divided by their share of the array. Liang et al., 2024.
        clip_update: Divide an array's η by max(1, RMS(g / √r̂) / clip_update), as StableAdamW does
            with 1. Wortsman et al., 2023.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Adam(w).step([1, -2])
        >>> w.round(3)
        array([0.999, 1.001])
    """

    _rule = RULES["Adam"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        eps_inside_sqrt: bool = False,
        cautious: bool = False,
        clip_update: float | None = None,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class AdamW(Adam):
    """Adam with decoupled decay: w *= 1 - η·weight_decay first.

    Equal to torch.optim.AdamW. Loshchilov and Hutter, 2019. It has the arguments of `Adam`, and
    `weight_decay` defaults to 0.01.

    Args:
        params, lr, betas, eps, amsgrad, eps_inside_sqrt, cautious, clip_update: As for `Adam`.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.AdamW(w, lr=0.1).step([1, -2])
        >>> w.round(3)
        array([0.899, 1.099])
    """

    _rule = RULES["AdamW"]


class Adamax(Optimizer):
    """Adam with u = max(β₂u, |g| + ε) in place of √r̂ + ε.

    Equal to torch.optim.Adamax. Kingma and Ba, 2015.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: (β₁, β₂) and ε.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Adamax(w).step([1, -2])
        >>> w.round(3)
        array([0.998, 1.002])
    """

    _rule = RULES["Adamax"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class NAdam(Optimizer):
    """Adam with Nesterov momentum, which rises as μₜ = β₁(1 - ½·0.96^(tψ)).

    Equal to torch.optim.NAdam. Dozat, 2016.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: As for `Adam`.
        momentum_decay: ψ.
        decoupled_weight_decay: Take `weight_decay` from the weights, as AdamW does.
        eps_inside_sqrt: Add ε inside the root instead.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.NAdam(w).step([1, -2])
        >>> w.round(3)
        array([0.998, 1.002])
    """

    _rule = RULES["NAdam"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class RAdam(Optimizer):
    """Rectified Adam, which warms itself up while its second moment rests on few gradients.

    Its first few steps are w -= ηŝ. Equal to torch.optim.RAdam. Liu et al., 2020.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: As for `Adam`.
        decoupled_weight_decay: Take `weight_decay` from the weights, as AdamW does.
        eps_inside_sqrt: Add ε inside the root instead.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.RAdam(w).step([1, -2])
        >>> w.round(3)
        array([0.999, 1.002])
    """

    _rule = RULES["RAdam"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        decoupled_weight_decay: bool = False,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class Lion(Optimizer):
    """w -= η·sign(β₁s + (1 - β₁)g), then s = β₂s + (1 - β₂)g. It has half of Adam's state.

    Equal to Optax's `lion`. Chen et al., 2023.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule. Take a third to a tenth of Adam's.
        betas: (β₁, β₂).
        cautious: As for `Adam`.
        **shared: See `Optimizer`. `weight_decay` is taken from the weights, as in AdamW.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Lion(w, lr=0.01).step([1, -2])
        >>> w.round(3)
        array([0.99, 1.01])
    """

    _rule = RULES["Lion"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        cautious: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)
