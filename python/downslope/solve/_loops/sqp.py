"""The loop of SQP, whose iterates lower no one function."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.lagrangian import Lagrangian, LagrangianPoint
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._loops import diagnosis, verdicts
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._methods.base import LOOSE_TOLERANCE, TIGHT_TOLERANCE
from downslope.solve._methods.sqp import Sqp
from downslope.solve._methods.subproblem import Solution
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Verdict
from downslope.solve._tracking.run import Run

# Progress is a fall in the objective, or of the violation or the gradient to _PROGRESS of their
# least values. The run has stalled after _PATIENCE steps without any.
_PROGRESS, _PATIENCE = 0.9, 15
# A stalled run goes on from the Hessian itself, at most this often.
_MOST_RESCUES = 5


class _Progress:
    def __init__(self, start: Evaluation) -> None:
        self._units = start.constraints.magnitudes
        self._value = self._violation = self._gradient = math.inf
        self.idle = 0

    def note(self, point: LagrangianPoint, is_elastic: bool) -> None:
        here = point.evaluation
        violation = 0.0 if here.is_feasible else float(np.sum(here.violations / self._units))
        self.idle += 1
        if violation < _PROGRESS * self._violation:
            self._violation, self._value, self.idle = violation, point.value, 0
        if is_elastic:
            return
        if point.value < self._value - point.noise:
            self._value, self.idle = point.value, 0
        if point.stationarity < _PROGRESS * self._gradient:
            self._gradient, self.idle = point.stationarity, 0


class _Loop:
    def __init__(self, start: Evaluation, run: Run) -> None:
        self._constraints, self._run, self._sqp = start.constraints, run, Sqp(start)
        self._test, self._progress = GradientTest(start.own), _Progress(start)
        self._tolerance = 0 if run.monitor._has_goal() else TIGHT_TOLERANCE
        self._multipliers, self._rescues = np.zeros(start.values.size), 0
        self._saddle_value = math.inf
        self._rescued_at: Array | None = None

    def _linearize(self, here: Evaluation) -> tuple[LagrangianPoint, Solution | None]:
        """The point under the multipliers of its subproblem, and that subproblem's solution."""
        self._constraints.measure(here, with_rates=False)
        solution = self._sqp.propose(here)
        if solution is not None:
            self._multipliers = solution.multipliers
        return Lagrangian(self._constraints, self._multipliers).on(here), solution

    def solve(self, here: Evaluation) -> tuple[Point, Verdict]:
        sqp, test, is_exact = self._sqp, self._test, self._constraints.has_hessians
        point, solution = self._linearize(here)
        if is_exact and sqp.use_hessian_at(point):
            point, solution = self._linearize(here)
        verdict = self._run.observe(point)
        while verdict is None:
            if (fit := test.with_fit_gradient(point, self._tolerance)) is not point:
                assert isinstance(fit, LagrangianPoint)
                point, solution = self._linearize(fit.evaluation)
            if self._is_optimal(point):
                if (new := self._leave_saddle(point)) is None:
                    return point, verdicts.OPTIMAL
            elif verdict := self._run.exhausted():
                break
            elif solution is None or self._progress.idle >= _PATIENCE:
                new = None
            else:
                new = sqp.search(point.evaluation, solution)
            if new is None:
                point, solution, verdict = self._after_stall(point, solution)
                continue
            if new.own.value == -math.inf or test.has_run_away(new.own):
                return point, verdicts.UNBOUNDED
            if not (is_exact and sqp.use_hessian_at(point.problem.on(new))):
                sqp.learn(point, new)
            test.note_step(new.own)
            point, solution = self._linearize(new)
            self._progress.note(point, solution is not None and solution.penalties is not None)
            verdict = self._run.observe(point)
        return point, verdict

    def _leave_saddle(self, point: LagrangianPoint) -> Evaluation | None:
        if point.value >= self._saddle_value - point.noise or self._run.exhausted():
            return None  # The run has come back to it.
        self._saddle_value, self._progress = point.value, _Progress(point.evaluation)
        return self._sqp.leave_saddle(point)

    def _is_optimal(self, point: LagrangianPoint) -> bool:
        if not point.is_feasible:
            return False
        if point.gradient_norm == 0 or (
            self._tolerance and self._test.holds(point, self._tolerance)
        ):
            return True
        return diagnosis.is_lost_in_noise(point, self._test) and not diagnosis.has_kink(point)

    def _after_stall(
        self, point: LagrangianPoint, solution: Solution | None
    ) -> tuple[LagrangianPoint, Solution | None, Verdict | None]:
        """Try better derivatives, and then the true Hessian, before any verdict."""
        sqp, test, problem, here = self._sqp, self._test, point.problem, point.evaluation
        if point.is_feasible and test.holds(point, TIGHT_TOLERANCE):
            return point, solution, verdicts.OPTIMAL
        sqp.forget_merits()
        if not problem.is_calibrated(point):
            calibrated = problem.calibrate(point)
            if not calibrated.is_finite:
                return point, solution, verdicts.STALLED
            return *self._linearize(calibrated.evaluation), None
        if diagnosis.gradient_is_wrong(point, test):
            return point, solution, verdicts.WRONG_GRADIENT
        is_elastic = solution is None or solution.penalties is not None
        is_repeated = self._rescued_at is here.x
        has_hessian = not is_elastic and sqp.use_hessian_at(point)
        if not has_hessian:
            sqp.reset(here)
        point, solution = self._linearize(here)
        if has_hessian and solution is not None and self._has_arrived(point, solution):
            return point, solution, verdicts.AT_PRECISION
        self._rescues, self._rescued_at, self._progress.idle = self._rescues + 1, here.x, 0
        if not is_repeated and self._rescues <= (1 if is_elastic else _MOST_RESCUES):
            return point, solution, None
        return point, solution, verdicts.STALLED if here.is_feasible else verdicts.INFEASIBLE

    def _has_arrived(self, point: LagrangianPoint, newton: Solution) -> bool:
        """Whether Newton's step, or what it would gain, is lost in rounding."""
        is_near = diagnosis.is_within_reach(point, newton.step)
        is_level = abs(_core.dot(point.projected_gradient, newton.step)) <= point.noise
        return (
            point.is_feasible
            and (is_near or is_level or self._test.holds(point, LOOSE_TOLERANCE))
            and not diagnosis.is_too_noisy(point, self._test)
            and not diagnosis.has_kink(point)
        )


def solve_by_sqp(start: Evaluation, run: Run) -> tuple[Point, Verdict]:
    return _Loop(start, run).solve(start)
