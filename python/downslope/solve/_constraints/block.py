"""One of the caller's constraints, checked, on flat vectors and with flat values."""

from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array
from downslope.solve._constraints.stated import Interval, _Constraint
from downslope.solve._problem.arrays import FLOAT64, square_matrix
from downslope.solve._problem.differences import Differences, function_or_scheme
from downslope.solve._problem.objective import Objective, complex_values
from downslope.solve._problem.sparsity import Pattern, as_csr, check_dense_size, sparse_rows

_REMEDY = (
    "give a jac that returns a sparse matrix, or its pattern as jac_sparsity "
    "(finite_diff_jac_sparsity in SciPy's NonlinearConstraint)"
)


class Block:
    _constant: _core.SparseRows | None = None  # The Jacobian of a linear one.

    def __init__(self, index: int, stated: _Constraint, objective: Objective, x: Array) -> None:
        """Evaluates the constraint at x, to learn its shape."""
        self._name, self._fun, self._objective = f"constraint {index}", stated.fun, objective
        self.jac, scheme = function_or_scheme("jac", stated.jac)
        self.hess, _ = function_or_scheme("hess", stated.hess)
        self.jacobian_is_exact = self.jac is not None or scheme == "complex"
        self.is_linear = isinstance(stated, Interval) and stated.is_linear
        domain = objective.domain
        self.differences = Differences(
            self.values, x.size, domain.lower, domain.upper, scheme, objective.steps
        )
        self.differences.set_scales(objective.scales)
        first = self._call(x)
        self.shape, self.first_values = first.shape, first.ravel()
        try:
            self.lower, self.upper = (
                np.full(first.size, limit if type(limit) is float else np.ravel(limit), float)
                for limit in stated._limits()
            )
        except ValueError:
            raise ValueError(
                f"{self._name} returned {first.size} values, but its limits have shapes "
                + " and ".join(str(np.shape(limit)) for limit in stated._limits())
            ) from None
        if self.jac is None and stated.jac_sparsity is not None:
            name = f"the sparsity pattern of {self._name}"
            self.differences.pattern = Pattern(name, stated.jac_sparsity, (first.size, x.size))
        elif self.jac is None:
            check_dense_size(f"the Jacobian of {self._name}", first.size, x.size, _REMEDY)

    def _call(self, x: Array) -> Array:
        """A float64 copy of the values."""
        returned = self._fun(self._objective.shaped(x))
        if isinstance(returned, float):
            return np.array(returned)
        if type(returned) is np.ndarray and returned.dtype is FLOAT64:
            return returned.copy()
        values = real_array(f"the value of {self._name}", returned)
        if values.dtype == bool:
            raise TypeError(f"{self._name} returned a truth value; return g(x), not g(x) <= 0")
        return values.astype(np.float64, "C")

    def values(self, x: Array) -> Array:
        if x.dtype is not FLOAT64 and x.dtype.kind == "c":
            return complex_values(self._name, self._fun(self._objective.shaped(x))).ravel()
        values = self._call(x)
        if values.shape != self.shape:
            raise ValueError(f"{self._name} returned shape {self.shape}, and then {values.shape}")
        return values.ravel()

    def jacobian(self, x: Array, values: Array) -> Any:
        """A dense or sparse matrix of shape (values, variables), which the caller may reuse."""
        if self.jac is None:
            return self.differences(x, values, self._objective.eps)
        matrix, expected = self.jac(self._objective.shaped(x)), (values.size, x.size)
        if type(matrix) is np.ndarray and matrix.dtype is FLOAT64:
            if matrix.shape == expected:
                return matrix
            if matrix.shape == x.shape and values.size == 1:
                return matrix[None]
        name = f"the Jacobian of {self._name}"
        if hasattr(matrix, "tocsr"):
            matrix = as_csr(name, matrix)
        else:
            matrix = real_array(name, matrix)
            nested = matrix.shape == (*self.shape, *self._objective.domain.shape)
            if nested or (matrix.size == values.size * x.size and 1 in expected):
                matrix = matrix.reshape(expected)
        if matrix.shape != expected:
            raise ValueError(f"{name} has shape {matrix.shape}, but must have {expected}")
        return matrix

    def sparse_jacobian(self, x: Array, values: Array) -> _core.SparseRows:
        if self._constant is not None:
            return self._constant
        matrix = sparse_rows(f"the Jacobian of {self._name}", self.jacobian(x, values))
        self._constant = matrix if self.is_linear else None
        return matrix

    def given_hessian(self, x: Array, weights: Array) -> Any:
        assert self.hess is not None
        matrix = self.hess(self._objective.shaped(x), weights.copy())
        return square_matrix(f"the Hessian of {self._name}", matrix, x.size)
