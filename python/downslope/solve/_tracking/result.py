"""How a run ended, and what it found."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from downslope._engine.checks import Array
from downslope._engine.pickling import Stored
from downslope.solve._tracking.history import History


class Status(enum.IntEnum):
    """Why a run ended. The first four are successes.

    Each equals its number, so `status == 0` means convergence, as in SciPy. Unlike 0, each is true.

    Attributes:
        CONVERGED: A test of convergence held at x.
        TARGET_REACHED: The objective at x is at or below the `TargetValue`.
        EARLY_STOPPED: The validation score stopped improving. x is the point with the best score.
        COMPLETED: `train` ran all its epochs, and had no tolerance to meet.
        MAX_ITER: The iterations or evaluations ran out. x is the best point, or the last if `lr` is
            set.
        TIME_LIMIT: The `TimeLimit` passed. x is as for MAX_ITER.
        CALLBACK: The callback ended the run. x is as for MAX_ITER.
        INTERRUPTED: Ctrl-C ended the run. x is as for MAX_ITER.
        STALLED: Progress stopped at a point that could not be shown to be a minimum.
        DIVERGED: The iterates or the objective ran away. `minimize` returns the lowest point that
            it saw.
        NON_FINITE: The objective, its gradient or a constraint is NaN or infinite at the start.
        WRONG_GRADIENT: The gradient disagrees with the objective at x.
        INFEASIBLE: The constraints could not be met. x is where their violation stopped falling.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, max_iter=1).status
        <Status.MAX_ITER: 4>
    """

    __str__ = enum.Enum.__str__
    __format__ = enum.Enum.__format__

    def __bool__(self) -> bool:
        return True

    CONVERGED = 0
    TARGET_REACHED = 1
    EARLY_STOPPED = 2
    COMPLETED = 3
    MAX_ITER = 4
    TIME_LIMIT = 5
    CALLBACK = 6
    INTERRUPTED = 7
    STALLED = 8
    DIVERGED = 9
    NON_FINITE = 10
    WRONG_GRADIENT = 11
    INFEASIBLE = 12


_SUCCESSES = (Status.CONVERGED, Status.TARGET_REACHED, Status.EARLY_STOPPED, Status.COMPLETED)


class Verdict(NamedTuple):
    status: Status
    message: str

    @property
    def success(self) -> bool:
        return self.status in _SUCCESSES


INTERRUPTED = Verdict(Status.INTERRUPTED, "Interrupted. Continue from x to go on.")


@dataclass(frozen=True)
class KKT(Stored):
    """The residuals of the optimality conditions. Each is a largest magnitude.

    Attributes:
        stationarity: That of the gradient of the Lagrangian, projected where there is a set.
        feasibility: That of max(g, 0) and h.
        complementarity: That of α·g.

    Examples:
        >>> result = ds.minimize(np.square, 0.0, constraints=ds.Equality(lambda x: x - 1))
        >>> result.kkt.feasibility < 1e-8
        True
    """

    stationarity: float
    feasibility: float
    complementarity: float

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value


@dataclass
class Result(Stored, Mapping[str, Any]):
    """What `minimize` and `train` return. As in SciPy, it is also a mapping of its fields.

    Attributes:
        x: The point that was found.
        fun: The objective at x, with the `l1` term.
        jac: The gradient of the caller's function at x, without the `l1` term.
        nit: The iterations, or the epochs of `train`.
        nfev: Calls of the objective, those for finite differences included.
        njev: The gradients that were computed.
        success: Whether `status` is one of the successes.
        status: Why the run ended.
        message: The same in words, with what to do about a failure.
        history: A few figures for each iteration.
        multipliers: One array for each constraint, in their order. SciPy's forms give one, as SLSQP
            does.
        dual_value: The Lagrangian at x and the multipliers. For a convex problem, it bounds the
            optimum.
        kkt: The residuals of the optimality conditions, under constraints.

    Examples:
        >>> result = ds.minimize(lambda x: (x - 2) ** 2, 0.0)
        >>> result.success, round(float(result["x"]), 6)
        (True, 2.0)
    """

    x: Any
    fun: float
    jac: Array | None
    nit: int
    nfev: int
    njev: int
    success: bool
    status: Status
    message: str
    history: History = field(repr=False)
    multipliers: list[Array] = field(default_factory=list)
    dual_value: float | None = None
    kkt: KKT | None = None

    def covariance(self) -> Array:
        """The inverse of the Hessian at x, as an (n, n) matrix over the flattened variables.

        If the objective is a negative log-likelihood, this is the covariance of the estimate. The
        Hessian is the caller's, or else comes from 2n gradients. Under bounds and constraints it
        is that of the Lagrangian, on the space that the active ones leave free, so a variable at
        a bound has no variance.

        Raises:
            numpy.linalg.LinAlgError: If that Hessian is not positive definite.

        Examples:
            >>> ds.minimize(lambda x: x @ x / 8, [1.0, 2.0]).covariance().round(3) + 0
            array([[4., 0.],
                   [0., 4.]])
        """
        compute: Callable[[], Array] | None = vars(self).get("_covariance")
        if compute is None:
            raise ValueError(
                "this result does not hold its objective: covariance() needs one that minimize "
                "has just returned, and not one from train, a copy or a pickle"
            )
        return compute()

    @property
    def hess_inv(self) -> Any:
        """L-BFGS's rough model of the inverse Hessian. `covariance()` is the accurate one.

        As in SciPy, it is a matrix for "BFGS", and an operator with `todense()` for "L-BFGS-B".
        """
        if "hess_inv" not in vars(self):
            if "_secants" not in vars(self):
                raise AttributeError("only L-BFGS without constraints gives hess_inv")
            from scipy.optimize import LbfgsInvHessProduct

            pairs, is_dense = vars(self)["_secants"]
            steps, changes = (
                np.vstack(
                    [np.empty((0, np.size(self.x))), *(p[k] * np.float64(p[k + 2]) for p in pairs)]
                )
                if len(pairs) != 1 or pairs[0][0].ndim == 1
                else pairs[0][k]
                for k in (0, 1)
            )
            operator = LbfgsInvHessProduct(steps, changes)
            self.hess_inv = operator.todense() if is_dense else operator
        return vars(self)["hess_inv"]

    @hess_inv.setter
    def hess_inv(self, value: Any) -> None:
        vars(self)["hess_inv"] = value

    def __getitem__(self, name: str | int) -> Any:
        if name in (0, 1, -1):  # `scipy.optimize.brute` reads its `finish` as (x, fun, error).
            return (self.x, self.fun, int(not self.success))[int(name)]
        return self.hess_inv if name == "hess_inv" and name in self else vars(self)[str(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        names = [name for name in vars(self) if not name.startswith("_")]
        return iter(names + ["hess_inv"] * ("_secants" in vars(self) and "hess_inv" not in names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _to_data(self) -> dict[str, Any]:
        data = {name: value for name, value in vars(self).items() if name != "_covariance"}
        if "_secants" in data:
            data.pop("hess_inv", None)
        return data
