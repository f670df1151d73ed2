"""The default test of convergence: the relative gradient (Dennis and Schnabel, 1983)."""

from downslope import _core
from downslope.solve._problem.point import Point

_ROUNDING_UNITS = 8  # No tolerance is tighter than this many units of the function's precision.
# A projection cancels the gradient only to within this many units of rounding.
_PROJECTION_UNITS = 1e3
# The iterates have run away beyond this multiple of their first size, where the start is lost in
# their rounding, or below this value, which is about to overflow.
_RUNAWAY_GROWTH, _RUNAWAY_VALUE = 1e20, -1e200
_DRIFT_GROWTH = 1e6  # Beyond it, the objective may be computed from differences of huge terms.
# Forward differences have about eight digits, so central ones take over at this relative gradient.
_CENTRAL_BELOW = 1e-4


class GradientTest:
    """max |gᵢ|·sizeᵢ ≤ tolerance·min(G, max(|f|, 1)), where G is the left side at the start.

    G keeps the test meaningful for an f in tiny units, and |f| after a very poor start.
    """

    def __init__(self, start: Point) -> None:
        self.first_gradient = start.stationarity
        self._start: Point | None = start
        scales = start.problem.scales
        extent = max(1 if scales is None else _core.peak(scales), _core.peak(start.x))
        self._runaway, self._drift = _RUNAWAY_GROWTH * extent, _DRIFT_GROWTH * extent

    def note_step(self, point: Point) -> None:
        """A start near the minimum has a small gradient, so the first curvature counts in G too."""
        if (start := self._start) is None or not point.distance_from(start):
            return
        step = _core.combine(1, point.x, -1, start.x)
        change = _core.combine(1, point.gradient, -1, start.gradient)
        sizes, self._start = start.sizes, None
        relative_step = _core.peak(step / sizes)
        if relative_step > 0:
            over_x = _core.peak(change, start.x, start.problem.scales) / relative_step
            self.first_gradient = max(self.first_gradient, over_x * _core.peak(start.x / sizes))

    def reference(self, point: Point) -> float:
        """The change in f that the tolerances are shares of."""
        return min(self.first_gradient, max(abs(point.value), 1))

    def holds(self, point: Point, tolerance: float) -> bool:
        problem = point.problem
        allowed = max(tolerance, _ROUNDING_UNITS * problem.eps) * self.reference(point)
        if not problem.domain.separable:
            cancelled = _core.peak(point.gradient, point.x, problem.scales)
            allowed += _PROJECTION_UNITS * problem.eps * cancelled
        return point.stationarity <= allowed

    def with_fit_gradient(self, point: Point, tolerance: float) -> Point:
        """The point, with a central gradient if a forward one might decide the test."""
        in_use = point.problem.differences_in_use()
        if not any(d.scheme == "adaptive" or d.was_forward for d in in_use):
            return point
        if not self.holds(point, _CENTRAL_BELOW):
            return point
        for differences in in_use:
            differences.go_central()
        if any(d.was_forward for d in in_use) and self.holds(point, tolerance):
            return point.problem.renew(point)
        return point

    def has_drifted(self, point: Point) -> bool:
        return point.extent > self._drift

    def has_run_away(self, point: Point) -> bool:
        return point.value < _RUNAWAY_VALUE or point.extent > self._runaway
