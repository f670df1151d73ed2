"""Constraints by the augmented Lagrangian (Hestenes, 1969; Powell, 1969; Rockafellar, 1973).

Each round minimizes it over the set. Its multipliers m then become the new λ, and the penalty
grows unless the violation has fallen well. Each round ends at a point that is stationary for its
multipliers, so only feasibility is left to converge. This is Framework 17.3 of Nocedal and Wright.
"""

import math
from collections.abc import Callable

import numpy as np

from downslope import _core
from downslope.solve._constraints.lagrangian import AugmentedLagrangian, LagrangianPoint
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._loops import verdicts
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._loops.descend import descend
from downslope.solve._loops.judge import Judge
from downslope.solve._methods.base import LOOSE_TOLERANCE, Method
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.run import Run

_MOST_ROUNDS = 100  # Convergence is linear, with a factor of 0.1 or better, so 20 are typical.
# The first penalty is this multiple of f's change over x, for a constraint that is off by as much.
_FIRST_PENALTY = 10
# The penalty grows by _PENALTY_GROWTH unless a round reduces the residuals to _GOOD_REDUCTION.
_PENALTY_GROWTH, _GOOD_REDUCTION = 10, 0.1
# The first round is solved loosely, since its multipliers are poor, and each further one tighter.
_FIRST_TOLERANCE, _TIGHTENING = 1e-3, 10
_PATIENCE = 10  # Rounds that fail to reduce the violation. The penalty grows in each.
# Far from the constraints, f may fall faster than a weak penalty rises. A round whose violation
# grows by _RUNAWAY, or that cannot return to a feasible point that was seen, starts again under a
# penalty that is _RESTART_GROWTH times as large.
_RUNAWAY, _RESTART_GROWTH, _MOST_RESTARTS = 1e8, 30, 8


def _extent(here: Evaluation) -> float:
    """The size of x, in its scales."""
    scales = here.own.problem.scales
    return float(np.max(here.own.sizes if scales is None else here.own.sizes / scales))


class _Rounds:
    def __init__(self, start: Evaluation, run: Run) -> None:
        self._constraints, self._run = start.constraints, run
        self._first_rates = self._rates = self._constraints.rates(start)
        self._multipliers, self._runaway = np.zeros(start.values.size), math.inf
        problem, extent = start.own.problem, _extent(start)
        slopes = np.abs(start.own.gradient) + problem.domain.l1
        steepest = float(np.max(slopes if problem.scales is None else slopes * problem.scales))
        self._penalty = _FIRST_PENALTY * (steepest or 1) / extent
        self._penalty /= max(1, float(np.sum((start.violations / self._rates / extent) ** 2)))

    def _begin(self, here: Evaluation) -> LagrangianPoint:
        """The point, under the multipliers and penalties of a new round."""
        self._rates = rates = self._constraints.rates(here)
        self._runaway = _RUNAWAY * np.max(here.violations / rates, initial=_extent(here))
        penalties = self._penalty / rates / rates
        return AugmentedLagrangian(self._constraints, self._multipliers, penalties).on(here)

    def _observe(self, point: Point) -> Verdict | None:
        assert isinstance(point, LagrangianPoint)
        has_run_away = np.max(point.evaluation.violations / self._rates, initial=0) > self._runaway
        return self._run.observe(point) or (verdicts.UNBOUNDED if has_run_away else None)

    def solve(self, here: Evaluation, new_method: Callable[[], Method]) -> tuple[Point, Verdict]:
        run, constraints, point = self._run, self._constraints, self._begin(here)
        if verdict := run.observe_start(point):
            return point, verdict
        test = GradientTest(point)
        final = 0 if run.monitor._has_goal() else new_method().tolerance
        tolerance, last_residual, restarts = _FIRST_TOLERANCE, math.inf, 0
        judge = Judge(point, run, test, _PATIENCE)
        for _ in range(_MOST_ROUNDS):
            start, tolerance = self._begin(here), max(tolerance, final)
            end, verdict = descend(start, new_method(), run, test, tolerance, self._observe)
            assert isinstance(end, LagrangianPoint)
            if verdict is verdicts.UNBOUNDED and restarts < _MOST_RESTARTS:
                self._penalty, restarts = _RESTART_GROWTH * self._penalty, restarts + 1
                continue
            if verdict.status not in (Status.CONVERGED, Status.STALLED) or run.monitor._verdict:
                return end, verdict

            point, here = end, end.evaluation
            constraints.measure(here)
            if point.is_feasible:
                if verdict is not verdicts.STATIONARY:
                    is_optimal = verdict.success or test.holds(point, LOOSE_TOLERANCE)
                    return point, verdicts.OPTIMAL if is_optimal else verdict
                if point.gradient_norm == 0 or (final and test.holds(point, final)):
                    return point, verdicts.OPTIMAL
                tolerance = min(tolerance, _TIGHTENING * final)
            elif here.is_feasible:
                judge.begin_at(point)
            else:
                judge.note(point, _core.peak(here.violations / self._first_rates), counts=False)
                if judge.is_idle:
                    if constraints.incumbent is None or restarts == _MOST_RESTARTS:
                        return point, verdicts.INFEASIBLE
                    # The idle rounds have raised the penalty, which need not all stay.
                    here, restarts = constraints.incumbent, restarts + 1
                    self._penalty *= _RESTART_GROWTH / _PENALTY_GROWTH**_PATIENCE
                    self._multipliers = np.zeros(here.values.size)
                    last_residual = math.inf
                    judge.begin_at(point)
                    constraints.measure(here)
                    continue
            residual = float(np.max(np.abs(point.residuals) / self._first_rates, initial=0))
            if residual > _GOOD_REDUCTION * last_residual and not point.is_feasible:
                self._penalty *= _PENALTY_GROWTH
            self._multipliers, last_residual = point.multipliers, residual
            tolerance /= _TIGHTENING
        return point, verdicts.STALLED


def solve_by_rounds(
    new_method: Callable[[], Method], start: Evaluation, run: Run
) -> tuple[Point, Verdict]:
    return _Rounds(start, run).solve(start, new_method)
