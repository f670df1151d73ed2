"""What all the classes share: the step, the state in both directions, and averaging."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import torch

from downslope._engine import pickling
from downslope._engine.atomic import fork_safe_lock, run_to_the_end
from downslope._engine.checks import number
from downslope._engine.plan import StepInfo, step_info
from downslope._engine.rule_parts import Rule
from downslope.torch import _namesakes, _saving, _sharding
from downslope.torch._binding import Binding
from downslope.torch._groups import AVERAGE_STEP, DEFAULTS, BoundGroup
from downslope.torch._hooks import wrapped_when_needed


@dataclass
class _Internals:
    """All that an optimizer holds besides PyTorch's attributes.

    Lightning and Fabric wrap an optimizer in a subclass of its class, which forwards only the
    attributes that it lacks, and only for reading. So none of this may be a class attribute, and
    the wrapper and the optimizer must share one object.
    """

    zero_group: Any = None
    binding: Binding | None = None
    swapped: bool = False
    lock: Any = field(default_factory=fork_safe_lock)


class Fused(torch.optim.Optimizer):
    """It comes before a namesake from torch.optim among the bases of a class, and replaces it."""

    _rule: ClassVar[Rule]
    _marks: ClassVar[tuple[str, ...]]  # Keys of a group that every state dict of this class has.
    _more_keywords: ClassVar[tuple[str, ...]] = ()  # Settings of the rule that PyTorch's lacks.

    def __init__(self, params: Any, own: dict[str, Any], shared: dict[str, Any]) -> None:
        for keyword in shared.keys() - DEFAULTS.keys() - {*self._more_keywords}:
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        self._internals = _Internals(_sharding.enclosing_zero_group())
        if namesake := _namesakes.namesake_of(type(self)):
            _namesakes.check_arguments(namesake, own)
        number("lr", own["lr"].item() if torch.is_tensor(own["lr"]) else own["lr"], at_least=0)
        BoundGroup(own | shared, self._choose_rule, strict=not namesake)
        torch.optim.Optimizer.__init__(self, params, own | shared)

    @classmethod
    def _choose_rule(cls, keywords: Mapping[str, Any]) -> Rule:
        return cls._rule

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            BoundGroup(param_group, self._choose_rule)
            if reason := _namesakes.obstacle(self, now=False):
                _namesakes.check_can_defer(self, reason)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if param_group.get("average") is not None:
            param_group.setdefault(AVERAGE_STEP, 0)

    @wrapped_when_needed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on every parameter that has a gradient. Returns what `closure` does."""
        internals, loss = self._internals, None
        if internals.swapped:
            self._refuse_while_swapped("step")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with internals.lock:
            if (binding := self._binding_unless_deferred()) is None:
                _namesakes.step(self)
            else:
                self._step(binding)
        return loss

    def _step(self, binding: Binding) -> None:
        steps = self._steps() if binding.averages else 0
        binding.begin_step(steps)
        binding.step(steps)

    def _binding_unless_deferred(self) -> Binding | None:
        """None if the step falls to PyTorch's own implementation."""
        internals = self._internals
        if internals.binding is not None or not _namesakes.obstacle(self):
            try:
                binding = self._current_binding()
                if not binding.differentiable:
                    return binding
            except (TypeError, ValueError):
                if not _namesakes.obstacle(self):
                    raise
        self.catch_up()
        internals.binding = None
        _namesakes.check_can_defer(self, cast(Exception, _namesakes.obstacle(self)))
        return None

    def _current_binding(self, *, copy_state: bool = False) -> Binding:
        internals = self._internals
        binding, internals.binding = internals.binding, None  # In case what follows fails half-way.
        try:
            if binding is None or not binding.follows(self.param_groups):
                binding = Binding(
                    self.param_groups, self._choose_rule, internals.zero_group, binding
                )
            binding.update(self.state, copy_state=copy_state)
        except BaseException:
            if binding is not None:
                binding.plan.catch_up_all()
            raise
        internals.binding = binding
        return binding

    def catch_up(self, param: torch.Tensor | None = None, rows: Any = None) -> None:
        """With `lazy_rows`, give rows the decay, `l1` and averaging of the steps that they missed.

        Call it before a forward pass reads those rows, and before you save or evaluate the model.

        param: The table. By default, all parameters catch up.
        rows: A tensor of row indices, of any shape. By default, all rows catch up.

        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), False, sparse=True)
        >>> opt = dt.SGD(table.parameters(), 0.5, weight_decay=1, lazy_rows=True)
        >>> hook = table.register_forward_pre_hook(lambda m, args: opt.catch_up(m.weight, args[0]))
        >>> table(torch.tensor([0])).sum().backward()
        >>> opt.step()
        >>> table(torch.tensor([1])).item()
        0.5
        """
        with self._internals.lock:
            if (binding := self._internals.binding) is not None:
                binding.catch_up(param, rows, self.state)

    def _share_memory(self) -> None:
        with self._internals.lock:
            self.catch_up()
            params = [param for group in self.param_groups for param in group["params"]]
            trained = [index for index, param in enumerate(params) if param.requires_grad]
            binding, self._internals.binding = self._current_binding(), None
            binding.bind(trained, self.state, all_=True)
            for tensor in binding.tensors():
                for entry in tensor.entries.values():
                    entry.share_memory_()

    def _steps(self) -> int:
        """The steps taken so far. Where no group has the count, the busiest parameter's serves."""
        counted = max(group.get(AVERAGE_STEP) or 0 for group in self.param_groups)
        return int(counted) or self._most_steps_of_a_parameter()

    def _most_steps_of_a_parameter(self) -> int:
        counts = (float(entries.get("step", 0)) for entries in _saving.entries_of(self))
        return int(max(counts, default=0))

    def _refuse_while_swapped(self, action: str) -> None:
        if self._internals.swapped:
            raise RuntimeError(
                f"cannot {action} inside use_averaged(): the parameters hold the average"
            )

    @property
    def last_step(self) -> StepInfo:
        """The `grad_norm`, `step_norm` and `skipped` of the last step."""
        binding = self._internals.binding
        return StepInfo(None, None, False) if binding is None else step_info(binding.plan)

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
        """Put the averaged weights into the parameters for the length of a `with` block."""
        internals = self._internals
        pairs = [(param, mean) for param, mean in self._averages() if mean is not param]
        reshard = _sharding.resharder([param for param, _ in pairs])
        undo: list[Any] = [functools.partial(setattr, internals, "swapped", internals.swapped)]
        try:
            with internals.lock:
                internals.swapped = True
                reshard()
                for param, mean in pairs:
                    undo.append(functools.partial(param.detach().copy_, param.detach().clone()))
                    param.detach().copy_(mean)
            yield
        finally:
            with internals.lock:
                run_to_the_end([reshard, *undo[::-1]])

    def state_dict(self) -> dict[str, Any]:
        """As torch.optim's. It leaves out `project` and `average`, which the constructor gives."""
        self.catch_up()
        with self.register_state_dict_post_hook(lambda _, s: self._export(s), prepend=True):
            return super().state_dict()

    def _export(self, saved: dict[str, Any]) -> None:
        _saving.export(saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in this class's state, or its namesake's in torch.optim, after checking it."""
        internals = self._internals
        before = self.state, self.param_groups, internals.binding
        given: dict[Any, Any] = {}

        def withhold_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # PyTorch would copy it, and round it to each parameter's dtype.
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            others = dict(saved["state"])
            given.update({index: others.pop(key, None) for index, key in enumerate(keys)})
            return {**saved, "state": others}

        def finish(_: torch.optim.Optimizer) -> None:
            for old, new in zip(before[1], self.param_groups, strict=True):
                if not all(name in new for name in self._marks):
                    raise ValueError(f"the state was not saved by a {type(self).__name__}")
                _saving.complete_group(old, new, self.defaults)
            params = (param for group in self.param_groups for param in group["params"])
            self.state.update({p: dict(given[k]) for k, p in enumerate(params) if given[k]})
            self._check_saved_state()
            internals.binding = None
            if _namesakes.obstacle(self):
                _saving.move_to_parameters(self)
                return
            for group in self.param_groups:
                if AVERAGE_STEP in group:  # A partial load leaves the count of a new optimizer.
                    least = self._most_steps_of_a_parameter()
                    group[AVERAGE_STEP] = max(group[AVERAGE_STEP], least)
            self._current_binding(copy_state=True)

        with (
            internals.lock,
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except BaseException:
                self.state, self.param_groups, internals.binding = before
                raise

    def _check_saved_state(self) -> None:
        for group in self.param_groups:
            kernel = self._choose_rule(group).kernel(group, strict=False)
            for param in group["params"]:
                own = kernel.for_shape(param.shape)
                needed = {state.name for state in (*own.states, *own.scalars)} - {"momentum_buffer"}
                entries = self.state.get(param, {})
                has_ours = not entries.keys().isdisjoint({"step", *needed})
                if has_ours and (missing := needed - entries.keys()):
                    raise ValueError(f"the saved state lacks {', '.join(sorted(missing))}")

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return pickling.wrap(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For pickles, and for `load_state_dict`. Both hold PyTorch's own attributes."""
        torch.optim.Optimizer.__setstate__(self, pickling.unwrap(state)[1])
        if not hasattr(self, "_internals"):
            self._internals = _Internals()
