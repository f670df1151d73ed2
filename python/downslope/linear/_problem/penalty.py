"""The penalty on the coefficients, with the set that they must lie in."""

import math
from dataclasses import dataclass

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope._engine.sets import BuiltInSet, ConvexSet, is_box
from downslope.sets import Box

_NO_BOUNDS = Box(-math.inf, math.inf)


@dataclass(frozen=True)
class Penalty:
    """Σ factorⱼ·(l1·|wⱼ| + ½·l2·wⱼ²) for coefficients w of this shape, which lie in `project`."""

    shape: tuple[int, int]  # Outputs and features.
    l1: float
    l2: float
    factors: Array | None = None  # One for each feature.
    project: ConvexSet | None = None

    def at_strength(self, alpha: float, l1_ratio: float) -> "Penalty":
        return Penalty(
            self.shape, alpha * l1_ratio, alpha * (1 - l1_ratio), self.factors, self.project
        )

    def of_output(self, k: int) -> "Penalty":
        project = self.project and Box(*(bound[k] for bound in self.box))
        return Penalty((1, self.shape[1]), self.l1, self.l2, self.factors, project)

    def by_feature(self, strength: float) -> Array:
        """`l1` or `l2` times each feature's factor."""
        return np.full(self.shape[1], strength) if self.factors is None else strength * self.factors

    @property
    def is_smooth(self) -> bool:
        return self.l1 == 0 and self.project is None

    @property
    def is_separable(self) -> bool:
        return self.project is None or is_box(self.project)

    @property
    def weakest_l2(self) -> float:
        return self.l2 if self.factors is None else self.l2 * float(self.factors.min())

    @lazy
    def unpenalized(self) -> Array:
        """The features whose factor is zero."""
        return np.zeros(0, np.int64) if self.factors is None else np.flatnonzero(self.factors == 0)

    @lazy
    def set_shape(self) -> tuple[int, ...]:
        """How the set sees the coefficients. One output is a vector, if that fits."""
        if self.shape[0] == 1 and isinstance(self.project, BuiltInSet):
            try:
                self.project._fit(np.empty(self.shape[1:]))
            except ValueError:
                return self.shape
        return self.shape[1:] if self.shape[0] == 1 else self.shape

    @lazy
    def box(self) -> tuple[Array, Array]:
        """The lower and upper bounds, of the coefficients' shape. Infinite without a box."""
        box = self.project if isinstance(self.project, Box) else _NO_BOUNDS
        box._fit(np.empty(self.set_shape))
        return np.broadcast_to(box.lower, self.shape), np.broadcast_to(box.upper, self.shape)

    def terms(self, k: int, features: Array) -> Array:
        """Four rows for these coefficients of output k: l1, l2, and the lower and upper bounds."""
        terms = np.empty((4, len(features)))
        terms.T[:] = self.l1, self.l2, -math.inf, math.inf
        if self.factors is not None:
            terms[:2] *= self.factors[features]
        if self.project is not None:
            terms[2:] = [bound[k, features] for bound in self.box]
        return terms

    def value(self, w: Array, features: Array | slice = slice(None), *, l1: bool = True) -> float:
        """For the coefficients of these features, if all others are zero."""
        flat = weighted = w.ravel("K")
        if self.factors is not None:
            weighted = np.multiply(w, self.factors[features], out=np.empty_like(w)).ravel("K")
        smooth = self.l2 / 2 * _core.dot(weighted, flat) if self.l2 else 0.0
        return smooth + (self.l1 * _core.l1_norm(weighted) if self.l1 and l1 else 0.0)

    def l2_gradient(self, w: Array) -> Array:
        return self.l2 * w if self.factors is None else self.by_feature(self.l2) * w

    def entry_points(self, gradient: Array, *, unbounded: bool = False) -> Array:
        """For each coefficient, the `l1` below which this gradient would move it away from zero.

        With `unbounded`, only moves count that no bound would stop. It is 0 where unpenalized.
        """
        sizes = np.abs(gradient)
        if self.project is not None:
            room = np.where(gradient > 0, -self.box[0], self.box[1])
            sizes *= room == math.inf if unbounded else room > 0
        if self.factors is not None:
            sizes /= np.where(self.factors > 0, self.factors, math.inf)
        return np.asarray(sizes)

    def dual_scales(self, gradient: Array) -> list[float]:
        """Factors for the dual variables at which the conjugate is finite, and may be least."""
        if not self.l1:
            return [1.0]
        is_plain = self.project is None and self.factors is None
        sizes = gradient if is_plain else self.entry_points(gradient, unbounded=True)
        scale = self.l1 / max(_core.peak(sizes.ravel("K")), self.l1)
        return [scale, 1.0] if self.l2 and scale < 1 else [scale]

    def conjugate(self, gradient: Array, scale: float) -> float:
        """The largest -scale·gradient·w - penalty(w), at one of `dual_scales`.

        The gradient counts as zero for unpenalized features. The caller must have made it so.
        """
        if self.project is None and (scale < 1 or self.l2 == 0):
            return 0.0
        if self.is_smooth and self.factors is None:
            flat = gradient.ravel("K")
            return _core.dot(flat, flat) / self.l2 / 2
        moved = self.entry_points(gradient) > self.l1 / scale
        if self.project is not None:
            moved |= (self.box[0] > 0) | (self.box[1] < 0)
        places = np.nonzero(moved)
        slope, (lower, upper) = scale * gradient[places], (bound[places] for bound in self.box)
        factors = 1.0 if self.factors is None else self.factors[places[1]]
        l1, l2 = self.l1 * factors, self.l2 * factors
        push = np.clip(slope, -l1, l1) - slope
        w = np.clip(np.divide(push, l2, out=np.zeros_like(push), where=push != 0), lower, upper)
        w = np.where(np.isfinite(w), w, np.clip(0, lower, upper))  # The push was rounding error.
        return -float(np.sum(w * (slope + l2 / 2 * w) + l1 * np.abs(w)))
