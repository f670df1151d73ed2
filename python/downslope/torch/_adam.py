"""The classes of the Adam family, with PyTorch's signatures."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine.rule_parts import Rule, own_arguments
from downslope._engine.rules import RULES, SPARSE_ADAM
from downslope.torch import _namesakes
from downslope.torch._base import Fused


class Adam(Fused, torch.optim.Adam):
    """torch.optim.Adam, with its arguments. A sparse gradient moves its own rows alone.

    `downslope.Adam` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Adam([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9990, 1.0010])
    """

    _marks = ("betas",)
    _more_keywords = ("eps_inside_sqrt", "cautious", "clip_update")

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
        Fused.__init__(self, params, own_arguments(locals()), shared)

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return RULES["AdamW" if keywords["decoupled_weight_decay"] else "Adam"]


class AdamW(Adam, torch.optim.AdamW):
    """torch.optim.AdamW, with its arguments.

    `downslope.AdamW` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.AdamW([w], lr=0.1).step()
        >>> w.detach().round(decimals=3)
        tensor([0.8990, 1.0990])
    """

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
        Fused.__init__(
            self, params, own_arguments(locals()) | {"decoupled_weight_decay": True}, shared
        )

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return RULES["AdamW"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Adamax(Fused, torch.optim.Adamax):
    """torch.optim.Adamax, with its arguments.

    `downslope.Adamax` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Adamax([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9980, 1.0020])
    """

    _rule, _marks = RULES["Adamax"], ("betas",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class NAdam(Fused, torch.optim.NAdam):
    """torch.optim.NAdam, with its arguments.

    `downslope.NAdam` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.NAdam([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9980, 1.0020])
    """

    _rule, _marks = RULES["NAdam"], ("momentum_decay",)
    _more_keywords = ("eps_inside_sqrt",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class RAdam(Fused, torch.optim.RAdam):
    """torch.optim.RAdam, with its arguments.

    `downslope.RAdam` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.RAdam([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9990, 1.0020])
    """

    _rule, _marks = RULES["RAdam"], ("betas",)
    _more_keywords = ("eps_inside_sqrt",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class SparseAdam(Fused, torch.optim.SparseAdam):
    """torch.optim.SparseAdam, with its arguments. It adds ε before the bias correction.

    `downslope.Adam` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([0.0, -2.0]).to_sparse()
        >>> dt.SparseAdam([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([1.0000, 1.0010])
    """

    _rule, _marks, _has_plain_steps = SPARSE_ADAM, ("betas",), False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)
        _namesakes.check_parameters(self)

    def _check_gradients(self, params: Sequence[Tensor]) -> None:
        if not all(param.grad is None or param.grad.is_sparse for param in params):
            raise RuntimeError(
                "SparseAdam does not support dense gradients; use Adam, which takes both"
            )

    def _export(self, saved: dict[str, Any]) -> None:
        super()._export(saved)
        for key in (key for group in saved["param_groups"] for key in group["params"]):
            if "step" in (entries := saved["state"].get(key, {})):
                entries["step"] = int(entries["step"])


class Lion(Fused):
    """Lion, with the arguments of `downslope.Lion`, which has the formula and its source.

    `weight_decay` is taken from the weights. `downslope.torch` lists the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Lion([w], lr=0.01).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9900, 1.0100])
    """

    _rule, _marks = RULES["Lion"], ("betas",)
    _more_keywords = ("cautious",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)
