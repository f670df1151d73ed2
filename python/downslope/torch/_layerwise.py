"""The classes that look at a whole tensor before they move an entry."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope.torch import _namesakes
from downslope.torch._base import Fused
from downslope.torch._namesakes import TorchMuon


class Adafactor(Fused, torch.optim.Adafactor):
    """torch.optim.Adafactor, with its arguments.

    `downslope.Adafactor` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Adafactor([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9900, 1.0100])
    """

    _rule, _marks = RULES["Adafactor"], ("beta2_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class Muon(Fused, TorchMuon):
    """torch.optim.Muon, with its arguments. It uses bfloat16 only where the CPU has it.

    `downslope.Muon` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.zeros(1, 2, requires_grad=True)
        >>> w.grad = torch.tensor([[3.0, 0.0]])
        >>> dt.Muon([w], lr=0.1).step()
        >>> w.detach().round(decimals=2)
        tensor([[-0.0700,  0.0000]])
    """

    _rule, _marks = RULES["Muon"], ("ns_steps",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)
        _namesakes.check_parameters(self)


class LAMB(Fused):
    """LAMB, with the arguments of `downslope.LAMB`, which has the formula and its source.

    `weight_decay` joins the direction before it is scaled. `downslope.torch` lists the rest.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.LAMB([w], lr=0.1).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9000, 1.1000])
    """

    _rule, _marks = RULES["LAMB"], ("betas",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)
