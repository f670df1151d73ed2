"""The classes that precondition each matrix with matrices, and so take fewer steps."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope.torch._base import Fused


class SOAP(Fused):
    """SOAP, with the arguments of `downslope.SOAP`, which describes it and gives its source.

    It takes `model.parameters()` as they come. `downslope.torch` lists the other keywords.

    Examples:
        >>> w = torch.zeros(2, 2, requires_grad=True)
        >>> w.grad = torch.tensor([[3.0, 4.0], [-8.0, 6.0]])
        >>> dt.SOAP([w], lr=0.1).step()
        >>> w.detach().round(decimals=3)
        tensor([[-0.0600, -0.0800],
                [ 0.0800, -0.0600]])
    """

    _rule, _marks = RULES["SOAP"], ("precondition_frequency",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 20,
        max_precond_dim: int = 1024,
        **shared: Any,
    ) -> None:
        Fused.__init__(self, params, own_arguments(locals()), shared)


class MuonAdamW(Fused):
    """Muon for hidden matrices and convolutions, and AdamW for the rest, at one rate.

    `downslope.MuonAdamW` describes the arguments and gives the sources. Give it the model itself,
    and it leaves the embeddings and the output layer to AdamW. Given only parameters, it cannot
    tell those from the other matrices. `"use_muon"` in a parameter group decides by hand.

    The output layer is what the model's `get_output_embeddings()` returns, or else the last linear
    layer or convolution among its modules.

    Examples:
        >>> nn = torch.nn
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))
        >>> opt = dt.MuonAdamW(model)
        >>> [(group["use_muon"], len(group["params"])) for group in opt.param_groups]
        [(None, 3), (False, 2)]
    """

    _rule, _marks = RULES["MuonAdamW"], ("use_muon",)

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        *,
        eps: float = 1e-8,
        momentum_warmup: int = 300,
        use_muon: bool | None = None,
        **shared: Any,
    ) -> None:
        own = own_arguments(locals())
        if isinstance(params, nn.Module):
            params = self._groups_for(params, [{"params": list(params.parameters())}])
        Fused.__init__(self, params, own, shared)

    @classmethod
    def _groups_for(
        cls, model: nn.Module, groups: Iterable[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        ends = {id(module.weight) for module in _ends_of(model)}
        split = []
        for group in groups:
            hidden = [param for param in group["params"] if id(param) not in ends]
            outer = [param for param in group["params"] if id(param) in ends]
            split += [group | {"params": hidden}, {"use_muon": False} | group | {"params": outer}]
        return [group for group in split if group["params"]]


_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def _ends_of(model: nn.Module) -> list[Any]:
    """The embeddings and the output layer."""
    modules: list[Any] = list(model.modules())
    owners = (module for module in modules if hasattr(module, "get_output_embeddings"))
    outputs = [layer for owner in owners if (layer := owner.get_output_embeddings()) is not None]
    layers = [module for module in modules if isinstance(module, _LAYERS + _TRANSPOSED)]
    tables = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return [layer for layer in tables + (outputs or layers[-1:]) if hasattr(layer, "weight")]
