"""Weighted first and second moments of the features."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from downslope._engine.checks import Array

TINY = 1e-300  # Stands in for a divisor of zero, where the dividend is zero too.
_SUMMATION_ERROR = 1e-11  # Of weights that add up to 1, over a billion rows.
# A target is far at this many times the distance from the median within which that share of the
# targets lie, leaving out those that equal it.
_FAR, _MOST_TARGETS, _SAMPLED_TARGETS = 100, 0.9, 1000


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


def winsorized(values: Array, weights: Array, total: Callable[[Any], Any]) -> Array:
    """With far outliers moved in, in each column. `total` adds up over the ranks."""
    if values.ndim == 2:
        return np.column_stack([winsorized(own, weights, total) for own in values.T])
    sample = values[weights > 0]
    sample, figures = np.sort(sample[:: 1 + len(sample) // _SAMPLED_TARGETS]), np.zeros(3)
    if len(sample):
        distances = np.sort(np.abs(sample - (median := sample[len(sample) // 2])))
        if len(distances := distances[distances > 0]):
            figures[:] = median, distances[int(_MOST_TARGETS * (len(distances) - 1))], 1
    median, distance, ranks = total(figures).tolist()
    if not ranks:
        return values
    return values.clip((median - _FAR * distance) / ranks, (median + _FAR * distance) / ranks)
