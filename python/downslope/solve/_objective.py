"""The caller's functions, checked and counted, and the points at which they are evaluated."""

import math
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array, scalar
from downslope.solve._differences import Differences
from downslope.solve._domain import Domain

Function: TypeAlias = Callable[..., Any]
Product: TypeAlias = Callable[[Array], Array]

EPS32, EPS64 = 2.0**-23, 2.0**-52
_BY_DIFFERENCES = (None, False, "2-point", "3-point")


def flat_start(name: str, x: object) -> tuple[Array, tuple[int, ...]]:
    """A flat float64 copy of a point, and its shape."""
    array = real_array(name, x)
    if array.size == 0:
        raise ValueError(f"{name} is empty: there is nothing to optimize")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinite entries")
    return np.array(array, np.float64, order="C").ravel(), array.shape


def flat_like(name: str, value: object, shape: tuple[int, ...]) -> Array:
    """A flat float64 copy of what should have this shape. The caller may reuse its own array."""
    if value is None:
        raise TypeError(f"{name} is None; is a return statement missing?")
    array, size = real_array(name, value), math.prod(shape)
    if array.shape not in (shape, (size,)) and not array.size == size == 1:
        raise ValueError(f"{name} has shape {array.shape}, but x has shape {shape}")
    return np.array(array, np.float64, order="C").ravel()


def derivative_or_none(name: str, given: object) -> Function | None:
    if callable(given):
        return given
    if isinstance(given, bool | str | None) and given in _BY_DIFFERENCES:
        return None
    raise TypeError(f"{name} must be a function, or None for finite differences, not {given!r}")


def matrix_product(name: str, matrix: Any, size: int) -> Product:
    """v ↦ matrix @ v, for a dense or sparse matrix or a LinearOperator."""
    if not (hasattr(matrix, "tocsr") or hasattr(matrix, "matvec")):
        matrix = real_array(name, matrix)
        half = matrix.ndim // 2
        if matrix.size == size * size and math.prod(matrix.shape[:half]) == size:
            matrix = matrix.reshape(size, size)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} has shape {matrix.shape}, but there are {size} variables")
    return lambda v: flat_like(f"the product with {name}", matrix @ v, (size,))


class Point:
    """A flat x that nothing changes, with its value. The rest is computed when first asked for."""

    def __init__(self, problem: "Problem", x: Array, smooth: float, gradient: Array | None = None):
        self.problem, self.x, self.smooth, self.known_gradient = problem, x, smooth, gradient
        self.value = smooth + problem.domain.penalty(x)
        self.face: _core.Face | None = None  # Set along with `slope`.
        self._slope: Array | None = None
        self._slope_norm: float | None = None
        self._step: tuple[weakref.ref[Point], float] | None = None

    def distance_from(self, other: "Point") -> float:
        if self._step is None or self._step[0]() is not other:
            self._step = weakref.ref(other), _core.distance(self.x, other.x)
        return self._step[1]

    @property
    def gradient(self) -> Array:
        """Of the smooth part."""
        if self.known_gradient is None:
            self.known_gradient = self.problem.gradient(self)
        return self.known_gradient

    @property
    def slope(self) -> Array:
        """The gradient, less what the set and the `l1` term cancel. It is zero at a minimum."""
        if self._slope is None:
            domain, slope = self.problem.domain, self.gradient
            if not domain.plain and not math.isnan(_core.distance(slope)):
                self.face = domain.face(self.x, slope)
                slope = self.face.slope if self.face else domain.gradient_mapping(self.x, slope)
            self._slope = slope
        return self._slope

    @property
    def slope_norm(self) -> float:
        if self._slope_norm is None:
            self._slope_norm = _core.distance(self.slope)
        return self._slope_norm

    @property
    def stationarity(self) -> float:
        """The most that f changes, to first order, when one xᵢ changes by max(|xᵢ|, 1)."""
        return _core.peak(self.slope, self.x)

    @property
    def noise(self) -> float:
        """A change in the value that rounding alone may cause."""
        return 64 * self.problem.eps * abs(self.value)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.slope_norm)


class Problem:
    """A smooth function on a domain."""

    domain: Domain
    eps = EPS64  # The precision in which the function computes.
    gradient_is_given = True
    unit = 1.0  # What counts as a small change where x is near zero: the size of x0, up to 1.

    def at(self, x: Array) -> Point:
        raise NotImplementedError

    def gradient(self, point: Point) -> Array:
        raise NotImplementedError

    def hessian(self, point: Point) -> Product:
        """Products with the Hessian, from the change in the gradient over a short step."""
        accuracy = self.eps if self.gradient_is_given else self.eps ** (2 / 3)
        x, domain = point.x, self.domain

        def product(v: Array) -> Array:
            if (size := _core.distance(v)) == 0:
                return v
            step = math.sqrt(accuracy) * self.extent_along(x, v) / size
            moved = _core.combine(1, x, step, v)
            if domain.project is not None and _core.distance(moved, domain.nearest(moved)):
                step, moved = -step, domain.nearest(_core.combine(1, x, -step, v))
            return _core.combine(1, self.gradient_at(moved), -1, point.gradient) / step

        return product

    def extent_along(self, x: Array, v: Array) -> float:
        """The size of the entries of x that v moves, however small they are beside the others."""
        return max(_core.distance(_core.multiply(x, v)) / _core.distance(v), 1e-2 * self.unit)

    def gradient_at(self, x: Array) -> Array:
        return self.at(x).gradient


class Objective(Problem):
    """`fun`, `jac`, `hess` and `hessp`, as SciPy defines them. Each call gets its own copy of x."""

    def __init__(
        self,
        domain: Domain,
        fun: Function,
        args: object = (),
        jac: object = None,
        hess: object = None,
        hessp: object = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {fun!r}")
        self.domain, self.nfev, self.njev = domain, 0, 0
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self._together = jac is True
        self._jac = None if self._together else derivative_or_none("jac", jac)
        self._hess = derivative_or_none("hess", hess)
        self._hessp = derivative_or_none("hessp", hessp)
        self.gradient_is_given = self._together or self._jac is not None
        self._differences = Differences(lambda x: self._evaluate(x)[0], domain.lower, domain.upper)

    def shaped(self, x: Array) -> Array:
        return x.reshape(self.domain.shape).copy()

    def at(self, x: Array) -> Point:
        return Point(self, x, *self._evaluate(x))

    def _evaluate(self, x: Array) -> tuple[float, Array | None]:
        self.nfev += 1
        value, gradient = self._fun(self.shaped(x), *self._args), None
        if self._together:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError("with jac=True, fun must return a pair: (value, gradient)")
            value, gradient = value[0], self._checked_gradient(value[1])
        elif isinstance(value, tuple) and len(value) == 2:
            raise TypeError("fun returned a pair; if that is (value, gradient), pass jac=True")
        self._note_precision(value)
        return scalar("the value of fun", value), gradient

    def _checked_gradient(self, gradient: object) -> Array:
        self.njev += 1
        self._note_precision(gradient)
        return flat_like("the gradient", gradient, self.domain.shape)

    def _note_precision(self, result: object) -> None:
        if getattr(getattr(result, "dtype", None), "char", None) == "f":
            self.eps = EPS32

    def gradient(self, point: Point) -> Array:
        if self._jac is not None:
            return self.gradient_at(point.x)
        self.njev += 1
        return self._differences(point.x, point.smooth, self.eps)

    def gradient_at(self, x: Array) -> Array:
        if self._jac is None:
            return super().gradient_at(x)
        return self._checked_gradient(self._jac(self.shaped(x), *self._args))

    def hessian(self, point: Point) -> Product:
        if self._hess is not None:
            matrix = self._hess(self.shaped(point.x), *self._args)
            return matrix_product("the Hessian", matrix, point.x.size)
        if (hessp := self._hessp) is None:
            return super().hessian(point)
        return lambda v: flat_like(
            "the result of hessp",
            hessp(self.shaped(point.x), self.shaped(v), *self._args),
            self.domain.shape,
        )
