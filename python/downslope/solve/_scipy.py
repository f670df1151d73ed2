"""Our methods as `method=` of `scipy.optimize.minimize`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from downslope._engine.checks import Array, choice
from downslope.sets import Box
from downslope.solve._choice import METHODS
from downslope.solve._constraints import Equality, Inequality, _Constraint
from downslope.solve._minimize import minimize
from downslope.solve._objective import Function
from downslope.solve._result import Status
from downslope.solve._stop import GradientNorm
from downslope.solve._watch import Callback

_KEYWORDS = ("lr", "line_search", "project", "l1", "stop", "max_iter", "progress")


def scipy_method(name: str = "auto", **keywords: Any) -> Callable[..., Any]:
    """A `method=` for `scipy.optimize.minimize`, with SciPy's bounds, constraints and callbacks.

    `keywords`, and SciPy's `options`, hold the keywords of `ds.minimize` and the method's options.
    `tol` and `gtol` become a `GradientNorm`, `maxiter` is `max_iter` and `disp` is `progress`.
    """
    choice("name", name, METHODS)

    def method(
        fun: Function,
        x0: Array,
        args: tuple[Any, ...] = (),
        jac: Any = None,
        hess: Any = None,
        hessp: Any = None,
        bounds: Any = None,
        constraints: Any = (),
        callback: Function | None = None,
        **options: Any,
    ) -> Any:
        from scipy.optimize import OptimizeResult

        options = {**keywords, **keywords.get("options", {}), **options}
        options.pop("options", None)
        ours = {key: options.pop(key) for key in _KEYWORDS if key in options}
        if "maxiter" in options:
            ours["max_iter"] = options.pop("maxiter")
        if options.pop("disp", False):
            ours["progress"] = True
        if (tol := options.pop("gtol", options.pop("tol", None))) is not None:
            ours.setdefault("stop", GradientNorm(tol))
        if bounds is not None:
            if ours.get("project") is not None:
                raise ValueError("give bounds or project, not both")
            ours["project"] = _box(bounds)
        given = constraints if isinstance(constraints, list | tuple) else [constraints]
        ours["constraints"] = [c for theirs in given if theirs for c in _constraints(theirs, x0)]
        ours["callback"] = callback and _callback(callback)

        result = minimize(fun, x0, args, name, jac, hess, hessp, options=options, **ours)
        if result.status is Status.INTERRUPTED:
            raise KeyboardInterrupt  # SciPy's callers expect no result.
        fields = {key: value for key, value in vars(result).items() if value is not None}
        return OptimizeResult(fields, status=0 if result.success else result.status.value)

    return method


def _box(bounds: Any) -> Box:
    if hasattr(bounds, "lb"):
        return Box(bounds.lb, bounds.ub)
    return Box(
        [-np.inf if lower is None else lower for lower, _ in bounds],
        [np.inf if upper is None else upper for _, upper in bounds],
    )


def _callback(callback: Function) -> Callback:
    from scipy.optimize import OptimizeResult

    if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
        return lambda iterate: callback(intermediate_result=OptimizeResult(vars(iterate)))
    return lambda iterate: callback(iterate.x)


def _constraints(theirs: Any, x0: Array) -> Iterator[_Constraint]:
    """Each of SciPy's three forms says lower ≤ fun(x) ≤ upper."""
    fun: Function
    jac: Function | None
    if isinstance(theirs, Mapping):
        args, derivative = theirs.get("args", ()), theirs.get("jac")
        equal = choice("a constraint's type", theirs["type"], ("eq", "ineq")) == "eq"
        fun, lower, upper = (lambda x: theirs["fun"](x, *args)), 0, 0 if equal else np.inf
        jac = (lambda x: derivative(x, *args)) if callable(derivative) else None
    elif hasattr(theirs, "A"):
        fun, jac, lower, upper = (
            (lambda x: theirs.A @ x),
            (lambda x: theirs.A),
            theirs.lb,
            theirs.ub,
        )
    else:
        fun, lower, upper = theirs.fun, theirs.lb, theirs.ub
        jac = theirs.jac if callable(theirs.jac) else None
    lows, highs, _ = np.broadcast_arrays(lower, upper, np.ravel(fun(x0.copy())))

    def side(kind: type[_Constraint], rows: Array, sign: int, bound: Array) -> _Constraint:
        def jacobian(x: Array) -> Any:
            matrix: Any = jac(x) if jac else None
            matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else np.atleast_2d(matrix)
            return sign * matrix[np.flatnonzero(rows)]

        return kind(lambda x: sign * (np.ravel(fun(x))[rows] - bound[rows]), jac and jacobian)

    for kind, rows, sign, bound in (
        (Equality, lows == highs, 1, lows),
        (Inequality, (lows != highs) & (lows > -np.inf), -1, lows),
        (Inequality, (lows != highs) & (highs < np.inf), 1, highs),
    ):
        if rows.any():
            yield side(kind, rows, sign, bound)
