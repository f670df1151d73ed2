"""Penalties on the norms of blocks, whose coefficients become zero together. They take no set."""

from dataclasses import dataclass, field

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.moments import TINY
from downslope.linear._problem.penalty import ElasticNet, Penalty


class Groups:
    """A partition of the features, from the number of each one's group. No number is skipped."""

    def __init__(self, numbers: Array) -> None:
        self.numbers, self.sizes = numbers, np.bincount(numbers)
        self._order = np.argsort(numbers, kind="stable")
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.firsts = self._order[self._starts]  # One feature of each.

    def members(self, groups: Array) -> Array:
        sizes = self.sizes[groups]
        shifts = np.repeat(self._starts[groups] - (np.cumsum(sizes) - sizes), sizes)
        return np.asarray(self._order[shifts + np.arange(len(shifts))])


class _OnNorms(Penalty):
    """l1·Σ weight·‖block‖ + ½·l2·‖w‖², where a block has one factor for both."""

    def _norms(self, w: Array) -> Array:
        """Laid out as `entry_points`."""
        raise NotImplementedError

    def _of_features(self, by_block: Array) -> Array:
        raise NotImplementedError

    def _weights(self) -> tuple[Array | float, Array | float]:
        """Each block's, in the part with kinks and in the ridge."""
        raise NotImplementedError

    def entry_points(self, gradient: Array, *, unbounded: bool = False) -> Array:
        weights = self._weights()[0]
        return np.asarray(self._norms(gradient) / np.where(weights > 0, weights, np.inf))

    def violations(self, w: Array, gradient: Array) -> Array:
        slopes, norms = gradient + self.ridge * w, self._of_features(self._norms(w))
        pulls = np.maximum(self._of_features(self._norms(slopes)), TINY)
        at_zero = slopes * np.maximum(1 - self.kinks / pulls, 0)
        least = np.where(norms > 0, slopes + self.kinks * w / (norms + TINY), at_zero)
        return np.asarray(np.abs(least))

    def _conjugate(self, gradient: Array, scale: float) -> float:
        weights, factors = self._weights()
        excess = weights * np.maximum(scale * self.entry_points(gradient) - self._l1, 0)
        return float(np.sum(excess**2 / np.maximum(factors, TINY))) / self._l2 / 2


@dataclass(frozen=True)
class GroupLasso(_OnNorms):
    """A block is a group of features in one output, and its weight is the root of its size.

    From Yuan and Lin (2006).
    """

    groups: Groups = field(kw_only=True)

    name = "groups"

    @property
    def kinks(self) -> Array:
        return self._l1 * self._of_features(np.asarray(self._weights()[0]))

    def _norms(self, w: Array, features: Array | slice = slice(None)) -> Array:
        numbers, count = self.groups.numbers[features], len(self.groups.sizes)
        squares = [np.bincount(numbers, own * own, count) for own in np.atleast_2d(w)]
        return np.asarray(np.sqrt(squares))

    def _of_features(self, by_block: Array) -> Array:
        return by_block[..., self.groups.numbers]

    def _weights(self) -> tuple[Array | float, Array | float]:
        factors = 1.0 if self.factors is None else self.factors[self.groups.firsts]
        return factors * np.sqrt(self.groups.sizes), factors

    def _kinked_value(self, w: Array, features: Array | slice) -> float:
        return self._l1 * float(np.sum(self._norms(w, features) * self._weights()[0]))

    def blocks_of(self, features: Array) -> Array:
        return np.unique(self.groups.numbers[features])

    def features_of(self, blocks: Array) -> Array:
        return self.groups.members(blocks)

    def kernel(self, k: int, features: Array) -> _core.PenaltyTerms:
        terms, numbers = self.terms(k, features), self.groups.numbers[features]
        terms[0] *= np.sqrt(self.groups.sizes[numbers])
        starts = np.append(np.flatnonzero(np.diff(numbers, prepend=-1)), len(features))
        return _core.PenaltyTerms(terms, starts=starts)


class MultiTask(_OnNorms):
    """A block is one feature in all outputs (Obozinski, Taskar and Jordan, 2006). For squares."""

    name = "the multi-task penalty"
    couples_outputs = True

    def of_output(self, k: int) -> Penalty:
        """As it is while the other outputs are zero."""
        return ElasticNet((1, self.shape[1]), self._l1, self._l2, self.factors)

    def _norms(self, w: Array) -> Array:
        return np.asarray(np.sqrt(np.einsum("kj,kj->j", w, w))[None])

    def _of_features(self, by_block: Array) -> Array:
        return by_block

    def _weights(self) -> tuple[Array | float, Array | float]:
        return (1.0, 1.0) if self.factors is None else (self.factors, self.factors)

    def _kinked_value(self, w: Array, features: Array | slice) -> float:
        return self._l1 * float(self._weighted(self._norms(w), features).sum())

    def kernel(self, k: int, features: Array) -> _core.PenaltyTerms:
        return _core.PenaltyTerms(self.terms(k, features), starts=np.arange(len(features) + 1))
