"""State dicts that torch.optim's classes, `torch.load` and PyTorch's wrappers can all read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from downslope import averaging, sets
from downslope.torch._groups import AVERAGE_STEP, DEFAULTS, STORAGE
from downslope.torch._peers.pytorch import local

_OBJECTS = ("project", "average")
_EXACT_IN_FLOAT32 = 2**24

# ZeroRedundancyOptimizer saves its own copy of the groups, with these objects in them. They hold
# plain data and run no code of the file's, so `torch.load` may build them at its default settings.
torch.serialization.add_safe_globals(
    [getattr(m, name) for m in (averaging, sets) for name in m.__all__ if name != "ConvexSet"]
)


def export(saved: dict[str, Any]) -> None:
    """Turn what `Optimizer.state_dict` has gathered into plain data, in place.

    An empty dict stands for what is left out. torch.distributed.checkpoint needs every key of a
    group when it flattens one, and writes and expects nothing on disk for an empty dict.
    """
    for group in saved["param_groups"]:
        if not getattr(group.get("average"), "_counts_steps", False) and AVERAGE_STEP in group:
            group[AVERAGE_STEP] = {}
        group.update({name: {} for name in _OBJECTS if name in group})
    own = {key for group in saved["param_groups"] for key in group["params"]}
    for key in own & saved["state"].keys():
        entries = saved["state"][key] = dict(saved["state"][key])
        if isinstance(step := entries.get("step"), torch.Tensor) and step.is_cpu:
            entries["step"] = step.to(_dtype_of_count(float(step)), copy=True)


def _dtype_of_count(steps: float) -> torch.dtype:
    """PyTorch's, unless that would round the count."""
    wide = steps >= _EXACT_IN_FLOAT32 or torch.get_default_dtype() == torch.float64
    return torch.float64 if wide else torch.float32


def complete_group(
    old: Mapping[str, Any], new: dict[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Give a loaded group what the saved one left out, and the storage that we were asked for."""
    for name in (*_OBJECTS, AVERAGE_STEP):
        if isinstance(new.get(name), dict):
            del new[name]
    for name in old.keys() & (DEFAULTS.keys() | defaults.keys()):
        new.setdefault(name, old[name])
    new.update({name: old[name] for name in STORAGE if name in old})
    if new.get("average") is not None:
        new.setdefault(AVERAGE_STEP, 0)


def entries_of(optimizer: torch.optim.Optimizer) -> Iterator[dict[str, Any]]:
    """The state of each parameter that has some. Other keys of `state` are other people's."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    return filter(None, map(optimizer.state.get, params))


def addresses_in(state: Mapping[Any, Any]) -> set[int]:
    """Of the tensors in an optimizer's state."""
    values = (
        v for entries in state.values() if isinstance(entries, dict) for v in entries.values()
    )
    tensors = (local(value) for value in values if isinstance(value, torch.Tensor))
    return {tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided}


def move_to_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Copy loaded state to where PyTorch's own implementation needs it."""
    for group in optimizer.param_groups:
        beside = group.get("fused") or group.get("capturable")
        for param in group["params"]:
            entries = optimizer.state.get(param, {})
            for name, value in entries.items():
                if name == "step" and not isinstance(value, int):
                    device = param.device if beside else "cpu"
                    dtype = torch.float32 if beside else _dtype_of_count(float(value))
                    entries[name] = torch.tensor(float(value), dtype=dtype, device=device)
                elif isinstance(value, torch.Tensor):
                    dtype = param.dtype if param.is_floating_point() else value.dtype
                    entries[name] = value.to(param.device, dtype, copy=True)
