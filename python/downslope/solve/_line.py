"""The objective along one direction, as a line search sees it."""

import math

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._objective import Point


class Line:
    """φ(t) = f(x + t·d). Within a box the path bends at each bound that it meets."""

    def __init__(self, start: Point, direction: Array) -> None:
        self.start, self.direction = start, direction
        self.start_slope = _core.dot(start.slope, direction)
        self._last = self._lowest = (0.0, start)
        self._slopes = {0.0: self.start_slope}

    def point(self, t: float) -> Point:
        for known, point in (self._last, self._lowest):
            if known == t:
                return point
        start, face = self.start, self.start.face
        x = (
            face.advance(t, self.direction)
            if face
            else _core.combine(1, start.x, t, self.direction)
        )
        self._last = t, start.problem.at(x)
        if self._last[1].value < self._lowest[1].value:
            self._lowest = self._last
        return self._last[1]

    def slope(self, t: float) -> float:
        """φ'(t)."""
        if t not in self._slopes:
            point, face = self.point(t), self.start.face
            if face:
                self._slopes[t] = face.path_slope(point.x, point.gradient, self.direction)
            else:
                self._slopes[t] = _core.dot(point.gradient, self.direction)
        return self._slopes[t]

    def free_slope(self, t: float) -> float:
        """φ'(t) if it costs no further evaluation, and otherwise NaN."""
        return math.nan if self.point(t).known_gradient is None else self.slope(t)

    def rise(self, t: float) -> float:
        """φ(t) - φ(0), and infinity in place of NaN.

        Close to a minimum this difference drowns in the rounding of f, long before the gradient
        does. The trapezoid rule on the slopes then takes its place (Hager and Zhang, 2005).
        """
        rise, noise = self.point(t).value - self.start.value, self.start.noise
        if abs(rise) <= noise and abs(t * self.start_slope) <= 4 * noise:
            rise = t * (self.start_slope + self.slope(t)) / 2
        return math.inf if math.isnan(rise) else rise
