"""A direction, and a line search along it."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.settings import LearningRate
from downslope.solve._methods.base import Method, first_length, rate
from downslope.solve._methods.directions import (
    FEW_FOR_CPP,
    Direction,
    LimitedMemoryBfgs,
    Pairs,
    Secant,
)
from downslope.solve._methods.line import Line
from downslope.solve._methods.line_search import Armijo, Wolfe, _Search
from downslope.solve._methods.saddles import step_from_saddle
from downslope.solve._problem.point import Point

# Until the noise has been measured, a search ends after this many trials, which is more than a
# smooth function needs. If it has then gained less than this share of f, noise is the suspect.
_TRIALS_BEFORE_DOUBT, _DOUBTFUL_GAIN = 10, 1e-6
_MOST_SLOPES = 4  # A bracket that takes more gradients is closing in on a kink.


class Descent(Method):
    """Within a box, or with `l1`, the direction is taken over the entries that are free to move.

    The others go to their bounds or to zero (Bertsekas, 1982; Andrew and Gao, 2007).
    """

    def __init__(
        self, direction: Direction, search: _Search, lr: LearningRate | None, tolerance: float
    ) -> None:
        self._direction, self._search, self._lr = direction, search, lr
        self.tolerance = tolerance
        self._steps, self._first_share = 0, 1.0
        self._inverse_curvature: float | None = None  # The length of a good gradient step.
        self._last_decrease: float | None = None  # As the slope predicted it.
        self.last_length = 1.0
        # Estimated scales stay in use for as long as the steps bear them out.
        self._metric: Array | None = None
        self._evidence = 0.0

    def step(self, point: Point) -> Point | None:
        direction, is_calibrated = self._direction, point.problem.is_calibrated(point)
        new = None
        if (line := self.line(point)) is not None:
            new = self.follow(line, direction.is_scaled, is_calibrated)
            if new is None and not is_calibrated:
                return None  # The direction may not be to blame, so it keeps its memory.
        if new is None:
            direction.forget()
            line = self._restricted(point, -self._gradient_length(point) * point.scaled_gradient)
            if self._lr is not None and not direction.is_scaled:
                line = Line(point, -point.scaled_gradient)
            is_scaled = self._last_decrease is None or direction.is_scaled
            new = self.follow(line, is_scaled, is_calibrated)
        if new is not None and new.is_finite:
            self._note_curvature(new, direction.learn(point, new))
        self._steps += 1
        return new

    def takes_batch(self, point: Point) -> bool:
        problem, domain = point.problem, point.problem.domain
        return (
            type(self._direction) is LimitedMemoryBfgs
            and type(self._search) is Wolfe
            and self._lr is None
            and problem.scales is None
            and point.own is point
            and not domain.l1
            and domain.size <= FEW_FOR_CPP
        )

    def run_batch(self, batch: _core.Batch, point: Point) -> None:
        direction, search, domain = self._direction, self._search, point.problem.domain
        assert isinstance(direction, LimitedMemoryBfgs)
        assert isinstance(search, Wolfe)
        at = point.x, point.value, point.gradient, domain.lower, domain.upper
        lengths = self._gradient_length(point), self._inverse_curvature is not None
        conditions = search.sufficient_decrease, search.curvature
        length, decrease = batch.run_lbfgs(
            direction.memory,
            *at,
            *lengths,
            *conditions,
            search.strong,
            _TRIALS_BEFORE_DOUBT,
            _MOST_SLOPES,
        )
        self._inverse_curvature, self._last_decrease = (
            length or None,
            decrease or self._last_decrease,
        )

    def line(self, point: Point) -> Line | None:
        """The line along the direction's own proposal."""
        direction = self._direction.propose(point, self._free(point))
        return None if direction is None else self._restricted(point, direction)

    def follow(
        self, line: Line, is_scaled: bool = True, is_calibrated: bool = True
    ) -> Point | None:
        start = line.start
        if not -math.inf < line.start_slope < 0:
            return None
        if self._lr is not None:
            first = rate(self._lr, self._steps)
        elif is_scaled:
            first = 1.0
        elif self._last_decrease is None:
            first = self._first_share * first_length(start)
        else:  # Expect to gain as much as last time. Backtracking cannot lengthen, so ask for more.
            first = self._last_decrease / line.start_slope
            first *= 2 if isinstance(self._search, Armijo) else 1
        line.most_slopes = _MOST_SLOPES
        if not is_calibrated:
            line.most_trials = _TRIALS_BEFORE_DOUBT
        length, is_satisfied = self._search._find(line, first)
        new = line.point(length)
        if length == 0 or new.distance_from(start) == 0:
            return None
        is_doubtful = not (is_satisfied or is_calibrated)
        if is_doubtful and start.value - new.value <= _DOUBTFUL_GAIN * abs(start.value):
            return None
        self._last_decrease, self.last_length = length * line.start_slope, length
        return new

    def leave_saddle(self, point: Point) -> Point | None:
        direction = self._direction.negative_curvature(point, self._free(point))
        return None if direction is None else step_from_saddle(point, direction)

    def restarted(self, first_share: float) -> Method | None:
        if self._lr is not None:
            return None
        self._direction.forget()
        self._metric = None
        self._first_share, self._inverse_curvature, self._last_decrease = first_share, None, None
        return self

    def secants(self) -> list[Pairs]:
        return self._direction.secants()

    def _note_curvature(self, point: Point, secant: Secant) -> None:
        (curvature, squares), problem = secant.products, point.problem
        if problem.metric is not None:
            self._metric = problem.metric
        if self._metric is not None and problem.scales is not None:
            step, change = (np.asarray(part, np.float64) for part in (secant.s, secant.y))
            if not problem.scales_are_known:
                self._evidence += _core.evidence_for(problem.scales, step, change)
                problem.metric = self._metric if self._evidence > 0 else None
            if problem.metric is not None:
                squares = _core.distance(change * problem.scales) * secant.units[1]
                squares *= squares
        if curvature > 0 and squares > 0:
            self._inverse_curvature = curvature / squares

    def _gradient_length(self, point: Point) -> float:
        return self._inverse_curvature or self._first_share * first_length(point)

    def _free(self, point: Point) -> Array | None:
        is_stationary = point.gradient_norm == 0  # Reading it chooses the face.
        if point.face is None:
            return None
        length = 0 if is_stationary else self._gradient_length(point)
        return point.face.free(length, point.scaled_gradient)

    def _restricted(self, point: Point, direction: Array) -> Line:
        if point.face is not None:
            length = self._gradient_length(point)
            point.face.restrict_direction(length, point.scaled_gradient, direction)
        return Line(point, direction)
