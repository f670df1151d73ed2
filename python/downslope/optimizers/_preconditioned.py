"""The optimizers that precondition each matrix with matrices, and so take fewer steps."""

from typing import Unpack

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import KeywordsBesidesDecay, LearningRate
from downslope.optimizers._base import Optimizer, Params


class SOAP(Optimizer):
    """Adam in the eigenbases of Shampoo's two factors, the running means of GGᵀ and of GᵀG.

    An array's first axis is its rows, and all the others are its columns. It must be in C order.
    Vectors take AdamW's step. Vyas et al., SOAP: Improving and stabilizing Shampoo using Adam,
    2024.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: As for `Adam`. β₂ also decays the factors.
        weight_decay: It is taken from the weights, as in AdamW.
        precondition_frequency: The steps between two refreshes of the bases.
        max_precond_dim: A longer side is not rotated. A side of n takes 2n² values of state.
        **shared: See `Optimizer`. It refuses `l1`, and any set but a box.

    Examples:
        >>> w = np.zeros((2, 2))
        >>> ds.SOAP(w, lr=0.1).step([[3, 4], [-8, 6]])
        >>> w.round(3)
        array([[-0.06, -0.08],
               [ 0.08, -0.06]])
    """

    _rule = RULES["SOAP"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 20,
        max_precond_dim: int = 1024,
        **shared: Unpack[KeywordsBesidesDecay],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)


class MuonAdamW(Optimizer):
    """Muon for matrices and convolutions, and AdamW for the rest, at one rate.

    Muon's step is scaled to the size of AdamW's (Liu et al., Muon is scalable for LLM training,
    2025), and orthogonalized with the coefficients of Amsel et al., The polar express, 2025. An
    array's first axis is its rows, and all the others are its columns.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas, eps: AdamW's.
        momentum: Muon's, which is Nesterov's.
        momentum_warmup: The momentum starts at three quarters of its value, and rises evenly over
            so many steps. With 0 it is constant.
        weight_decay: It is taken from the weights, as in AdamW.
        use_muon: False leaves matrices to AdamW too. Set that in `overrides` for embeddings and for
            the output layer. By default, so does a single row or column, and True includes those.
        **shared: See `Optimizer`. It refuses `l1`, and any set but a box.

    Examples:
        >>> params = {"hidden": np.zeros((2, 2)), "output": np.zeros((2, 2))}
        >>> opt = ds.MuonAdamW(params, lr=0.1, overrides={"output": {"use_muon": False}})
        >>> opt.step({"hidden": [[1, 1], [1, 1]], "output": [[1, 2], [3, -4]]})
        >>> params["output"].round(3)
        array([[-0.1, -0.1],
               [-0.1,  0.1]])
    """

    _rule = RULES["MuonAdamW"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        *,
        eps: float = 1e-8,
        momentum_warmup: int = 300,
        use_muon: bool | None = None,
        **shared: Unpack[KeywordsBesidesDecay],
    ) -> None:
        Optimizer.__init__(self, params, own_arguments(locals()), shared)
