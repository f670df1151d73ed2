"""An optimizer's tensors, bound to a plan, and the checks that they are still the same."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from downslope import _core
from downslope._checks import number
from downslope.optimizers._base import make_plan, nonfinite_error
from downslope.optimizers._settings import (
    PER_ARRAY_DEFAULTS,
    WHOLE_STEP_DEFAULTS,
    Rule,
    Settings,
    whole_step_options,
)
from downslope.torch import _sharding
from downslope.torch._tensors import BoundTensor

DEFAULTS: Mapping[str, Any] = {
    **PER_ARRAY_DEFAULTS,
    **WHOLE_STEP_DEFAULTS,
    "on_nonfinite": "propagate",
    "eps_inside_sqrt": False,
    "lr_in_velocity": False,
}
_WHOLE_STEP = ("clip_norm", "track", "on_nonfinite")
_flatten, _grad_of = itertools.chain.from_iterable, operator.attrgetter("grad")


class BoundGroup:
    """Follows a parameter group, whose numbers schedulers may change between steps."""

    def __init__(self, group: dict[str, Any], choose_rule: Callable[[Mapping[str, Any]], Rule]):
        self._choose_rule, self.keywords = choose_rule, {**DEFAULTS, **group}
        if self.keywords.get("differentiable"):
            raise ValueError("differentiable=True is not supported: the step runs outside autograd")
        number("lr", _item(group["lr"]), at_least=0)
        self.settings = Settings(choose_rule(self.keywords), self.keywords)
        self._fixed = self._structure(self.keywords, self.settings.rule)
        self._seen: list[Any] = []

    @staticmethod
    def _structure(keywords: Mapping[str, Any], rule: Rule) -> list[Any]:
        names = ("project", "average", "state_dtype", "differentiable", *_WHOLE_STEP)
        return [rule.kernel, rule.decoupled_decay, *(keywords.get(name) for name in names)]

    def follow(self, group: dict[str, Any], steps: int) -> bool:
        """Take the group's numbers. False if it has changed in a way that needs a new plan."""
        values = [(key, value) for key, value in group.items() if key not in ("lr", "params")]
        if values != self._seen:
            keywords = {**DEFAULTS, **group}
            if self._structure(keywords, rule := self._choose_rule(keywords)) != self._fixed:
                return False
            self.settings.retune(rule, keywords)
            numbers = [*group.get("betas", ()), *(value for _, value in values)]
            mutable = isinstance(group.get("betas"), list) or any(map(torch.is_tensor, numbers))
            self._seen = [] if mutable else values
        self.settings.begin_step(steps, number("lr", _item(group["lr"]), at_least=0))
        return True


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


class Binding:
    """Holds the parameters that have a gradient or state. Building one changes no value."""

    def __init__(self, optimizer: Any, *, copy_state: bool = False) -> None:
        groups, state = optimizer.param_groups, optimizer.state
        self._groups = [BoundGroup(group, optimizer._rule) for group in groups]
        self._params = list(_flatten(group["params"] for group in groups))
        self.tensors: list[BoundTensor] = []
        self._waiting, seeds, keywords = [], [], []
        seed = itertools.count()
        for group, bound in zip(groups, self._groups, strict=True):
            for k, param in enumerate(group["params"]):
                index = next(seed)
                if param.grad is None and not state.get(param) and param not in optimizer._stepped:
                    self._waiting.append(param)
                    continue
                name = f"parameter {group['param_names'][k] if 'param_names' in group else index!r}"
                self.tensors.append(BoundTensor(name, param, bound.settings))
                self.tensors[-1].adopt_state(state.get(param, {}), copy=copy_state)
                seeds.append(index)
                keywords.append(bound.keywords)

        whole = self._groups[0].keywords
        for name in _WHOLE_STEP:
            if any(bound.keywords[name] != whole[name] for bound in self._groups):
                raise ValueError(
                    f"{name} applies to the whole step, so all groups must agree on it"
                )
        mode, limit, track = whole_step_options(whole)
        reduce = None
        if track or limit < float("inf") or mode.name == "SKIP":
            reduce = _sharding.norm_reducer(self._params, optimizer._zero_group)
        self._parameters = [tensor.parameter for tensor in self.tensors]
        self.plan = make_plan(
            self._parameters, whole, seeds, reduce, functools.partial(_read, self.tensors)
        )
        self.plan.borrows_openmp = True

        for tensor, own in zip(self.tensors, keywords, strict=True):
            if views := tensor.publish_state(state.get(tensor.param, {}), own):
                state[tensor.param].update(views)
        self._active = [tensor.param for tensor in self.tensors]
        optimizer._stepped = set(self._active)
        self._staged = [tensor for tensor in self.tensors if tensor.staged]
        self._indirect = [k for k, tensor in enumerate(self.tensors) if not tensor.is_plain]
        self._sharded = any(map(_sharding.is_dtensor, self._active))
        self._entries = self._state_entries(state)
        arrays = [
            entry
            for entry in self._entries
            if getattr(entry, "ndim", 0) and entry.layout == torch.strided
        ]
        self._watched = self._active + arrays
        self._places = self._current_places()

    @staticmethod
    def _state_entries(state: Any) -> list[Any]:
        return list(_flatten(map(dict.values, state.values())))

    def _current_places(self) -> bytes:
        watched = self._watched
        return _core.fingerprint(list(map(_sharding.local, watched)) if self._sharded else watched)

    def is_current(self, optimizer: Any) -> bool:
        """Whether no tensor has been added, replaced or moved. Also takes the groups' numbers."""
        groups = optimizer.param_groups
        return (
            _same(list(_flatten(group["params"] for group in groups)), self._params)
            and _same(self._state_entries(optimizer.state), self._entries)
            and self._current_places() == self._places
            and all(param.grad is None for param in self._waiting)
            and len(groups) == len(self._groups)
            and all(
                b.follow(g, optimizer._steps) for b, g in zip(self._groups, groups, strict=True)
            )
        )

    def step(self) -> None:
        arrays = grads = list(map(_grad_of, self._active))
        if self._indirect:
            arrays = grads.copy()
            for k in self._indirect:
                arrays[k] = None if grads[k] is None else self.tensors[k].gradient(grads[k])
        for tensor in self._staged:
            tensor.weights.copy_(tensor.own)
        try:
            finite = self.plan.step(arrays)
        finally:
            for tensor in self._staged:
                tensor.own.copy_(tensor.weights)
        if not self.plan.skipped:
            # So that backward through a graph that saved the old weights fails, as it must.
            moved = [p for p, grad in zip(self._active, grads, strict=True) if grad is not None]
            torch.autograd.graph.increment_version(moved)
        if not finite:
            raise nonfinite_error(self.plan, self._parameters)


def _read(tensors: list[BoundTensor], index: int, gradient: Any) -> object:
    return tensors[index].gradient(gradient) if isinstance(gradient, torch.Tensor) else gradient


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
