"""`minimize` beside SciPy: the time that L-BFGS takes, and the problems that each method solves."""

import time
import warnings
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
from scipy import optimize
from threadpoolctl import threadpool_limits

import downslope as ds
from bench import cutest, nist
from bench.harness import OURS, Bar, Contender, Table, Workload


class TimedRosenbrock:
    """The extended Rosenbrock function, which keeps count of its own calls and time."""

    def __init__(self):
        self.calls, self.seconds = 0, 0.0

    def __call__(self, x):
        start = time.perf_counter()
        odd, gradient = x[::2], np.empty_like(x)
        valley, offset = x[1::2] - odd * odd, 1 - odd
        gradient[::2], gradient[1::2] = -400 * odd * valley - 2 * offset, 200 * valley
        value = np.sum(100 * valley * valley + offset * offset)
        self.calls, self.seconds = self.calls + 1, self.seconds + time.perf_counter() - start
        return value, gradient


def large_lbfgs(n=10**6, target=1e-12):
    """Both keep ten pairs, and stop at the same value. Timed: one iteration, less `fun`."""
    start = np.tile([-1.2, 1.0], n // 2)

    def ours(fun):
        return ds.minimize(fun, start, jac=True, stop=ds.stop.TargetValue(target * n))

    def scipy(fun):
        def callback(intermediate_result):
            if intermediate_result.fun <= target * n:
                raise StopIteration

        options = {"ftol": 0, "gtol": 0}
        return optimize.minimize(
            fun, start, method="L-BFGS-B", jac=True, callback=callback, options=options
        )

    def build(solve):
        def run():
            fun, began = TimedRosenbrock(), time.perf_counter()
            result = solve(fun)
            seconds = time.perf_counter() - began - fun.seconds
            assert result.fun <= target * n, result.message
            contender.facts = {"iterations": result.nit, "evaluations": fun.calls}
            return seconds / result.nit

        contender = Contender(run, self_timed=True)
        return contender

    return {OURS: partial(build, ours), "SciPy L-BFGS-B": partial(build, scipy)}


SOLVED = 1e-5  # Of the best value that any contender found, or absolute below 1.
STATIONARY = 1e-3  # The relative gradient beyond which an unsolved problem's success is false.
SCIPYS_DEFAULT = {"unconstrained": "BFGS", "bounds": "L-BFGS-B", "constraints": "SLSQP"}
CONTENDERS = {
    OURS: partial(ds.minimize, max_evaluations=5000),
    "SciPy": optimize.minimize,
    "SciPy, `tol=1e-12`": partial(optimize.minimize, tol=1e-12, options={"maxiter": 1000}),
    "downslope.optimize": partial(ds.optimize.minimize, options={"maxfun": 5000}),
}
MOST_RESCALED_VARIABLES, MOST_RESCALED_TERMS = 10, 20
REFERENCE = "downslope, with gradients and not rescaled"
RESCALED_CONTENDERS = {
    OURS: partial(ds.minimize, max_evaluations=10_000),
    "SciPy": optimize.minimize,
    "downslope.optimize": partial(ds.optimize.minimize, options={"maxfun": 10_000}),
    REFERENCE: partial(ds.minimize, max_evaluations=1000),
}


class Outcome(NamedTuple):
    value: float
    violation: float
    gradient: float
    success: bool
    values: int
    gradients: int


def outcomes(name):
    """Each contender's outcome on one problem, or None if it has too many terms."""
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        if (problem := cutest.Problem(name)).terms > cutest.MOST_TERMS:
            return None
        results = []
        for minimize in CONTENDERS.values():
            try:
                result = problem.solve(minimize)
                judged = *problem.judge(result.x), bool(result.success)
            except (ArithmeticError, ValueError):  # Some problems raise outside their domain.
                judged = np.inf, np.inf, np.inf, False
            results.append(Outcome(*judged, problem.values, problem.gradients))
        return results


def rescaled_outcomes(name):
    """The last one is that of a run with gradients in the problem's own units, for reference."""
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        problem = cutest.Problem(name)
        if problem.terms > MOST_RESCALED_TERMS or problem.start.size > MOST_RESCALED_VARIABLES:
            return None
        problem.start, units = problem.perturbation(name)
        results = []
        for label, minimize in RESCALED_CONTENDERS.items():
            try:
                if label == REFERENCE:
                    x = (result := problem.solve(minimize)).x
                else:
                    result, x = problem.solve_rescaled(minimize, problem.start, units)
                judged = *problem.judge(x), bool(result.success)
            except (ArithmeticError, ValueError):
                judged = np.inf, np.inf, np.inf, False
            results.append(Outcome(*judged, problem.values, problem.gradients))
        return results


def cutest_counts(solve, contenders):
    kinds = cutest.catalogue()
    with get_context("spawn").Pool() as pool:
        runs = dict(zip(kinds, pool.map(solve, kinds, chunksize=1), strict=True))
    yield "problems", "method", "solved", "false successes", "values", "gradients"
    for kind, default in SCIPYS_DEFAULT.items():
        table = np.array([run for name, run in runs.items() if run and kinds[name] == kind])
        value, violation, gradient, success, values, gradients = np.moveaxis(table, 2, 0)
        is_feasible = (violation <= cutest.FEASIBLE) & np.isfinite(value)
        best = np.min(value, axis=1, keepdims=True, initial=np.inf, where=is_feasible)
        solved = is_feasible & (value <= best + SOLVED * np.maximum(np.abs(best), 1))
        false = (success > 0) & ~solved & ~(is_feasible & (gradient <= STATIONARY))
        for k, name in enumerate(contenders):
            ratios = (np.median(n[:, k] / np.maximum(n[:, 1], 1)) for n in (values, gradients))
            counts = f"{solved[:, k].sum()} of {len(table)}", false[:, k].sum()
            yield (
                kind,
                name.replace("SciPy", f"SciPy {default}"),
                *counts,
                *(f"{r:.2f}" for r in ratios),
            )


def nist_counts():
    """From residuals or their sum of squares alone, to four digits in every parameter."""
    contenders = {
        "downslope `least_squares`": (ds.least_squares, False),
        "SciPy `least_squares`": (optimize.least_squares, False),
        'SciPy `least_squares`, `method="lm"`': (
            partial(optimize.least_squares, method="lm"),
            False,
        ),
        "downslope `minimize`": (ds.minimize, True),
        "SciPy `minimize`": (optimize.minimize, True),
    }
    problems = [nist.load(name) for name in nist.MODELS]
    yield "method", "solved", "median calls"
    for name, (solve, is_summed) in contenders.items():
        solved, calls = 0, []
        for problem, start in [(each, start) for each in problems for start in each.starts]:

            def counted(x, problem=problem, is_summed=is_summed, calls=calls):
                calls[-1] += 1
                return problem.squares(x) if is_summed else problem.residuals(x)

            calls.append(0)
            with warnings.catch_warnings(action="ignore"):
                solved += problem.is_solved_by(solve(counted, start).x)
        yield name, f"{solved} of {len(calls)}", round(np.median(calls))


WORKLOADS = [
    Workload(
        "lbfgs-iteration-10^6", large_lbfgs, [Bar(4)], tolerance=None, slow=True, most_rounds=3
    ),
    Table("cutest-solved", partial(cutest_counts, outcomes, CONTENDERS)),
    Table("cutest-rescaled", partial(cutest_counts, rescaled_outcomes, RESCALED_CONTENDERS)),
    Table("nist-solved", nist_counts, slow=False),
]
