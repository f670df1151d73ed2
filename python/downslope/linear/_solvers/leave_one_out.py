"""Ridge regression's errors on rows that it has not seen, without a fit for each.

Such an error is the row's residual over 1 less its leverage (Golub, Heath and Wahba, 1979).
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.data import Data
from downslope.linear._problem.gram import (
    GRAM_ROUNDING,
    Gram,
    centred_targets,
    row_products,
    unit_diagonal,
)
from downslope.linear._problem.problem import Problem

# One eigendecomposition serves all alphas. Its rounding errors are a share of the largest
# eigenvalue, so from this condition number on, each alpha gets one in standard units.
_ILL_CONDITIONED = 1e10
_ENTRIES_AT_ONCE = 2**18  # Of the rows, which are rotated.
# The leverages for several alphas may take this many numbers, or this share of the data's.
_KEPT_LEVERAGES, _SHARE_OF_DATA = 2**20, 1 / 16


def leave_one_out(problem: Problem, alphas: Array) -> Iterator[Array]:
    """Targets less predictions, of shape (rows, outputs), for each alpha of the mean loss."""
    if problem.weighted_rows <= problem.data.columns:
        return _by_rows(problem, alphas)
    return _by_features(problem, alphas)


def _by_features(problem: Problem, alphas: Array) -> Iterator[Array]:
    gram, data = Gram.of(problem), problem.data
    matrix = gram.matrix[: data.columns, : data.columns]
    values, vectors = np.linalg.eigh(matrix)
    if values[-1] < _ILL_CONDITIONED * (max(values[0], 0) + alphas.min()):
        count = int(max(_KEPT_LEVERAGES, _SHARE_OF_DATA * data.stored) / data.rows) or 1
        for first in range(0, len(alphas), count):
            inverses = 1 / np.add.outer(np.maximum(values, 0), alphas[first : first + count])
            yield from _errors(problem, vectors, inverses)
        return
    for alpha in alphas:
        scaled, units = unit_diagonal(matrix + alpha * np.eye(len(matrix)))
        values, vectors = np.linalg.eigh(scaled)
        inverse = 1 / np.where(values > GRAM_ROUNDING * values[-1], values, np.inf)
        yield from _errors(problem, vectors / units[:, None], inverse[:, None])


def _errors(problem: Problem, basis: Array, inverses: Array) -> Iterator[Array]:
    """Each column d of `inverses` gives an inverse Hessian, basis · diag(d) · basisᵀ."""
    gram, data = Gram.of(problem), problem.data
    means, leverages = gram.means[: data.columns], np.empty((inverses.shape[1], data.rows))
    X, size = data.X.tocsr() if data.is_sparse else data.X, 1 + _ENTRIES_AT_ONCE // data.columns
    basis, shift = np.ascontiguousarray(basis), means @ basis
    for first in range(0, data.rows, size):
        rows = X[first : first + size]
        rotated = rows @ basis if data.is_sparse else (rows - means) @ basis
        if data.is_sparse:
            rotated -= shift
        leverages[:, first : first + size] = (np.square(rotated, out=rotated) @ inverses).T
    targets = problem.seen.y.reshape(data.rows, -1)
    for inverse, leverage in zip(inverses.T, leverages, strict=True):
        w = gram.mixed @ basis * inverse @ basis.T
        residuals = targets - data.scores(w, gram.intercepts(w))
        yield residuals / (1 - problem.weights * (leverage + problem.fit_intercept))[:, None]


def _by_rows(problem: Problem, alphas: Array) -> Iterator[Array]:
    """A row without weight gets an error of zero."""
    data, used = problem.data, np.flatnonzero(problem.weights)
    X = data.X if len(used) == data.rows else data.X[used]
    X = X if data.is_sparse or not problem.fit_intercept else X - problem.means
    seen = problem.seen._replace(y=problem.seen.y[used], weights=problem.weights[used])
    own = dataclasses.replace(problem, data=Data(X), seen=seen)
    kernel, roots = row_products(own, np.ones(data.columns)), np.sqrt(seen.weights)
    # Centring leaves an eigenvalue of zero, whose inverse would drown the others.
    lift = float(np.trace(kernel)) / len(used) * problem.fit_intercept
    kernel += np.multiply.outer(lift * roots, roots)
    values, vectors = np.linalg.eigh(kernel)
    rotated, squares = vectors.T @ (roots[:, None] * centred_targets(own)), vectors**2
    for alpha in alphas:
        inverse, errors = 1 / (np.maximum(values, 0) + alpha), np.zeros((data.rows, own.outputs))
        diagonal = squares @ inverse - problem.fit_intercept * seen.weights / (lift + alpha)
        errors[used] = vectors @ (inverse[:, None] * rotated) / (roots * diagonal)[:, None]
        yield errors
