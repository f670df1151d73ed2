"""`minimize`: checks its arguments, runs the method and builds the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine.checks import Array, choice, integer, number
from downslope._engine.sets import ConvexSet
from downslope._engine.settings import LearningRate
from downslope.solve import _anneal, _choice
from downslope.solve._constraints import _Constraint, check_constraints
from downslope.solve._domain import Domain
from downslope.solve._lagrangian import Lagrangian, LagrangianPoint, solve_constrained
from downslope.solve._line_search import _Search
from downslope.solve._loop import Run, solve_unconstrained
from downslope.solve._monitor import Monitor, Stop
from downslope.solve._objective import Function, Objective, Point, flat_start
from downslope.solve._result import INTERRUPTED, Result, Verdict
from downslope.solve._stop import TimeLimit, _Tolerance
from downslope.solve._watch import Callback, check_callback, progress_bar

_MAX_ITER, _HOPS = 20_000, 100


def minimize(
    fun: Function,
    x0: ArrayLike,
    args: object = (),
    method: str = "auto",
    jac: Function | bool | str | None = None,
    hess: Function | None = None,
    hessp: Function | None = None,
    *,
    lr: LearningRate | None = None,
    line_search: str | _Search | None = None,
    project: ConvexSet | None = None,
    l1: float = 0.0,
    constraints: _Constraint | Sequence[_Constraint] = (),
    stop: Stop = None,
    max_iter: int | None = None,
    options: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Minimize fun(x, *args) + l1·‖x‖₁ over the set `project`, subject to `constraints`.

    fun, jac, hess, hessp: As in SciPy. `jac=True` means that fun returns (value, gradient), and
        None means finite differences. x is float64, in the shape of x0, which is not changed.
    method: "auto", "lbfgs", "newton", "cg", "gd", "subgradient", "momentum", "nesterov",
        "adagrad", "rmsprop", "adam" or "anneal".
    lr: The rate or schedule of a method that takes fixed steps, or else the first length that the
        line search tries. Left out, it is chosen for you.
    line_search: "armijo", "goldstein", "wolfe", "exact", or an object from `ds.line_search`.
    constraints: Any number of `ds.Inequality` and `ds.Equality`.
    stop: Rules from `ds.stop`. A tolerance or a target replaces the default test of convergence.
    max_iter: 20,000 by default; for "anneal", 100 hops.
    options: The method's own settings, which docs/minimize.md lists.
    callback: Called after each iteration with an object that has `x`, `fun`, `nit`, `nfev` and
        `grad_norm`. It ends the run by returning True or raising StopIteration.

    A run that fails, or that Ctrl-C ends, returns too: check `success`, and read `message`.
    """
    x, shape = flat_start("x0", x0)
    domain = Domain(shape, project, l1)
    objective = Objective(domain, fun, args, jac, hess, hessp)
    objective.unit = min(_core.peak(x) or 1, 1)
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, not {options!r}")
    options, monitor = dict(options or {}), Monitor(stop)

    annealing = choice("method", method, _choice.METHODS) == "anneal"
    hopping = {name: options.pop(name) for name in _anneal.OPTIONS & options.keys() if annealing}
    if annealing:
        method = choice("local", hopping.get("local", "auto"), _choice.METHODS[:-1])
        if monitor._has(_Tolerance):
            raise ValueError(
                "a tolerance would end method 'anneal' at its first local minimum; "
                "use max_iter, TargetValue or TimeLimit"
            )
    solve = _local_solver(objective, method, hess or hessp, lr, line_search, constraints, options)

    if max_iter is None:
        max_iter, total = (_HOPS, _HOPS) if annealing else (_MAX_ITER, None)
    else:
        max_iter = total = integer("max_iter", max_iter)
    run = Run(objective, monitor, max_iter, check_callback(callback))

    def solve_afresh(start: Array) -> tuple[Point, Verdict]:
        limits = [rule.s for rule in monitor._rules if isinstance(rule, TimeLimit)]
        left = max(min(limits, default=math.inf) - monitor._elapsed(), 0)
        return solve(start, Run(objective, Monitor(TimeLimit(left)), _MAX_ITER))

    # A trial point may well lie where the objective overflows, and the methods expect that.
    with progress_bar(progress, total, "it") as run.advance_bar, np.errstate(all="ignore"):
        x = domain.nearest(x)
        try:
            point, verdict = (
                _anneal.anneal(x, solve_afresh, run, hopping) if annealing else solve(x, run)
            )
        except KeyboardInterrupt:
            if run.point is None:
                raise
            point, verdict = run.point, INTERRUPTED
        if monitor._best_x is not None:
            point = point.problem.at(monitor._best_x[0].ravel())
        return _result(point, verdict, run)


def _local_solver(
    objective: Objective,
    method: str,
    hessian: object,
    lr: LearningRate | None,
    line_search: str | _Search | None,
    given_constraints: object,
    options: dict[str, Any],
) -> Callable[[Array, Run], tuple[Point, Verdict]]:
    constraints = check_constraints(given_constraints)
    if method == "auto":
        fixed_rate = lr if line_search is None else None
        method = _choice.automatic(objective.domain, bool(hessian and not constraints), fixed_rate)
    tol = options.pop("feasibility_tol", 1e-8) if constraints else 1
    tol = number("feasibility_tol", tol, above=0)
    if constraints and method == "subgradient":
        raise ValueError(
            "multipliers need a method that converges on a smooth problem; use method='auto', "
            "or give the constraints as project="
        )
    new_method = _choice.choose(method, objective.domain, lr, line_search, options)

    def solve(x: Array, run: Run) -> tuple[Point, Verdict]:
        if not constraints:
            return solve_unconstrained(objective.at(x), new_method(), run)
        return solve_constrained(Lagrangian(objective, constraints, x), x, new_method, run, tol)

    return solve


def _result(point: Point, verdict: Verdict, run: Run) -> Result:
    objective = run.objective
    own = point.own if isinstance(point, LagrangianPoint) else point
    gradient = own.gradient if math.isfinite(own.value) else np.full(own.x.size, math.nan)
    result = Result(
        x=objective.shaped(own.x),
        fun=own.value,
        jac=objective.shaped(gradient),
        nit=run.nit,
        nfev=objective.nfev,
        njev=objective.njev,
        success=verdict.success,
        status=verdict.status,
        message=verdict.message,
        history=run.monitor.history,
    )
    if isinstance(point, LagrangianPoint) and isinstance(point.problem, Lagrangian):
        point.problem.describe(point, result)
    return result
