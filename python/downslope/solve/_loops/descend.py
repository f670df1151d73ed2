"""The loop of every method that lowers one function."""

import math
from collections.abc import Callable

from downslope import _core
from downslope.solve._loops import diagnosis, verdicts
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._loops.judge import Judge, ScipyTolerances, has_goal
from downslope.solve._methods.base import Method
from downslope.solve._problem.objective import EvaluationsSpent
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.run import Run
from downslope.solve._tracking.stop import ObjectiveChange, ParameterChange

_REAL_GAIN = 1e-5  # See `Progress`. Across kinks, L-BFGS gains about five digits before it crawls.
_DIVERGED_RISE = 1e3  # A fixed rate has diverged once f has risen by this multiple of itself.
# A rule on the size of the steps has fired too early if the gradient is within this share of the
# first one, and is not small by this tolerance.
_UNCHANGED, _SMALL_GRADIENT = 0.5, 1e-4
# A run that ends on a plateau is repeated with this share of the usual first step.
_CAUTIOUS_SHARE = 0.1


class _Descend:
    is_on_plateau = False

    def __init__(
        self,
        start: Point,
        method: Method,
        run: Run,
        test: GradientTest,
        tolerance: float,
        tolerances: ScipyTolerances | None = None,
    ) -> None:
        self._start, self._method, self._run = start, method, run
        self._test, self._tolerance = test, tolerance
        self._judge = Judge(start, run, test, method.patience, _REAL_GAIN, tolerances)
        self._uses_differences = not start.problem.gradient_is_exact

    def until_verdict(self, observe: Callable[[Point], Verdict | None]) -> tuple[Point, Verdict]:
        point, method, judge, test = self._start, self._method, self._judge, self._test
        while True:
            point, outcome = self._advance(point)
            if isinstance(outcome, Verdict):
                if not (outcome.success and (lower := self._lower_point(point))):
                    return point, outcome
                outcome = lower
            if not outcome.is_finite or test.has_run_away(outcome):
                return judge.best, self._explain_runaway(outcome)
            point = outcome
            judge.note(point)
            test.note_step(point)
            if verdict := observe(point):
                if self._is_crawling(point):
                    verdict = verdicts.CRAWLED
                # A rule is as blind to a saddle or a plateau as our own test is.
                while verdict and verdict.status is Status.CONVERGED:
                    if (lower := self._lower_point(point)) is None:
                        break
                    point, verdict = lower, observe(lower)
                if verdict:
                    return point if method.smooth else judge.best, verdict

    def _advance(self, point: Point) -> tuple[Point, Point | Verdict]:
        """The point, perhaps with a better gradient, and the next one or the reason for none."""
        method, judge, test = self._method, self._judge, self._test
        if self._uses_differences and method.smooth:
            point = test.with_fit_gradient(point, self._tolerance)
            if diagnosis.is_lost_in_noise(point, test) and not diagnosis.has_kink(point):
                return point, verdicts.AT_PRECISION
        if method.is_within_tolerances(point):
            return point, verdicts.STATIONARY
        if point.gradient_norm == 0 or (self._tolerance and self._has_converged(point)):
            return point, verdicts.STATIONARY
        if judge.meets_scipys_test(point):
            return point, verdicts.WITHIN_SCIPYS
        if verdict := self._run.exhausted():
            start = self._start.value
            if (
                method.lr_is_given
                and point.value - start > _DIVERGED_RISE * abs(start) + test.first_gradient
            ):
                return judge.best, verdicts.OVERSHOT
            return point if method.smooth else judge.best, verdict
        is_slow = method.patience < math.inf and judge.has_crawled()
        if is_slow and (verdict := diagnosis.roughness(point, test, method)):
            return judge.best, verdict
        if not judge.is_idle:
            point, new = self._run_batch(point)
            if (new := new or method.step(point)) is not None:
                return point, new
        return self._after_stall(point)

    def _run_batch(self, point: Point) -> tuple[Point, Point | None]:
        """The last iterate that has been recorded, and the next one if the batch has found it."""
        run, objective = self._run, self._run.objective
        if not (
            self._method.takes_batch(point) and (batch := self._judge.new_batch(self._tolerance))
        ):
            return point, None
        try:
            self._method.run_batch(batch, point)
        finally:
            if rows := batch.rows:
                point = objective.consider(Point(objective, *batch.last()[:3]))
                run.take_rows(rows, point, has_violations=False)
                if point.value < self._judge.best.value:
                    self._judge.best = point
            new = (found := batch.next()) and objective.consider(Point(objective, *found[:3]))
            if found := batch.lowest_below((objective.incumbent or point).value):
                objective.consider(Point(objective, *found[:3]))
        return point, new

    def _has_converged(self, point: Point) -> bool:
        own = self._method.has_converged(point)
        return self._test.holds(point, self._tolerance) if own is None else own

    def _after_stall(self, point: Point) -> tuple[Point, Point | Verdict]:
        method, best, problem = self._method, self._judge.best, point.problem
        if not method.smooth or point.value > best.value + point.noise:
            point = best
        if method.smooth and not problem.is_calibrated(point):
            calibrated = problem.calibrate(point)
            if not calibrated.is_finite:
                return point, verdicts.STALLED
            point = calibrated
            if method.can_restart:
                return self._advance(point)
        outcome = diagnosis.examine_stall(point, method, self._test)
        if isinstance(outcome, Point) and not self._judge.allows_rescue(point):
            return outcome, verdicts.STALLED
        return point, outcome

    def _lower_point(self, point: Point) -> Point | None:
        """Where to go on from a stationary point that is not the answer."""
        if self._run.exhausted() or not self._method.can_restart:
            return None
        seen = point.problem.incumbent
        margin = point.noise + self._method.tolerance * self._test.reference(point)
        if seen is not None and seen.value < point.value - margin and seen.is_finite:
            return seen
        if lower := self._method.leave_saddle(point):
            return lower
        is_flat = diagnosis.flat_variables(point, self._start) if point.own is point else None
        self.is_on_plateau = is_flat is not None or self._method.has_lost_rank(point)
        return None if is_flat is None else diagnosis.leave_plateau(point, self._start, is_flat)

    def _explain_runaway(self, point: Point) -> Verdict:
        if point.value < self._start.value and (point.value == -float("inf") or point.is_finite):
            return verdicts.UNBOUNDED
        return verdicts.OVERSHOT if self._method.lr_is_given else verdicts.STALLED

    def _is_crawling(self, point: Point) -> bool:
        """Whether a rule on the size of the steps fired only because the steps are too short."""
        start = self._start
        return (
            isinstance(self._run.monitor._cause, ObjectiveChange | ParameterChange)
            and point.gradient_norm > _UNCHANGED * start.gradient_norm
            and _core.distance(point.gradient, start.gradient)
            < _UNCHANGED * _core.distance(start.gradient)
            and not self._test.holds(point, _SMALL_GRADIENT)
        )


def descend(
    start: Point,
    method: Method,
    run: Run,
    test: GradientTest,
    tolerance: float,
    observe: Callable[[Point], Verdict | None],
) -> tuple[Point, Verdict]:
    """Step from `start`, which is finite and has been observed, until there is a verdict."""
    return _Descend(start, method, run, test, tolerance).until_verdict(observe)


def solve_unconstrained(
    start: Point, method: Method, run: Run, tolerances: ScipyTolerances | None
) -> tuple[Point, Verdict]:
    point, verdict = start, run.observe(start)
    if not start.is_finite:
        return start, verdicts.NON_FINITE
    test = GradientTest(start)
    if verdict is None or (verdict.status is Status.CONVERGED and method.leave_saddle(start)):
        point, verdict = _descend_twice_if_in_doubt(start, method, run, test, tolerances)
    is_claim = verdict.status is Status.CONVERGED or verdict is verdicts.CRAWLED
    if is_claim and diagnosis.gradient_is_wrong(point, test):
        verdict = verdicts.WRONG_GRADIENT
    return point, verdict


def _descend_twice_if_in_doubt(
    start: Point, method: Method, run: Run, test: GradientTest, tolerances: ScipyTolerances | None
) -> tuple[Point, Verdict]:
    """Long early steps are the usual way onto a plateau. A run that ends on one is made again."""
    objective, tolerance = run.objective, 0 if has_goal(run, tolerances) else method.tolerance
    first = _Descend(start, method, run, test, tolerance, tolerances)
    point, verdict = first.until_verdict(run.observe)
    is_in_doubt = verdict.success and first.is_on_plateau
    if not is_in_doubt or (cautious := method.restarted(_CAUTIOUS_SHARE)) is None:
        return point, verdict
    objective.incumbent = start
    if not objective.scales_are_known:
        objective.metric = None
    try:
        again = _Descend(start, cautious, run, test, tolerance, tolerances)
        second, outcome = again.until_verdict(run.observe)
    except EvaluationsSpent:
        second, outcome = start, verdicts.STALLED
    finally:
        objective.consider(point)
    margin = point.noise + method.tolerance * test.reference(point)
    if second.value < point.value - margin or (
        outcome.success and second.value <= point.value + margin
    ):
        return second, outcome
    if not (run.exhausted() or run.monitor._verdict):
        run.observe(point)  # So the history ends with the point that is returned.
    return point, verdict
