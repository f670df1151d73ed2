"""Weighted first and second moments of the features."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.data import Data
from downslope.linear._threads import in_threads

TINY = 1e-300  # Stands in for a divisor of zero, where the dividend is zero too.
_SUMMATION_ERROR = 1e-11  # Of weights that add up to 1, over a billion rows.
_ROWS_AT_ONCE = 1024  # A copy of this many stays in the cache, and is enough for BLAS's full speed.


class Moments(NamedTuple):
    """Weighted moments of each feature."""

    presence: Array  # The share of the rows in which it is not zero.
    mean: Array
    variance: Array

    @classmethod
    def from_sums(cls, sums: Array, shift: Array) -> "Moments":
        """From Σ weight · (1, v, v²) over the entries that are not zero, with v = x - shift."""
        presence, linear, square = sums
        presence = np.where(presence > 1 - _SUMMATION_ERROR, 1, presence)
        offset = linear - shift * (1 - presence)
        mean = shift + offset
        variance = square - offset * (2 * linear - offset * presence) + (1 - presence) * mean**2
        return cls(presence, mean, np.maximum(variance, 0))

    def sums(self) -> Array:
        """The inverse of `from_sums`, with the mean as the shift."""
        absent = 1 - self.presence
        return np.array([self.presence, absent * self.mean, self.variance - absent * self.mean**2])

    def entry_squares(self, means: Array) -> Array:
        """The mean square of each feature's entries where it has any, less these means."""
        squares = self.variance + (self.mean - means) ** 2
        return np.asarray(squares / np.maximum(self.presence, TINY))

    def centre(self) -> tuple[Array, Array]:
        """The means to subtract, and the features that have one.

        A mean matters when it exceeds the deviation. Such a feature is in over half of the rows,
        so centring it costs a sparse matrix little.
        """
        centred = self.mean**2 > self.variance
        return np.where(centred, self.mean, 0), np.flatnonzero(centred)


def cross_products(
    data: Data,
    rows: Array,
    weights: Array,
    means: Array,
    scales: Array,
    others: Array,
    dtype: Any,
    threads: int,
) -> tuple[Array, Array]:
    """Σ weightᵢ·zᵢ·zᵢᵀ and Σ weightᵢ·othersᵢ·zᵢᵀ over these rows, for z = scales · (x - means).

    `weights` and `others` have an entry for each of `rows`. Call it with BLAS on one thread.
    """
    roots = np.sqrt(weights)
    others = (others * roots[:, None]).astype(dtype)

    def add_up(part: slice) -> tuple[Array, Array]:
        squares = np.zeros((data.columns, data.columns), dtype)
        mixed = np.zeros((others.shape[1], data.columns))
        for first in range(part.start, part.stop, _ROWS_AT_ONCE):
            own = slice(first, min(first + _ROWS_AT_ONCE, part.stop))
            chunk = data.standardized_rows(rows[own], roots[own], scales, means, dtype)
            mixed += others[own].T @ chunk
            squares += chunk.T @ chunk
        return squares, mixed

    cuts = [len(rows) * k // threads for k in range(threads + 1)]
    parts = in_threads(add_up, [*map(slice, cuts, cuts[1:])], threads)
    squares, mixed = (functools.reduce(operator.iadd, terms) for terms in zip(*parts, strict=True))
    return squares, mixed
