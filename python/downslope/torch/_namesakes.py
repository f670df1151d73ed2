"""What PyTorch's class of the same name does for ours: its checks, and steps we cannot take."""

import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch

from downslope._engine.rule_parts import Number, Numbers
from downslope.torch._arrays import check_tensor
from downslope.torch._groups import our_keywords_in
from downslope.torch._peers.pytorch import is_hooked

# They choose among PyTorch's implementations, so what one of those lacks is no error here.
_IMPLEMENTATION = ("foreach", "fused", "capturable")


class _MissingMuon(torch.optim.Optimizer):
    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        raise ImportError(f"Muon needs PyTorch 2.9 or later, not {torch.__version__}")


if TYPE_CHECKING:
    TorchMuon = torch.optim.Muon
else:
    TorchMuon = getattr(torch.optim, "Muon", _MissingMuon)
_REAL_ONLY = torch.optim.Adafactor, TorchMuon


def namesake_of(kind: type) -> Any:
    """The class of torch.optim that it derives from, or None."""
    found = next(base for base in kind.__mro__ if base.__module__.startswith("torch.optim"))
    return None if found is torch.optim.Optimizer else found


@functools.cache
def _arguments_of(namesake: type) -> frozenset[str]:
    return frozenset(inspect.signature(namesake).parameters)


def check_arguments(namesake: type, own: Mapping[str, Any]) -> None:
    """Raise what PyTorch would, and accept all that it accepts."""
    keywords = {
        name: own[name] for name in _arguments_of(namesake) & own.keys() - {*_IMPLEMENTATION}
    }
    if isinstance(betas := keywords.get("betas"), tuple | list):
        # Adam wants two floats or two tensors. Any two numbers do here.
        keywords["betas"] = Numbers(Number(0), Number(0)).read("betas", betas, strict=False)
    namesake([torch.zeros(1, 1, device="cpu")], **keywords)


def check_parameters(optimizer: torch.optim.Optimizer) -> None:
    """For a namesake that takes only some tensors."""
    groups = [{"params": list(dict.fromkeys(group["params"]))} for group in optimizer.param_groups]
    namesake_of(type(optimizer))(groups)


def keywords_beyond(optimizer: torch.optim.Optimizer) -> list[str]:
    theirs = _arguments_of(namesake_of(type(optimizer)))
    names = {name for group in optimizer.param_groups for name in our_keywords_in(group, theirs)}
    return sorted(names | cast(Any, optimizer)._internals.names_in_use())


def obstacle(optimizer: torch.optim.Optimizer, only: Any = None) -> Exception | None:
    """Why the kernels cannot step: now, or else once the group `only` has gradients."""
    now = only is None
    for g, group in enumerate(optimizer.param_groups):
        if not now and group is not only:
            continue
        if group.get("differentiable"):
            return ValueError("with differentiable=True the step must run inside autograd")
        for index, param in enumerate(group["params"]):
            # A model may be built on the meta device, and get its memory later.
            waits = param.is_meta or not param.requires_grad
            counts = (param.grad is not None or optimizer.state.get(param)) if now else not waits
            name = f"parameter {index} of group {g}"
            if counts and (error := obstacle_in(param, name)):
                return error
            if counts and param.is_complex() and isinstance(optimizer, _REAL_ONLY):
                return TypeError(f"{name} is complex, but this rule takes only real tensors")
    return None


def obstacle_in(param: torch.Tensor, name: str = "") -> Exception | None:
    try:
        check_tensor(name, param)
    except (TypeError, ValueError) as error:
        return error.with_traceback(None)
    return None


def check_can_defer(optimizer: torch.optim.Optimizer, reason: Exception) -> None:
    if namesake_of(type(optimizer)) is None:
        raise reason
    if keywords := keywords_beyond(optimizer):
        raise type(reason)(
            f"{reason}. PyTorch's own implementation could take the step, but it has no "
            f"{', '.join(keywords)}"
        )


def step(optimizer: torch.optim.Optimizer) -> None:
    """Without the wrapper that runs the hooks, which have run already."""
    hooked = namesake_of(type(optimizer)).step
    inspect.unwrap(hooked, stop=lambda function: not is_hooked(function))(optimizer)
