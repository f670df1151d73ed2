"""Runs a request that is in our own terms, and builds its result."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope._engine.checks import Array, choice, integer
from downslope.solve._covariance import covariance
from downslope.solve._local import LocalSolver
from downslope.solve._loops import anneal
from downslope.solve._methods import choice as methods
from downslope.solve._methods.base import Method
from downslope.solve._problem.arrays import flat_start
from downslope.solve._problem.differences import Steps
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.objective import EvaluationsSpent, Objective
from downslope.solve._problem.point import Point
from downslope.solve._problem.scales import positive_vector
from downslope.solve._request import Request
from downslope.solve._tracking.monitor import Monitor, checked_rules
from downslope.solve._tracking.result import INTERRUPTED, Result, Status, Verdict
from downslope.solve._tracking.run import Run
from downslope.solve._tracking.stop import TimeLimit, _Tolerance
from downslope.solve._tracking.watch import progress_bar

MAX_ITER, _HOPS = 20_000, 100
# Unless SciPy's name for the method asks for `hess_inv`, a result keeps the pairs for it only up to
# this many variables, where the matrix takes 8 MB.
_MOST_HESS_INV_VARIABLES = 1000


def prepare(objective: Objective, request: Request) -> Monitor:
    """Give the objective its scales and its limit. Returns the monitor of the stopping rules."""
    objective.steps_use_scales = request.lr is None and objective.domain.separable
    if request.x_scale is not None:
        objective.scales_are_known = True
        objective.set_scales(positive_vector("x_scale", request.x_scale, objective.domain.shape))
    if request.max_evaluations is not None:
        objective.max_evaluations = integer("max_evaluations", request.max_evaluations, at_least=1)
    return Monitor([*checked_rules(request.stop), *request.extra_rules])


def difference_steps(request: Request, shape: tuple[int, ...]) -> Steps | None:
    if request.absolute_step is None and request.relative_step is None:
        return None
    given = {"eps": request.absolute_step, "the relative step": request.relative_step}
    return Steps(*(None if v is None else positive_vector(k, v, shape) for k, v in given.items()))


def run_to_end(
    solve: Callable[[], tuple[Point, Verdict]],
    latest: Callable[[], Point | None],
    run: Run,
    request: Request,
    total: int | None,
) -> tuple[Point, Verdict]:
    """Ctrl-C and the limit on evaluations end the run at its `latest` point."""
    if request.progress is False and request.workers is None:
        return _until_cut_short(solve, latest, run)
    with (
        progress_bar(request.progress, total, "it") as advance,
        run.objective.on_workers(request.workers),
    ):
        run.advance_bar = advance if request.progress else None
        return _until_cut_short(solve, latest, run)


def _until_cut_short(
    solve: Callable[[], tuple[Point, Verdict]], latest: Callable[[], Point | None], run: Run
) -> tuple[Point, Verdict]:
    try:
        # A trial point may well lie where the objective overflows, and the methods expect that.
        with np.errstate(all="ignore"):
            return solve()
    except (KeyboardInterrupt, EvaluationsSpent) as cause:
        if (point := run.point or latest()) is None:
            raise
        if isinstance(cause, KeyboardInterrupt):
            return point, INTERRUPTED
        message = f"The run reached {cause} without converging. Raise it, or continue from x."
        return point, Verdict(Status.MAX_ITER, message)


def finish(point: Point, verdict: Verdict, run: Run) -> tuple[Point, dict[str, Any]]:
    """The point to return, with its gradient if that can still be had, and the common fields."""
    objective = run.objective
    with np.errstate(all="ignore"):
        try:
            if run.monitor._best_x is not None:
                # This evaluation is not the caller's to count: the run has ended at that x.
                objective.max_evaluations += 1
                point = point.problem.probe(run.monitor._best_x[0].ravel())
            if math.isfinite(point.value):
                point.projected_gradient  # noqa: B018
        except EvaluationsSpent:
            pass
    objective.incumbent, objective.max_evaluations = None, math.inf
    own = point.own
    return point, {
        "x": objective.shaped(own.x),
        "fun": own.value,
        "jac": objective.shaped(own.gradient if own.has_gradient else own.x * math.nan),
        "nit": run.nit,
        "nfev": objective.nfev,
        "njev": objective.njev,
        "success": verdict.success,
        "status": verdict.status,
        "message": verdict.message,
        "history": run.monitor.history,
    }


def solve(request: Request) -> Result:
    x, shape = flat_start("x0", request.x0)
    domain = Domain(shape, request.project, request.l1)
    functions = request.fun, request.args, request.jac, request.hess, request.hessp
    objective = Objective(domain, *functions, difference_steps(request, shape))
    monitor, options = prepare(objective, request), dict(request.options or {})

    name = request.method
    is_global = name == "anneal"
    hopping = {key: options.pop(key) for key in anneal.OPTIONS & options.keys() if is_global}
    if is_global:
        name = choice("local", hopping.get("local", "auto"), methods.METHODS[:-1])
        if monitor._has(_Tolerance):
            raise ValueError(
                "a tolerance would end method 'anneal' at its first local minimum; "
                "use max_iter, TargetValue or TimeLimit"
            )
    local = LocalSolver(objective, request, name, options)
    if request.max_iter is None:
        max_iter, total = (_HOPS, _HOPS) if is_global else (MAX_ITER, None)
    else:
        max_iter = total = integer("max_iter", request.max_iter)
    run = Run(objective, monitor, max_iter, request.callback)

    def solve_afresh(start: Array) -> tuple[Point, Verdict]:
        limits = [rule.s for rule in monitor._rules if isinstance(rule, TimeLimit)]
        left = max(min(limits, default=math.inf) - monitor._elapsed(), 0)
        point, verdict = local(start, Run(objective, Monitor(TimeLimit(left)), MAX_ITER))
        return point if verdict.success else local.best(point), verdict

    def whole_run() -> tuple[Point, Verdict]:
        start = domain.nearest(x)
        return anneal.anneal(start, solve_afresh, run, hopping) if is_global else local(start, run)

    point, verdict = run_to_end(whole_run, local.latest, run, request, total)
    point, fields = finish(point if verdict.success else local.best(point), verdict, run)
    result = Result(**fields, **point.optimality())
    vars(result)["_covariance"] = functools.partial(covariance, point.for_covariance())
    if objective.has_hessian:
        vars(result)["nhev"] = objective.nhev
    if local.name == "lbfgs" and not (request.constraints or is_global):
        _keep_secants(result, local.method, request)
    return result


def _keep_secants(result: Result, method: Method, request: Request) -> None:
    is_dense = request.hess_inv_is_dense
    if is_dense is None and result.x.size > _MOST_HESS_INV_VARIABLES:
        return
    is_dense = request.project is None if is_dense is None else is_dense
    vars(result)["_secants"] = method.secants(), is_dense
