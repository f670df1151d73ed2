"""Levenberg-Marquardt, and its tests of convergence. cpp/solve/marquardt.h has its steps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from downslope import _core
from downslope._engine.lazy import lazy
from downslope.solve._methods.base import TIGHT_TOLERANCE, Method
from downslope.solve._methods.sparse_marquardt import SparseMarquardt
from downslope.solve._problem.point import Point
from downslope.solve._problem.residuals import ResidualPoint, Residuals

# The run has converged when the Gauss-Newton step is this share of x, or would gain nothing.
_SHORTEST_STEP = 1e-10
_ROUNDED_STEP = 1e-14  # The same, for residuals that vanish.
# A gain below this share of the noise's bound cannot be seen. One above the second share of the
# cost is tried for all that.
_SHARE_OF_NOISE, _MOST_UNSEEN = 0.1, 1e-6
# A step is blocked if it gains this share of what the model promises, and is this share of x.
_BLOCKED_GAIN, _BLOCKED_STEP = 1e-2, 1e-4
# SciPy's tolerances accept any stall. We do if it leaves this share of the cost, which moves the
# parameters by less than their standard errors in a fit to a hundred points.
_INSIGNIFICANT = 1e-2


class Tolerances(NamedTuple):
    """SciPy's. Each also asks the Gauss-Newton step, so a step that was cut short ends no run."""

    ftol: float = 0.0  # On the fall of the cost, as a share of it.
    xtol: float = 0.0  # On the step, as a share of x.
    # On the gradient's largest entry, or a share of the first if that is below 1.
    gtol: float = 0.0
    cosine: float = 0.0  # On that between the residuals and any column.


class LevenbergMarquardt(Method):
    tolerance = TIGHT_TOLERANCE
    _first_was_deficient: bool | None = None  # In rank, of the first Jacobian.

    def __init__(
        self, problem: Residuals, tolerances: Tolerances | None, first_share: float = 1.0
    ) -> None:
        """The variables are scaled by the Jacobian's columns, unless the caller gives scales."""
        self._problem, self._scales, self._tolerances = problem, problem.scales, tolerances
        self._first_share = first_share
        self._linearized: Point | None = None
        self._is_finite, self._gain, self._length = False, math.inf, math.inf
        self._gradient_unit = self._first_cost = 0.0

    @lazy
    def _steps(self) -> _core.Marquardt | SparseMarquardt:
        domain = self._problem.domain
        if self._problem.is_dense:
            bounds = domain.lower, domain.upper
            return _core.Marquardt(domain.size, *bounds, self._scales, self._first_share)
        return SparseMarquardt(self._problem)

    def _linearize(self, point: ResidualPoint) -> bool:
        if self._linearized is not point:
            weights, accuracy = point.weights, point.problem.gradient_accuracy * point.x.size
            jacobian, steps = point.jacobian, self._steps
            if isinstance(steps, SparseMarquardt):
                self._is_finite = steps.linearize(point)
            else:
                slopes, roots = (
                    (None, None) if weights is None else (weights.slopes, weights.roots())
                )
                self._is_finite = steps.linearize(
                    point.x, point.value, point.residuals, jacobian, slopes, roots, accuracy
                )
            self._linearized = point
            if self._is_finite:
                self._outlook = steps.outlook()
        return self._is_finite

    def _holds(self, test: Callable[[ResidualPoint], bool], point: ResidualPoint) -> bool:
        """A sparse step is damped and rough, so what it passes is asked again of a better one."""
        if not (self._linearize(point) and test(point)):
            return False
        if not isinstance(self._steps, SparseMarquardt):
            return True
        self._steps.sharpen()
        self._outlook = self._steps.outlook()
        return test(point)

    def is_within_tolerances(self, point: Any) -> bool:
        return self._tolerances is not None and self._holds(self._meets_tolerances, point)

    def _meets_tolerances(self, point: ResidualPoint) -> bool:
        assert self._tolerances is not None
        (ftol, xtol, gtol, most_cosine), (reducible, step, cosine) = self._tolerances, self._outlook
        steepest = _core.peak(point.projected_gradient)
        self._gradient_unit = self._gradient_unit or min(steepest, 1)
        is_short = max(self._length, _core.distance(step)) < xtol * _core.distance(point.x)
        point.met = (
            ("gtol",) * (steepest < gtol * self._gradient_unit or cosine < most_cosine)
            + ("ftol",) * (max(self._gain, reducible) < ftol * abs(point.value))
            # One large variable must not speak for the others.
            + ("xtol",) * (is_short and _core.peak(step / point.sizes) < xtol)
        )
        return bool(point.met)

    def _has_little_left(self, point: ResidualPoint) -> bool:
        (reducible, step, _), cost = self._outlook, abs(point.value)
        self._first_cost = self._first_cost or cost
        # A short step is still taken if it would remove much of the cost, unless that has vanished.
        shortest = _SHORTEST_STEP
        if reducible > _MOST_UNSEEN * cost:
            shortest = _ROUNDED_STEP * (cost < _ROUNDED_STEP * self._first_cost)
        is_unseen = reducible <= min(_SHARE_OF_NOISE * point.noise, _MOST_UNSEEN * cost)
        return is_unseen or _core.peak(step / point.sizes) <= shortest

    def has_converged(self, point: Any) -> bool:
        if not self._holds(self._has_little_left, point):
            return False
        if self._tolerances is not None:
            return True
        # A forward difference may decide neither this test nor the covariance.
        point.problem.differences.go_central()
        return not point.problem.differences.was_forward

    def has_nearly_converged(self, point: Any) -> bool:
        share = 0 if self._tolerances is None else _INSIGNIFICANT
        bound = max(point.noise, share * abs(point.value))
        return self._holds(lambda _: self._outlook[0] <= bound, point)

    def was_cut_short(self) -> bool:
        return isinstance(self._steps, SparseMarquardt) and self._steps.was_cut_short

    def has_lost_rank(self, point: Any) -> bool:
        return self._first_was_deficient is False and self._is_deficient(point)

    def _is_deficient(self, point: ResidualPoint) -> bool:
        if not (self._linearize(point) and isinstance(self._steps, _core.Marquardt)):
            return False
        return self._steps.is_rank_deficient()

    def restarted(self, first_share: float) -> Method | None:
        """A large fit, which is sparse, is not made twice."""
        if not self._problem.is_dense:
            return None
        return LevenbergMarquardt(self._problem, self._tolerances, first_share)

    def step(self, point: Any) -> Point | None:
        problem = point.problem
        if self._first_was_deficient is None:
            self._first_was_deficient = self._is_deficient(point)
        while self._linearize(point):
            new: Point | None = self._steps.step(problem.at, problem.eps * abs(point.value))
            if new is None:
                break
            if self._is_blocked(point, new):
                self._steps.restart()
                break
            if new.is_finite:
                self._gain, self._length = point.value - new.value, new.distance_from(point)
                return new
            self._steps.shorten()
        return None

    def _is_blocked(self, point: Point, new: Point) -> bool:
        """Whether noise that has yet to be measured may be what keeps the steps short."""
        if point.value - new.value > _BLOCKED_GAIN * self._outlook[0]:
            return False
        is_short = _core.peak((new.x - point.x) / point.sizes) < _BLOCKED_STEP
        return is_short and not point.problem.is_calibrated(point)
