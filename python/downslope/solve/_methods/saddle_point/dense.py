"""A saddle-point matrix whose J is dense, and whose H is dense or diagonal, on BLAS and LAPACK.

The larger diagonal block is eliminated first if it is diagonal or definite. What is left goes to
Bunch and Kaufman's factorization, which pivots.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.saddle_point.sparse import Parts

_SMALL_ORDER = 100  # Up to it, nothing is eliminated first: pivots are safer, and cost no time.


class DenseSaddlePoint:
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
            self._hessian = np.zeros((size, size))  # Without its diagonal.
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
        self._hessian: Array | None = None
        self._own_diagonal = np.zeros(self._scales.size)

    def factorize(self, diagonal: Array) -> bool:
        from scipy.linalg import lapack

        self.diagonal = self._own_diagonal + diagonal
        signs, complement = self._eliminate()
        if complement.size:
            work = int(lapack.dsytrf_lwork(len(complement))[0])
            *self._factors, _ = lapack.dsytrf(complement.T, lwork=work, overwrite_a=True)
            # Bunch and Kaufman's blocks of two have one eigenvalue of each sign.
            pivots, in_blocks = (
                self._factors[0].diagonal().copy(),
                np.flatnonzero(self._factors[1] < 0),
            )
            pivots[in_blocks[::2]], pivots[in_blocks[1::2]] = 1, -1
            signs = np.append(signs, pivots)
        return (np.count_nonzero(signs > 0), np.count_nonzero(signs < 0)) == (
            self._size,
            self._count,
        )

    def _full_hessian(self) -> Array:
        matrix = np.zeros((self._size,) * 2) if self._hessian is None else self._hessian.copy()
        np.fill_diagonal(matrix, self.diagonal[: self._size])
        return matrix

    def _eliminate(self) -> tuple[Array, Array]:
        """The pivots of the block that goes first, and its Schur complement."""
        from scipy.linalg import lapack

        size, jacobian = self._size, self._jacobian
        assert jacobian is not None
        above, below = self.diagonal[:size], self.diagonal[size:]
        self._first, self._rest, self._coupling = slice(size), slice(size, None), jacobian
        self._divide: Callable[[Array], Any]
        if self.diagonal.size > _SMALL_ORDER:
            if self._count > size:
                self._first, self._rest, self._coupling = self._rest, self._first, jacobian.T
                self._divide = below.__rtruediv__
                return below, self._full_hessian() - _weighted_square(jacobian.T, below)
            if self._hessian is None:
                self._divide = above.__rtruediv__
                return above, np.diag(below) - _weighted_square(jacobian, above)
            factor, failure = lapack.dpotrf(self._full_hessian().T, clean=False, overwrite_a=True)
            if not failure:
                self._divide = lambda rows: lapack.dpotrs(factor, rows.T)[0].T
                square = self._divide(jacobian) @ jacobian.T if self._count else 0
                return np.ones(size), np.diag(below) - square
        self._first, self._rest = slice(0), slice(None)
        self._coupling, self._divide = np.zeros((self.diagonal.size, 0)), np.asarray
        whole = np.diag(self.diagonal)
        whole[:size, :size], whole[size:, :size] = self._full_hessian(), jacobian
        return np.zeros(0), whole

    def solve(self, right_side: Array) -> Array:
        from scipy.linalg import lapack

        first, solution = right_side[..., self._first], np.empty(right_side.shape)
        rest = right_side[..., self._rest] - self._divide(first) @ self._coupling.T
        if rest.size:
            solution[..., self._rest] = rest = lapack.dsytrs(*self._factors, rest.T)[0].T
        solution[..., self._first] = self._divide(first - rest @ self._coupling)
        return solution

    def times_off_diagonal(self, vector: Array) -> Array:
        own, multipliers = vector[: self._size], vector[self._size :]
        above = multipliers @ self._jacobian
        if self._hessian is not None:
            above += self._hessian @ own
        return np.concatenate([above, self._jacobian @ own])


def _weighted_square(matrix: Array, divisors: Array) -> Array:
    """matrix·diag(divisors)⁻¹·matrixᵀ. NumPy halves the work for a product with its own transpose."""
    if np.all(divisors > 0) or np.all(divisors < 0):
        root = matrix / np.sqrt(np.abs(divisors))
        return np.asarray(np.sign(divisors[0]) * (root @ root.T))
    return np.asarray(matrix / divisors @ matrix.T)
