"""How near "auto" comes to the fastest solver, on seeded problems that it was not tuned on."""

import math
import signal
import statistics
import time
import warnings
from functools import partial

import numpy as np
from scipy import sparse
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

import downslope as ds
from bench.harness import Table
from bench.linear_grid import one_hot_rows
from bench.report import duration

SEEDS = range(1000, 1080)  # The estimates were tuned on seeds below 1000.
LOSSES = ["squared_error", "log_loss", "softmax", "squared_hinge", "hinge", "poisson", "quantile"]
SOLVERS = "direct", "cd", "dual", "newton"
PATIENCE = 1.5  # A solver is stopped after this many times the best time.


def features(kind, rng):
    entries = 10 ** rng.uniform(4.5, 6.5)
    if kind == "dense":
        columns = int(10 ** rng.uniform(1, 3.3))
        noise, rho = (
            rng.standard_normal((max(int(entries / columns), 50), columns)),
            rng.choice([0, 0.6, 0.95]),
        )
        X = lfilter([math.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)
        return X * 10 ** (rng.choice([0, 0, 1.5]) * rng.uniform(-1, 1, columns))
    if kind == "one-hot":
        return one_hot_rows(int(entries / 30), 10 * int(10 ** rng.uniform(1, 2.7)), rng)
    rows, columns = int(entries / 60), int(10 ** rng.uniform(3, 5))
    words = (columns ** rng.random((rows, 30))).astype(int) - 1  # Zipf's law.
    X = sparse.csr_matrix((np.log(words.ravel() + 2.0), words.ravel(), 30 * np.arange(rows + 1)))
    X.sum_duplicates()
    return sparse.diags(1 / sparse.linalg.norm(X, axis=1)) @ X


def problem(seed):
    """Its description, the estimator for a solver, and the data."""
    rng, loss = np.random.default_rng(seed), LOSSES[seed % len(LOSSES)]
    X = features(kind := rng.choice(["dense", "dense", "one-hot", "text"]), rng)
    rows, columns = X.shape
    w = rng.standard_normal((columns, 5)) * (rng.random((columns, 1)) < max(0.05, 8 / columns))
    scores = X @ w
    scores = (scores - scores.mean(axis=0)) / (scores.std(axis=0) + 1e-9)
    z, kind_of_model = scores[:, 0], ds.linear.LinearClassifier
    if loss == "softmax":
        y = np.argmax(2 * scores + rng.gumbel(size=scores.shape), axis=1)
    elif "hinge" in loss or loss == "log_loss":
        y = (2 * z + rng.logistic(size=rows) > 0).astype(int)
    else:
        y = (
            rng.poisson(np.exp(z.clip(-3, 3) / 2))
            if loss == "poisson"
            else z + rng.standard_normal(rows) / 2
        )
        kind_of_model = ds.linear.LinearRegressor
    l1_ratio, alpha = rng.choice([0, 0, 1]), 10 ** rng.uniform(-1, 2) / rows
    if l1_ratio:
        alpha = np.abs(X.T @ (y - y.mean())).max() / rows * 10 ** rng.uniform(-2.5, -0.7)
    make = partial(
        kind_of_model,
        loss.replace("softmax", "log_loss"),
        alpha=alpha,
        l1_ratio=l1_ratio,
        random_state=0,
    )
    return f"{kind} {rows} × {columns}, {loss}, L{2 - l1_ratio} {alpha:.0e}", make, X, y


def seconds(model, X, y, limit, clock=time.perf_counter):
    """The least of three fits, or infinity if it is refused, too slow or does not converge."""
    best, before = math.inf, signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            for _ in range(3):
                signal.setitimer(signal.ITIMER_REAL, limit)
                start = clock()
                model.fit(X, y)
                if (best := min(best, clock() - start)) > 0.3:
                    break
            signal.setitimer(signal.ITIMER_REAL, 0)
    except (KeyboardInterrupt, ValueError, ConvergenceWarning):
        signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    return best


def rows():
    yield "problem", "auto's time", "its last solver", "fastest solver", "auto's time over that"
    ratios = []
    for seed in SEEDS:
        name, make, X, y = problem(seed)
        times = {"auto": seconds(auto := make(), X, y, 30)}
        for solver in SOLVERS:
            limit = min(PATIENCE * min(times.values()) + 0.01, 30)
            times[solver] = seconds(make(solver=solver), X, y, limit)
        if times["auto"] < 1:  # It has run first, on cold caches.
            times["auto"] = min(times["auto"], seconds(auto, X, y, 30))
        own, fastest = times["auto"], min(times, key=times.get)
        ratios.append(own / times[fastest] if own < math.inf else math.inf)
        if ratios[-1] > PATIENCE:
            yield (
                name,
                duration(own) if own < math.inf else "failed",
                auto.solver_,
                fastest,
                f"{ratios[-1]:.2f}",
            )
    within = sum(ratio <= PATIENCE for ratio in ratios)
    yield (
        f"{within} of {len(ratios)} are within {PATIENCE}",
        "",
        "",
        "median",
        f"{statistics.median(ratios):.2f}",
    )


WORKLOADS = [Table("linear-choice", rows)]
