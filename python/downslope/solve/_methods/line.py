"""The objective along one direction, as a line search sees it."""

import math

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._problem.point import Point


class Line:
    """φ(t) = f(x + t·d). Within a box the path bends at each bound that it meets."""

    most_trials = 60  # Enough to halve a step until it is lost in rounding.
    most_slopes = 60  # Of those, the ones inside a bracket that cost a gradient.

    def __init__(self, start: Point, direction: Array) -> None:
        self.start, self.direction, self._noise = start, direction, start.noise
        self.start_slope = _core.dot(start.projected_gradient, direction)
        self._last = self._lowest = (0.0, start)
        self._slopes = {0.0: self.start_slope}

    def point(self, t: float) -> Point:
        if t == self._last[0]:
            return self._last[1]
        if t == self._lowest[0]:
            return self._lowest[1]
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

    def known_slope(self, t: float) -> float:
        """φ'(t) if it costs no further evaluation, and otherwise NaN."""
        return self.slope(t) if self.point(t).has_gradient else math.nan

    def change(self, t: float) -> float:
        """φ(t) - φ(0), from the slopes if it drowns in noise, and infinity in place of NaN."""
        change = self.point(t).value - self.start.value
        if _core.is_drowned(change, t * self.start_slope, self._noise):
            change = t * (self.start_slope + self.slope(t)) / 2
        return math.inf if math.isnan(change) else change
