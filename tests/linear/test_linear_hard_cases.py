"""Inputs on which a fit could be wrong without a word, fail, or differ from its namesake."""

import itertools
import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_iris
from sklearn.metrics import get_scorer, make_scorer
from sklearn.model_selection import KFold

import downslope as ds
from downslope import linear
from linear_sweep import Case
from support import run_python

FORMS = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
needs_new_scoring = pytest.mark.skipif(
    "use_legacy_attributes" not in linear_model.LogisticRegressionCV().get_params(),
    reason="earlier releases of scikit-learn score each class on its own",
)


def theirs(name, *data, fit=None, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return getattr(linear_model, name)(**keywords).fit(*data, **fit or {})


@pytest.mark.parametrize(("outlier", "alpha"), [(1e12, 0), (1e12, 1e-3), (-1e20, 0)])
def test_a_far_target_does_not_hide_the_others_from_a_quantile(outlier, alpha, rng):
    X = rng.standard_normal((60_000, 6))
    y = 2 * X[:, 0] + rng.standard_normal(len(X))
    y[0] = np.sign(outlier) * 100  # Only its side matters.
    expected = linear.QuantileRegressor(alpha=alpha).fit(X, y).coef_
    y[0] = outlier
    found = linear.QuantileRegressor(alpha=alpha).fit(X, y).coef_
    assert_allclose(found, expected, atol=1e-3)
    assert_allclose(found, [2, 0, 0, 0, 0, 0], atol=0.03)


@pytest.mark.parametrize("solver", ["auto", "cd", "dual", "newton"])
@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_a_far_target_under_each_solver(loss, solver, rng):
    X = rng.standard_normal((2000, 4))
    y = 2 * X[:, 0] + rng.standard_normal(len(X))
    model, y[0] = linear.LinearRegressor(loss, epsilon=1, solver=solver, random_state=0), 100
    expected, y[0] = model.fit(X, y).coef_, 1e10
    assert_allclose(model.fit(X, y).coef_, expected, atol=0.02)


@pytest.mark.parametrize("rows", [300, 60_000])
def test_a_tiny_target_does_not_hide_the_others_from_a_tweedie_fit(rows, rng):
    X = rng.standard_normal((rows, 3))
    y = rng.gamma(5, np.exp(X[:, 0] / 2) / 5)
    y[0] = 1e-16
    expected = theirs("TweedieRegressor", X, y, power=3, alpha=0.01, tol=1e-10)
    found = linear.TweedieRegressor(power=3, alpha=0.01).fit(X, y)
    assert_allclose(found.coef_, expected.coef_, atol=2e-3)


def test_quantiles_of_a_parabola_for_each_of_190_groups(rng):
    years, groups = np.arange(1960.0, 2012), 190
    y = rng.standard_normal((groups, 3)) @ np.vander((years - 1985) / 25, 3).T
    y += rng.standard_normal(y.shape) / 10
    block = np.vander(years, 3)
    X = sparse.block_diag([sparse.coo_matrix(block)] * groups, format="csr")
    residuals = linear.QuantileRegressor(alpha=0).fit(X, y.ravel()).predict(X) - y.ravel()
    optimum = np.mean([Case("absolute_error", block[:, :2], own).optimum() for own in y])
    assert np.abs(residuals).mean() <= optimum * (1 + 1e-6)


@FORMS
@pytest.mark.parametrize(("rows", "levels"), [(2000, 20), (20_000, 1500), (15, 20)])
def test_a_large_feature_does_not_hide_small_ones_from_least_squares(form, rows, levels, rng):
    groups, size = rng.integers(levels, size=rows), rng.uniform(0, 1e6, rows)
    X = sparse.hstack([sparse.eye(levels, format="csr")[groups], size[:, None]], format="csr")
    y = rng.standard_normal(levels)[groups] + rng.standard_normal(rows)
    if form is np.asarray and levels > 100:
        X, y, size = X[:2000, -300:], y[:2000], size[:2000]
    units = np.append(np.ones(X.shape[1] - 1), 1e6)
    scaled = X @ sparse.diags(1 / units)
    expected = theirs("LinearRegression", scaled, y).score(scaled, y)
    X = X if form is sparse.csr_array else X.toarray()
    assert linear.LinearRegression().fit(X, y).score(X, y) == pytest.approx(expected, abs=1e-6)


@FORMS
def test_ridge_without_a_penalty_takes_the_shortest_solution(form, rng):
    X, y = rng.standard_normal((20, 200)) * rng.uniform(0.1, 10, 200), rng.standard_normal(20)
    expected = np.linalg.pinv(X - X.mean(axis=0)) @ (y - y.mean())
    assert_allclose(linear.Ridge(alpha=0).fit(form(X), y).coef_, expected, atol=1e-6)


@needs_new_scoring
@pytest.mark.parametrize(
    ("scoring", "classes"), [("neg_log_loss", [0, 1, 2]), ("f1", ["no", "yes"]), ("f1", [1, 2])]
)
def test_the_scorer_is_told_the_classes(scoring, classes, rng):
    X = rng.standard_normal((90, 3))
    numbers = (X[:, 0] + rng.logistic(size=90) > 1).astype(int)
    numbers[[3, 40]] = len(classes) - 1  # A third class is missing from the last fold.
    y, keywords = np.array(classes)[numbers], {"Cs": [0.1, 1], "cv": KFold(3), "scoring": scoring}
    expected = theirs("LogisticRegressionCV", X, y, tol=1e-10, **keywords).scores_
    found = linear.LogisticRegressionCV(**keywords).fit(X, y).scores_
    if isinstance(expected, dict):  # Before scikit-learn 1.10.
        found, expected = [*found.values()], [*expected.values()]
    assert_allclose(found, expected, atol=1e-5)


@needs_new_scoring
@pytest.mark.parametrize("is_wanted", [False, True])
def test_the_scorer_gets_the_weights_that_it_asks_for(is_wanted, rng):
    X, weights = rng.standard_normal((90, 3)), rng.uniform(0.1, 5, 90)
    y = X[:, 0] + rng.logistic(size=90) > 0
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("accuracy").set_score_request(sample_weight=is_wanted)
        keywords, fit = {"Cs": [0.1, 1], "scoring": scorer}, {"sample_weight": weights}
        expected = theirs("LogisticRegressionCV", X, y, fit=fit, tol=1e-10, **keywords).scores_
        found = linear.LogisticRegressionCV(**keywords).fit(X, y, **fit).scores_
    assert_allclose(found[True], expected[True])


@pytest.mark.parametrize("solver", ["auto", "sgd", "adam", "rmsprop"])
@pytest.mark.parametrize("first", [0, 50, 100])
def test_a_chunk_of_one_class_does_not_undo_a_fit(solver, first):
    X, y = load_iris(return_X_y=True)
    model = linear.LinearClassifier(random_state=0).fit(X, y).set_params(solver=solver)
    assert model.partial_fit(X[first : first + 20], y[first : first + 20]).score(X, y) > 0.9


FIT_IN_THREADS = """
        import threading, time
        ds.set_num_threads(3)
        X = np.random.default_rng(0).standard_normal((4000, 60))
        model = ds.linear.LogisticRegressionCV(Cs=2)
        def fit():
            print(model.fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0))
"""


def test_a_fit_in_a_thread_that_outlives_the_script():
    code = """
        threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()
    """
    assert float(run_python(FIT_IN_THREADS + code)) > 0.95


def test_a_fit_in_a_process_that_may_start_no_thread():
    pytest.importorskip("resource")
    code = """
        import os, resource
        ds.set_num_threads(1), fit(), ds.set_num_threads(3)  # For the imports.
        if os.getuid() == 0:
            os.setuid(65534)  # The limit does not bind root.
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        fit()
    """
    assert float(run_python(FIT_IN_THREADS + code).split()[-1]) > 0.95


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array])
@pytest.mark.parametrize("shape", [(40, 3000), (300, 5)])
@pytest.mark.parametrize("dtype", [float, int])
def test_entries_after_the_last_row_are_ignored(form, shape, dtype, rng):
    clean = form((rng.random(shape) < 0.2).astype(dtype))
    X, y = clean.copy(), clean[:, :3].toarray().sum(axis=1) + rng.standard_normal(shape[0]) / 9
    X.data = np.append(X.data, np.ones(5000, dtype))
    X.indices = np.append(X.indices, np.full(5000, 10**8, X.indices.dtype))
    found, expected = (linear.LassoCV(alphas=[0.1, 0.01]).fit(own, y) for own in (X, clean))
    assert_allclose(found.mse_path_, expected.mse_path_)
    assert len(X.data) == clean.nnz + 5000


@pytest.mark.parametrize("solver", ["auto", "cd", "newton"])
@FORMS
def test_a_large_constant_column_under_l1_softmax(solver, form):
    X, y = load_iris(return_X_y=True)
    model = linear.LinearClassifier(alpha=1e-3, l1_ratio=1, solver=solver)
    expected = model.fit(X, y).history_.fun[-1]
    model.fit(form(np.column_stack([X, np.full(150, 1e6)])), y)
    assert model.history_.fun[-1] == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("alpha", [0, 1e-3, 1])
def test_quantiles_of_targets_far_from_zero(rows, alpha, rng):
    X, y = rng.standard_normal((rows, 2)), rng.standard_normal(rows)
    near, far = (linear.QuantileRegressor(alpha=alpha).fit(X, own) for own in (y, y + 1e6))
    assert_allclose(far.predict(X) - 1e6, near.predict(X), atol=1e-3)
    assert far.n_iter_ < 50


def test_small_differences_from_the_namesakes(rng):
    X, y = load_diabetes(return_X_y=True)
    weights = rng.uniform(0.5, 2, len(y))
    for name in ("Lasso", "ElasticNet", "Ridge", "LinearRegression"):
        found, expected = getattr(linear, name)().fit(X, y[:, None]), theirs(name, X, y[:, None])
        assert np.shape(found.intercept_) == np.shape(expected.intercept_)
    path = linear.enet_path(X, y, alphas=[0.1], sample_weight=weights)[1][:, 0]
    expected = theirs("ElasticNet", X, y, weights, alpha=0.1, fit_intercept=False, tol=1e-12)
    assert_allclose(path, expected.coef_, atol=1e-6)
    found, expected = (
        m.TweedieRegressor(power=0.5, tol=1e-8).fit(X, y) for m in (linear, linear_model)
    )
    assert found.score(X, y, weights) == pytest.approx(expected.score(X, y, weights), abs=1e-6)


@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
def test_a_mask_is_refused(name, rng):
    given = {"X": rng.random((9, 2)), "y": rng.random(9), "sample_weight": rng.random(9)}
    expected = linear.Ridge().fit(**given).coef_
    given[name] = np.ma.array(given[name])
    assert_allclose(linear.Ridge().fit(**given).coef_, expected)
    given[name][3] = np.ma.masked
    with pytest.raises(ValueError, match=f"{name} has masked entries"):
        linear.Ridge().fit(**given)


@pytest.mark.parametrize(
    ("noise", "share"),
    [
        *itertools.product([1e-3, 1e-8], [0.3, 0.06]),
        (1e-13, 0.3),
        # The others count as far targets here, and rounding keeps the fit from the tolerance.
        pytest.param(1e-13, 0.06, marks=pytest.mark.filterwarnings("ignore:solver='newton' did")),
    ],
)
def test_a_quantile_of_targets_that_are_mostly_near_zero(noise, share, rng):
    X = rng.standard_normal((300, 5))
    X[:, 0] = rng.random(300) < share
    y = X[:, 0] * (5 + X[:, 1] + rng.standard_normal(300)) + noise * rng.standard_normal(300)
    case = Case("quantile", X, y)
    assert case.objective(case.fit()) <= case.optimum() * (1 + 1e-4)


def test_a_median_on_nearly_equal_features(rng):
    x, z, noise = rng.standard_normal((3, 200))
    y = x + z + noise / 10
    case = Case("absolute_error", np.column_stack([x, x + 3e-11 * z]), y)
    optimum = Case("absolute_error", np.column_stack([x, z]), y).optimum()
    assert case.objective(case.fit()) <= optimum * (1 + 1e-3)  # The scores lose five digits.


@FORMS
@pytest.mark.parametrize("model", [linear.LinearRegression(), linear.Ridge(alpha=0)])
@pytest.mark.parametrize(("size", "difference"), [(1e9, 1e-7), (1e17, 0)])
def test_large_dependent_features_beside_a_small_one(form, model, size, difference, rng):
    x, z, noise = rng.standard_normal((3, 300))
    X = form(np.column_stack([size * x, 3 * size * (x + difference * noise), z]))
    assert model.fit(X, x + z).score(X, x + z) > 1 - 1e-6


@needs_new_scoring
def test_metadata_reach_the_scorer_on_every_thread(rng):
    def metric(y, predicted, cost):
        return -np.mean(cost * (y != predicted))

    X, cost, found = rng.standard_normal((10_000, 30)), rng.random(10_000), []
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(metric).set_score_request(cost=True)
        for threads in (1, 3):
            ds.set_num_threads(threads)
            model = linear.LogisticRegressionCV(Cs=2, scoring=scorer)
            found.append(model.fit(X, X[:, 0] > cost, cost=cost).scores_[True])
    assert_allclose(*found, atol=1e-3)
