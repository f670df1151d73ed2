"""What all optimizers share: binding, stepping and averaging."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from downslope import _core
from downslope._checks import Array
from downslope.optimizers import _files, _state
from downslope.optimizers._gradients import convert
from downslope.optimizers._parameter import (
    Parameter,
    allocate_state,
    check_disjoint,
    check_weights,
)
from downslope.optimizers._settings import (
    PER_ARRAY_DEFAULTS,
    WHOLE_STEP_DEFAULTS,
    LearningRate,
    Rule,
    Settings,
    check_lr,
    whole_step_options,
)
from downslope.optimizers._tree import Tree

Params: TypeAlias = Array | Sequence[Array] | Mapping[Any, Array]


@dataclass(frozen=True)
class StepInfo:
    """What the last step did. A norm that was not measured is None."""

    grad_norm: float | None
    """Of all gradients as given, before clipping. Needs `track`, `clip_norm` or `"skip"`."""
    step_norm: float | None
    """Of the change in all weights. Needs `track`."""
    skipped: bool
    """Whether the whole step was dropped because a gradient was not finite."""


def make_plan(
    parameters: Sequence[Parameter],
    keywords: Mapping[str, Any],
    seeds: Sequence[int] | None = None,
    reduce: Callable[[list[float]], list[float]] | None = None,
    read: Callable[[int, Any], object] = lambda index, gradient: gradient,
) -> _core.Plan:
    """`reduce` adds up norms over ranks. `read` turns a foreign gradient into an array or Rows."""
    options = whole_step_options(keywords)
    check_disjoint(parameters)
    allocate_state(parameters)
    slots = list(map(Parameter.slot, parameters, seeds or range(len(parameters))))
    return _core.Plan(
        slots, lambda i, grad: convert(parameters[i], read(i, grad)), *options, reduce
    )


def nonfinite_error(plan: _core.Plan, parameters: Sequence[Parameter]) -> FloatingPointError:
    names = ", ".join(parameters[index].name for index in plan.nonfinite())
    outcome = (
        "nothing was changed"
        if plan.skipped
        else "those entries kept their weights and state, and all others took the step"
    )
    return FloatingPointError(f"the gradient of {names} has NaN or infinite entries; {outcome}")


class Optimizer:
    """The base of all optimizers.

    `params` is one array, a list, a tuple or a dict of writable, contiguous float32 or float64
    arrays. `step` changes them in place. Every optimizer takes these keywords, which a step applies
    in this order:

    maximize: Negate the gradient.
    clip_norm: Scale all gradients by min(1, clip_norm / ‖g‖₂), with the norm over all arrays.
    clip_value: Clamp each entry of the gradient to ±clip_value.
    weight_decay: Add weight_decay · w to the gradient. AdamW takes it from the weights instead.
    lr: The rule's rate: a number, or a callable of the number of steps already taken.
    l1: Soft-threshold the weights, so that they settle on the minimum of f + l1 · ‖w‖₁.
    project: Keep each array in this set, from `ds.sets` or any object with `project(x)`.
    average: Keep a `ds.Polyak`, `ds.SWA` or `ds.EMA` average of the weights.
    track: Measure the norms in `last_step`.
    state_dtype: "bfloat16" keeps the moments in 16 bits, rounded stochastically.
    on_nonfinite: For a NaN or infinite gradient, "raise" (the default) steps the other entries and
        raises FloatingPointError; "skip" drops the whole step; "propagate" does not look.
    overrides: {key or index: {keyword: value}}, for single parameters.
    """

    _algorithm: ClassVar[str]  # Recorded in checkpoints. Subclasses by users inherit it.

    def __init__(self, params: Params, own: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        for keyword in shared.keys() - PER_ARRAY_DEFAULTS.keys() - WHOLE_STEP_DEFAULTS.keys():
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        keywords = {**PER_ARRAY_DEFAULTS, **WHOLE_STEP_DEFAULTS, **own, **shared}
        self._lock = threading.RLock()
        self._tree = tree = Tree(params)
        keywords["lr"] = check_lr(keywords["lr"])
        keywords["overrides"] = overrides = _checked_overrides(keywords, tree)

        # Each group of settings, with the keywords that hold its "lr".
        self._groups = [(Settings(self._rule(keywords), keywords), keywords)]
        self._parameters = []
        for index, (key, array) in enumerate(zip(tree.keys, tree.leaves(params), strict=True)):
            settings = self._groups[0][0]
            if changes := overrides.get(key):
                merged = {**keywords, **changes}
                settings = Settings(self._rule(merged), merged)
                self._groups.append((settings, changes if "lr" in changes else keywords))
            name = tree.name(index)
            self._parameters.append(Parameter(name, check_weights(name, array), settings))

        self._plan = make_plan(self._parameters, keywords)
        self._swapped = False
        self._keywords = keywords
        self._apply_rates()

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        """Check the rule's own keywords, and choose its kernel."""
        raise NotImplementedError

    def _apply_rates(self) -> None:
        """Give constant rates to the kernels once, and list the groups that change every step."""
        self._varying = []
        for settings, source in self._groups:
            if callable(source["lr"]) or settings.average is not None:
                self._varying.append((settings, source))
            else:
                settings.group.lr = source["lr"]

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the structure of `params`.

        Each gradient is an array of any real dtype and layout, a `ds.Rows`, or None to skip that
        parameter. Gradients are never written. A call that is refused changes nothing.
        """
        with self._lock:
            if self._swapped:
                self._refuse_while_swapped("step")
            plan = self._plan
            for settings, source in self._varying:
                settings.begin_step(plan.steps, source["lr"])
            if not plan.step(self._tree.leaves(grads)):
                raise nonfinite_error(plan, self._parameters)

    @property
    def params(self) -> Any:
        """The arrays that this optimizer updates, in the structure in which they were given."""
        return self._tree.build(parameter.weights for parameter in self._parameters)

    @property
    def lr(self) -> LearningRate:
        """The number or schedule. Assigning it affects all parameters that do not override it."""
        rate: LearningRate = self._keywords["lr"]
        return rate

    @lr.setter
    def lr(self, lr: LearningRate) -> None:
        with self._lock:
            self._keywords["lr"] = check_lr(lr)
            self._apply_rates()

    def __setattr__(self, name: str, value: object) -> None:
        if name != "lr" and name in getattr(self, "_keywords", ()):
            raise AttributeError(f"{name} is fixed when the optimizer is built; only lr can be set")
        super().__setattr__(name, value)

    @property
    def steps(self) -> int:
        """The number of steps taken: the t that a schedule is given next."""
        return self._plan.steps

    @property
    def last_step(self) -> StepInfo:
        """The `grad_norm`, `step_norm` and `skipped` of the last step."""
        with self._lock:
            return StepInfo(self._plan.gradient_norm, self._plan.step_norm, self._plan.skipped)

    @property
    def averaged(self) -> Any:
        """A copy of the averaged weights. Until averaging starts, of the current weights."""
        with self._lock:
            return self._tree.build(
                np.array(p.weights if (mean := p.averaged(self.steps)) is None else mean, p.real)
                for p in self._parameters
            )

    @contextlib.contextmanager
    def use_averaged(self) -> Iterator[Any]:
        """Put the averaged weights into the parameters for the length of a `with` block."""
        with contextlib.ExitStack() as restore:
            with self._lock:
                self._plan.check_unchanged()
                restore.callback(setattr, self, "_swapped", self._swapped)
                self._swapped = True
                for parameter in self._parameters:
                    if (mean := parameter.averaged(self.steps)) is not None:
                        weights = np.asarray(parameter.weights).view()
                        restore.callback(np.copyto, weights, weights.copy("K"))
                        weights[...] = mean
            yield self.params

    def _refuse_while_swapped(self, action: str) -> None:
        if self._swapped:
            raise RuntimeError(
                f"cannot {action} inside use_averaged(): the parameters hold the average, "
                "not the weights that training continues from"
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that training has changed, apart from the weights themselves."""
        with self._lock:
            return _state.snapshot(self, copy=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in a `state_dict`, after checking all of it."""
        with self._lock:
            _state.restore(self, state, with_weights=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the state to `path`, atomically, as an .npz without pickles."""
        with self._lock:
            self._refuse_while_swapped("save")
            self._plan.check_unchanged()
            _files.write(path, _state.snapshot(self, copy=False, with_weights=True))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore the weights and the state from `save`'s file, after checking all of it."""
        with self._lock:
            self._refuse_while_swapped("load")
            self._plan.check_unchanged()
            expected = _state.snapshot(self, copy=False, with_weights=True)
            _state.restore(self, _files.read(path, expected), with_weights=True)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._refuse_while_swapped("pickle or copy the optimizer")
            return {
                "params": self.params,
                "keywords": dict(self._keywords),
                "state": self.state_dict(),
                "attributes": {k: v for k, v in vars(self).items() if k not in _REBUILT},
            }

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        _state.check_format(pickled["state"])
        Optimizer.__init__(self, pickled["params"], pickled["keywords"], {})
        self.load_state_dict(pickled["state"])
        vars(self).update(pickled["attributes"])

    def __repr__(self) -> str:
        defaults = {**PER_ARRAY_DEFAULTS, **WHOLE_STEP_DEFAULTS, "overrides": {}}
        shown = ", ".join(
            f"{name}={value!r}"
            for name, value in self._keywords.items()
            if name not in defaults or value != defaults[name]
        )
        values = sum(parameter.weights.size for parameter in self._parameters)
        return f"{type(self).__name__}(<{values:,} values>, {shown})"


_REBUILT = {
    "_lock",
    "_tree",
    "_groups",
    "_parameters",
    "_plan",
    "_swapped",
    "_keywords",
    "_varying",
}


def _checked_overrides(keywords: Mapping[str, Any], tree: Tree) -> dict[Any, dict[str, Any]]:
    overrides = {} if keywords["overrides"] is None else keywords["overrides"]
    if not isinstance(overrides, Mapping) or not all(
        isinstance(changes, Mapping) for changes in overrides.values()
    ):
        raise TypeError("overrides must be a dict of the form {key or index: {keyword: value}}")
    for key in overrides.keys() - set(tree.keys):
        raise ValueError(f"overrides names {key!r}, which is not a key or index of params")
    checked = {key: dict(changes) for key, changes in overrides.items()}
    for changes in checked.values():
        for keyword in changes.keys() - keywords.keys():
            raise TypeError(f"overrides has the unknown keyword {keyword!r}")
        for keyword in changes.keys() & WHOLE_STEP_DEFAULTS.keys():
            raise ValueError(f"{keyword} applies to the whole step, so it cannot be overridden")
        if "lr" in changes:
            changes["lr"] = check_lr(changes["lr"])
    return checked
