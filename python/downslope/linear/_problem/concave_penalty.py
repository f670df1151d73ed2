"""The minimax concave penalty, which selects as L1 does and leaves large coefficients unshrunk."""

from dataclasses import dataclass, field

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.penalty import Penalty, least_subgradients


@dataclass(frozen=True)
class MinimaxConcave(Penalty):
    """l1·|w| - w² / (2·gamma) up to |w| = gamma·l1, and constant beyond (Zhang, 2010)."""

    gamma: float = field(kw_only=True)

    name = "mcp"
    is_convex = False

    @property
    def _knot(self) -> float:
        return self.gamma * self._l1

    def _remaining(self, w: Array) -> Array:
        """The share of its first slope that it has at w."""
        return np.asarray(np.maximum(1 - np.abs(w) / self._knot, 0))

    def _kinked_value(self, w: Array, features: Array | slice) -> float:
        values = np.minimum(np.abs(w), self._knot) * (1 + self._remaining(w)) / 2
        return self._l1 * float(self._weighted(values, features).sum())

    def kernel(self, k: int, features: Array) -> _core.PenaltyTerms:
        terms = self.terms(k, features)
        return _core.PenaltyTerms(terms, _core.Profile.minimax_concave, self._knot)

    def convex_bound(self, kernel: _core.PenaltyTerms, w: Array) -> _core.PenaltyTerms:
        """Its local linear approximation (Zou and Li, 2008)."""
        terms = kernel.terms.copy()
        terms[0] *= self._remaining(w).ravel()
        return _core.PenaltyTerms(terms)

    def violations(self, w: Array, gradient: Array) -> Array:
        kinks = self.kinks * self._remaining(w)
        return least_subgradients(w, gradient + self.ridge * w, kinks, *self.box)
