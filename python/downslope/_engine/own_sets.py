"""Projection onto a user's own set, inside a step."""

from collections.abc import Callable

import numpy as np

from downslope._engine.checks import Array, real_array
from downslope._engine.sets import ConvexSet

_MOST_ROUNDS = 20


def nearest_point(own_set: ConvexSet, x: Array) -> Array:
    """Call a user's `project` on a copy of x, and check what comes back."""
    result = real_array("what project returned", own_set.project(np.array(x)))
    if result.shape != x.shape:
        raise ValueError(f"project returned shape {result.shape} for an array of shape {x.shape}")
    return result.astype(x.dtype)


class OwnProjection:
    """Replaces `proposal` by its projection: Euclidean, or in `metric` for an adaptive rule.

    The set offers the Euclidean projection alone, so the one in the metric, the least
    Σ (x - proposal)² / metric over the set, is approached by projected gradient steps. They start
    from the old weights unless a better point is at hand. However few of them run, the step is then
    a descent step, and the optimizer comes to rest only at the constrained optimum.
    """

    def __init__(
        self,
        own_set: ConvexSet,
        proposal: Array,
        metric: Array | None,
        old_weights: Callable[[], Array],
    ) -> None:
        self._set, self._proposal, self._metric = own_set, proposal, metric
        self._old_weights = old_weights

    def __call__(self) -> None:
        target = self._proposal
        x = nearest_point(self._set, target)
        if self._metric is not None and not np.array_equal(x, target):
            x = self._refine(x, self._metric.min() / self._metric)
        target[...] = x

    def _refine(self, x: Array, stiffness: Array) -> Array:
        target = self._proposal

        def descend(point: Array) -> Array:
            return nearest_point(self._set, point - stiffness * (point - target))

        def distance(point: Array) -> float:
            return float(np.sum(stiffness * np.square(point - target), dtype=np.float64))

        previous, x = x, descend(x)
        if np.array_equal(x, previous):  # As for any set that bounds each entry alone.
            return x
        x = min(x, descend(self._old_weights()), key=distance)
        for _ in range(_MOST_ROUNDS):
            previous, x = x, descend(x)
            if np.array_equal(x, previous):
                break
        return x
