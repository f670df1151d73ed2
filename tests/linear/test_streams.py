"""`partial_fit` minimizes one objective over the whole stream, from whatever model it finds."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss

from downslope.linear import LinearClassifier, LinearRegressor
from downslope.linear._solvers import wide_stream

SOLVERS = pytest.mark.parametrize("solver", ["auto", "sgd", "momentum", "adam", "rmsprop"])
TRUE = np.arange(1.0, 6)


def rows(rng, count=2000):
    X = rng.standard_normal((count, 5))
    return X, X @ TRUE + 0.5 * rng.standard_normal(count)


def feed(model, X, y, size, weights=None, **keywords):
    for start in range(0, len(y), size):
        part = slice(start, start + size)
        own = None if weights is None else weights[part]
        model.partial_fit(X[part], y[part], sample_weight=own, **keywords)
    return model


@SOLVERS
@pytest.mark.parametrize("scaled", [True, False])
def test_a_small_chunk_does_not_undo_a_fit(solver, scaled):
    X, y = load_diabetes(return_X_y=True, scaled=scaled)
    model = LinearRegressor(random_state=0).fit(X, y)
    before = model.score(X, y)
    model.set_params(solver=solver).partial_fit(X[:10], y[:10])
    assert model.score(X, y) > before - 0.01 > 0.49


def test_a_long_stream_does_move_a_fitted_model(rng):
    X, y = rows(rng, 10_000)
    model = LinearRegressor(random_state=0).fit(X[:50], -y[:50])
    assert feed(model, X, y, 100).score(X, y) > 0.95


@SOLVERS
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("tiny_rows", "value"), [(1, 1e-4), (500, 1e-9)])
def test_a_feature_that_starts_tiny(solver, form, tiny_rows, value, rng):
    X, y = rows(rng)
    y[:tiny_rows] -= TRUE[3] * X[:tiny_rows, 3]
    X[:tiny_rows, 3] = value * (1 if tiny_rows == 1 else rng.standard_normal(tiny_rows))
    model = feed(LinearRegressor(solver=solver, random_state=0), form(X), y, 1)
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("size", [1, 50])
def test_class_weights_hold_across_chunks(size, rng):
    X = rng.standard_normal((3000, 2))
    y = (X[:, 0] + rng.logistic(size=3000) > 0).astype(int)
    whole = LinearClassifier(class_weight={0: 1, 1: 10}).fit(X, y)
    model = LinearClassifier(class_weight={0: 1, 1: 10}, random_state=0)
    feed(model, X, y, size, classes=[0, 1])
    ours, best = (log_loss(y, m.predict_proba(X), sample_weight=1 + 9 * y) for m in (model, whole))
    assert ours < 1.05 * best  # Without the weights it is over twice the best.


@SOLVERS
def test_a_chunk_of_little_weight_counts_for_little(solver, rng):
    X, y = rows(rng)
    model = feed(LinearRegressor(solver=solver, random_state=0), X, y, 100)
    before = model.coef_.copy()
    model.partial_fit(X, -y, sample_weight=1e-6)
    assert_allclose(model.coef_, before, atol=0.01)


def test_the_unit_of_the_weights_does_not_matter(rng):
    (X, y), weights = rows(rng), rng.random(2000)
    small, large = (
        feed(LinearRegressor(random_state=0), X, y, 20, unit * weights) for unit in (2**-40, 2**40)
    )
    assert_array_equal(small.coef_, large.coef_)


def test_an_assigned_model_and_a_new_rate_are_honoured(rng):
    X, y = rows(rng)
    model = feed(LinearRegressor(solver="sgd", alpha=0, lr=0.01, random_state=0), X, y, 100)
    model.coef_, model.intercept_ = np.full(5, 7.0), 0.0
    model.set_params(lr=0.0).partial_fit(X, y)
    assert_array_equal(model.coef_, 7)
    model.coef_[0] = 8
    model.set_params(lr=0.1).partial_fit(X[:1], y[:1])
    start = np.array([8.0, 7, 7, 7, 7])
    assert_allclose(model.coef_, start - 0.1 * (X[0] @ start - y[0]) * X[0])


def test_early_stopping_is_refused(rng):
    with pytest.raises(ValueError, match="early_stopping"):
        LinearRegressor(early_stopping=True).partial_fit(*rows(rng))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_sparse_frames(method, rng):
    column = pd.Series(rng.choice(list("abc"), 100))
    y = (column == "a").to_numpy()
    frames = [pd.get_dummies(column, sparse=True), sparse.csr_array(pd.get_dummies(column) * 1.0)]
    fitted = [getattr(LinearRegressor(random_state=0), method)(frame, y) for frame in frames]
    assert_allclose(fitted[0].predict(frames[0]), fitted[1].predict(frames[1]), atol=1e-6)


def test_select_from_model_keeps_every_coefficient_of_a_lasso(rng):
    X = rng.standard_normal((300, 8))
    y = X[:, :4] @ [10, 9, 1, 0.8]
    selector = SelectFromModel(LinearRegressor(alpha=0.2, l1_ratio=1)).fit(X, y)
    assert selector.get_support().tolist() == [True] * 4 + [False] * 4


def hashed_rows(rng, count, columns=2**17):
    words = np.minimum(rng.zipf(1.3, (count, 8)), 10**9) * 7919 % columns
    words[:, 0] = 5  # In every row, and so centred.
    values = rng.uniform(0.5, 1.5, words.shape)
    X = sparse.csr_array(
        (values.ravel(), words.ravel(), np.arange(count + 1) * 8), (count, columns)
    )
    X.sum_duplicates()
    return X, np.argmax(X @ rng.standard_normal((columns, 3)), axis=1)


@pytest.mark.parametrize("solver", ["auto", "sgd", "momentum", "adam"])
@pytest.mark.parametrize(
    ("lr", "l1_ratio", "classes"), [("auto", 0, 2), ("auto", 0.5, 3), (0.05, 1, 3)]
)
def test_columns_that_wait_end_as_if_they_had_not(solver, lr, l1_ratio, classes, rng, monkeypatch):
    (X, y), weights = hashed_rows(rng, 600, 4096), rng.uniform(0.2, 3, 600)

    def learn():
        model = LinearClassifier(
            solver=solver, lr=lr, alpha=1e-3, l1_ratio=l1_ratio, random_state=0
        )
        feed(model, X[:300], y[:300] % classes, 20, weights, classes=range(classes))
        model = pickle.loads(pickle.dumps(model))
        feed(model, X[300:400], y[300:400] % classes, 20).set_params(alpha=1e-2)
        return feed(model, X[400:], y[400:] % classes, 20)

    lazy = learn()
    assert lazy._wide is not None
    scores = lazy.decision_function(X[:9])
    monkeypatch.setattr(wide_stream, "_COLUMNS_PER_ENTRY", np.inf)
    eager = learn()
    assert_allclose(scores, eager.decision_function(X[:9]), atol=1e-7)
    assert_allclose(lazy.coef_, eager.coef_, atol=1e-7)
    assert np.all(lazy.history_.fun >= eager.history_.fun - 1e-7)


@pytest.mark.parametrize("name", ["coef_", "intercept_"])
def test_a_wide_stream_honours_an_edit(name, rng):
    X, y = hashed_rows(rng, 100)
    model = feed(LinearRegressor(solver="sgd", lr=1e-9, alpha=0), X, y, 10)
    setattr(model, name, getattr(model, name) + 7)
    assert_allclose(np.median(getattr(feed(model, X, y, 10), name)), 7, atol=1.5)
    model.coef_[-1] = 3
    assert feed(model, X, y, 10).coef_[-1] == pytest.approx(3)


def test_a_wide_stream_is_not_changed_by_a_look_or_a_failure(rng):
    X, y = hashed_rows(rng, 200)
    plain, watched = (feed(LinearRegressor(random_state=0), X[:100], y[:100], 10) for _ in "ab")
    assert watched.coef_.shape == (2**17,)
    with pytest.raises(ValueError, match="NaN"):
        watched.partial_fit(X[:2], [1, np.nan])
    assert_array_equal(*(feed(model, X[100:], y[100:], 10).coef_ for model in (plain, watched)))


def test_a_row_of_a_wide_stream_touches_no_array_of_all_columns(rng):
    X, y = hashed_rows(rng, 1100, 2**20)
    model = feed(LinearClassifier(random_state=0), X[:1000], y[:1000], 500, classes=range(3))
    fitted = LinearClassifier().fit(X[:50], y[:50])
    tracemalloc.start()
    feed(model, X[1000:], y[1000:], 1).predict(X[:1]), fitted.predict(X[:1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
