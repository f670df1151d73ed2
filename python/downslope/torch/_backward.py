"""Stepping each parameter as soon as the backward pass has completed its gradient."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch

from downslope._engine.checks import integer
from downslope._engine.rule_parts import IN_BACKWARD
from downslope.torch import _namesakes, _stale_reads
from downslope.torch._binding import Binding, Gradients
from downslope.torch._peers import lightning, pytorch, transformers
from downslope.torch._stepping import Stepping


class SteppingInBackward(Stepping):
    def step_in_backward(self, accumulate: int = 1) -> "BackwardHandle":
        """Step each parameter as soon as its gradient is complete, and free that gradient.

        Keep calling `step()`, which finishes the step. The weights get the bits that they would
        without this. Nothing may read or change gradients or rates between `backward` and `step`.
        Returns a handle whose `remove()` undoes it.

        Args:
            accumulate: The number of backward passes that your loop runs for each `step()`.

        Examples:
            >>> w = torch.ones(1, requires_grad=True)
            >>> opt = dt.SGD([w], lr=0.25)
            >>> handle = opt.step_in_backward()
            >>> w.sum().backward()
            >>> w.item(), w.grad
            (0.75, None)
            >>> opt.step()
        """
        internals, accumulate = self._internals, integer("accumulate", accumulate, at_least=1)
        with internals.lock:
            check_groups(self.param_groups)
            for group in self.param_groups:
                self._choose_rule(group).refuse(IN_BACKWARD)
                if reason := _namesakes.obstacle(self, group):
                    raise type(reason)(f"{reason}, so step_in_backward cannot step it")
            _check_no_ddp(self._params())
            if internals.backward is not None:
                internals.backward.remove()
            internals.backward = handle = BackwardHandle(internals.owner(), accumulate)
            handle._attach(self._params())
        return handle

    def _on_gradient(self, param: torch.Tensor) -> None:
        internals = self._internals
        with internals.lock, torch.no_grad():
            handle = internals.backward
            if handle is None or param.grad is None or not handle._is_complete(param):
                return
            internals.swap.refuse("step in a backward pass")
            if internals.begun is None:
                check_groups(self.param_groups)
                _check_framework(handle.accumulate)
                if not handle._has_stepped:  # The model may have been wrapped since.
                    _check_no_ddp(self._params())
                    handle._has_stepped = True
                binding, _ = cast(Any, self._binding_unless_deferred())
                internals.begun = _BegunStep(self, binding, self._begin(binding))
            cast(_BegunStep, internals.begun).update(param)


class _BegunStep:
    def __init__(
        self, optimizer: Stepping, binding: Binding, rest: Callable[[Gradients], None]
    ) -> None:
        self._optimizer: Stepping = weakref.proxy(optimizer)
        self._binding, self._rest = binding, rest
        self._stepped: list[torch.Tensor] = []

    def update(self, param: torch.Tensor) -> None:
        binding = self._binding
        if (index := binding.index_of.get(id(param))) is None:
            return
        if binding.plan.has_updated(index):
            raise RuntimeError(
                "a parameter got another gradient after step_in_backward had stepped it. Call "
                "step() after each backward pass, or give accumulate the number of passes. "
                "Shared weights under activation checkpointing need use_reentrant=False"
            )
        self._optimizer._check_gradients([param])
        binding.update_one(index, self._optimizer.state)
        self._stepped.append(param)
        _stale_reads.watch(param)

    def finish(self) -> None:
        binding, optimizer = self._binding, self._optimizer
        self._release()
        retuned = any(bound.rate != bound.begun_at for bound in binding.groups)
        optimizer._check_gradients(binding.params)
        binding.update(optimizer.state)
        try:
            self._rest(binding.gradients())
        finally:
            if not binding.plan.is_begun:
                optimizer._internals.begun = None
        if retuned:
            raise RuntimeError(
                "lr was changed after the backward pass, so step_in_backward took this step at the "
                "earlier rate; set the rate before the backward pass, or after step()"
            )

    def abandon(self) -> None:
        self._release()
        self._optimizer._internals.begun = None

    def _release(self) -> None:
        while self._stepped:
            _stale_reads.release(self._stepped.pop())


class _Accumulation(NamedTuple):
    """A gradient, as the last of so many backward passes left it."""

    gradient: torch.Tensor
    version: int
    passes: int


class BackwardHandle:
    """What `step_in_backward` returns. `remove()` goes back to stepping in `step`."""

    def __init__(self, optimizer: Any, accumulate: int) -> None:
        self.accumulate = accumulate
        # A model must not keep an optimizer alive, and stepping, after its owner has dropped it.
        # A backward pass inside a compiled function would have its hooks traced.
        untraced = optimizer._internals.call_untraced
        self._hook = functools.partial(untraced, _on_gradient, weakref.ref(optimizer))
        self._optimizer = weakref.ref(optimizer)
        self._handles: list[Any] = []
        self._accumulations: dict[int, _Accumulation] = {}
        self._has_stepped = False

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
        if self.accumulate == 1:
            return True
        gradient = pytorch.local(cast(torch.Tensor, param.grad))
        last, version = self._accumulations.pop(id(param), None), pytorch.version_of(gradient)
        # A pass adds to the gradient in place. Any other change, as by `zero_grad`, starts afresh.
        goes_on = last is not None and last.gradient is gradient and last.version + 1 == version
        passes = last.passes + 1 if last is not None and goes_on else 1
        if passes < self.accumulate:
            self._accumulations[id(param)] = _Accumulation(gradient, version, passes)
        return passes >= self.accumulate

    def _start_counting(self) -> None:
        self._accumulations.clear()


def _on_gradient(optimizer: "weakref.ref[Any]", param: torch.Tensor) -> None:
    if (alive := optimizer()) is not None:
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
            if not all(map(pytorch.is_dtensor, trained)):
                raise ValueError(
                    "under DistributedDataParallel, ZeRO or any other averaging over ranks, "
                    "step_in_backward would see this rank's gradients before they are reduced; "
                    "shard the model with fully_shard, or step as usual"
                )


def _check_no_ddp(params: list[torch.Tensor]) -> None:
    """On one rank too, it expects the gradients that we would have freed."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    plain = {id(param) for param in params if not pytorch.is_dtensor(param)}
    if plain and not plain.isdisjoint(map(id, pytorch.params_under_ddp())):
        raise ValueError(
            "DistributedDataParallel needs the gradients that step_in_backward would free, even "
            "on one rank; use the model without that wrapper, or step as usual"
        )


def _check_framework(accumulate: int) -> None:
    """A framework that clips would find no gradients, and say nothing."""
    if (trainer := transformers.running_trainer()) is not None:
        clips = "set max_grad_norm=0" if (trainer.args.max_grad_norm or 0) > 0 else None
        name, batches = "gradient_accumulation_steps", trainer.args.gradient_accumulation_steps
    elif handling := lightning.gradient_handling():
        name, (clips, batches) = "accumulate_grad_batches", handling
    else:
        return
    if clips:
        raise ValueError(
            f"the trainer clips gradients, which step_in_backward frees before it can; "
            f"{clips}. The optimizer's clip_value works here"
        )
    if batches > accumulate:
        raise ValueError(
            f"the trainer has {name}={batches}, so call step_in_backward(accumulate={batches})"
        )
