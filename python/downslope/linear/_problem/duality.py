"""A lower bound on the optimum, from any slopes a of the loss.

By Fenchel duality it is -Σ weightᵢ·(loss*(aᵢ) - aᵢ·offsetᵢ) - penalty*(-Σ weightᵢ·aᵢ·xᵢ). That is
finite only if Σ weightᵢ·aᵢ·xᵢ is zero for the intercept and the unpenalized features, and within a
pure L1 penalty for the others. So the slopes are first moved to meet those demands.
"""

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.gram import unit_diagonal
from downslope.linear._problem.problem import Problem

# Meeting the demands of this many unpenalized features takes a dense copy of them, and a solve.
_MOST_UNPENALIZED = 64
# A direction in which they vary by less than this share, in squares, is rounding error.
_COLLINEAR = 1e-14


def has_certificate(problem: Problem) -> bool:
    penalty, loss = problem.penalty, problem.loss
    free = len(penalty.unpenalized)
    if free and (free > _MOST_UNPENALIZED or loss.couples_outputs or penalty.project is not None):
        return False
    is_convex = loss.is_convex and penalty.is_convex
    return is_convex and penalty.is_separable and (penalty.has_ridge or penalty.threshold > 0)


def feasible_duals(problem: Problem, slopes: Array) -> Array:
    """Both have the shape (rows, outputs). `slopes` itself is returned if there is no demand."""
    if len(problem.penalty.unpenalized) and has_certificate(problem):
        basis = _unpenalized_basis(problem)
        return np.column_stack([_orthogonal_to(problem, basis, own) for own in slopes.T])
    if not problem.fit_intercept:
        return slopes
    if problem.loss.couples_outputs:
        return problem.loss.balance(problem.seen, slopes)
    balanced = [problem.loss.balance(problem.seen, np.ascontiguousarray(own)) for own in slopes.T]
    return balanced[0][:, None] if problem.outputs == 1 else np.array(balanced).T


def dual_objectives(problem: Problem, duals: Array, correlations: Array) -> list[float]:
    """The bound for each of the problem's parts, from `feasible_duals` and their correlations."""
    bounds = []
    for outputs, part in problem.parts:
        own, gradient, offsets = (
            np.ascontiguousarray(duals[:, outputs]),
            correlations[outputs],
            part.seen.offsets,
        )
        linear = 0.0 if offsets is None else float(np.einsum("i,ik,ik", part.weights, own, offsets))
        candidates = [
            float(part.total(scale * linear - part.conjugates(own if scale == 1 else scale * own)))
            - part.penalty.conjugate(gradient, scale)
            for scale in part.penalty.dual_scales(gradient)
        ]
        bounds.append(max(0.0, *candidates))  # No loss is negative.
    return bounds


def lower_bound(problem: Problem, slopes: Array, correlations: Array | None = None) -> float:
    """For the whole problem. `correlations` are those of the slopes, if the caller has them."""
    slopes = slopes.reshape(-1, problem.outputs)
    duals = feasible_duals(problem, slopes)
    if correlations is None or duals is not slopes:
        correlations = problem.correlations(duals)
    return sum(dual_objectives(problem, duals, correlations))


def _unpenalized_basis(problem: Problem) -> Array:
    columns = problem.data.dense_columns(problem.penalty.unpenalized)
    if not problem.fit_intercept:
        return columns
    return np.column_stack([columns - problem.mean(columns), np.ones(len(columns))])


def _orthogonal_to(problem: Problem, basis: Array, slopes: Array) -> Array:
    """Shrinks each slope by a factor from 0 to 1, which keeps it in the conjugate's domain."""
    weights = problem.weights
    products = problem.total(
        np.einsum("ij,ik->jk", basis * (weights * np.abs(slopes))[:, None], basis)
    )
    scaled, units = unit_diagonal(products)
    right = problem.mean(basis * slopes[:, None]) / units
    solution = np.linalg.lstsq(scaled, right, _COLLINEAR)[0] / units
    factors = np.where(weights > 0, 1 - np.sign(slopes) * np.einsum("ij,j->i", basis, solution), 0)
    # Each rank's excess is added up, since the ranks can share only sums.
    too_low, excess = problem.total(
        np.array([factors.min(initial=0) < 0, factors.max(initial=1) - 1])
    )
    return np.zeros_like(slopes) if too_low else slopes * factors / (1 + excess)


def stationarity(problem: Problem, w: Array, gradient: Array, level: Array) -> Array:
    """For each output, the steepest slope left, in standard units. `level` has the intercepts'.

    It stands in for the gap where there is none. Its square over twice the curvature is what a step
    in one coefficient could still gain.
    """
    slopes = (problem.penalty.violations(w, gradient) / problem.units).max(axis=1)
    return np.asarray(np.maximum(slopes, np.abs(level) * problem.fit_intercept))
