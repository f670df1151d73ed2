"""An optimizer's tensors, bound to a plan, and bound again singly as the program changes them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from downslope import _core
from downslope._engine.atomic import run_to_the_end
from downslope._engine.gradients import row_indices
from downslope._engine.parameter import allocate_state
from downslope._engine.settings import whole_step_options
from downslope.torch import _sharding
from downslope.torch._groups import AVERAGE_STEP, WHOLE_STEP, BoundGroup, ChooseRule
from downslope.torch._tensors import BoundTensor

State = dict[Any, Any]


class Binding:
    """One list of groups and parameters. Those that have a gradient or state are bound.

    Binding changes no value. It holds no reference to the optimizer, which is so freed at once.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        choose_rule: ChooseRule,
        zero_group: Any,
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
        self._params = [param for group in param_groups for param in group["params"]]
        self._places = [
            (bound, k) for bound in self.groups for k in range(len(bound.group["params"]))
        ]
        self._tensors: list[BoundTensor | None] = [None] * len(self._params)
        self._slots: list[_core.Slot | None] = [None] * len(self._params)
        self._staged: dict[int, BoundTensor] = {}
        self._eager: set[int] = set()
        self.averages = [bound.group for bound in self.groups if bound.settings.average]
        self.differentiable = any(group.get("differentiable") for group in param_groups)
        self._names = {name for bound in self.groups for name in bound.settings.kernel.names}
        self._names |= {"step", "average"} if self.averages else {"step"}
        self._watch = _core.Watch(self._params, tuple(self._names))
        self.plan: _core.Plan = self._make_plan(zero_group)
        self._earlier = earlier

    def _make_plan(self, zero_group: Any) -> _core.Plan:
        whole = self.groups[0].keywords
        for name in WHOLE_STEP:
            if any(bound.keywords[name] != whole[name] for bound in self.groups):
                raise ValueError(
                    f"{name} applies to the whole step, so all groups must agree on it"
                )
        mode, limit, track = whole_step_options(whole)
        needs_norm = track or limit < float("inf") or mode.name == "SKIP"
        reduce = _sharding.norm_reducer(self._params, zero_group) if needs_norm else None
        read = functools.partial(_read, self._tensors)
        plan = _core.Plan(len(self._params), read, mode, limit, track, reduce)
        plan.borrows_openmp = True
        return plan

    def follows(self, param_groups: list[dict[str, Any]]) -> bool:
        """Whether the groups are still those that it was built for. Also takes their numbers."""
        if not self._watch.lists_same(param_groups, self._sizes):
            return False
        for bound, group in zip(self.groups, param_groups, strict=True):
            if bound.group is not group or not bound.follow():
                return False
        return True

    def update(self, state: State, *, copy_state: bool = False) -> None:
        """Bind what has changed. If this raises, the binding must be dropped."""
        if self.differentiable:
            return
        if self._earlier is not None:
            self._carry_over(self._earlier, state)
            self._earlier = None
        if (changes := self._watch.changes(state)) is None:
            return
        moved, changed = changes
        self._follow_moves(moved, state)
        if changed:
            self.bind(changed, state, copy_state=copy_state)

    def _follow_moves(self, moved: list[int], state: State) -> None:
        for index in moved:
            if (tensor := self._tensors[index]) is not None:
                self.plan.move_weights(index, tensor.follow_move())
                self._watch.record(index, state.get(tensor.param), True)

    def _carry_over(self, earlier: "Binding", state: State) -> None:
        stale = set(itertools.chain(*earlier._watch.changes(state) or ()))
        for index, (tensor, (bound, _)) in enumerate(
            zip(earlier._tensors, self._places, strict=False)
        ):
            same = tensor and tensor.param is self._params[index] and index not in stale
            if tensor and same and tensor.parameter.settings is bound.settings:
                self._set(index, tensor, earlier._slots[index])
                self._watch.record(index, state.get(tensor.param), True)

    @torch.no_grad()
    def bind(
        self, indices: Iterable[int], state: State, *, copy_state: bool = False, all_: bool = False
    ) -> None:
        """Bind these parameters afresh: those that have a gradient or state, unless `all_`."""
        indices, fresh = list(indices), []
        for index in indices:
            param, (bound, k) = self._params[index], self._places[index]
            entries = state.get(param) or {}
            self.plan.catch_up(index, None)
            self._set(index, None, None)
            bound.begin_step(0)  # Some state starts from the rate.
            if all_ or param.grad is not None or self._has_state(entries):
                key = bound.group["param_names"][k] if "param_names" in bound.group else index
                tensor = BoundTensor(f"parameter {key!r}", param, bound.settings, bound.lazy_rows)
                tensor.adopt_state(entries, copy=copy_state)
                fresh.append((index, tensor, entries))
        allocate_state([tensor.parameter for _, tensor, _ in fresh])
        for index, tensor, entries in fresh:
            tensor.fill_state(entries)
            self._set(index, tensor, tensor.slot(index, entries, copy=copy_state))
        self.plan.check_disjoint()

        for _, tensor, _ in fresh:  # Nothing of the caller's has changed until here.
            if tensor.entries:
                state[tensor.param].update(tensor.entries)
        for index in indices:
            entries = state.get(self._params[index])
            self._watch.record(index, entries, self._tensors[index] is not None)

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
        if not any(bound.lazy_rows for bound in self.groups):
            return
        if param is None:
            indices = list(range(len(self._params)))
        elif not (indices := [k for k, own in enumerate(self._params) if own is param]):
            raise ValueError("param is not a parameter of this optimizer")
        self._follow_moves((self._watch.changes(state) or ([], []))[0], state)
        for index in indices:
            if (tensor := self._tensors[index]) is not None:
                listed = None if rows is None else row_indices(tensor.parameter, rows).ravel()
                self.plan.catch_up(index, listed)

    def begin_step(self, steps: int) -> None:
        """Set the rates of the step that follows `steps` others."""
        for bound in self.groups:
            bound.begin_step(steps)

    def step(self, steps: int) -> None:
        plan, (gradients, stepping) = self.plan, self._watch.gradients()
        for tensor in self._staged.values():
            tensor.staging.copy_(tensor.own)
        plan.steps = steps
        try:
            plan.step(gradients)
        finally:
            if plan.steps != steps:
                self._finish_step(stepping)

    def _finish_step(self, stepped: list[torch.Tensor]) -> None:
        for index in self._eager:
            self.plan.catch_up(index, None)
        if self._staged:
            staged = self._staged.values()
            run_to_the_end([functools.partial(t.own.copy_, t.staging) for t in staged])
        # So that backward through a graph that saved the old weights fails, as it must.
        torch.autograd.graph.increment_version(stepped)
        for group in self.averages:
            group[AVERAGE_STEP] = self.plan.steps


def _read(tensors: list[BoundTensor | None], index: int, gradient: torch.Tensor) -> Any:
    tensor = tensors[index]
    assert tensor is not None
    return tensor.gradient(gradient)
