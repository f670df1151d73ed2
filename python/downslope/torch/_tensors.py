"""One tensor of weights and its state, seen as the arrays that the kernels take."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from downslope import _core
from downslope._engine.checks import Array, packed
from downslope._engine.gradients import Rows, changes_every_row, convert, obstacle_to_rows
from downslope._engine.parameter import FIRST_SCALAR, Parameter
from downslope._engine.settings import Settings
from downslope._engine.storage import HALVES, Encoded
from downslope.torch import _sharding
from downslope.torch._arrays import REALS, as_array, as_tensor, check_tensor, is_plain, torch_dtype
from downslope.torch._peers import pytorch
from downslope.torch._peers.pytorch import local
from downslope.torch._sharding import local_like
from downslope.torch._state import StateTensors

CARRY = "carry"
_MANY_STEPS = 1e6  # State that comes without a count of its steps is taken to be this old.


class BoundTensor:
    """The arrays have the tensor's axes in memory order, which makes channels-last contiguous.

    A tensor that no order makes contiguous, or whose set would notice the order, is `staged`: it
    is copied in before each step and back afterwards.

    Building one changes nothing of the caller's.
    """

    def __init__(self, name: str, param: torch.Tensor, settings: Settings, lazy_rows: bool) -> None:
        check_tensor(name, param)
        _sharding.check_set_is_local(name, param, settings.project)
        kernel = settings.kernel.for_shape(param.shape)
        gathers = kernel.gathers and _sharding.is_sharded_dtensor(param)
        if not gathers:
            axes = kernel.reduced_axes(param.ndim)
            _sharding.check_sums_are_local(name, param, settings.rule.name, axes)
        self.param, self.own = param, local(param).detach()
        array, self._axes = as_array(self.own), None
        strides = self.own.stride()
        if 0 in strides and any(
            s == 0 and n > 1 for s, n in zip(strides, array.shape, strict=True)
        ):
            raise ValueError(f"{name} is an expanded tensor, whose entries share memory; clone it")
        has_rows = kernel.needs_c_order or kernel.transform
        if not array.flags.forc and not has_rows and _sharding.ignores_layout(settings.project):
            self._axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            array = array.transpose(self._axes)
        self.staged = not array.flags["C" if kernel.needs_c_order else "FORC"] or self.own.is_neg()
        self._lazy_rows = lazy_rows and not self.staged
        # Such a rule cannot make a gradient dense, so its other rows are averaged after each step.
        self.must_not_wait = settings.rule.is_sparse_only and not self._lazy_rows
        self.parameter = Parameter(
            name,
            array.copy() if self.staged else array,
            settings,
            whole_shape=tuple(param.shape),
            may_code=settings.state_dtype == "int8"
            and self._axes is None
            and _sharding.splits_only_rows(param),
        )
        if gathers:
            self.parameter.gather = functools.partial(_sharding.change_whole, param)
        self.staging = self.as_tensor(self.parameter.given) if self.staged else self.own
        self.state = StateTensors(param, self.parameter, self._axes)

    def as_tensor(self, array: Array) -> torch.Tensor:
        return as_tensor(array if self._axes is None else array.transpose(np.argsort(self._axes)))

    def _in_order(self, tensor: torch.Tensor) -> Array:
        return as_array(tensor) if self._axes is None else as_array(tensor).transpose(self._axes)

    def follow_move(self) -> Array:
        """The parameter has new memory with the same layout. Returns the weights to bind."""
        self.own = local(self.param).detach()
        if not self.staged:
            self.staging = self.own
            self.parameter.move_to(self._in_order(self.own))
        return self.parameter.weights

    def gradient(self, grad: torch.Tensor) -> Array | tuple[Array, Array, int]:
        """For a gradient that the plan cannot read as it is."""
        grad, parameter = local_like(grad, self.param), self.parameter
        real = torch_dtype(parameter.real)
        if parameter.settings.rule.is_sparse_only and grad.sparse_dim() > 1:
            return self._entries(grad)
        if grad.is_sparse and grad.sparse_dim() == 1 and self._steps_rows_alone():
            indices, values = pytorch.sparse_parts(grad)
            return convert(parameter, Rows(indices[0].numpy(), as_array(values.to(real))))
        grad = grad.to_dense()
        if parameter.is_complex:
            return convert(parameter, self._in_order(grad.to(self.own.dtype)))
        if grad.dtype not in REALS:
            return convert(parameter, self._in_order(grad.to(real)))
        array = self._in_order(grad)
        if array.shape != parameter.shape:
            return convert(parameter, array)  # Which refuses it.
        return packed(array, array.dtype, parameter.order)

    def _steps_rows_alone(self) -> bool:
        parameter = self.parameter
        if parameter.settings.rule.is_sparse_only:
            return True
        if parameter.kernel.moves_all_rows or parameter.kernel.moves_all_rows_in_pytorch:
            return False
        may_wait = self._lazy_rows or not changes_every_row(parameter)
        return self._axes is None and may_wait and not obstacle_to_rows(parameter)

    def _entries(self, grad: torch.Tensor) -> tuple[Array, Array, int]:
        """A gradient that is sparse in several axes, which count as one."""
        axes, parameter = grad.sparse_dim(), self.parameter
        indices, given = pytorch.sparse_parts(grad)
        places = np.ravel_multi_index(tuple(indices.numpy()), parameter.shape[:axes])
        values = as_array(given.to(torch_dtype(parameter.real)))
        return packed(np.asarray(places), np.int64), packed(values, parameter.real), axes

    def slot(self, seed: int, state: Mapping[str, Any], *, copy: bool) -> _core.Slot:
        parameter, given = self.parameter, state.get("step")
        slot = parameter.slot(seed)
        if self._axes is not None and not parameter.is_complex:
            slot.expect_axes(self._axes)
        has_state = state and any(Encoded.find(state, own.name) for own in parameter.kernel.states)
        resumed = _MANY_STEPS if has_state else 0
        steps = resumed if given is None else float(given)
        if steps:
            parameter.clock[:2] = steps, parameter.settings.kernel.carry(steps)
        parameter.clock[1] = float(state.get(CARRY, parameter.clock[1]))
        if given is not None or self._needs_step():
            self._mirror(slot, 0, "step", given, copy)
        for index, scalar in enumerate(parameter.kernel.scalars, FIRST_SCALAR):
            self._mirror(slot, index, scalar.name, state.get(scalar.name), copy)
        return slot

    def unsaved_entries(self) -> dict[str, Any]:
        """The carry, which scales `l1`, if a change of momentum keeps the steps from giving it.

        Otherwise it stays out, since torch.distributed.checkpoint would demand it of older files.
        """
        settings, (steps, carry) = self.parameter.settings, self.parameter.clock[:2].tolist()
        follows = math.isclose(carry, settings.kernel.carry(steps), rel_tol=1e-12)
        return {} if follows or not settings.group.l1 else {CARRY: carry}

    def _mirror(self, slot: _core.Slot, index: int, name: str, given: Any, copy: bool) -> None:
        """The caller's own tensor is kept up to date, since another process may share it."""
        clock = self.parameter.clock
        if given is not None:
            clock[index] = float(given.real if torch.is_tensor(given) else given)
        if copy or not is_plain(given, torch.float32, torch.float64):
            given = torch.from_numpy(array := np.array(clock[index]))
        else:
            array = as_array(given)
        self.state.entries[name] = given
        slot.mirror_clock(index, array)

    def _needs_step(self) -> bool:
        """Where PyTorch's state has no count, ours has one only if resuming needs it."""
        own = self.parameter.settings
        rounds = own.state_dtype or self.parameter.weights.dtype in HALVES
        return bool(own.rule.counts_steps or rounds or own.average or own.group.l1)
