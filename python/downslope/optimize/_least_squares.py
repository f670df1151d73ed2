"""SciPy's `least_squares`."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from downslope import solve
from downslope._engine.checks import Array, choice, integer, number, real_array
from downslope.solve import Function, Status

_EPS = 2.0**-52
# SciPy's default limit is 100 evaluations for each variable. Ours are worth less at first, since
# they keep parameters from running off.
_EVALUATIONS_PER_VARIABLE = 100 * solve.LIMIT_FACTOR
_INSIDE = 1e-10  # SciPy starts this far from a bound, where a model may not be defined.
_FIELDS = ("x", "cost", "fun", "jac", "grad", "optimality", "active_mask", "njev")


def least_squares(
    fun: Function,
    x0: Any,
    jac: Function | str = "2-point",
    bounds: Any = (-np.inf, np.inf),
    method: str = "trf",
    ftol: float | None = 1e-8,
    xtol: float | None = 1e-8,
    gtol: float | None = 1e-8,
    x_scale: Any = None,
    loss: str | Function = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: Mapping[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    callback: Function | None = None,
    workers: Any = None,
) -> Any:
    """Minimize half the sum of a loss of the squared residuals, and return an `OptimizeResult`.

    Every `method` runs Levenberg-Marquardt. As in SciPy, `status` is above 0 after a success.

    Args:
        fun, x0, jac, bounds, method, ftol, xtol, gtol, x_scale, loss, f_scale, diff_step, max_nfev,
            jac_sparsity, verbose, args, kwargs, callback, workers: As for
            `scipy.optimize.least_squares`.
        tr_solver, tr_options: They change nothing, since the Jacobian's kind chooses the solver.

    Examples:
        >>> from downslope import optimize
        >>> y = np.array([1.0, 1.1, 0.9, 50.0])
        >>> optimize.least_squares(lambda m: m - y, 0, loss="cauchy", f_scale=0.2).x.round(2)
        array([1.])

    References:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978.
    """
    is_minpack = choice("method", method, ("trf", "dogbox", "lm")) == "lm"
    if not callable(jac):
        choice("jac", jac, ("2-point", "3-point", "cs"))
    choice("tr_solver", tr_solver, (None, "exact", "lsmr"))
    if verbose not in (0, 1, 2):
        raise ValueError(f"verbose must be 0, 1 or 2, not {verbose!r}")
    if np.iscomplexobj(x0):
        raise ValueError("x0 must be real")
    if (x := np.atleast_1d(real_array("x0", x0))).ndim > 1:
        raise ValueError(f"x0 must have at most one dimension, but has shape {x.shape}")
    ftol, xtol, gtol = _checked_tolerances(ftol=ftol, xtol=xtol, gtol=gtol)
    most = _EVALUATIONS_PER_VARIABLE * x.size if max_nfev is None else max_nfev

    if kwargs:
        fun = functools.partial(fun, **kwargs)
        jac = functools.partial(jac, **kwargs) if callable(jac) else jac
    request = solve.Request(fun, x, tuple(args), jac=jac, callback=callback, is_strict=True)
    request.project, request.x_scale = checked_box(bounds, x), x_scale
    request.relative_step, request.workers, request.progress = diff_step, workers, verbose == 2
    request.max_iter = most = integer("max_nfev", min(most, 2**53), at_least=1)
    tolerances = solve.Tolerances(ftol, xtol, *((0, gtol) if is_minpack else (gtol, 0)))
    settings = loss, f_scale, tolerances, most, jac_sparsity
    result, problem, met = solve.solve_least_squares(request, *settings)
    if result.status is Status.NON_FINITE and (sides := np.asarray(result.active_mask)).any():
        request.x0 = x - sides * _INSIDE * np.maximum(np.abs(x), 1)
        result, problem, met = solve.solve_least_squares(request, *settings)

    if result.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    if result.status is Status.NON_FINITE:
        name = "Jacobian is" if math.isfinite(result.cost) else "Residuals are"
        raise ValueError(f"{name} not finite in the initial point; start elsewhere")
    fields = OptimizeResult((name, getattr(result, name)) for name in _FIELDS)
    fields.update(nfev=problem.trials, success=result.success, message=result.message)
    fields["status"] = _status(result.status, met)
    if is_minpack and not callable(jac):
        fields["njev"] = None
    if verbose:
        print(result.message)
        print(f"The cost is {result.cost:.4e} after {problem.trials} evaluations.")
    return fields


def _status(status: Status, met: tuple[str, ...]) -> int:
    """A stall has no number in SciPy, and gets that of the limit, which it would have reached."""
    if status is not Status.CONVERGED:
        return -2 if status is Status.CALLBACK else 0
    if "gtol" in met:
        return 1
    return 4 if len(met) == 2 else 3 if "xtol" in met else 2


def _checked_tolerances(**given: float | None) -> list[float]:
    values = [0.0 if tol is None else number(name, tol) for name, tol in given.items()]
    for name, tol in given.items():
        if tol is not None and tol < _EPS:
            warnings.warn(f"Setting `{name}` below the machine epsilon turns it off", stacklevel=3)
    if max(values) < _EPS:
        raise ValueError("at least one of ftol, xtol and gtol must be above the machine epsilon")
    return values


def checked_box(bounds: Any, x: Array) -> Any:
    """The bounds as a set, which must hold x, or None if all are infinite."""
    if is_unbounded(bounds):
        return None
    box = solve.box_from_sides(bounds, x.shape)
    if np.any(x < box.lower) or np.any(x > box.upper):
        raise ValueError("Initial guess is outside of provided bounds")
    return box if np.isfinite(box.lower).any() or np.isfinite(box.upper).any() else None


def is_unbounded(bounds: Any) -> bool:
    """Whether they are the default."""
    is_plain = type(bounds) is tuple and all(type(bound) is float for bound in bounds)
    return is_plain and bounds == (-math.inf, math.inf)
