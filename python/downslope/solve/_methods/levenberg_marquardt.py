"""Levenberg-Marquardt, with the scaling of Moré (1978) and geodesic acceleration.

The velocity v minimizes ‖r + J·v‖² + λ·‖D·v‖². The acceleration a is the same solve for the second
derivative of r along v, and the step is v + a/2 (Transtrum and Sethna, 2012).
"""

import math
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.base import TIGHT_TOLERANCE, Method
from downslope.solve._problem.differences import EPS64
from downslope.solve._problem.point import ROUNDING_UNITS, Point
from downslope.solve._problem.residuals import ResidualPoint

_FIRST_DAMPING = 1e-3  # Marquardt's, for columns of unit length.
# The damping falls by at most this factor after a good step (Nielsen, 1999).
_MOST_RELIEF = 10
_MOST_TRIALS = 20  # The damping's growth doubles with each failure, so this spans 2²⁰⁰.
_SUFFICIENT_DECREASE = 1e-4
# The second derivative comes from one evaluation at this share of v. A step whose acceleration
# exceeds _MOST_ACCELERATION of its velocity is rejected, which keeps parameters from running off.
_PROBE_SHARE, _MOST_ACCELERATION = 0.1, 0.75
# Below eps to this power of x, a step is straight, and its second derivative would be rounding.
_STRAIGHT_EXPONENT = 0.25
# A column's remembered length decays by this factor in each step, so that a start at which the
# residuals were huge does not hold a variable back for ever.
_SCALING_DECAY = 0.5
# The run has converged when the Gauss-Newton step is this share of x, or when the cosine between
# the residuals and the Jacobian's range is below TIGHT_TOLERANCE.
_SHORTEST_STEP = 1e-10


class _Linearization:
    """The singular value decomposition of J/D, over the variables that no bound holds."""

    def __init__(self, point: ResidualPoint, units: Array) -> None:
        self.point, self.units = point, units
        self.is_free = point.gradient == point.projected_gradient
        scaled = point.jacobian[:, self.is_free] / units[self.is_free]
        self._left, self._values, self._right = np.linalg.svd(scaled, full_matrices=False)
        self.along = point.residuals @ self._left

    def solve(self, damping: float, residuals: Array | None = None) -> Array:
        along = self.along if residuals is None else residuals @ self._left
        squares, step = self._values**2 + damping, np.zeros(self.units.size)
        step[self.is_free] = (
            -(along * self._values / np.where(squares > 0, squares, 1)) @ self._right
        )
        return step / self.units

    def solve_within(self, damping: float, lower: Array, upper: Array) -> Array:
        from scipy.optimize import lsq_linear

        units, step = self.units[self.is_free], np.zeros(self.units.size)
        matrix = np.r_[self._values[:, None] * self._right, math.sqrt(damping) * np.eye(units.size)]
        # The solver's tolerances are absolute, so its right side gets unit length.
        length = _core.distance(self.along) or 1
        limits = lower[self.is_free] * units / length, upper[self.is_free] * units / length
        if np.all(limits[0] < limits[1]):
            target = np.r_[-self.along / length, np.zeros(units.size)]
            step[self.is_free] = lsq_linear(matrix, target, limits, "bvls").x * length / units
        return step

    def reducible(self, accuracy: float) -> float:
        """The part of the cost that the linear model could remove, where J is not singular."""
        is_regular = self._values > accuracy * self._values.max(initial=0)
        return float(np.sum(self.along[is_regular] ** 2)) / 2


class LevenbergMarquardt(Method):
    tolerance = TIGHT_TOLERANCE

    def __init__(self, scales: Array | None) -> None:
        """The scaling D comes from the Jacobian's columns, unless the variables have `scales`."""
        self._scales, self._damping = scales, _FIRST_DAMPING
        self._linearization: _Linearization | None = None
        self._lengths: Array | float = 0.0

    def _linearize(self, point: ResidualPoint) -> _Linearization:
        if self._linearization is None or self._linearization.point is not point:
            lengths = np.linalg.norm(point.jacobian, axis=0)
            if self._scales is not None:
                lengths = np.max(lengths * self._scales) / self._scales
            self._lengths = np.maximum(_SCALING_DECAY * self._lengths, lengths)
            units = np.where((self._lengths > 0) & (self._lengths < np.inf), self._lengths, 1)
            self._linearization = _Linearization(point, units)
        return self._linearization

    def has_converged(self, point: Any) -> bool:
        model, problem = self._linearize(point), point.problem
        least_gain = max(TIGHT_TOLERANCE**2 * point.value, point.noise / _MOST_RELIEF)
        is_short = _core.peak(model.solve(0) / point.sizes) <= _SHORTEST_STEP
        if not (
            is_short or model.reducible(problem.gradient_accuracy * point.x.size) <= least_gain
        ):
            return False
        # A forward difference may decide neither this test nor the covariance.
        problem.differences.go_central()
        return not problem.differences.was_forward

    def step(self, point: Any) -> Point | None:
        model, growth, first_damping = self._linearize(point), 2.0, self._damping
        for _ in range(_MOST_TRIALS):
            velocity, is_straight = self._velocity(model)
            image = point.jacobian @ velocity
            predicted = -_core.dot(point.residuals, image) - _core.dot(image, image) / 2
            if not predicted > point.problem.eps * point.value:
                break
            step = velocity if is_straight else self._accelerated(model, velocity, image)
            if step is not None:
                trial: Point = point.problem.at(_within_bounds(point, step))
                gain = (point.value - trial.value) / predicted
                if gain > _SUFFICIENT_DECREASE and trial.is_finite:
                    self._damping *= max(1 / _MOST_RELIEF, 1 - (2 * min(gain, 1) - 1) ** 3)
                    return trial
            self._damping, growth = max(self._damping * growth, point.problem.eps**2), 2 * growth
        self._damping = min(first_damping, _FIRST_DAMPING)
        return None

    def _velocity(self, model: _Linearization) -> tuple[Array, bool]:
        """The damped step, and whether it is to be taken without acceleration."""
        point, velocity = model.point, model.solve(self._damping)
        lower, upper = point.problem.domain.lower, point.problem.domain.upper
        if (
            lower is None
            or upper is None
            or np.all((lower - point.x <= velocity) & (velocity <= upper - point.x))
        ):
            is_short = _core.peak(velocity / point.sizes) < point.problem.eps**_STRAIGHT_EXPONENT
            return velocity, is_short
        return model.solve_within(self._damping, lower - point.x, upper - point.x), True

    def _accelerated(self, model: _Linearization, velocity: Array, image: Array) -> Array | None:
        point = model.point
        probe = point.problem.probe(_within_bounds(point, _PROBE_SHARE * velocity))
        second = 2 / _PROBE_SHARE * ((probe.residuals - point.residuals) / _PROBE_SHARE - image)
        acceleration = model.solve(self._damping, second)
        limit = _MOST_ACCELERATION * _core.distance(velocity * model.units)
        return (
            velocity + acceleration / 2
            if _core.distance(acceleration * model.units) <= limit
            else None
        )


def _within_bounds(point: Point, step: Array) -> Array:
    """x + step. A step that reaches a bound, to within rounding, ends on it exactly."""
    x, lower, upper = point.x + step, point.problem.domain.lower, point.problem.domain.upper
    if lower is None or upper is None:
        return x
    rounding = ROUNDING_UNITS * EPS64 * np.abs(step)
    return np.where(x <= lower + rounding, lower, np.where(x >= upper - rounding, upper, x))
