"""Gradient steps that keep to any set."""

import math

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.settings import LearningRate
from downslope.solve._methods.base import TIGHT_TOLERANCE, Method, first_length, rate
from downslope.solve._methods.line_search import SHORTEST_SHARE, Armijo
from downslope.solve._problem.domain import LONGEST_LENGTH
from downslope.solve._problem.point import Point

# Each step first tries a longer length than the last. Under momentum it grows slowly, since a
# rejected trial costs a restart.
_GROWTH, _GROWTH_WITH_MOMENTUM = 2, 1.1


class ProximalGradient(Method):
    """Projected or proximal gradient steps, whose length backtracks until a parabola bounds f.

    `accelerated` adds Nesterov's momentum as in FISTA (Beck and Teboulle, 2009), restarted whenever
    it points uphill (O'Donoghue and Candès, 2015). The look-ahead point is projected too, so that f
    is never called outside the set.
    """

    tolerance = TIGHT_TOLERANCE
    patience = 200  # Momentum may carry the iterates uphill for a long while.

    def __init__(self, accelerated: bool, search: Armijo, lr: LearningRate | None) -> None:
        self._accelerated, self._shrink, self._lr = accelerated, search.shrink, lr
        self._steps, self._since_restart = 0, 0
        self.length: float | None = None
        self._previous: Array | None = None

    def step(self, point: Point) -> Point | None:
        problem, new, origin = point.problem, None, point
        if self._accelerated and self._since_restart > 0 and self._previous is not None:
            momentum = self._since_restart / (self._since_restart + 3)
            ahead = _core.combine(1 + momentum, point.x, -momentum, self._previous)
            origin = problem.at(problem.domain.nearest(ahead))
            if math.isfinite(origin.value) and math.isfinite(_core.distance(origin.gradient)):
                new = self._backtrack(origin)
        if new is None or new.value > point.value + point.noise:
            self._since_restart, origin = 0, point
            new = self._backtrack(point)
        if new is not None:
            gradient_step = _core.combine(1, new.x, -1, origin.x)
            agrees = _core.dot(gradient_step, _core.combine(1, new.x, -1, point.x)) > 0
            self._since_restart = self._since_restart + 1 if agrees else 0
        self._previous, self._steps = point.x, self._steps + 1
        return new

    def _backtrack(self, origin: Point) -> Point | None:
        problem, gradient = origin.problem, origin.gradient
        if self._lr is not None:
            length = rate(self._lr, self._steps)
        elif self.length is None:
            length = first_length(origin)
        else:
            growth = _GROWTH_WITH_MOMENTUM if self._since_restart and self._accelerated else _GROWTH
            length = min(self.length * growth, LONGEST_LENGTH)
        shortest = length * SHORTEST_SHARE
        while length > shortest:
            x = problem.domain.proximal_step(origin.x, gradient, length)
            move = _core.combine(1, x, -1, origin.x)
            if (squares := _core.dot(move, move)) == 0:
                return None
            new = problem.at(x)
            above_tangent = new.smooth - origin.smooth - _core.dot(gradient, move)
            if abs(above_tangent) <= origin.noise:  # Lost in rounding, so ask the gradients.
                above_tangent = _core.dot(_core.combine(1, new.gradient, -1, gradient), move) / 2
            if above_tangent <= squares / (2 * length) and (
                new.value == -math.inf or new.is_finite
            ):
                self.length = length
                return new
            length *= self._shrink
        return None
