"""Which way to go from a point. How far is a line search's business."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._objective import Point, Product

_LARGE = 2**17  # Variables, beyond which L-BFGS waits on memory.


class Secant(NamedTuple):
    """The change in x and in the gradient over one step, in these units, with s·y and y·y."""

    s: Array
    y: Array
    s_unit: float = 1.0
    y_unit: float = 1.0
    sy: float = 0.0
    yy: float = 0.0

    @classmethod
    def empty(cls, size: int, dtype: type = np.float64) -> "Secant":
        return cls(np.empty(size, dtype), np.empty(size, dtype))

    def between(self, old: Point, new: Point) -> "Secant":
        """Writes over these arrays."""
        pair = self
        if self.s.dtype == np.float32:
            pair = self._replace(s_unit=new.distance_from(old), y_unit=old.slope_norm)
        sy, yy = _core.secant(pair, new.x, old.x, new.gradient, old.gradient)
        return pair._replace(sy=sy, yy=yy)


def _restricted(vector: Array, free: Array | None) -> Array:
    return vector if free is None else _core.multiply(vector, free)


class Direction:
    """Steepest descent, and the base of the others."""

    is_scaled = False  # Whether a step of length 1 is the natural first trial.

    def propose(self, point: Point, free: Array | None) -> Array | None:
        """A direction in the entries where `free` is 1, or None for that of steepest descent."""
        return None

    def learn(self, old: Point, new: Point) -> Secant:
        """Take note of the step that was made."""
        return Secant.empty(new.x.size).between(old, new)

    def forget(self) -> None:
        """Start afresh, after a direction that led nowhere."""

    def escape(self, point: Point, free: Array | None) -> Array | None:
        """At a stationary point, a direction of negative curvature, if the method seeks one."""
        return None


class ConjugateGradient(Direction):
    """d = -g + β·(previous d), with Polak and Ribière's β = max(g·y / ‖previous g‖², 0)."""

    def __init__(self) -> None:
        self._direction: Array | None = None
        self._y: Array | None = None
        self._norm = 1.0

    def propose(self, point: Point, free: Array | None) -> Array | None:
        g, previous, beta = point.slope, point.slope, 0.0
        if self._direction is not None and self._y is not None:
            previous = self._direction
            beta = max(_core.dot(g, self._y) / self._norm / self._norm, 0)
        self._direction, self._norm = _core.combine(-1, g, beta, previous), point.slope_norm or 1
        return self._direction

    def learn(self, old: Point, new: Point) -> Secant:
        secant = Secant.empty(new.x.size).between(old, new)
        self._y = secant.y
        return secant

    def forget(self) -> None:
        self._direction = None


class LimitedMemoryBfgs(Direction):
    """d = -H·g, where H is the inverse Hessian that the last `memory` steps suggest."""

    is_scaled = True

    def __init__(self, memory: int) -> None:
        self._pairs: collections.deque[Secant] = collections.deque(maxlen=memory)
        self._spare: Secant | None = None  # Reused, which saves the page faults of new arrays.

    def propose(self, point: Point, free: Array | None) -> Array | None:
        return _core.lbfgs(list(self._pairs), point.slope, free)

    def learn(self, old: Point, new: Point) -> Secant:
        # Single precision halves the traffic. It changes the direction a little, and no result.
        size, dtype = new.x.size, np.float32 if new.x.size > _LARGE else np.float64
        secant = (self._spare or Secant.empty(size, dtype)).between(old, new)
        self._spare = secant
        if secant.sy > 0 and secant.yy < math.inf:
            self._spare = self._pairs[0] if len(self._pairs) == self._pairs.maxlen else None
            self._pairs.append(secant)
        return secant

    def forget(self) -> None:
        self._pairs.clear()


class Solution(NamedTuple):
    step: Array
    downward: Array | None  # A direction of negative curvature, if one ended the solve.
    curvature: float  # Its vᵀHv.


def conjugate_gradients(
    product: Product, b: Array, tolerance: float, most: int, precondition: Product = lambda v: v
) -> Solution:
    """Solve H·step = b until the residual is `tolerance`·‖b‖, or H shows that it is not convex."""
    step, residual, v = np.zeros_like(b), b, precondition(b)
    squares = _core.dot(b, v)
    goal = tolerance * tolerance * squares
    for _ in range(most):
        if squares <= goal:
            break
        image = product(v)
        if not (curvature := _core.dot(v, image)) > 0:
            return Solution(step, v if curvature < 0 else None, curvature)
        step = _core.combine(1, step, squares / curvature, v)
        residual = _core.combine(1, residual, -squares / curvature, image)
        guess = precondition(residual)
        before, squares = squares, _core.dot(residual, guess)
        v = _core.combine(1, guess, squares / before, v)
    return Solution(step, None, 0.0)


class Newton(Direction):
    """d solves H·d = -g by conjugate gradients, more exactly as g falls.

    Along a direction of negative curvature it goes downhill by slope / |curvature|, where the
    plain Newton step would climb to the saddle.
    """

    is_scaled = True

    def __init__(self, most_products: int, tolerance: float | None = None) -> None:
        self._most, self._tolerance = most_products, tolerance
        self._first_norm = 0.0

    @staticmethod
    def _product(point: Point, free: Array | None) -> Callable[[Array], Array]:
        hessian = point.problem.hessian(point)
        return lambda v: _restricted(hessian(v), free)

    def propose(self, point: Point, free: Array | None) -> Array | None:
        self._first_norm = self._first_norm or point.slope_norm or 1
        # Few variables cost few products, and a loose solve then wastes more than it saves.
        loosest = 0.3 if point.x.size > 50 else 1e-6
        forcing = min(loosest, math.sqrt(point.slope_norm / self._first_norm))
        b = -_restricted(point.slope, free)
        step, downward, curvature = conjugate_gradients(
            self._product(point, free), b, self._tolerance or max(forcing, 1e-10), self._most
        )
        if downward is not None:
            step = _core.combine(1, step, _core.dot(b, downward) / -curvature, downward)
        return step if _core.peak(step) > 0 else None

    def escape(self, point: Point, free: Array | None) -> Array | None:
        # Conjugate gradients on a random vector meet negative curvature about as soon as the
        # Lanczos process does (Royer, O'Neill and Wright, 2020).
        probe = _restricted(np.random.default_rng(0).standard_normal(point.x.size), free)
        tolerance = 1e-3 / math.sqrt(probe.size)
        product = self._product(point, free)
        return conjugate_gradients(product, probe, tolerance, min(self._most, 100)).downward
