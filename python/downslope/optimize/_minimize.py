"""SciPy's `minimize`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize

from downslope import solve
from downslope.sets import Box
from downslope.solve import Function, Status

_CALLBACK = 99  # SciPy's status after a `StopIteration`, for every method but "trust-constr".
# Each method's status on convergence, at a limit, without a finite start, with constraints that
# cannot be met, and for any other failure.
_STATUSES = {
    "bfgs": (0, 1, 3, 2, 2),
    "cg": (0, 1, 3, 2, 2),
    "newton-cg": (0, 1, 3, 2, 2),
    "l-bfgs-b": (0, 1, 2, 2, 2),
    "tnc": (0, 3, 4, -1, 4),
    "slsqp": (0, 9, 4, 4, 8),
    "trust-constr": (1, 0, 4, 4, 4),
    **dict.fromkeys(("dogleg", "trust-ncg", "trust-krylov", "trust-exact"), (0, 1, 3, 2, 2)),
}
_PLACES = {Status.CONVERGED: 0, Status.MAX_ITER: 1, Status.NON_FINITE: 2, Status.INFEASIBLE: 3}
_NOT_SCIPYS = ("history", "dual_value", "kkt")  # Fields of our own result.


def minimize(
    fun: Function,
    x0: Any,
    args: Any = (),
    method: str | Function | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Function | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Function | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Minimize fun(x, *args), and return SciPy's `OptimizeResult`.

    The method's name selects our method for the same job. The methods without derivatives, and a
    function as `method`, are run by SciPy.

    Args:
        fun, x0, args, method, jac, hess, hessp, bounds, constraints, tol, callback, options: As for
            `scipy.optimize.minimize`.

    Examples:
        >>> from downslope import optimize
        >>> result = optimize.minimize(optimize.rosen, [-1.2, 1], method="L-BFGS-B")
        >>> result.status, result.x.round(4)
        (0, array([1., 1.]))

    References:
        Nocedal and Wright, Numerical Optimization, second edition, 2006.
    """
    if method is None:
        method = "SLSQP" if constraints else "BFGS" if bounds is None else "L-BFGS-B"
    rest = jac, hess, hessp, bounds, constraints, tol, callback, options
    if not isinstance(method, str) or (name := method.lower()) not in _STATUSES:
        return optimize.minimize(fun, x0, args, method, *rest)
    if (x0 := np.atleast_1d(x0)).ndim != 1:
        raise ValueError(f"'x0' must only have one dimension, but has shape {x0.shape}")
    if name in solve.WITHOUT_HESSIAN and (hess is not None or hessp is not None):
        given = (
            "Hessian information (hess)" if hess is not None else "Hessian-vector products (hessp)"
        )
        warnings.warn(f"Method {method} does not use {given}.", RuntimeWarning, stacklevel=2)

    request = solve.Request(fun, x0, args, method, *rest, is_strict=True)
    result = solve.run_request(request, is_from_scipy=True)
    if result.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    fields = optimize.OptimizeResult(
        item for item in vars(result).items() if item[0][0] != "_" and item[0] not in _NOT_SCIPYS
    )
    fields["status"] = _STATUSES[name][_PLACES.get(result.status, -1)]
    if result.status is Status.CALLBACK:
        fields["status"] = 3 if name == "trust-constr" else _CALLBACK
        fields["message"] = "`callback` raised `StopIteration`."
    if name == "slsqp":
        fields["multipliers"] = np.asarray(result.multipliers, float)
    else:
        del fields["multipliers"]
    if isinstance(box := request.project, Box) and not (
        (jac is True or callable(jac)) and all(callable(one.jac) for one in request.constraints)
    ):
        # As in SciPy, since no difference can move a variable that its bounds fix.
        fields["jac"] = np.where(np.equal(box.lower, box.upper), np.nan, result.jac)
    if (
        options
        and options.get("disp")
        and not result.success
        and result.status is not Status.CALLBACK
    ):
        is_limit = result.status is Status.MAX_ITER
        lead = "Maximum number of iterations or evaluations exceeded. " * is_limit
        warnings.warn(lead + result.message, optimize.OptimizeWarning, stacklevel=2)
    if "_secants" in vars(result):
        fields["hess_inv"] = result.hess_inv
    return fields
