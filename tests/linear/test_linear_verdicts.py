"""A fit that does not warn is within `tol` of the optimum, and a fit at the optimum does not warn.

Warnings are errors here, so each test of a fit checks the second half too.
"""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris
from sklearn.linear_model import SGDClassifier
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from downslope.linear import LinearClassifier, LinearRegressor
from downslope.linear._solvers import costs, estimates, preconditioner
from linear_sweep import Case, random_case

TOL = 1e-4
SEEDS = int(os.environ.get("SWEEP_SEEDS", 60))  # `make test-sweep` asks for more.


@pytest.fixture(autouse=True)
def _one_blas_thread():
    """The references' small products take ten times as long when two test processes share cores."""
    with threadpool_limits(1, "blas"):
        yield


def assert_optimal(case, model, optimum=None):
    reached, optimum = case.objective(model), optimum or case.optimum()
    slack = 1e-11 * case.value(np.zeros(case.X.shape[1]), model.intercept_ * 0)
    assert reached <= optimum * (1 + TOL) + min(slack, 1e-9)
    assert not reached - model.gap_ > optimum * (1 + 1e-9) + min(slack, 1e-9)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_sweep_of_shapes_scales_losses_and_penalties(seed):
    case = random_case(seed)
    optimum = case.optimum()
    for solver in ("auto", "cd"):
        assert_optimal(case, case.fit(solver=solver), optimum)


@pytest.mark.parametrize("seed", range(SEEDS // 2))
@pytest.mark.parametrize("size", ["beyond exact blocks", "beyond any matrix"])
def test_the_sweep_with_the_methods_of_large_problems(seed, size, monkeypatch):
    if size == "beyond exact blocks":
        monkeypatch.setattr(estimates, "interior", lambda problem: np.inf)
        monkeypatch.setattr(preconditioner, "_SAMPLED_ROWS", 10)
        monkeypatch.setattr(preconditioner, "_SHARE_OF_PASS", 0)
        monkeypatch.setattr(preconditioner, "_CHEAP_EXACT_BLOCKS", 0)
    else:
        monkeypatch.setattr(costs, "can_hold", lambda problem, entries: False)
    case = random_case(seed, [(200, 12), (400, 40)])
    assert_optimal(case, case.fit())


@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_wide_problems(seed, request):
    if seed == 84:
        reason = "Newton's method warns, 0.3% short: separable rows, and scales that span 1e8"
        request.applymarker(pytest.mark.xfail(reason=reason))
    case = random_case(3 * seed, [(50, 513)])
    assert_optimal(case, case.fit())


@pytest.mark.parametrize("loss", ["log_loss", "poisson", "quantile", "squared_error"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_the_layout_of_a_data_frame(loss, l1_ratio, rng):
    X = rng.standard_normal((3000, 20)) + np.arange(20)
    y = rng.poisson(np.exp(X[:, 0] / 2)).astype(float)
    y = np.sign(y - 0.5) if loss == "log_loss" else y
    case = Case(loss, X, y, 1e-2, l1_ratio, weights=rng.integers(3, size=3000) * 1.0)
    by_row, case.form = case.objective(case.fit(tol=1e-8)), np.asfortranarray
    assert_optimal(case, case.fit(), by_row)


def test_a_parabola_in_the_year_for_each_of_many_groups(rng):
    groups, years = 171, np.arange(1960.0, 2012)
    block = np.vander(years, 3)
    y = (
        rng.standard_normal((groups, 3)) @ np.vander((years - 1985) / 25, 3).T
        + rng.standard_normal((groups, 52)) / 10
    )
    X = sparse.block_diag([sparse.coo_matrix(block)] * groups, format="csr")
    model = LinearRegressor("quantile", quantile=0.8, alpha=0, max_iter=20000).fit(X, y.ravel())
    optimum = np.mean([Case("quantile", block[:, :2], own).optimum() for own in y])
    residuals = model.predict(X) - y.ravel()
    assert np.maximum(-0.8 * residuals, 0.2 * residuals).mean() <= optimum * (1 + TOL)


@pytest.mark.parametrize("degree", [7, 11, 15])
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "quantile"])
def test_the_powers_of_one_variable(loss, degree, rng):
    x, y = np.linspace(0, 1, 100), rng.poisson(3, 100).astype(float)
    case = Case(loss, np.vander(x, degree + 1)[:, :-1], y)
    orthogonal = Case(loss, np.polynomial.chebyshev.chebvander(2 * x - 1, degree)[:, 1:], y)
    assert_optimal(case, case.fit(), orthogonal.optimum())


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_equal_features_share_their_coefficient(loss, rng):
    x, y = rng.standard_normal((100, 1)), rng.poisson(3, 100).astype(float)
    alone, twice = (Case(loss, X, y).fit(tol=1e-10).coef_ for X in (x, np.hstack([x, x])))
    assert_allclose(twice, alone[0] / 2, rtol=1e-5)


def economic_data(name, target):
    table = getattr(pytest.importorskip("statsmodels.api").datasets, name).load_pandas().data
    return table.drop(columns=target).to_numpy(), table[target].to_numpy()


@pytest.mark.parametrize("solver", ["adam", "sgd", "adagrad"])
def test_minibatches_that_stall_on_correlated_features(solver):
    case = Case("squared_error", *economic_data("macrodata", "realgdp"), alpha=1e-4)
    assert_optimal(case, case.fit(solver=solver, max_iter=10**5))


def test_minibatches_on_unscaled_features():
    X, y = load_breast_cancer(return_X_y=True)
    case = Case("log_loss", X, 2.0 * y - 1, alpha=1e-4)
    assert_optimal(case, case.fit(batch_size=64, max_iter=10**5))


@pytest.mark.parametrize("solver", ["auto", "cd", "newton"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_longleys_collinear_data(solver, l1_ratio):
    case = Case("squared_error", *economic_data("longley", "TOTEMP"), 1e-4, l1_ratio)
    model = case.fit(solver=solver)
    assert_optimal(case, model)
    assert not model.gap_ > TOL * case.objective(model)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson", "quantile", "hinge"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("shape", [(300, 4), (40, 600)])
def test_a_column_of_nanosecond_timestamps(loss, l1_ratio, shape, rng):
    X = rng.standard_normal(shape)
    scores = X[:, 0] + X[:, 1] + rng.standard_normal(len(X))
    y = {"log_loss": np.sign, "hinge": np.sign, "poisson": np.exp}.get(loss, np.asarray)(scores)
    plain = Case(loss, X.copy(), y, 0.01, l1_ratio, factors=np.minimum(np.arange(shape[1]), 1.0))
    X[:, 0] = 1.7e18 + 1e15 * X[:, 0]  # Its coefficient is too small to feel the penalty.
    case = Case(loss, X, y, 0.01, l1_ratio)
    assert_optimal(case, case.fit(), plain.optimum())


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_hinge"])
def test_a_class_without_weight(loss, l1_ratio):
    X, y = load_iris(return_X_y=True)
    model = LinearClassifier(loss, alpha=0.01, l1_ratio=l1_ratio, class_weight={0: 0}).fit(X, y)
    assert set(model.predict(X[y > 0])) == {1, 2}
    assert model.score(X[y > 0], y[y > 0]) > 0.9
    assert set(model.fit(X[y < 2], y[y < 2]).predict(X[y < 2])) == {1}


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson", "gamma"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_constant_target(loss, l1_ratio, rng):
    X = np.column_stack([rng.standard_normal((70, 3)), np.full(70, 0.1)])
    model = LinearRegressor(loss, l1_ratio=l1_ratio).fit(X, np.full(70, 0.7))
    assert_allclose(model.predict(X), 0.7)


@pytest.mark.parametrize("columns", [150, 700])
def test_separable_data_need_no_more_epochs_than_liblinears(columns, rng):
    X = rng.standard_normal((300, columns))
    y = np.sign(X[:, :20].sum(axis=1))
    case = Case("hinge", X, y, alpha=1e-4, fit_intercept=False)
    peer = LinearSVC(
        loss="hinge", C=1e4 / 300, fit_intercept=False, tol=1e-8, max_iter=10**6, random_state=0
    ).fit(X, y)
    assert_optimal(case, model := case.fit(), case.objective(peer))
    assert model.n_iter_ <= peer.n_iter_


@pytest.mark.parametrize("solver", ["sgd", "adagrad"])
@pytest.mark.parametrize("streams", [False, True])
def test_minibatches_give_zeros_under_an_l1_penalty(solver, streams, rng):
    words = np.minimum(rng.zipf(1.2, (20_000, 15)), 10**9) % 30_000
    X = sparse.csr_array((np.full(words.size, 0.25), words.ravel(), np.arange(20_001) * 15))
    X = sparse.csr_matrix((X.data, X.indices, X.indptr))  # With 32-bit indices, for the peer.
    X.sum_duplicates()
    y = X[:, :200] @ rng.standard_normal(200) + rng.logistic(size=20_000) / 4 > 0
    settings = {"alpha": 1e-4, "l1_ratio": 1, "random_state": 0}
    model = LinearClassifier(solver=solver, max_iter=10, tol=None, **settings)
    for _ in range(10 if streams else 1):
        model.partial_fit(X, y, [False, True]) if streams else model.fit(X, y)
    peer = SGDClassifier("log_loss", penalty="l1", max_iter=10, tol=None, **settings).fit(X, y)
    assert np.count_nonzero(model.coef_) < 2 * np.count_nonzero(peer.coef_)


def test_a_default_epsilon_that_the_residuals_dwarf_is_named():
    X, y = load_diabetes(return_X_y=True)
    with pytest.warns(UserWarning, match="epsilon=0.1 is in the units of y") as caught:
        LinearRegressor("huber").fit(X, y)
    assert caught[0].filename == __file__
    assert LinearRegressor("huber", epsilon=50).fit(X, y).score(X, y) > 0.5
