"""SciPy's names for methods and options, in our terms."""

import math
from typing import Any

from downslope._engine.checks import number
from downslope.solve._driver import MAX_ITER
from downslope.solve._loops.judge import ScipyTolerances
from downslope.solve._methods.base import LOOSE_TOLERANCE, TIGHT_TOLERANCE
from downslope.solve._methods.choice import known_options
from downslope.solve._methods.line_search import Wolfe
from downslope.solve._request import Request
from downslope.solve._tracking.stop import GradientNorm, SciPyFtol, SciPyXtol, _Rule

QUASI_NEWTON = ("bfgs", "l-bfgs-b", "tnc")
NEWTON = ("newton-cg", "dogleg", "trust-ncg", "trust-krylov", "trust-exact")
CONSTRAINED = ("slsqp", "trust-constr")
WITHOUT_HESSIAN = (*QUASI_NEWTON, "cg", "slsqp")
DERIVATIVE_FREE = ("nelder-mead", "powell", "cobyla", "cobyqa")

# These tune the inner workings of one of SciPy's methods, and have no counterpart in ours.
_WITHOUT_EFFECT = frozenset(
    """accuracy barrier_tol eta factorization_method hess_inv0 inexact initial_barrier_parameter
    initial_barrier_tolerance initial_constr_penalty initial_tr_radius initial_trust_radius iprint
    maxCGit maxls max_trust_radius mesg_num minfev norm offset rescale sparse_jacobian stepmx
    subproblem_maxiter xrtol""".split()  # noqa: SIM905
)
_KEYWORDS = {
    "maxiter": "max_iter",
    "maxfun": "max_evaluations",
    "workers": "workers",
    "scale": "x_scale",
    "eps": "absolute_step",
    "finite_diff_rel_step": "relative_step",
}
# SciPy's default `gtol` and `ftol`. Its other methods end soon enough by our own test.
_DEFAULTS = {
    "bfgs": (1e-5, 0.0),
    "cg": (1e-5, 0.0),
    "l-bfgs-b": (1e-5, 1e7 * 2.0**-52),
    "slsqp": (1e-5, 1e-6),
}
# Our iterations are not SciPy's, so a default limit is this many times the one there.
LIMIT_FACTOR = 5
_ITERATIONS_PER_VARIABLE = 200  # SciPy's limit for BFGS and most others.


def own_method(name: str, request: Request) -> str:
    """Our method for the job of SciPy's. Unlike SciPy's, it never ignores bounds or constraints."""
    if name in CONSTRAINED or (request.constraints and name in (*QUASI_NEWTON, *NEWTON)):
        return "auto"
    if name in NEWTON:
        return (
            "newton"
            if request.hess is None or isinstance(request.hess, str) or callable(request.hess)
            else "lbfgs"
        )
    if name in QUASI_NEWTON or (name == "cg" and request.bounds is not None):
        return "lbfgs"
    return name


def translate_options(name: str, request: Request, options: dict[str, Any]) -> None:
    """Move SciPy's options into the request. Our methods' own stay, as do unknown ones."""
    if not options and request.tol is None:
        return
    own = known_options(options.get("local", request.method))

    def take(key: str) -> Any:
        return None if key in own else options.pop(key, None)

    for key, keyword in _KEYWORDS.items():
        if (value := take(key)) is not None:
            if key.startswith("max") and isinstance(value, int | float):  # As in maxiter=1e4.
                value = int(min(max(value, 0), 2**53))
            setattr(request, keyword, value)
    if (memory := take("maxcor")) is not None and not request.constraints:
        options["memory"] = memory
    conditions = {"sufficient_decrease": take("c1"), "curvature": take("c2")}
    if given := {key: value for key, value in conditions.items() if value is not None}:
        try:
            search = Wolfe(**given, strong=request.project is None)
        except ValueError as error:
            raise ValueError(f"'c1' and 'c2' must have 0 < c1 < c2 < 1: {error}") from None
        request.line_search = request.line_search or search

    tolerances = {key: take(key) for key in ("gtol", "ftol", "xtol")}
    if request.tol is not None:
        key = {"slsqp": "ftol", "newton-cg": "xtol"}.get(name, "gtol")
        if tolerances[key] is None:
            tolerances[key] = number("tol", request.tol, at_least=0)
    least_value = None if name in ("slsqp", "tnc") else 1
    gtol, ftol, xtol = tolerances.values()
    if (
        request.is_strict
        and not request.constraints
        and gtol is not None
        and number("gtol", gtol) >= 0
    ):
        request.tolerances, gtol = ScipyTolerances(gtol, norm=take("norm") or math.inf), None
    request.extra_rules = tolerance_rules(gtol, ftol, xtol, least_value)
    for key in _WITHOUT_EFFECT:
        take(key)


def add_defaults(name: str, request: Request, size: int) -> None:
    """Those that a program written for SciPy relies on, to end its runs."""
    if name in _DEFAULTS and not (request.extra_rules or request.tolerances or request.stop):
        wanted = LOOSE_TOLERANCE if request.is_strict else TIGHT_TOLERANCE
        request.tolerances = ScipyTolerances(*_DEFAULTS[name], name == "slsqp", wanted=wanted)
    if request.is_strict and request.max_iter is None:
        request.max_iter = min(LIMIT_FACTOR * _ITERATIONS_PER_VARIABLE * size, MAX_ITER)


def tolerance_rules(gtol: Any, ftol: Any, xtol: Any, least_value: float | None) -> list[_Rule]:
    """`ftol` is a share of max(|f|, least_value), or absolute if that is None.

    A negative tolerance is left out, since to TNC it means the default.
    """
    rules: list[_Rule] = []
    if gtol is not None and number("gtol", gtol) >= 0:
        rules.append(GradientNorm(gtol))
    if ftol is not None and number("ftol", ftol) > 0:
        rules.append(SciPyFtol(ftol, least_value))
    if xtol is not None and number("xtol", xtol) > 0:
        rules.append(SciPyXtol(xtol))
    return rules
