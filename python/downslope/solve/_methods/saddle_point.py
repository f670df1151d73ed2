"""The matrix [[H, Jᵀ], [J, 0]] plus a diagonal, and its factorization as L·D·Lᵀ.

QDLDL orders and factorizes a sparse one. It does not pivot, so the diagonal must keep the pivots
away from zero. LAPACK factorizes one that is mostly full, many times as fast.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array

# From this share of the triangle on, the factor is all but full.
_DENSE_SHARE = 0.25


class SaddlePointMatrix:
    """It keeps the union of all the patterns that it has seen, so it seldom needs a new order."""

    def __init__(self, scales: Array, size: int) -> None:
        """The first `size` rows are those of H. Each row and column is multiplied by its scale."""
        self._scales, self._size, self._order = scales, size, scales.size
        self._keys = np.zeros(0, np.int64)  # For each entry of the triangle: column·order + row.
        self._places: dict[tuple[bool, int], tuple[_core.SparseRows, Array]] = {}
        self._factors: Any = None

    def load(
        self, hessians: Mapping[int, _core.SparseRows], jacobians: Mapping[int, _core.SparseRows]
    ) -> bool:
        """H is the sum of `hessians`, and `jacobians` are J's blocks by their first rows.

        Returns whether all entries are finite.
        """
        parts = {(False, key): part for key, part in hessians.items()}
        parts.update({(True, first): part for first, part in jacobians.items()})
        new = {
            key: self._keys_of(part, *key)
            for key, part in parts.items()
            if not (key in self._places and part.has_pattern_of(self._places[key][0]))
        }
        if new or not self._keys.size:
            self._make_room(list(new.values()))
            self._places.update({k: (parts[k], self._keys.searchsorted(new[k])) for k in new})
        entries = np.zeros(self._keys.size)
        for key, part in parts.items():
            part.scatter(self._places[key][1], entries)
        entries *= self._weights
        self._upper.data, self._own_diagonal = entries, entries[self._diagonal]
        self.hessian_peak = _core.peak(entries[: self._upper.indptr[self._size]])
        return math.isfinite(_core.peak(entries))

    def _keys_of(self, part: _core.SparseRows, is_jacobian: bool, first: int) -> Array:
        rows, columns = part.coordinates()
        if is_jacobian:
            return np.asarray((rows + (self._size + first)) * self._order + columns)
        return np.asarray(np.maximum(rows, columns) * self._order + np.minimum(rows, columns))

    def _make_room(self, new: list[Array]) -> None:
        from scipy.sparse import csc_matrix

        order, old = self._order, self._keys
        keys = np.concatenate([old if old.size else np.arange(order) * (order + 1), *new])
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        if keys.size == old.size:
            return
        moved = keys.searchsorted(old)
        self._places = {key: (part, moved[at]) for key, (part, at) in self._places.items()}
        columns, rows = np.divmod(keys, order)
        self._diagonal = np.flatnonzero(rows == columns)
        self._weights = self._scales[rows] * self._scales[columns]
        # Both of H's triangles are added to the one here.
        self._weights[(columns < self._size) & (rows < columns)] /= 2
        starts = np.append(0, self._diagonal + 1)
        self._upper = csc_matrix((self._weights, rows, starts), shape=(order, order))
        self._keys = keys
        is_full = keys.size >= _DENSE_SHARE * order * order / 2
        self._factors = _DenseFactors() if is_full else _SparseFactors()

    def clear_hessian(self) -> None:
        """H is zero until the next `load`, and keeps its pattern."""
        self._upper.data[: self._upper.indptr[self._size]] = self._own_diagonal[: self._size] = 0

    def factorize(self, diagonal: Array) -> bool:
        """Returns whether there are as many positive eigenvalues as H has rows, and no zero one."""
        self.diagonal = self._upper.data[self._diagonal] = self._own_diagonal + diagonal
        vars(self).pop("_triangle", None)
        pivots = self._factors.factorize(self._upper)
        counts = np.count_nonzero(pivots > 0), np.count_nonzero(pivots < 0)
        return counts == (self._size, self._order - self._size)

    def solve(self, right_side: Array) -> Array:
        solution: Array = self._factors.solve(right_side)
        return solution

    @functools.cached_property
    def _triangle(self) -> _core.SparseRows:
        """The lower one, without the diagonal, whose entries may be huge."""
        upper, entries = self._upper, self._upper.data.copy()
        entries[self._diagonal] = 0
        return _core.SparseRows(self._order, upper.indptr, upper.indices, entries)

    def times_off_diagonal(self, vector: Array) -> Array:
        return np.asarray(self._triangle.times(vector) + self._triangle.transposed_times(vector))


class _SparseFactors:
    _solver: Any = None

    def factorize(self, upper: Any) -> Array:
        """Numbers with the signs of the eigenvalues. A pivot of zero ends the work."""
        import qdldl

        if self._solver is not None:
            self._solver.update(upper, upper=True)
        else:
            try:
                self._solver = qdldl.Solver(upper, upper=True)
            except RuntimeError as error:
                if "not quasi-definite" not in str(error):
                    raise
                return np.zeros(1)
        pivots: Array = self._solver.factors()[1]
        return pivots

    def solve(self, right_side: Array) -> Any:
        return self._solver.solve(right_side)


class _DenseFactors:
    def factorize(self, upper: Any) -> Array:
        from scipy.linalg import lapack

        work = int(lapack.dsytrf_lwork(upper.shape[0])[0])
        self._factors, self._exchanges, _ = lapack.dsytrf(
            upper.toarray("F"), lwork=work, overwrite_a=True
        )
        # Bunch and Kaufman's blocks of two have one eigenvalue of each sign.
        pivots, in_blocks = self._factors.diagonal().copy(), np.flatnonzero(self._exchanges < 0)
        pivots[in_blocks[::2]], pivots[in_blocks[1::2]] = 1, -1
        return np.asarray(pivots)

    def solve(self, right_side: Array) -> Any:
        from scipy.linalg import lapack

        return lapack.dsytrs(self._factors, self._exchanges, right_side)[0]
