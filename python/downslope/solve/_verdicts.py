"""Whether a point is a minimum, and if a run cannot go on, why not."""

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._directions import Newton
from downslope.solve._line_search import Wolfe
from downslope.solve._methods import Descent, Method
from downslope.solve._objective import Point
from downslope.solve._result import Status, Verdict

NON_FINITE = Verdict(
    Status.NON_FINITE,
    "The objective, its gradient or a constraint is NaN or infinite at the start. "
    "Check them there, or start elsewhere.",
)
UNBOUNDED = Verdict(
    Status.DIVERGED,
    "The objective seems to be unbounded below. Check its sign, or add a penalty or a set.",
)
OVERSHOT = Verdict(
    Status.DIVERGED,
    "The steps diverged. Lower lr, or leave it out so that the step length is chosen for you.",
)
WRONG_GRADIENT = Verdict(
    Status.WRONG_GRADIENT,
    "The gradient does not match the function at x. Find the fault with "
    "ds.diagnostics.check_gradient, or leave jac out.",
)
STALLED = Verdict(
    Status.STALLED,
    "The run stalled: no step lowers the objective, yet the gradient has not vanished. If the "
    'objective has kinks, use l1= or method="subgradient"; if it is noisy, use ds.train; '
    "otherwise rescale the variables, or give jac.",
)
CRAWLED = Verdict(
    Status.STALLED,
    "The run stalled: its steps are within the tolerance, but the gradient has barely changed. "
    "Raise lr, or tighten the tolerance.",
)
UNCERTIFIED = Verdict(
    Status.STALLED,
    "The subgradient steps have stopped improving. x is the best point seen, but this method "
    "cannot prove a minimum; give a rule such as ds.stop.TargetValue to say what is enough.",
)
STATIONARY = Verdict(Status.CONVERGED, "The gradient has vanished, within the tolerance.")
AT_PRECISION = Verdict(Status.CONVERGED, "x is a minimum, as nearly as rounding can show.")


class Yardstick:
    """How large a gradient is in this problem, so that no test depends on the units of f."""

    def __init__(self, start: Point) -> None:
        self.size = start.stationarity
        self._start: Point | None = start
        self._extent = max(1, _core.peak(start.x))

    def learn(self, point: Point) -> None:
        """A start near the minimum has a small gradient, so the first curvature counts too."""
        if (start := self._start) and (moved := _core.distance(point.x, start.x)):
            extent = _core.peak(start.x)
            change = _core.distance(point.gradient, start.gradient)
            self.size = max(self.size, change / moved * extent * max(extent, 1))
            self._start = None

    def is_stationary(self, point: Point, tolerance: float) -> bool:
        problem = point.problem
        allowed = max(tolerance, 8 * problem.eps) * min(self.size, max(abs(point.value), 1))
        if not problem.domain.separable:  # A projection cancels the gradient only so exactly.
            allowed += 1e3 * problem.eps * _core.peak(point.gradient, point.x)
        return point.stationarity <= allowed

    def has_run_away(self, point: Point) -> bool:
        return point.value < -1e200 or _core.peak(point.x) > 1e20 * self._extent


def gradient_is_wrong(point: Point, yardstick: Yardstick) -> bool:
    """Whether f falls below its tangent in proportion to the distance, which no gradient allows.

    Curvature and kinks keep f above the tangent, and noise is not proportional. Where all is well
    this costs two evaluations.
    """
    problem, x = point.problem, point.x
    if not problem.gradient_is_given:
        return False
    step = problem.eps**0.4
    signs = np.random.default_rng(0).random(x.size) - 0.5
    offset = _core.multiply(np.maximum(np.abs(x), 1), signs + np.copysign(0.5, signs))

    def gap(move: Array, share: float) -> float:
        value = problem.at(_core.combine(1, x, share, move)).smooth
        return value - point.smooth - share * _core.dot(point.gradient, move)

    significant = 16 * point.noise + 1e-5 * step * min(yardstick.size, max(abs(point.value), 1))
    for sign in (step, -step):
        move = _core.combine(1, problem.domain.nearest(_core.combine(1, x, sign, offset)), -1, x)
        whole = gap(move, 1)
        if whole < -significant and all(0.8 < gap(move, 1 / k) * k / whole < 2 for k in (3, 8)):
            return True
    return False


def _has_kink(point: Point) -> bool:
    """Whether the gradient jumps near this point, rather than changing alike on both sides."""
    problem, x = point.problem, point.x
    length = problem.eps**0.3 * problem.extent_along(x, point.slope) / point.slope_norm
    ends = [_core.combine(1, x, sign * length, point.slope) for sign in (1, -1)]
    if any(_core.distance(end, problem.domain.nearest(end)) for end in ends):
        return False
    ahead, behind = (problem.gradient_at(end) for end in ends)
    middle = _core.combine(0.5, ahead, 0.5, behind)
    span = _core.distance(ahead, behind)
    # Where the function is smooth and x is that near its minimum, the span dwarfs the gradient.
    lopsided = not _core.distance(middle, point.gradient) <= 0.25 * span
    return lopsided and not span > 1e3 * point.slope_norm


def examine_stall(point: Point, method: Method, yardstick: Yardstick) -> Point | Verdict:
    """A lower point from which to go on, or else the reason why there is none.

    A small gradient proves little in a narrow valley, and rounding may keep the gradient large at
    a true minimum. Newton's step tells them apart: it is the distance that remains.
    """
    problem = point.problem
    if point.slope_norm == 0:
        return STATIONARY
    if gradient_is_wrong(point, yardstick):
        return WRONG_GRADIENT
    if not method.smooth:
        return UNCERTIFIED
    if not problem.domain.separable:
        return AT_PRECISION if point.stationarity <= problem.eps**0.4 * yardstick.size else STALLED

    newton = Descent(Newton(min(4 * point.x.size + 10, 300), 1e-10), Wolfe(), None, 0)
    if (line := newton.line(point)) is None:
        return STALLED
    remaining = _core.peak(line.direction) / problem.eps**0.4
    arrived = abs(line.start_slope) <= point.noise or remaining <= _core.peak(point.x)
    if not arrived and (lower := newton.follow(line)) and lower.value < point.value - point.noise:
        return lower
    arrived = arrived or remaining <= problem.unit or yardstick.is_stationary(point, 1e-8)
    return AT_PRECISION if arrived and not _has_kink(point) else STALLED
