"""Linear models: the time that a whole `fit` takes to come within 1% of the optimal objective."""

import dataclasses
import functools
import itertools
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

import downslope as ds
from bench import datasets, vowpal
from bench.harness import OURS, Bar, Contender, Missing, Table, Workload
from bench.report import duration

PATIENCE = 1.25  # A contender is dropped if it falls short after this many times the best time.


@dataclasses.dataclass(frozen=True)
class Task:
    data: Callable
    loss: str
    alpha: float
    optimum: float  # To five digits, as the duality gap certifies.
    leader: str  # The peer to try first. It sets the patience for the others.

    def objective(self, model):
        """In NumPy, apart from every contender."""
        X, y = self.data()
        w = np.atleast_2d(model.coef_).astype(np.float32)
        scores = np.asarray(X @ w.T, np.float64)
        if len(w) > 1:
            losses = special.logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]
        elif self.loss == "hinge":
            losses = np.maximum(1 - y * scores[:, 0], 0)
        else:
            losses = np.logaddexp(0, -y * scores[:, 0])
        return losses.mean() + self.alpha / 2 * np.sum(np.square(w, dtype=np.float64))

    def estimators(self):
        """Each is a function of keywords, with the problem's own set already."""
        from sklearn.linear_model import LogisticRegression, SGDClassifier
        from sklearn.svm import LinearSVC

        y, partial = self.data()[1], functools.partial
        shared = {"fit_intercept": False, "random_state": 0}
        C = 1 / (self.alpha * len(y))
        sgd = partial(SGDClassifier, self.loss, alpha=self.alpha, **shared)
        logistic = partial(LogisticRegression, C=C, **shared)

        def snap(**keywords):
            import snapml

            hinge = self.loss == "hinge"
            kind = snapml.SupportVectorMachine if hinge else snapml.LogisticRegression
            threads = ds.get_num_threads()
            return kind(regularizer=1 / C, fit_intercept=False, n_jobs=threads, **keywords)

        found = {OURS: partial(ds.linear.LinearClassifier, self.loss, alpha=self.alpha, **shared)}
        if self.loss == "log_loss":
            found |= {
                name: partial(logistic, solver=name) for name in ("newton-cg", "lbfgs", "saga")
            }
        if len(np.unique(y)) > 2:  # The others would set each class against the rest.
            return found
        found |= {"SGDClassifier": sgd, "averaged SGD": partial(sgd, average=True), "Snap ML": snap}
        found["Vowpal Wabbit"] = partial(vowpal.Classifier, self.data, self.loss, self.alpha)
        if self.loss == "hinge":
            return found | {"LIBLINEAR dual": partial(LinearSVC, loss="hinge", C=C, **shared)}
        return found | {
            "LIBLINEAR primal": partial(logistic, solver="liblinear"),
            "LIBLINEAR dual": partial(logistic, solver="liblinear", dual=True),
        }

    def fit(self, model):
        """Returns the seconds."""
        X, y = self.data()
        # Snap ML leaves OpenMP on one thread, for everyone after it. The limits are restored here.
        with warnings.catch_warnings(action="ignore"), threadpool_limits():
            start = time.perf_counter()
            model.fit(X, y)
            return time.perf_counter() - start


TASKS = {
    "wordnet-logistic": (
        Task(datasets.wordnet_nouns, "log_loss", 1e-5, 0.30162, "SGDClassifier"),
        2,
    ),
    "wordnet-hinge": (Task(datasets.wordnet_nouns, "hinge", 1e-5, 0.18360, "LIBLINEAR dual"), 2),
    "fashion-logistic": (Task(datasets.fashion_tops, "log_loss", 1e-4, 0.11180, "Snap ML"), 2),
    "fashion-hinge": (Task(datasets.fashion_tops, "hinge", 1e-4, 0.10162, "Snap ML"), 2),
    "fashion-softmax": (Task(datasets.fashion, "log_loss", 1e-4, 0.39699, "newton-cg"), 2),
}


def race(task):
    """Give each contender the least `max_iter` that reaches the target, by doubling and halving."""
    estimators, fastest = task.estimators(), [np.inf]

    def build(name):
        curve, tol = {}, None if "SGD" in name else 1e-12

        def reaches(max_iter):
            seconds = task.fit(model := estimators[name](max_iter=max_iter, tol=tol))
            curve[max_iter] = seconds, task.objective(model) / task.optimum - 1
            return curve[max_iter][1] <= 0.01

        low, high = 0, 1
        while not reaches(high):
            if curve[high][0] > min(PATIENCE * fastest[0], 60):
                seconds, excess = curve[high]
                raise Missing(
                    f"{excess:.1%} above after {duration(seconds)}", sorted(curve.values())
                )
            low, high = high, 2 * high
        while high - low > 1 and curve.get(low, (0,))[0] < fastest[0]:
            middle = (low + high) // 2
            low, high = (low, middle) if reaches(middle) else (middle, high)
        if name != OURS:
            fastest[0] = min(fastest[0], curve[high][0])
        return Contender(
            lambda: task.fit(estimators[name](max_iter=high, tol=tol)),
            self_timed=True,
            facts={"max_iter": high},
            curve=[curve[max_iter] for max_iter in sorted(curve)],
        )

    return {name: functools.partial(build, name) for name in [OURS, task.leader, *estimators]}


def one_epoch(task):
    def build(name, **keywords):
        estimator = task.estimators()[name]
        return Contender(
            lambda: task.fit(estimator(max_iter=1, tol=None, **keywords)), self_timed=True
        )

    return {
        OURS: functools.partial(build, OURS, solver="sgd"),
        "SGDClassifier": functools.partial(build, "SGDClassifier"),
    }


def ten_times_the_rows():
    X, y = datasets.fashion_tops()
    yield "rows, from a memory map", "solver", "time for an iteration", "peak extra memory"
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "X").open("wb") as file:
                for _ in range(copies):
                    X.tofile(file)
            mapped = np.memmap(file.name, X.dtype, "r", shape=(copies * len(X), X.shape[1]))
            for solver in ("sgd", "dual", "newton"):
                model = ds.linear.LinearClassifier(solver=solver, max_iter=4, tol=None)
                tracemalloc.start()
                model.fit(mapped, np.tile(y, copies))
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                seconds = np.median(np.diff(model.history_["time"]))
                yield f"{len(mapped):,}", solver, duration(seconds), f"{peak / 1e6:.0f} MB"


def hashed_stream(size):
    """WordNet's glosses in 2²⁰ hashed columns. Each call takes the next chunk."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.linear_model import SGDClassifier

    order = np.random.default_rng(0).permutation(len(y := datasets.wordnet_nouns()[1]))
    X, y = HashingVectorizer().transform(datasets.glosses()[0])[order], y[order]
    chunks = [
        (X[at : at + size], y[at : at + size]) for at in range(0, min(100 * size, 110_000), size)
    ]

    def build(model):
        model.partial_fit(X, y, classes=[-1, 1])
        turns = itertools.cycle(chunks)
        return Contender(lambda: model.partial_fit(*next(turns)))

    models = {OURS: ds.linear.LinearClassifier(), "SGDClassifier": SGDClassifier("log_loss")}
    return {name: functools.partial(build, model) for name, model in models.items()}


def timed(name, contenders, bar):
    return Workload(f"linear-{name}", contenders, [Bar(bar)], None, None, True, most_rounds=5)


WORKLOADS = [
    *(timed(name, functools.partial(race, task), bar) for name, (task, bar) in TASKS.items()),
    *(
        timed(f"sgd-epoch-{name}", functools.partial(one_epoch, TASKS[f"{name}-logistic"][0]), 1)
        for name in ("wordnet", "fashion")
    ),
    *(timed(f"stream-{n}", functools.partial(hashed_stream, n), 1) for n in (1, 100, 10_000)),
    Table("linear-ten-times-the-rows", ten_times_the_rows),
]
