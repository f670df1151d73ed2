"""The three ways in which `minimize` gets from one point to the next."""

import math
from collections.abc import Callable
from typing import Any

from downslope import _core
from downslope._engine.checks import Array, number
from downslope._engine.settings import LearningRate
from downslope.optimizers import Optimizer
from downslope.solve._directions import Direction
from downslope.solve._line import Line
from downslope.solve._line_search import Armijo, _Search
from downslope.solve._objective import Point


class Method:
    """One run's way of stepping."""

    tolerance = 1e-6  # Of the default test of convergence.
    patience: float = 30  # Steps without any progress that count as a stall.
    smooth = True  # Whether it expects the gradient to vanish at the minimum.
    lr_is_given = False

    def step(self, point: Point) -> Point | None:
        """The next point, or None if the method can find none."""
        raise NotImplementedError

    def escape(self, point: Point) -> Point | None:
        """A lower point near a stationary one, if the method looks for such."""
        return None


def _cautious_length(point: Point) -> float:
    """A first gradient step, with nothing known about the curvature."""
    return min(max(1, 0.1 * _core.distance(point.x)) / (point.slope_norm or 1), 1e300)


def _rate(lr: LearningRate, t: int) -> float:
    return number(f"lr({t})", lr(t), above=0) if callable(lr) else lr


class Descent(Method):
    """A direction, and a line search along it.

    Within a box, or with `l1`, the direction is taken over the entries that are free to move, and
    the others go to their bounds or to zero (Bertsekas, 1982; Andrew and Gao, 2007).
    """

    def __init__(
        self, direction: Direction, search: _Search, lr: LearningRate | None, tolerance: float
    ) -> None:
        self._direction, self._search, self._lr = direction, search, lr
        self.tolerance = tolerance
        self._steps = 0
        self._reach: float | None = None  # A gradient step's length, from the last curvature.
        self._last_drop: float | None = None
        self.last_length = 1.0

    def step(self, point: Point) -> Point | None:
        line = self.line(point)
        new = self.follow(line, self._direction.is_scaled) if line else None
        if new is None:
            self._direction.forget()
            line = self._bent(point, -self._reach_at(point) * point.slope)
            if self._lr is not None and not self._direction.is_scaled:
                line = Line(point, -point.slope)
            new = self.follow(line, is_scaled=self._last_drop is None or self._direction.is_scaled)
        if new is not None and new.is_finite:
            secant = self._direction.learn(point, new)
            if secant.sy > 0 and secant.yy > 0:
                self._reach = secant.sy / secant.yy
        self._steps += 1
        return new

    def line(self, point: Point) -> Line | None:
        """The line along the direction's own proposal."""
        direction = self._direction.propose(point, self._free(point))
        return None if direction is None else self._bent(point, direction)

    def follow(self, line: Line, is_scaled: bool = True) -> Point | None:
        if not -math.inf < line.start_slope < 0:
            return None
        if self._lr is not None:
            first = _rate(self._lr, self._steps)
        elif is_scaled:
            first = 1.0
        elif self._last_drop is None:
            first = _cautious_length(line.start)
        else:  # Expect to gain as much as last time. Backtracking cannot lengthen, so ask for more.
            first = self._last_drop / line.start_slope
            first *= 2 if isinstance(self._search, Armijo) else 1
        length = self._search._find(line, first).length
        new = line.point(length)
        if length == 0 or new.distance_from(line.start) == 0:
            return None
        self._last_drop, self.last_length = length * line.start_slope, length
        return new

    def escape(self, point: Point) -> Point | None:
        direction = self._direction.escape(point, self._free(point))
        if direction is None:
            return None
        length = max(1, _core.distance(point.x)) / _core.distance(direction)
        line = Line(point, direction)
        for halvings in range(0, 24, 2):
            for sign in (1, -1):
                trial = line.point(sign * length * 0.5**halvings)
                if trial.value < point.value - point.noise and trial.is_finite:
                    return trial
        return None

    def _reach_at(self, point: Point) -> float:
        return self._reach or _cautious_length(point)

    def _free(self, point: Point) -> Array | None:
        reach = self._reach_at(point) if point.slope_norm else 0
        return point.face.free(reach) if point.face else None

    def _bent(self, point: Point, direction: Array) -> Line:
        if point.face:
            point.face.bend(self._reach_at(point), direction)
        return Line(point, direction)


class ProximalGradient(Method):
    """Projected or proximal gradient steps, whose length backtracks until a parabola bounds f.

    `accelerated` adds Nesterov's momentum as in FISTA (Beck and Teboulle, 2009), restarted whenever
    it points uphill (O'Donoghue and Candès, 2015). The look-ahead point is projected too, so that f
    is never called outside the set.
    """

    patience = 200

    def __init__(self, accelerated: bool, search: Armijo, lr: LearningRate | None) -> None:
        self._accelerated, self._shrink, self._lr = accelerated, search.shrink, lr
        self._steps, self._streak = 0, 0
        self._length: float | None = None
        self._previous: Array | None = None
        self.tolerance = 1e-8

    def step(self, point: Point) -> Point | None:
        problem, new, origin = point.problem, None, point
        if self._accelerated and self._streak > 0 and self._previous is not None:
            momentum = self._streak / (self._streak + 3)
            ahead = _core.combine(1 + momentum, point.x, -momentum, self._previous)
            origin = problem.at(problem.domain.nearest(ahead))
            if math.isfinite(origin.value) and math.isfinite(_core.distance(origin.gradient)):
                new = self._backtrack(origin)
        if new is None or new.value > point.value + point.noise:
            self._streak, origin = 0, point
            new = self._backtrack(point)
        if new is not None:
            pull, motion = (
                _core.combine(1, new.x, -1, origin.x),
                _core.combine(1, new.x, -1, point.x),
            )
            self._streak = self._streak + 1 if _core.dot(pull, motion) > 0 else 0
        self._previous, self._steps = point.x, self._steps + 1
        return new

    def _backtrack(self, origin: Point) -> Point | None:
        problem, gradient = origin.problem, origin.gradient
        if self._lr is not None:
            length = _rate(self._lr, self._steps)
        elif self._length is None:
            length = _cautious_length(origin)
        else:
            length = min(self._length * (1.1 if self._streak and self._accelerated else 2), 1e300)
        shortest = length * 1e-30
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
                self._length = length
                return new
            length *= self._shrink
        return None


class RuleSteps(Method):
    """Steps of one of the optimizers at the caller's rate."""

    patience = math.inf
    lr_is_given = True

    def __init__(self, build: Callable[..., Optimizer], lr: LearningRate, smooth: bool) -> None:
        self._build, self._lr, self.smooth = build, lr, smooth
        self._optimizer: Optimizer | None = None

    def step(self, point: Point) -> Point | None:
        domain = point.problem.domain
        if self._optimizer is None:
            weights = point.x.reshape(domain.shape).copy()
            keywords: dict[str, Any] = {"project": domain.project, "l1": domain.l1}
            self._optimizer = self._build(weights, self._lr, on_nonfinite="propagate", **keywords)
        self._optimizer.step(point.gradient.reshape(domain.shape))
        return point.problem.at(self._optimizer.params.flatten())


class TunedRuleSteps(RuleSteps):
    """The same with no rate given: a bold one, halved whenever the objective stops falling."""

    lr_is_given = False

    def __init__(self, build: Callable[..., Optimizer], share: float | None, smooth: bool) -> None:
        """An adaptive rule first moves each entry by this `share` of the size of x."""
        super().__init__(build, 0.0, smooth)
        self._share, self._rate, self._halvings = share, 0.0, 0
        self._best: Point | None = None
        self._ceiling, self._failures = math.inf, 0

    def step(self, point: Point) -> Point | None:
        if self._best is None:
            self._best, self._lr = point, lambda t: self._rate * 0.5**self._halvings
            self._rate = self._first_rate(point)
            self._ceiling = point.value + 1e3 * _core.distance(point.x + 1) * point.slope_norm
        new = super().step(point)
        assert new is not None
        if not (new.is_finite and new.value <= self._ceiling + point.noise):
            self._optimizer, self._halvings, new = None, self._halvings + 2, self._best
        elif new.value < self._best.value:
            self._best, self._failures = new, 0
        elif (failures := self._failures + 1) < 50:
            self._failures = failures
        else:
            self._halvings, self._failures = self._halvings + 1, 0
        return new if self._halvings < 50 else None

    def _first_rate(self, point: Point) -> float:
        if self._share is not None:
            return self._share * max(1, _core.peak(point.x))
        if not self.smooth:
            return _cautious_length(point)
        probe = ProximalGradient(False, Armijo(), None)
        for _ in range(5):  # Its length doubles with each step, as far as the curvature allows.
            point = probe.step(point) or point
        return (probe._length or _cautious_length(point)) / 4
