"""An optimizer's tensors, bound to a plan, and bound again singly as the program changes them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from downslope import _core
from downslope._engine import storage
from downslope._engine.atomic import all_or_nothing, run_to_the_end
from downslope._engine.checks import Array
from downslope._engine.gradients import row_indices
from downslope._engine.parameter import Parameter, allocate_state
from downslope._engine.settings import whole_step_options
from downslope._engine.state_files import StateFiles
from downslope._engine.transforms import run_transforms
from downslope.torch import _sharding
from downslope.torch._groups import AVERAGE_STEP, WHOLE_STEP, BoundGroup, ChooseRule
from downslope.torch._library import TorchLibrary
from downslope.torch._tensors import CARRY, BoundTensor

State = dict[Any, Any]
_WORTH_RELEASING = 1 << 20  # Bytes of a gradient. Releasing memory walks the whole heap.
# So that backward through a graph that saved the old weights fails, as it must.
_mark_changed = torch.autograd.graph.increment_version
Fills = list[Callable[[], None]]


class Placement(NamedTuple):
    """Where an optimizer's norms are reduced, and where its state lives."""

    process_group: Any = None
    zero_group: Any = None
    files: StateFiles | None = None


class Gradients(NamedTuple):
    of_each: list[Any]  # Parameter, or None.
    owners: list[torch.Tensor]  # The parameters that have one.


class Binding:
    """One list of groups and parameters. Those that have a gradient or state are bound.

    Binding changes no value. It holds no reference to the optimizer, which is so freed at once.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        choose_rule: ChooseRule,
        placement: Placement,
        earlier: "Binding | None" = None,
    ) -> None:
        """What `earlier` has bound carries over, if the parameter and its settings are the same."""
        if earlier is not None:
            earlier.plan.catch_up_all()
        kept = {id(bound.group): bound for bound in earlier.groups} if earlier else {}
        self.groups: list[BoundGroup] = [
            bound
            if (bound := kept.get(id(group))) and bound.follow()
            else BoundGroup(group, choose_rule)
            for group in param_groups
        ]
        self._sizes = [len(group["params"]) for group in param_groups]
        self.params = [param for group in param_groups for param in group["params"]]
        self._places = [
            (bound, k) for bound in self.groups for k in range(len(bound.group["params"]))
        ]
        self._tensors: list[BoundTensor | None] = [None] * len(self.params)
        self._slots: list[_core.Slot | None] = [None] * len(self.params)
        self._staged: dict[int, BoundTensor] = {}
        self._eager: set[int] = set()
        self._has_lazy_rows = any(bound.lazy_rows for bound in self.groups)
        self.averages = [bound.group for bound in self.groups if bound.settings.average]
        self.differentiable = any(group.get("differentiable") for group in param_groups)
        own = {name for bound in self.groups for name in bound.settings.kernel.names}
        self._arrays = {*itertools.chain(*map(storage.names_of, own)), *storage.MASTER_NAMES}
        self._names = self._arrays | ({"step", "average"} if self.averages else {"step"})
        self._watch = _core.Watch(self.params, tuple(self._names))
        self._placement, self._earlier = placement, earlier
        make_totals = self.groups[0].settings.rule.totals
        self.totals: Any = make_totals and make_totals()
        self.plan: _core.Plan = self._make_plan()
        self.is_sound = True  # False once following a change has failed half-way.
        kernel_groups = [bound.settings.group for bound in self.groups]
        self._shortcut = _core.TorchShortcut(
            self.plan, self._watch, kernel_groups, self._sizes, _mark_changed
        )

    @functools.cached_property
    def index_of(self) -> dict[int, int]:
        """By the `id` of a parameter."""
        return {id(param): index for index, param in enumerate(self.params)}

    def _make_plan(self) -> _core.Plan:
        whole = self.groups[0].keywords
        for name in WHOLE_STEP:
            if any(bound.keywords[name] != whole[name] for bound in self.groups):
                raise ValueError(
                    f"{name} applies to the whole step, so all groups must agree on it"
                )
        mode, limit, track = whole_step_options(whole)
        needs_norm = track or limit < float("inf") or mode.name == "SKIP" or bool(self.totals)
        _sharding.check_offloading(needs_norm, (bound.settings for bound in self.groups))
        given, zero_group, _ = self._placement
        reduce = _sharding.norm_reducer(self.params, given, zero_group) if needs_norm else None
        read = functools.partial(_read, self._tensors)
        plan = _core.Plan(len(self.params), read, mode, limit, track, reduce)
        plan.borrows_openmp = True
        parameter_at = functools.partial(_parameter_at, self._tensors)
        transform = functools.partial(run_transforms, parameter_at, TorchLibrary())
        plan.set_hooks(transform, self.totals and self.totals.take_totals)
        return plan

    def follows(self, param_groups: list[dict[str, Any]]) -> bool:
        """Whether the groups are still those that it was built for. Also takes their numbers."""
        if not self._watch.lists_same(param_groups, self._sizes):
            return False
        for bound, group in zip(self.groups, param_groups, strict=True):
            if bound.group is not group or not bound.follow():
                return False
        return True

    def open_shortcut(self) -> None:
        """After a step. The next ones can do without Python, if they need only new rates."""
        is_settled = all(bound.is_settled for bound in self.groups) and not self._touches_idle()
        self._shortcut.open([bound.group for bound in self.groups] if is_settled else [])

    def try_shortcut(self, param_groups: list[dict[str, Any]], state: State) -> bool:
        """Take a whole step, or else return False."""

        def follow(changes: tuple[list[int], list[int]]) -> bool:
            self.is_sound = False
            with contextlib.suppress(TypeError, ValueError):  # The long way decides about those.
                self._follow(changes, state)
                self.is_sound = True
            return self.is_sound and not self._touches_idle()

        return self.is_sound and self._shortcut.step(param_groups, state, follow)

    def _touches_idle(self) -> bool:
        """Whether a step may change parameters that have no gradient."""
        return bool(self.averages or self._staged or self._eager or self._has_lazy_rows)

    def gradients(self) -> Gradients:
        return Gradients(*self._watch.gradients())

    def update(self, state: State, gradients: Gradients | None = None) -> None:
        """Bind what has changed. If this raises, the binding must be dropped.

        Given the `gradients`, it may pass over parameters that their step will not touch.
        """
        if self.differentiable:
            return
        self._shortcut.open([])
        if self._earlier is not None:
            self._carry_over(self._earlier, state)
            self._earlier = None
        if gradients is not None and not self._touches_idle():
            try:
                return self._follow(self._watch.changes(state, gradients.of_each), state)
            except ValueError:
                pass  # An array may only seem to overlap an idle one, which has moved away.
        self._follow(self._watch.changes(state, None), state)

    def _follow(self, changes: tuple[list[int], list[int]] | None, state: State) -> None:
        if changes is None:
            return
        moved, changed = changes
        self._follow_moves(moved, state)
        if changed:
            if not self.plan.is_begun:
                for bound in self.groups:
                    bound.settings.group.lr = bound.rate  # Some state starts from it.
            self.bind(changed, state)
        self.plan.check_disjoint()

    def _follow_moves(self, moved: list[int], state: State) -> None:
        for index in moved:
            if (tensor := self._tensors[index]) is not None:
                self.plan.move_weights(index, tensor.follow_move())
                self._watch.record(index, state.get(tensor.param), True)

    def _carry_over(self, earlier: "Binding", state: State) -> None:
        stale = set(itertools.chain(*earlier._watch.changes(state, None) or ()))
        for index, (tensor, (bound, _)) in enumerate(
            zip(earlier._tensors, self._places, strict=False)
        ):
            same = tensor and tensor.param is self.params[index] and index not in stale
            if tensor and same and tensor.parameter.settings is bound.settings:
                self._set(index, tensor, earlier._slots[index])
                self._watch.record(index, state.get(tensor.param), True)

    def bind(self, indices: Iterable[int], state: State, *, all_: bool = False) -> None:
        """Bind these parameters afresh: those that have a gradient or state, unless `all_`."""
        run_to_the_end(self.prepare(indices, state, all_=all_))

    def prepare(
        self,
        indices: Iterable[int],
        state: State,
        *,
        all_: bool = False,
        own_memory: Container[int] | None = None,
    ) -> Fills:
        """Do all of `bind` that can fail. Returns the rest, which first touches the new memory.

        State is used in place if it can be, and if its address is in `own_memory`, where given.
        """
        indices, fresh, files = list(indices), [], self._placement.files

        def may_adopt(array: Array) -> bool:
            if own_memory is not None and _core.address_of(array) not in own_memory:
                return False
            return files is None or files.holds(array)

        for index in indices:
            param, (bound, k) = self.params[index], self._places[index]
            entries = dict(state.get(param) or {})
            if (old := self._tensors[index]) is not None:
                if entries.get("step") is old.state.entries.get("step"):
                    entries = old.unsaved_entries() | entries
                self.plan.catch_up(index, None)
                self._set(index, None, None)
            if all_ or param.grad is not None or self._has_state(entries):
                key = bound.group["param_names"][k] if "param_names" in bound.group else index
                tensor = BoundTensor(f"parameter {key!r}", param, bound.settings, bound.lazy_rows)
                if entries:
                    tensor.state.adopt(entries, may_adopt)
                fresh.append((index, tensor, entries))
        allocate_state([tensor.parameter for _, tensor, _ in fresh], files)
        fills = []
        for index, tensor, entries in fresh:
            fills += tensor.state.complete(entries)
            self._set(index, tensor, tensor.slot(index, entries, copy=own_memory is not None))
        self.plan.check_disjoint()

        def publish() -> None:  # Nothing of the caller's has changed until here.
            for _, tensor, entries in fresh:
                for name in entries:
                    if name in {CARRY, *self._arrays} and name not in tensor.state.entries:
                        state[tensor.param].pop(name, None)  # It is now held in another format.
                if tensor.state.entries:
                    state[tensor.param].update(tensor.state.entries)
            for index in indices:
                found = state.get(self.params[index])
                self._watch.record(index, found, self._tensors[index] is not None)

        return [*fills, publish]

    def _has_state(self, entries: Mapping[str, Any]) -> bool:
        return any(entries.get(name) is not None for name in self._names)

    def _set(self, index: int, tensor: BoundTensor | None, slot: _core.Slot | None) -> None:
        self.plan.bind(index, slot)
        self._tensors[index], self._slots[index] = tensor, slot
        self._staged.pop(index, None)
        if tensor is not None and tensor.staged:
            self._staged[index] = tensor
        self._eager.discard(index)
        if tensor is not None and tensor.must_not_wait:
            self._eager.add(index)

    def tensors(self) -> Iterator[BoundTensor]:
        return filter(None, self._tensors)

    def catch_up(self, param: torch.Tensor | None, rows: Any, state: State) -> None:
        if not self._has_lazy_rows:
            return
        if param is None:
            indices = list(range(len(self.params)))
        elif not (indices := [k for k, own in enumerate(self.params) if own is param]):
            raise ValueError("param is not a parameter of this optimizer")
        self._follow_moves((self._watch.changes(state, None) or ([], []))[0], state)
        for index in indices:
            if (tensor := self._tensors[index]) is not None:
                listed = None if rows is None else row_indices(tensor.parameter, rows).ravel()
                self.plan.catch_up(index, listed)

    def begin_step(self, steps: int) -> None:
        """Set the rates of the step that follows `steps` others."""
        for bound in self.groups:
            bound.begin_step(steps)

    def update_one(self, index: int, state: State) -> None:
        """Step one parameter, after `begin_step` and ahead of `step`."""
        param = self.params[index]
        if not self._watch.is_unchanged(index, state.get(param)):
            self.bind([index], state)
            # Binding leaves small objects in the holes of freed gradients. The next gradients then
            # do not fit there, and the process would grow as if none had been freed.
            if param.nbytes >= _WORTH_RELEASING:
                _core.release_free_memory()
        staged = [self._staged[index]] if index in self._staged else []
        _stage(staged)
        try:
            self.plan.update(index, param.grad)
        finally:
            if self.plan.has_updated(index):
                param.grad = None
                _write_back(staged, [param])

    @all_or_nothing
    def step(self, steps: int, gradients: Gradients) -> None:
        """Step the parameters that have a gradient, and finish."""
        plan = self.plan
        if self._staged:
            _stage(self._staged.values())
        plan.steps = steps
        try:
            plan.step(gradients.of_each)
        finally:
            if plan.steps != steps:
                self._has_stepped = True
                self._finish_step(gradients.owners)

    def with_progress(
        self, rest: Callable[[Gradients], None], progress: Callable[[], Iterable[Mapping[str, Any]]]
    ) -> Callable[[Gradients], None]:
        """A function that runs the `rest` of a step, and then gives each group its progress."""

        @all_or_nothing
        def finish(gradients: Gradients) -> None:
            self._has_stepped = False
            try:
                rest(gradients)
            finally:
                for bound, now in (
                    zip(self.groups, progress(), strict=True) if self._has_stepped else ()
                ):
                    bound.group.update(now)

        return finish

    def _finish_step(self, stepped: list[torch.Tensor]) -> None:
        for index in self._eager:
            self.plan.catch_up(index, None)
        _write_back(self._staged.values(), stepped)
        for group in self.averages:
            group[AVERAGE_STEP] = self.plan.steps


def _stage(staged: Iterable[BoundTensor]) -> None:
    for tensor in staged:
        tensor.staging.copy_(tensor.own)


def _write_back(staged: Collection[BoundTensor], stepped: list[torch.Tensor]) -> None:
    if staged:
        run_to_the_end([functools.partial(t.own.copy_, t.staging) for t in staged])
    _mark_changed(stepped)


def _parameter_at(tensors: list[BoundTensor | None], index: int) -> Parameter:
    tensor = tensors[index]
    assert tensor is not None
    return tensor.parameter


def _read(tensors: list[BoundTensor | None], index: int, gradient: torch.Tensor) -> Any:
    tensor = tensors[index]
    assert tensor is not None
    return tensor.gradient(gradient)
