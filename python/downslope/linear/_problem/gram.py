"""All that least squares need to know of tall data: the products of the features and targets."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from downslope._engine.checks import Array
from downslope.linear._problem.moments import cross_products
from downslope.linear._problem.problem import Problem
from downslope.linear._threads import serial_blas

# A Gram matrix squares the condition number. If each feature keeps this share of its variance once
# the others are taken out, eight digits of a solution are right, and the objective has twice that.
WELL_CONDITIONED = 1e-8
# What centring leaves of a constant feature, as a share of its mean.
_CENTRING_ERROR = 1e-15
# A difference of two matrices is trusted while it keeps this share of each variance.
_LEAST_REMAINDER = 1e-2


def centred_targets(problem: Problem) -> Array:
    """Less the offsets and what the intercept takes up, of shape (rows, outputs)."""
    values = problem.loss.magnitudes(problem.seen) - problem.target_mean
    return np.asarray(values).reshape(-1, problem.outputs)


def feature_means(problem: Problem) -> Array:
    """As far as the intercept can take them up."""
    if not problem.fit_intercept:
        return np.zeros(problem.data.columns)
    return problem.correlations(np.ones((problem.data.rows, 1))).ravel()


def unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    """The matrix scaled on both sides, and the roots of its diagonal."""
    units = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    return matrix / units / units[:, None], units


class Gram(NamedTuple):
    """Σ weightᵢ·zᵢ·zᵢᵀ, where z is a row's features and then its targets, less `means`."""

    matrix: Array
    means: Array  # Zeros without an intercept.

    @classmethod
    def of(cls, problem: Problem) -> "Gram":
        """It is kept with the problem, and so with those under other penalties."""
        if problem.gram is None:
            means = np.append(
                feature_means(problem), np.broadcast_to(problem.target_mean, problem.outputs)
            )
            problem.gram = _centred(
                problem, *_sums(problem, np.flatnonzero(problem.weights), means), means
            )
        return cls(*problem.gram)

    def without(self, problem: Problem, rows: Array) -> "Gram | None":
        """That of the problem's other rows, at the cost of these. None if it would lose digits."""
        products, sums = _sums(problem, rows, self.means)
        share = 1 - problem.weights[rows].sum()
        rest = _centred(problem, (self.matrix - products) / share, -sums / share, self.means)
        return (
            rest
            if np.all(share * rest.matrix.diagonal() >= _LEAST_REMAINDER * self.matrix.diagonal())
            else None
        )

    def square_root(self) -> tuple[Array, bool]:
        """R with RᵀR equal to the matrix, and whether that is well conditioned."""
        scaled, units = unit_diagonal(self.matrix)
        with serial_blas():
            factor, pivots, rank, _ = linalg.lapack.dpstrf(scaled)
        root = np.zeros((max(rank, 1), len(scaled)), order="F")
        root[:rank, pivots - 1] = np.triu(factor[:rank])
        is_full = rank == np.count_nonzero(self.matrix.diagonal())
        return root * units, bool(
            is_full and np.all(factor.diagonal()[:rank] ** 2 > WELL_CONDITIONED)
        )


def _sums(problem: Problem, rows: Array, means: Array) -> tuple[Array, Array]:
    """Σ weightᵢ·zᵢ·zᵢᵀ and Σ weightᵢ·zᵢ over these rows, which are in order."""
    columns, weights = problem.data.columns, problem.weights[rows]
    others = np.column_stack([centred_targets(problem)[rows], np.ones(len(rows))])
    with serial_blas():
        squares, mixed = cross_products(
            problem.data,
            rows,
            weights,
            means[:columns],
            np.ones(columns),
            others,
            np.float64,
            problem.threads,
        )
        whole = np.block([[squares, mixed.T], [mixed, (others.T * weights) @ others]])
    return whole[:-1, :-1], whole[-1, :-1]


def _centred(problem: Problem, products: Array, sums: Array, means: Array) -> Gram:
    """`sums` say how far `means` are off, if only by rounding."""
    if not problem.fit_intercept:
        return Gram(products, means)
    products = products - np.outer(sums, sums)
    varies = products.diagonal() > (_CENTRING_ERROR * means) ** 2
    return Gram(products * np.outer(varies, varies), means + sums)
