"""A smooth function on a domain, and the points at which it is evaluated."""

import math
import weakref
from typing import Any, Generic, TypeVar

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.solve._problem.arrays import Product
from downslope.solve._problem.differences import EPS64, Differences, Steps
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.scales import sizes

_T = TypeVar("_T")

# A value is taken to be uncertain by this many units of rounding, as a sum of many terms is.
ROUNDING_UNITS = 64
# Near zero, a step for a Hessian product is measured against this share of the variables' scales.
_LEAST_EXTENT = 1e-2


class _measured(Generic[_T]):
    """One of several attributes that `Point.measure` sets when any of them is first read."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: "Point", kind: type | None = None) -> _T:
        owner.measure()
        value: _T = owner.__dict__[self._name]
        return value


class Point:
    """A flat x that nothing changes, with its value. The rest is computed when first asked for."""

    # The gradient, less what the set and the `l1` term cancel. It is zero at a minimum.
    projected_gradient = _measured[Array]()
    gradient_norm = _measured[float]()  # Of the projected gradient.
    # The most that f changes, to first order, when one variable changes by its size.
    stationarity = _measured[float]()
    extent = _measured[float]()  # The largest magnitude in x.
    face: _core.Face | None = None  # Set along with those.
    is_feasible = True
    knows_active_set = True  # Whether it lies exactly on the bounds that hold it.
    _step: "tuple[weakref.ref[Point], float] | None" = None

    def __init__(self, problem: "Problem", x: Array, smooth: float, gradient: Array | None = None):
        self.problem, self.x, self.smooth = problem, x, smooth
        self.value = smooth + problem.domain.penalty(x) if problem.domain.l1 else smooth
        if gradient is not None:
            self.gradient = gradient

    @property
    def own(self) -> "Point":
        """This point as the caller's objective sees it, without the terms of any constraints."""
        return self

    @property
    def has_gradient(self) -> bool:
        return "gradient" in self.__dict__

    def distance_from(self, other: "Point") -> float:
        if self._step is None or self._step[0]() is not other:
            self._step = weakref.ref(other), _core.distance(self.x, other.x)
        return self._step[1]

    @lazy
    def gradient(self) -> Array:
        """Of the smooth part."""
        return self.problem.gradient(self)

    def measure(self) -> None:
        """Sets the attributes that `_measured` declares. Call it again if the scales change."""
        problem, gradient = self.problem, self.gradient
        domain = problem.domain
        if not (domain.plain or math.isnan(_core.distance(gradient))):
            self.face = domain.face(self.x, gradient)
            gradient = self.face.slope if self.face else domain.gradient_mapping(self.x, gradient)
        self.__dict__.pop("sizes", None)
        self._set_norms(gradient)

    def _set_norms(self, projected_gradient: Array) -> None:
        self.projected_gradient = projected_gradient
        self.gradient_norm, self.stationarity, self.extent = _core.norms(
            projected_gradient, self.x, self.problem.scales
        )

    @property
    def scaled_gradient(self) -> Array:
        """The projected gradient times the squared scales, against which descent is steepest."""
        metric = self.problem.metric
        return (
            self.projected_gradient
            if metric is None
            else _core.multiply(self.projected_gradient, metric)
        )

    @property
    def is_held(self) -> Array:
        """Which variables a bound or the `l1` term keeps in place."""
        return np.asarray((self.projected_gradient == 0) & (self.gradient != 0))

    @lazy
    def sizes(self) -> Array:
        return sizes(self.x, self.problem.scales)

    @property
    def noise(self) -> float:
        """A change in the value that rounding alone may cause."""
        return self.problem.noise(self.value)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.gradient_norm)

    def figures(self) -> dict[str, float]:
        """This point's row of the history."""
        norm = self.gradient_norm if math.isfinite(self.value) else math.nan
        return {"fun": self.value, "grad_norm": norm if norm < math.inf else math.nan}

    def state(self) -> dict[str, Any]:
        """What SciPy's callbacks get besides the fields of an `Iterate`."""
        return {"constr_violation": 0.0}

    def optimality(self) -> dict[str, Any]:
        """The fields of the result that constraints add."""
        return {}

    def for_covariance(self) -> "Point":
        """This point in the function whose Hessian is that of the problem, without penalties."""
        return self

    def active_normals(self) -> Array:
        """The gradients of the constraints that hold x in place, as rows."""
        return np.zeros((0, self.x.size))


class Problem:
    """A smooth function on a domain."""

    domain: Domain
    eps = EPS64  # The precision in which the function computes.
    gradient_is_given = True  # Wholly or in part, so that it may be wrong.
    gradient_is_exact = True  # No part of it comes from real differences.
    has_hessian = False  # From the caller.
    scales: Array | None = None
    scales_are_known = False  # From the caller, and not estimated.
    metric: Array | None = None  # The squared scales, where the steps are to use them.
    incumbent: Point | None = None  # The lowest point that `at` has made, if it keeps track.

    def at(self, x: Array) -> Point:
        raise NotImplementedError

    def probe(self, x: Array) -> Point:
        """A point that serves a measurement, and is no candidate for the answer."""
        return self.at(x)

    def gradient(self, point: Point) -> Array:
        raise NotImplementedError

    def gradient_at(self, x: Array) -> Array:
        return self.probe(x).gradient

    def precondition(self, vector: Array) -> Array:
        return vector if self.metric is None else _core.multiply(vector, self.metric)

    def noise(self, value: float) -> float:
        return ROUNDING_UNITS * self.eps * abs(value)

    def is_calibrated(self, point: Point) -> bool:
        """Whether `calibrate` has nothing to add at this point."""
        return True

    def calibrate(self, point: Point) -> Point:
        """Measure the noise. Returns the point with as accurate a gradient as it can have."""
        return point

    def renew(self, point: Point) -> Point:
        """The same point, whose derivatives by differences will be taken again."""
        return point

    def differences_in_use(self) -> list[Differences]:
        return []

    def gradient_errors(self, point: Point) -> Array | float:
        """What noise may contribute to each entry of a gradient by differences."""
        return 0.0

    @property
    def gradient_accuracy(self) -> float:
        return self.eps if self.gradient_is_exact else float(self.eps ** (2 / 3))

    @property
    def hessian_accuracy(self) -> float:
        return self.eps if self.has_hessian else float(self.gradient_accuracy ** (2 / 3))

    def hessian(self, point: Point) -> Product:
        """Products with the Hessian, from the change in the gradient over a short step."""
        for differences in self.differences_in_use():
            differences.go_central()
        is_rough = any(differences.was_forward for differences in self.differences_in_use())
        gradient = self.gradient_at(point.x) if is_rough else point.gradient
        return self._differenced(self.gradient_at, point.x, gradient)

    def _differenced(self, gradient_at: Product, x: Array, gradient: Array) -> Product:
        domain = self.domain

        def product(v: Array) -> Array:
            if (size := _core.distance(v)) == 0:
                return v
            step = math.sqrt(self.gradient_accuracy) * self.extent_along(x, v) / size
            moved = _core.combine(1, x, step, v)
            if domain.project is not None and _core.distance(moved, domain.nearest(moved)):
                step, moved = -step, domain.nearest(_core.combine(1, x, -step, v))
            return _core.combine(1, gradient_at(moved), -1, gradient) / step

        return product

    def curvatures(self, point: Point, direction: Array) -> Array:
        """How fast each entry of the gradient changes along a direction that moves all of x."""
        return self.hessian(point)(direction)

    def lengths(self, point: Point) -> Array:
        """For each variable, a distance over which the function changes appreciably."""
        return point.sizes

    def hessian_matrix(self, point: Point) -> Array:
        """The Hessian, from central differences of the gradient. It is not made symmetric."""
        bounds = point.x.size, self.domain.lower, self.domain.upper
        for differences in self.differences_in_use():
            differences.go_central()
        # Only the values show how far the function is quadratic: a gradient is odd about a minimum.
        # They are raised by 1, so that a minimum of 0 does not make every change look large.
        raised = 1 if point.smooth >= 0 else -1
        values = Differences(lambda x: self.probe(x).smooth + raised, *bounds)
        values.set_scales(self.scales)
        values(point.x, point.smooth + raised, self.eps)
        lengths = np.minimum(values.lengths(point.x), self.lengths(point))
        steps = Steps(absolute=lengths * self.gradient_accuracy ** (1 / 3))
        gradients = Differences(self.gradient_at, *bounds, steps=steps)
        return np.asarray(gradients(point.x, self.gradient_at(point.x), self.eps))

    def extent_along(self, x: Array, v: Array) -> float:
        """The size of the entries of x that v moves, however small they are beside the others."""
        floor = _LEAST_EXTENT if self.scales is None else _LEAST_EXTENT * self.scales
        return _core.distance(_core.multiply(np.maximum(np.abs(x), floor), v)) / _core.distance(v)
