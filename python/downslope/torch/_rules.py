"""The classes of the SGD and AdaGrad families, with PyTorch's signatures."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope.torch import _namesakes
from downslope.torch._adam import Adam as Adam
from downslope.torch._adam import AdamW as AdamW  # Pickles of format 1 look for them here.
from downslope.torch._base import Fused


class SGD(Fused, torch.optim.SGD):
    """torch.optim.SGD, with its arguments.

    `downslope.SGD` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.SGD([w], lr=0.1).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9000, 1.2000])
    """

    _rule, _marks = RULES["SGD"], ("dampening",)
    _more_keywords = ("eps_inside_sqrt",)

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
        Fused.__init__(self, params, own_arguments(locals()), shared)


class ASGD(Fused, torch.optim.ASGD):
    """torch.optim.ASGD, with its arguments. `averaged` reads its `ax`.

    `downslope.ASGD` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.ASGD([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9900, 1.0200])
    """

    _rule, _marks = RULES["ASGD"], ("lambd",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class Adagrad(Fused, torch.optim.Adagrad):
    """torch.optim.Adagrad, with its arguments. `rowwise=True` keeps one sum for each row.

    `downslope.AdaGrad` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Adagrad([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9900, 1.0100])
    """

    _rule, _marks = RULES["AdaGrad"], ("lr_decay",)
    _more_keywords = ("eps_inside_sqrt", "rowwise")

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
        Fused.__init__(self, params, own_arguments(locals()), shared)
        if not _namesakes.keywords_beyond(self):
            self._start_state()

    def _start_state(self) -> None:
        """At once, as in PyTorch. Under keywords of our own, it comes with the first gradient."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad and not param.is_meta and not _namesakes.obstacle_in(param):
                    self._start_sum(param, group, torch.promote_types(param.dtype, torch.float32))

    def _start_sum(self, param: Tensor, group: dict[str, Any], dtype: torch.dtype) -> None:
        first = group["initial_accumulator_value"]
        first = complex(first, first) if param.is_complex() else first
        total = torch.full_like(param, first, dtype=dtype)
        self.state[param].update(step=torch.zeros((), dtype=torch.float64), sum=total)

    def _step_as_namesake(self) -> None:
        """Older releases of PyTorch make Adagrad's state only in its constructor."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and not self.state.get(param):
                    self._start_sum(param, group, param.dtype)
        super()._step_as_namesake()

    def share_memory(self) -> None:
        """Put the state in shared memory, for processes that train one model together."""
        self._share_memory()


class RMSprop(Fused, torch.optim.RMSprop):
    """torch.optim.RMSprop, with its arguments. It takes sparse gradients too.

    `downslope.RMSProp` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.RMSprop([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9000, 1.1000])
    """

    _rule, _marks = RULES["RMSProp"], ("alpha",)
    _more_keywords = ("eps_inside_sqrt",)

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
        Fused.__init__(self, params, own_arguments(locals()), shared)


class Adadelta(Fused, torch.optim.Adadelta):
    """torch.optim.Adadelta, with its arguments.

    `downslope.Adadelta` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Adadelta([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9970, 1.0030])
    """

    _rule, _marks = RULES["Adadelta"], ("rho",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class Rprop(Fused, torch.optim.Rprop):
    """torch.optim.Rprop, with its arguments.

    `downslope.Rprop` has the formula and its source, and `downslope.torch` the other keywords.

    Examples:
        >>> w = torch.ones(2, requires_grad=True)
        >>> w.grad = torch.tensor([1.0, -2.0])
        >>> dt.Rprop([w]).step()
        >>> w.detach().round(decimals=3)
        tensor([0.9900, 1.0100])
    """

    _rule, _marks = RULES["Rprop"], ("etas",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)
