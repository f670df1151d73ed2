"""Finding a direction of negative curvature at a stationary point, and a lower point along it."""

from collections.abc import Callable

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.conjugate_gradients import conjugate_gradients
from downslope.solve._problem.noise import generic_direction
from downslope.solve._problem.point import Point

# Up to this many variables, finding the directions that the steps have missed takes no time.
_MOST_VARIABLES = 100
_MISSED = 1e-4  # A direction is missed if the normalized steps have less than this share in it.
# Symmetry leaves few distinct eigenvalues, so a few products find a negative one. The search ends
# sooner if conjugate gradients reduce their residual to this share.
_MOST_PRODUCTS, _SOLVED = 4, 1e-2
# Steps as long as x are tried and then ever shorter ones, down to 1e-7 of that.
_SHRINKING, _TRIALS = 0.25, 12
# Curvature that changes f by less than this share over all of x is the error of the products.
_LEAST_CURVATURE = 1e-5


def missed_negative_curvature(point: Point, steps: Callable[[], Array]) -> Array | None:
    """Negative curvature at right angles to the steps so far, that the constraints leave open.

    Descent ends at a saddle only if its steps miss the way down, as they do from a start that
    shares a symmetry of the problem.
    """
    if point.x.size > _MOST_VARIABLES or not point.problem.gradient_is_exact:
        return None
    sizes, rows = point.sizes, [steps().reshape(-1, point.x.size) / point.sizes]
    if point.own is not point:
        rows.append(point.active_normals() * sizes)
    if point.projected_gradient is not point.gradient:
        rows.append(np.eye(sizes.size)[point.is_held])
    if (missed := _core.complement(np.concatenate(rows), _MISSED).T).size == 0:
        return None
    basis, hessian = missed * sizes[:, None], point.problem.hessian(point)
    start = generic_direction(missed.shape[1])
    _, downward, curvature, _ = conjugate_gradients(
        lambda v: hessian(basis @ v) @ basis, start, _SOLVED, _MOST_PRODUCTS
    )
    if downward is None or -curvature < _LEAST_CURVATURE * abs(point.value) * (downward @ downward):
        return None
    return np.asarray(basis @ downward)


def step_from_saddle(
    point: Point,
    direction: Array,
    share: float = 1,
    most_trials: int = _TRIALS,
    is_allowed: Callable[[Point], bool] = bool,
) -> Point | None:
    """A lower point along the direction or against it, at most this share of x away."""
    problem, length = point.problem, share / _core.distance(direction / point.sizes)
    for trials in range(most_trials):
        for sign in (1, -1):
            x = _core.combine(1, point.x, sign * length * _SHRINKING**trials, direction)
            trial = problem.at(problem.domain.nearest(x))
            if trial.value < point.value - point.noise and is_allowed(trial) and trial.is_finite:
                return trial
    return None
