"""Approximate inverses of the Hessian, one block for each output.

A block works on features that are centred by their curvature-weighted means, which frees them from
the intercept. With few features it is the Cholesky factor of their covariance over a sample of the
rows, and so undoes correlation as well as scale. Otherwise it is a diagonal.
"""

import functools
import operator
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, get_blas_funcs

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._task import Task
from downslope.linear._threads import in_threads

_CHUNK = 1024  # Rows that are copied at a time.


def affords_covariances(task: Task) -> bool:
    """Whether the blocks are small, in themselves or beside the data."""
    columns, stored = task.data.columns, task.total(float(task.data.stored))
    entries = task.outputs * columns**2
    return bool(
        (columns <= 512 and entries <= 2**20) or (columns <= 2048 and entries <= stored / 4)
    )


def sample_rows(masses: Array, leverage: Array, count: float, offset: float) -> tuple[Array, Array]:
    """About `count` rows, and their unbiased weights.

    Half are drawn by mass. Half are drawn by mass times leverage, so rare features are not missed.
    """
    rows = np.flatnonzero(masses)
    if len(rows) <= count:
        return rows, masses[rows]
    masses = masses[rows]
    shares = masses * leverage[rows]
    shares = masses / masses.sum() + shares / (shares.sum() or 1)
    chances = np.minimum(shares * (count / 2), 1)
    drawn = np.diff(np.floor(np.cumsum(chances) + offset), prepend=0) > 0
    return rows[drawn], masses[drawn] / chances[drawn]


class Block:
    """The block for an output whose rows have these masses: weight times curvature."""

    def __init__(self, task: Task, masses: Array, full: bool, offset: float, threads: int) -> None:
        self._task, self._mass = task, float(task.total(masses.sum()))
        self._mean = task.columns.mean if task.fit_intercept else np.zeros(task.data.columns)
        self._covariance: Array | None = None
        self._free: Array | slice = slice(None)
        self._noise = 0.0
        if full:
            self._measure(masses, offset, threads)

    def _measure(self, masses: Array, offset: float, threads: int) -> None:
        task, columns = self._task, self._task.data.columns
        rows, weights = sample_rows(masses, task.leverage, max(2 * columns, 2000), offset)
        sampled = task.total(float(len(rows) < np.count_nonzero(masses))) > 0
        # A sample is rough anyway, so single precision serves it.
        dtype: Any = np.float32 if sampled and columns > 64 else np.float64
        units = np.sqrt(np.where(task.spread > 0, task.spread, 1))
        roots = np.sqrt(weights / self._mass)

        def add_up(part: slice) -> tuple[Array, Array]:
            sums, squares = np.zeros(columns), np.zeros((columns, columns), dtype)
            for first in range(part.start, part.stop, _CHUNK):
                own = slice(first, min(first + _CHUNK, part.stop))
                chunk = np.empty((own.stop - first, columns), dtype)
                task.data.matrix.gather(rows[own], roots[own], 1 / units, self._mean, chunk)
                sums += roots[own].astype(dtype) @ chunk
                squares += chunk.T @ chunk
            return sums, squares

        cuts = [len(rows) * k // threads for k in range(threads + 1)]
        parts = in_threads(add_up, [*map(slice, cuts, cuts[1:])], threads)
        sums, squares = (
            functools.reduce(operator.iadd, terms) for terms in zip(*parts, strict=True)
        )
        self._covariance, self._units = task.total(squares), units
        if task.fit_intercept:
            mean = task.total(sums).astype(dtype)
            self._covariance -= np.outer(mean, mean)
            self._mean = self._mean + mean * units
        self._noise = 1e-2 * columns / max(2 * columns, 2000) if sampled else 1e-13

    def prepare(self, damping: float, free: Array | None) -> None:
        """Get ready to solve with `damping` times each feature's spread added, on the free ones."""
        task = self._task
        self._intercept = self._mass + damping
        self._free = slice(None) if free is None else np.flatnonzero(free)
        spread = task.spread[self._free]
        if self._covariance is None:
            # The plain diagonal overrates frequent features, which are correlated with each other.
            share = 0.01 if task.data.is_sparse and task.l2 else 1
            self._diagonal = spread * (share * self._mass + damping) + task.l2
            self._diagonal[self._diagonal == 0] = 1
            return
        noise = self._noise
        while len(spread):
            matrix, self._diagonal = self._normalized(damping, noise, self._free)
            try:
                self._factor = cho_factor(matrix.T, True, True, False)[0]
                return
            except LinAlgError:
                if (noise := max(100 * noise, 1e-10)) > 1e6:
                    raise

    def _normalized(self, damping: float, noise: float, free: Array | slice) -> tuple[Array, Array]:
        """The block with a diagonal of ones, which single precision can hold, and its scales."""
        assert self._covariance is not None
        covariance, units = self._covariance[free][:, free], self._units[free]
        extra = (
            self._task.spread[free] * (noise * self._mass + damping) + self._task.l2
        ) / units**2
        diagonal = self._mass * np.maximum(covariance.diagonal(), 0.0, dtype=float) + extra
        diagonal[diagonal == 0] = 1
        scales = np.sqrt(self._mass / diagonal).astype(covariance.dtype)
        matrix = np.multiply(covariance, scales, order="C")
        matrix *= scales[:, None]
        np.fill_diagonal(matrix, 1)
        return matrix, units * np.sqrt(diagonal)

    def proximal_step(self, damping: float, w: Array, gradient: Array, box: Array) -> Array:
        """The move to the least of this block's quadratic plus the L1 term, within the box.

        `gradient` and the result end with the intercept's entry.
        """
        matrix, scales = self._normalized(damping, self._noise, slice(None))
        residual, z = (gradient[-1] * self._mean - gradient[:-1]) / scales, w * scales
        lower, upper = box * scales
        l1, matrix = self._task.l1 / scales, matrix.astype(np.float64, copy=False)
        _core.coordinate_descent(matrix, l1, lower, upper, 100 + 10**6 // matrix.size, residual, z)
        move = np.clip(z / scales, *box) - w
        level = -gradient[-1] / (self._mass + damping) - np.einsum("j,j", self._mean, move)
        return np.append(move, level * self._task.fit_intercept)

    def solve(self, w: Array, b: float, out: Array) -> float:
        """Write the coefficients' part into `out`, and return the intercept's."""
        right = (w - b * self._mean if b else w)[self._free]
        if self._covariance is None:
            out[self._free] = right / self._diagonal
        elif right.any():
            right = right / self._diagonal
            size = np.abs(right).max()
            (solve,) = get_blas_funcs(["trsv"], [self._factor])
            half = solve(self._factor, right / size, lower=True)
            out[self._free] = solve(self._factor, half, lower=True, trans=1) * (
                size / self._diagonal
            )
        if not self._task.fit_intercept:
            return 0.0
        return b / self._intercept - float(np.einsum("j,j", self._mean, out))
