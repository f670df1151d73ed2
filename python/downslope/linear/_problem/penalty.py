"""What a solver may ask of a penalty."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope._engine.sets import BuiltInSet, ConvexSet, is_box
from downslope.sets import Box

_NO_BOUNDS = Box(-math.inf, math.inf)


@dataclass(frozen=True)
class Penalty:
    """A ridge, a part with kinks at zero, and a set, for coefficients of this shape.

    The kinks belong to blocks of coefficients, which become zero together. This base gives each
    coefficient a block of its own.
    """

    shape: tuple[int, int]  # Outputs and features.
    _l1: float = 0.0
    _l2: float = 0.0
    factors: Array | None = None  # One for each feature. They multiply both parts.
    project: ConvexSet | None = None

    name: ClassVar[str]  # As a message calls it.
    is_convex: ClassVar[bool] = True
    couples_outputs: ClassVar[bool] = False
    # Whether the part with kinks is Σ kinkⱼ·|wⱼ|. Only coordinate descent takes any other.
    is_polyhedral: ClassVar[bool] = False

    # Related penalties

    def at_strength(self, alpha: float, l1_ratio: float) -> "Penalty":
        l1, l2 = alpha * l1_ratio, alpha * (1 - l1_ratio)
        if l1 and not self.is_polyhedral:
            return dataclasses.replace(self, _l1=l1, _l2=l2)
        return ElasticNet(self.shape, l1, l2, self.factors, self.project)

    def of_output(self, k: int) -> "Penalty":
        project = self.project and Box(*(bound[k] for bound in self.box))
        return dataclasses.replace(self, shape=(1, self.shape[1]), project=project)

    # Its parts

    @property
    def ridge(self) -> Array:
        """The curvature that it gives each feature."""
        return self._by_feature(self._l2)

    @property
    def has_ridge(self) -> bool:
        return self._l2 > 0

    @property
    def least_ridge(self) -> float:
        return self._l2 if self.factors is None else self._l2 * float(self.factors.min())

    @property
    def kinks(self) -> Array:
        """For each feature, the slope with which the penalty rises when its block leaves zero."""
        return self._by_feature(self._l1)

    @property
    def threshold(self) -> float:
        """A block leaves zero when its entry point is above this. It is 0 without kinks."""
        return self._l1

    @property
    def is_smooth(self) -> bool:
        return self._l1 == 0 and self.project is None

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all features alike."""
        return self.factors is None and self.project is None

    @property
    def is_separable(self) -> bool:
        """Whether its set is."""
        return self.project is None or is_box(self.project)

    def _by_feature(self, strength: float) -> Array:
        return np.full(self.shape[1], strength) if self.factors is None else strength * self.factors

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

    # Its value

    def value(self, w: Array, features: Array | slice = slice(None)) -> float:
        """For the coefficients of these features, if all others are zero."""
        kinked = self._kinked_value(w, features) if self._l1 else 0.0
        return self.ridge_value(w, features) + kinked

    def ridge_value(self, w: Array, features: Array | slice = slice(None)) -> float:
        if not self._l2:
            return 0.0
        return self._l2 / 2 * _core.dot(self._weighted(w, features), w.ravel("K"))

    def _weighted(self, w: Array, features: Array | slice) -> Array:
        if self.factors is None:
            return w.ravel("K")
        return np.asarray(np.multiply(w, self.factors[features], out=np.empty_like(w))).ravel("K")

    def _kinked_value(self, w: Array, features: Array | slice) -> float:
        raise NotImplementedError

    # Its blocks

    def blocks_of(self, features: Array) -> Array:
        """Those that hold these distinct features, each once."""
        return features

    def features_of(self, blocks: Array) -> Array:
        """Block after block."""
        return blocks

    def entry_points(self, gradient: Array, *, unbounded: bool = False) -> Array:
        """For each block, the `threshold` below which this gradient would move it away from zero.

        It has a row for each output, or one for all if the penalty couples them, and is 0 where
        unpenalized. With `unbounded`, only moves count that no bound would stop.
        """
        sizes = np.abs(gradient)
        if self.project is not None:
            room = np.where(gradient > 0, -self.box[0], self.box[1])
            sizes *= room == math.inf if unbounded else room > 0
        if self.factors is not None:
            sizes /= np.where(self.factors > 0, self.factors, math.inf)
        return np.asarray(sizes)

    # Its proximal step, which the kernels take

    def terms(self, k: int, features: Array) -> Array:
        """Four rows for these features of output k: kinks, ridge, and lower and upper bounds."""
        terms = np.empty((4, len(features)))
        terms.T[:] = self._l1, self._l2, -math.inf, math.inf
        if self.factors is not None:
            terms[:2] *= self.factors[features]
        if self.project is not None:
            terms[2:] = [bound[k, features] for bound in self.box]
        return terms

    def kernel(self, k: int, features: Array) -> _core.PenaltyTerms:
        """For coordinate descent on these `features_of` some blocks."""
        return _core.PenaltyTerms(self.terms(k, features))

    def convex_bound(self, kernel: _core.PenaltyTerms, w: Array) -> _core.PenaltyTerms:
        """A convex penalty that has the kernel's slopes at w, and elsewhere rises no less."""
        return kernel

    def violations(self, w: Array, gradient: Array) -> Array:
        """The sizes of the objective's least subgradient, given the loss's gradient."""
        return least_subgradients(w, gradient + self.ridge * w, self.kinks, *self.box)

    # Its dual bound, if it is convex

    def dual_scales(self, gradient: Array) -> list[float]:
        """Factors for the dual variables at which the conjugate is finite, and may be least."""
        if not self._l1:
            return [1.0]
        is_plain = self.is_polyhedral and self.is_uniform
        sizes = gradient if is_plain else self.entry_points(gradient, unbounded=True)
        scale = self._l1 / max(_core.peak(sizes.ravel("K")), self._l1)
        return [scale, 1.0] if self._l2 and scale < 1 else [scale]

    def conjugate(self, gradient: Array, scale: float) -> float:
        """The largest -scale·gradient·w - penalty(w), at one of `dual_scales`.

        The gradient counts as zero for unpenalized features. The caller must have made it so.
        """
        if self.project is None and (scale < 1 or self._l2 == 0):
            return 0.0
        return self._conjugate(gradient, scale)

    def _conjugate(self, gradient: Array, scale: float) -> float:
        raise NotImplementedError

    # For minibatches, if it is polyhedral

    def flow(self, weight: float = 1.0) -> tuple[float, float]:
        """The rates at which a coefficient with a factor of 1 shrinks, and decays."""
        return weight * self._l1, weight * self._l2


class ElasticNet(Penalty):
    """Σ factorⱼ·(l1·|wⱼ| + ½·l2·wⱼ²) (Zou and Hastie, 2005)."""

    name = "the elastic net"
    is_polyhedral = True

    def _kinked_value(self, w: Array, features: Array | slice) -> float:
        return self._l1 * _core.l1_norm(self._weighted(w, features))

    def _conjugate(self, gradient: Array, scale: float) -> float:
        if self.is_smooth and self.factors is None:
            flat = gradient.ravel("K")
            return _core.dot(flat, flat) / self._l2 / 2
        moved = self.entry_points(gradient) > self._l1 / scale
        if self.project is not None:
            moved |= (self.box[0] > 0) | (self.box[1] < 0)
        places = np.nonzero(moved)
        slope, (lower, upper) = scale * gradient[places], (bound[places] for bound in self.box)
        factors = 1.0 if self.factors is None else self.factors[places[1]]
        l1, l2 = self._l1 * factors, self._l2 * factors
        push = np.clip(slope, -l1, l1) - slope
        w = np.clip(np.divide(push, l2, out=np.zeros_like(push), where=push != 0), lower, upper)
        w = np.where(np.isfinite(w), w, np.clip(0, lower, upper))  # The push was rounding error.
        return -float(np.sum(w * (slope + l2 / 2 * w) + l1 * np.abs(w)))


def least_subgradients(w: Array, slopes: Array, kinks: Array, lower: Array, upper: Array) -> Array:
    """Their sizes, for a function with these slopes plus Σ kinkⱼ·|wⱼ|, within the bounds."""
    rising = np.where(w < upper, np.where(w < 0, kinks, -kinks) - slopes, 0)
    falling = np.where(w > lower, np.where(w > 0, kinks, -kinks) + slopes, 0)
    return np.asarray(np.maximum(np.maximum(rising, falling), 0))
