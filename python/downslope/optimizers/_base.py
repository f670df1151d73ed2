"""What all optimizers share: binding, stepping and averaging."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine import pickling
from downslope._engine.atomic import fork_safe_lock, refuse_midway
from downslope._engine.checks import Array
from downslope._engine.gradients import row_indices
from downslope._engine.parameter import Parameter, check_weights
from downslope._engine.plan import StepInfo, make_plan, step_info
from downslope._engine.rule_parts import SCHEDULE, Rule
from downslope._engine.settings import (
    PER_ARRAY_DEFAULTS,
    WHOLE_STEP_DEFAULTS,
    LearningRate,
    Settings,
    check_lr,
)
from downslope._engine.state_files import still_usable
from downslope._engine.swap import Exchange, Swap
from downslope.optimizers import _files, _state
from downslope.optimizers._tree import Tree

Params: TypeAlias = "Array | Sequence[Params] | Mapping[Any, Params]"


class Optimizer:
    """The base of all optimizers.

    `params` is one array, or any nesting of dicts, lists and tuples of them. The arrays are
    writable, contiguous, and real or complex floats. `step` changes them in place. Every optimizer
    takes these keywords, or refuses one that has no meaning for it. They apply in this order:

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        maximize: Negate the gradient.
        clip_norm: Scale all gradients by min(1, clip_norm / ‖g‖₂), with the norm over all arrays.
        clip_value: Clamp each entry of the gradient to ±clip_value.
        weight_decay: Add weight_decay · w to the gradient. Some rules decay the weights instead.
        lr: The rule's rate: a number, or a callable of the number of steps already taken.
        l1: Soft-threshold the weights, so that they settle on the minimum of f + l1 · ‖w‖₁.
        project: Keep each array in this set, from `ds.sets` or any object with `project(x)`.
        average: Keep a `ds.Polyak`, `ds.SWA` or `ds.EMA` average of the weights.
        track: Measure the norms in `last_step`.
        state_dtype: "bfloat16" or "int8" keeps the moments in 16 or 8 bits, rounded stochastically.
        master_weights: Step 16-bit arrays as float32 ones, in place of rounding them
            stochastically.
        state_dir: Keep the state in memory-mapped files in this directory.
        on_nonfinite: For a NaN or infinite gradient, "raise" (the default) steps the other entries
            and raises FloatingPointError; "skip" drops the whole step; "propagate" does not look.
        overrides: {key or index: {keyword: value}}, for single parameters. A tuple of keys is a
            path into nested parameters. What is given for a container applies to all the arrays in
            it.

    Examples:
        >>> params = {"layer": {"W": np.ones(2), "b": np.ones(1)}}
        >>> opt = ds.SGD(params, lr=0.5, overrides={("layer", "b"): {"lr": 0.25}})
        >>> opt.step({"layer": {"W": [1, 2], "b": [1]}})
        >>> params
        {'layer': {'W': array([0.5, 0. ]), 'b': array([0.75])}}
    """

    _rule: ClassVar[Rule]
    _always_varies: ClassVar[bool] = False  # Whether `_set_rates` must run before every step.

    def __init__(self, params: Params, own: Mapping[str, Any], shared: Mapping[str, Any]) -> None:
        for keyword in shared.keys() - PER_ARRAY_DEFAULTS.keys() - WHOLE_STEP_DEFAULTS.keys():
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        keywords = {**PER_ARRAY_DEFAULTS, **WHOLE_STEP_DEFAULTS, **self._rule.defaults}
        keywords |= {"weight_decay": self._rule.weight_decay, **own, **shared}
        self._lock = fork_safe_lock()
        self._tree = tree = Tree(params)
        keywords["lr"] = check_lr(keywords["lr"])
        if isinstance(keywords["state_dir"], os.PathLike):
            keywords["state_dir"] = os.fspath(keywords["state_dir"])
        keywords["overrides"] = overrides = _checked_overrides(keywords, tree)

        # Each group of settings, with the keywords that hold its "lr".
        self._groups: list[tuple[Settings, dict[str, Any]]] = []
        common, self._parameters = self._add_group(keywords, keywords), []
        for index, (key, array) in enumerate(zip(tree.keys, tree.leaves(params), strict=True)):
            settings = common
            if changes := overrides.get(key):
                settings = self._add_group(
                    keywords | changes, changes if "lr" in changes else keywords
                )
            name = tree.name(index)
            self._parameters.append(Parameter(name, check_weights(name, array), settings))

        self._keywords, self._swap = keywords, Swap()
        self._bind()

    def _bind(self) -> None:
        self._totals: Any = self._rule.totals and self._rule.totals()
        self._plan = make_plan(self._parameters, self._keywords, self._totals)
        structure = self._tree.build([None] * len(self._parameters))
        self._shortcut = _core.Shortcut(self._plan, self._lock, structure)
        self._apply_rates()

    def _add_group(self, keywords: Mapping[str, Any], source: dict[str, Any]) -> Settings:
        settings = Settings(self._rule, keywords)
        if callable(source["lr"]):
            self._rule.refuse(SCHEDULE)
        else:
            settings.group.lr = source["lr"]  # Some state starts from it.
        self._groups.append((settings, source))
        return settings

    def _apply_rates(self) -> None:
        """Give constant rates to the kernels once, and list the groups that change every step."""
        self._varying = []
        self._rates_set_for: int | None = None
        for settings, source in self._groups:
            if self._always_varies or callable(source["lr"]) or settings.average is not None:
                self._varying.append((settings, source))
            else:
                settings.group.lr = source["lr"]
        self._shortcut.open = self._tree.is_flat and not (self._swap.is_active or self._varying)

    def _set_rates(self) -> None:
        """Call the schedules for the next step, which then does not call them again."""
        for settings, source in self._varying:
            settings.begin_step(self._plan.steps, source["lr"])
        self._rates_set_for = self._plan.steps

    def step(self, grads: Any) -> None:
        """Take one step. `grads` has the structure of `params`.

        Each gradient is an array of any real dtype and layout, a `ds.Rows`, or None to skip that
        parameter. Gradients are never written. A call that is refused changes nothing.

        Args:
            grads: The gradients, in the structure of `params`.
        """
        if self._shortcut.step(grads):
            return
        with self._lock:
            if self._swap.is_active:
                self._swap.refuse("step")
            plan = self._plan
            self._shortcut.open = self._tree.is_flat and not self._varying
            if self._varying:
                if self._rates_set_for != plan.steps:
                    self._set_rates()
                self._rates_set_for = None
            plan.step(self._tree.leaves(grads))

    def catch_up(self, rows: Any = None) -> None:
        """Give rows the `weight_decay`, `l1` and `average` of the steps that passed them over.

        A step with `ds.Rows` leaves that work on the other rows until they next have a gradient. So
        call this before you read rows from your own array. `params`, `averaged` and all ways of
        saving call it themselves.

        Args:
            rows: The row indices of each array, or None to leave it, in the structure of `params`.
                By default, all rows of all arrays catch up.

        Examples:
            >>> table = np.ones((2, 1))
            >>> opt = ds.SGD(table, lr=0.5, weight_decay=1)
            >>> opt.step(ds.Rows([0], [[1]]))
            >>> opt.catch_up([1])
            >>> table.ravel()
            array([0. , 0.5])
        """
        with self._lock:
            if rows is None:
                return self._plan.catch_up_all()
            for index, indices in enumerate(self._tree.leaves(rows)):
                if indices is not None:
                    self._plan.catch_up(
                        index, row_indices(self._parameters[index], indices).ravel()
                    )

    @property
    def params(self) -> Any:
        """The arrays that this optimizer updates, in the structure in which they were given."""
        self.catch_up()
        return self._tree.build(parameter.given for parameter in self._parameters)

    @property
    def lr(self) -> LearningRate:
        """The number or schedule. Assigning it affects all parameters that do not override it."""
        rate: LearningRate = self._keywords["lr"]
        return rate

    @lr.setter
    def lr(self, lr: LearningRate) -> None:
        with self._lock:
            if reason := self._rule.refuses.get(SCHEDULE):
                raise AttributeError(f"{self._rule.name}'s lr cannot be set: {reason}")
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
            return step_info(self._plan)

    @property
    def averaged(self) -> Any:
        """A copy of the averaged weights. Until averaging starts, of the current weights."""
        with self._lock:
            self.catch_up()
            return self._tree.build(
                p.like_given(p.weights if (mean := self._average_of(p)) is None else mean)
                for p in self._parameters
            )

    def _average_of(self, parameter: Parameter) -> Array | None:
        return parameter.averaged(self.steps)

    @contextlib.contextmanager
    def use_averaged(self) -> Iterator[Any]:
        """Put the averaged weights into the parameters for the length of a `with` block."""
        with self._swap.applied(self._lock, self._exchanges):
            yield self.params

    def _exchanges(self) -> Iterator[Exchange]:
        self._plan.check_unchanged()
        self.catch_up()
        # The shortcut would not refuse to step. The next step that goes without it opens it again.
        yield Exchange(functools.partial(setattr, self._shortcut, "open", False), lambda: None)
        for parameter in self._parameters:
            if (mean := self._average_of(parameter)) is not None:
                weights = np.asarray(parameter.weights).view()
                put = functools.partial(weights.__setitem__, ...)
                yield Exchange(
                    functools.partial(put, mean), functools.partial(put, weights.copy("K"))
                )

    def _check_whole(self, action: str, *, with_weights: bool = True) -> None:
        """Raise unless the state, and perhaps the weights, are as a step has left them."""
        refuse_midway(action, self._plan.is_busy)
        if with_weights:
            self._swap.refuse(action)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that training has changed, apart from the weights themselves."""
        with self._lock:
            self._check_whole("save", with_weights=False)
            self.catch_up()
            return _state.snapshot(self, copy=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in a `state_dict`, after checking all of it. It may have another `state_dtype`.

        Args:
            state: What `state_dict` returned.
        """
        with self._lock:
            self._check_whole("load", with_weights=False)
            _state.restore(self, state, with_weights=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the state to `path`, atomically, as an .npz without pickles.

        Args:
            path: The file, which is replaced if it exists.
        """
        with self._lock:
            self._check_whole("save")
            self._plan.check_unchanged()
            self.catch_up()
            _files.write(path, _state.snapshot(self, copy=False, with_weights=True))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore the weights and the state from `save`'s file, after checking all of it.

        Args:
            path: The file.
        """
        with self._lock:
            self._check_whole("load")
            self._plan.check_unchanged()
            expected = _state.snapshot(self, copy=False, with_weights=True)
            with _files.opened(path, expected) as saved:
                _state.restore(self, saved, with_weights=True)

    def _progress(self) -> Any:
        """Plain data that a rule keeps for the optimizer as a whole, or None."""
        return None

    def _progress_restorer(self, saved: Any) -> Callable[[], None]:
        """Check what `_progress` gave, and return the function that applies it."""
        return lambda: None

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._check_whole("pickle or copy the optimizer")
            attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
            # "state" must follow "params": see _LateSnapshot.
            self.catch_up()
            params = self._tree.build((p.given for p in self._parameters), plain=True)
            data = {"params": params, "keywords": dict(self._keywords)}
            return pickling.wrap(data | {"state": _LateSnapshot(self), "attributes": attributes})

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        _, data = pickling.unwrap(state)
        saved = data["state"]
        saved = saved.take() if isinstance(saved, _LateSnapshot) else saved  # As in copy.copy.
        _state.check_format(saved)
        directory = still_usable(data["keywords"].get("state_dir"))
        Optimizer.__init__(self, data["params"], data["keywords"], {"state_dir": directory})
        with_weights = any("weights" in record["arrays"] for record in saved["parameters"].values())
        saved["parameters"] = dict(zip(self._tree.keys, saved["parameters"].values(), strict=True))
        _state.restore(self, saved, with_weights=with_weights)
        vars(self).update(data["attributes"])

    def __repr__(self) -> str:
        defaults = {**PER_ARRAY_DEFAULTS, **WHOLE_STEP_DEFAULTS, "overrides": {}, **_QUIET}
        shown = ", ".join(
            f"{name}={value!r}"
            for name, value in self._keywords.items()
            if name not in defaults or value != defaults[name]
        )
        values = sum(parameter.given.size for parameter in self._parameters)
        return f"{type(self).__name__}(<{values:,} values>, {shown})"


class _LateSnapshot:
    """Stands for an optimizer's state, and turns into a plain dict when it is pickled or copied.

    The parameters are pickled as the arrays that they are, so that a model keeps sharing them. That
    happens without the lock, so another thread may step meanwhile. The state is therefore taken
    after them, and brings its own copy of the weights if theirs may be torn.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._steps = optimizer, optimizer.steps

    def take(self, with_weights: bool = False) -> dict[str, Any]:
        with (optimizer := self._optimizer)._lock:
            optimizer._check_whole("pickle or copy the optimizer")
            optimizer.catch_up()
            with_weights |= optimizer.steps != self._steps
            return _state.snapshot(optimizer, copy=True, with_weights=with_weights)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.take(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return self.take(with_weights=True)  # A model may have copied them before we were asked.


_QUIET = {
    "rowwise": False,
    "cautious": False,
    "clip_update": None,
}  # A repr shows them only if set.
_REBUILT = {
    "_lock",
    "_tree",
    "_groups",
    "_parameters",
    "_plan",
    "_shortcut",
    "_swap",
    "_keywords",
    "_varying",
    "_rates_set_for",
    "_mode",
    "_next",
    "_totals",
}


def _checked_overrides(keywords: Mapping[str, Any], tree: Tree) -> dict[Any, dict[str, Any]]:
    """The changes for each array that has some, with those of its containers."""
    overrides = {} if keywords["overrides"] is None else keywords["overrides"]
    if not isinstance(overrides, Mapping) or not all(
        isinstance(changes, Mapping) for changes in overrides.values()
    ):
        raise TypeError("overrides must be a dict of the form {key or index: {keyword: value}}")
    enclosing = [tree.enclosing_keys(index) for index in range(len(tree.keys))] if overrides else []
    for key in overrides.keys() - {key for keys in enclosing for key in keys}:
        raise ValueError(f"overrides names {key!r}, which is not a key or index of params")
    checked = {key: dict(changes) for key, changes in overrides.items()}
    for changes in checked.values():
        for keyword in changes.keys() - keywords.keys():
            raise TypeError(f"overrides has the unknown keyword {keyword!r}")
        for keyword in changes.keys() & WHOLE_STEP_DEFAULTS.keys():
            raise ValueError(f"{keyword} applies to the whole step, so it cannot be overridden")
        if "lr" in changes:
            changes["lr"] = check_lr(changes["lr"])
    by_array: dict[Any, dict[str, Any]] = {}
    for keys in enclosing:
        for key in filter(checked.__contains__, keys):
            by_array.setdefault(keys[-1], {}).update(checked[key])
    return by_array
