"""Least squares through a Gram matrix."""

import math

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, lsqr

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.data import Data
from downslope.linear._problem.gram import (
    WELL_CONDITIONED,
    Gram,
    centred_targets,
    feature_means,
    unit_diagonal,
)
from downslope.linear._problem.losses import Observations
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import ROUNDING, Solver, Start
from downslope.linear._solvers.coordinates import CoordinateDescent
from downslope.linear._threads import in_threads, serial_blas

# Added to a diagonal of ones, so that a factorization succeeds in spite of rounding.
_SHIFT = 1e-13
_COLUMNS_AT_ONCE = 1024  # A copy of this many is enough for BLAS's full speed.
# Singular values come from a Gram matrix while the least square is this share of the largest. They
# and the solution then have ten digits.
_ACCURATE_SPECTRUM = 1e-6


def _model(problem: Problem, w: Array, means: Array) -> Array:
    """`means` are those of the features."""
    return problem.data.pack(w, problem.target_mean - np.einsum("kj,j->k", w, means[: w.shape[1]]))


class CoordinatesOnGram(Solver):
    """Coordinate descent for tall data.

    The square root of the Gram matrix is a data set with the same objective and at most as many
    rows as columns, so the sweeps run on that.
    """

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        super().__init__(problem, start, tol, seed)
        last = start.solver
        if isinstance(last, CoordinatesOnGram):
            self._means: Array = last._means
            self._is_reliable: bool = last._is_reliable
            small = last._inner.problem.with_penalty(problem.penalty)
        else:
            gram = Gram.of(problem)
            (root, self._is_reliable), self._means = gram.square_root(), gram.means
            count, columns = len(root), problem.data.columns
            root *= math.sqrt(count)
            y = (
                root[:, columns].copy()
                if problem.outputs == 1
                else np.ascontiguousarray(root[:, columns:])
            )
            seen = Observations(y, np.full(count, 1 / count))
            small = Problem(
                Data(root[:, :columns]), problem.loss, problem.penalty, seen, False, count, count
            )
        own = Start(small.data.pack(problem.data.unpack(self.model)[0], np.zeros(problem.outputs)))
        if isinstance(last, CoordinatesOnGram) and last.model is start.model:
            own = Start(last._inner.model, None, last._inner)
        self._inner: CoordinateDescent = CoordinateDescent(small, own, tol, seed)
        self.objective = self._inner.objective

    def advance(self) -> None:
        inner = self._inner
        inner.advance()
        self.model = _model(self.problem, inner.problem.data.unpack(inner.model)[0], self._means)
        self.objective, self.done = inner.objective, inner.done
        if self._is_reliable:  # Otherwise only the data themselves can tell.
            self.gap, self.error = inner.gap, inner.error


class Direct(Solver):
    """Ridge regression by one Cholesky factorization, of the features' or the rows' products."""

    def advance(self) -> None:
        problem = self.problem
        is_wide = problem.data.columns > problem.data.rows and problem.penalty.weakest_l2 > 0
        self.model, is_reliable = self._solve_by_rows() if is_wide else self._solve_by_features()
        self._check()
        if is_reliable and self.error > max(self.tol, ROUNDING):  # The gap cannot show it.
            self.gap, self.error = math.nan, 0.0

    def _solve_by_features(self) -> tuple[Array, bool]:
        problem, gram = self.problem, Gram.of(self.problem)
        l2 = problem.penalty.by_feature(problem.penalty.l2)
        features, mixed = np.hsplit(gram.matrix[: len(l2)], [len(l2)])
        solution, is_reliable = _solve(features + np.diag(l2), mixed)
        return _model(problem, solution.T, gram.means), is_reliable

    def _solve_by_rows(self) -> tuple[Array, bool]:
        problem, data, threads = self.problem, self.problem.data, self.problem.threads
        means, roots = feature_means(problem), np.sqrt(problem.weights)[:, None]
        l2 = problem.penalty.by_feature(problem.penalty.l2)

        def add_up(thread: int) -> Array:
            products = np.zeros((data.rows, data.rows))
            end = data.columns * (thread + 1) // threads
            for first in range(data.columns * thread // threads, end, _COLUMNS_AT_ONCE):
                own = slice(first, min(first + _COLUMNS_AT_ONCE, end))
                block = data.dense_columns(own) - means[own]
                block *= l2[own] ** -0.5
                products += block @ block.T
            return products

        with serial_blas():
            kernel = sum(in_threads(add_up, range(threads), threads)) * roots * roots.T
        solution, is_reliable = _solve(kernel + np.eye(data.rows), roots * centred_targets(problem))
        duals = roots * solution
        w = (data.correlations(duals) - np.outer(duals.sum(axis=0), means)) / l2
        # w comes from the features as they are, and a large mean then cancels.
        is_cancelling = np.any(means**2 * WELL_CONDITIONED > l2)
        return _model(problem, w, means), is_reliable and not is_cancelling


def _solve(matrix: Array, right: Array) -> tuple[Array, bool]:
    """For a positive semidefinite matrix. Also tells whether it is well conditioned."""
    scaled, units = unit_diagonal(matrix)
    np.fill_diagonal(scaled, 1 + _SHIFT)
    with serial_blas():
        factor, failure = linalg.lapack.dpotrf(scaled.T, overwrite_a=True)
        if failure:
            return np.zeros_like(right), False
        solution = linalg.cho_solve((factor, False), right / units[:, None], check_finite=False)
    return solution / units[:, None], bool(linalg.lapack.dpocon(factor, 1.0)[0] > WELL_CONDITIONED)


def least_norm_solution(problem: Problem, cutoff: float) -> tuple[Array, Array | None]:
    """Of all models with the least squares, the one with the shortest coefficients.

    Singular values below `cutoff` times the largest count as zero. For dense data, it also returns
    those of the centred, weighted features. Sparse data go to LSQR, with `cutoff` as its tolerance.
    """
    data, roots = problem.data, np.sqrt(problem.weights)[:, None]
    if not data.is_sparse and data.rows > data.columns:
        gram = Gram.of(problem)
        features, mixed = np.hsplit(gram.matrix[: data.columns], [data.columns])
        values, vectors = np.linalg.eigh(features)
        if values[0] > max(_ACCURATE_SPECTRUM, cutoff**2) * values[-1]:
            return _model(problem, mixed.T @ vectors / values @ vectors.T, gram.means), np.sqrt(
                values[::-1]
            )
    means, targets = feature_means(problem), roots * centred_targets(problem)
    if not data.is_sparse:
        solution, _, _, singular_values = linalg.lstsq(
            roots * (data.X - means), targets, cutoff, overwrite_a=True
        )
        return _model(problem, solution.T, means), singular_values
    centred = LinearOperator(
        (data.rows, data.columns),
        lambda w: roots * data.scores(w[None], -np.array([_core.dot(means, w)])),
        lambda r: data.correlations(roots * r[:, None])[0] - means * _core.dot(roots.ravel(), r),
        dtype=float,
    )
    return _model(
        problem,
        np.array([lsqr(centred, own, atol=cutoff, btol=cutoff)[0] for own in targets.T]),
        means,
    ), None
