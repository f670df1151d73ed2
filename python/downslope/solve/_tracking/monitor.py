"""Keeps a run's history and applies its stopping rules."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, packed, real_array, scalar
from downslope._engine.pickling import Stored
from downslope.solve._tracking.history import History
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.stop import (
    EarlyStopping,
    GradientNorm,
    ObjectiveChange,
    OwnRule,
    ParameterChange,
    StoppingRule,
    TimeLimit,
    _Rule,
)

Stop: TypeAlias = _Rule | StoppingRule | Iterable[_Rule | StoppingRule] | None

# The attributes that a pickle holds as they are, under their names without the underscore.
_PROGRESS = ("row", "change", "previous_x", "best_x", "best_score", "best_fun", "since_best")


def leaves(name: str, tree: Any) -> list[Array]:
    """The arrays in any nesting of lists, tuples and dicts. None entries are left out."""
    if not isinstance(tree, Mapping | list | tuple):
        return [] if tree is None else [real_array(name, tree)]
    parts = tree.values() if isinstance(tree, Mapping) else tree
    return [array for part in parts for array in leaves(name, part)]


def total_norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(_core.distance(packed(array, np.float64)) for array in arrays))


def _checked_rule(rule: Any) -> _Rule:
    if isinstance(rule, _Rule):
        return rule
    if isinstance(rule, type) or not callable(getattr(rule, "check", None)):
        raise TypeError(
            f"stop must be a rule such as ds.stop.GradientNorm(1e-6), or a list of them, "
            f"not {rule!r}"
        )
    return OwnRule(rule)


def checked_rules(stop: Stop) -> list[_Rule]:
    many = isinstance(stop, Iterable) and not isinstance(stop, str)
    given: Any = [] if stop is None else stop if many else [stop]
    rules = list(map(_checked_rule, given))
    if sum(isinstance(rule, EarlyStopping) for rule in rules) > 1:
        raise ValueError("stop may hold one EarlyStopping, since only one best x can be restored")
    return rules


class Monitor(Stored):
    """The stopping rules and the history, for a loop of your own.

    A loss that is NaN or infinite always ends the run.

    Args:
        stop: A rule from `ds.stop`, or a list of them.

    Examples:
        >>> w, monitor = np.ones(1), ds.Monitor(ds.stop.GradientNorm(0.1))
        >>> opt = ds.SGD(w, lr=0.25)
        >>> while not monitor.update(w @ w, x=w, grad=2 * w):
        ...     opt.step(2 * w)
        >>> monitor.status, opt.steps
        (<Status.CONVERGED: 0>, 5)
    """

    def __init__(self, stop: Stop = None) -> None:
        self.history = History()
        self._rules = checked_rules(stop)
        self._early = next((r for r in self._rules if isinstance(r, EarlyStopping)), None)
        self._started = time.perf_counter()
        self._verdict: Verdict | None = None
        self._cause: _Rule | None = None
        self._row: dict[str, float] = {}
        self._change: float | None = None
        self._previous_x: list[Array] | None = None
        self._best_x: list[Array] | None = None
        self._best_score, self._best_fun, self._since_best = math.inf, math.nan, 0

    @property
    def status(self) -> Status | None:
        """Why the last `update` ended the run, or None if it did not."""
        return self._verdict.status if self._verdict else None

    @property
    def message(self) -> str:
        return self._verdict.message if self._verdict else "Running."

    @property
    def success(self) -> bool:
        return self._verdict is not None and self._verdict.success

    def update(self, fun: float, x: Any = None, grad: Any = None, **columns: float) -> bool:
        """Record one iteration, and return whether to stop.

        When the run ends, `EarlyStopping` writes its best point into x.

        Args:
            fun: The objective.
            x, grad: Arrays, or lists or dicts of them. Give those that the rules need.
            **columns: Further columns of the history. `grad_norm` and `step_norm` can stand in for
                `grad` and `x`.
        """
        row = {name: scalar(name, value) for name, value in {"fun": fun, **columns}.items()}
        if grad is not None:
            row.setdefault("grad_norm", total_norm(leaves("grad", grad)))
        if self._has(GradientNorm) and "grad_norm" not in row:
            raise ValueError("GradientNorm needs update(..., grad=) or grad_norm=")
        if self._early and not _is_writable(x):
            raise ValueError("EarlyStopping needs update(..., x=), with arrays that it can restore")
        if self._has(ParameterChange) and "step_norm" not in row:
            self._measure_step(x, row)
        if self._record(row, x):
            self.restore_best(x)
        return self._verdict is not None

    def restore_best(self, x: Any) -> None:
        """Write the point with the best `EarlyStopping` score into x, if there is one."""
        if self._best_x is not None:
            for array, best in zip(leaves("x", x), self._best_x, strict=True):
                array[...] = best

    def _to_data(self) -> dict[str, Any]:
        data = dict(vars(self))
        progress = {name: data.pop(f"_{name}") for name in _PROGRESS}
        for name in ("_rules", "_early", "_started", "_verdict", "_cause"):
            del data[name]
        return {
            "rules": [rule.rule if isinstance(rule, OwnRule) else rule for rule in self._rules],
            "verdict": self._verdict and tuple(self._verdict),
            "elapsed": self._elapsed(),  # The clock itself means nothing in another process.
            "progress": progress,
            "attributes": data,
        }

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        if version == 1:
            data = {
                "rules": data.pop("_rules"),
                "verdict": data.pop("_verdict"),
                "elapsed": max(data["history"].get("time", ()), default=0.0),
                "progress": {name: data.pop(f"_{name}") for name in _PROGRESS},
                "attributes": {k: v for k, v in data.items() if k not in ("_started", "_cause")},
            }
        Monitor.__init__(self, data["rules"])
        vars(self).update(data["attributes"])
        vars(self).update({f"_{name}": value for name, value in data["progress"].items()})
        self._verdict = data["verdict"] and Verdict(*data["verdict"])
        self._started -= data["elapsed"]

    def _has(self, kind: type[_Rule]) -> bool:
        return any(isinstance(rule, kind) for rule in self._rules)

    def _has_goal(self) -> bool:
        return any(rule._is_goal for rule in self._rules)

    def _thresholds(self) -> tuple[float, float] | None:
        """The gradient's norm and relative change in f above which no rule fires, if any are."""
        norm, change = 0.0, -1.0
        for rule in self._rules:
            if isinstance(rule, GradientNorm):
                norm = max(norm, rule.tol)
            elif isinstance(rule, ObjectiveChange):
                change = max(change, rule.tol)
            else:
                return None
        return norm, change

    def _elapsed(self) -> float:
        return time.perf_counter() - self._started

    def _out_of_time(self) -> Verdict | None:
        verdicts = (rule._judge(self) for rule in self._rules if isinstance(rule, TimeLimit))
        return next(filter(None, verdicts), None)

    def _measure_step(self, x: Any, row: dict[str, float]) -> None:
        if x is None:
            raise ValueError("ParameterChange needs update(..., x=) or step_norm=")
        before, self._previous_x = self._previous_x, [a.copy() for a in leaves("x", x)]
        if before is not None:
            pairs = zip(self._previous_x, before, strict=True)
            row["step_norm"] = total_norm(np.subtract(a, b, dtype=np.float64) for a, b in pairs)

    def _record(self, row: dict[str, float], x: Any, *, admissible: bool = True) -> Verdict | None:
        """Only an `admissible` point, one that meets the constraints, can end a run in success."""
        self._change = abs(row["fun"] - self._row["fun"]) if self._row else None
        self._row, self._verdict, self._cause = row, None, None
        finite = math.isfinite(row["fun"])
        if self._early and admissible and finite:
            self._score(self._early, x)
        self.history._append({**row, "time": time.perf_counter() - self._started})
        if not finite:
            status = Status.NON_FINITE if self._change is None else Status.DIVERGED
            advice = "Check the inputs." if self._change is None else "Lower the learning rate."
            self._verdict = Verdict(status, f"The objective is {row['fun']}. {advice}")
        elif not admissible:
            self._verdict = self._out_of_time()
        else:
            for rule in self._rules:
                if verdict := rule._judge(self):
                    self._verdict, self._cause = verdict, rule
                    break
        return self._verdict

    def _score(self, rule: EarlyStopping, x: Any) -> None:
        score = self._row["score"] = scalar("the score", rule.score(x))
        score = -score if rule.maximize else score
        self._since_best += 1
        if score < self._best_score:
            self._best_x = [array.copy() for array in leaves("x", x)]
            self._best_score, self._best_fun, self._since_best = score, self._row["fun"], 0


def _is_writable(x: Any) -> bool:
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
    return all(isinstance(part, np.ndarray) and part.flags.writeable for part in parts)
