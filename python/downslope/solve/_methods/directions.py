"""Which way to go from a point. How far is a line search's business."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.conjugate_gradients import conjugate_gradients
from downslope.solve._methods.saddles import missed_negative_curvature
from downslope.solve._problem.point import Point

FEW_FOR_CPP = 2000  # Up to this many variables, a copy costs less than a line of Python.
_LARGE = 2**17  # Variables, beyond which L-BFGS waits on memory.
# Newton's forcing term is at most _LOOSEST_FORCING. Up to _FEW_VARIABLES, products are few, and a
# loose solve wastes more iterations than it saves products.
_FEW_VARIABLES, _LOOSEST_FORCING, _LOOSEST_FORCING_IF_FEW = 50, 0.3, 1e-6
TIGHTEST_FORCING = 1e-10  # Rounding keeps conjugate gradients from doing better.
# The search for negative curvature ends when a random vector's share in any one eigenvector, about
# 1/√n, has been reduced by this factor, or after this many products.
_SADDLE_RESIDUAL, _MOST_SADDLE_PRODUCTS = 1e-3, 100
# Eigenvalues below this share of the largest are rounding, in a matrix with a unit diagonal.
_LEAST_EIGENVALUE = 1e-15


# The change in x and in the gradient over one step: s and y in their `units`, with s·y and y·y.
Secant: TypeAlias = _core.Secant
# One such step or several as rows, in the form that a result keeps: s, y and their units.
Pairs: TypeAlias = tuple[Array, Array, float, float]


def _restricted(vector: Array, free: Array | None) -> Array:
    return vector if free is None else _core.multiply(vector, free)


def scaled_norm(point: Point) -> float:
    """The norm of the projected gradient with respect to the scaled variables."""
    if point.problem.metric is None or point.problem.scales is None:
        return point.gradient_norm
    return _core.distance(_core.multiply(point.projected_gradient, point.problem.scales))


class Direction:
    """Steepest descent, and the base of the others."""

    is_scaled = False  # Whether a step of length 1 is the natural first trial.

    def propose(self, point: Point, free: Array | None) -> Array | None:
        """A direction in the entries where `free` is 1, or None for that of steepest descent."""
        return None

    def learn(self, old: Point, new: Point) -> Secant:
        """Take note of the step that was made."""
        return Secant(new.x, old.x, new.gradient, old.gradient)

    def forget(self) -> None:
        """Start afresh, after a direction that led nowhere."""

    def secants(self) -> list[Pairs]:
        """The pairs from which the direction models the Hessian, if it does."""
        return []

    def negative_curvature(self, point: Point, free: Array | None) -> Array | None:
        """At a stationary point, a direction of negative curvature, if the method seeks one."""
        return None


class ConjugateGradient(Direction):
    """d = -g + β·(previous d), with Polak and Ribière's β = max(g·y / ‖previous g‖², 0).

    The gradients and their products are those in the scaled variables.
    """

    def __init__(self) -> None:
        self._direction: Array | None = None
        self._y: Array | None = None
        self._norm = 1.0

    def propose(self, point: Point, free: Array | None) -> Array | None:
        g = previous = point.scaled_gradient
        beta = 0.0
        if self._direction is not None and self._y is not None:
            previous = self._direction
            beta = max(_core.dot(g, self._y) / self._norm / self._norm, 0)
        self._direction, self._norm = _core.combine(-1, g, beta, previous), scaled_norm(point) or 1
        return self._direction

    def learn(self, old: Point, new: Point) -> Secant:
        secant = Secant(new.x, old.x, new.gradient, old.gradient)
        self._y = secant.y
        return secant

    def forget(self) -> None:
        self._direction = None


class LimitedMemoryBfgs(Direction):
    """d = -H·g, where H is the inverse Hessian that the last `memory` steps suggest."""

    is_scaled = True

    def __init__(self, memory: int, size: int) -> None:
        # Single precision halves the traffic. It changes the direction a little, and no result.
        self._size, self._is_double = size, size <= _LARGE
        self.memory = _core.LbfgsMemory(memory, size, self._is_double)

    def propose(self, point: Point, free: Array | None) -> Array | None:
        return self.memory.direction(point.projected_gradient, free, point.problem.metric)

    def learn(self, old: Point, new: Point) -> Secant:
        units = (1.0, 1.0) if self._is_double else (new.distance_from(old), old.gradient_norm)
        return self.memory.learn(new.x, old.x, new.gradient, old.gradient, *units)

    def forget(self) -> None:
        self.memory.clear()

    def secants(self) -> list[Pairs]:
        if self._size <= FEW_FOR_CPP:
            return [(*self.memory.stacked(), 1.0, 1.0)]
        return [(pair.s, pair.y, *pair.units) for pair in self.memory.pairs()]

    def negative_curvature(self, point: Point, free: Array | None) -> Array | None:
        if point.own is not point:
            return None  # The rounds of the augmented Lagrangian would each pay for the search.
        return missed_negative_curvature(point, lambda: self.memory.stacked()[0])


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
        self._first_norm = self._first_norm or point.gradient_norm or 1
        loosest = _LOOSEST_FORCING if point.x.size > _FEW_VARIABLES else _LOOSEST_FORCING_IF_FEW
        forcing = min(loosest, math.sqrt(point.gradient_norm / self._first_norm))
        b = -_restricted(point.projected_gradient, free)
        tolerance = self._tolerance or max(forcing, TIGHTEST_FORCING)
        step, downward, curvature, _ = conjugate_gradients(
            self._product(point, free), b, tolerance, self._most, point.problem.precondition
        )
        if downward is not None:
            step = _core.combine(1, step, _core.dot(b, downward) / -curvature, downward)
        return step if _core.peak(step) > 0 else None

    def negative_curvature(self, point: Point, free: Array | None) -> Array | None:
        # Conjugate gradients on a random vector meet negative curvature about as soon as the
        # Lanczos process does (Royer, O'Neill and Wright, 2020).
        probe = _restricted(np.random.default_rng(0).standard_normal(point.x.size), free)
        tolerance = _SADDLE_RESIDUAL / math.sqrt(probe.size)
        product, most = self._product(point, free), min(self._most, _MOST_SADDLE_PRODUCTS)
        return conjugate_gradients(product, probe, tolerance, most).downward


def equilibrated_eigenvalues(matrix: Array) -> tuple[Array, Array, Array]:
    """Eigenvalues and eigenvectors of the symmetric part, scaled by `units` to a unit diagonal.

    Returns them and `units`. Without the scaling, small eigenvalues drown in the large ones.
    """
    diagonal = np.abs(np.diag(matrix))
    units = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 * units * units[:, None])
    return values, vectors, units


class DenseNewton(Direction):
    """Newton's direction from the whole Hessian, with its eigenvalues made positive.

    For a few variables it costs no more than conjugate gradients, and bears any conditioning.
    """

    is_scaled = True

    def propose(self, point: Point, free: Array | None) -> Array | None:
        moves = np.ones(point.x.size, bool) if free is None else free > 0
        step, matrix = np.zeros(point.x.size), point.problem.hessian_matrix(point)
        matrix = matrix[np.ix_(moves, moves)]
        if not (moves.any() and np.isfinite(matrix).all()):
            return step if not moves.any() else None
        values, vectors, units = equilibrated_eigenvalues(matrix)
        values = np.maximum(np.abs(values), _LEAST_EIGENVALUE * max(np.abs(values).max(), 1))
        along = vectors.T @ (units * point.projected_gradient[moves])
        step[moves] = -units * (vectors @ (along / values))
        return step
