"""The caller's objective and its derivatives, checked and counted."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from downslope._engine.checks import Array, scalar
from downslope.solve._problem.arrays import (
    FLOAT64,
    Function,
    Product,
    dense,
    flat_like,
    matrix_product,
    square_matrix,
)
from downslope.solve._problem.differences import (
    EPS32,
    EPS64,
    Differences,
    Steps,
    function_or_scheme,
)
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.point import ROUNDING_UNITS, Point, Problem
from downslope.solve._problem.scales import estimate_scales
from downslope.solve._problem.workers import parallel_map, with_arguments

# Two noisy values rarely differ by more than this many of the measured standard deviations.
NOISE_DEVIATIONS = 6
# A function is taken to compute in float32 while all its values fit that, and this many differ.
# Round numbers, whose digits are a multiple of the second number, show nothing.
_SINGLE_VALUES, _ROUND = 3, 2**12


class EvaluationsSpent(BaseException):
    """Ends a run from within an evaluation. No handler for the caller's errors catches it."""


def complex_values(name: str, values: object) -> Array:
    array = np.asarray(values)
    if array.dtype.kind != "c" and array.size:
        raise TypeError(f'{name} is real for a complex x, so jac="cs" cannot differentiate it')
    return array


class Objective(Problem):
    """`fun`, `jac`, `hess` and `hessp`, as SciPy defines them. Each call gets its own copy of x."""

    max_evaluations = math.inf
    steps_use_scales = True
    # Whether every value so far fits float32, and whether any result has had that dtype.
    _may_be_single, _is_single = True, False

    def __init__(
        self,
        domain: Domain,
        fun: Function,
        args: object = (),
        jac: object = None,
        hess: object = None,
        hessp: object = None,
        steps: Steps | None = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be a function, not {fun!r}")
        self.domain, self.steps, self.nfev, self.njev, self.nhev = domain, steps, 0, 0, 0
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self._is_flat, self._together = len(domain.shape) == 1, jac is True
        self._jac, scheme = (None, "central") if jac is True else function_or_scheme("jac", jac)
        self._hess, _ = function_or_scheme("hess", hess)
        self._hessp, _ = function_or_scheme("hessp", hessp)
        self.has_hessian = bool(self._hess or self._hessp)
        self.gradient_is_given = self._together or self._jac is not None
        self.gradient_is_exact = self.gradient_is_given or scheme == "complex"
        self._single_values: set[float] = set()
        limits = domain.size, domain.lower, domain.upper
        self.differences = Differences(self._sample, *limits, scheme, steps)

    @contextlib.contextmanager
    def on_workers(self, workers: Any) -> Iterator[None]:
        """Within the block, the points of a difference are evaluated in parallel."""
        workers = 1 if workers is None or self._together or self._jac else workers
        task = with_arguments(self._fun, self._args)

        def sample(points: list[Array]) -> list[Any]:
            if self.nfev + len(points) > self.max_evaluations:
                raise EvaluationsSpent(f"max_evaluations={self.max_evaluations}")
            self.nfev += len(points)
            results = mapper(task, [*map(self.shaped, points)])
            return [self._read_sample(*pair) for pair in zip(results, points, strict=True)]

        with parallel_map(workers, task) as mapper:
            self.differences.map = sample
            try:
                yield
            finally:
                self.differences.map = None

    def shaped(self, x: Array) -> Array:
        return x.copy() if self._is_flat else x.reshape(self.domain.shape).copy()

    def set_scales(self, scales: Array | None) -> None:
        self.scales = scales
        self.differences.set_scales(scales)
        self.metric = scales * scales if scales is not None and self.steps_use_scales else None

    def start_at(self, x: Array) -> Point:
        """The first point of a run, which gives the scales unless the caller has."""
        self.incumbent = None
        point = self.at(x)
        if not self.scales_are_known and point.is_finite:
            self.set_scales(estimate_scales(x, [(np.array([point.value]), point.gradient[None])]))
            point.measure()
        return point

    def at(self, x: Array) -> Point:
        return self.consider(self.probe(x))

    def consider(self, point: Point) -> Point:
        if point.value < (math.inf if self.incumbent is None else self.incumbent.value):
            self.incumbent = point
        return point

    def lowest(self, point: Point) -> Point:
        """This point, unless a finite value that is lower by more than noise has been seen."""
        seen = self.incumbent
        return seen if seen and -math.inf < seen.value < point.value - point.noise else point

    def probe(self, x: Array) -> Point:
        return Point(self, x, *self.evaluate(x))

    def evaluate(self, x: Array) -> tuple[float, Array | None]:
        """The value, and the gradient if that comes with it."""
        returned = self.call(x)
        if isinstance(returned, float) and not (self._together or self._may_be_single):
            return float(returned), None
        return self._read(returned)

    @property
    def is_plain(self) -> bool:
        """Whether its gradient is the caller's, and no noise has been measured."""
        return self.gradient_is_given and self.differences.deviations is None

    def call(self, x: Array) -> Any:
        if self.nfev >= self.max_evaluations:
            raise EvaluationsSpent(f"max_evaluations={self.max_evaluations}")
        self.nfev += 1
        return self._fun(x.copy() if self._is_flat else self.shaped(x), *self._args)

    def _sample(self, x: Array) -> Any:
        """What the differences are taken of."""
        return self._read_sample(self.call(x), x)

    def _read_sample(self, returned: Any, x: Array) -> Any:
        if x.dtype is not FLOAT64 and x.dtype.kind == "c":
            return complex_values("the value of fun", returned)
        is_plain = isinstance(returned, float) and not (self._together or self._may_be_single)
        return returned if is_plain else self._read(returned)[0]

    def _read(self, value: Any) -> tuple[float, Array | None]:
        gradient = None
        if self._together:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError("with jac=True, fun must return a pair: (value, gradient)")
            value, gradient = value[0], self._checked_gradient(value[1])
        if isinstance(value, float):
            if self._may_be_single:
                self._note_digits(value)
            return float(value), gradient
        if isinstance(value, tuple) and len(value) == 2 and not self._together:
            raise TypeError("fun returned a pair; if that is (value, gradient), pass jac=True")
        self.note_precision(value)
        return scalar("the value of fun", value), gradient

    def _checked_gradient(self, gradient: object) -> Array:
        self.njev += 1
        if (
            type(gradient) is np.ndarray
            and gradient.dtype is FLOAT64
            and gradient.shape == self.domain.shape
        ):
            return gradient.flatten()
        self.note_precision(gradient)
        return flat_like("the gradient", gradient, self.domain.shape)

    def _note_digits(self, value: float) -> None:
        """A loss that is computed in float32 often arrives as a Python float."""
        if not (math.isfinite(value) and (digits := math.frexp(value)[0] * 2**24) % _ROUND):
            return
        self._may_be_single = digits.is_integer()
        self._single_values.add(value)
        if not self._is_single:
            is_sure = self._may_be_single and len(self._single_values) >= _SINGLE_VALUES
            self.eps = EPS32 if is_sure else EPS64
        if len(self._single_values) > _SINGLE_VALUES:
            self._single_values.pop()

    def note_precision(self, result: object) -> None:
        if getattr(getattr(result, "dtype", None), "char", None) == "f":
            self.eps, self._is_single = EPS32, True

    def gradient(self, point: Point) -> Array:
        if self._jac is not None:
            return self._checked_gradient(self._jac(self.shaped(point.x), *self._args))
        self.njev += 1
        gradient: Array = self.differences(point.x, point.smooth, self.eps)
        return gradient

    def gradient_at(self, x: Array) -> Array:
        if self._jac is None:
            return super().gradient_at(x)
        own = x.copy() if self._is_flat else self.shaped(x)
        return self._checked_gradient(self._jac(own, *self._args))

    def noise(self, value: float) -> float:
        rounding = ROUNDING_UNITS * self.eps * abs(value)
        if self.differences.deviations is None:
            return rounding
        return max(rounding, NOISE_DEVIATIONS * self.differences.noise(abs(value)))

    def is_calibrated(self, point: Point) -> bool:
        return self.differences.knows_noise(abs(point.smooth))

    def calibrate(self, point: Point) -> Point:
        self.differences.measure_noise(point.x, point.smooth, self.eps)
        return self.renew(point)

    def renew(self, point: Point) -> Point:
        return point if self.gradient_is_exact else Point(self, point.x, point.smooth)

    def differences_in_use(self) -> list[Differences]:
        return [] if self.gradient_is_exact else [self.differences]

    def gradient_errors(self, point: Point) -> Array | float:
        if self.gradient_is_exact:
            return 0.0
        return self.differences.errors(point.x, abs(point.smooth), self.eps)

    def curvatures(self, point: Point, direction: Array) -> Array:
        if self.gradient_is_exact or not self.differences.curvatures.size:
            return super().curvatures(point, direction)
        return np.asarray(self.differences.curvatures * direction)

    def lengths(self, point: Point) -> Array:
        return self.differences.lengths(point.x)

    def given_hessian(self, x: Array) -> Any:
        """What `hess` returns, or None if there is no such function."""
        if self._hess is None:
            return None
        self.nhev += 1
        return square_matrix("the Hessian", self._hess(self.shaped(x), *self._args), x.size)

    def hessian(self, point: Point) -> Product:
        if self._hess is not None:
            return matrix_product("the Hessian", self.given_hessian(point.x), point.x.size)
        if (hessp := self._hessp) is None:
            return super().hessian(point)

        def product(v: Array) -> Array:
            self.nhev += 1
            image = hessp(self.shaped(point.x), self.shaped(v), *self._args)
            return flat_like("the result of hessp", image, self.domain.shape)

        return product

    def hessian_matrix(self, point: Point) -> Array:
        if self._hess is not None:
            return dense(self.given_hessian(point.x))
        if self._hessp is None:
            return super().hessian_matrix(point)
        return np.array(list(map(self.hessian(point), np.eye(point.x.size))))
