"""Stepping each parameter as soon as the backward pass has completed its gradient."""

import collections
import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from downslope.torch import _sharding
from downslope.torch._callers import callers_in

_HUGGING_FACE = "transformers.trainer"
_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


class BackwardHandle:
    """What `step_in_backward` returns. `remove()` goes back to stepping in `step`."""

    def __init__(self, optimizer: Any, accumulate: int) -> None:
        self.accumulate = accumulate
        # A model must not keep an optimizer alive, and stepping, after its owner has dropped it.
        self._hook = functools.partial(_on_gradient, weakref.ref(optimizer))
        self._optimizer = weakref.ref(optimizer)
        self._handles: list[Any] = []
        self._counts: collections.Counter[int] = collections.Counter()

    def remove(self) -> None:
        """Remove the hooks. A step that is under way still needs its `step()`."""
        while self._handles:
            self._handles.pop().remove()
        if (optimizer := self._optimizer()) is not None and optimizer._internals.backward is self:
            optimizer._internals.backward = None

    def __enter__(self) -> "BackwardHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _attach(self, params: Iterable[torch.Tensor]) -> None:
        for param in dict.fromkeys(params):
            if param.requires_grad:
                self._handles.append(param.register_post_accumulate_grad_hook(self._hook))  # type: ignore[no-untyped-call]

    def _is_complete(self, param: torch.Tensor) -> bool:
        """Count one more gradient of it. One that some passes miss is left to `step`."""
        self._counts[id(param)] += 1
        return self._counts[id(param)] >= self.accumulate

    def _start_counting(self) -> None:
        self._counts.clear()


def _on_gradient(optimizer: "weakref.ref[Any]", param: torch.Tensor) -> None:
    if (alive := optimizer()) is not None and param.grad is not None:
        alive._on_gradient(param)


def check_groups(groups: Iterable[Mapping[str, Any]]) -> None:
    distributed = torch.distributed
    among_ranks = distributed.is_available() and distributed.is_initialized()
    for group in groups:
        if (
            group.get("clip_norm") not in (None, float("inf"))
            or group.get("on_nonfinite") == "skip"
        ):
            raise ValueError(
                "clip_norm and on_nonfinite='skip' need all gradients at once, and "
                "step_in_backward never has them; use clip_value or on_nonfinite='raise'"
            )
        if among_ranks and distributed.get_world_size() > 1:
            trained = (param for param in group["params"] if param.requires_grad)
            if not all(map(_sharding.is_dtensor, trained)):
                raise ValueError(
                    "under DistributedDataParallel, ZeRO or any other averaging over ranks, "
                    "step_in_backward would see this rank's gradients before they are reduced; "
                    "shard the model with fully_shard, or step as usual"
                )


def check_framework(accumulate: int) -> None:
    """A framework that clips would find no gradients, and say nothing."""
    for module, trainer in callers_in(_HUGGING_FACE, *_LIGHTNING):
        if module.startswith(_HUGGING_FACE) and hasattr(trainer, "args"):
            clips = (trainer.args.max_grad_norm or 0) > 0 and "set max_grad_norm=0"
            name, batches = "gradient_accumulation_steps", trainer.args.gradient_accumulation_steps
        elif hasattr(trainer, "gradient_clip_val"):
            clips = trainer.gradient_clip_val and "set gradient_clip_val=None"
            owner = trainer.lightning_module.configure_gradient_clipping.__qualname__
            if not owner.startswith("LightningModule."):
                clips = "remove configure_gradient_clipping"
            name, batches = "accumulate_grad_batches", trainer.accumulate_grad_batches
        else:
            continue
        if clips:
            raise ValueError(
                f"the trainer clips gradients, which step_in_backward frees before it can; "
                f"{clips}. The optimizer's clip_value works here"
            )
        if batches > accumulate:
            raise ValueError(
                f"the trainer has {name}={batches}, so call step_in_backward(accumulate={batches})"
            )
