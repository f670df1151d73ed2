"""One tensor of weights and its state, seen as the arrays that the kernels take."""

from typing import Any

import numpy as np
import torch

from downslope._checks import Array
from downslope.optimizers._gradients import Rows, obstacle_to_rows
from downslope.optimizers._parameter import BFLOAT16, Parameter
from downslope.optimizers._settings import Settings
from downslope.torch import _sharding
from downslope.torch._sharding import local, local_like

_DTYPES = {
    np.dtype(np.float32): torch.float32,
    np.dtype(np.float64): torch.float64,
    BFLOAT16: torch.bfloat16,
}


def check_tensor(name: str, param: torch.Tensor) -> None:
    if param.dtype not in _DTYPES.values():
        raise TypeError(f"{name} has dtype {param.dtype}, but must be float32, float64 or bfloat16")
    if param.device.type != "cpu":
        raise ValueError(f"{name} is on {param.device}, but downslope runs on the CPU alone")
    if param.layout != torch.strided:
        raise TypeError(f"{name} has layout {param.layout}, but must be dense")


def _as_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().resolve_neg()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class BoundTensor:
    """The arrays have the tensor's axes in memory order, which makes channels-last contiguous.

    A tensor that no order makes contiguous, or whose set would notice the order, is `staged`: it
    is copied in before each step and back afterwards.
    """

    def __init__(self, name: str, param: torch.Tensor, settings: Settings) -> None:
        check_tensor(name, param)
        _sharding.check_set_is_local(name, param, settings.project)
        self.param, self.own = param, local(param).detach()
        array, self._axes = _as_array(self.own), None
        if any(
            stride == 0 and n > 1 for stride, n in zip(self.own.stride(), array.shape, strict=True)
        ):
            raise ValueError(f"{name} is an expanded tensor, whose entries share memory; clone it")
        if not array.flags.forc and _sharding.ignores_layout(settings.project):
            self._axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            array = array.transpose(self._axes)
        self.staged = not array.flags.forc
        self.parameter = Parameter(name, array.copy() if self.staged else array, settings)
        self.weights = self._as_tensor(self.parameter.weights)
        # Whether the plan can read a gradient with the same strides as it is.
        self.is_plain = self._axes is None and local(param) is param

    def _as_tensor(self, array: Array) -> torch.Tensor:
        array = array if self._axes is None else array.transpose(np.argsort(self._axes))
        return torch.from_numpy(array).view(_DTYPES[array.dtype])

    def _in_order(self, tensor: torch.Tensor) -> Array:
        return _as_array(tensor) if self._axes is None else _as_array(tensor).transpose(self._axes)

    def gradient(self, grad: torch.Tensor) -> Array | Rows:
        grad, parameter = local_like(grad, self.param), self.parameter
        if grad.is_sparse and grad.sparse_dim() == 1 and self._axes is None:
            # torch.optim.SGD keeps every row's momentum going, and so must this.
            coasts = parameter.settings.rule.kernel in ("momentum", "nesterov")
            if not coasts and not obstacle_to_rows(parameter):
                values = grad._values().detach().to(_DTYPES[parameter.real])
                return Rows(grad._indices()[0].numpy(), values.numpy())
        return self._in_order(grad.to_dense().to(self.own.dtype))

    def adopt_state(self, state: dict[str, Any], *, copy: bool) -> None:
        """Use the state's own memory where it is laid out as the kernels need."""
        parameter = self.parameter
        for name, dtype in parameter.state_dtypes().items():
            if (tensor := state.get(name)) is None:
                continue
            if tensor.shape != self.param.shape:
                raise ValueError(
                    f"{name} of {parameter.name} has shape {tuple(tensor.shape)}, "
                    f"but the parameter has {tuple(self.param.shape)}"
                )
            tensor = local_like(tensor, self.param)
            if not copy and tensor.dtype == _DTYPES[dtype] and tensor.layout == torch.strided:
                array = self._in_order(tensor)
                if array.flags[parameter.order] and array.flags.aligned:
                    parameter.state[name] = array

    def publish_state(self, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """The entries that view the kernels' arrays, filled from `state` where it has them."""
        parameter, views = self.parameter, {}
        own = parameter.settings
        is_sgd = own.rule.kernel in ("sgd", "momentum", "nesterov")
        rounds = own.narrow_state or parameter.weights.dtype == BFLOAT16
        if not is_sgd or rounds or own.average or own.group.l1 or "step" in state:
            views["step"] = torch.from_numpy(parameter.clock)[0]
        if "step" in state:
            steps = float(state["step"])
        else:  # torch.optim.SGD counts no steps, so take it to be long under way.
            steps = 1e6 if state.get("momentum_buffer") is not None else 0
        # What the buffer would hold had every gradient been 1. The first is not dampened.
        mu, gain = float(settings.get("momentum", 0)), 1 - float(settings.get("dampening", 0))
        older = max(steps - 1, 0)
        carry = mu**older + gain * (older if mu == 1 else (1 - mu**older) / (1 - mu))
        parameter.clock[:] = steps, carry if steps else 0

        for name, array in parameter.state.items():
            view, source = self._as_tensor(array), state.get(name)
            if source is None and name == "average":
                view.copy_(self.own)
            elif (
                source is not None
                and (source := local_like(source, self.param).to_dense()).data_ptr()
                != view.data_ptr()
            ):
                view.copy_(source)
            views[name] = _sharding.whole_like(view, self.param)
        return views
