"""Each solver reaches the optimum on several threads, and repeats for one seed and thread count."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, sparse

import downslope as ds
from downslope import linear
from downslope.linear._solvers import dual, paths
from linear_sweep import Case
from support import run_python


def words(rng):
    indices = (3000 ** rng.random(20 * 30_000)).astype(np.int32) - 1
    X = sparse.csr_array((np.full(indices.size, 0.2), indices, 20 * np.arange(30_001)))
    X.sum_duplicates()
    return X


def dense(rng, correlation):
    noise = rng.standard_normal((2500, 700))
    return signal.lfilter([1], [1, -0.5], noise) + correlation * rng.standard_normal((2500, 1))


def fit_on(threads, model, X, y):
    ds.set_num_threads(threads)
    return model.fit(X, y).coef_.copy(), model.history_.fun[-1], model.gap_


@pytest.mark.parametrize(
    ("solver", "loss", "l1_ratio"),
    [
        ("dual", "log_loss", 0),
        ("dual", "hinge", 0),
        ("dual", "squared_hinge", 0.5),
        ("cd", "log_loss", 1),
        ("cd", "squared_hinge", 0.5),
        ("newton", "log_loss", 0),
    ],
)
@pytest.mark.parametrize("kind", ["words", "dense", "dense with a common factor"])
def test_one_optimum_on_any_threads(solver, loss, l1_ratio, kind, rng, monkeypatch):
    monkeypatch.setattr(dual, "_CROWDED_CONDITION", 1e9)
    X = words(rng) if kind == "words" else dense(rng, 2 * (kind != "dense")) / 30
    y = np.sign(X @ rng.standard_normal(X.shape[1]) + rng.logistic(size=X.shape[0]) / 3)
    alpha = 2e-5 if kind == "words" else 5e-4
    model = linear.LinearClassifier(
        loss, alpha=alpha, l1_ratio=l1_ratio, solver=solver, random_state=0
    )
    (_, alone, gap), first, again = (fit_on(count, model, X, y) for count in (1, 4, 4))
    assert_array_equal(first[0], again[0])
    assert alone - gap <= first[1] <= alone * (1 + 1e-4)
    assert Case(loss, X, y, alpha, l1_ratio).objective(model) == pytest.approx(first[1])


def test_classes_side_by_side(rng):
    X = words(rng)
    y = np.argmax(X @ rng.standard_normal((X.shape[1], 3)), axis=1)
    model = linear.LinearClassifier("hinge", solver="dual", random_state=0)
    (_, alone, _), first, again = (fit_on(count, model, X, y) for count in (1, 7, 7))
    assert_array_equal(first[0], again[0])
    assert first[1] == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("in_turn", [False, True])
def test_folds_side_by_side_and_in_turn(in_turn, rng, monkeypatch):
    monkeypatch.setattr(paths, "_THREADED_PASSES_FROM", 0 if in_turn else np.inf)
    X = rng.standard_normal((20_000, 30))
    y, found = X[:, 0] + rng.logistic(size=len(X)) > 0, []
    for threads in (1, 7, 7):
        ds.set_num_threads(threads)
        found.append(linear.LogisticRegressionCV(Cs=3, cv=3).fit(X, y).coefs_paths_[True])
    assert_array_equal(found[1], found[2])
    assert_allclose(found[0], found[1], atol=3e-3)


@pytest.mark.memory
def test_the_memory_of_a_gram_matrix_is_not_taken_for_each_thread():
    pytest.importorskip("resource")
    code = """
        import resource, sys
        X = np.random.default_rng(0).standard_normal((4400, 1000))
        for threads in (1, 32):
            ds.set_num_threads(threads)
            ds.linear.LinearRegressor(solver="direct").fit(X, X[:, 0])
            print(resource.getrusage(0).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    """
    one, many = map(int, run_python(code).split())
    assert many - one < 16e6  # Two matrices.
