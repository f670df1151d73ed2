"""Global search: SciPy's basin hopping around a local method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope._engine.checks import Array, number
from downslope.solve._problem.point import Point
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.run import Run

OPTIONS = {"temperature", "step_size", "seed", "local"}
# The step size adapts this often. SciPy's 50 would leave it one adjustment in our 100 hops.
_HOPS_PER_ADJUSTMENT = 10


@dataclass
class _Finished(Exception):
    verdict: Verdict


def anneal(
    x: Array,
    solve_locally: Callable[[Array], tuple[Point, Verdict]],
    run: Run,
    options: Mapping[str, Any],
) -> tuple[Point, Verdict]:
    """One iteration is one hop. The history follows the best minimum so far."""
    from scipy import optimize

    temperature = number("temperature", options.get("temperature", 1.0), at_least=0)
    step_size = number("step_size", options.get("step_size", 1.0), above=0)
    best: list[tuple[tuple[bool, float], Point, Verdict]] = []

    def hop(fun: object, start: Array, **unused: object) -> optimize.OptimizeResult:
        point, verdict = solve_locally(run.objective.domain.nearest(np.array(start)))
        value = point.own.value
        # A kink stalls a local run at a value that is still worth comparing.
        usable = verdict.success or (verdict.status is Status.STALLED and point.is_feasible)
        rank = not usable, value if math.isfinite(value) else math.inf
        if not best or rank < best[0][0] or verdict.status is Status.DIVERGED:
            best[:] = [(rank, point, verdict)]
        (unusable, lowest), leader, _ = best[0]
        row = {"fun": lowest, "grad_norm": math.nan if unusable else leader.gradient_norm}
        ended = run.report(leader, row, not unusable)
        if verdict.status is Status.DIVERGED or (run.nit == 0 and not math.isfinite(value)):
            ended = verdict
        if ended:
            raise _Finished(ended)
        return optimize.OptimizeResult(x=point.x, fun=rank[1], success=usable)

    try:
        optimize.basinhopping(
            math.fsum,  # Never called: `hop` evaluates the objective.
            x,
            niter=run.max_iter,
            T=temperature,
            stepsize=step_size,
            interval=_HOPS_PER_ADJUSTMENT,
            minimizer_kwargs={"method": hop},
            seed=np.random.default_rng(options.get("seed", 0)),
        )
    except _Finished as finished:
        return best[0][1], finished.verdict
    _, point, verdict = best[0]
    summary = f"This is the best of {run.nit + 1} local runs; it may not be the global minimum. "
    return point, Verdict(verdict.status, summary + verdict.message)
