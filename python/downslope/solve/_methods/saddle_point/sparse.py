"""A sparse saddle-point matrix, which QDLDL orders and factorizes as L·D·Lᵀ.

It does not pivot, so the diagonal must keep the pivots away from zero.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array

Parts: TypeAlias = Mapping[int, _core.SparseRows]


def has_inertia(pivots: Array, positive: int) -> bool:
    """Whether so many are positive, and all others negative."""
    is_right = np.count_nonzero(pivots > 0) == positive
    return bool(is_right and np.count_nonzero(pivots < 0) == pivots.size - positive)


class SparseSaddlePoint:
    """It keeps the union of all the patterns that it has seen, so it seldom needs a new order."""

    def __init__(self, scales: Array, size: int) -> None:
        self._scales, self._size, self._order = scales, size, scales.size
        self._keys = np.zeros(0, np.int64)  # For each entry of the triangle: column·order + row.
        self._places: dict[tuple[bool, int], tuple[_core.SparseRows, Array]] = {}
        self._solver: Any = None

    def load(self, hessians: Parts, jacobians: Parts) -> bool:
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
        vars(self).pop("_triangle", None)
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
        self._keys, self._solver = keys, None

    def clear_hessian(self) -> None:
        """H is zero until the next `load`, and keeps its pattern."""
        self._upper.data[: self._upper.indptr[self._size]] = self._own_diagonal[: self._size] = 0

    def factorize(self, diagonal: Array) -> bool:
        import qdldl

        self.diagonal = self._upper.data[self._diagonal] = self._own_diagonal + diagonal
        if self._solver is not None:
            self._solver.update(self._upper, upper=True)  # A pivot of zero ends it, and stays.
        else:
            try:
                self._solver = qdldl.Solver(self._upper, upper=True)
            except RuntimeError as error:
                if "not quasi-definite" not in str(error):
                    raise
                return False
        return has_inertia(self._solver.factors()[1], self._size)

    def solve(self, right_side: Array) -> Any:
        if right_side.ndim == 1:
            return self._solver.solve(right_side)
        return np.array([self._solver.solve(row) for row in right_side])

    @functools.cached_property
    def _triangle(self) -> _core.SparseRows:
        """The lower one, without the diagonal, whose entries may be huge."""
        upper, entries = self._upper, self._upper.data.copy()
        entries[self._diagonal] = 0
        return _core.SparseRows(self._order, upper.indptr, upper.indices, entries)

    def times_off_diagonal(self, vector: Array) -> Array:
        return np.asarray(self._triangle.times(vector) + self._triangle.transposed_times(vector))
