"""The loop of SQP, whose iterates lower no one function."""

import math

import numpy as np

from downslope import _core
from downslope.solve._constraints.lagrangian import Lagrangian, LagrangianPoint
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._loops import diagnosis, verdicts
from downslope.solve._loops.constrained import examine_derivatives
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._loops.judge import Judge, ScipyTolerances, has_goal
from downslope.solve._methods.base import LOOSE_TOLERANCE, TIGHT_TOLERANCE
from downslope.solve._methods.sqp import Solution, Sqp
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Verdict
from downslope.solve._tracking.run import Run

_PATIENCE = 15  # Steps. The merit function lets the iterates wander for a few.
_REAL_GAIN = 1e-4  # See `Progress`. Across kinks, each digit costs SQP about ten steps.


class _Loop:
    def __init__(self, start: Evaluation, run: Run, tolerances: ScipyTolerances | None) -> None:
        self._constraints, self._run, self._sqp = start.constraints, run, Sqp(start)
        self._test = GradientTest(start.own)
        self._tolerance = 0 if has_goal(run, tolerances) else TIGHT_TOLERANCE
        self._multipliers, self._saddle_value = np.zeros(start.values.size), math.inf
        self._judge = Judge(start.own, run, self._test, _PATIENCE, _REAL_GAIN, tolerances)
        self._row_weights = 1 / self._constraints.magnitudes

    def _linearize(self, here: Evaluation) -> tuple[LagrangianPoint, Solution | None]:
        """The point under the multipliers of its subproblem, and that subproblem's solution."""
        here.jacobian  # noqa: B018
        self._constraints.measure(here)
        solution = self._sqp.propose(here)
        if solution is not None:
            self._multipliers = solution.multipliers
        return Lagrangian(self._constraints, self._multipliers).on(here), solution

    def solve(self, here: Evaluation) -> tuple[Point, Verdict]:
        sqp, test, is_exact = self._sqp, self._test, self._constraints.has_hessians
        point, solution = self._linearize(here)
        if is_exact and sqp.use_hessian_at(point):
            point, solution = self._linearize(here)
        verdict = self._run.observe_start(point)
        while verdict is None:
            has_learned = False
            if (fit := test.with_fit_gradient(point, self._tolerance)) is not point:
                assert isinstance(fit, LagrangianPoint)
                point, solution = self._linearize(fit.evaluation)
            if self._is_optimal(point):
                if (new := self._leave_saddle(point)) is None:
                    return point, verdicts.OPTIMAL
            elif verdict := self._run.exhausted() or self._crawl_verdict(point):
                break
            elif solution is None or self._judge.is_idle:
                new = None
            elif self._constraints.is_plain and (batch := self._judge.new_batch(self._tolerance)):
                (point, new), has_learned = self._run_batch(batch, point), True
                if new is None:
                    point, solution = self._linearize(point.evaluation)
            else:
                new = sqp.search(point.evaluation)
            if new is None:
                point, solution, verdict = self._after_stall(point, solution)
                continue
            if new.own.value == -math.inf or test.has_run_away(new.own):
                return point, verdicts.UNBOUNDED
            if not (has_learned or (is_exact and sqp.use_hessian_at(point.problem.on(new)))):
                sqp.learn(new)
            test.note_step(new.own)
            point, solution = self._linearize(new)
            violation = 0.0 if new.is_feasible else _core.dot(new.violations, self._row_weights)
            self._judge.note(point, violation, solution is None or not solution.is_elastic)
            verdict = self._run.observe(point)
        return point, verdict

    def _run_batch(
        self, batch: _core.Batch, point: LagrangianPoint
    ) -> tuple[LagrangianPoint, Evaluation | None]:
        """The last iterate that has been recorded, and the next one unless the search fails."""
        constraints = self._constraints
        try:
            self._sqp.run_batch(batch, self._row_weights)
        finally:
            if rows := batch.rows:
                *found, self._multipliers = batch.last()
                point = Lagrangian(constraints, self._multipliers).on(constraints.rebuilt(*found))
                self._run.take_rows(rows, point, has_violations=True)
            new = (found := batch.next()) and constraints.rebuilt(*found[:-1])
            seen = constraints.incumbent
            if found := batch.lowest_below(math.inf if seen is None else seen.own.value):
                is_new = new and new.own.value == found[1]
                constraints.incumbent = new if is_new else constraints.rebuilt(*found[:-1])
        return point, new

    def _crawl_verdict(self, point: LagrangianPoint) -> Verdict | None:
        is_slow = self._judge.has_crawled() and point.evaluation.is_feasible
        return diagnosis.roughness(point, self._test) if is_slow else None

    def _leave_saddle(self, point: LagrangianPoint) -> Evaluation | None:
        if point.value >= self._saddle_value - point.noise or self._run.exhausted():
            return None  # The run has come back to it.
        self._saddle_value = point.value
        if (lower := self._sqp.leave_saddle(point)) is not None:
            self._judge.begin_at(point)
        return lower

    def _is_optimal(self, point: LagrangianPoint) -> bool:
        if not point.is_feasible:
            return False
        if point.gradient_norm == 0 or (
            self._tolerance and self._test.holds(point, self._tolerance)
        ):
            return True
        return self._judge.meets_scipys_test(point)

    def _after_stall(
        self, point: LagrangianPoint, solution: Solution | None
    ) -> tuple[LagrangianPoint, Solution | None, Verdict | None]:
        """Try better derivatives, and then the true Hessian, before any verdict."""
        sqp, test, here = self._sqp, self._test, point.evaluation
        sqp.forget_merits()
        if isinstance(outcome := examine_derivatives(point, test), LagrangianPoint):
            return *self._linearize(outcome.evaluation), None
        if outcome is not None:
            return point, solution, outcome
        if solution is not None and not solution.is_elastic:
            if rough := diagnosis.roughness(point, test):
                return point, solution, rough
            if sqp.use_hessian_at(point):
                point, solution = self._linearize(here)
                if solution is not None and self._has_arrived(point, solution):
                    return point, solution, verdicts.AT_PRECISION
                if self._judge.allows_rescue(point):
                    return point, solution, None
        return point, solution, verdicts.STALLED if here.is_feasible else verdicts.INFEASIBLE

    def _has_arrived(self, point: LagrangianPoint, newton: Solution) -> bool:
        """Whether Newton's step, or what it would gain, is lost in rounding."""
        is_near = diagnosis.is_within_reach(point, newton.step)
        is_level = abs(_core.dot(point.projected_gradient, newton.step)) <= point.noise
        return point.is_feasible and (
            is_near or is_level or self._test.holds(point, LOOSE_TOLERANCE)
        )


def solve_by_sqp(
    tolerances: ScipyTolerances | None, start: Evaluation, run: Run
) -> tuple[Point, Verdict]:
    return _Loop(start, run, tolerances).solve(start)
