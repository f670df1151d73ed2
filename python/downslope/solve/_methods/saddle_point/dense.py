"""A saddle-point matrix whose J is dense, and whose H is dense or diagonal, on BLAS and LAPACK.

The larger diagonal block is eliminated first if it is diagonal or definite. What is left is
factorized with pivots, unless it is definite too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.saddle_point.sparse import Parts, has_inertia

_Division: TypeAlias = Callable[[Array], Any]  # Of a vector, or of rows, by a symmetric matrix.

_SMALL_ORDER = 100  # Up to it, nothing is eliminated first: pivots are safer, and cost no time.


class DenseSaddlePoint:
    _hessian: Array | None  # Without its diagonal, and None if it has nothing else.
    _own_diagonal: Array

    def __init__(self, scales: Array, size: int) -> None:
        self._scales, self._size, self._count = scales, size, scales.size - size
        self._blocks: dict[int, _core.SparseRows] = {}
        self._jacobian: Array | None = None

    def load(self, hessians: Parts, jacobians: Parts) -> bool:
        size, columns = self._size, self._scales[: self._size]
        if self._jacobian is None or self._blocks != jacobians:  # A linear one stays the same.
            self._jacobian, self._blocks = np.zeros((self._count, size)), dict(jacobians)
            for first, part in jacobians.items():
                rows = slice(first, first + part.rows)
                part.add_to(self._jacobian[rows], self._scales[size:][rows], columns)
        self.clear_hessian()
        if all(part.is_diagonal() for part in hessians.values()):
            for part in hessians.values():
                self._own_diagonal[:size] += part.times(columns) * columns
        else:
            self._hessian = np.zeros((size, size))
            for part in hessians.values():
                part.add_to(self._hessian, columns, columns)
            self._own_diagonal[:size] = self._hessian.diagonal()
            np.fill_diagonal(self._hessian, 0)
        peaks = [
            _core.peak(part) for part in (self._own_diagonal, self._hessian) if part is not None
        ]
        self.hessian_peak = max(peaks)
        return math.isfinite(sum(peaks)) and all(part.is_finite() for part in jacobians.values())

    def clear_hessian(self) -> None:
        self._hessian = None
        self._own_diagonal = np.zeros(self._scales.size)

    def factorize(self, diagonal: Array) -> bool:
        self.diagonal = self._own_diagonal + diagonal
        first_signs, complement = self._eliminate()
        signs, self._divide_rest = _factorized(complement)
        return has_inertia(np.append(first_signs, signs), self._size)

    def _full_hessian(self) -> Array:
        matrix = np.zeros((self._size,) * 2) if self._hessian is None else self._hessian.copy()
        np.fill_diagonal(matrix, self.diagonal[: self._size])
        return matrix

    def _eliminate(self) -> tuple[Array, Array]:
        """The pivots of the block that goes first, and its Schur complement."""
        size, jacobian = self._size, self._jacobian
        assert jacobian is not None
        above, below = self.diagonal[:size], self.diagonal[size:]
        self._first, self._rest, self._coupling = slice(size), slice(size, None), jacobian
        self._divide: _Division
        if self.diagonal.size > _SMALL_ORDER:
            if self._count > size:
                self._first, self._rest, self._coupling = self._rest, self._first, jacobian.T
                self._divide = lambda rows: rows / below
                return below, self._full_hessian() - _weighted_square(jacobian.T, below)
            if self._hessian is None:
                self._divide = lambda rows: rows / above
                return above, np.diag(below) - _weighted_square(jacobian, above)
            if divide := _by_cholesky(self._full_hessian(), 1):
                self._divide = divide
                square = self._divide(jacobian) @ jacobian.T if self._count else 0
                return np.ones(size), np.diag(below) - square
        self._first, self._rest = slice(0), slice(None)
        self._coupling, self._divide = np.zeros((self.diagonal.size, 0)), np.asarray
        whole = np.diag(self.diagonal)
        whole[:size, :size] = self._full_hessian()
        whole[size:, :size], whole[:size, size:] = jacobian, jacobian.T
        return np.zeros(0), whole

    def solve(self, right_side: Array) -> Array:
        first, solution = right_side[..., self._first], np.empty(right_side.shape)
        rest = right_side[..., self._rest] - self._divide(first) @ self._coupling.T
        solution[..., self._rest] = rest = self._divide_rest(rest)
        solution[..., self._first] = self._divide(first - rest @ self._coupling)
        return solution

    def times_off_diagonal(self, vector: Array) -> Array:
        own, multipliers = vector[: self._size], vector[self._size :]
        above = multipliers @ self._jacobian
        if self._hessian is not None:
            above += self._hessian @ own
        return np.concatenate([above, self._jacobian @ own])


def _by_cholesky(matrix: Array, sign: float) -> _Division | None:
    """None unless the matrix is definite, with this sign."""
    from scipy.linalg import lapack

    factor, failure = lapack.dpotrf((matrix if sign > 0 else -matrix).T, clean=False)
    return None if failure else lambda rows: sign * lapack.dpotrs(factor, rows.T)[0].T


def _factorized(matrix: Array) -> tuple[Array, _Division]:
    """Numbers with the signs of the eigenvalues, and the solve."""
    from scipy.linalg import lapack

    if not matrix.size:
        return np.zeros(0), np.asarray
    if divide := _by_cholesky(matrix, sign := math.copysign(1, matrix[0, 0])):
        return np.full(len(matrix), sign), divide
    work = int(lapack.dsytrf_lwork(len(matrix))[0])
    factor, exchanges, _ = lapack.dsytrf(matrix.T, lwork=work)
    # Bunch and Kaufman's blocks of two have one eigenvalue of each sign.
    signs, in_blocks = factor.diagonal().copy(), np.flatnonzero(exchanges < 0)
    signs[in_blocks[::2]], signs[in_blocks[1::2]] = 1, -1
    # SciPy solves with those factors only from version 1.15.
    by_rows = functools.cache(lambda: lapack.dgetrf(matrix)[:2])
    return signs, lambda rows: lapack.dgetrs(*by_rows(), rows.T)[0].T


def _weighted_square(matrix: Array, divisors: Array) -> Array:
    """matrix·diag(divisors)⁻¹·matrixᵀ. NumPy halves the work for A·Aᵀ."""
    if np.all(divisors > 0) or np.all(divisors < 0):
        root = matrix / np.sqrt(np.abs(divisors))
        return np.asarray(np.sign(divisors[0]) * (root @ root.T))
    return np.asarray(matrix / divisors @ matrix.T)
