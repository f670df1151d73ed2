"""Translates a call, runs it, and adds the fields that SciPy's result would have."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope._engine.checks import choice
from downslope.solve import _driver
from downslope.solve._constraints.stated import Interval
from downslope.solve._dialect import options as names
from downslope.solve._dialect.callbacks import adapt_callback
from downslope.solve._dialect.feasible_set import (
    box_from_bounds,
    slsqp_multipliers,
    stated_constraints,
)
from downslope.solve._methods.choice import METHODS
from downslope.solve._problem.arrays import flat_start
from downslope.solve._problem.point import Point
from downslope.solve._request import Request
from downslope.solve._tracking.result import Result
from downslope.solve._tracking.watch import Iterate, check_callback

SCIPY_METHODS = (*names.QUASI_NEWTON, *names.NEWTON, *names.CONSTRAINED, *names.DERIVATIVE_FREE)
_SCIPY_ARGUMENTS = 12  # The first fields of a request, which are SciPy's in SciPy's order.


def method_name(method: object) -> str:
    name = "auto" if method is None else method.lower() if isinstance(method, str) else method
    return str(choice("method", name, (*METHODS, *SCIPY_METHODS)))


def run_request(request: Request, is_from_scipy: bool = False) -> Any:
    if callable(request.method) or (name := method_name(request.method)) in names.DERIVATIVE_FREE:
        return _pass_to_scipy(request)
    if not isinstance(request.options, Mapping | None):
        raise TypeError(f"options must be a dict, not {request.options!r}")
    options = dict(request.options or {})
    # None of these was ever ours, so the program is SciPy's and gets SciPy's conventions.
    is_scipys = is_from_scipy or request.method not in METHODS
    start, shape = flat_start("x0", request.x0)
    request.constraints = stated_constraints(request.constraints, shape)
    forms = [isinstance(constraint, Interval) for constraint in request.constraints]
    if not shape and (
        is_scipys or any(forms) or request.bounds is not None or request.tol is not None
    ):
        request.x0, shape = start, start.shape
    if request.bounds is not None:
        if request.project is not None:
            raise ValueError("give bounds or project, not both")
        request.project = box_from_bounds(request.bounds, shape)

    request.method = names.own_method(name, request)
    if name in names.WITHOUT_HESSIAN and is_scipys:
        request.hess = request.hessp = None
    if hasattr(request.hess, "update"):  # A quasi-Newton strategy, such as SciPy's BFGS().
        request.hess = None
    request.hess_inv_is_dense = {"bfgs": True, "l-bfgs-b": False}.get(name)
    is_shown = any([options.pop("disp", False), options.pop("verbose", 0)])
    request.progress = request.progress or is_shown
    iterates = [start.reshape(shape)] if options.pop("return_all", False) else None
    names.translate_options(name, request, options)
    if is_scipys:
        names.add_defaults(name, request, start.size)
    request.options = options
    heeds_answer = name not in SCIPY_METHODS or name == "trust-constr"
    request.callback = _watcher(request.callback, is_scipys, heeds_answer, iterates)

    result = _driver.solve(request)
    if iterates is not None:
        vars(result)["allvecs"] = iterates
    if name == "trust-constr":
        _add_trust_constr_fields(result)
    if forms and all(forms):
        vars(result)["multipliers"] = slsqp_multipliers(request.constraints, result.multipliers)
    if is_shown:
        print(result.message)
        print(f"f = {result.fun:.8g} after {result.nit} iterations and {result.nfev} evaluations.")
    return result


def _watcher(given: Any, is_scipys: bool, heeds_answer: bool, iterates: list[Any] | None) -> Any:
    if check_callback(given) is None and iterates is None:
        return None
    callback = None if given is None else adapt_callback(given, is_scipys, False)

    def watch(point: Point, iterate: Iterate) -> object:
        if iterates is not None:
            iterates.append(iterate.x.copy())
        answer = callback(point, iterate) if callback else None
        return answer if heeds_answer else None

    return watch


def _add_trust_constr_fields(result: Result) -> None:
    kkt = result.kkt
    vars(result).update(
        v=list(result.multipliers),
        grad=result.jac,
        niter=result.nit,
        optimality=kkt.stationarity if kkt else result.history.get("grad_norm", [np.nan])[-1],
        constr_violation=kkt.feasibility if kkt else 0.0,
    )


def _pass_to_scipy(request: Request) -> Any:
    from scipy import optimize

    fields = dataclasses.fields(request)
    for field in fields[_SCIPY_ARGUMENTS:]:
        value = getattr(request, field.name)
        if (
            field.default is not dataclasses.MISSING
            and value is not field.default
            and np.any(value != field.default)
        ):
            raise ValueError(
                f"method {request.method!r} is run by SciPy, which takes no {field.name}; "
                "use its options"
            )
    arguments = {field.name: getattr(request, field.name) for field in fields[:_SCIPY_ARGUMENTS]}
    return optimize.minimize(**arguments)
