"""Coordinate descent, log links, offsets, several targets and penalty factors."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.linear_model import ElasticNet

import downslope as ds
from downslope.linear import LinearClassifier, LinearRegressor
from linear_references import CLASSES, RULES, SIGNS, TARGETS, X, objective
from linear_sweep import CLASSIFIERS, KINKED, LOSSES, POWERS, Case

every_form = pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_array]
)
OFFSET = np.sin(np.arange(300.0))
FACTORS = np.array([0, 0, 1, 1, 0.1, 10] * 2)


def targets(loss):
    if loss in POWERS:
        return np.exp(TARGETS / 4) if loss == "gamma" else np.floor(np.exp(TARGETS / 4))
    return SIGNS if loss in CLASSIFIERS else TARGETS


@every_form
@pytest.mark.filterwarnings("ignore:Objective did not converge")  # scikit-learn 1.6, on one row.
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (45, 700), (700, 45), (37, 37)])
def test_coordinate_descent_at_many_shapes(form, shape, dtype, isa, rng):
    data = (rng.standard_normal(shape) + rng.standard_normal((shape[0], 1)) + 1).astype(dtype)
    y = data[:, :5].sum(axis=1) + rng.standard_normal(shape[0])
    model = LinearRegressor(alpha=0.05, l1_ratio=0.9, solver="cd", tol=1e-11).fit(form(data), y)
    exact = ElasticNet(0.05, l1_ratio=0.9, tol=1e-13, max_iter=10**6).fit(data.astype(float), y)
    assert_allclose(model.coef_, exact.coef_, atol=1e-6)
    assert_array_equal(model.coef_ == 0, exact.coef_ == 0)
    assert model.n_iter_ < 20
    assert model.gap_ < 1e-10


@every_form
def test_coordinate_descent_copies_only_its_working_set(form, rng):
    data = rng.standard_normal((400, 8000))
    y, size, data = data[:, :5].sum(axis=1), data.nbytes, form(data)
    tracemalloc.start()
    model = LinearRegressor(alpha=0.1, l1_ratio=1).fit(data, y)
    model.predict(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5
    assert (model.solver_, np.count_nonzero(model.coef_)) == ("cd", 5)


@every_form
@pytest.mark.parametrize("loss", ["log_loss", "squared_hinge"])
def test_coordinate_descent_on_many_classes(form, loss):
    first, second = (
        LinearClassifier(loss, alpha=0.01, l1_ratio=0.8, solver=solver, tol=1e-9).fit(
            form(X), CLASSES
        )
        for solver in ("cd", "dual")
    )
    assert objective(first, X, CLASSES) == pytest.approx(objective(second, X, CLASSES), rel=1e-8)
    assert_array_equal(first.coef_ == 0, second.coef_ == 0)


@pytest.mark.parametrize("rows", [10, 300])
@pytest.mark.parametrize("box", [(0, np.inf), (0.1, 0.5), (-0.2, 0.3)])
def test_a_lasso_in_a_box_has_a_certificate(rows, box):
    data, y = X[:rows], TARGETS[:rows]
    model = LinearRegressor(alpha=0.02, l1_ratio=1, project=ds.sets.Box(*box), tol=1e-9).fit(
        data, y
    )
    case = Case("squared_error", data, y, 0.02, 1)
    found = optimize.minimize(
        lambda v: case.value(v[:-1], v[-1]),
        np.full(13, 0.2),
        method="SLSQP",
        bounds=[box] * 12 + [(None, None)],
        tol=1e-12,
    )
    assert case.objective(model) == pytest.approx(found.fun, rel=1e-4)
    assert case.objective(model) - model.gap_ <= found.fun + 1e-12
    assert model.gap_ < 1e-8
    assert box[0] <= model.coef_.min() <= model.coef_.max() <= box[1]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("solver", ["auto", "cd", "dual", "sgd", "adam"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_offsets_and_penalty_factors(loss, solver, form):
    case = Case(
        loss,
        X,
        targets(loss),
        0.02,
        1 if loss in KINKED else 0.5,
        offset=OFFSET,
        factors=FACTORS,
        form=form,
    )
    if loss in POWERS and solver == "dual":
        with pytest.raises(ValueError, match=f"solver='{solver}'"):
            case.fit(solver=solver)
    elif solver in RULES:  # Without `tol`, no other solver takes over.
        model = case.fit(solver=solver, tol=None, max_iter=200)
        assert case.objective(model) == pytest.approx(case.optimum(), rel=1e-2)
    else:
        model = case.fit(solver=solver, max_iter=5000)
        reached, optimum = case.objective(model), case.optimum()
        assert reached - model.gap_ - 1e-9 <= optimum <= reached + 1e-7
        assert model.gap_ <= 1e-4 * reached


@pytest.mark.parametrize("power", [1, 1.01, 1.5, 1.99, 2, 3])
def test_log_links_agree_with_statsmodels(power, isa):
    sm = pytest.importorskip("statsmodels.api")
    y = targets("gamma" if power >= 2 else "poisson")
    family = sm.families.Poisson() if power == 1 else sm.families.Tweedie(var_power=power)
    exact = sm.GLM(y, sm.add_constant(X), family, OFFSET / 4).fit(tol=1e-13)
    model = LinearRegressor("tweedie", power=power, alpha=1e-12, tol=1e-10).fit(
        X, y, offset=OFFSET / 4
    )
    assert_allclose([model.intercept_, *model.coef_], exact.params, atol=1e-5)
    assert_allclose(model.predict(X, offset=OFFSET / 4), exact.mu, rtol=1e-4)
    assert model.history_.fun[-1] == pytest.approx(exact.deviance / 600)


@pytest.mark.parametrize("power", [1, 1.01, 1.5, 1.99, 2])
def test_the_gap_of_a_log_link_bounds_every_iterate(power):
    y = targets("gamma" if power == 2 else "poisson")
    history = LinearRegressor("tweedie", power=power, alpha=0.1, tol=None).fit(X, y).history_
    assert np.all(history.fun - history.gap <= history.fun[-1] * (1 + 1e-13))
    assert history.gap[-1] < 1e-12


@pytest.mark.parametrize("loss", POWERS)
def test_a_stream_of_counts(loss):
    case = Case(loss, X, 40 * targets(loss), 0.01, offset=OFFSET / 4)
    model = LinearRegressor(loss, alpha=0.01, random_state=0)
    for rows in np.split(np.arange(300), 6) * 60:
        model.partial_fit(X[rows], case.y[rows], offset=case.offset[rows])
    assert case.objective(model) == pytest.approx(case.optimum(), rel=0.05)


def test_an_offset_for_each_class():
    shifts = np.array([0.0, 1, -2, 0.5])
    plain, shifted = (
        LinearClassifier(tol=1e-10).fit(X, CLASSES, offset=offset)
        for offset in (None, np.tile(shifts, (300, 1)))
    )
    assert_allclose(
        shifted.predict_proba(X, np.tile(shifts, (300, 1))), plain.predict_proba(X), atol=1e-5
    )
    assert_allclose(np.diff(plain.intercept_ - shifted.intercept_), np.diff(shifts), atol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile", "poisson"])
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0, 0), (1e-3, 0), (1e-3, 1)])
@pytest.mark.parametrize(("solver", "form"), [("auto", np.asarray), ("cd", sparse.csc_array)])
def test_each_of_several_targets_is_fitted_as_if_alone(loss, alpha, l1_ratio, solver, form):
    y = targets(loss)
    several, offsets = (
        np.column_stack([y, 1e4 * y[::-1], np.roll(y, 1) / 100]),
        np.outer(OFFSET, [0.1, 0, 0.01]),
    )
    settings = {
        "alpha": alpha,
        "l1_ratio": l1_ratio,
        "epsilon": 0.5,
        "quantile": 0.8,
        "random_state": 0,
    }
    model = LinearRegressor(loss, solver=solver, **settings).fit(form(X), several, offset=offsets)
    assert model.predict(form(X), offsets).shape == (300, 3)
    for k in range(3):
        case = Case(loss, X, several[:, k], alpha, l1_ratio, offset=offsets[:, k])
        assert case.value(model.coef_[k], model.intercept_[k]) == pytest.approx(
            case.objective(case.fit(tol=1e-7)), rel=1e-4
        )


def test_several_targets_in_minibatches():
    several = np.column_stack([TARGETS, -TARGETS[::-1]])
    model = LinearRegressor(solver="adam", tol=None, max_iter=400, random_state=0).fit(X, several)
    assert_allclose(model.coef_, LinearRegressor().fit(X, several).coef_, atol=0.02)


@pytest.mark.parametrize(
    ("loss", "l1_ratio"), [("poisson", 0), ("squared_error", 1), ("squared_error", 0)]
)
def test_several_targets_share_their_passes(loss, l1_ratio, monkeypatch):
    passes = []
    for owner, name in [
        (ds._core, "cross_products"),
        (ds._core, "multiply_matrix"),
        (ds._core, "add_transposed_product"),
        (ds._core.DataTerm, "loss"),
        (ds._core.DataTerm, "add_hessian_product"),
    ]:
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, call=original, **k: passes.append(1) or call(*a, **k)
        )
    y, model = targets(loss), LinearRegressor(loss, alpha=0.01, l1_ratio=l1_ratio)
    model.fit(X, y)
    alone = len(passes)
    model.fit(X, np.column_stack([np.roll(y, k) for k in range(20)]))
    assert len(passes) - alone < 3 * alone


@pytest.mark.parametrize(
    ("keywords", "arguments", "message"),
    [
        ({"loss": "poisson"}, {}, r"y contains -\d.*Poisson loss: each target must be at least 0"),
        ({"loss": "gamma"}, {"y": targets("poisson")}, "y contains 0, .* must be above 0"),
        ({"loss": "tweedie", "power": 0.5}, {}, "power is 0.5"),
        ({"penalty_factor": [1, 2]}, {}, r"penalty_factor has shape \(2,\)"),
        ({"penalty_factor": -FACTORS}, {}, "penalty_factor may not be negative"),
        ({"penalty_factor": FACTORS * np.nan}, {}, "penalty_factor contains NaN"),
        ({"penalty_factor": FACTORS, "project": ds.sets.Simplex()}, {}, "other than a box"),
        ({"solver": "direct", "l1_ratio": 1}, {}, "solver='direct' needs"),
        ({}, {"offset": OFFSET[1:]}, r"offset has shape \(299,\)"),
        ({}, {"offset": X}, "offset has 12 columns"),
        ({}, {"offset": OFFSET + np.inf}, "offset contains NaN, infinity"),
    ],
)
def test_bad_arguments_are_named(keywords, arguments, message):
    with pytest.raises(ValueError, match=message):
        LinearRegressor(**keywords).fit(X, **({"y": TARGETS} | arguments))


def test_a_stream_of_several_targets_is_refused():
    with pytest.raises(ValueError, match="partial_fit takes one target"):
        LinearRegressor().partial_fit(X, X[:, :2])
