"""Constraints as the caller states them."""

import math
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from downslope._engine.pickling import Stored
from downslope.solve._problem.arrays import Function
from downslope.solve._problem.differences import function_or_scheme


@dataclass(frozen=True)
class _Constraint(Stored):
    fun: Function
    jac: Function | str | None = None
    hess: Function | None = None
    jac_sparsity: Any = field(default=None, kw_only=True, compare=False, repr=False)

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
        hess: A function of x and a flat vector v, which returns the Hessian of vᵀfun(x), dense or
            sparse. SQP uses exact Hessians when the objective and every constraint have one, and
            the interior-point method uses each one that is given.
        jac_sparsity: A matrix with the Jacobian's shape, whose entries mark where that can be other
            than zero. The finite differences then take few calls, and the Jacobian is sparse.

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
        jac_sparsity: The pattern of the Jacobian, as for `Inequality`.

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
    is_linear: bool = False

    def _limits(self) -> tuple[ArrayLike, ArrayLike]:
        return self.lower, self.upper
