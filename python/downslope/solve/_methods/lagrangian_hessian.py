"""SQP's positive definite models of the Hessian of the Lagrangian."""

from collections import deque

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.directions import equilibrated_eigenvalues
from downslope.solve._problem.scales import evidence_for

# The memory holds enough steps to span the variables twice, at a cost near that of the subproblem.
_PAIRS_PER_VARIABLE, _FEWEST_PAIRS, _MOST_PAIRS = 2, 40, 100
# So many steps keep their Jacobians and follow the multipliers, which have mostly settled by then.
_REVISED_PAIRS = 10
# An exact Hessian's eigenvalues are raised to this share of the largest, after equilibration, so
# that the subproblem keeps half of its digits.
_LEAST_EIGENVALUE = 1e-10
# Multiples of the Hessian's size, by which the active constraints' normals are tried.
_NORMAL_WEIGHTS = (0, 1, 1e2, 1e4)


class DampedBfgs:
    """The damped BFGS matrix of the last steps, which is built afresh for each subproblem.

    That lets the early steps, which poor multipliers and a poor guess of the curvature spoil in a
    matrix that is updated in place, count with the latest of both.
    """

    def __init__(self, initial: Array, is_a_guess: bool, estimated_scales: Array | None = None):
        """A guess is diagonal. If it rests on `estimated_scales`, the identity may replace it."""
        self._scales, self._evidence = estimated_scales, 0.0
        self.matrix = self._initial = initial
        self._is_a_guess = is_a_guess
        memory = min(max(_PAIRS_PER_VARIABLE * len(initial), _FEWEST_PAIRS), _MOST_PAIRS)
        self.steps: deque[Array] = deque(maxlen=memory)
        self._changes: deque[Array] = deque(maxlen=memory)
        # The changes in the objective's gradient and in the Jacobian, for the newest steps.
        self._parts: deque[tuple[Array, Array]] = deque(maxlen=_REVISED_PAIRS)

    def learn(self, old: Evaluation, new: Evaluation, multipliers: Array) -> None:
        self.steps.append(new.x - old.x)
        self._parts.append((new.own.gradient - old.own.gradient, new.jacobian - old.jacobian))
        self._changes.append(self._parts[-1][0])
        for at, (gradient, jacobian) in enumerate(self._parts, -len(self._parts)):
            self._changes[at] = gradient + multipliers @ jacobian
        steps, changes, factor = np.array(self.steps), np.array(self._changes), 1.0
        initial = self._initial
        if self._scales is not None:
            self._evidence += evidence_for(self._scales, steps[-1], changes[-1])
            initial = (
                initial if self._evidence >= 0 else np.eye(len(initial)) * initial.diagonal().min()
            )
        curvatures = np.einsum("ki,ki->k", steps, changes)
        if self._is_a_guess and (convex := np.flatnonzero(curvatures > 0)).size:
            step = steps[convex[-1]]  # The guess is scaled to fit it (Oren and Luenberger, 1974).
            factor = curvatures[convex[-1]] / (step @ initial @ step)
        self.matrix = factor * initial
        _core.update_hessian(self.matrix, steps, changes)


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
