"""The covariance of a fit's coefficients. A row's weight counts as that many copies of it."""

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.gram import unit_diagonal
from downslope.linear._problem.problem import Problem

_MOST_PARAMETERS = 2**13  # Each of the few matrices then takes 0.5 GB.
# With a diagonal of ones, a smaller eigenvalue would leave the inverse fewer than four digits.
_SINGULAR = 1e-12


def covariance(problem: Problem, model: Array, robust: bool) -> Array:
    """For a problem that is not split. Each output's coefficients are followed by its intercept."""
    _check(problem)
    loss, outputs, rows = problem.loss, problem.outputs, problem.data.rows
    design = _products(problem, np.ones(rows))
    if (freedom := problem.weight_sum - len(design)) <= 0 and loss.has_dispersion and not robust:
        raise ValueError(
            f"covariance needs more rows than the {len(design)} coefficients, but there are "
            f"{problem.weight_sum:g}, if each counts as often as its weight says"
        )
    _inverse(
        design,
        "the design is singular: a feature is constant, or a combination of others. Drop it, such "
        "as one level of each one-hot feature",
    )
    slopes, curvatures = np.empty((2, rows, outputs))
    problem.term.loss(model, slopes=slopes, curvatures=curvatures)
    is_sandwich = robust or loss.has_margin  # A margin is no likelihood.
    if loss.couples_outputs:
        chances = slopes + (problem.seen.y[:, None] == np.arange(outputs))
        hessian = -_between_outputs(problem, chances)
        for k, own in enumerate(np.split(np.arange(len(hessian)), outputs)):
            hessian[np.ix_(own, own)] += _products(problem, chances[:, k])
    else:
        if not is_sandwich:
            curvatures = loss.information(problem.seen, problem.scores(model), curvatures)
        hessian = _products(problem, curvatures[:, 0])
    ridge = np.append(problem.penalty.ridge, 0)[: len(design)]
    hessian.flat[:: len(hessian) + 1] += np.tile(ridge, outputs)
    # What is common to all classes changes no probability. It is held at zero.
    common = np.full((outputs, outputs), loss.couples_outputs / outputs)
    hessian += np.kron(common, design)
    result = _inverse(hessian, "the loss is flat in some direction, as on separable classes")
    if is_sandwich:
        result = result @ _between_outputs(problem, slopes) @ result
    elif loss.has_dispersion:
        pearson = np.where(problem.weights > 0, slopes[:, 0] ** 2 / curvatures[:, 0], 0)
        result *= problem.mean(pearson) * problem.weight_sum / freedom
    to_given = np.eye(len(design))  # From the intercept of the centred features.
    to_given[problem.data.columns :, : problem.data.columns] = -problem.centre[0]
    to_given = np.kron(np.eye(outputs) - common, to_given)
    result = to_given @ result @ to_given.T / problem.weight_sum
    return np.asarray((result + result.T) / 2)


def _check(problem: Problem) -> None:
    if not problem.loss.is_smooth:
        raise ValueError("there is no covariance for a loss with kinks, which has no curvature")
    if problem.penalty.threshold:
        raise ValueError(
            "there is no covariance under an L1 penalty, groups or mcp, since they select features"
        )
    if problem.penalty.project is not None:
        raise ValueError("there is no covariance under project or positive, which bound the fit")
    if problem.size > _MOST_PARAMETERS:
        raise ValueError(
            f"covariance takes up to {_MOST_PARAMETERS:,} coefficients, not {problem.size:,}"
        )


def _products(problem: Problem, factors: Array) -> Array:
    """The weighted mean of factor·z·zᵀ, where z is a row's centred features and then 1."""
    weights = np.where(problem.weights > 0, problem.weights * factors, 0)
    side, none = problem.data.columns + problem.fit_intercept, np.empty((problem.data.rows, 0))
    total = np.zeros((side, side))
    for sign in (1, -1):
        if (own := np.maximum(sign * weights, 0)).any():
            products = _core.cross_products(problem.data.in_place, None, own, *problem.centre, none)
            total += sign * products[:side, :side]
    return total


def _between_outputs(problem: Problem, values: Array) -> Array:
    """The `_products` for each two columns of the values, as the blocks of one matrix."""
    numbers = range(problem.outputs)
    upper = {
        (j, k): _products(problem, values[:, j] * values[:, k])
        for j in numbers
        for k in numbers[j:]
    }
    return np.block([[upper[min(j, k), max(j, k)] for k in numbers] for j in numbers])


def _inverse(matrix: Array, cause: str) -> Array:
    scaled, units = unit_diagonal(matrix)
    values, vectors = np.linalg.eigh(scaled)
    if not values[0] > _SINGULAR:
        raise ValueError(f"there is no covariance, because {cause}")
    vectors /= units[:, None]
    return np.asarray(vectors / values @ vectors.T)
