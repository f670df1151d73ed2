"""Lasso, paths, ridge and GLMs: a whole fit with an intercept, to 1e-4 of the optimal objective.

Each contender gets the loosest of a ladder of tolerances that arrives. Its first fit is not timed,
which lets its compiler run.
"""

import dataclasses
import functools
import importlib
from functools import partial

import numpy as np
from scipy import signal, special

import downslope as ds
from bench import datasets
from bench.harness import OURS, Bar, Contender, Missing, Table, Workload
from bench.linear_grid import one_hot_rows, seconds_of
from bench.report import duration

ACCURACY = 1e-4
TOLERANCES = [float(f"{digit}e-{power}") for power in range(1, 11) for digit in (3, 1)]
LONGEST_FIT = 5  # Seconds. A contender that has not arrived by then is dropped.
AT_DEFAULTS = f"{OURS}, at its default tol"


@functools.cache
def correlated(rows, columns, order="F"):
    """Features with a correlation of 0.6 between neighbours, and the scores of 36 true ones."""
    rng = np.random.default_rng(0)
    X = signal.lfilter([0.8], [1, -0.6], rng.standard_normal((rows, columns)), axis=1)
    w = np.zeros(columns)
    w[rng.choice(columns, 36, replace=False)] = rng.standard_normal(36)
    return np.asarray(X, order=order), X @ w


def regression(rows, columns, order="F"):
    X, scores = correlated(rows, columns, order)
    return X, scores + 1 + scores.std() / 3 * np.random.default_rng(1).standard_normal(rows)


def classification(rows, columns, order="F"):
    X, y = regression(rows, columns, order)
    return X, np.sign(y)


def wordnet(form="csc"):
    X, y = datasets.wordnet_nouns()
    return X.astype(np.float64).asformat(form), y.astype(np.float64)


def peer(path, **keywords):
    """Imported when it is first called, so that a missing package drops only itself."""
    module, name = path.rsplit(".", 1)
    return lambda *data, **more: getattr(importlib.import_module(module), name)(
        *data, **keywords, **more
    )


def loosest_tolerance(solve, excess):
    for tol in TOLERANCES:
        seconds, result = seconds_of(partial(solve, tol=tol))
        if excess(result) <= ACCURACY:
            return tol
        # A second try tells a slow solver from one that has just been compiled.
        if seconds > LONGEST_FIT and (
            seconds > 5 * LONGEST_FIT or seconds_of(partial(solve, tol=tol))[0] > LONGEST_FIT
        ):
            break
    raise Missing(f"{excess(result):.1e} above after {duration(seconds)}")


def timed(solve, **keywords):
    return Contender(
        lambda: seconds_of(partial(solve, **keywords))[0], self_timed=True, facts=keywords
    )


def race(solvers, objective):
    """`solvers` take `tol`. `objective` is in NumPy, and gives one value or one for each alpha."""
    optimum = objective(seconds_of(partial(solvers[OURS], tol=1e-9))[1])

    def excess(result):
        ratios = objective(result) / optimum - 1
        assert np.min(ratios) > -ACCURACY / 10, "a peer is below our optimum"
        return np.max(ratios)

    found = {
        name: lambda s=solve: timed(s, tol=loosest_tolerance(s, excess))
        for name, solve in solvers.items()
    }
    return found | {AT_DEFAULTS: partial(timed, solvers[OURS])}


def race_estimators(X, y, estimators, loss, l1=0, l2=0):
    def objective(model):
        w = np.ravel(model.coef_)
        return loss(X @ w + model.intercept_).mean() + l1 * np.abs(w).sum() + l2 / 2 * w @ w

    return race(
        {name: lambda e=e, **tol: e(**tol).fit(X, y) for name, e in estimators.items()}, objective
    )


def lasso(data, share):
    X, y = data()
    alpha = share * np.abs(X.T @ (y - y.mean())).max() / len(y)
    estimators = {
        OURS: partial(ds.linear.Lasso, alpha),
        "celer": peer("celer.Lasso", alpha=alpha),
        "skglm": peer("skglm.Lasso", alpha=alpha),
        "scikit-learn": peer("sklearn.linear_model.Lasso", alpha=alpha, max_iter=10**5),
    }
    return race_estimators(X, y, estimators, lambda z: (z - y) ** 2 / 2, l1=alpha)


def l1_logistic(data, share):
    X, y = data()
    alpha = share * np.abs(X.T @ (y - y.mean())).max() / len(y) / 2
    sparse_model = {"C": 1 / (alpha * len(y)), "l1_ratio": 1}
    estimators = {
        OURS: partial(ds.linear.LogisticRegression, **sparse_model),
        "skglm": peer("skglm.SparseLogisticRegression", alpha=alpha),
        # A large constant feature leaves LIBLINEAR's intercept all but unpenalized.
        "LIBLINEAR": peer(
            "sklearn.linear_model.LogisticRegression",
            solver="liblinear",
            intercept_scaling=1000,
            random_state=0,
            **sparse_model,
        ),
    }
    return race_estimators(X, y, estimators, lambda z: np.logaddexp(0, -y * z), l1=alpha)


def path_problem(rows, columns):
    """The path functions fit no intercept, so the data are centred."""
    X, y = (part - part.mean(axis=0) for part in regression(rows, columns))
    alphas = np.abs(X.T @ y).max() / rows * np.geomspace(1, 1e-3, 50)
    solvers = {
        OURS: partial(ds.linear.lasso_path, X, y, alphas=alphas),
        "celer": partial(peer("celer.celer_path"), X, y, "lasso", alphas=alphas, max_iter=100),
        "scikit-learn": partial(
            peer("sklearn.linear_model.lasso_path"), X, y, alphas=alphas, max_iter=10**5
        ),
    }

    def objective(path):
        return np.mean((X @ path[1] - y[:, None]) ** 2, axis=0) / 2 + alphas * np.abs(path[1]).sum(
            axis=0
        )

    return solvers, objective


def path(rows, columns):
    return race(*path_problem(rows, columns))


def cross_validation(rows, columns):
    """Each gets the tolerance that its path needs."""
    (X, y), paths = regression(rows, columns), path(rows, columns)
    shared = {"cv": 5, "n_jobs": ds.get_num_threads()}
    estimators = {
        OURS: partial(ds.linear.LassoCV, cv=5),
        "scikit-learn": peer("sklearn.linear_model.LassoCV", max_iter=10**5, **shared),
    }
    estimators[AT_DEFAULTS] = estimators[OURS]

    def build(name):
        return timed(lambda **tol: estimators[name](**tol).fit(X, y), **paths[name]().facts)

    return {name: partial(build, name) for name in estimators}


def ridge(rows, columns):
    X, y = regression(rows, columns, "C")
    estimators = {OURS: partial(ds.linear.LinearRegressor, alpha=1 / rows)} | {
        f"scikit-learn, {solver}": peer("sklearn.linear_model.Ridge", solver=solver)
        for solver in ("cholesky", "lsqr", "sparse_cg")
    }
    return race_estimators(X, y, estimators, lambda z: (z - y) ** 2 / 2, l2=1 / rows)


def glm(family):
    (X, scores), rng, alpha = correlated(150_000, 70, "C"), np.random.default_rng(1), 1e-4
    means = np.exp(scores / scores.std() / 2)
    y = rng.poisson(means).astype(float) if family == "poisson" else rng.gamma(2, means / 2)
    name = f"{family.title()}Regressor"
    estimators = {
        OURS: partial(getattr(ds.linear, name), alpha=alpha),
        "glum": lambda tol: peer("glum.GeneralizedLinearRegressor")(
            family=family, alpha=alpha, l1_ratio=0, gradient_tol=tol
        ),
    } | {
        f"scikit-learn, {solver}": peer(f"sklearn.linear_model.{name}", alpha=alpha, solver=solver)
        for solver in ("lbfgs", "newton-cholesky")
    }

    def half_deviance(z):
        return (
            special.kl_div(y, np.exp(z))
            if family == "poisson"
            else z - np.log(y) + y * np.exp(-z) - 1
        )

    return race_estimators(X, y, estimators, half_deviance, l2=alpha)


def sparse_poisson():
    """Both are at their default tolerance."""
    X, rng = one_hot_rows(10**6, 500, np.random.default_rng(0)), np.random.default_rng(1)
    y = rng.poisson(np.exp(X @ (rng.standard_normal(500) * (rng.random(500) < 0.3)) / 4))
    settings = {"alpha": 1e-4, "l1_ratio": 1}
    estimators = {
        OURS: partial(ds.linear.LinearRegressor, "poisson", **settings),
        "glum": peer("glum.GeneralizedLinearRegressor", family="poisson", **settings),
    }

    def build(name):
        model = estimators[name]().fit(X, y)
        value = special.kl_div(y, model.predict(X)).mean() + 1e-4 * np.abs(model.coef_).sum()
        contender = timed(lambda: estimators[name]().fit(X, y))
        return dataclasses.replace(contender, facts={"objective": f"{value:.6f}"})

    return {name: partial(build, name) for name in estimators}


def separable_hinge(rows, columns):
    """LIBLINEAR penalizes the intercept, and so do both `LinearSVC`s."""
    X, scores = correlated(rows, columns, "C")
    y, settings = np.sign(scores), {"loss": "hinge", "max_iter": 10**5, "random_state": 0}
    estimators = {
        OURS: partial(ds.linear.LinearSVC, **settings),
        "LinearSVC": peer("sklearn.svm.LinearSVC", **settings),
    }

    def objective(model):
        w = np.append(model.coef_, model.intercept_)
        return np.maximum(1 - y * model.decision_function(X), 0).sum() + w @ w / 2

    return race(
        {name: lambda e=e, **tol: e(**tol).fit(X, y) for name, e in estimators.items()}, objective
    )


def many_classes():
    yield "classes", "time for a fit", "iterations"
    X, rng = correlated(20_000, 100, "C")[0], np.random.default_rng(1)
    for classes in (10, 100, 1000):
        y = np.argmax(
            X @ rng.standard_normal((100, classes)) / 5 + rng.gumbel(size=(len(X), classes)), axis=1
        )
        seconds, model = seconds_of(partial(ds.linear.LinearClassifier(random_state=0).fit, X, y))
        yield classes, duration(seconds), model.n_iter_


WIDE, SHAPES = (500, 10_000), [(200, 2000), (50_000, 200)]
RACES = {
    "lasso-wide-20": (partial(lasso, partial(regression, *WIDE), 1 / 20), 2),
    "lasso-wide-100": (partial(lasso, partial(regression, *WIDE), 1 / 100), 2),
    "lasso-wide-100-by-row": (partial(lasso, partial(regression, *WIDE, "C"), 1 / 100), 2),
    "lasso-wordnet": (partial(lasso, wordnet, 1 / 100), 2),
    "lasso-wordnet-by-row": (partial(lasso, partial(wordnet, "csr"), 1 / 100), 2),
    "l1-logistic-wordnet": (partial(l1_logistic, wordnet, 1 / 100), 2),
    "l1-logistic-wide": (partial(l1_logistic, partial(classification, *WIDE), 1 / 20), 2),
    **{f"path-{n}x{p}": (partial(path, n, p), 2) for n, p in SHAPES},
    **{f"lasso-cv-{n}x{p}": (partial(cross_validation, n, p), 3) for n, p in SHAPES},
    **{f"ridge-{n}x{p}": (partial(ridge, n, p), 1) for n, p in [*SHAPES, WIDE]},
    **{family: (partial(glm, family), 2) for family in ("poisson", "gamma")},
    "l1-poisson-one-hot": (sparse_poisson, 1.5),
    **{
        f"separable-hinge-{p}": (partial(separable_hinge, 2000, p), bar)
        for p, bar in [(1000, 1), (10_000, 1.5)]
    },
}
WORKLOADS = [
    *(
        Workload(f"regression-{name}", contenders, [Bar(bar)], None, None, True, most_rounds=5)
        for name, (contenders, bar) in RACES.items()
    ),
    Table("regression-many-classes", many_classes),
]
