"""Each loss and solver reaches the optimum that an independent solver finds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.linear_model import Lasso, Ridge
from sklearn.svm import LinearSVC

import downslope as ds
import linear_references as reference
from downslope.linear import LinearClassifier, LinearRegressor
from downslope.linear._solvers.minibatch import Minibatch
from linear_references import (
    CLASSES,
    CLASSIFIERS,
    REGRESSORS,
    RULES,
    SMOOTH,
    TARGETS,
    X,
    estimator,
    objective,
    optimum,
    targets,
)

every_loss = pytest.mark.parametrize("loss", CLASSIFIERS + REGRESSORS)
both_forms = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
with_and_without = pytest.mark.parametrize("intercept", [True, False])


@pytest.fixture(autouse=True)
def _minibatches_on_their_own(monkeypatch):
    """Their plateau counts as convergence here, so that no other solver mends their faults."""
    advance = Minibatch.advance

    def until_the_plateau(solver):
        advance(solver)
        if solver.done and not solver.advice:
            solver.error = 0

    monkeypatch.setattr(Minibatch, "advance", until_the_plateau)


@every_loss
@both_forms
@with_and_without
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("solver", ["auto", "dual"])
def test_exact_solvers_and_their_certificates(loss, form, intercept, l1_ratio, solver):
    model = estimator(loss, alpha=0.02, l1_ratio=l1_ratio, fit_intercept=intercept, solver=solver)
    reached = objective(model.fit(form(X), targets(loss)), X, targets(loss))
    best = optimum(loss, 0.02, l1_ratio, intercept)
    assert best - 1e-6 <= reached <= best + model.gap_ + 1e-6
    assert model.gap_ <= 1e-4 * reached
    assert model.history_["fun"][-1] == pytest.approx(reached)


@every_loss
@both_forms
@with_and_without
@pytest.mark.parametrize("solver", RULES)
def test_minibatch_solvers(loss, form, intercept, solver):
    model = estimator(loss, alpha=0.02, fit_intercept=intercept, solver=solver)
    reached = objective(model.fit(form(X), targets(loss)), X, targets(loss))
    assert reached == pytest.approx(optimum(loss, 0.02, 0, intercept), rel=3e-3)


@pytest.mark.parametrize("loss", SMOOTH)
@both_forms
@pytest.mark.parametrize("solver", ["newton", "dual", "sgd", "nesterov", "adagrad", "adam"])
def test_elastic_net(loss, form, solver):
    model = estimator(loss, alpha=0.05, l1_ratio=0.5, solver=solver).fit(form(X), targets(loss))
    best = optimum(loss, 0.05, 0.5, True)
    assert objective(model, X, targets(loss)) == pytest.approx(
        best, rel=3e-3 if solver in RULES else 1e-4
    )


@both_forms
@with_and_without
@pytest.mark.parametrize("solver", ["newton", "dual", "sgd", "adam"])
def test_multinomial(form, intercept, solver, isa):
    model = LinearClassifier(alpha=0.01, fit_intercept=intercept, solver=solver, random_state=0)
    exact = reference.logistic_regression(1 / 3, fit_intercept=intercept, tol=1e-10).fit(X, CLASSES)
    best = reference.value("log_loss", X, CLASSES, exact.coef_, exact.intercept_, 0.01, 0)
    reached = objective(model.fit(form(X), CLASSES), X, CLASSES)
    assert best - 1e-7 <= reached <= best + (3e-3 * best if solver in RULES else model.gap_ + 1e-9)
    assert_allclose(model.predict_proba(form(X)), exact.predict_proba(X), atol=0.06)


@both_forms
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("solver", ["auto", "dual", "momentum"])
def test_one_against_the_rest(form, loss, solver):
    model = estimator(loss, alpha=0.01, fit_intercept=False, solver=solver).fit(form(X), CLASSES)
    exact = LinearSVC(loss=loss, C=1 / 3, fit_intercept=False, tol=1e-8, max_iter=10**6)
    best = reference.value(loss, X, CLASSES, exact.fit(X, CLASSES).coef_, 0, 0.01, 0)
    assert objective(model, X, CLASSES) == pytest.approx(
        best, rel=3e-3 if solver in RULES else 1e-4
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (40, 700), (3000, 150), (1000, 33)])
@both_forms
@pytest.mark.parametrize("threads", [1, 3])
def test_ridge_at_many_shapes(shape, form, threads, dtype, isa, rng):
    ds.set_num_threads(threads)
    data, y = rng.standard_normal(shape).astype(dtype), rng.standard_normal(shape[0])
    model = LinearRegressor(alpha=0.1, tol=1e-12, solver="newton").fit(form(data), y)
    exact = Ridge(0.1 * len(y)).fit(data.astype(np.float64), y)
    assert_allclose(model.predict(form(data)), exact.predict(data), atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 200), (500, 40), (100, 900)])
@pytest.mark.parametrize("solver", ["auto", "dual", "newton"])
def test_a_lasso_on_correlated_features_has_exact_zeros(shape, solver, rng):
    data = rng.standard_normal(shape) + rng.standard_normal((shape[0], 1))
    y = data[:, :5] @ [3, -2, 1, 1, -1] + rng.standard_normal(shape[0])
    exact = Lasso(0.1, tol=1e-12, max_iter=10**6).fit(data, y)
    model = LinearRegressor(alpha=0.1, l1_ratio=1, solver=solver, tol=1e-7, random_state=0)
    assert_allclose(model.fit(data, y).coef_, exact.coef_, atol=2e-3)
    assert_array_equal(model.coef_ == 0, exact.coef_ == 0)


@every_loss
@both_forms
@pytest.mark.parametrize("solver", ["auto", "dual", "sgd", "adam"])
def test_unscaled_features_and_a_large_intercept(loss, form, solver):
    """With no penalty, moving and scaling the features leaves the optimum where it was."""
    y = targets(loss) + (5000 if loss in REGRESSORS else 0)
    wild = X * np.geomspace(1e-4, 1e5, 12) + np.array([0, 1e3, 0] * 4)
    model = estimator(loss, alpha=0, solver=solver).fit(form(wild), y)
    best = optimum(loss, 0, 1, True)
    assert objective(model, wild, y) == pytest.approx(best, rel=1e-2 if solver in RULES else 3e-4)


@every_loss
def test_the_default_penalty_on_unscaled_features_is_certified(loss):
    wild = X * np.geomspace(1e-2, 1e4, 12) + 100
    y = targets(loss) * (1000 if loss in REGRESSORS else 1)
    model = estimator(loss).fit(wild, y)
    assert model.gap_ <= 1e-4 * objective(model, wild, y)


@pytest.mark.parametrize("loss", ["absolute_error", "quantile"])
def test_median_regression_on_brownlees_stack_loss(loss):
    air = [80, 80, 75, 62, 62, 62, 62, 62, 58, 58, 58, 58, 58, 58, 50, 50, 50, 50, 50, 56, 70]
    water = [27, 27, 25, 24, 22, 23, 24, 24, 23, 18, 18, 17, 18, 19, 18, 18, 19, 19, 20, 20, 20]
    acid = [89, 88, 90, 87, 87, 87, 93, 93, 87, 80, 89, 88, 82, 93, 89, 86, 72, 79, 80, 82, 91]
    lost = [42, 37, 37, 28, 18, 18, 19, 20, 15, 14, 14, 13, 11, 12, 8, 7, 8, 8, 9, 15, 15]
    data = np.transpose([air, water, acid])
    model = LinearRegressor(loss, alpha=0).fit(data, lost)
    assert abs(model.predict(data) - lost).sum() == pytest.approx(42.081, rel=2e-4)


@pytest.mark.parametrize("solver", ["auto", "dual", "newton", *RULES])
@pytest.mark.parametrize("index", [None, np.int32, np.int64])
def test_a_line_dense_and_sparse(solver, index):
    data = np.arange(40.0)[:, None]
    y = 2 * data[:, 0] + 50
    if index:
        data = sparse.csr_array(data)
        data.indices, data.indptr = data.indices.astype(index), data.indptr.astype(index)
    model = LinearRegressor(solver=solver, random_state=0).fit(data, y)
    assert_allclose([model.coef_[0], model.intercept_], [2, 50], rtol=2e-3)


@pytest.mark.parametrize("solver", ["auto", "dual", *RULES])
def test_a_warm_start_with_no_loss_left_goes_on(solver):
    model = LinearClassifier("hinge", alpha=1, fit_intercept=False, solver=solver, warm_start=True)
    model.coef_, model.intercept_ = np.array([[50.0]]), np.zeros(1)
    assert model.fit([[2.0], [-2.0]], [1, -1]).coef_[0, 0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("lr", [0.05, ds.schedules.InverseSqrt(0.2)])
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.01, 0), (0.1, 0.5), (40, 0), (1e4, 0.1)])
@pytest.mark.parametrize("average", [False, ds.Polyak(5)])
def test_lazy_penalties_equal_eager_ones(lr, alpha, l1_ratio, average):
    keywords = {"alpha": alpha, "l1_ratio": l1_ratio, "lr": lr, "average": average, "tol": None}
    dense, lazy = (
        estimator("huber", solver="sgd", batch_size=3, max_iter=20, **keywords).fit(
            form(X), TARGETS
        )
        for form in (np.asarray, sparse.csr_array)
    )
    assert_allclose(lazy.coef_, dense.coef_, rtol=1e-9, atol=1e-14)
    assert lazy.intercept_ == pytest.approx(dense.intercept_)


@pytest.mark.parametrize(
    ("solver", "kind", "keywords"),
    [("sgd", ds.SGD, {}), ("momentum", ds.SGD, {"momentum": 0.9}), ("adam", ds.Adam, {})],
)
def test_a_given_rate_takes_the_optimizers_own_steps(solver, kind, keywords):
    shared = {"lr": ds.schedules.InverseSqrt(0.1), "average": ds.Polyak(2)}
    model = LinearRegressor(alpha=0, solver=solver, batch_size=300, max_iter=9, tol=None, **shared)
    w, b = np.zeros(12), np.array(TARGETS.mean())
    opt = kind([w, b], **shared, **keywords)
    for _ in range(9):
        residual = X @ w + b - TARGETS
        opt.step([X.T @ residual / 300, residual.mean()])
    assert_allclose(model.fit(X, TARGETS).coef_, opt.averaged[0], atol=1e-7)


class OwnBall:
    def project(self, x):
        return x / max(1, np.linalg.norm(x))


@both_forms
@pytest.mark.parametrize("solver", ["auto", "sgd", "adagrad"])
@pytest.mark.parametrize(
    "region", [ds.sets.NonNegative(), ds.sets.Box(0.1, 0.5), ds.sets.Simplex(), OwnBall()]
)
def test_projected_coefficients(form, solver, region):
    centred, y = X - X.mean(axis=0), TARGETS - TARGETS.mean()
    w, step = np.zeros(12), 1 / np.linalg.norm(centred, 2) ** 2
    for _ in range(2000):
        w = region.project(w - step * centred.T @ (centred @ w - y))
    model = LinearRegressor(alpha=0, solver=solver, project=region, random_state=0)
    best = np.mean((centred @ w - y) ** 2) / 2
    assert objective(model.fit(form(X), TARGETS), X, TARGETS) == pytest.approx(best, rel=3e-3)
    assert_allclose(region.project(model.coef_), model.coef_, atol=1e-12)


def test_a_box_has_a_certificate():
    model = LinearRegressor(
        alpha=0.1, fit_intercept=False, project=ds.sets.NonNegative(), tol=1e-10
    )
    stacked = np.vstack([X, np.sqrt(30) * np.eye(12)]), np.append(TARGETS, np.zeros(12))
    assert_allclose(model.fit(X, TARGETS).coef_, optimize.nnls(*stacked)[0], atol=1e-5)
    assert model.gap_ < 1e-9


@pytest.mark.parametrize(("loss", "solver"), [("log_loss", "newton"), ("hinge", "dual")])
def test_distant_rows_of_no_weight_do_not_disturb_sampling_or_screening(loss, solver, rng):
    data = rng.standard_normal((3000, 5)) * [1, 1, 1, 1, 1e-100]
    labels = np.sign(data[:, 0] + rng.standard_normal(3000))
    model = LinearClassifier(loss, alpha=1e-3, solver=solver, tol=1e-10, random_state=0)
    expected = model.fit(data[:-9], labels[:-9]).coef_
    data[-9:] = 1e140
    assert_allclose(model.fit(data, labels, np.arange(3000) < 2991).coef_, expected, atol=1e-3)
