"""The loop of the interior-point method: its restoration of feasibility, and its verdicts."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.lagrangian import LagrangianPoint
from downslope.solve._constraints.off_bounds import OffBoundsLagrangian
from downslope.solve._constraints.stacked import Constraints, Evaluation
from downslope.solve._loops import diagnosis, verdicts
from downslope.solve._loops.constrained import examine_derivatives, without_multipliers
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._loops.judge import Judge, ScipyTolerances, has_goal
from downslope.solve._methods.base import LOOSE_TOLERANCE, TIGHT_TOLERANCE
from downslope.solve._methods.interior.barrier import FIRST_MU, Barrier
from downslope.solve._methods.interior.form import StandardForm, pushed_start, variable_scales
from downslope.solve._methods.saddle_point import SaddlePoints
from downslope.solve._problem.differences import EPS64
from downslope.solve._problem.noise import generic_direction
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.run import Run

# The first μ, and how far the start is pushed from its bounds. A start that an earlier run has
# found gets the second pair, so that the barrier does not lead away from it.
_COLD, _WARM = (FIRST_MU, 1e-2), (1e-6, 1e-6)
_PUSH_SHARES = 1, 1e-2, 1e-4, 1e-8  # They are tried in turn.
_PATIENCE, _REAL_GAIN = 15, 1e-4  # See `Progress`.
_IDLE_SPELLS = 3  # Outside the constraints, steps that the filter accepts may wander for so many.
# A run that fails starts again from there, since the scales and multipliers may be out of date. It
# does so this often after a stall, and once after it has found no feasible point.
_MOST_RESTARTS = 3
_SHARE_OF_GAP = 0.1  # μ falls until the duality gap is this share of what the test allows.
_RESTORED = 0.9  # The share of the violation that the restoration may leave.
_MOST_RESTORING_STEPS = 200  # It has stalled if so many do not reach that.
# The violation is least once the restoration has solved its problem for this μ, within this error.
_LEAST_RESTORING_MU, _RESTORING_ERROR = 1e-9, 1e-6
_SADDLE_STEP = 1e-2  # Of each variable's size, in a direction without any symmetry.


def inside_bounds(constraints: Constraints, x: Array) -> Array:
    return pushed_start(constraints.objective, x, variable_scales(constraints.start), _COLD[1])


def _steepest(start: Evaluation, scales: Array) -> float:
    """The objective's slope over a scale, or what its curvature makes of that."""
    objective = start.constraints.objective
    slope = _core.peak(start.own.gradient * scales)
    if slope < 1 and objective.has_hessian:
        bends = objective.hessian(start.own)(scales * generic_direction(scales.size))
        slope = max(slope, min(_core.peak(bends * scales), 1))
    return slope


class _Loop:
    _idle = 0  # How often it has been.

    def __init__(
        self,
        start: Evaluation,
        scales: Array,
        run: Run,
        memory: int,
        tolerances: ScipyTolerances | None,
        settings: tuple[float, float],
    ) -> None:
        self._constraints, self._run, (mu, push) = start.constraints, run, settings
        self._constraints.measure(start)
        form = StandardForm(start, scales, _steepest(start, scales))
        root = math.sqrt(form.objective_scale)
        matrix = SaddlePoints(
            np.append(form.column_scales * root, form.row_scales / root), form.size
        )
        self.barrier = Barrier(form, matrix, form.first_iterate(start, push), mu, memory)
        self.barrier.estimate_multipliers()
        self._test = GradientTest(start.own)
        self._tolerance = 0 if has_goal(run, tolerances) else TIGHT_TOLERANCE
        self._judge = Judge(start.own, run, self._test, _PATIENCE, _REAL_GAIN, tolerances)

    def _reference(self, here: Evaluation) -> float:
        """The change in f that the duality gap is a share of. A constant in f counts for little."""
        each = self._test.reference(here.own)
        reference = min(max(abs(here.own.value), each), each * self.barrier.form.bounded.size)
        return reference or 1 / self.barrier.form.objective_scale

    def _point(self, here: Evaluation, multipliers: Array, gap: float) -> LagrangianPoint:
        self._constraints.measure(here)
        most = LOOSE_TOLERANCE * self._reference(here)
        return OffBoundsLagrangian(self._constraints, multipliers, gap, most).on(here)

    def _current(self) -> LagrangianPoint:
        return self._point(self.barrier.iterate.evaluation, *self.barrier.stated_multipliers())

    def _holds(self, point: LagrangianPoint, tolerance: float) -> bool:
        if not (point.is_feasible and point.gap <= tolerance * self._reference(point.evaluation)):
            return False
        # Without any slope in the objective, every feasible point is optimal.
        return not self._test.first_gradient or self._test.holds(point, tolerance)

    def _least_mu(self, here: Evaluation) -> float:
        form, tolerance = self.barrier.form, self._tolerance or EPS64
        each = self._reference(here) / max(form.bounded.size, 1)
        return _SHARE_OF_GAP * tolerance * each * form.objective_scale

    def solve(self) -> tuple[LagrangianPoint, Verdict]:
        barrier, test, judge, run = self.barrier, self._test, self._judge, self._run
        point = self._current()
        verdict = run.observe_start(point)
        while verdict is None:
            if (fit := test.with_fit_gradient(point, self._tolerance)) is not point:
                assert isinstance(fit, LagrangianPoint)
                barrier.use_derivatives_of((point := fit).evaluation)
            if self._holds(point, self._tolerance) or (
                point.is_feasible and judge.meets_scipys_test(point)
            ):
                return point, verdicts.OPTIMAL
            if verdict := run.exhausted():
                break
            if judge.has_crawled() and (verdict := self._crawl_verdict(point)):
                break
            mu = barrier.mu
            barrier.lower_mu(self._least_mu(point.evaluation), TIGHT_TOLERANCE)
            if barrier.mu < mu:
                judge.begin_at(point)
            if judge.is_idle or barrier.is_stuck or not barrier.step():
                point, verdict = self._after_stall(point)
                continue
            new = barrier.iterate.evaluation
            if new.own.value == -math.inf or test.has_run_away(new.own):
                return point, verdicts.UNBOUNDED
            test.allow_for(new.own)
            point = self._current()
            judge.note(point, 0.0 if new.is_feasible else barrier.iterate.violation)
            verdict = run.observe(point)
        return point, verdict

    def _crawl_verdict(self, point: LagrangianPoint) -> Verdict | None:
        if diagnosis.gradient_is_wrong(point, self._test):
            return verdicts.WRONG_GRADIENT
        return diagnosis.roughness(point, self._test) if point.is_feasible else None

    def _after_stall(self, point: LagrangianPoint) -> tuple[LagrangianPoint, Verdict | None]:
        barrier, here, was_idle = self.barrier, point.evaluation, self._judge.is_idle
        if self._holds(point, LOOSE_TOLERANCE):
            return point, verdicts.OPTIMAL
        self._idle += was_idle
        if was_idle and diagnosis.gradient_is_wrong(point, self._test):
            return point, verdicts.WRONG_GRADIENT
        if was_idle and not here.is_feasible and self._idle % _IDLE_SPELLS:
            self._judge.begin_at(point)
            return point, None
        if here.is_feasible or barrier.is_stuck:
            outcome = examine_derivatives(point, self._test)
            if isinstance(outcome, LagrangianPoint):
                barrier.use_derivatives_of(outcome.evaluation)
                barrier.filter.clear()
                barrier.is_stuck = False
                self._judge.begin_at(outcome)
                return outcome, None
            if verdict := outcome or (point.is_feasible and diagnosis.roughness(point, self._test)):
                return point, verdict
            if barrier.force_mu_down(self._least_mu(here)):
                self._judge.begin_at(point)
                return point, None
            if here.is_feasible:
                return point, verdicts.STALLED
        return self._restore(point)

    def _restore(self, point: LagrangianPoint) -> tuple[LagrangianPoint, Verdict | None]:
        """Lower the violation alone, until the filter accepts an iterate."""
        barrier, run, iterate = self.barrier, self._run, self.barrier.iterate
        goal, has_stepped = _RESTORED * iterate.violation, False
        barrier.filter.remember_start()
        restoring = barrier.for_feasibility(iterate)
        first_mu, last_iteration = restoring.mu, run.nit + _MOST_RESTORING_STEPS
        while not (verdict := run.exhausted()):
            if run.nit >= last_iteration:
                return point, verdicts.STALLED
            if restoring.lower_mu(_LEAST_RESTORING_MU, _RESTORING_ERROR):
                break
            if not restoring.step():
                if not has_stepped:
                    verdict = verdicts.STALLED if iterate is barrier.iterate else None
                    break
                restoring, has_stepped = barrier.for_feasibility(iterate), False
                continue
            iterate, has_stepped = barrier.form.without_elastic(restoring.iterate), True
            self._constraints.measure(iterate.evaluation)
            if iterate.violation <= goal and (
                barrier.filter.admits(iterate) or iterate.evaluation.is_feasible
            ):
                if not barrier.filter.admits(iterate):
                    barrier.filter.clear()
                barrier.resume_at(iterate, first_mu)
                self._test.allow_for(iterate.evaluation.own)
                self._judge.begin_at(point := self._current())
                return point, run.observe(point)
            point = self._point(iterate.evaluation, np.zeros(iterate.residuals.size), math.inf)
            if verdict := run.observe(point):
                break
        is_feasible = point.evaluation.is_feasible
        return point, verdict or (verdicts.STALLED if is_feasible else verdicts.INFEASIBLE)

    def on_bounds(self, point: LagrangianPoint) -> LagrangianPoint:
        """The limit of the iterates in place of the last one, if that is a solution too."""
        for here, multipliers in () if self._run.exhausted() else self.barrier.limits():
            if not (here.is_finite and here.has_sparse_derivatives()):
                continue
            limit = self._point(here, multipliers, 0.0)
            # The error of a secant model may spoil the gradient a little, and lose nothing in f.
            is_level = bool(self._tolerance) and self._holds(limit, LOOSE_TOLERANCE)
            is_level |= limit.stationarity <= point.stationarity
            is_lower = limit.value <= point.value + point.noise + point.gap
            if limit.is_feasible and is_level and is_lower:
                limit.earlier_gap = point.gap
                self._run.observe(limit)
                return limit
        return point


def _finite_start(start: Evaluation, x: Array, scales: Array, push: float) -> Evaluation | None:
    """x, pushed off its bounds as far as the functions stay finite."""
    constraints = start.constraints
    for share in _PUSH_SHARES:
        inside = pushed_start(constraints.objective, x, scales, share * push)
        first = start if np.array_equal(inside, start.x) else constraints.at(inside)
        if first.is_finite and first.has_sparse_derivatives():
            return first
    return None


def solve_by_barrier(
    memory: int, tolerances: ScipyTolerances | None, start: Evaluation, run: Run
) -> tuple[Point, Verdict]:
    x, restarts = start.x, 0
    settings = _COLD if run.point is None else _WARM
    point, verdict, saddle_value = without_multipliers(start), verdicts.STALLED, math.inf
    scales = variable_scales(start)
    while True:
        if (first := _finite_start(start, x, scales, settings[1])) is None:
            return point, verdict
        loop = _Loop(first, scales, run, memory, tolerances, settings)
        point, verdict = loop.solve()
        if verdict.status is Status.CONVERGED:
            is_lower = point.value < saddle_value - point.noise - point.gap
            if run.exhausted() or not (is_lower and loop.barrier.is_at_saddle()):
                return loop.on_bounds(point), verdict
            # Newton's steps keep any symmetry that the start shares with the problem.
            x = point.x + _SADDLE_STEP * point.sizes * generic_direction(x.size)
            saddle_value, settings = point.value, _WARM
        elif restarts < {verdicts.STALLED: _MOST_RESTARTS, verdicts.INFEASIBLE: 1}.get(verdict, 0):
            x, restarts = point.x, restarts + 1
            settings = _WARM if point.evaluation.is_feasible else _COLD
        else:
            return point, verdict
