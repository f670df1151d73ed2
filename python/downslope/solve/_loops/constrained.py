"""Runs the methods for constraints in turn, and holds them to the best feasible point seen."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from downslope.solve._constraints.lagrangian import Lagrangian, LagrangianPoint
from downslope.solve._constraints.stacked import Constraints, Evaluation
from downslope.solve._loops import diagnosis, verdicts
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._methods.base import TIGHT_TOLERANCE
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.run import Run

Solver: TypeAlias = Callable[[Evaluation, Run], tuple[Point, Verdict]]

# A run that converges above a feasible point that it has passed starts again there, this often.
_MOST_RESTARTS = 3


def without_multipliers(evaluation: Evaluation) -> LagrangianPoint:
    return Lagrangian(evaluation.constraints, np.zeros(evaluation.values.size)).on(evaluation)


def better_feasible_point(
    constraints: Constraints, point: Point, slack: float = 0.0
) -> Evaluation | None:
    """The lowest feasible point seen, if this one is infeasible or higher by more than `slack`."""
    assert isinstance(point, LagrangianPoint)
    seen, here = constraints.incumbent, point.evaluation
    if seen is None or seen.x is here.x:
        return None
    # A point may be lower merely by using up the tolerance on the constraints.
    margin = point.noise + float(np.abs(point.multipliers) @ (here.violations + seen.violations))
    margin += float(np.abs(point.multipliers) @ constraints.allowed) + slack
    margin += point.gap + point.earlier_gap
    return None if here.is_feasible and here.own.value <= seen.own.value + margin else seen


def examine_derivatives(
    point: LagrangianPoint, test: GradientTest
) -> LagrangianPoint | Verdict | None:
    """After a stall: the point with better derivatives, or the fault in them if there is one."""
    problem = point.problem
    if problem.is_calibrated(point):
        return verdicts.WRONG_GRADIENT if diagnosis.gradient_is_wrong(point, test) else None
    if point.evaluation.is_feasible and diagnosis.has_kink(point):
        return verdicts.KINKED
    calibrated = problem.calibrate(point)
    return calibrated if calibrated.is_finite else verdicts.STALLED


def solve_constrained(
    constraints: Constraints, solvers: Sequence[Solver], run: Run
) -> tuple[Point, Verdict]:
    """Each further solver takes over if the one before has stalled or found no feasible point."""
    start = constraints.start
    if not constraints.prepare():
        point: Point = without_multipliers(start)
        run.observe(point)
        return point, verdicts.NON_FINITE
    test = GradientTest(start.own)
    for solver in solvers:
        point, verdict = _solve_until_best(solver, start, test, run)
        if verdict not in (verdicts.STALLED, verdicts.INFEASIBLE) or run.monitor._verdict:
            break
        start = constraints.incumbent or start
        constraints.measure(start)
    if verdict.status is Status.INFEASIBLE and constraints.incumbent is not None:
        verdict = verdicts.STALLED
    return point, verdict


def with_second_try(
    first: Solver, second: Solver, most_iterations: int, start: Evaluation, run: Run
) -> tuple[Point, Verdict]:
    """The second solver gets so many iterations, and a failure of its own changes nothing."""
    point, verdict = first(start, run)
    if verdict not in (verdicts.STALLED, verdicts.INFEASIBLE) or run.exhausted():
        return point, verdict
    constraints = start.constraints
    constraints.measure(start := constraints.incumbent or start)
    with run.limited_to(min(run.max_iter - 1, run.nit + most_iterations)):
        other = second(start, run)
    if other[1].success or other[1].status in (Status.TIME_LIMIT, Status.CALLBACK):
        return other
    assert isinstance(point, LagrangianPoint)
    constraints.measure(point.evaluation)
    if not run.exhausted():
        run.observe(point)  # So the history ends with the point that is returned.
    return point, verdict


def with_handover(
    first: Solver, second: Solver, most_iterations: int, start: Evaluation, run: Run
) -> tuple[Point, Verdict]:
    """The second solver goes on from where the first one is after so many iterations."""
    with run.limited_to(run.nit + most_iterations):
        point, verdict = first(start, run)
    if verdict.status is not Status.MAX_ITER or run.exhausted() or run.monitor._verdict:
        return point, verdict
    assert isinstance(point, LagrangianPoint)
    return second(point.evaluation, run)


def _solve_until_best(
    solver: Solver, start: Evaluation, test: GradientTest, run: Run
) -> tuple[Point, Verdict]:
    for _ in range(_MOST_RESTARTS + 1):
        point, verdict = solver(start, run)
        is_claim = verdict.status in (Status.CONVERGED, Status.INFEASIBLE)
        if is_claim and diagnosis.gradient_is_wrong(point, test):
            return point, verdicts.WRONG_GRADIENT
        better = better_feasible_point(
            start.constraints, point, TIGHT_TOLERANCE * test.reference(point)
        )
        if verdict.status is not Status.CONVERGED or better is None:
            return point, verdict
        start = better
        start.constraints.measure(start)
    return point, verdicts.STALLED
