"""Constraints as the caller states them."""

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike

from downslope._engine.pickling import Stored
from downslope.solve._problem.arrays import Function
from downslope.solve._problem.differences import function_or_scheme


@dataclass(frozen=True)
class _Constraint(Stored):
    fun: Function
    jac: Function | str | None = None
    hess: Function | None = None

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"a constraint's fun must be a function of x, not {self.fun!r}")
        function_or_scheme("a constraint's jac", self.jac)
        function_or_scheme("a constraint's hess", self.hess)

    def _limits(self) -> tuple[ArrayLike, ArrayLike]:
        """The constraint is lower ≤ fun(x) ≤ upper."""
        raise NotImplementedError


class Inequality(_Constraint):
    """The constraint fun(x) ≤ 0. Note that SciPy's "ineq" has the other sign.

    Args:
        fun: A function of x alone, which returns a number or an array.
        jac: A function that returns a dense or sparse matrix with one row for each entry of
            fun(x). Without it, the Jacobian comes from finite differences.
        hess: A function of x and a flat vector v, which returns the Hessian of vᵀfun(x). SQP
            uses exact Hessians when the objective and every constraint have one.

    Examples:
        >>> disc = ds.Inequality(lambda x: x @ x - 2)
        >>> ds.minimize(np.sum, [0.0, 0.0], constraints=disc).x.round(6)
        array([-1., -1.])
    """

    def _limits(self) -> tuple[ArrayLike, ArrayLike]:
        return -math.inf, 0.0


class Equality(_Constraint):
    """The constraint fun(x) = 0.

    Args:
        fun: A function of x alone, which returns a number or an array.
        jac: The Jacobian, as for `Inequality`.
        hess: The Hessian of vᵀfun(x), as for `Inequality`.

    Examples:
        >>> line = ds.Equality(lambda x: x.sum() - 1)
        >>> ds.minimize(lambda x: x @ x, [3.0, 0.0], constraints=line).x.round(6)
        array([0.5, 0.5])
    """

    def _limits(self) -> tuple[ArrayLike, ArrayLike]:
        return 0.0, 0.0


@dataclass(frozen=True)
class Interval(_Constraint):
    """lower ≤ fun(x) ≤ upper, which each of SciPy's three forms says."""

    lower: ArrayLike = 0.0
    upper: ArrayLike = 0.0

    def _limits(self) -> tuple[ArrayLike, ArrayLike]:
        return self.lower, self.upper
