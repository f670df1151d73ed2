"""`minimize` beside SciPy: the time that L-BFGS takes, and the problems that each method solves."""

import time
import warnings
from functools import partial

import numpy as np
from scipy import optimize

import downslope as ds
from bench.harness import OURS, Bar, Contender, Table, Workload
from bench.problems import CONSTRAINED, UNCONSTRAINED, derivative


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


def with_scipy(problem, method, **options):
    functions = {"ineq": problem.at_least_zero, "eq": problem.zero}
    constraints = [{"type": k, "fun": f, "jac": derivative(f)} for k, f in functions.items() if f]
    with warnings.catch_warnings(action="ignore"):
        return optimize.minimize(
            problem.fun,
            problem.start,
            method=method,
            jac=derivative(problem.fun),
            bounds=problem.bounds and optimize.Bounds(*problem.bounds),
            constraints=constraints,
            **options,
        )


def solved_counts():
    def ours(method):
        return f"downslope {method}", lambda problem: problem.solve(method=method)

    def scipy(method):
        tight = {"tol": 1e-12, "options": {"maxiter": 20_000}}
        yield f"SciPy {method}", partial(with_scipy, method=method)
        yield f"SciPy {method}, `tol=1e-12`", partial(with_scipy, method=method, **tight)

    suites = {
        "Moré-Garbow-Hillstrom": (
            UNCONSTRAINED,
            *(ours("lbfgs"), *scipy("L-BFGS-B"), ours("cg"), *scipy("CG")),
            *(ours("newton"), *scipy("Newton-CG")),
        ),
        "Hock-Schittkowski": (CONSTRAINED, ours("auto"), *scipy("SLSQP")),
    }
    yield "problems", "method", "solved", "false successes", "median values", "median gradients"
    for suite, (problems, *solvers) in suites.items():
        for name, solve in solvers:
            runs = [(problem, solve(problem)) for problem in problems.values()]
            solved = [problem.is_solved_by(result.x) for problem, result in runs]
            false = sum(r.success and not ok for (_, r), ok in zip(runs, solved, strict=True))
            counts = np.median([(result.nfev, result.njev) for _, result in runs], axis=0)
            yield suite, name, f"{sum(solved)} of {len(runs)}", false, *counts.round().astype(int)


WORKLOADS = [
    Workload(
        "lbfgs-iteration-10^6", large_lbfgs, [Bar(4)], tolerance=None, slow=True, most_rounds=3
    ),
    Table("solved-counts", solved_counts),
]
