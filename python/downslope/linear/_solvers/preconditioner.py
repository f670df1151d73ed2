"""Approximate inverses of the Hessian, with one block for each output.

They work on features that are centred by their means, which frees them from the intercept. A
diagonal undoes the features' scales. The Cholesky factor of their covariance, over a sample of the
rows or over all, undoes correlation too. A fit starts with what is cheap beside a pass over the
data, and takes the next better one when conjugate gradients have cost as much as that would.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.data import SMALL
from downslope.linear._problem.moments import cross_products
from downslope.linear._problem.problem import Problem
from downslope.linear._threads import in_threads, serial_blas

# Covariances are cheap up to this many features and entries in all, and beyond that, while they are
# at most this share of the data.
_FEW_FEATURES, _FEW_ENTRIES, _SHARE_OF_DATA = 512, 2**20, 1 / 4
# They are never taken beyond this many features, nor beyond both that share and this many entries.
_MOST_FEATURES, _MOST_ENTRIES = 4096, 2**24
# A sample has this many rows, or twice the features. Its diagonal is raised by this share for each
# feature that there is to a row, since a sample underrates the smallest eigenvalues.
_SAMPLED_ROWS, _SAMPLING_NOISE = 2000, 1e-2
_SAMPLED_SHARE = 0.1  # Of the rows. Gathering more would cost as much as a pass.
_SINGLE_PRECISION_FROM = 64  # Features. Below, the products cost less than gathering the rows.
_THREADS_FROM = 128  # Features. Below, starting threads costs more than they save.
# The least shift of a diagonal of ones, the first after a failed factorization, its growth, and
# the shift at which only NaN can be to blame.
_ROUNDING_SHIFT, _FIRST_SHIFT, _SHIFT_GROWTH, _LAST_SHIFT = 1e-13, 1e-10, 100, 1e6
# The plain diagonal overrates the frequent features of sparse data, which are correlated with each
# other. Beside an L2 penalty it counts for this share.
_SPARSE_DIAGONAL_SHARE = 0.01
# A product with the Hessian costs about as much for each entry as this many multiplications in a
# covariance, and its call as much as this many entries.
_PRODUCT_COST, _PRODUCT_OVERHEAD = 14, 50_000
_MOST_PRODUCTS_BETWEEN_SAMPLES = 50
_SLOW_SOLVE = 20  # Products. A solve that takes fewer needs no better preconditioner.
# An eigenvalue that is the first multiple of the shift owes nothing to it. Below the second, it may
# owe all.
_CLEARLY_POSITIVE, _BARELY_POSITIVE = 100, 10
_PROXIMAL_REDUCTION = 1e-8  # The proximal step ends when a sweep gains this share of the first's.


class Kind(enum.IntEnum):
    DIAGONAL = 0
    SAMPLED = 1
    EXACT = 2


def has_cheap_covariances(problem: Problem) -> bool:
    columns = problem.data.columns
    entries = problem.outputs * columns**2
    is_small = columns <= _FEW_FEATURES and entries <= _FEW_ENTRIES
    return is_small or (columns <= _MOST_FEATURES and entries <= _SHARE_OF_DATA * problem.stored)


def can_hold_covariances(problem: Problem) -> bool:
    room = max(_MOST_ENTRIES, _SHARE_OF_DATA * problem.stored)
    return (
        problem.data.columns <= _MOST_FEATURES and problem.outputs * problem.data.columns**2 <= room
    )


def _sample_size(problem: Problem) -> float:
    columns = problem.data.columns
    # As many as cost half a product, which many narrow rows can afford.
    affordable = min(
        _PRODUCT_COST * problem.stored / columns**2, _SAMPLED_SHARE * problem.weighted_rows
    )
    return max(2 * columns, _SAMPLED_ROWS, affordable)


def covariance_cost(problem: Problem, kind: Kind) -> float:
    """Of measuring and factorizing a block, in products with its part of the Hessian."""
    columns, rows = problem.data.columns, float(problem.weighted_rows)
    rows = min(rows, _sample_size(problem)) if kind is Kind.SAMPLED else 2 * rows
    return (
        columns**2
        * (rows + columns / 3)
        / 2
        / (_PRODUCT_COST * (problem.stored + _PRODUCT_OVERHEAD))
    )


def sample_rows(
    weights: Array, leverage: Array, count: float, offset: float
) -> tuple[Array, Array]:
    """About `count` rows, and their unbiased weights.

    Half are drawn by weight. Half are drawn by weight times leverage, so rare features are not
    missed.
    """
    rows = np.flatnonzero(weights > 0)
    if len(rows) <= count:
        return rows, weights[rows]
    if len(rows) < len(weights):
        weights, leverage = weights[rows], leverage[rows]
    shares = _core.multiply(weights, leverage)
    chances = _core.combine(
        count / 2 / weights.sum(), weights, count / 2 / (shares.sum() or 1), shares
    )
    ends = np.cumsum(np.minimum(chances, 1, out=chances))
    drawn = np.flatnonzero(np.diff((ends + offset).astype(np.int64), prepend=0) > 0)
    return rows[drawn], weights[drawn] / chances[drawn]


class _Block:
    """The covariance for an output whose rows have these weights in the Hessian."""

    def __init__(
        self, problem: Problem, weights: Array, kind: Kind, offset: float, threads: int
    ) -> None:
        self._problem, self.weight = problem, float(problem.total(weights.sum()))
        columns = problem.data.columns
        count = _sample_size(problem) if kind is Kind.SAMPLED else math.inf
        is_sampled = problem.total(float(np.count_nonzero(weights) > count)) > 0
        rows, weights = sample_rows(
            weights, problem.leverage if is_sampled else weights, count, offset
        )
        dtype: Any = np.float32 if is_sampled and columns > _SINGLE_PRECISION_FROM else np.float64
        self._units, self.mean = problem.units, problem.means
        squares, sums = cross_products(
            problem.data,
            rows,
            weights / self.weight,
            self.mean,
            1 / self._units,
            np.ones((len(rows), 1)),
            dtype,
            threads,
        )
        self._covariance = problem.total(squares)
        if problem.fit_intercept:
            mean = problem.total(sums[0]).astype(dtype)
            self._covariance -= np.outer(mean, mean)
            self.mean = self.mean + mean * self._units
        self._shift = _SAMPLING_NOISE * columns / count if is_sampled else _ROUNDING_SHIFT

    def factorize(self, damping: float, free: Array | None) -> None:
        """Get ready to solve with `damping` times each feature's spread added, on the free ones."""
        self._free: Array | slice = slice(None) if free is None else np.flatnonzero(free)
        problem, shift = self._problem, self._shift
        covariance, units = self._covariance[self._free][:, self._free], self._units[self._free]
        spread, l2 = (
            problem.spread[self._free],
            problem.penalty.by_feature(problem.penalty.l2)[self._free],
        )
        self._added = 0.0  # The most that the shift and the damping make up of a diagonal entry.
        while len(spread):
            added = spread * (shift * self.weight + damping) / units**2
            diagonal = (
                self.weight * np.maximum(covariance.diagonal(), 0.0, dtype=float)
                + added
                + l2 / units**2
            )
            diagonal[diagonal == 0] = 1
            # A diagonal of ones, which single precision can hold.
            scales = np.sqrt(self.weight / diagonal).astype(covariance.dtype)
            matrix = np.multiply(covariance, scales, order="C")
            matrix *= scales[:, None]
            np.fill_diagonal(matrix, 1)
            try:
                self._factor = linalg.cholesky(matrix.T, True, True, False)
            except linalg.LinAlgError:
                if (shift := max(_SHIFT_GROWTH * shift, _FIRST_SHIFT)) > _LAST_SHIFT:
                    raise
                continue
            self._scales = units * np.sqrt(diagonal)
            self._added = float(np.max(added / diagonal))
            return

    def least_eigenvalue(self) -> float:
        """An estimate, as a multiple of what was added to the diagonal."""
        if not self._added:
            return math.inf
        (estimate,) = linalg.get_lapack_funcs(["pocon"], [self._factor])
        return float(estimate(self._factor, 1.0, "L")[0]) / self._added

    def solve(self, right: Array, out: Array) -> None:
        if (right := right[self._free]).any():
            right = right / self._scales
            size = np.abs(right).max()
            (solve,) = linalg.get_blas_funcs(["trsv"], [self._factor])
            half = solve(self._factor, right / size, lower=True)
            out[self._free] = solve(self._factor, half, lower=True, trans=1) * (size / self._scales)

    def proximal_step(self, w: Array, gradient: Array, terms: Array) -> Array:
        """The least of the quadratic plus the L1 term, within the box. All must be free."""
        root, count = np.ascontiguousarray(self._factor, np.float64), len(w)
        slopes = linalg.solve_triangular(
            root, gradient / self._scales, lower=True, check_finite=False
        )
        terms[1], columns, new = 0, _core.WorkingSet(), w.copy()  # The block holds the L2 term.
        columns.extend(_core.Matrix(root * self._scales[:, None], None, None, count, count))
        columns.descend(
            np.arange(count),
            slopes,
            np.ones(count),
            terms,
            False,
            _PROXIMAL_REDUCTION,
            0,
            new,
            np.empty(count),
        )
        return new


class Preconditioner:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._best = Kind.EXACT if can_hold_covariances(problem) else Kind.DIAGONAL
        # Only a block can choose the support well.
        is_wanted = has_cheap_covariances(problem) or (
            problem.penalty.l1 and can_hold_covariances(problem)
        )
        self.kind = Kind.SAMPLED if is_wanted else Kind.DIAGONAL
        self._blocks: list[_Block] = []
        self._since_measuring = self._since_upgrade = 0

    @property
    def is_well_conditioned(self) -> bool:
        """Whether no direction can hide from a loose solve."""
        return bool(self._blocks) and all(
            b.least_eigenvalue() > _CLEARLY_POSITIVE for b in self._blocks
        )

    @property
    def may_be_singular(self) -> bool:
        return not self._blocks or any(
            b.least_eigenvalue() < _BARELY_POSITIVE for b in self._blocks
        )

    def count_products(self, products: int) -> None:
        """Take note of what one solve has cost."""
        self._since_measuring += products
        self._since_upgrade += products * (products >= _SLOW_SOLVE)
        if self.kind < self._best and self._since_upgrade > covariance_cost(
            self._problem, Kind(self.kind + 1)
        ):
            self.kind, self._blocks, self._since_upgrade = Kind(self.kind + 1), [], 0

    def renew(self) -> None:
        """Have the next `prepare` measure the blocks again, since they have misled a step."""
        self._blocks = []

    def prepare(
        self, curvatures: Callable[[slice], Array], damping: float, free: Array | None
    ) -> None:
        """`curvatures` gives those of each row for some outputs. `free` marks coefficients."""
        problem, self._damping = self._problem, damping
        if self.kind is Kind.DIAGONAL:
            self._weights = problem.mean(curvatures(slice(None)))
            self._means = problem.means[None]
            share = _SPARSE_DIAGONAL_SHARE if problem.data.is_sparse and problem.penalty.l2 else 1
            diagonal = np.empty(problem.penalty.shape, order=problem.data.order)
            np.multiply.outer(share * self._weights + damping, problem.spread, out=diagonal)
            diagonal += problem.penalty.by_feature(problem.penalty.l2)
            self._inverse = np.divide(
                1 if free is None else free, diagonal, out=diagonal, where=diagonal > 0
            )
            return
        # Measuring waits until the products since the last time have cost as much.
        is_costly = problem.stored >= SMALL or not has_cheap_covariances(problem)
        cost = covariance_cost(problem, self.kind) if is_costly else 0
        if self.kind is Kind.SAMPLED and has_cheap_covariances(problem):
            cost = min(cost * problem.outputs, _MOST_PRODUCTS_BETWEEN_SAMPLES)
        is_stale, offset = not self._blocks or self._since_measuring >= cost, self._rng.random()
        if not is_stale and free is None and not self._has_fixed_entries:
            return
        # The threads take whole outputs if there are several, and else share the one block's rows.
        threads = _core.thread_count() if cost and problem.data.columns > _THREADS_FROM else 1
        outer = threads if problem.outputs > 1 and not problem.is_distributed else 1
        if outer > 1:
            _ = problem.leverage  # Measured once, before the threads want it.

        def prepare(k: int) -> _Block:
            if is_stale:
                block = _Block(
                    problem,
                    problem.weights * curvatures(slice(k, k + 1))[:, 0],
                    self.kind,
                    offset,
                    threads // outer,
                )
            else:
                block = self._blocks[k]
            block.factorize(damping, None if free is None else free[k])
            return block

        with serial_blas():
            self._blocks = in_threads(prepare, range(problem.outputs), outer)
        self._weights = np.array([block.weight for block in self._blocks])
        self._means = np.array([block.mean for block in self._blocks])
        self._since_measuring *= not is_stale
        self._has_fixed_entries: bool = free is not None

    def solve(self, residual: Array) -> Array:
        """Both are laid out as a model."""
        result = np.zeros(self._problem.size)
        (right, b), (w, _) = map(self._problem.data.unpack, (residual, result))
        right = right - b[:, None] * self._means if self._problem.fit_intercept else right
        if self.kind is Kind.DIAGONAL:
            np.multiply(right, self._inverse, out=w)
        for k, block in enumerate(self._blocks):
            block.solve(right[k], w[k])
        return self._with_intercepts(result, b)

    def proximal_step(self, model: Array, gradient: Array) -> Array:
        """The move to the least of the blocks' quadratics plus the L1 term, within the box."""
        problem, move, features = (
            self._problem,
            np.zeros(model.size),
            np.arange(self._problem.data.columns),
        )
        (w, _), (slopes, b), (change, _) = map(problem.data.unpack, (model, gradient, move))
        with serial_blas():
            for k, block in enumerate(self._blocks):
                change[k] = (
                    block.proximal_step(
                        w[k], slopes[k] - b[k] * block.mean, problem.penalty.terms(k, features)
                    )
                    - w[k]
                )
        return self._with_intercepts(move, -b)

    def _with_intercepts(self, move: Array, right: Array) -> Array:
        if self._problem.fit_intercept:
            w, b = self._problem.data.unpack(move)
            b[...] = right / (self._weights + self._damping) - np.einsum(
                "kj,kj->k", w, np.broadcast_to(self._means, w.shape)
            )
        return move
