"""The one loop that every method runs in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from downslope import _core
from downslope.solve import _verdicts
from downslope.solve._methods import Method
from downslope.solve._monitor import Monitor
from downslope.solve._objective import Objective, Point
from downslope.solve._result import Status, Verdict
from downslope.solve._stop import ObjectiveChange, ParameterChange
from downslope.solve._verdicts import Yardstick
from downslope.solve._watch import Callback, Iterate, call_back

_MOST_RESCUES = 20


@dataclass
class Run:
    """All that outlives one descent: the count, the history, and the point to return."""

    objective: Objective
    monitor: Monitor
    max_iter: int
    callback: Callback | None = None
    advance_bar: Callable[..., None] = lambda **figures: None
    nit: int = 0
    point: Point | None = None

    def report(self, point: Point, row: dict[str, float], admissible: bool) -> Verdict | None:
        """Record an iterate. Returns a verdict if a rule, the callback or `max_iter` objects."""
        before, self.point = self.point, point
        if before is not None:
            self.nit += 1
            row["step_norm"] = point.distance_from(before)
            self.advance_bar(fun=row["fun"], grad_norm=row["grad_norm"])
        x = self.objective.shaped(point.x) if self.monitor._early else None
        row["nfev"] = nfev = self.objective.nfev
        verdict = self.monitor._record(row, x, admissible=admissible)
        if self.callback and before is not None:
            x = self.objective.shaped(point.x)
            iterate = Iterate(x, row["fun"], self.nit, nfev, row["grad_norm"])
            verdict = call_back(self.callback, iterate) or verdict
        return verdict

    def observe(self, point: Point) -> Verdict | None:
        return self.report(point, {"fun": point.value, "grad_norm": point.slope_norm}, True)

    def exhausted(self) -> Verdict | None:
        if self.nit < self.max_iter:
            return None
        return Verdict(
            Status.MAX_ITER,
            f"The run reached max_iter={self.max_iter} without converging. Raise it, or continue "
            "from x; ds.diagnostics.condition_number shows whether rescaling would help.",
        )


class Progress:
    """Keeps the lowest point, and counts the steps since the value or the gradient last fell."""

    def __init__(self, start: Point) -> None:
        self.best, self.idle = start, 0
        self._value, self._slope_norm = start.value, start.slope_norm

    def note(self, point: Point) -> None:
        self.idle += 1
        if point.value < self.best.value:
            self.best = point
        if point.value < self._value - point.noise:
            self._value, self._slope_norm, self.idle = point.value, point.slope_norm, 0
        elif point.slope_norm < 0.99 * self._slope_norm:
            self._slope_norm, self.idle = point.slope_norm, 0


def descend(
    start: Point,
    method: Method,
    run: Run,
    yardstick: Yardstick,
    tolerance: float,
    observe: Callable[[Point], Verdict | None],
) -> tuple[Point, Verdict]:
    """Step from `start`, which is finite and has been observed, until there is a verdict."""
    point, progress, rescues = start, Progress(start), 0
    while True:
        if point.slope_norm == 0 or (tolerance and yardstick.is_stationary(point, tolerance)):
            if run.exhausted() or (new := method.escape(point)) is None:
                return point, _verdicts.STATIONARY
        elif verdict := run.exhausted():
            runs_away = point.value - start.value > 1e3 * abs(start.value) + yardstick.size
            if runs_away and method.lr_is_given:
                return progress.best, _verdicts.OVERSHOT
            return point if method.smooth else progress.best, verdict
        elif progress.idle >= method.patience or (new := method.step(point)) is None:
            if not method.smooth or point.value > progress.best.value + point.noise:
                point = progress.best
            outcome = _verdicts.examine_stall(point, method, yardstick)
            if isinstance(outcome, Verdict):
                return point, outcome
            if (rescues := rescues + 1) > _MOST_RESCUES:
                return point, _verdicts.STALLED
            new = outcome

        if yardstick.has_run_away(new) or not new.is_finite:
            return progress.best, _runaway(new, start, method)
        point = new
        progress.note(point)
        yardstick.learn(point)
        verdict = observe(point)
        if _is_crawling(run, start, point, yardstick):
            verdict = _verdicts.CRAWLED
        elif verdict and verdict.status is Status.CONVERGED and (lower := method.escape(point)):
            point, verdict = lower, observe(lower)  # A rule is as blind to a saddle as our test is.
        if verdict:
            return point if method.smooth else progress.best, verdict


def _runaway(point: Point, start: Point, method: Method) -> Verdict:
    if point.value < start.value and (point.value == -math.inf or point.is_finite):
        return _verdicts.UNBOUNDED
    return _verdicts.OVERSHOT if method.lr_is_given else _verdicts.STALLED


def _is_crawling(run: Run, start: Point, point: Point, yardstick: Yardstick) -> bool:
    """Whether a rule on the size of the steps fired only because the steps are too short."""
    return (
        isinstance(run.monitor._cause, ObjectiveChange | ParameterChange)
        and point.slope_norm > 0.5 * start.slope_norm
        and _core.distance(point.gradient, start.gradient) < 0.5 * _core.distance(start.gradient)
        and not yardstick.is_stationary(point, 1e-4)
    )


def solve_unconstrained(start: Point, method: Method, run: Run) -> tuple[Point, Verdict]:
    if not start.is_finite:
        run.report(start, {"fun": start.value, "grad_norm": math.nan}, False)
        return start, _verdicts.NON_FINITE
    point, yardstick = start, Yardstick(start)
    verdict = run.observe(start)
    if verdict is None or (verdict.status is Status.CONVERGED and method.escape(start)):
        tolerance = 0 if run.monitor._has_goal() else method.tolerance
        point, verdict = descend(start, method, run, yardstick, tolerance, run.observe)
    checked = verdict.status is Status.CONVERGED or verdict is _verdicts.CRAWLED
    if checked and _verdicts.gradient_is_wrong(point, yardstick):
        verdict = _verdicts.WRONG_GRADIENT
    return point, verdict
