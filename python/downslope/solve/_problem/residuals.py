"""Half the sum of the squares of the caller's residuals, as a problem."""

from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array
from downslope._engine.lazy import lazy
from downslope.solve._problem.arrays import Function, dense
from downslope.solve._problem.differences import Steps
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.objective import NOISE_DEVIATIONS, Objective, complex_values
from downslope.solve._problem.point import ROUNDING_UNITS, Point


class ResidualPoint(Point):
    problem: "Residuals"

    def __init__(self, problem: "Residuals", x: Array, residuals: Array) -> None:
        self.residuals = residuals
        super().__init__(problem, x, _core.dot(residuals, residuals) / 2)

    @lazy
    def jacobian(self) -> Array:
        return self.problem.jacobian(self)

    @property
    def noise(self) -> float:
        return self.problem.noise_at(self.residuals, self.value)


class Residuals(Objective):
    """Here `differences` are those of the residuals, and `njev` counts Jacobians."""

    def __init__(self, domain: Domain, fun: Function, args: object, jac: object, steps: Steps):
        if jac is True:
            raise TypeError("jac must be a function that returns the Jacobian of the residuals")
        super().__init__(domain, fun, args, jac, steps=steps)
        self._count = 0

    def _sample(self, x: Array) -> Array:
        returned = self.call(x)
        if x.dtype.kind == "c":
            return complex_values("the value of fun", returned).ravel()
        if returned is None:
            raise TypeError("the value of fun is None; is a return statement missing?")
        self.note_precision(returned)
        residuals = np.array(real_array("the residuals", returned), np.float64, order="C").ravel()
        self._count = self._count or residuals.size
        if residuals.size == 0:
            raise ValueError("fun returned no residuals")
        if residuals.size != self._count:
            raise ValueError(f"fun returned {self._count} residuals, and then {residuals.size}")
        return residuals

    def probe(self, x: Array) -> ResidualPoint:
        return ResidualPoint(self, x, self._sample(x))

    def jacobian(self, point: ResidualPoint) -> Array:
        self.njev += 1
        if self._jac is None:
            return self.differences(point.x, point.residuals, self.eps)
        matrix, expected = self._jac(self.shaped(point.x), *self._args), (self._count, point.x.size)
        if not (hasattr(matrix, "tocsr") or hasattr(matrix, "matvec")):
            matrix = real_array("the Jacobian", matrix)
            if matrix.size == self._count * point.x.size and (matrix.ndim != 2 or 1 in expected):
                matrix = matrix.reshape(expected)
        if matrix.shape != expected:
            raise ValueError(f"the Jacobian has shape {matrix.shape}, but must have {expected}")
        return dense(matrix)

    def gradient(self, point: Any) -> Array:
        return np.asarray(point.residuals @ point.jacobian)

    def gradient_at(self, x: Array) -> Array:
        return self.probe(x).gradient

    def noise_at(self, residuals: Array, value: float) -> float:
        rounding = ROUNDING_UNITS * self.eps * value
        deviations = self.differences.noise(np.inf)
        if not np.any(deviations):
            return rounding
        spread = _core.distance((np.abs(residuals) + deviations) * deviations)
        return max(rounding, NOISE_DEVIATIONS * spread)

    def calibrate(self, point: Any) -> Point:
        self.differences.measure_noise(point.x, point.residuals, self.eps)
        self._calibrated_at = point.smooth
        return self.renew(point)

    def renew(self, point: Any) -> Point:
        return point if self.gradient_is_exact else ResidualPoint(self, point.x, point.residuals)

    def gradient_errors(self, point: Point) -> float:
        return 0.0  # Levenberg-Marquardt has its own test, which allows for noise.

    def probe_rounding(self, point: Point) -> float:
        return 0.0  # The differences are those of the residuals, so theirs is in other units.

    def curvatures(self, point: Any, direction: Array) -> Array:
        return np.asarray(np.einsum("ki,ki->i", point.jacobian, point.jacobian) * direction)
