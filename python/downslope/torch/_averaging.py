"""The part of `Fused` that reads the averaged weights, and lends them to the parameters."""

import contextlib
from collections.abc import Iterator

import torch

from downslope._engine.swap import Exchange
from downslope.torch import _sharding
from downslope.torch._peers.pytorch import is_dtensor
from downslope.torch._stepping import Stepping


class Averaging(Stepping):
    def _averages(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        self.catch_up()
        steps = self._steps()
        for group in self.param_groups:
            if (average := group.get("average")) is None:
                name = self._choose_rule(group).kernel(group, strict=False).average
            else:
                name = "average" if steps >= average._first_step() else None
            for param in group["params"]:
                entries = self.state.get(param, {})
                begun = name in entries and (average is not None or entries["step"] > 0)
                yield param, entries[name] if begun else param

    @property
    def averaged(self) -> list[torch.Tensor]:
        """A copy of each parameter's average, in the order of the groups."""
        with self._internals.lock:
            return [mean.detach().to(param.dtype, copy=True) for param, mean in self._averages()]

    @contextlib.contextmanager
    def use_averaged(self) -> Iterator[None]:
        """Put the averaged weights into the parameters for the length of a `with` block.

        Afterwards they have their old values, dtype and memory, even if the model was cast.
        """

        def exchanges() -> Iterator[Exchange]:
            pairs = list(self._averages())
            if changed := [param for param, mean in pairs if mean is not param]:
                reshard = _sharding.resharder(changed)
                yield Exchange(reshard, reshard)
            yield from (lend(param, mean) for param, mean in pairs)

        with self._internals.swap.applied(self._internals.lock, exchanges):
            yield


def lend(tensor: torch.Tensor, values: torch.Tensor) -> Exchange:
    """Give a tensor these values, unless they are itself, and then take back all that it was."""
    held = tensor.detach()
    old = None if values is tensor else held.clone()

    def do() -> None:
        if old is not None:
            held.copy_(values)

    def undo() -> None:
        if not is_dtensor(tensor):  # A cast, as by `model.bfloat16()`, gives it other memory.
            gradient, is_cast = (
                tensor.grad,
                (tensor.dtype, tensor.device) != (held.dtype, held.device),
            )
            tensor.data = held
            if is_cast and gradient is not None:
                gradient.data = gradient.to(held)
        if old is not None:
            tensor.detach().copy_(old)

    return Exchange(do, undo)
