"""Whole calls on small problems, and many small fits, with both libraries at their defaults."""

from functools import partial

import numpy as np
from scipy import optimize

import downslope as ds
from bench.harness import OURS, Bar, Contender, Workload
from bench.rough import peak

OWN_FORM = f"{OURS}, by its own function"
FITS = 10_000


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def rosenbrock_gradient(x):
    valley = x[1] - x[0] ** 2
    return np.array([-400 * x[0] * valley - 2 * (1 - x[0]), 200 * valley])


def valley(has_gradients, **keywords):
    jac = rosenbrock_gradient if has_gradients else None
    return "minimize", (rosenbrock, [-1.2, 1]), {"jac": jac, "method": "L-BFGS-B", **keywords}


def regression(has_gradients):
    """It takes few iterations, so the fixed cost counts the most."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((50, 5)), rng.standard_normal(50)
    jac = (lambda w: np.tanh(X @ w - y) @ X) if has_gradients else None
    arguments = lambda w: np.log(np.cosh(X @ w - y)).sum(), np.zeros(5)
    return "minimize", arguments, {"jac": jac, "method": "L-BFGS-B"}


def hock_schittkowski_71(has_gradients):
    def gradient(x):
        total = x[0] + x[1] + x[2]
        return np.array([x[3] * (x[0] + total), x[0] * x[3], x[0] * x[3] + 1, x[0] * total])

    product = {"type": "ineq", "fun": lambda x: x.prod() - 25}
    sphere = {"type": "eq", "fun": lambda x: x @ x - 40}
    keywords = {"method": "SLSQP", "bounds": [(1, 5)] * 4, "constraints": [product, sphere]}
    if has_gradients:
        keywords["jac"], product["jac"], sphere["jac"] = (
            gradient,
            lambda x: x.prod() / x,
            lambda x: 2 * x,
        )
    return "minimize", (lambda x: x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2], [1, 5, 5, 1]), keywords


def constrained_valley(has_gradients):
    disc = {"type": "ineq", "fun": lambda x: 1.5 - x @ x}
    if has_gradients:
        disc["jac"] = lambda x: -2 * x
    return valley(has_gradients, method="SLSQP", constraints=disc)


def portfolio(has_gradients):
    factors = np.random.default_rng(0).standard_normal((30, 8))
    risk, budget = factors.T @ factors / 30, {"type": "eq", "fun": lambda w: w.sum() - 1}
    keywords = {"method": "SLSQP", "bounds": [(0, 1)] * 8, "constraints": budget}
    if has_gradients:
        keywords["jac"], budget["jac"] = lambda w: 2 * risk @ w, np.ones_like
    return "minimize", (lambda w: w @ risk @ w, np.full(8, 1 / 8)), keywords


def peaks(count):
    rng, t = np.random.default_rng(0), np.linspace(-5, 5, 50)
    truth = rng.uniform([2, -1, 0.7, 0], [4, 1, 1.5, 1], (count, 4))
    return (
        t,
        peak(t, *truth.T[:, :, None]) + 0.1 * rng.standard_normal((count, 50)),
        [2.5, 0.1, 1, 0.3],
    )


def residuals(has_jacobian=False, **keywords):
    t, (y,), start = peaks(1)

    def jacobian(p):
        z = (t - p[1]) / p[2]
        bell = np.exp(-z * z / 2)
        return np.array([bell, p[0] * bell * z / p[2], p[0] * bell * z * z / p[2], 0 * t + 1]).T

    keywords |= {"jac": jacobian} if has_jacobian else {}
    return "least_squares", (lambda p: peak(t, *p) - y, start), keywords


def call(make):
    name, arguments, keywords = make()

    def build(library):
        return Contender(lambda: getattr(library, name)(*arguments, **keywords).x)

    libraries = {OURS: ds.optimize, OWN_FORM: ds, "SciPy": optimize}
    return {label: partial(build, library) for label, library in libraries.items()}


def curve_fit():
    """The time is that of twenty fits, to different data."""
    t, rows, start = peaks(20)

    def build(fit):
        return Contender(lambda: np.array([fit(peak, t, y, start)[0] for y in rows]))

    return {
        OURS: partial(build, ds.optimize.curve_fit),
        "SciPy": partial(build, optimize.curve_fit),
    }


def many_fits():
    """A peak's width may come out with either sign."""
    t, rows, start = peaks(FITS)
    ours = Contender(lambda: np.abs(ds.curve_fit_many(peak, t, rows, start).x))
    loop = Contender(lambda: np.abs([optimize.curve_fit(peak, t, y, start)[0] for y in rows]))
    return {OURS: lambda: ours, "a loop over SciPy's": lambda: loop}


PROBLEMS = {
    "lbfgsb-rosenbrock": valley,
    "lbfgsb-bounded": partial(valley, bounds=[(-2, 0.8), (-2, 2)]),
    "lbfgsb-regression": regression,
    "slsqp-hs71": hock_schittkowski_71,
    "slsqp-rosenbrock": constrained_valley,
    "slsqp-portfolio": portfolio,
}
CALLS = {
    **{name: partial(make, False) for name, make in PROBLEMS.items()},
    **{f"{name}-jac": partial(make, True) for name, make in PROBLEMS.items()},
    "least-squares": residuals,
    "least-squares-jac": partial(residuals, True),
    "least-squares-lm": partial(residuals, method="lm"),
    "least-squares-bounded": partial(residuals, bounds=([0, -5, 0, 0], [3, 5, 5, 5])),
    "least-squares-robust": partial(residuals, loss="soft_l1", f_scale=0.1),
}
WORKLOADS = [
    *(
        Workload(f"small-{name}", partial(call, make), [Bar(1)], tolerance=1e-2)
        for name, make in CALLS.items()
    ),
    Workload("small-curve-fit", curve_fit, [Bar(1)]),
    Workload("small-curve-fit-many", many_fits, [Bar(10)], slow=True, most_rounds=3),
]
