"""The arguments of one call of `minimize`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from downslope._engine.sets import ConvexSet
from downslope._engine.settings import LearningRate
from downslope.solve._loops.judge import ScipyTolerances
from downslope.solve._methods.line_search import _Search
from downslope.solve._problem.arrays import Function
from downslope.solve._tracking.monitor import Stop
from downslope.solve._tracking.stop import _Rule


@dataclass
class Request:
    """`_dialect` rewrites it in our own terms, which leaves no `bounds` or `tol`."""

    fun: Function
    x0: ArrayLike
    args: object = ()
    method: Any = "auto"
    jac: Any = None
    hess: Any = None
    hessp: Any = None
    bounds: Any = None
    constraints: Any = ()
    tol: float | None = None
    callback: Function | None = None
    options: Mapping[str, Any] | None = None
    lr: LearningRate | None = None
    line_search: str | _Search | None = None
    project: ConvexSet | None = None
    l1: float = 0.0
    stop: Stop = None
    max_iter: int | None = None
    max_evaluations: int | None = None
    x_scale: ArrayLike | None = None
    progress: bool = False
    workers: Any = None
    # What SciPy's options add.
    extra_rules: list[_Rule] = field(default_factory=list)
    absolute_step: ArrayLike | None = None
    relative_step: ArrayLike | None = None
    hess_inv_is_dense: bool | None = None  # None leaves it to the size of the problem.
    is_strict: bool = False  # Whether it comes from `downslope.optimize`.
    tolerances: ScipyTolerances | None = None
