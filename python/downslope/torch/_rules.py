"""torch.optim's classes, with their signatures.

Each also takes clip_norm, clip_value, l1, project, average, track, state_dtype, on_nonfinite and
eps_inside_sqrt, as `downslope.Optimizer` describes them. A parameter group may set any of them but
clip_norm, track and on_nonfinite, which here defaults to "propagate". `foreach`, `fused` and
`capturable` change nothing.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine.rules import RULES, Rule
from downslope.torch._base import Optimizer


def _own(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "shared")}


class SGD(Optimizer):
    """torch.optim.SGD, as one sweep over all parameters."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None:
        Optimizer.__init__(self, params, _own(locals()), shared)

    _rule, _marks = RULES["SGD"], ("dampening",)


class Adagrad(Optimizer):
    """torch.optim.Adagrad. Its state appears with the first gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None:
        Optimizer.__init__(self, params, _own(locals()), shared)

    _rule, _marks = RULES["AdaGrad"], ("lr_decay",)

    def share_memory(self) -> None:
        """Put the state in shared memory, for processes that train one model together."""
        self._share_memory()


class RMSprop(Optimizer):
    """torch.optim.RMSprop. It takes sparse gradients too."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None:
        Optimizer.__init__(self, params, _own(locals()), shared)

    _rule, _marks = RULES["RMSProp"], ("alpha",)


class Adam(Optimizer):
    """torch.optim.Adam. A sparse gradient moves its own rows alone, as in SparseAdam."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Any,
    ) -> None:
        Optimizer.__init__(self, params, _own(locals()), shared)

    _marks = ("betas",)

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return RULES["AdamW" if keywords["decoupled_weight_decay"] else "Adam"]


class AdamW(Adam):
    """torch.optim.AdamW."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Any,
    ) -> None:
        Optimizer.__init__(self, params, _own(locals()) | {"decoupled_weight_decay": True}, shared)

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return RULES["AdamW"]
