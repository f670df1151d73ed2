"""The part of `Fused` that the others build on: binding the parameters, and stepping them."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, cast

import torch

from downslope._engine.atomic import fork_safe_lock
from downslope._engine.plan import StepInfo, step_info
from downslope._engine.rule_parts import Rule
from downslope._engine.swap import Swap
from downslope.torch import _namesakes, _saving
from downslope.torch._binding import Binding, Gradients, Placement
from downslope.torch._groups import AVERAGE_STEP
from downslope.torch._hooks import untraced_caller, wrapped_when_needed


class EarlySteps(Protocol):
    """A step that a backward pass has begun."""

    def finish(self) -> None: ...
    def abandon(self) -> None: ...


@dataclass
class Internals:
    """All that an optimizer holds besides PyTorch's attributes.

    Lightning and Fabric wrap an optimizer in a subclass of its class, which forwards only the
    attributes that it lacks, and only for reading. So none of this may be a class attribute, and
    the wrapper and the optimizer must share one object.
    """

    owner: "weakref.ref[Any]"  # And not its wrapper.
    placement: Placement
    binding: Binding | None = None
    swap: Swap = field(default_factory=Swap)
    lock: Any = field(default_factory=fork_safe_lock)
    call_untraced: Callable[..., Any] = field(default_factory=untraced_caller)
    backward: Any = None  # A BackwardHandle.
    begun: EarlySteps | None = None
    after_loading: list[Callable[[], None]] = field(default_factory=list)  # For the next step.

    def names_in_use(self) -> set[str]:
        """Of the features that no parameter group shows."""
        features = {"state_dir": self.placement.files, "step_in_backward": self.backward}
        return {name for name, feature in features.items() if feature is not None}

    def abandon_begun_step(self) -> None:
        if self.begun is not None:
            self.begun.abandon()


class Stepping(torch.optim.Optimizer):
    _rule: ClassVar[Rule]
    _has_plain_steps: ClassVar[bool] = True  # Without a `_begin` or `_check_gradients` of its own.
    _internals: Internals

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return cls._rule

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @wrapped_when_needed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on every parameter that has a gradient. Returns what `closure` does."""
        internals, loss = self._internals, None
        if internals.swap.is_active:
            internals.swap.refuse("step")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with internals.lock:
            if internals.backward is not None:
                internals.backward._start_counting()
            if internals.begun is not None:
                internals.begun.finish()
            elif not (
                internals.binding and internals.binding.try_shortcut(self.param_groups, self.state)
            ):
                self._step_in_full()
        return loss

    def _step_in_full(self) -> None:
        if (found := self._binding_unless_deferred()) is None:
            return self._step_as_namesake()
        binding, gradients = found
        self._check_gradients(gradients.owners)
        self._begin(binding)(gradients)
        if self._has_plain_steps:
            binding.open_shortcut()

    def _begin(self, binding: Binding) -> Callable[[Gradients], None]:
        """Set this step's rates. Returns the function that steps what is left, and finishes."""
        steps = self._steps() if binding.averages else 0
        binding.begin_step(steps)
        return functools.partial(binding.step, steps)

    def _step_as_namesake(self) -> None:
        _namesakes.step(self)

    def _check_gradients(self, params: Sequence[torch.Tensor]) -> None:
        """For a rule that takes only some gradients."""

    def _binding_unless_deferred(self) -> tuple[Binding, Gradients] | None:
        """None if the step falls to PyTorch's own implementation."""
        internals = self._internals
        while internals.after_loading:
            internals.after_loading.pop()()
        if internals.binding is not None or not _namesakes.obstacle(self):
            try:
                found = self._current_binding()
                if not found[0].differentiable:
                    return found
            except (TypeError, ValueError):
                if not _namesakes.obstacle(self):
                    raise
        self.catch_up()
        internals.binding = None
        _namesakes.check_can_defer(self, cast(Exception, _namesakes.obstacle(self)))
        return None

    def _current_binding(self) -> tuple[Binding, Gradients]:
        internals = self._internals
        binding, internals.binding = internals.binding, None  # In case what follows fails half-way.
        try:
            if binding is not None and not binding.is_sound:
                binding = None
            if binding is None or not binding.follows(self.param_groups):
                placement = internals.placement
                binding = Binding(self.param_groups, self._choose_rule, placement, binding)
            binding.update(self.state, gradients := binding.gradients())
        except BaseException:
            if binding is not None:
                binding.plan.catch_up_all()
            raise
        internals.binding = binding
        return binding, gradients

    def catch_up(self, param: torch.Tensor | None = None, rows: Any = None) -> None:
        """With `lazy_rows`, give rows the decay, `l1` and averaging of the steps that they missed.

        Call it before a forward pass reads those rows, and before you save or evaluate the model.

        Args:
            param: The table. By default, all parameters catch up.
            rows: A tensor of row indices, of any shape. By default, all rows catch up.

        Examples:
            >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), False, sparse=True)
            >>> opt = dt.SGD(table.parameters(), 0.5, weight_decay=1, lazy_rows=True)
            >>> hook = table.register_forward_pre_hook(lambda m, x: opt.catch_up(m.weight, x[0]))
            >>> table(torch.tensor([0])).sum().backward()
            >>> opt.step()
            >>> table(torch.tensor([1])).item()
            0.5
        """
        with self._internals.lock:
            if (binding := self._internals.binding) is not None:
                binding.catch_up(param, rows, self.state)

    def _steps(self) -> int:
        """The steps taken so far. Where no group has the count, the busiest parameter's serves."""
        counted = max(group.get(AVERAGE_STEP) or 0 for group in self.param_groups)
        return int(counted) or self._most_steps_of_a_parameter()

    def _most_steps_of_a_parameter(self) -> int:
        counts = (float(entries.get("step", 0)) for entries in _saving.entries_of(self))
        return int(max(counts, default=0))

    @property
    def last_step(self) -> StepInfo:
        """The `grad_norm`, `step_norm` and `skipped` of the last step."""
        binding = self._internals.binding
        return StepInfo(None, None, False) if binding is None else step_info(binding.plan)
