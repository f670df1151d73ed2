"""The optimizers that look at a whole array before they move an entry."""

from typing import Unpack

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import LearningRate, SharedKeywords
from downslope.optimizers._base import Optimizer, Params


class Adafactor(Optimizer):
    """A second moment that is kept by row and by column, so a matrix has almost no state.

    With u = g / max(√r, ε₁), it takes w -= max(ε₂, RMS w)·min(η, 1/√t)·u / max(1, RMS u / d). The
    last two axes of an array are its rows and columns, and it must be in C order. Equal to
    torch.optim.Adafactor. Shazeer and Stern, 2018.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: η, the greatest step relative to the weights, as a number or a schedule.
        beta2_decay: Step t gives its g² the share t^beta2_decay of r.
        eps: (ε₁, ε₂). None stands for the precision of the dtype.
        d: The root mean square above which an update is scaled down.
        **shared: See `Optimizer`. `weight_decay` is taken from the weights, as in AdamW.

    Examples:
        >>> w = np.ones(2)
        >>> ds.Adafactor(w).step([1, -2])
        >>> w.round(3)
        array([0.99, 1.01])
    """

    _rule = RULES["Adafactor"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class LAMB(Optimizer):
    """Adam's direction, scaled for each array to the norm of its weights.

    With u = ŝ / (√r̂ + ε) + weight_decay·w, it takes w -= ηu·‖w‖ / ‖u‖, or ηu if either norm is
    zero. Equal to Optax's `lamb`. You et al., 2020.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: η, the length of a step relative to the weights, as a number or a schedule.
        betas, eps: As for `Adam`.
        **shared: See `Optimizer`.

    Examples:
        >>> w = np.ones(2)
        >>> ds.LAMB(w, lr=0.1).step([1, -2])
        >>> w.round(3)
        array([0.9, 1.1])
    """

    _rule = RULES["LAMB"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class Muon(Optimizer):
    """Momentum whose direction is orthogonalized by Newton-Schulz iterations. For matrices only.

    Equal to torch.optim.Muon, but for PyTorch's rounding to bfloat16. For a whole model, use
    `MuonAdamW`. Jordan et al., 2024.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        momentum: μ in b = μb + (1 - μ)g.
        nesterov: Orthogonalize μb + (1 - μ)g in place of b.
        ns_coefficients, ns_steps: Each of so many iterations maps a singular value x to ax + bx³ +
            cx⁵.
        eps: The least norm by which the direction is divided first.
        adjust_lr_fn: None or "original" multiplies η by √max(1, rows / columns), and
            "match_rms_adamw" by 0.2·√max(rows, columns).
        **shared: See `Optimizer`. `weight_decay` defaults to 0.1, and is taken from the weights. It
            refuses `l1`, and any set but a box.

    Examples:
        >>> w = np.zeros((1, 2))
        >>> ds.Muon(w, lr=0.1).step([[3, 0]])
        >>> w.round(3)
        array([[-0.07,  0.  ]])
    """

    _rule = RULES["Muon"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)
