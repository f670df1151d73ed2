"""`partial_fit` minimizes one objective over the whole stream, from whatever model it finds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss

from downslope.linear import LinearClassifier, LinearRegressor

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
