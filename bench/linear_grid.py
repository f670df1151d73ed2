"""Each class with scikit-learn's name beside its namesake, both at their defaults.

The time is that of the whole call. The excess is the objective's distance from the optimum, as a
share of it, and the memory is the peak of the process beyond what it held before the call.

scikit-learn gets BLAS on one thread, and on large dense data the faster of that and the default.
NumPy and SciPy each bring a BLAS, and on two cores their threads can slow it down eighty times.
"""

import functools
import re
import statistics
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from threadpoolctl import threadpool_limits

import downslope as ds
from bench import datasets
from bench.harness import Table
from bench.report import duration

CLASSIFIERS = {
    "LogisticRegression": ("LogisticRegression", {}),
    "LinearSVC": ("LinearSVC", {}),
    "LinearSVC, hinge": ("LinearSVC", {"loss": "hinge"}),
    "LogisticRegressionCV": ("LogisticRegressionCV", {}),
    "RidgeClassifier": ("RidgeClassifier", {}),
    "SGDClassifier": ("SGDClassifier", {"random_state": 0}),
}
GLMS = {"PoissonRegressor": 1, "GammaRegressor": 2, "TweedieRegressor": 0}
SQUARES = ["LinearRegression", "Ridge", "RidgeCV", "Lasso", "ElasticNet", "LassoCV", "ElasticNetCV"]
REGRESSORS = [*SQUARES, *GLMS, "QuantileRegressor", "LinearSVR"]
MODELS = CLASSIFIERS | {name: (name, {}) for name in REGRESSORS}
ROUNDS_SECONDS, MOST_ROUNDS = 0.5, 25  # A fit is repeated for about so long.
LARGE_FOR_BLAS = 10**6  # Entries.
NEAR = 1e-6  # An excess that counts as none.


class Dataset(NamedTuple):
    X: object
    labels: np.ndarray | None
    targets: np.ndarray | None  # They are positive, for the gamma loss.
    without: tuple = ()  # The models whose namesake takes most of a minute, or more.


def bundled(name, is_scaled):
    from sklearn import datasets as sets
    from sklearn.preprocessing import scale

    X, y = (
        sets.load_diabetes(scaled=False, return_X_y=True)
        if name == "diabetes"
        else getattr(sets, f"load_{name}")(return_X_y=True)
    )
    X = scale(X) if is_scaled else X
    return Dataset(X, None, y) if name == "diabetes" else Dataset(X, y, None)


def with_targets(X, rng, **keywords):
    scores = np.asarray(X @ (rng.standard_normal(X.shape[1]) * (rng.random(X.shape[1]) < 0.5)))
    scores = (scores - scores.mean()) / scores.std()
    labels = (2 * scores + rng.logistic(size=len(scores)) > 0).astype(int)
    return Dataset(X, labels, rng.gamma(8, 10 * np.exp(scores / 2)), **keywords)


def dense(rows, columns, *, as_frame=False, **keywords):
    """Neighbours have a correlation of 0.6."""
    import pandas as pd
    from scipy import signal

    rng = np.random.default_rng(0)
    X = signal.lfilter([0.8], [1, -0.6], rng.standard_normal((rows, columns)), axis=1)
    return with_targets(pd.DataFrame(dict(enumerate(X.T))) if as_frame else X, rng, **keywords)


def one_hot_rows(rows, columns, rng, fields=10):
    """The levels of each field have frequencies that fall as 1 / rank."""
    levels = columns // fields
    shares = 1 / np.arange(1, levels + 1)
    indices = rng.choice(levels, (rows, fields), p=shares / shares.sum()) + levels * np.arange(
        fields
    )
    return sparse.csr_matrix((np.ones(indices.size), indices.ravel(), np.arange(rows + 1) * fields))


def one_hot(columns):
    rng = np.random.default_rng(0)
    slow = "QuantileRegressor", *("LassoCV", "ElasticNetCV", "RidgeCV") * (columns > 1000)
    return with_targets(one_hot_rows(100_000, columns, rng), rng, without=slow)


def fashion():
    X, labels = datasets.fashion()
    slow = (
        "QuantileRegressor",
        "LogisticRegressionCV",
        "LinearSVC",
        "LinearSVC, hinge",
        "ElasticNetCV",
    )
    return Dataset(X, labels, labels + 1.0, (*slow, "LassoCV", "LinearSVR"))


def wordnet(*, has_all_classes):
    (X, signs), files = datasets.wordnet_nouns(), datasets.glosses()[1]
    if has_all_classes:
        return Dataset(X, files, None, ("LogisticRegressionCV", "LinearSVC, hinge"))
    slow = (
        "QuantileRegressor",
        "LogisticRegressionCV",
        "LassoCV",
        "ElasticNetCV",
        "LinearRegression",
    )
    return Dataset(X, signs, signs + 2.0, (*slow, "Lasso", "ElasticNet", "RidgeCV"))


BUNDLED = {
    f"{name}, {'scaled' if is_scaled else 'raw'}": partial(bundled, name, is_scaled)
    for name in ("iris", "wine", "breast_cancer", "digits", "diabetes")
    for is_scaled in (False, True)
}
LARGE = {
    "10000x20": partial(dense, 10_000, 20),
    "frame": partial(dense, 100_000, 100, as_frame=True, without=("QuantileRegressor",)),
    "one-hot-400": partial(one_hot, 400),
    "one-hot-3500": partial(one_hot, 3500),
    "fashion": fashion,
    "wordnet-2": partial(wordnet, has_all_classes=False),
    "wordnet-45": partial(wordnet, has_all_classes=True),
}


def cases(data):
    """The label of each model that suits the data, and its y."""
    for label in MODELS:
        y = data.labels if label in CLASSIFIERS else data.targets
        if y is not None and label not in data.without:
            yield label, y


def makers(label):
    """Ours, and the namesake."""
    from sklearn import linear_model, svm

    name, keywords = MODELS[label]
    theirs = getattr(svm if "SV" in name else linear_model, name)
    return partial(getattr(ds.linear, name), **keywords), partial(theirs, **keywords)


def objective(label, model, X, y):
    """In NumPy, apart from both libraries. After cross-validation, it has the chosen penalty."""
    w, b = np.atleast_2d(model.coef_).astype(float), np.asarray(model.intercept_, float)
    z, squares = np.asarray(X @ w.T) + b, np.sum(w * w)
    if label in CLASSIFIERS:
        is_own = (y[:, None] == model.classes_)[:, -len(w) :]
        if label == "RidgeClassifier":
            return np.sum((z - np.where(is_own, 1, -1)) ** 2) + model.alpha * squares
        if label == "SGDClassifier":
            hinges = np.maximum(1 - np.where(is_own, z, -z), 0)
            return hinges.sum() / len(y) + model.alpha * squares / 2
        C = np.ravel(model.C_)[0] if label.endswith("CV") else model.C
        if "SVC" in label:
            losses = np.maximum(1 - np.where(is_own, z, -z), 0) ** (1 if "hinge" in label else 2)
            return C * losses.sum() + (squares + np.sum(b * b)) / 2
        if len(w) == 1:
            return C * np.logaddexp(0, np.where(is_own, -z, z)).sum() + squares / 2
        return C * np.sum(special.logsumexp(z, axis=1) - z[is_own]) + squares / 2
    z, alpha = z[:, 0], getattr(model, "alpha_", getattr(model, "alpha", 0))
    if GLMS.get(label):
        losses = (
            special.kl_div(y, np.exp(z)) if GLMS[label] == 1 else y / np.exp(z) + z - np.log(y) - 1
        )
        return losses.mean() + alpha * squares / 2
    if label == "LinearSVR":
        return model.C * np.abs(z - y).sum() + (squares + np.sum(b * b)) / 2
    if label == "QuantileRegressor":
        return np.abs(z - y).mean() / 2 + alpha * np.abs(w).sum()
    alpha /= len(y) if label.startswith("Ridge") else 1
    ratio = 1 if "Lasso" in label else 0.5 if "Elastic" in label else 0
    return np.mean((z - y) ** 2) / 2 + alpha * (ratio * np.abs(w).sum() + (1 - ratio) * squares / 2)


def peak_memory(call):
    """Its result, and the bytes by which the process has grown at the most. It needs Linux."""

    def status(name):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(name))

    ds._core.release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return call(), status("VmHWM") - before


def seconds_of(call):
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result


def fit(make, X, y):
    return make().fit(X, y)


def measure(call):
    """The result, the median seconds and the peak memory. A slow call is made only once."""
    time.sleep(0.15)  # For the idle threads of the last contender to stop spinning.
    (first, result), memory = peak_memory(partial(seconds_of, call))
    rounds = min(int(ROUNDS_SECONDS / first), MOST_ROUNDS)
    times = [seconds_of(call)[0] for _ in range(rounds)] or [first]
    return result, statistics.median(times), memory


def measure_namesake(call, X):
    with threadpool_limits(1, "blas"):
        found = [measure(call)]
    if (
        not sparse.issparse(X)
        and X.size >= LARGE_FOR_BLAS
        and not re.search("SV|SGD", repr(found[0][0]))
    ):
        found.append(measure(call))
    return min(found, key=lambda own: own[1])


def excesses(label, models, X, y):
    """The optimum is the least that either has reached, or that we reach with a tighter `tol`."""

    @functools.cache
    def optimum(**penalty):
        model = makers(label.removesuffix("CV"))[0](**penalty)
        if label not in ("QuantileRegressor", "LinearRegression"):
            model.set_params(tol=1e-8)
        return objective(label.removesuffix("CV"), seconds_of(partial(model.fit, X, y))[1], X, y)

    values = [objective(label, model, X, y) for model in models]
    if not label.endswith("CV"):
        best = min(values) if values[0] <= values[1] else min(*values, optimum())
        return [value / best - 1 for value in values]
    key = "C" if label in CLASSIFIERS else "alpha"
    chosen = [{key: float(np.ravel(getattr(model, f"{key}_"))[0])} for model in models]
    return [max(value / optimum(**own) - 1, 0) for value, own in zip(values, chosen, strict=True)]


def rows(sets):
    yield (
        "data",
        "model",
        "downslope",
        "scikit-learn",
        "ratio",
        "our excess",
        "theirs",
        "our MB",
        "theirs",
    )
    ratios = []
    for name, load in sets.items():
        data = load()
        for label, y in cases(data):
            ours, theirs = (partial(fit, make, data.X, y) for make in makers(label))
            found = measure(ours), measure_namesake(theirs, data.X)
            models, times, memory = zip(*found, strict=True)
            ours, theirs = excesses(label, models, data.X, y)
            ratios.append(times[1] / times[0])
            flag = " (further)" * bool(ours > max(theirs, NEAR))
            figures = f"{ratios[-1]:.2f}×", f"{ours:.0e}{flag}", f"{theirs:.0e}"
            yield name, label, *map(duration, times), *figures, *(f"{m / 1e6:.1f}" for m in memory)
    for summary in (statistics.median, min):
        yield (
            f"{summary.__name__} of {len(ratios)}",
            "",
            "",
            "",
            f"{summary(ratios):.2f}×",
            *[""] * 4,
        )


def grid_search():
    from sklearn.model_selection import GridSearchCV

    X, y, *_ = bundled("digits", is_scaled=True)
    searches = [
        GridSearchCV(make(), {"C": np.logspace(-4, 4, 10)}) for make in makers("LogisticRegression")
    ]
    ours, theirs = (partial(search.fit, X, y) for search in searches)
    times = measure(ours)[1], measure_namesake(theirs, X)[1]
    yield "downslope", "scikit-learn", "ratio"
    yield *map(duration, times), f"{times[1] / times[0]:.2f}×"


WORKLOADS = [
    Table("grid-bundled", partial(rows, BUNDLED)),
    Table("grid-search", grid_search),
    *(Table(f"grid-{name}", partial(rows, {name: load})) for name, load in LARGE.items()),
]
