"""Constraints and least squares at 10³ to 10⁵ variables, beside IPOPT and SciPy.

Our functions are NumPy's. IPOPT gets CasADi's, whose derivatives are built before the timing.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

from scipy import optimize, sparse

import downslope as ds
from bench import ipopt, processes
from bench.harness import OURS, Bar, Contender, Missing, Table, Workload

sys.path.append(str(Path(__file__).parents[1] / "tests" / "solve"))
import large_problems as problems

SIZES = {"10^3": 10**3, "10^4": 10**4, "10^5": 10**5}
CONSTRAINED = {
    "control": problems.VanDerPol,
    "entropy": problems.MaximumEntropy,
    "portfolio": problems.FactorPortfolio,
}
# Beyond these sizes, two of SciPy's calls would only lengthen the run: neither is the fastest peer.
MOST_FOR_TRUST_CONSTR, MOST_FOR_UNSCALED = 10**3, 10**4
SAME_VALUE = 1e-2  # A peer's default tolerance may leave its objective this far from ours.


def by_ipopt(problem, call):
    import casadi

    x, (constraint,) = casadi.MX.sym("x", problem.start.size), call["constraints"]
    if isinstance(problem, problems.VanDerPol):
        objective, values = problem.h * casadi.sumsqr(x), casadi.vertcat(*problem.defects(x))
    else:
        values = casadi.DM(sparse.csc_matrix(problem.matrix)) @ x
        if isinstance(problem, problems.MaximumEntropy):
            objective = casadi.dot(x, casadi.log(x))
        else:
            objective = casadi.dot(5 * problem.variances * x - problem.returns, x)
    solve = ipopt.solver(x, objective, values)
    limits = (call["bounds"].lb, call["bounds"].ub), (constraint.lb, constraint.ub)
    return lambda: solve(problem.start, *limits)


def constrained(kind, size):
    problem = kind(size)
    call = problem.call()
    best = ds.minimize(**call).fun

    def checked(solve):
        """`solve` returns x, a success and the iterations. Its first call is not timed."""
        x, success, iterations = solve()
        if not (success and abs(excess := call["fun"](x) / best - 1) <= SAME_VALUE):
            raise Missing(f"it ended at {call['fun'](x):.6g}, where the optimum is {best:.6g}")
        return Contender(solve, facts={"iterations": iterations, "error": f"{abs(excess):.0e}"})

    def by_minimize(minimize, **keywords):
        with warnings.catch_warnings(action="ignore"):
            result = minimize(**call, **keywords)
        return result.x, result.success, result.nit

    contenders = {
        OURS: lambda: checked(partial(by_minimize, ds.minimize)),
        "IPOPT": lambda: checked(by_ipopt(problem, call)),
    }
    if size <= MOST_FOR_TRUST_CONSTR:
        scipy = partial(by_minimize, optimize.minimize, method="trust-constr")
        contenders["SciPy trust-constr"] = lambda: checked(scipy)
    return contenders


def bundle(size, has_jacobian):
    problem = problems.BundleAdjustment(size)
    given = {"jac": problem.jacobian} if has_jacobian else {"jac_sparsity": problem.pattern}

    def build(least_squares, **keywords):
        def run():
            result = least_squares(problem.residuals, problem.start, **given, **keywords)
            contender.facts = {"Jacobians": result.njev, "cost": f"{result.cost:.8g}"}
            assert result.success, result.message
            return result.cost

        contender = Contender(run)
        return contender

    contenders = {
        OURS: partial(build, ds.optimize.least_squares),
        'SciPy, x_scale="jac"': partial(build, optimize.least_squares, x_scale="jac"),
    }
    if size <= MOST_FOR_UNSCALED:
        contenders["SciPy"] = partial(build, optimize.least_squares)
    return contenders


def memory_of(name, size):
    """The bytes by which one solve grows a process, in which a small one has run before."""
    for each in (SIZES["10^3"] // 2, size):
        if name == "bundle":
            problem = problems.BundleAdjustment(each)
            solve = partial(ds.least_squares, problem.residuals, problem.start, problem.jacobian)
        else:
            solve = partial(ds.minimize, **CONSTRAINED[name](each).call())
        ds._core.release_free_memory()
        idle = processes.idle_memory()
        assert solve().success
    return processes.memory("VmHWM") - idle


def memory():
    yield "problem", *(f"MB at {label}" for label in SIZES)
    for name in (*CONSTRAINED, "bundle"):
        peaks = (processes.in_a_new_process(memory_of, name, size) for size in SIZES.values())
        yield name, *(f"{peak / 1e6:.3g}" for peak in peaks)


def at_each_size(name, contenders, bar):
    for label, size in SIZES.items():
        is_slow = size == max(SIZES.values())
        settings = {"tolerance": None, "slow": is_slow, "most_rounds": 3 if is_slow else None}
        yield Workload(f"sparse-{name}-{label}", partial(contenders, size), [Bar(bar)], **settings)


WORKLOADS = [
    *(
        w
        for name, kind in CONSTRAINED.items()
        for w in at_each_size(name, partial(constrained, kind), 1)
    ),
    *at_each_size("bundle-jac", partial(bundle, has_jacobian=True), 1.5),
    *at_each_size("bundle-pattern", partial(bundle, has_jacobian=False), 1.5),
    Table("sparse-memory", memory),
]
