"""PyTorch's private names. cpp/bindings/watch.cpp also reads a DTensor's `_local_tensor`."""

import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, cast

import torch

from downslope.torch._peers.lookup import required, running_instance

_need = functools.partial(required, "torch")
_PLAIN = torch.Tensor, torch.nn.Parameter


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        parent, _, child = name.rpartition(".")
        return cast(ModuleType, _need(_module(parent), child))


# These are needed by every optimizer, so they are checked at import.
_OPTIMIZER, _PROFILER = _module("torch.optim.optimizer"), _module("torch.autograd.profiler")
_GLOBAL_HOOKS = [_need(_OPTIMIZER, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
_need(_PROFILER, "_is_profiler_enabled")
_is_zero_tensor = _need(torch.Tensor, "_is_zerotensor")
EXTENSION_FILE = os.fsencode(_need(torch, "_C").__file__)  # It leads to PyTorch's OpenMP runtime.
with_step_hooks = _need(torch.optim.Optimizer, "profile_hook_step")


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for when in ("pre", "post"):
        _need(optimizer, f"_optimizer_step_{when}_hooks")


def needs_step_hooks(optimizer: Any) -> bool:
    """Whether anything would notice if a step went without `with_step_hooks`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _GLOBAL_HOOKS[0]
        or _GLOBAL_HOOKS[1]
        or _PROFILER._is_profiler_enabled
    )


def mark_as_hooked(step: Callable[..., Any]) -> None:
    """So that PyTorch does not wrap it in `with_step_hooks`."""
    step.hooked = True  # type: ignore[attr-defined]


def is_hooked(step: Callable[..., Any]) -> bool:
    return getattr(step, "hooked", False)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is zero by a flag, and has no memory."""
    return bool(_is_zero_tensor(tensor))


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return int(_need(tensor, "_version"))


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values. The public methods would first sort them, and add up repeats."""
    return _need(tensor, "_indices")(), _need(tensor, "_values")()


@functools.cache
def multiplies_bfloat16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # In older releases.
        return bool(_need(torch.cpu, "_is_avx512_bf16_supported")())
    capabilities = torch.cpu.get_capabilities()
    return any(map(capabilities.get, ("avx512_bf16", "amx_bf16", "bf16")))


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in _PLAIN or (module := sys.modules.get("torch.distributed.tensor")) is None:
        return False
    return isinstance(tensor, _need(module, "DTensor"))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. `to_local` would give a new tensor each time, with a place in the graph."""
    return cast(torch.Tensor, _need(tensor, "_local_tensor")) if is_dtensor(tensor) else tensor


def is_flattened(param: object) -> bool:
    """Whether it is a part of one of the first FSDP's flat parameters."""
    if not (getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)):
        if "torch.distributed.fsdp" in sys.modules:
            _check_flat_marks()
        return False
    return True


@functools.cache
def _check_flat_marks() -> None:
    """A mark cannot be seen to be missing, so this looks at the code that reads them."""
    common = _module("torch.distributed.fsdp._common_utils")
    marked = torch.nn.Parameter(torch.empty(0, device="cpu"))
    _need(common, "_set_fsdp_flattened")(marked)
    _need(marked, "_fsdp_flattened")


def fsdp2_modules() -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Each module that `fully_shard` has been applied to, with its sharded parameters."""
    kind = _need(_module("torch.distributed.fsdp"), "FSDPModule")
    known = _need(_module("torch.distributed._composable_state"), "_module_state_mapping")
    for module in [module for module in known if isinstance(module, kind)]:
        state = _need(module, "_get_fsdp_state")()
        groups = _need(state, "_fsdp_param_groups", "_fsdp_param_group")
        listed = groups if isinstance(groups, list) else filter(None, [groups])
        params = (param for group in listed for param in _need(group, "fsdp_params"))
        yield module, [_need(param, "sharded_param") for param in params]


def building_zero() -> Any:
    """The ZeroRedundancyOptimizer that is building an optimizer, or None."""
    return running_instance("torch.distributed.optim", "ZeroRedundancyOptimizer")


def params_under_ddp() -> Iterator[torch.Tensor]:
    """DistributedDataParallel leaves no mark on them, so this searches the heap."""
    for item in gc.get_objects():
        if issubclass(type(item), torch.nn.parallel.DistributedDataParallel):
            yield from item.parameters()
