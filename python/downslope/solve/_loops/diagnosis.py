"""The checks that guard a verdict: on wrong gradients, plateaus, kinks, noise and stalls."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._loops import verdicts
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._methods.base import TIGHT_TOLERANCE, Method
from downslope.solve._methods.descent import Descent
from downslope.solve._methods.directions import TIGHTEST_FORCING, DenseNewton, Newton
from downslope.solve._methods.line_search import Wolfe
from downslope.solve._problem.noise import generic_direction, inward
from downslope.solve._problem.point import ROUNDING_UNITS, Point
from downslope.solve._tracking.result import Verdict

# A step of eps^0.4 of x is short enough that curvature changes f by little more than rounding,
# and long enough that a gradient's error shows. A minimum that near counts as reached.
SHORT_STEP_EXPONENT = 0.4
# A gradient is wrong if its error exceeds this share of the reference, and this multiple of the
# noise, and if shorter steps show the same error to within this range of ratios.
_WRONG_SHARE, _WRONG_NOISE_MULTIPLE, _SHORTER_STEPS, _SAME_ERROR = 1e-5, 16, (3, 8), (0.8, 2)
# A variable is on a plateau if it has moved by _PLATEAU_DISTANCE of its size, and its curvature
# over that size now changes f by less than _FLAT_SHARE. Twenty bisections find the plateau's edge
# to a millionth of the way back to the start.
_FLAT_SHARE, _PLATEAU_DISTANCE, _PLATEAU_BISECTIONS = 1e-5, 1e-2, 20
# A second difference is taken over these shares of x. From one to the next it falls to 1/8 at a
# kink, which is within this range, to 1/64 on a smooth function, and not at all in noise.
_KINK_STEPS, _KINK_RATIOS = [4e-3 / 8**k for k in range(6)], (1 / 24, 1 / 3)
# Noise beyond this share of the reference is not rounding, and no minimum is claimed through it.
_MOST_NOISE = 1e-6
_VISIBLE_NOISE = 1e-9  # The same, beyond which it spoils a Hessian from the values alone.
_DRIFT_NOISE = 1e3  # Too much noise, in units of rounding, once x has drifted far from the start.
_DIFFERENCE_STEPS = 4  # A gradient by differences cannot see a minimum within this many steps.
_ERROR_DEVIATIONS = 3  # A gradient by differences is zero if it is within this many of its errors.
# Up to this many variables, a stall is examined with the whole Hessian, at 2n gradients.
MOST_DENSE_VARIABLES = 50
_MOST_PRODUCTS = 300  # Beyond them, with conjugate gradients of at most this many products.


def _short_move(point: Point) -> Array:
    domain, step = point.problem.domain, point.problem.eps**SHORT_STEP_EXPONENT
    move = step * point.sizes * generic_direction(point.x.size)
    return inward(point.x, move, domain.lower, domain.upper)


def gradient_is_wrong(point: Point, test: GradientTest) -> bool:
    """Whether f falls below its tangent in proportion to the distance, which no gradient allows.

    Curvature and kinks keep f above the tangent, and noise is not proportional. Where all is well
    this costs one evaluation, or two.
    """
    problem, x = point.problem, point.x
    if not problem.gradient_is_given:
        return False
    whole_move = _short_move(point)

    def gap(share: float) -> float:
        moved = problem.domain.nearest(_core.combine(1, x, share, whole_move))
        predicted = _core.dot(point.gradient, _core.combine(1, moved, -1, x))
        return problem.probe(moved).smooth - point.smooth - predicted

    least_error = _WRONG_SHARE * problem.eps**SHORT_STEP_EXPONENT * test.reference(point)
    significant = _WRONG_NOISE_MULTIPLE * point.noise + least_error
    for sign in (1, -1):
        whole = gap(sign)
        if abs(whole) <= significant:
            return False
        ratios = (gap(sign / k) * k / whole for k in _SHORTER_STEPS)
        if whole < 0 and all(_SAME_ERROR[0] < ratio < _SAME_ERROR[1] for ratio in ratios):
            return True
    return False


def flat_variables(point: Point, start: Point) -> Array | None:
    """Which variables have moved to where f no longer depends on them, if any have.

    That happens when a step has saturated an exponential. The gradient then vanishes on a plateau.
    """
    problem, significant = point.problem, _significant_change(point, start)
    if not (significant > 0 and problem.domain.separable):
        return None
    curvatures = problem.curvatures(point, _short_move(point) / problem.eps**SHORT_STEP_EXPONENT)
    is_flat = np.abs(curvatures) * point.sizes < significant
    if not is_flat.any():
        return None
    has_moved = np.abs(point.x - start.x) > _PLATEAU_DISTANCE * start.sizes
    is_flat &= has_moved & (point.gradient == point.projected_gradient)
    return is_flat if is_flat.any() else None


def _significant_change(point: Point, start: Point) -> float:
    return _FLAT_SHARE * min(abs(point.value), start.value - point.value)


def leave_plateau(point: Point, start: Point, is_flat: Array) -> Point | None:
    """A lower point at the plateau's edge, with the flat variables moved back towards the start."""
    problem, back = point.problem, np.where(is_flat, start.x - point.x, 0)
    significant = _significant_change(point, start) + point.noise
    level, higher, share = 0.0, 1.0, 1.0
    for _ in range(_PLATEAU_BISECTIONS):
        trial = problem.at(problem.domain.nearest(_core.combine(1, point.x, share, back)))
        if trial.value < point.value - significant and trial.is_finite:
            return trial
        if not trial.value <= point.value + significant:
            higher = share
        elif (level := share) == 1:
            break
        share = (level + higher) / 2
    return None


def has_kink(point: Point) -> bool:
    """Whether the values near this point have a corner, over two or more ranges of distance."""
    problem, x, domain = point.problem, point.x, point.problem.domain
    move = point.sizes * generic_direction(x.size)
    if domain.lower is not None and domain.upper is not None:
        move *= np.minimum(x - domain.lower, domain.upper - x) > _KINK_STEPS[0] * np.abs(move)
    bends = []
    for step in _KINK_STEPS:
        ends = [_core.combine(1, x, sign * step, move) for sign in (1, -1)]
        if not domain.separable and any(_core.distance(z, domain.nearest(z)) for z in ends):
            return False
        bends.append(abs(sum(problem.probe(end).smooth - point.smooth for end in ends)))
        if not bends[-1] > point.noise:
            bends[-1] = 0
            break
    ratios = np.divide(bends[1:], bends[:-1])
    is_corner = (_KINK_RATIOS[0] < ratios) & (ratios < _KINK_RATIOS[1])
    return bool(np.any(is_corner[1:] & is_corner[:-1]) and np.all(ratios[-2:] < _KINK_RATIOS[1]))


def roughness(point: Point, test: GradientTest, method: Method | None = None) -> Verdict | None:
    """The verdict on a stall, if the function is not smooth here. Noise must have been measured."""
    is_kinked, size = has_kink(point), max(test.reference(point), abs(point.value))
    # Newton's method can do nothing with differences of differences of such values.
    is_blurred = not point.problem.gradient_is_exact and point.own.noise > _VISIBLE_NOISE * size
    if not (is_kinked or is_blurred or is_too_noisy(point, test)):
        return None
    if method is not None and method.has_nearly_converged(point):
        return verdicts.AS_ROUGHNESS_ALLOWS
    if is_kinked:
        return verdicts.KINKED
    is_level = point.stationarity <= _ERROR_DEVIATIONS * math.sqrt(point.own.noise * size)
    is_minimum = is_level and point.is_feasible and not is_too_noisy(point, test)
    return verdicts.AT_PRECISION if is_minimum else verdicts.NOISY


def is_too_noisy(point: Point, test: GradientTest) -> bool:
    rounding = ROUNDING_UNITS * point.problem.eps * abs(point.own.value)
    # Down a valley that has no end, it is the growth of x that makes the noise.
    if test.has_drifted(point) and point.own.noise > _DRIFT_NOISE * rounding:
        return True
    size = max(test.reference(point), abs(point.value))
    return point.own.noise > max(rounding, _MOST_NOISE * size)


def is_lost_in_noise(point: Point, test: GradientTest) -> bool:
    """Whether a gradient by differences is as small as the measured noise lets it be."""
    problem = point.problem
    if problem.gradient_is_exact or not problem.is_calibrated(point) or is_too_noisy(point, test):
        return False
    allowed = _ERROR_DEVIATIONS * problem.gradient_errors(point)
    allowed = allowed + TIGHT_TOLERANCE * test.reference(point) / point.sizes
    return bool(np.all(np.abs(point.projected_gradient) <= allowed))


def is_within_reach(point: Point, newton_step: Array) -> bool:
    """Whether the minimum is nearer than the values, or a gradient by differences, can resolve."""
    problem = point.problem
    reach = problem.eps**SHORT_STEP_EXPONENT
    if not problem.gradient_is_exact:
        reach = _DIFFERENCE_STEPS * problem.eps ** (1 / 3)
    if _core.peak(newton_step / problem.lengths(point)) > reach:
        return False
    # A step that is short only beside a scale that is too large still promises a real gain.
    return abs(_core.dot(point.projected_gradient, newton_step)) <= _MOST_NOISE * max(
        abs(point.value), 1
    )


def examine_stall(point: Point, method: Method, test: GradientTest) -> Point | Verdict:
    """A lower point from which to go on, or else the reason why there is none.

    A small gradient proves little in a narrow valley, and rounding may keep the gradient large at
    a true minimum. Newton's step tells them apart: it is the distance that remains.
    """
    problem, size = point.problem, point.x.size
    short = problem.eps**SHORT_STEP_EXPONENT
    if point.gradient_norm == 0:
        return verdicts.STATIONARY
    if gradient_is_wrong(point, test):
        return verdicts.WRONG_GRADIENT
    if not method.smooth:
        return verdicts.UNCERTIFIED
    if rough := roughness(point, test, method):
        return rough
    if not problem.domain.separable:
        is_near = point.stationarity <= short * test.first_gradient
        return verdicts.AT_PRECISION if is_near else verdicts.STALLED

    is_small = size <= MOST_DENSE_VARIABLES
    direction = DenseNewton() if is_small else Newton(_MOST_PRODUCTS, TIGHTEST_FORCING)
    newton = Descent(direction, Wolfe(), None, 0)
    newton.restarted(short)  # So only variables at their bounds, or very near, count as held.
    if (line := newton.line(point)) is None:
        return verdicts.STALLED
    is_level = abs(line.start_slope) <= point.noise
    if not is_level and (lower := newton.follow(line)) and lower.value < point.value - point.noise:
        return lower
    if method.was_cut_short():
        return verdicts.STALLED
    has_arrived = (
        is_level or is_within_reach(point, line.direction) or test.holds(point, TIGHT_TOLERANCE)
    )
    return verdicts.AT_PRECISION if has_arrived else verdicts.STALLED
