"""The group lasso, the multi-task lasso and MCP: a whole fit with an intercept.

We keep our default `tol`. Each peer gets the loosest that comes within 1e-4 of our objective.
"""

from functools import partial

import numpy as np

import downslope as ds
from bench.harness import OURS, Bar, Workload
from bench.regression import correlated, loosest_tolerance, peer, regression, timed, wordnet

GROUP_SIZE, TASKS, GAMMA = 10, 20, 3


def race(X, y, estimators, penalty):
    def objective(model):
        return np.sum((X @ model.coef_.T + model.intercept_ - y) ** 2) / len(y) / 2 + penalty(
            model.coef_
        )

    solvers = {name: lambda e=e, **tol: e(**tol).fit(X, y) for name, e in estimators.items()}
    ours = objective(solvers[OURS]())

    def build(name):
        if name == OURS:
            return timed(solvers[name])
        tol = loosest_tolerance(solvers[name], lambda model: objective(model) / ours - 1)
        return timed(solvers[name], tol=tol)

    return {name: partial(build, name) for name in solvers}


def correlations(X, y):
    return X.T @ (y - y.mean(axis=0)) / len(y)


def group_lasso(data, share):
    X, y = data()
    X = X[:, : X.shape[1] // GROUP_SIZE * GROUP_SIZE]

    def norms(w):
        return np.linalg.norm(w.reshape(-1, GROUP_SIZE), axis=1)

    strength, groups = share * norms(correlations(X, y)).max(), np.arange(X.shape[1]) // GROUP_SIZE
    own = {"alpha": strength / GROUP_SIZE**0.5, "l1_ratio": 1, "groups": groups}
    estimators = {OURS: partial(ds.linear.LinearRegressor, **own)} | {
        name: peer(f"{name}.GroupLasso", groups=GROUP_SIZE, alpha=strength)
        for name in ("skglm", "celer")
    }
    return race(X, y, estimators, lambda w: strength * norms(w).sum())


def several_targets(rows, columns):
    X, rng = correlated(rows, columns)[0], np.random.default_rng(1)
    scores = X[:, rng.choice(columns, 36, replace=False)] @ rng.standard_normal((36, TASKS))
    return X, scores + 1 + scores.std() / 3 * rng.standard_normal(scores.shape)


def multi_task(shape, share):
    """celer's class does not run with this scikit-learn."""
    X, Y = several_targets(*shape)
    alpha = share * np.linalg.norm(correlations(X, Y), axis=1).max()
    estimators = {OURS: partial(ds.linear.MultiTaskLasso, alpha)} | {
        name.split(".")[0]: peer(f"{name}.MultiTaskLasso", alpha=alpha)
        for name in ("skglm", "sklearn.linear_model")
    }
    return race(X, Y, estimators, lambda w: alpha * np.linalg.norm(w, axis=0).sum())


def mcp(data, share):
    """On standardized features. Where the two find different stationary points, times are void."""
    X, y = data()
    X = np.asfortranarray(X / X.std(axis=0))
    alpha = share * np.abs(correlations(X, y)).max()
    estimators = {
        OURS: partial(ds.linear.LinearRegressor, alpha=alpha, l1_ratio=1, mcp=GAMMA),
        "skglm": peer("skglm.MCPRegression", alpha=alpha, gamma=GAMMA),
    }

    def penalty(w):
        inner = np.minimum(np.abs(w), GAMMA * alpha)
        return np.sum(alpha * inner - inner**2 / (2 * GAMMA))

    return race(X, y, estimators, penalty)


WIDE, TALL = (500, 10_000), (50_000, 200)
RACES = {
    "group-wide": partial(group_lasso, partial(regression, *WIDE), 1 / 20),
    "group-tall": partial(group_lasso, partial(regression, *TALL), 1 / 100),
    "group-wordnet": partial(group_lasso, wordnet, 1 / 100),
    "multi-task-wide": partial(multi_task, WIDE, 1 / 20),
    "multi-task-tall": partial(multi_task, TALL, 1 / 100),
    "mcp-wide": partial(mcp, partial(regression, *WIDE), 1 / 10),
    "mcp-tall": partial(mcp, partial(regression, *TALL), 1 / 100),
}
WORKLOADS = [
    Workload(f"penalty-{name}", contenders, [Bar(2)], None, None, True, most_rounds=5)
    for name, contenders in RACES.items()
]
