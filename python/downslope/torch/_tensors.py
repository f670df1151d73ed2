"""One tensor of weights and its state, seen as the arrays that the kernels take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.gradients import Rows, obstacle_to_rows
from downslope._engine.parameter import BFLOAT16, Parameter
from downslope._engine.settings import Settings
from downslope.torch import _sharding
from downslope.torch._sharding import local, local_like

_DTYPES = {
    np.dtype(np.float32): torch.float32,
    np.dtype(np.float64): torch.float64,
    BFLOAT16: torch.bfloat16,
}
_MANY_STEPS = 1e6  # torch.optim.SGD counts no steps, so its momentum is taken to be long under way.


def check_tensor(name: str, param: torch.Tensor) -> None:
    if param.dtype not in _DTYPES.values():
        raise TypeError(f"{name} has dtype {param.dtype}, but must be float32, float64 or bfloat16")
    if param.device.type != "cpu":
        raise ValueError(f"{name} is on {param.device}, but downslope runs on the CPU alone")
    if param.layout != torch.strided:
        raise TypeError(f"{name} has layout {param.layout}, but must be dense")


def _as_array(tensor: torch.Tensor) -> Array:
    """A view, unless the tensor is lazily negated or lazily zero."""
    tensor = tensor.detach()
    if tensor.is_neg() or tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype).add_(tensor)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _is_plain(tensor: object, *dtypes: torch.dtype) -> bool:
    """Whether it is a tensor whose memory the kernels can write as it is."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in dtypes
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_neg() or tensor._is_zerotensor())
        and tensor.data_ptr() % tensor.itemsize == 0
    )


class BoundTensor:
    """The arrays have the tensor's axes in memory order, which makes channels-last contiguous.

    A tensor that no order makes contiguous, or whose set would notice the order, is `staged`: it
    is copied in before each step and back afterwards.

    Building one changes nothing of the caller's. `entries` is what its state is then to hold.
    """

    def __init__(self, name: str, param: torch.Tensor, settings: Settings) -> None:
        check_tensor(name, param)
        _sharding.check_set_is_local(name, param, settings.project)
        self.param, self.own = param, local(param).detach()
        array, self._axes = _as_array(self.own), None
        if any(step == 0 and n > 1 for step, n in zip(self.own.stride(), array.shape, strict=True)):
            raise ValueError(f"{name} is an expanded tensor, whose entries share memory; clone it")
        if not array.flags.forc and _sharding.ignores_layout(settings.project):
            self._axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            array = array.transpose(self._axes)
        self.staged = not array.flags.forc or self.own.is_neg()
        self.parameter = Parameter(name, array.copy() if self.staged else array, settings)
        self.staging = self._as_tensor(self.parameter.weights) if self.staged else self.own
        self.entries: dict[str, Any] = {}

    def _as_tensor(self, array: Array) -> torch.Tensor:
        array = array if self._axes is None else array.transpose(np.argsort(self._axes))
        return torch.from_numpy(array).view(_DTYPES[array.dtype])

    def _in_order(self, tensor: torch.Tensor) -> Array:
        return _as_array(tensor) if self._axes is None else _as_array(tensor).transpose(self._axes)

    def follow_move(self) -> Array:
        """The parameter has new memory with the same layout. Returns the weights to bind."""
        self.own = local(self.param).detach()
        if not self.staged:
            self.staging = self.own
            self.parameter.move_to(self._in_order(self.own))
        return self.parameter.weights

    def gradient(self, grad: torch.Tensor) -> Array | Rows:
        """For a gradient that the plan cannot read as it is."""
        grad, parameter = local_like(grad, self.param), self.parameter
        real = _DTYPES[parameter.real]
        if grad.is_sparse and grad.sparse_dim() == 1 and self._axes is None:
            # torch.optim.SGD keeps every row's momentum going, and so must this.
            coasts = parameter.settings.kernel.name in ("momentum", "nesterov")
            if not coasts and not obstacle_to_rows(parameter):
                return Rows(grad._indices()[0].numpy(), _as_array(grad._values().to(real)))
        grad = grad.to_dense()
        return self._in_order(grad if grad.dtype == self.own.dtype else grad.to(real))

    def adopt_state(self, state: Mapping[str, Any], *, copy: bool) -> None:
        """Use the state's own memory where it is laid out as the kernels need."""
        parameter = self.parameter
        for name, layout in parameter.state_layouts().items():
            if (tensor := state.get(name)) is None:
                continue
            if (shape := getattr(tensor, "shape", None)) != self.param.shape:
                raise ValueError(
                    f"{name} of {parameter.name} has shape {shape and tuple(shape)}, "
                    f"but the parameter has {tuple(self.param.shape)}"
                )
            if not copy and _sharding.is_split_like(tensor, self.param):
                part = local(tensor)
                plain = _is_plain(part, _DTYPES[layout.dtype])
                if plain and (array := self._in_order(part)).flags[parameter.order]:
                    parameter.state[name], self.entries[name] = array, tensor

    def fill_state(self, state: Mapping[str, Any]) -> None:
        """Once the arrays that were not adopted are allocated, copy `state` into them."""
        for name, array in self.parameter.state.items():
            if name in self.entries:
                continue
            view, source = self._as_tensor(array), state.get(name)
            if source is not None:
                view.copy_(local_like(source, self.param).to_dense())
            elif name == "average":
                view.copy_(self.own)
            self.entries[name] = _sharding.whole_like(view, self.param)

    def slot(self, seed: int, state: Mapping[str, Any], *, copy: bool) -> _core.Slot:
        parameter, given = self.parameter, state.get("step")
        slot = parameter.slot(seed)
        if self._axes is not None:
            slot.expect_axes(self._axes)
        resumed = _MANY_STEPS if state.get("momentum_buffer") is not None else 0
        steps = resumed if given is None else float(given)
        parameter.clock[:2] = steps, parameter.settings.kernel.carry(steps)
        if given is not None or self._needs_step():
            # The caller's own tensor counts on, since it may be shared with another process.
            usable = not copy and _is_plain(given, torch.float32, torch.float64)
            step: Any = given if usable else torch.tensor(steps, dtype=torch.float64, device="cpu")
            self.entries["step"] = step
            slot.mirror_clock(0, _as_array(step))
        return slot

    def _needs_step(self) -> bool:
        """torch.optim.SGD's state has no step, so ours has one only if resuming needs it."""
        own = self.parameter.settings
        rounds = own.narrow_state or self.own.dtype == torch.bfloat16
        return bool(own.rule.name != "SGD" or rounds or own.average or own.group.l1)
