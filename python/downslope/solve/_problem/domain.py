"""The part of a problem that is not smooth: the set, and the `l1` term."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, number
from downslope._engine.own_sets import nearest_point
from downslope._engine.sets import ConvexSet, check_set, is_box
from downslope.optimizers import SGD
from downslope.sets import Box, Simplex

LONGEST_LENGTH = 1e300  # Of a step along a gradient, so that doubling it does not overflow.
# The gradient mapping's step, as a share of x. A shorter one would be lost in the rounding of the
# projection, and a longer one would feel parts of the set that are far away.
_MAPPING_STEP = 0.01


class Domain:
    """Works on flat float64 vectors, which the set sees in the caller's shape."""

    l1_factors: Array | None = None  # They multiply `l1`, entry by entry.

    def __init__(self, shape: tuple[int, ...], project: ConvexSet | None, l1: float) -> None:
        self.shape, self.project, self.l1 = shape, project, number("l1", l1, at_least=0)
        self.size, self.plain = math.prod(shape), project is None and self.l1 == 0
        self.separable = project is None or is_box(project)
        # Bounds on each entry, that the set implies.
        self.lower: Array | None = None
        self.upper: Array | None = None
        if self.plain:
            return
        if project is not None:
            check_set(project)
        self._stepper = None if self._fits_plainly(project) else self._new_stepper()
        if isinstance(project, Box):
            bounds = project.lower, project.upper
        else:
            bounds = 0 if isinstance(project, Simplex) else -math.inf, math.inf
        self.lower, self.upper = (np.full(shape, bound, np.float64).ravel() for bound in bounds)

    def _fits_plainly(self, project: ConvexSet | None) -> bool:
        """Otherwise the stepper is made at once, since it checks the set against x's shape."""
        limits = (project.lower, project.upper) if isinstance(project, Box) else None
        return limits is not None and all(np.shape(limit) in ((), self.shape) for limit in limits)

    def _new_stepper(self) -> SGD:
        return SGD(np.zeros(self.shape), project=self.project, l1=self.l1, on_nonfinite="propagate")

    def box(self) -> tuple[Array, Array]:
        """The bounds on each entry, which are infinite where there are none."""
        if self.lower is None or self.upper is None:
            return np.full(self.size, -math.inf), np.full(self.size, math.inf)
        return self.lower, self.upper

    def penalty(self, x: Array) -> float:
        if not self.l1:
            return 0.0
        weighted = x if self.l1_factors is None else _core.multiply(x, self.l1_factors)
        return self.l1 * _core.l1_norm(weighted)

    def nearest(self, x: Array) -> Array:
        if self.project is None:
            return x
        if self.separable and self.lower is not None and self.upper is not None:
            return np.asarray(np.minimum(np.maximum(x, self.lower), self.upper))
        return nearest_point(self.project, x.reshape(self.shape)).ravel()

    def proximal_step(self, x: Array, gradient: Array, length: float) -> Array:
        """The least of gradient·z + ‖z - x‖² / (2·length) + l1·‖z‖₁ over the set."""
        if self.plain:
            return _core.combine(1, x, -length, gradient)
        stepper = self._stepper = self._stepper or self._new_stepper()
        weights: Array = stepper.params
        weights[...], stepper.lr = x.reshape(self.shape), length
        stepper.step(gradient.reshape(self.shape))
        return weights.flatten()

    def face(self, x: Array, gradient: Array) -> _core.Face | None:
        if self.lower is None or self.upper is None or not self.separable:
            return None
        return _core.Face(x, gradient, self.lower, self.upper, self.l1, self.l1_factors)

    def gradient_mapping(self, x: Array, gradient: Array) -> Array:
        """What a short proximal step keeps of the gradient. It vanishes at a minimum alone."""
        steepest = _core.peak(gradient) + self.l1
        if not 0 < steepest < math.inf:
            return gradient
        length = min(_MAPPING_STEP * (_core.peak(x) or 1) / steepest, LONGEST_LENGTH)
        return _core.combine(1, x, -1, self.proximal_step(x, gradient, length)) / length
