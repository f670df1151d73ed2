"""The stopping rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from downslope._engine.checks import Array, flag, integer, number, set_fields
from downslope._engine.pickling import Stored
from downslope.solve._tracking.history import History
from downslope.solve._tracking.result import Status, Verdict


class StoppingRule(Protocol):
    """What `stop=` takes besides the built-in rules: any object with this method.

    Examples:
        >>> class EvaluationBudget:
        ...     def check(self, history):
        ...         return ds.Status.MAX_ITER if history.nfev[-1] >= 10 else None
        >>> ds.minimize(lambda x: np.sum(x**4), [1.0, 2.0], stop=EvaluationBudget()).status
        <Status.MAX_ITER: 4>
    """

    def check(self, history: History, /) -> Status | None:
        """Return the status with which to end the run, or None to go on.

        It is called after each iteration, whose figures are the last row of `history`. A run's own
        test of convergence still applies.
        """


class _Run(Protocol):
    """What the rules read of a `Monitor`."""

    history: History
    _row: dict[str, float]
    _change: float | None
    _best_x: list[Array] | None
    _since_best: int

    def _elapsed(self) -> float: ...


class _Rule(Stored):
    _is_goal: ClassVar[bool] = True  # Replaces a run's own test of convergence.

    def _judge(self, run: _Run) -> Verdict | None:
        raise NotImplementedError


@dataclass(frozen=True)
class OwnRule(_Rule):
    """A user's `StoppingRule`."""

    rule: StoppingRule
    _is_goal = False

    def _judge(self, run: _Run) -> Verdict | None:
        status, name = self.rule.check(run.history), type(self.rule).__name__
        if status is not None and not isinstance(status, Status):
            raise TypeError(f"{name}.check must return a ds.Status or None, not {status!r}")
        return None if status is None else Verdict(status, f"The rule {name} ended the run.")


@dataclass(frozen=True)
class _Tolerance(_Rule):
    tol: float
    _quantity: ClassVar[str]

    def __post_init__(self) -> None:
        set_fields(self, tol=number("tol", self.tol, at_least=0))

    def _measure(self, run: _Run) -> float | None:
        raise NotImplementedError

    def _judge(self, run: _Run) -> Verdict | None:
        size = self._measure(run)
        if size is None or not size <= self.tol:
            return None
        return Verdict(Status.CONVERGED, f"{self._quantity} is {size:.3g}, within {self.tol:g}.")


class ObjectiveChange(_Tolerance):
    """Stop when |f - previous f| ≤ tol.

    Args:
        tol: The absolute change in f that counts as none.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, stop=ds.stop.ObjectiveChange(1e-6)).status
        <Status.CONVERGED: 0>
    """

    _quantity = "The change in the objective"

    def _measure(self, run: _Run) -> float | None:
        return run._change


class ParameterChange(_Tolerance):
    """Stop when ‖x - previous x‖₂ ≤ tol.

    Args:
        tol: The length of step that counts as none.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, stop=ds.stop.ParameterChange(1e-6)).status
        <Status.CONVERGED: 0>
    """

    _quantity = "The change in the parameters"

    def _measure(self, run: _Run) -> float | None:
        return run._row.get("step_norm")


class GradientNorm(_Tolerance):
    """Stop when ‖g‖₂ ≤ tol. With a set or `l1`, g is the projected gradient.

    Args:
        tol: The norm of the gradient that counts as zero.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, stop=ds.stop.GradientNorm(1e-6)).status
        <Status.CONVERGED: 0>
    """

    _quantity = "The norm of the gradient"

    def _measure(self, run: _Run) -> float | None:
        return run._row["grad_norm"]


@dataclass(frozen=True)
class TargetValue(_Rule):
    """Stop when f ≤ v.

    Args:
        v: The value that is good enough.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, stop=ds.stop.TargetValue(2)).status
        <Status.TARGET_REACHED: 1>
    """

    v: float

    def __post_init__(self) -> None:
        set_fields(self, v=number("v", self.v))

    def _judge(self, run: _Run) -> Verdict | None:
        if run._row["fun"] > self.v:
            return None
        return Verdict(Status.TARGET_REACHED, f"The objective has reached {self.v:g}.")


@dataclass(frozen=True)
class EarlyStopping(_Rule):
    """Stop when `score(x)` has not improved `patience` times in a row, and restore the best x.

    A lower score is better, as for a validation loss, unless `maximize` is set. The best x is
    also restored when the run ends for another reason.

    Args:
        score: A function of the parameters, such as the loss on held-out data.
        patience: How many iterations or epochs in a row may fail to improve it.
        maximize: Whether a higher score is better.

    Examples:
        >>> rule = ds.stop.EarlyStopping(lambda x: abs(x - 3), patience=2)
        >>> result = ds.minimize(np.cosh, 3.0, stop=rule)
        >>> result.status, float(result.x)
        (<Status.EARLY_STOPPED: 2>, 3.0)

    References:
        Prechelt, Early stopping - but when?, 1998.
    """

    score: Callable[[Any], float]
    patience: int = 10
    maximize: bool = False
    _is_goal = False

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise TypeError(f"score must be a function of the parameters, not {self.score!r}")
        set_fields(
            self,
            patience=integer("patience", self.patience, at_least=1),
            maximize=flag("maximize", self.maximize),
        )

    def _judge(self, run: _Run) -> Verdict | None:
        if run._since_best < self.patience:
            return None
        if run._best_x is None:
            return Verdict(Status.NON_FINITE, "The score was never finite. Check that function.")
        return Verdict(
            Status.EARLY_STOPPED,
            f"The score has not improved for {self.patience} iterations; its best x is restored.",
        )


@dataclass(frozen=True)
class TimeLimit(_Rule):
    """Stop at the first check after s seconds.

    Args:
        s: The seconds that the run may take.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, stop=ds.stop.TimeLimit(0)).status
        <Status.TIME_LIMIT: 5>
    """

    s: float
    _is_goal = False

    def __post_init__(self) -> None:
        set_fields(self, s=number("s", self.s, at_least=0, finite=False))

    def _judge(self, run: _Run) -> Verdict | None:
        if run._elapsed() < self.s:
            return None
        return Verdict(
            Status.TIME_LIMIT, f"The limit of {self.s:g} s passed. Continue from x to go on."
        )


@dataclass(frozen=True)
class SciPyFtol(ObjectiveChange):
    """SciPy's `ftol`, which does not replace the test on the gradient."""

    least_value: float | None = None  # With one, `tol` is a share of max(|f|, least_value).
    _is_goal = False

    def _measure(self, run: _Run) -> float | None:
        if run._change is None or self.least_value is None or run._change == 0:
            return run._change
        return run._change / max(abs(run._row["fun"]), self.least_value, run._change)


class SciPyXtol(ParameterChange):
    """SciPy's `xtol`, which does not either."""

    _is_goal = False
