"""All that least squares need to know of tall data: the products of the features and targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.linear._problem.moments import TINY
from downslope.linear._problem.penalty import least_subgradients
from downslope.linear._problem.problem import Problem

# The rounding error of an entry, as a share of the product of its two deviations.
GRAM_ROUNDING = 1e-15
# A Gram matrix squares the condition number. Above this eigenvalue, with a diagonal of ones, seven
# digits of a solution are right, and the objective has twice that.
WELL_CONDITIONED = 1e-8
# What centring leaves of a constant feature, as a share of its mean.
_CENTRING_ERROR = 1e-15
# The products are taken about the median of a few rows, which saves a pass for the means. They are
# taken again if that lies so far out, in squared deviations, that it costs three digits.
_ROWS_OF_ORIGIN, _FAR_ORIGIN = 7, 1e3


def centred_targets(problem: Problem) -> Array:
    """Less the offsets and what the intercept takes up, of shape (rows, outputs)."""
    values = problem.loss.magnitudes(problem.seen) - problem.target_mean
    return np.asarray(values).reshape(-1, problem.outputs)


def feature_means(problem: Problem) -> Array:
    """As far as the intercept can take them up."""
    if not problem.fit_intercept:
        return np.zeros(problem.data.columns)
    return problem.correlations(np.ones((problem.data.rows, 1))).ravel()


def row_products(problem: Problem, scales: Array) -> Array:
    """Σ scaleⱼ·xⱼ·xⱼᵀ over the centred features, with each row times the root of its weight."""
    data, weights, roots = problem.data, problem.weights, np.sqrt(problem.weights)
    none = np.zeros((data.columns, 0))
    kernel = _core.cross_products(data.by_column, None, scales, None, (), none)[:-1, :-1]
    if problem.fit_intercept:
        levels = np.einsum("ij,j->i", kernel, weights)
        kernel -= levels
        kernel -= (levels - _core.dot(levels, weights))[:, None]
    kernel = kernel * roots
    kernel *= roots[:, None]
    return np.asarray(kernel)


def unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    """The matrix scaled on both sides, and the roots of its diagonal."""
    units = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    return matrix / units / units[:, None], units


class Gram:
    """The weighted mean of z·zᵀ, where z is a row's features and then its targets, less `means`.

    Those are zeros without an intercept. `weight` is the rows' share of their problem's weight.
    """

    def __init__(self, matrix: Array, means: Array, weight: float, columns: int) -> None:
        self.matrix, self.means, self.weight, self.columns = matrix, means, weight, columns
        self.mixed = matrix[columns:, :columns]  # Of shape (outputs, columns).
        self.deviations = np.sqrt(matrix.diagonal())

    @staticmethod
    def of(problem: Problem) -> "Gram":
        """It is kept with the problem, and so with those under other penalties."""
        if problem.gram is None:
            problem.gram = Gram.of_rows(problem, np.flatnonzero(problem.weights))
        return problem.gram  # type: ignore[no-any-return]

    @staticmethod
    def of_rows(problem: Problem, rows: Array) -> "Gram":
        """Each of them must have a weight."""
        data, weights = problem.data, problem.weights[rows]
        targets: Any = problem.loss.magnitudes(problem.seen)
        targets, columns = targets.reshape(-1, problem.outputs), data.columns
        origin, centred = np.zeros(columns + problem.outputs), np.zeros(0, np.int64)
        if problem.fit_intercept:
            few = rows[:: len(rows) // _ROWS_OF_ORIGIN + 1]
            origin = np.sort(np.concatenate([data.dense_rows(few), targets[few]], axis=1), axis=0)
            origin = origin[len(few) // 2].copy()
        weight = float(weights.sum())
        weights /= weight
        for _ in range(2):
            centred, extra = np.flatnonzero(origin[:columns]), targets - origin[columns:]
            products = _core.cross_products(
                data.in_place, rows, weights, origin[:columns], centred, extra
            )
            if not problem.fit_intercept:
                return Gram(products[:-1, :-1].copy(), origin, weight, columns)
            sums = products[-1, :-1]
            matrix = np.multiply.outer(sums, -sums)
            matrix += products[:-1, :-1]
            means, is_far = origin + sums, sums**2 > _FAR_ORIGIN * matrix.diagonal()
            if not is_far.any():
                break
            origin = np.where(is_far, means, origin)
        is_constant = matrix.diagonal() <= (_CENTRING_ERROR * means) ** 2
        if is_constant.any():
            matrix[is_constant] = matrix[:, is_constant] = 0
        return Gram(matrix, means, weight, columns)

    @staticmethod
    def joined(parts: Sequence["Gram"]) -> "Gram":
        """Of all the parts' rows (Chan, Golub and LeVeque, 1982)."""
        weight = sum(part.weight for part in parts)
        shares = np.array([part.weight for part in parts]) / weight
        moves = np.array([part.means for part in parts]) - parts[0].means
        moves -= (mean_move := np.einsum("k,kj->j", shares, moves))
        matrix = np.einsum("ki,kj->ij", moves * shares[:, None], moves)
        for share, part in zip(shares, parts, strict=True):
            matrix += share * part.matrix
        return Gram(matrix, parts[0].means + mean_move, weight, parts[0].columns)

    @lazy
    def least_eigenvalue(self) -> float:
        """An estimate for the features' part, with a diagonal of ones."""
        features = self.matrix[: self.columns, : self.columns].copy()
        return _core.solve_positive(features, np.empty((0, self.columns)))

    @lazy
    def _rows(self) -> _core.Matrix:
        return _core.Matrix(
            self.matrix[: self.columns, : self.columns], None, None, *[self.columns] * 2
        )

    def gradients(self, w: Array, mixed: Array) -> Array:
        """Of the loss, for each row of coefficients, and the rows of `mixed` for their targets."""
        products = np.empty((self.columns, len(w)))
        _core.multiply_matrix(self._rows, np.concatenate([w.ravel(), np.zeros(len(w))]), products)
        return np.subtract(products.T, mixed, order="C")

    def losses(self, w: Array, gradients: Array) -> tuple[Array, Array]:
        """For each row of coefficients, and the size of the terms that cancel in its residuals.

        The rows belong to the targets in turn, or all to the one target.
        """
        targets = self.deviations[self.columns :]
        sizes = targets + np.einsum("kj,j->k", np.abs(w), self.deviations[: self.columns])
        return np.maximum(
            targets**2 + np.einsum("kj,kj->k", w, gradients - self.mixed), 0
        ) / 2, sizes

    def judge(
        self, w: Array, gradients: Array, terms: Array, least: float = 0.0
    ) -> tuple[Array, Array]:
        """The objectives, and bounds on their distance from the optimum that allow for rounding.

        Rows are as for `losses`, and each has its `Penalty.terms`. By convexity, the distance is at
        most the least subgradient times the way to the optimum. That way is limited by the L1 term,
        by the L2 term, and by `least`, the matrix's least eigenvalue with a diagonal of ones.
        """
        (l1, l2, lower, upper), sizes = terms.swapaxes(0, 1), np.abs(w)
        losses, scales = self.losses(w, gradients)
        objectives = losses + np.einsum("kj,kj->k", sizes, l1 + l2 / 2 * sizes)
        deviations = self.deviations[: self.columns]
        slopes = least_subgradients(w, gradients + l2 * w, l1, lower, upper)
        slopes += np.multiply.outer(GRAM_ROUNDING * scales, deviations)
        by_l1 = (slopes * sizes).sum(axis=1) + objectives * (slopes / (l1 + TINY)).max(axis=1)
        by_curvature = (slopes**2 / (l2 + least * deviations**2 + TINY)).sum(axis=1) / 2
        return objectives, np.fmin(by_l1, by_curvature)

    def intercepts(self, w: Array) -> Array:
        """Rows are as for `losses`."""
        return np.asarray(
            self.means[self.columns :] - np.einsum("kj,j->k", w, self.means[: self.columns])
        )
