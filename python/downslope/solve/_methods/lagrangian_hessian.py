"""The Hessian of the Lagrangian, made positive definite for SQP."""

import numpy as np

from downslope._engine.checks import Array
from downslope.solve._methods.directions import equilibrated_eigenvalues

# An exact Hessian's eigenvalues are raised to this share of the largest, after equilibration, so
# that the subproblem keeps half of its digits.
_LEAST_EIGENVALUE = 1e-10
# Multiples of the Hessian's size, by which the active constraints' normals are tried.
_NORMAL_WEIGHTS = (0, 1, 1e2, 1e4)


def convexified(hessian: Array, normals: Array, sizes: Array, typical: float) -> Array | None:
    """A positive definite matrix that gives Newton's step wherever that leads to a minimum.

    There, the Hessian is positive definite along the active constraints, whose `normals` are given,
    and adding curvature across them changes no step. Elsewhere, negative eigenvalues are reflected.
    `typical` is the curvature, over the variables' `sizes`, to assume if there is none.
    """
    scaled, normals = hessian * sizes * sizes[:, None], normals * sizes
    lengths = np.linalg.norm(normals, axis=1)
    normals = normals[lengths > 0] / lengths[lengths > 0, None]
    across = (float(np.abs(scaled).max()) or typical) * (normals.T @ normals)
    if not np.isfinite(scaled + across).all():
        return None
    scaled = scaled + np.diag(np.where(np.diag(scaled) == 0, _LEAST_EIGENVALUE * typical, 0))
    for weight in _NORMAL_WEIGHTS if normals.size else (0,):
        values, vectors, units = equilibrated_eigenvalues(scaled + weight * across)
        if values[0] >= _LEAST_EIGENVALUE * values[-1]:
            break
    else:
        values, vectors, units = equilibrated_eigenvalues(scaled + across)
    values = np.maximum(np.abs(values), _LEAST_EIGENVALUE * np.abs(values).max())
    factor = vectors * np.sqrt(values) / (units * sizes)[:, None]
    return np.asarray(factor @ factor.T)
