"""What all the classes share: the step, the state in both directions, and averaging."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import torch

from downslope._engine import pickling
from downslope._engine.atomic import fork_safe_lock, run_to_the_end
from downslope._engine.checks import integer, number
from downslope._engine.plan import StepInfo, step_info
from downslope._engine.rule_parts import Rule
from downslope._engine.state_files import StateFiles
from downslope._engine.storage import Encoded
from downslope.torch import _backward, _namesakes, _saving, _sharding
from downslope.torch._backward import BackwardHandle
from downslope.torch._binding import Binding, Fills, Gradients, Placement
from downslope.torch._groups import AVERAGE_STEP, DEFAULTS, BoundGroup
from downslope.torch._hooks import wrapped_when_needed


@dataclass
class _Internals:
    """All that an optimizer holds besides PyTorch's attributes.

    Lightning and Fabric wrap an optimizer in a subclass of its class, which forwards only the
    attributes that it lacks, and only for reading. So none of this may be a class attribute, and
    the wrapper and the optimizer must share one object.
    """

    owner: "weakref.ref[Fused]"  # And not its wrapper.
    placement: Placement
    binding: Binding | None = None
    swapped: bool = False
    lock: Any = field(default_factory=fork_safe_lock)
    backward: BackwardHandle | None = None
    finish: Callable[[], None] | None = None  # Of a step that a backward pass has begun.

    def names_in_use(self) -> set[str]:
        """Of the features that no parameter group shows."""
        features = {"state_dir": self.placement.files, "step_in_backward": self.backward}
        return {name for name, feature in features.items() if feature is not None}


def _files_in(directory: Any) -> StateFiles | None:
    return None if directory is None else StateFiles(directory)


class Fused(torch.optim.Optimizer):
    """It comes before a namesake from torch.optim among the bases of a class, and replaces it."""

    _rule: ClassVar[Rule]
    _marks: ClassVar[tuple[str, ...]]  # Keys of a group that every state dict of this class has.
    _more_keywords: ClassVar[tuple[str, ...]] = ()  # Settings of the rule that PyTorch's lacks.

    _has_plain_steps: ClassVar[bool] = True  # Without a `_begin` or `_check_gradients` of its own.

    def __init__(self, params: Any, own: dict[str, Any], shared: dict[str, Any]) -> None:
        directory, group = shared.pop("state_dir", None), shared.pop("process_group", None)
        for keyword in shared.keys() - DEFAULTS.keys() - {*self._more_keywords}:
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        groups = _sharding.check_process_group(group), _sharding.enclosing_zero_group()
        self._internals = _Internals(weakref.ref(self), Placement(*groups, _files_in(directory)))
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
            if param_group.get("state_dir") and self._internals.placement.files is None:
                raise ValueError("state_dir is for the whole optimizer, and not for one group")
            if reason := _namesakes.obstacle(self, param_group):
                _namesakes.check_can_defer(self, reason)
            if backward := self._internals.backward:
                _backward.check_groups([param_group])
                backward._attach(param_group["params"])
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
            if internals.backward is not None:
                internals.backward._start_counting()
            if internals.finish is not None:
                self._finish_begun_step()
            elif internals.binding and internals.binding.try_shortcut(
                self.param_groups, self.state
            ):
                pass
            elif (found := self._binding_unless_deferred()) is None:
                self._step_as_namesake()
            else:
                self._check_gradients(found[1].owners)
                self._begin(found[0])(found[1])
                if self._has_plain_steps:
                    found[0].open_shortcut()
        return loss

    def _begin(self, binding: Binding) -> Callable[[Gradients], None]:
        """Set this step's rates. Returns the function that steps what is left, and finishes."""
        steps = self._steps() if binding.averages else 0
        binding.begin_step(steps)
        return functools.partial(binding.step, steps)

    def _step_as_namesake(self) -> None:
        _namesakes.step(self)

    def _check_gradients(self, params: Sequence[torch.Tensor]) -> None:
        """For a rule that takes only some gradients."""

    def step_in_backward(self, accumulate: int = 1) -> BackwardHandle:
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
            _backward.check_groups(self.param_groups)
            for group in self.param_groups:
                if reason := _namesakes.obstacle(self, group):
                    raise type(reason)(f"{reason}, so step_in_backward cannot step it")
            if internals.backward is not None:
                internals.backward.remove()
            internals.backward = handle = BackwardHandle(internals.owner(), accumulate)
            handle._attach(param for group in self.param_groups for param in group["params"])
        return handle

    def _on_gradient(self, param: torch.Tensor) -> None:
        internals = self._internals
        with internals.lock, torch.no_grad():
            if internals.backward is None or not internals.backward._is_complete(param):
                return
            self._refuse_while_swapped("step in a backward pass")
            if internals.finish is None:
                _backward.check_groups(self.param_groups)
                _backward.check_framework(internals.backward.accumulate)
                internals.finish = self._begin(cast(Any, self._binding_unless_deferred())[0])
            binding = cast(Binding, internals.binding)
            if (index := binding.index_of.get(id(param))) is None:
                return
            if binding.plan.has_updated(index):
                raise RuntimeError(
                    "a parameter got another gradient after step_in_backward had stepped it. Call "
                    "step() after each backward pass, or give accumulate the number of passes. "
                    "Shared weights under activation checkpointing need use_reentrant=False"
                )
            self._check_gradients([param])
            binding.update_one(index, self.state)

    def _finish_begun_step(self) -> None:
        internals = self._internals
        binding, finish = cast(Binding, internals.binding), internals.finish
        assert finish is not None
        retuned = any(bound.rate != bound.begun_at for bound in binding.groups)
        self._check_gradients(binding.params)
        binding.update(self.state)
        try:
            finish(binding.gradients())
        finally:
            if not binding.plan.is_begun:
                internals.finish = None
        if retuned:
            raise RuntimeError(
                "lr was changed after the backward pass, so step_in_backward took this step at the "
                "earlier rate; set the rate before the backward pass, or after step()"
            )

    def _binding_unless_deferred(self) -> tuple[Binding, Gradients] | None:
        """None if the step falls to PyTorch's own implementation."""
        internals = self._internals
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

    def _share_memory(self) -> None:
        with self._internals.lock:
            self.catch_up()
            self._internals.finish = None
            params = [param for group in self.param_groups for param in group["params"]]
            trained = [index for index, param in enumerate(params) if param.requires_grad]
            binding, self._internals.binding = self._current_binding()[0], None
            binding.bind(trained, self.state, all_=True)
            for tensor in binding.tensors():
                for entry in tensor.state.entries.values():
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
        """Copy in this class's state, or its namesake's in torch.optim, after checking it.

        The state is converted to this optimizer's `state_dtype` and `master_weights`, if it was
        given any. The old state is let go before the new one takes memory.
        """
        internals = self._internals
        before: list[Any] = [self.state, self.param_groups, internals.binding]
        given: dict[Any, Any] = {}

        def withhold_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # PyTorch would copy it, and round it to each parameter's dtype.
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            others = dict(saved["state"])
            given.update({index: others.pop(key, None) for index, key in enumerate(keys)})
            return {**saved, "state": others}

        def finish(_: torch.optim.Optimizer) -> None:
            fills = self._prepare_loaded(before[1], given, _saving.addresses_in(before[0]))
            forget = functools.partial(setattr, internals, "finish", None)
            run_to_the_end([before.clear, forget, *fills])

        with (
            internals.lock,
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except BaseException:
                if before:
                    self.state, self.param_groups, internals.binding = before
                raise

    def _prepare_loaded(
        self, old_groups: list[dict[str, Any]], given: dict[int, Any], own_memory: set[int]
    ) -> Fills:
        """torch.distributed.checkpoint loads into our own tensors, which then need no copy."""
        internals = self._internals
        for old, new in zip(old_groups, self.param_groups, strict=True):
            if not all(name in new for name in self._marks):
                raise ValueError(f"the state was not saved by a {type(self).__name__}")
            _saving.complete_group(old, new, self.defaults)
        params = [param for group in self.param_groups for param in group["params"]]
        self.state.update({p: dict(given[k]) for k, p in enumerate(params) if given[k]})
        self._check_saved_state()
        internals.binding = None
        if _namesakes.obstacle(self):
            _saving.move_to_parameters(self)
            return []
        for group in self.param_groups:
            if AVERAGE_STEP in group:  # A partial load leaves the count of a new optimizer.
                group[AVERAGE_STEP] = max(group[AVERAGE_STEP], self._most_steps_of_a_parameter())
        if internals.placement.files is not None:
            internals.placement.files.start_afresh()
        internals.binding = Binding(self.param_groups, self._choose_rule, internals.placement)
        return internals.binding.prepare(range(len(params)), self.state, own_memory=own_memory)

    def _check_saved_state(self) -> None:
        for group in self.param_groups:
            kernel = self._choose_rule(group).kernel(group, strict=False)
            for param in group["params"]:
                own = kernel.for_shape(param.shape)
                needed = {state.name for state in (*own.states, *own.scalars)} - {"momentum_buffer"}
                entries = self.state.get(param, {})
                found = {name for name in ("step", *needed) if Encoded.find(entries, name)}
                if found and (missing := needed - found):
                    raise ValueError(f"the saved state lacks {', '.join(sorted(missing))}")

    def __getstate__(self) -> dict[str, Any]:
        process_group, _, files = self._internals.placement
        if process_group is not None:
            raise TypeError("an optimizer with a process_group cannot be pickled; use state_dict")
        self.catch_up()
        directory = {} if files is None else {"state_dir": str(files.directory)}
        return pickling.wrap(super().__getstate__() | directory)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For pickles, and for `load_state_dict`. Both hold PyTorch's own attributes."""
        attributes = pickling.unwrap(state)[1]
        directory = attributes.pop("state_dir", None)
        torch.optim.Optimizer.__setstate__(self, attributes)
        if not hasattr(self, "_internals"):
            self._internals = _Internals(weakref.ref(self), Placement(files=_files_in(directory)))
