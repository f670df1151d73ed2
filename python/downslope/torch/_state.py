"""A bound tensor's state, between the engine's arrays and the tensors of `optimizer.state`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch

from downslope import _core
from downslope._engine import saved_state, storage
from downslope._engine.checks import Array
from downslope._engine.parameter import Parameter
from downslope._engine.storage import Encoded
from downslope.torch import _sharding
from downslope.torch._arrays import as_array, as_reals, as_tensor, is_plain, torch_dtype
from downslope.torch._peers.pytorch import local
from downslope.torch._sharding import local_like


class StateTensors:
    """`entries` is what the parameter's state is to hold. Nothing of the caller's is written.

    The arrays have the tensor's `axes` in that order, and a complex one has an axis of pairs.
    """

    def __init__(self, param: torch.Tensor, parameter: Parameter, axes: list[int] | None) -> None:
        self._param, self._parameter = param, parameter
        pairs = [param.ndim] if parameter.is_complex else []
        order = list(range(param.ndim)) if axes is None else axes
        self._axes = [*order, *pairs] if parameter.order == "C" else [*pairs, *order]
        self._is_reordered = self._axes != sorted(self._axes)
        self._pairs = (2,) if pairs else ()
        self._layouts = parameter.state_layouts((*param.shape, *self._pairs))
        self.entries: dict[str, Any] = {}

    def _in_order(self, tensor: torch.Tensor) -> Array:
        array = as_array(as_reals(tensor))
        return array.transpose(self._axes) if array.ndim == len(self._axes) else array

    def _logical(self, array: Array) -> Array:
        if self._is_reordered and array.ndim == len(self._axes):
            return array.transpose(np.argsort(self._axes))
        return array

    def adopt(self, state: Mapping[str, Any], allowed: Callable[[Array], bool]) -> None:
        """Use the state's own memory where it is laid out as the kernels need."""
        self._check(state)
        parameter = self._parameter
        for name, layout in self._layouts.items():
            if (tensor := state.get(name)) is None or tensor.is_conj():
                continue
            part = as_reals(local(tensor.detach()))
            if _sharding.is_split_like(tensor, self._param) and is_plain(
                part, torch_dtype(layout.dtype)
            ):
                array = self._in_order(part)
                if array.flags[parameter.order] and allowed(array):
                    parameter.state[name], self.entries[name] = array, tensor
        for own in parameter.kernel.states:
            _, codes, scales = storage.names_of(own.name)
            if (codes in self.entries) != (scales in self.entries) or own.name in state:
                for name in (codes, scales):
                    parameter.state.pop(name, None)
                    self.entries.pop(name, None)

    def _check(self, state: Mapping[str, Any]) -> None:
        """So that copying it cannot fail."""
        parameter, shape = self._parameter, (*self._param.shape, *self._pairs)
        shapes = {own.name: own.shape(shape) for own in parameter.kernel.states}
        shapes |= dict.fromkeys({"average", *storage.MASTER_NAMES} & self._layouts.keys(), shape)
        names = (name for own in shapes for name in storage.names_of(own))
        found = {name: state[name] for name in names if state.get(name) is not None}
        for name, tensor in found.items():
            if not torch.is_tensor(tensor):
                raise ValueError(f"{name} of {parameter.name} must be a tensor of the right shape")
        described = {name: _described(tensor) for name, tensor in found.items()}
        saved_state.check_fits(parameter.name, described, shapes)
        for name, tensor in found.items():
            if tensor.is_meta or _sharding.is_other_part(tensor, self._param):
                raise ValueError(f"{name} of {parameter.name} is not on this rank's CPU")

    def complete(self, state: Mapping[str, Any]) -> list[Callable[[], None]]:
        """Once the other arrays are allocated, expose them. Returns the actions that fill them."""
        parameter = self._parameter
        new = [name for name in parameter.state if name not in self.entries]
        for name in new:
            self.entries[name] = self._expose(name)
        fills: list[Callable[[], None]] = []
        for own in parameter.kernel.states:
            if set(storage.names_of(own.name)).isdisjoint(new):
                continue
            if state and (source := Encoded.find(state, own.name)):
                fills.append(self._copier(parameter.stored(own), source))
            elif own.initial != 0:
                fills.append(functools.partial(parameter.start, own))
        for name in {"average", *storage.MASTER_NAMES}.intersection(new):
            given = state.get(name, self._param.detach() if name == "average" else None)
            if given is not None:
                fills.append(self._copier(Encoded(parameter.state[name]), Encoded(given)))
        return fills

    def _expose(self, name: str) -> torch.Tensor:
        array, shape = self._logical(self._parameter.state[name]), self._layouts[name].shape
        if self._pairs and array.dtype.kind == "f":
            array, shape = array.view(f"c{2 * array.itemsize}")[..., 0], shape[:-1]
        return _sharding.whole_like(as_tensor(array), self._param, shape)

    def _copier(self, target: Encoded, source: Encoded) -> Callable[[], None]:
        values, scales = (
            part if part is None else as_reals(local_like(part.detach(), self._param).to_dense())
            for part in source
        )
        target = Encoded(self._logical(target.values), target.scales)
        if scales is None and target.scales is None:
            return functools.partial(_copy, as_tensor(target.values), cast(torch.Tensor, values))

        def read(rows: Any) -> Encoded:
            slab = Encoded(values, scales).slab(rows)
            if scales is None:
                return Encoded(as_array(slab.values.to("cpu", torch.float32)))
            return Encoded(*(as_array(part.cpu()) for part in slab))

        return functools.partial(target.fill, read)


def _described(tensor: torch.Tensor) -> saved_state.Described:
    shape = *tensor.shape, *[2] * tensor.is_complex()
    return saved_state.Described(shape, str(tensor.dtype).removeprefix("torch."))


def take_master(param: torch.Tensor, master: torch.Tensor) -> Callable[[], None]:
    """The action that completes a wide copy of 16-bit weights with their saved master."""
    if master.shape != param.shape or master.dtype not in (torch.int16, torch.float32):
        raise ValueError(f"the saved master weights do not fit a parameter of shape {param.shape}")
    saved = as_array(local_like(master.detach(), param).cpu())

    def complete() -> None:
        own = local(param).data  # A backward pass under way is not to take this for a step.
        weights = None if own.is_meta else as_array(own.cpu())
        if weights is not None and (values := saved_state.completed_by(saved, weights)) is not None:
            own.copy_(torch.from_numpy(values))

    return complete


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)


def with_master(param: torch.Tensor, entries: Mapping[str, Any]) -> torch.Tensor:
    """The weights, in at least float32 and with all the digits that the state has of them."""
    if (master := storage.find_master(entries)) is None:
        return param.detach().to(torch.promote_types(param.dtype, torch.float32))
    values = _core.decode(*(as_array(local(part).contiguous()) for part in (param, master)))
    whole = as_tensor(values).reshape(local(param).shape)
    return _sharding.whole_like(whole, param, tuple(param.shape))


def assign(param: torch.Tensor, entries: Mapping[str, Any], values: torch.Tensor) -> None:
    """The inverse of `with_master`."""
    if (master := storage.find_master(entries)) is None:
        param.detach().copy_(values)
        return
    targets = [local(param).detach(), local(master)]
    parts = [torch.empty(target.shape, dtype=target.dtype) for target in targets]
    _core.encode(as_array(local(values).contiguous()), *map(as_array, parts))
    for target, part in zip(targets, parts, strict=True):
        target.copy_(part)
