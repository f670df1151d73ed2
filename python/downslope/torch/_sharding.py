"""Parameters of which this process holds only a part."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from downslope._engine.sets import built_in

Reduce = Callable[[list[float]], list[float]]


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_split_like(tensor: Any, param: Any) -> bool:
    return not is_dtensor(tensor) or tensor.placements == getattr(param, "placements", None)


def local_like(tensor: Any, param: Any) -> torch.Tensor:
    """This rank's part of a gradient or a state, split as the parameter is."""
    if not is_split_like(tensor, param):
        tensor = tensor.redistribute(placements=param.placements)
    return local(tensor)


def whole_like(part: torch.Tensor, param: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """The inverse of `local_like`, for a whole of this shape."""
    if not is_dtensor(param):
        return part
    from torch.distributed.tensor import DTensor

    like = param if shape == param.shape else torch.empty(shape, device="meta")
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(part, param.device_mesh, param.placements, **layout)


def enclosing_zero_group() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is building this optimizer, if any.

    It hands each rank's optimizer some of the parameters and says nothing of the others, so only
    the call stack can tell.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame: Any = sys._getframe(1)  # Not this frame, which would then hold itself and its callers.
    while module and frame:
        if frame.f_globals is vars(module) and "self" in frame.f_locals:
            return frame.f_locals["self"].process_group
        frame = frame.f_back
    return None


def resharder(params: Sequence[torch.Tensor]) -> Callable[[], None]:
    """A function that makes FSDP2 drop its gathered copies of these parameters.

    After a forward pass it keeps some, expecting a backward pass, and would use them again.
    """
    sharded = {id(param) for param in params if is_dtensor(param)}
    modules = []
    if sharded:
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.fsdp import FSDPModule

        for module in list(_module_state_mapping):
            if isinstance(module, FSDPModule):
                groups = module._get_fsdp_state()._fsdp_param_groups
                if any(id(p.sharded_param) in sharded for g in groups for p in g.fsdp_params):
                    modules.append(module)

    def reshard() -> None:
        for module in modules:
            module.reshard()

    return reshard


def _split_over(param: Any) -> tuple[Any, tuple[int, ...]] | None:
    """The mesh, and those of its axes that split the parameter."""
    if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
        return None, ()
    if not is_dtensor(param):
        return None
    axes = tuple(k for k, placement in enumerate(param.placements) if not placement.is_replicate())
    return (param.device_mesh, axes) if axes else None


def norm_reducer(params: Sequence[torch.Tensor], zero_group: Any) -> Reduce | None:
    """The function that adds up sums of squares over the ranks that share these parameters."""
    splits = {_split_over(param) for param in params if param.requires_grad} or {None}
    if len(splits) > 1 or (None, ()) in splits:
        raise ValueError(
            "clip_norm, track and on_nonfinite='skip' need a norm over all parameters, which is "
            "only reduced when all are DTensors sharded over one mesh, or none is. Call "
            "torch.nn.utils.clip_grad_norm_, or the sharding wrapper's own, before step instead"
        )
    (split,) = splits
    groups = [] if split is None else [split[0].get_group(axis) for axis in split[1]]
    groups += [] if zero_group is None else [zero_group]

    def reduce(sums: list[float]) -> list[float]:
        total = torch.tensor(sums, dtype=torch.float64)
        for group in groups:
            torch.distributed.all_reduce(total, group=group)
        return total.tolist()

    return reduce if groups else None


def sharded_axes(param: Any) -> set[int]:
    """The axes of a DTensor along which the ranks split it."""
    return {placement.dim for placement in param.placements if hasattr(placement, "dim")}


def ignores_layout(project: Any) -> bool:
    """Whether a set treats all entries alike."""
    return known._treats_entries_alike() if (known := built_in(project)) else project is None


def check_sums_are_local(name: str, param: Any, rule: str, axes: range) -> None:
    if _split_over(param) is None:
        return
    # The first FSDP flattens its parameters, so no axis of theirs is whole.
    if sharded_axes(param).intersection(axes) if is_dtensor(param) else axes:
        raise ValueError(
            f"{name} is sharded along an axis over which {rule} sums, so each rank would take "
            "another step; use a rule such as AdamW for it, or ZeroRedundancyOptimizer"
        )


def check_set_is_local(name: str, param: Any, project: Any) -> None:
    if ignores_layout(project) or _split_over(param) is None:
        return
    axis = known._line_axis(param) if (known := built_in(project)) else None
    if is_dtensor(param) and axis is not None and axis not in sharded_axes(param):
        return
    raise ValueError(
        f"{name} is sharded, and its set ties together entries on different ranks; "
        "use a box with scalar bounds, or a ball or simplex along an axis that is not sharded"
    )
