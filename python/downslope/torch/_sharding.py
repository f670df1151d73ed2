"""Parameters of which this process holds only a part."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from downslope._engine.checks import Array
from downslope._engine.sets import built_in
from downslope._engine.settings import Settings
from downslope.torch._peers import deepspeed, pytorch, torchao
from downslope.torch._peers.pytorch import is_dtensor, local

Reduce = Callable[[list[float]], list[float]]

_FLATTENED = None, ()  # How the first FSDP splits a parameter, which does not say among whom.


def is_split_like(tensor: Any, param: Any) -> bool:
    return not is_dtensor(tensor) or tensor.placements == getattr(param, "placements", None)


def is_other_part(tensor: Any, param: Any) -> bool:
    """Whether a state is whole where its parameter is split over ranks, or the reverse."""
    split = tensor if is_dtensor(tensor) else param
    return is_dtensor(tensor) != is_dtensor(param) and _split_over(split) is not None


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


def is_sharded_dtensor(param: Any) -> bool:
    return is_dtensor(param) and _split_over(param) is not None


def change_whole(param: Any, part: Array, change: Callable[[Array], None]) -> None:
    """Gather an array that is split as the parameter is, change it, and keep this rank's part."""
    from torch.distributed.tensor import DTensor, Replicate

    own, mesh = torch.from_numpy(part), param.device_mesh
    with torch.no_grad():
        split: Any = whole_like(own.contiguous(), param, tuple(param.shape))
        whole = split.full_tensor().contiguous()
        change(whole.numpy())
        own.copy_(local_like(DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim), param))


def check_process_group(group: Any) -> Any:
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group must be a torch.distributed.ProcessGroup, not {group!r}")
    return group


def enclosing_zero_group() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is building this optimizer, if any.

    It hands each rank's optimizer some of the parameters, and says nothing of the others.
    """
    return None if (zero := pytorch.building_zero()) is None else zero.process_group


def check_offloading(needs_norm: bool, all_settings: Iterable[Settings]) -> None:
    """These wrappers step a part of the model at a time, and DeepSpeed flattens it first."""
    flattens = deepspeed.is_flattening()
    if needs_norm and (flattens or torchao.is_offloading()):
        raise ValueError(
            f"{'deepspeed' if flattens else 'torchao'} steps a part of the model at a time, so "
            "clip_norm, track, on_nonfinite='skip' and Prodigy would see the norm of that part; "
            "clip outside the optimizer"
        )
    for settings in all_settings if flattens else ():
        if settings.kernel.reduced_axes(2) or not ignores_layout(settings.project):
            raise ValueError(
                "deepspeed joins the parameters into one vector, on which this rule or set "
                "would take another step; use a rule such as AdamW, and no set but a scalar box"
            )


def resharder(params: Sequence[torch.Tensor]) -> Callable[[], None]:
    """A function that makes FSDP2 drop its gathered copies of these parameters.

    After a forward pass it keeps some, expecting a backward pass, and would use them again.
    """
    sharded = {id(param) for param in params if is_dtensor(param)}
    found = pytorch.fsdp2_modules() if sharded else ()
    modules = [module for module, own in found if not sharded.isdisjoint(map(id, own))]

    def reshard() -> None:
        for module in modules:
            module.reshard()

    return reshard


def _split_over(param: Any) -> tuple[Any, tuple[int, ...]] | None:
    """The mesh, and those of its axes that split the parameter."""
    if pytorch.is_flattened(param):
        return _FLATTENED
    if not is_dtensor(param):
        return None
    axes = tuple(k for k, placement in enumerate(param.placements) if not placement.is_replicate())
    return (param.device_mesh, axes) if axes else None


def splits_only_rows(param: Any) -> bool:
    """Whether each rank has whole rows, if the parameter is split at all."""
    if _split_over(param) is None:
        return True
    return is_dtensor(param) and param.ndim > 1 and sharded_axes(param) == {0}


def _splits(params: Sequence[torch.Tensor]) -> set[Any]:
    return {_split_over(param) for param in params if param.requires_grad} or {None}


def are_split_alike(params: Sequence[torch.Tensor]) -> bool:
    """Whether their norm can be reduced without a `process_group`."""
    return len(splits := _splits(params)) == 1 and _FLATTENED not in splits


def norm_reducer(params: Sequence[torch.Tensor], given: Any, zero_group: Any) -> Reduce | None:
    """The function that adds up sums of squares over the ranks that share these parameters."""
    splits = _splits(params)
    if len(splits) > 1 or (_FLATTENED in splits and given is None):
        raise ValueError(
            "clip_norm, track, on_nonfinite='skip' and Prodigy need a norm over all parameters, "
            "which is only reduced when all are DTensors sharded over one mesh, or none is, or "
            "else over process_group if all are split alike. Call "
            "torch.nn.utils.clip_grad_norm_, or the sharding wrapper's own, before step instead"
        )
    (split,) = splits
    groups = [] if split is None else [split[0].get_group(axis) for axis in split[1]]
    groups += [] if zero_group is None else [zero_group]
    groups = groups if given is None else [given]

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
    if not axes or _split_over(param) is None:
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
