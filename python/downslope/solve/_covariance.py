"""The inverse of the Hessian at a minimum, on the space that the constraints leave free."""

import math

import numpy as np

from downslope._engine.checks import Array
from downslope.solve._methods.directions import equilibrated_eigenvalues
from downslope.solve._problem.point import Point

# An eigenvalue is positive if it exceeds this multiple of the Hessian's error. The asymmetry of
# the differences shows that error, which is never less than the rounding of the eigenvalues.
_ERROR_MULTIPLE = 10
# A set other than a box is inactive if steps of this share of each variable stay within it.
_INTERIOR_STEP = 1e-4
_MOST_VARIABLES = 20_000  # One matrix then takes 3.2 GB.


def covariance(point: Point) -> Array:
    from scipy.linalg import null_space

    problem, x = point.problem, point.x
    if x.size > _MOST_VARIABLES:
        raise ValueError(
            f"covariance() takes at most {_MOST_VARIABLES:,} variables, since it holds several "
            f"dense matrices of their number squared, and there are {x.size:,}"
        )
    if not math.isfinite(point.value):
        raise np.linalg.LinAlgError("the objective is not finite at x")
    if not point.knows_active_set:
        raise np.linalg.LinAlgError(
            "the interior-point method has not settled which bounds and constraints hold x; "
            "continue from x with method='lbfgs'"
        )
    is_free = _free_variables(point)
    with np.errstate(all="ignore"):
        hessian = problem.hessian_matrix(point)[np.ix_(is_free, is_free)]
        normals = point.active_normals()[:, is_free]
    if not (np.isfinite(hessian).all() and np.isfinite(normals).all()):
        raise np.linalg.LinAlgError("the Hessian is not finite at x")

    # In these units the Hessian has a unit diagonal, so that the basis mixes like with like.
    diagonal = np.abs(np.diag(hessian))
    units = np.where(
        diagonal > 0, 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1)), point.sizes[is_free]
    )
    normals = normals[normals.any(axis=1)] * units
    basis = np.diag(units)
    if normals.size:
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        basis = basis @ null_space(normals, rcond=math.sqrt(problem.gradient_accuracy))
    result = np.zeros((x.size, x.size))
    if basis.size == 0:
        return result
    reduced = basis.T @ hessian @ basis
    values, vectors, scaling = equilibrated_eigenvalues(reduced)
    asymmetry = np.linalg.norm((reduced - reduced.T) * scaling * scaling[:, None], 2)
    error = max(float(asymmetry), values.size * problem.hessian_accuracy)
    if not values[0] > _ERROR_MULTIPLE * error:
        raise np.linalg.LinAlgError(
            f"the Hessian at x is not positive definite: scaled to a unit diagonal, its least "
            f"eigenvalue is {values[0]:.2g} ± {error:.1g}. Either x is not a minimum, or the "
            "objective does not determine all the variables"
        )
    factor = basis @ (scaling[:, None] * vectors / np.sqrt(values))
    result[np.ix_(is_free, is_free)] = factor @ factor.T
    return result


def _free_variables(point: Point) -> Array:
    domain, x = point.problem.domain, point.x
    is_free = (x != 0) | (domain.l1 == 0)
    if domain.lower is not None and domain.upper is not None:
        is_free &= (domain.lower < x) & (x < domain.upper)
    for move in () if domain.separable else np.diag(_INTERIOR_STEP * point.sizes):
        if not all(np.array_equal(domain.nearest(end), end) for end in (x + move, x - move)):
            raise ValueError(
                "covariance() cannot follow the edge of this set; use bounds and constraints"
            )
    return np.asarray(is_free)
