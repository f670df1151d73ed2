"""The default test of convergence, on the relative gradient. cpp/solve/judges.h states it."""

from downslope import _core
from downslope.solve._problem.point import Point

# A projection cancels the gradient only to within this many units of rounding.
_PROJECTION_UNITS = 1e3
# Forward differences have about eight digits, so central ones take over at this relative gradient.
_CENTRAL_BELOW = 1e-4


class GradientTest:
    def __init__(self, start: Point) -> None:
        scales = start.problem.scales
        self.kernel = _core.GradientTest(start.x, start.gradient, scales, start.stationarity)

    @property
    def first_gradient(self) -> float:
        return self.kernel.first_gradient

    def allow_for(self, other: Point) -> None:
        """Count this gradient in G. Constraints may lead away from a start where it vanishes."""
        steepest = _core.norms(other.gradient, other.x, other.problem.scales)[1]
        self.kernel.first_gradient = max(self.first_gradient, steepest)

    def note_step(self, point: Point) -> None:
        self.kernel.note_step(point.x, point.gradient)

    def reference(self, point: Point) -> float:
        """The change in f that the tolerances are shares of."""
        return self.kernel.reference(point.value)

    def holds(self, point: Point, tolerance: float) -> bool:
        problem = point.problem
        allowed = self.kernel.allowed(point.value, tolerance, problem.eps)
        if not problem.domain.separable:
            cancelled = _core.peak(point.gradient, point.x, problem.scales)
            allowed += _PROJECTION_UNITS * problem.eps * cancelled
        return point.stationarity <= allowed

    def with_fit_gradient(self, point: Point, tolerance: float) -> Point:
        """The point, with a central gradient if a forward one might decide the test."""
        in_use = point.problem.differences_in_use()
        if not any(d.may_go_forward or d.was_forward for d in in_use):
            return point
        if not self.holds(point, _CENTRAL_BELOW):
            return point
        for differences in in_use:
            differences.go_central()
        if any(d.was_forward for d in in_use) and self.holds(point, tolerance):
            return point.problem.renew(point)
        return point

    def has_drifted(self, point: Point) -> bool:
        return self.kernel.has_drifted(point.extent)

    def has_run_away(self, point: Point) -> bool:
        return self.kernel.has_run_away(point.value, point.extent)
