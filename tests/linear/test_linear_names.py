"""All of `sklearn.linear_model` imports from here, and the newer namesakes match theirs."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn import linear_model, svm
from sklearn.preprocessing import scale

from downslope import linear
from downslope.linear._solvers import leave_one_out
from test_linear_namesakes import CULTIVARS, DIABETES, PROGRESSION, TWO_TARGETS, WINE

LOSSES = {
    "hinge": lambda y, z: np.maximum(1 - y * z, 0),
    "squared_hinge": lambda y, z: np.maximum(1 - y * z, 0) ** 2,
    "log_loss": lambda y, z: np.logaddexp(0, -y * z),
    "modified_huber": lambda y, z: np.where(y * z < -1, -4 * y * z, np.maximum(1 - y * z, 0) ** 2),
    "squared_error": lambda y, z: (z - y) ** 2 / 2,
    "huber": lambda y, z: np.where(abs(z - y) < 0.1, (z - y) ** 2 / 2, abs(z - y) / 10 - 0.005),
    "epsilon_insensitive": lambda y, z: np.maximum(abs(z - y) - 0.1, 0),
    "squared_epsilon_insensitive": lambda y, z: np.maximum(abs(z - y) - 0.1, 0) ** 2,
}


def test_every_name_imports_and_those_not_ours_are_scikit_learns_own():
    names = {}
    exec("from downslope.linear import *", names)
    for name in linear_model.__all__:
        own, theirs = names[name], getattr(linear_model, name)
        assert own is theirs or own.__module__ == "downslope.linear"
        assert theirs.__module__.startswith("sklearn")
        assert name in dir(linear)
    assert linear.HuberRegressor is linear_model.HuberRegressor
    assert not hasattr(linear, "Lassoo")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [9, 10, 11, 40])  # Beside 10 features.
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("in_standard_units", [False, True])
def test_leaving_one_out_is_a_fit_without_each_row(
    form, rows, fit_intercept, in_standard_units, rng, monkeypatch
):
    monkeypatch.setattr(leave_one_out, "_ILL_CONDITIONED", 0 if in_standard_units else np.inf)
    monkeypatch.setattr(leave_one_out, "_KEPT_LEVERAGES", 2 * rows)
    monkeypatch.setattr(leave_one_out, "_ENTRIES_AT_ONCE", 70)
    X, Y, weights, alphas = DIABETES[:rows], TWO_TARGETS[:rows], rng.random(rows), [0.01, 1, 30]
    model = linear.RidgeCV(alphas, fit_intercept=fit_intercept, store_cv_results=True)
    found = model.fit(form(X), Y, weights).cv_results_
    for k, alpha in enumerate(alphas):
        for i in (0, rows - 1):
            plain = linear_model.Ridge(alpha, fit_intercept=fit_intercept)
            plain.fit(X, Y, weights * (np.arange(rows) != i))
            assert_allclose(found[i, :, k], weights[i] * (Y - plain.predict(X))[i] ** 2, rtol=1e-6)


def test_leaving_one_out_beside_a_feature_of_timestamps(rng):
    X = rng.standard_normal((200, 4))
    y, model = X.sum(axis=1) + rng.standard_normal(200), linear.RidgeCV([1, 10, 100])
    expected = model.fit(X * [1, 1, 1e4, 1], y).best_score_
    found = model.fit(X * [1, 1, 1e15, 1] + [0, 0, 1.7e18, 0], y).best_score_
    assert found == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("name", ["RidgeClassifier", "RidgeClassifierCV"])
def test_several_labels_for_a_row(name):
    labels = np.column_stack([CULTIVARS > 0, WINE[:, 0] > 0, WINE[:, 3] > 1]).astype(int)
    ours, theirs = (getattr(kind, name)().fit(WINE, labels) for kind in (linear, linear_model))
    assert_allclose(ours.coef_, theirs.coef_)
    assert_array_equal(ours.predict(WINE), theirs.predict(WINE))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("penalty", ["l2", "elasticnet"])
@pytest.mark.parametrize("class_weight", [None, {1: 3}])
def test_sgd_reaches_the_objective_that_its_namesake_approaches(loss, penalty, class_weight, rng):
    X, weights, ratio = WINE[:, :4], rng.uniform(1, 3, len(WINE)), 0.15 * (penalty != "l2")
    settings = {"alpha": 0.1, "penalty": penalty, "class_weight": class_weight, "random_state": 0}
    steps = {"learning_rate": "invscaling", "eta0": 0.02, "tol": None, "max_iter": 1500}
    ours = linear.SGDClassifier(loss, **settings).fit(X, CULTIVARS, sample_weight=weights)
    theirs = linear_model.SGDClassifier(loss, **settings, **steps)
    theirs.fit(X, CULTIVARS, sample_weight=weights)
    for k, y in enumerate(np.where(np.arange(3)[:, None] == CULTIVARS, 1, -1)):
        own = weights * np.where(y > 0, (class_weight or {}).get(k, 1), 1)

        def objective(v, y=y, own=own):
            norms = ratio * abs(v[:-1]).sum() + (1 - ratio) * v[:-1] @ v[:-1] / 2
            return np.mean(own * LOSSES[loss](y, X @ v[:-1] + v[-1])) + 0.1 * norms

        mine, other = (np.append(model.coef_[k], model.intercept_[k]) for model in (ours, theirs))
        assert objective(mine) <= objective(other) <= 1.01 * objective(mine)
        polished = optimize.minimize(objective, mine, method="Powell").fun
        assert objective(mine) <= polished * (1 + 1e-6)


@pytest.mark.parametrize("loss", [*LOSSES][4:])
def test_sgd_regression_needs_no_scaling_and_starts_where_it_is_told(loss):
    X, y = DIABETES * np.logspace(-2, 4, 10), scale(PROGRESSION)
    model = linear.SGDRegressor(loss, penalty=None, max_iter=1, tol=None).fit(X, y)
    peer = linear_model.SGDRegressor(loss, penalty=None, random_state=0).fit(scale(X), y)
    reached = LOSSES[loss](y, model.predict(X)).mean()
    assert 0.9 < reached / LOSSES[loss](y, peer.predict(scale(X))).mean() <= 1
    assert (model.coef_.shape, model.intercept_.shape) == ((10,), (1,))
    model.fit(X, y, model.coef_, model.intercept_)
    assert LOSSES[loss](y, model.predict(X)).mean() == pytest.approx(reached)
    with pytest.raises(ValueError, match="coef_init does not match"):
        model.fit(X, y, coef_init=np.zeros(3))


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "modified_huber", "squared_error"])
@pytest.mark.parametrize("columns", [13, 10**5])
def test_an_sgd_stream_learns_and_survives_a_pickle(loss, columns, rng):
    X = sparse.csr_array(WINE)
    X.resize(len(WINE), columns)
    model, chunks = linear.SGDClassifier(loss, random_state=0), rng.integers(178, size=(30, 40))
    for rows in chunks[:-1]:
        model.partial_fit(X[rows], CULTIVARS[rows], classes=[0, 1, 2])
    assert model.score(X, CULTIVARS) > 0.93
    both = model, pickle.loads(pickle.dumps(model))
    scores = [
        m.partial_fit(X[chunks[-1]], CULTIVARS[chunks[-1]]).decision_function(X) for m in both
    ]
    assert_allclose(*scores, atol=1e-9)
    assert_allclose(model.to_sklearn().decision_function(X), scores[0])
    assert model.t_ == 1 + chunks.size
    assert model.fit(X, CULTIVARS).partial_fit(X[:5], CULTIVARS[:5]).score(X, CULTIVARS) > 0.93


def test_the_perceptron_keeps_its_namesakes_steps():
    ours, theirs = (m.SGDClassifier("perceptron", random_state=0) for m in (linear, linear_model))
    for call in ("fit", "partial_fit"):
        assert_array_equal(*(getattr(m, call)(WINE, CULTIVARS).coef_ for m in (ours, theirs)))


def test_a_linear_svr_is_no_worse_than_its_namesake_where_that_stops_early():
    def objective(model):
        w = np.append(model.coef_, model.intercept_)
        return abs(model.predict(100 * DIABETES) - PROGRESSION).sum() + w @ w / 2

    with warnings.catch_warnings(action="ignore"):
        theirs = svm.LinearSVR(random_state=0).fit(100 * DIABETES, PROGRESSION)
    assert objective(linear.LinearSVR().fit(100 * DIABETES, PROGRESSION)) < objective(theirs)
