"""Constraints as the caller states them, and their evaluation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope._engine.checks import Array, real_array
from downslope._engine.pickling import Stored
from downslope.solve._differences import Differences
from downslope.solve._objective import Function, Objective, derivative_or_none


@dataclass(frozen=True)
class _Constraint(Stored):
    fun: Function
    jac: Function | None = None

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"a constraint's fun must be a function of x, not {self.fun!r}")
        derivative_or_none("a constraint's jac", self.jac)


class Inequality(_Constraint):
    """fun(x) ≤ 0, for a number or an array. Note that SciPy's "ineq" has the other sign.

    `jac(x)` returns a dense or sparse matrix with one row for each entry of fun(x).
    """


class Equality(_Constraint):
    """fun(x) = 0, for a number or an array. `jac` is as for `Inequality`."""


def check_constraints(constraints: Any) -> list[_Constraint]:
    given = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
    if constraints is None:
        return []
    for constraint in given:
        if not isinstance(constraint, _Constraint):
            raise TypeError(
                f"each constraint must be a ds.Inequality or ds.Equality, not {constraint!r}; "
                "SciPy's forms work through ds.scipy_method"
            )
    return given


class BoundConstraint:
    """One constraint on flat vectors, with flat values."""

    def __init__(self, index: int, constraint: _Constraint, objective: Objective) -> None:
        self.is_inequality = isinstance(constraint, Inequality)
        self.shape: tuple[int, ...] | None = None
        self.jac = derivative_or_none("jac", constraint.jac)
        self._name, self._fun, self._objective = f"constraint {index}", constraint.fun, objective
        self._differences = Differences(self.values, objective.domain.lower, objective.domain.upper)

    def values(self, x: Array) -> Array:
        values = real_array(f"the value of {self._name}", self._fun(self._objective.shaped(x)))
        if values.dtype == bool:
            raise TypeError(f"{self._name} returned a truth value; return g(x), not g(x) <= 0")
        if self.shape is None:
            self.shape = values.shape
        if values.shape != self.shape:
            raise ValueError(f"{self._name} returned shape {self.shape}, and then {values.shape}")
        return np.array(values, np.float64).ravel()

    def jacobian(self, x: Array, values: Array) -> Any:
        """A dense or CSR matrix of shape (values, variables)."""
        if self.jac is None:
            return self._differences(x, values, self._objective.eps)
        matrix, expected = self.jac(self._objective.shaped(x)), (values.size, x.size)
        name = f"the Jacobian of {self._name}"
        if hasattr(matrix, "tocsr"):
            matrix = matrix.tocsr()
        else:
            matrix = real_array(name, matrix)
            nested = matrix.shape == (*(self.shape or ()), *self._objective.domain.shape)
            if nested or (matrix.size == values.size * x.size and 1 in expected):
                matrix = matrix.reshape(expected)
        if matrix.shape != expected:
            raise ValueError(f"{name} has shape {matrix.shape}, but must have {expected}")
        return matrix


def row_sizes(jacobian: Any) -> Array:
    """The largest magnitude in each row."""
    if jacobian.shape[0] == 0:
        return np.zeros(0)
    largest = abs(jacobian).max(axis=1)
    return np.asarray(largest.toarray() if hasattr(largest, "tocsr") else largest, float).ravel()
