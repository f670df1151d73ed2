"""How the linear solvers use threads and memory, on fits of a second or more.

Two cores cannot show what 64 would gain. So a fit for two threads is also run on one, with a clock
on its parallel regions, and the rest gives Amdahl's bound.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import downslope as ds
from bench import datasets, floor
from bench.harness import Table
from bench.linear_grid import dense, makers, peak_memory, seconds_of
from bench.report import duration

ROUNDS = 2


def words(rows, columns):
    """Rows of unit length with 40 words each, by Zipf's law, and their labels."""
    rng = np.random.default_rng(0)
    indices = (columns ** rng.random(40 * rows)).astype(np.int32) - 1
    X = sparse.csr_matrix((np.log(indices + 2.0), indices, 40 * np.arange(rows + 1)))
    X.sum_duplicates()
    X = sparse.diags(1 / sparse.linalg.norm(X, axis=1)) @ X
    return X, np.sign(2 * X @ rng.standard_normal(X.shape[1]) + rng.logistic(size=rows))


def fits():
    """The solver, the problem, and a call that fits it."""
    linear = ds.linear
    X, labels, targets, _ = dense(100_000, 800)
    yield (
        "direct",
        "100,000 × 800",
        partial(linear.LinearRegressor(solver="direct").fit, X, targets),
    )
    yield (
        "cd on a Gram matrix",
        "the same, a path",
        partial(linear.lasso_path, X, targets - targets.mean()),
    )
    yield "cross-validation", "the same, `LassoCV`", partial(linear.LassoCV().fit, X, targets)
    yield "newton", "the same, logistic", partial(linear.LogisticRegression().fit, X, labels)
    X, labels, targets, _ = dense(30_000, 200)
    yield (
        "cross-validation",
        "30,000 × 200, logistic",
        partial(linear.LogisticRegressionCV().fit, X, labels),
    )
    yield (
        "interior point",
        "the same, a quantile",
        partial(linear.QuantileRegressor(alpha=0).fit, X, targets),
    )
    X, labels, targets, _ = dense(3000, 10_000)
    model = linear.LinearRegressor(alpha=0.3, l1_ratio=1, solver="cd")
    yield "cd", "3,000 × 10,000, a lasso", partial(model.fit, np.asfortranarray(X), targets)
    X, y = words(600_000, 200_000)
    for loss in ("log_loss", "hinge"):
        model = linear.LinearClassifier(loss, alpha=1 / len(y), solver="dual", random_state=0)
        yield "dual", f"600,000 rows of words, {loss}", partial(model.fit, X, y)
    model = linear.LinearRegressor(alpha=1e-5, l1_ratio=1, solver="cd")
    yield "cd", "the same, a lasso", partial(model.fit, X.tocsc(), y)
    X, files = datasets.wordnet_nouns()[0], datasets.glosses()[1]
    yield (
        "classes in turn",
        "WordNet in 9 classes, `LinearSVC`",
        partial(linear.LinearSVC().fit, X, files % 9),
    )


def on_threads(count, call):
    ds.set_num_threads(count)
    time.sleep(0.15)  # For BLAS's threads to stop spinning.
    try:
        return seconds_of(call)[0]
    finally:
        ds.set_num_threads(None)


def serial_share(call):
    ds._core.time_regions(True)
    try:
        seconds = on_threads(2, call)
    finally:
        in_regions = ds._core.time_regions(False)
    return 1 - in_regions / seconds


def threads():
    yield (
        "solver",
        "problem",
        "one thread",
        "gain from a second",
        "serial share",
        "bound for 16",
        "for 64",
    )
    bare = {
        "arithmetic": floor.bare_arithmetic,
        "reading": partial(floor.bare_read, np.ones(2**26)),
    }
    for name, call in bare.items():
        one, two = np.min(
            [[on_threads(n, call) for n in (1, 2)] for _ in range(ROUNDS + 1)], axis=0
        )
        yield "a bare loop", name, duration(one), f"{one / two:.2f}×", "", "", ""
    for solver, problem, call in fits():
        times = [[on_threads(count, call) for count in (1, 2)] for _ in range(ROUNDS)]
        (one, two), share = np.min(times, axis=0), serial_share(call)
        bounds = (f"{1 / (share + (1 - share) / cores):.0f}×" for cores in (16, 64))
        yield solver, problem, duration(one), f"{one / two:.2f}×", f"{share:.0%}", *bounds


def memory_of_threads():
    yield "`Ridge` on 34 MiB", "peak MB on 1 thread", "on 64"
    on_threads(64, partial(ds.linear.Ridge().fit, *dense(100_000, 10)[:2]))  # Starts the threads.
    for shape in (44_000, 100), (4400, 1000), (1000, 4400):
        X, _, y, _ = dense(*shape)
        call = partial(ds.linear.Ridge().fit, X, y)
        peaks = (peak_memory(partial(on_threads, count, call))[1] for count in (1, 64))
        yield f"{shape[0]:,} × {shape[1]:,}", *(f"{peak / 1e6:.1f}" for peak in peaks)


def memory_on_a_map(copies=25):
    X, labels, targets, _ = dense(100_000, 100)
    yield "2 GB in a memory map", "time", "peak MB", "scikit-learn's time", "its peak MB"
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "X").open("wb") as file:
            for _ in range(copies):
                X.tofile(file)
        mapped = np.memmap(file.name, X.dtype, "r", shape=(copies * len(X), X.shape[1]))
        mapped.sum()  # Its own pages do not count.
        for label in ("LogisticRegression", "PoissonRegressor", "Ridge", "Lasso"):
            y, cells = np.tile(labels if "Logistic" in label else targets, copies), []
            for make in makers(label):
                (seconds, _), peak = peak_memory(
                    partial(seconds_of, partial(make().fit, mapped, y))
                )
                cells += duration(seconds), f"{peak / 1e6:.0f}"
            yield label, *cells


WORKLOADS = [
    Table("scaling-threads", threads),
    Table("scaling-memory-of-threads", memory_of_threads),
    Table("scaling-memory-on-a-map", memory_on_a_map),
]
