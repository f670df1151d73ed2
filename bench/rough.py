"""Objectives that are kinked, noisy or rounded, beside SciPy at its defaults.

Each family has seeded members. Ours is no worse if its objective, without the noise, is within
1e-4 of SciPy's, as a share of that or of a thousandth of the start's.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate, linalg, optimize, special

import downslope as ds
from bench.harness import Table

SEEDS = range(100, 140)  # The policy for stalls was developed on seeds below 100.
NEAR, SHARE_OF_START = 1e-4, 1e-3


class Case(NamedTuple):
    fun: Callable
    x0: np.ndarray
    keywords: dict
    clean: Callable | None = None  # Without the noise or the rounding.
    solver: str = "minimize"


def turnover(rng):
    factors = rng.standard_normal((30, 8)) * rng.uniform(0.5, 2, 8)
    covariance = factors.T @ factors / 30
    budget = {"type": "eq", "fun": lambda w: w.sum() - 1}
    return Case(
        lambda w: w @ covariance @ w + 0.1 * np.abs(w - 1 / 8).sum(),
        rng.dirichlet(np.ones(8)),
        {"method": "SLSQP", "bounds": [(0, 1)] * 8, "constraints": budget},
    )


def regression(rng, rows=100, columns=8):
    X = rng.standard_normal((rows, columns))
    return X, X @ rng.standard_normal(columns) + rng.standard_normal(rows)


def absolute_error(rng, **keywords):
    X, y = regression(rng)
    return Case(lambda w: np.abs(X @ w - y).mean(), np.zeros(8), keywords)


def absolute_error_with_slopes(rng):
    X, y = regression(rng)
    keywords = {"jac": lambda w: np.sign(X @ w - y) @ X / len(y)}
    return Case(lambda w: np.abs(X @ w - y).mean(), np.zeros(8), keywords)


def largest_error(rng):
    X, y = regression(rng, 30, 4)
    return Case(lambda w: np.abs(X @ w - y).max(), np.zeros(4), {})


def lasso(rng):
    X, y = regression(rng)
    return Case(lambda w: np.mean((X @ w - y) ** 2) + np.abs(w).sum(), np.ones(8), {})


def logistic(rng, has_gradient=True, **keywords):
    """It is computed in float32, and returned as a float."""
    X, y = regression(rng, 500, 10)
    X = X * np.sign(y)[:, None]
    narrow = X.astype(np.float32)

    def fun(w):
        return float(np.logaddexp(0, -narrow @ w.astype(np.float32)).mean())

    def jac(w):
        return (-special.expit(-narrow @ w.astype(np.float32)) @ narrow / len(X)).astype(float)

    keywords["jac"] = jac if has_gradient else None
    return Case(fun, np.zeros(10), keywords, lambda w: np.logaddexp(0, -X @ w).mean())


def gaussian_process(rng):
    """Without noise in the data, the kernel matrix is nearly singular."""
    t = np.sort(rng.uniform(0, 10, 25))
    y, distances = np.sin(t), np.subtract.outer(t, t) ** 2

    def fun(p):
        kernel = np.exp(p[0] - distances / 2 / np.exp(2 * p[1])) + 1e-10 * np.eye(len(t))
        try:
            factor = linalg.cholesky(kernel, lower=True)
        except linalg.LinAlgError:
            return np.inf
        whitened = linalg.solve_triangular(factor, y, lower=True)
        return whitened @ whitened / 2 + np.log(factor.diagonal()).sum()

    return Case(fun, np.zeros(2), {"method": "L-BFGS-B", "bounds": [(-5, 5)] * 2})


def noisy_bowl(rng):
    X, y = regression(rng, 20, 4)

    def clean(w):
        return np.mean((X @ w - y) ** 2)

    return Case(lambda w: clean(w) + 1e-6 * np.sin(1e12 * w @ X[0]), np.zeros(4), {}, clean)


def network(rng):
    X = rng.standard_normal((100, 3))
    y = np.sin(X @ rng.standard_normal(3))

    def fun(p):
        hidden = np.tanh(X @ p[:30].reshape(3, 10) + p[30:40])
        errors = (hidden @ p[40:50] + p[50] - y) / len(y)
        back = np.outer(errors, p[40:50]) * (1 - hidden**2)
        gradient = np.r_[(X.T @ back).ravel(), back.sum(axis=0), errors @ hidden, errors.sum()]
        return len(y) * errors @ errors / 2, gradient

    return Case(fun, rng.standard_normal(51) / 2, {"method": "L-BFGS-B", "jac": True})


def peak(t, height, centre, width, floor):
    return height * np.exp(-(((t - centre) / width) ** 2) / 2) + floor


def coarse_peak(rng, model):
    t = np.linspace(-5, 5, 50)
    y = peak(t, 3, *rng.uniform(0.5, 1.5, 3)) + 0.05 * rng.standard_normal(50)
    start = np.array([2.0, 0.5, 1.5, 0.5])
    return Case(lambda p: model(t, p) - y, start, {}, lambda p: peak(t, *p) - y, "least_squares")


def predators(rng):
    t = np.linspace(0, 10, 30)

    def model(p):
        def rates(_, z):
            return [p[0] * z[0] - p[1] * z[0] * z[1], -p[2] * z[1] + p[3] * z[0] * z[1]]

        found = integrate.solve_ivp(rates, (0, 10), [1, 1], t_eval=t)
        return found.y.ravel() if found.success else np.full(2 * len(t), 1e6)

    y = model([1.5, 1, 3, 1]) + 0.1 * rng.standard_normal(2 * len(t))
    return Case(lambda p: model(p) - y, np.array([1.3, 0.9, 2.8, 1.1]), {}, None, "least_squares")


FAMILIES = {
    "kinked: a portfolio with turnover, SLSQP": turnover,
    "kinked: mean absolute error": absolute_error,
    "kinked: the same, L-BFGS-B": lambda rng: absolute_error(rng, method="L-BFGS-B"),
    "kinked: the same, with subgradients": absolute_error_with_slopes,
    "kinked: largest error": largest_error,
    "kinked: lasso": lasso,
    "rounded: float32 logistic loss": logistic,
    "rounded: the same, L-BFGS-B": lambda rng: logistic(rng, method="L-BFGS-B"),
    "rounded: the same, without a gradient": lambda rng: logistic(rng, has_gradient=False),
    "rounded: float32 peak": lambda rng: coarse_peak(
        rng, lambda t, p: peak(t.astype(np.float32), *p.astype(np.float32))
    ),
    "rounded: peak to 6 digits": lambda rng: coarse_peak(rng, lambda t, p: peak(t, *p).round(6)),
    "noisy: Gaussian process": gaussian_process,
    "noisy: bowl": noisy_bowl,
    "noisy: predators and prey, by solve_ivp": predators,
    "slow: a small network, L-BFGS-B": network,
}


def outcome(library, case):
    """The calls, the objective, and the result."""
    calls = []

    def counted(x):
        calls.append(None)
        return case.fun(x)

    with warnings.catch_warnings(action="ignore"):
        result = getattr(library, case.solver)(counted, case.x0, **case.keywords)
    return len(calls), objective(case, result.x), result


def objective(case, x):
    value = (case.clean or case.fun)(x)
    value = value[0] if isinstance(value, tuple) else value
    return value @ value / 2 if case.solver == "least_squares" else value


def is_no_worse(case, ours, theirs):
    return ours <= theirs + NEAR * max(abs(theirs), SHARE_OF_START * abs(objective(case, case.x0)))


def rows():
    yield (
        "family",
        "entry",
        "our calls",
        "SciPy's",
        "most of ours over SciPy's",
        "no worse",
        "better",
    )
    for name, make in FAMILIES.items():
        cases = [make(np.random.default_rng(seed)) for seed in SEEDS]
        their_calls, theirs, _ = zip(*(outcome(optimize, case) for case in cases), strict=True)
        for library in (ds.optimize, ds):
            calls, ours, _ = zip(*(outcome(library, case) for case in cases), strict=True)
            yield (
                name,
                library.__name__,
                round(np.median(calls)),
                round(np.median(their_calls)),
                f"{np.max(np.divide(calls, their_calls)):.1f}",
                f"{sum(map(is_no_worse, cases, ours, theirs))} of {len(cases)}",
                len(cases) - sum(map(is_no_worse, cases, theirs, ours)),
            )


WORKLOADS = [Table("rough-objectives", rows)]
