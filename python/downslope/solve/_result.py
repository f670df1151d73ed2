"""How a run ended, and what it found."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from downslope._engine.checks import Array
from downslope._engine.pickling import Stored
from downslope.solve._history import History


class Status(enum.Enum):
    """Why a run ended. The first four are successes."""

    CONVERGED = 0
    """A test of convergence held at x."""
    TARGET_REACHED = 1
    """The objective at x is at or below the `TargetValue`."""
    EARLY_STOPPED = 2
    """The validation score stopped improving. x is the point with the best score."""
    COMPLETED = 3
    """`train` ran all its epochs, and had no tolerance to meet."""
    MAX_ITER = 4
    """The iterations ran out. x is the last iterate, or the best for the subgradient method."""
    TIME_LIMIT = 5
    """The `TimeLimit` passed. x is as for MAX_ITER."""
    CALLBACK = 6
    """The callback ended the run. x is as for MAX_ITER."""
    INTERRUPTED = 7
    """Ctrl-C ended the run. x is as for MAX_ITER."""
    STALLED = 8
    """Progress stopped at a point that could not be shown to be a minimum."""
    DIVERGED = 9
    """The iterates or the objective ran away. `minimize` returns the lowest point that it saw."""
    NON_FINITE = 10
    """The objective, its gradient or a constraint is NaN or infinite at the start."""
    WRONG_GRADIENT = 11
    """The gradient disagrees with the objective at x."""
    INFEASIBLE = 12
    """The constraints could not be met. x is where their violation stopped falling."""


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

    >>> result = ds.minimize(np.square, 0.0, constraints=ds.Equality(lambda x: x - 1))
    >>> result.kkt.feasibility < 1e-8
    True
    """

    stationarity: float
    """Of the gradient of the Lagrangian, projected where there is a set."""
    feasibility: float
    """Of max(g, 0) and h."""
    complementarity: float
    """Of α·g."""

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value


@dataclass
class Result(Stored):
    """What `minimize` and `train` return. As in SciPy, `result["x"]` is `result.x`."""

    x: Any
    fun: float
    """The objective at x, with the `l1` term."""
    jac: Array | None
    """The gradient of the caller's function at x, without the `l1` term."""
    nit: int
    nfev: int
    """Calls of the objective, those for finite differences included."""
    njev: int
    success: bool
    status: Status
    message: str
    history: History = field(repr=False)
    multipliers: list[Array] = field(default_factory=list)
    """One array for each constraint, in their order."""
    dual_value: float | None = None
    """The Lagrangian at x and the multipliers. For a convex problem, it bounds the optimum."""
    kkt: KKT | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
