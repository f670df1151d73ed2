"""Half the sum of the squares of the caller's residuals, or a robust loss of them, as a problem."""

import math
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array
from downslope._engine.lazy import lazy
from downslope.solve._problem.arrays import FLOAT64, Function, dense
from downslope.solve._problem.differences import NOISE_SPACING, Steps
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.jacobians import Products, has_transpose, products_of
from downslope.solve._problem.objective import (
    NOISE_DEVIATIONS,
    EvaluationsSpent,
    Objective,
    complex_values,
)
from downslope.solve._problem.point import ROUNDING_UNITS, Point
from downslope.solve._problem.robust import RobustLoss, Weights
from downslope.solve._problem.sparsity import (
    Pattern,
    as_csr,
    check_dense_size,
    is_operator,
    is_sparse,
)

# An integrator's error is smooth between the changes in its steps, so it shows as noise only over
# this share of x. Noise beyond the second share of the cost may be of that kind.
_WIDE_SPACING, _COARSE = 2e-3, 1e-4
# A calibration holds until the cost has fallen by one of these shares.
_FALL_IN_NOISE, _FALL_IF_SMOOTH = 0.01, 0.99
# Up to so many variables and entries, dense steps take about a millisecond and are the more exact.
_MOST_DENSE_VARIABLES, _MOST_DENSE_ENTRIES = 100, 10**6


class ResidualPoint(Point):
    problem: "Residuals"
    weights: Weights | None = None
    met: tuple[str, ...] = ()  # The names of the caller's tolerances that hold here.

    def __init__(self, problem: "Residuals", x: Array, residuals: Array) -> None:
        self.residuals = self.slopes = residuals  # The second is the cost's gradient in the first.
        if problem.loss is None:
            super().__init__(problem, x, _core.dot(residuals, residuals) / 2)
            return
        self.weights = problem.loss(residuals)
        self.slopes = self.weights.slopes
        super().__init__(problem, x, self.weights.cost)

    @lazy
    def jacobian(self) -> Any:
        """A dense one lies by columns. Otherwise it is a sparse matrix or a LinearOperator."""
        return self.problem.jacobian(self)

    @lazy
    def products(self) -> Products:
        """With a Jacobian that is not dense."""
        return products_of(self.jacobian)

    def state(self) -> dict[str, Any]:
        return {"cost": self.value}

    @property
    def noise(self) -> float:
        rounding, deviations = (
            ROUNDING_UNITS * self.problem.eps * abs(self.value),
            self.problem.deviations,
        )
        if deviations is None:
            return rounding
        spread = _core.distance((np.abs(self.slopes) + deviations) * deviations)
        return max(rounding, NOISE_DEVIATIONS * spread)


class Residuals(Objective):
    """Here `differences` are those of the residuals, and `njev` counts Jacobians."""

    # The candidates for the answer, which leave out the points of differences and of checks.
    trials, max_trials = 0, math.inf
    is_dense: bool | None = None  # Whether the steps are. The first Jacobian decides.
    # Turns a dense Jacobian back into the caller's kind.
    as_given: Function | None = None
    _recalibrates_at, _has_long_steps = math.inf, False

    def __init__(
        self,
        domain: Domain,
        fun: Function,
        args: object,
        jac: object,
        steps: Steps | None,
        loss: RobustLoss | None,
        sparsity: Any = None,
    ) -> None:
        if jac is True:
            raise TypeError("jac must be a function that returns the Jacobian of the residuals")
        super().__init__(domain, fun, args, jac, steps=steps)
        self.loss, self._count = loss, 0
        self._sparsity = None if self._jac else sparsity
        self.gradient_is_given |= sparsity is not None

    @property
    def deviations(self) -> Array | None:
        return self.differences.deviations

    def _read_sample(self, returned: Any, x: Array) -> Array:
        if x.dtype is not FLOAT64 and x.dtype.kind == "c":
            return complex_values("the value of fun", returned).ravel()
        if type(returned) is np.ndarray and returned.dtype is FLOAT64:
            residuals: Array = returned.flatten()
        elif returned is None:
            raise TypeError("the value of fun is None; is a return statement missing?")
        else:
            self.note_precision(returned)
            residuals = real_array("the residuals", returned).astype(np.float64).ravel()
        if residuals.size != self._count or not self._count:
            if self._count:
                raise ValueError(f"fun returned {self._count} residuals, and then {residuals.size}")
            if residuals.size == 0:
                raise ValueError("fun returned no residuals")
            self._count = residuals.size
            self._prepare_differences()
        return residuals

    def _prepare_differences(self) -> None:
        shape = self._count, self.domain.size
        if self._sparsity is not None:
            self.differences.pattern = Pattern("jac_sparsity", self._sparsity, shape)
        elif self._jac is None:
            remedy = "give its pattern as jac_sparsity, or a jac that returns a sparse matrix"
            check_dense_size("the Jacobian", *shape, remedy)

    def at(self, x: Array) -> Point:
        if self.trials >= self.max_trials:
            raise EvaluationsSpent(f"max_nfev={self.max_trials}")
        self.trials += 1
        return self.consider(self.probe(x))

    def probe(self, x: Array) -> ResidualPoint:
        return ResidualPoint(self, x, self._read_sample(self.call(x), x))

    def jacobian(self, point: ResidualPoint) -> Any:
        self.njev += 1
        if self._jac is None:
            matrix = self.differences(point.x, point.residuals, self.eps)
        else:
            matrix = self._checked_jacobian(self._jac(self.shaped(point.x), *self._args))
        if self.is_dense is None:
            self._choose_form(matrix)
        if self.is_dense:
            return matrix if self._jac is None and not self.as_given else dense(matrix, "F")
        if is_operator(matrix) or self._jac is None:
            return matrix
        # The caller may reuse its own.
        return (as_csr("the Jacobian", matrix) if is_sparse(matrix) else matrix).copy()

    def _checked_jacobian(self, matrix: Any) -> Any:
        expected = self._count, self.domain.size
        if not (is_sparse(matrix) or is_operator(matrix)):
            matrix = real_array("the Jacobian", matrix)
            if matrix.size == math.prod(expected) and (matrix.ndim != 2 or 1 in expected):
                matrix = matrix.reshape(expected)
        if matrix.shape != expected:
            raise ValueError(f"the Jacobian has shape {matrix.shape}, but must have {expected}")
        return matrix

    def _choose_form(self, matrix: Any) -> None:
        count, size = matrix.shape
        if isinstance(matrix, np.ndarray):
            self.is_dense = True
            remedy = "have jac return a sparse matrix or a LinearOperator, or give jac_sparsity"
            return check_dense_size("the factor of the Jacobian", size, size, remedy)
        from scipy.sparse import csr_array, csr_matrix, spmatrix
        from scipy.sparse.linalg import aslinearoperator

        self.is_dense = size <= _MOST_DENSE_VARIABLES and count * size <= _MOST_DENSE_ENTRIES
        if is_operator(matrix) and not has_transpose(matrix):
            check_dense_size("the Jacobian", max(count, size), size, "give its operator an rmatvec")
            self.is_dense = True
        is_old = isinstance(matrix if self._jac else self._sparsity, spmatrix)
        self.as_given = (
            aslinearoperator if is_operator(matrix) else csr_matrix if is_old else csr_array
        )

    def gradient(self, point: Any) -> Array:
        if isinstance(point.jacobian, np.ndarray):
            return np.asarray(point.slopes.dot(point.jacobian))
        return np.asarray(point.products.transposed_times(point.slopes))

    def gradient_at(self, x: Array) -> Array:
        return self.probe(x).gradient

    def is_calibrated(self, point: Any) -> bool:
        return bool(point.value >= self._recalibrates_at)

    def calibrate(self, point: Any) -> Point:
        """Long differences lead across such noise, and short ones down a smooth piece of it.

        So the two take turns, for as long as they gain anything.
        """
        differences = self.differences
        if self._has_long_steps:
            differences.ignore_noise(self.eps)
            self._has_long_steps, self._recalibrates_at = (
                False,
                point.value - _FALL_IN_NOISE * abs(point.value),
            )
            return self.renew(point)
        differences.noise_spacings = _WIDE_SPACING, NOISE_SPACING
        differences.measure_noise(point.x, point.residuals, self.eps)
        self._has_long_steps = (
            point.noise > _COARSE * abs(point.value) and not self.gradient_is_exact
        )
        share = _FALL_IN_NOISE if self._has_long_steps else _FALL_IF_SMOOTH
        self._recalibrates_at = point.value - share * abs(point.value)
        return self.renew(point)

    def renew(self, point: Any) -> Point:
        return point if self.gradient_is_exact else ResidualPoint(self, point.x, point.residuals)

    def gradient_errors(self, point: Point) -> float:
        return 0.0  # Levenberg-Marquardt has its own test, which allows for noise.

    def curvatures(self, point: Any, direction: Array) -> Array:
        if not self.is_dense:
            return np.asarray(point.products.normal_blocks(None).diagonal() * direction)
        return np.asarray(np.einsum("ki,ki->i", point.jacobian, point.jacobian) * direction)
