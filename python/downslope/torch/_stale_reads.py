"""Catching a recomputation that reads a weight which `step_in_backward` has already stepped.

Autograd's version counters catch this for tensors that a forward pass saved. Activation
checkpointing saves none, and runs the block again on whatever the weights then hold. So from its
step until the backward pass ends, a parameter is of a subclass that looks at who is reading it.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from downslope.torch._peers.pytorch import is_dtensor

_BACKWARD_PASSES = torch.autograd.backward.__code__, torch.autograd.grad.__code__
_GIVE_VALUES = "item", "tolist", "numpy", "__array__", "__float__", "__bool__"


def _on_use(
    cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """The `__torch_function__` of a stepped parameter."""
    stepped, recomputing = [*_stepped_among([args, kwargs])], _is_recomputing()
    for param in stepped:
        release(param)
    try:
        result = function(*args, **kwargs or {})
    finally:
        for param in stepped if recomputing is not None else ():
            watch(param)
    if recomputing and _has_values(function, result):
        raise RuntimeError(
            "a checkpointed block read a weight that step_in_backward had already stepped, so its "
            "gradients would be wrong. Give the block a copy that is made outside it, or step as "
            "usual. Shared weights under activation checkpointing need use_reentrant=False"
        )
    return result


def _stepped_among(items: Any) -> Iterator[torch.Tensor]:
    for item in items.values() if isinstance(items, dict) else items:
        if _is_watched(item):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from _stepped_among(item)


def _has_values(function: Callable[..., Any], result: Any) -> bool:
    """Reading a weight's shape or dtype does no harm."""
    parts = result if isinstance(result, list | tuple) else [result]
    name = getattr(function, "__name__", "")
    return name in _GIVE_VALUES or any(isinstance(part, torch.Tensor) for part in parts)


def _is_recomputing() -> bool | None:
    """False in a hook of the backward pass, and None outside one."""
    frame: Any = sys._getframe(1)
    in_checkpoint = False
    while frame and frame.f_code not in _BACKWARD_PASSES:
        in_checkpoint = in_checkpoint or frame.f_globals is vars(torch.utils.checkpoint)
        frame = frame.f_back
    return (in_checkpoint or torch.is_grad_enabled()) if frame else None


@functools.cache
def _stepped_class(own: type) -> type:
    members = {"__torch_function__": classmethod(_on_use), "_own_class": own}
    return type(own.__name__, (own,), members)


def watch(param: torch.Tensor) -> None:
    """A sharded parameter needs no watching, since blocks read a gathered copy."""
    if not is_dtensor(param) and not _is_watched(param):
        param.__class__ = _stepped_class(type(param))


def release(param: torch.Tensor) -> None:
    if _is_watched(param):
        param.__class__ = vars(type(param))["_own_class"]


def _is_watched(item: object) -> bool:
    return "_own_class" in vars(type(item))
