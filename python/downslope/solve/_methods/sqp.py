"""The steps of line-search SQP on the ℓ₁ merit function (Nocedal and Wright, chapter 18)."""

import collections
import math
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.lagrangian import LagrangianPoint
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.base import first_extent
from downslope.solve._methods.lagrangian_hessian import DampedBfgs, convexified
from downslope.solve._methods.saddles import missed_negative_curvature, step_from_saddle
from downslope.solve._methods.subproblem import Solution, Subproblem

_SUFFICIENT_DECREASE = 1e-4  # The usual share of the predicted decrease, as in `Armijo`.
# A step may rise to the highest merit of this many iterates (Grippo, Lampariello and Lucidi, 1986),
# so that full steps pass along a curved constraint.
_MERIT_MEMORY = 5
_MOST_TRIALS = 12  # Each at least halves the step. By then the model is the better thing to change.
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.5  # Of its last trial, to which backtracking goes.
# A step changes no variable by more than this multiple of its size, as the model may not hold that
# far. The limit grows by _LIMIT_GROWTH whenever a step that it has cut is accepted.
_STEP_LIMIT, _LIMIT_GROWTH = 2, 5
_WEIGHT_MARGIN = 1.1  # Of the merit function's weights, over the multipliers that they must exceed.
# The step from a saddle, as a share of x. It leaves curved constraints by the square of that. If a
# few shorter ones fail too, a constraint that is active without a multiplier is in the way.
_SADDLE_STEP, _SADDLE_TRIALS = 0.1, 3


class Sqp:
    def __init__(self, start: Evaluation) -> None:
        self._constraints, self._subproblem = start.constraints, Subproblem(start)
        self._weights = np.zeros(start.values.size)
        self._recent: collections.deque[Evaluation] = collections.deque(maxlen=_MERIT_MEMORY)
        self._limit: float = _STEP_LIMIT
        self.reset(start)

    def reset(self, here: Evaluation) -> None:
        """Start from a diagonal Hessian, under which a gradient step changes x by its scale."""
        problem = here.own.problem
        scales = np.ones(here.x.size) if problem.scales is None else problem.scales
        estimated = None if problem.scales_are_known else problem.scales
        self._typical = (_core.distance(here.own.gradient * scales) or 1) / first_extent(
            here.x / scales
        )
        self.model = DampedBfgs(np.diag(self._typical / scales / scales), True, estimated)
        self._recent.clear()

    def use_hessian_at(self, point: LagrangianPoint) -> bool:
        """Replace the model with the Hessian itself, exact or by differences, if it is finite."""
        is_held = point.gradient != point.projected_gradient
        normals = np.concatenate([point.active_normals(), np.eye(point.x.size)[is_held]])
        hessian = point.problem.hessian_matrix(point)
        convex = convexified(hessian, normals, point.sizes, self._typical)
        if convex is not None:
            self.model = DampedBfgs(convex, is_a_guess=False)
        return convex is not None

    def leave_saddle(self, point: LagrangianPoint) -> Evaluation | None:
        """A point near a stationary one, from which the run can reach a lower one."""
        is_held = point.gradient != point.projected_gradient
        direction = missed_negative_curvature(point, list(self.model.steps), is_held)
        is_slack = (point.multipliers == 0) & (self._constraints.lower < self._constraints.upper)

        def keeps_slack_rows(trial: Any) -> bool:
            return bool(
                np.all((trial.evaluation.violations <= self._constraints.allowed)[is_slack])
            )

        if direction is None:
            return None
        lower: Any = step_from_saddle(
            point, direction, _SADDLE_STEP, _SADDLE_TRIALS, keeps_slack_rows
        )
        self._recent.clear()
        return None if lower is None else lower.evaluation

    def forget_merits(self) -> None:
        self._recent.clear()

    def propose(self, here: Evaluation) -> Solution | None:
        solution = self._subproblem.solve(here, self.model.matrix, self._limit)
        if solution is None:  # Rounding has made the model singular.
            self.reset(here)
            solution = self._subproblem.solve(here, self.model.matrix, self._limit)
        return solution

    def learn(self, old: LagrangianPoint, new: Evaluation) -> None:
        self.model.learn(old.evaluation, new, old.multipliers)

    def predicted_change(self, here: Evaluation, solution: Solution) -> float:
        """In the merit function, to first order."""
        left = self._constraints.violations(here.values + here.jacobian @ solution.step)
        slope = _core.dot(here.own.gradient, solution.step)
        return slope + float(self._weights @ (left - here.violations))

    def noise(self, here: Evaluation) -> float:
        return here.own.noise + float(self._weights @ self._constraints.noise)

    def search(self, here: Evaluation, solution: Solution) -> Evaluation | None:
        """Backtrack along the step until the merit function has fallen enough."""
        needed = _WEIGHT_MARGIN * np.abs(solution.multipliers)
        # Powell's rule lets a weight fall again after early multipliers that were too large.
        self._weights = np.maximum(needed, (self._weights + needed) / 2)
        if solution.penalties is not None:
            self._weights = solution.penalties
            self._recent.clear()
        self._recent.append(here)
        merit, slope, noise = (
            self._merit(here),
            self.predicted_change(here, solution),
            self.noise(here),
        )
        ceiling = max(map(self._merit, self._recent)) + noise
        length = _core.peak(solution.step / here.own.sizes)
        if not (slope < noise and 0 < length < math.inf):
            return None
        t = first = min(1, self._limit / length)
        for _ in range(_MOST_TRIALS):
            x = self._advance(here, solution, t)
            if np.array_equal(x, here.x):
                break
            trial, goal = self._constraints.at(x), ceiling + _SUFFICIENT_DECREASE * t * slope
            change = self._merit(trial) - merit
            if t == 1 and merit + change > goal:
                trial = self._corrected(here, solution, trial, goal) or trial
            if self._merit(trial) <= goal and self._has_derivatives(trial):
                was_cut = t == first and length >= self._limit * (1 - _SUFFICIENT_DECREASE)
                self._limit = (
                    self._limit * _LIMIT_GROWTH if was_cut else max(_STEP_LIMIT, t * length)
                )
                return trial
            excess = change - t * slope
            share = -t * slope / (2 * excess) if 0 < excess < math.inf else 0
            t *= min(max(share, _LEAST_SHARE), _MOST_SHARE)
        return None

    def _corrected(
        self, here: Evaluation, solution: Solution, trial: Evaluation, goal: float
    ) -> Evaluation | None:
        """Where only the constraints' curvature spoils a full step, step back onto them."""
        if not trial.is_finite:
            return None
        second = self._subproblem.correct(here, self.model.matrix, solution, trial)
        if second is None:
            return None
        correction = second.step - solution.step
        expected = trial.own.value + _core.dot(here.own.gradient, correction)
        sizes = here.own.sizes
        is_small = 0 < _core.distance(correction / sizes) <= _core.distance(solution.step / sizes)
        if not (is_small and expected <= goal):
            return None
        return self._constraints.at(self._advance(here, second, 1))

    def _advance(self, here: Evaluation, solution: Solution, t: float) -> Array:
        lower, upper, step = self._subproblem.lower, self._subproblem.upper, t * solution.step
        # A step to a bound ends on it exactly, which x + (bound - x) need not.
        x = np.where(step <= lower - here.x, lower, here.x + step)
        return np.where(step >= upper - here.x, upper, np.minimum(np.maximum(x, lower), upper))

    def _merit(self, at: Evaluation) -> float:
        merit = at.own.value + float(self._weights @ at.violations)
        return math.inf if math.isnan(merit) else merit

    @staticmethod
    def _has_derivatives(at: Evaluation) -> bool:
        if at.own.value == -math.inf:
            return True
        return bool(np.isfinite(at.own.gradient).all() and np.isfinite(at.jacobian).all())
