"""The group lasso, the multi-task penalty and MCP, against references that share no code."""

import ast
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, signal, sparse, special
from sklearn import linear_model
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

import downslope as ds
from downslope import linear
from downslope.linear import LinearClassifier, LinearRegressor
from downslope.linear._solvers import costs
from linear_sweep import KINKED, Case, random_case
from test_linear_verdicts import SEEDS, _one_blas_thread  # noqa: F401

FORMS = [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_array]


@pytest.fixture(params=["by columns", "on a Gram matrix"])
def _either_quadratic(request, monkeypatch):
    monkeypatch.setattr(costs, "working_gram_pays", lambda *_: request.param != "by columns")


def group_objective(case, groups, w, b):
    norms, sizes = np.sqrt(np.bincount(groups, w * w)), np.bincount(groups)
    strengths = np.bincount(groups, case.l1) / np.sqrt(sizes)
    return case.value(w, b) - case.l1 @ abs(w) + strengths @ norms


def group_optimum(case, groups):
    """Each group is a factor times a vector, both under a ridge, which is smooth (Hoff, 2017)."""
    means, sizes = case.X.mean(axis=0) * case.fit_intercept, np.bincount(groups)
    units = np.sqrt(np.mean((case.X - means) ** 2, axis=0))
    units[units == 0] = 1
    Z, strengths, p = (
        (case.X - means) / units,
        np.bincount(groups, case.l1) / sizes**0.5,
        len(units),
    )

    def at(x):
        v, b, u = x[:p], x[p] * case.fit_intercept, x[p + 1 :]
        w = v * u[groups]
        losses, slopes = case.losses_and_slopes(Z @ w + b + case.shift)
        by_w = (case.shares * slopes) @ Z + case.l2 * w / units**2
        pull = strengths[groups] * v / units**2
        value = case.shares @ losses + case.l2 @ (w / units) ** 2 / 2
        by_u = np.bincount(groups, by_w * v) + strengths * u
        by_b = case.shares @ slopes * case.fit_intercept
        gradient = np.concatenate([by_w * u[groups] + pull, [by_b], by_u])
        return value + (pull @ v + strengths @ u**2) / 2, gradient

    start, options = np.append(np.zeros(p + 1), np.ones(len(sizes))), {"maxiter": 1500}
    with warnings.catch_warnings(action="ignore"):
        x = optimize.minimize(at, start, jac=True, method="L-BFGS-B", tol=1e-15, options=options).x
    w = x[:p] * x[p + 1 :][groups] / units
    return group_objective(case, groups, w, x[p] * case.fit_intercept - means @ w)


@pytest.mark.usefixtures("_either_quadratic")
@pytest.mark.parametrize("seed", range(SEEDS * 2 // 3))
def test_a_sweep_of_group_lassos(seed):
    case, rng = random_case(seed), np.random.default_rng(seed)
    columns = case.X.shape[1]
    groups = np.unique(rng.integers(1 + columns // 3, size=columns), return_inverse=True)[1]
    factors = None if case.factors is None else case.factors[groups]
    settings = vars(case) | {"l1_ratio": case.l1_ratio or 1, "factors": factors}
    case = Case(**{name: settings[name] for name in Case.__dataclass_fields__})
    model = case.fit(groups=groups)
    reached = group_objective(case, groups, np.ravel(model.coef_), model.intercept_)
    assert reached == pytest.approx(model.history_["fun"][-1], rel=1e-6, abs=1e-12)
    if case.loss in KINKED:  # See `test_groups_under_a_loss_with_kinks` for the gap itself.
        assert not model.gap_ > 1e-4 * reached
    else:
        optimum = group_optimum(case, groups)
        assert reached <= optimum * (1 + 1e-4) + 1e-12
        assert not reached - model.gap_ > optimum * (1 + 1e-9) + 1e-12


@pytest.mark.parametrize("loss", KINKED)
def test_groups_under_a_loss_with_kinks(loss, rng):
    X, groups = rng.standard_normal((30, 6)), np.arange(6) // 2
    y = X[:, 0] - X[:, 1] + rng.standard_normal(30) / 3
    case = Case(loss, X, np.sign(y) if loss == "hinge" else y, 0.1, 1)
    model = case.fit(groups=groups, tol=1e-7)

    def objective(v):
        return group_objective(case, groups, v[:-1], v[-1])

    ours = np.append(model.coef_, model.intercept_)
    for start in (np.zeros(7), ours):
        found = optimize.minimize(objective, start, method="Nelder-Mead", tol=1e-9)
        assert objective(ours) <= found.fun + model.gap_ + 1e-12
    assert model.gap_ <= 1e-7 * objective(ours)
    assert_allclose(
        case.fit(groups=np.arange(6), tol=1e-9).coef_, case.fit(tol=1e-9).coef_, atol=1e-5
    )


def test_orthonormal_groups_shrink_by_the_published_formula(rng):
    X = np.linalg.qr(rng.standard_normal((50, 9)))[0] * np.sqrt(50)
    labels, y = np.array(list("abcabcabd")), X @ [3, 0.1, 1, -2, 0.1, 0.1, 1, 0, 0.2]
    model = LinearRegressor(alpha=0.3, l1_ratio=1, groups=list(labels), fit_intercept=False)
    expected = X.T @ y / 50
    for own in (labels == label for label in "abcd"):
        expected[own] *= max(1 - 0.3 * np.sqrt(own.sum()) / np.linalg.norm(expected[own]), 0)
    assert_allclose(model.fit(X, y).coef_, expected)  # The zeros are exact.
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


def assert_stationary(gradient, w, kinks, tolerance):
    assert_allclose(gradient[w != 0], -(kinks * np.sign(w))[w != 0], atol=tolerance)
    assert np.all(abs(gradient[w == 0]) <= kinks[w == 0] + tolerance)


@pytest.mark.usefixtures("_either_quadratic")
@pytest.mark.parametrize("keyword", ["groups", "mcp"])
@pytest.mark.parametrize("free", [0, 1])
def test_softmax(keyword, free):
    X, y = load_wine(return_X_y=True)
    X, groups = scale(X), np.arange(13) // 2
    factors, given = 1.0 * (groups >= free), {keyword: groups if keyword == "groups" else 20}
    model = LinearClassifier(alpha=0.05, l1_ratio=0.9, penalty_factor=factors, tol=1e-9, **given)
    w = model.fit(X, y).coef_
    errors = special.softmax(X @ w.T + model.intercept_, axis=1) - np.eye(3)[y]
    gradient = errors.T @ X / len(X) + 0.005 * factors * w
    assert 0 < np.count_nonzero(w) < w.size
    if keyword == "mcp":
        assert_stationary(gradient, w, factors * np.maximum(0.045 - abs(w) / 20, 0), 1e-7)
        return
    for k, own in ((k, groups == g) for k in range(3) for g in range(7)):
        kink, norm = 0.045 * factors[own][0] * own.sum() ** 0.5, np.linalg.norm(w[k, own])
        if norm:
            assert_allclose(gradient[k, own], -kink * w[k, own] / norm, atol=1e-6)
        else:
            assert np.linalg.norm(gradient[k, own]) <= kink + 1e-6


@pytest.mark.usefixtures("_either_quadratic")
@pytest.mark.parametrize("seed", [s for s in range(SEEDS) if random_case(s).loss not in KINKED])
def test_a_sweep_of_mcp_ends_at_stationary_points(seed):
    case = random_case(seed, [(30, 3), (200, 12), (400, 40)])
    settings = vars(case) | {"l1_ratio": 0.9 if case.l1_ratio < 1 else 1}
    case = Case(**{name: settings[name] for name in Case.__dataclass_fields__})
    model, knot = case.fit(mcp=3), 3 * case.alpha * case.l1_ratio or 1
    w = np.ravel(model.coef_)
    slopes = case.shares * case.losses_and_slopes(case.X @ w + model.intercept_ + case.shift)[1]
    X = case.X - case.shares @ case.X * case.fit_intercept
    gradient, units = slopes @ X + case.l2 * w, np.sqrt(case.shares @ X**2) + 1e-300
    size = np.sqrt(np.sum(slopes**2 / np.maximum(case.shares, 1e-300))) + 1e-7
    kinks = case.l1 * np.maximum(1 - abs(w) / knot, 0)
    assert_stationary(gradient / units, w, kinks / units, 1e-2 * size if case.alpha else size)
    inner = np.minimum(abs(w), knot)
    value = case.value(w, model.intercept_) + case.l1 @ (inner - inner**2 / (2 * knot) - abs(w))
    assert model.history_["fun"][-1] == pytest.approx(value, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("spread", [1, 0.3])  # With the second, no coordinate's problem is convex.
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 2), (0.5, np.inf)])
def test_orthogonal_features_get_the_least_of_each_mcp(spread, bounds, rng):
    X = np.linalg.qr(rng.standard_normal((50, 6)))[0] * np.sqrt(50) * spread
    truth = np.array([0.1, 0.6, -0.9, 1.4, 3, -7]) / spread**2
    model = LinearRegressor(alpha=0.5, l1_ratio=1, mcp=3, project=ds.sets.Box(*bounds))
    model.set_params(fit_intercept=False).fit(X, X @ truth)
    grid = np.clip(np.arange(-80, 80, 1e-3), *bounds)[:, None]
    inner = np.minimum(abs(grid), 1.5)
    values = (spread * (grid - truth)) ** 2 / 2 + inner / 2 - inner**2 / 6
    assert_allclose(model.coef_[1:], grid[values.argmin(axis=0), 0][1:], atol=1e-3)
    assert np.isnan(model.gap_)


def test_mcp_finds_the_true_features_without_shrinking_them(rng):
    X = signal.lfilter([0.8], [1, -0.6], rng.standard_normal((200, 1000)))
    y = X[:, :500:100] @ [2, -2, 3, 1.5, -1] + rng.standard_normal(200) / 4
    model = LinearRegressor(alpha=0.15, l1_ratio=1, mcp=3, tol=1e-9).fit(sparse.csr_array(X), y)
    assert_array_equal(np.flatnonzero(model.coef_), np.arange(0, 500, 100))
    plain = linear_model.LinearRegression().fit(X[:, :500:100], y)
    assert_allclose(model.coef_[:500:100], plain.coef_, rtol=1e-7)


@pytest.mark.usefixtures("_either_quadratic")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(300, 20, 3), (40, 300, 8), (60, 30, 1)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_the_multi_task_penalty(form, shape, l1_ratio, rng):
    X = signal.lfilter([0.4], [1, -0.9], rng.standard_normal(shape[:2])) + 1
    Y = X[:, :20:5] @ rng.standard_normal((4, shape[2])) + rng.standard_normal(shape[::2]) / 3
    settings = {"alpha": 0.05, "l1_ratio": l1_ratio, "tol": 1e-10, "max_iter": 20_000}
    ours = linear.MultiTaskElasticNet(**settings).fit(form(X), Y)
    with warnings.catch_warnings(action="ignore"):
        theirs = linear_model.MultiTaskElasticNet(**settings).fit(X, Y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-5)
    assert not ours.dual_gap_ > 1e-9


def test_a_path_of_several_targets(rng):
    X, Y = rng.standard_normal((30, 50)), rng.standard_normal((30, 3))
    theirs = linear_model.lasso_path(X, Y, alphas=np.geomspace(1, 0.03, 6), tol=1e-12)
    assert_allclose(linear.lasso_path(X, Y, alphas=theirs[0])[1], theirs[1], atol=1e-6)
    alphas, coefs, _ = linear.enet_path(X, Y, alphas=50, eps=0.5)
    assert alphas[0] == pytest.approx(np.linalg.norm(X.T @ Y, axis=1).max() / 15)
    assert abs(coefs[..., 0]).max() < 1e-14 < abs(coefs[..., 1]).max()


@pytest.mark.parametrize("given", [{"groups": [0, 0, 1, 1, 2]}, {"mcp": 30}])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_the_other_options(given, loss, rng):
    X = rng.standard_normal((200, 5))
    Y = rng.poisson(np.exp(X[:, [0, 2]] / 2)).astype(float)
    make = lambda **more: LinearRegressor(  # noqa: E731
        loss, alpha=0.05, l1_ratio=1, epsilon=1, tol=1e-9, **given, **more
    )
    alone = np.array([make().fit(X, y).coef_ for y in Y.T])
    assert_allclose(make(solver="cd").fit(X.astype("f4"), Y).coef_, alone, atol=1e-5)
    warm = make(warm_start=True).fit(X, Y).fit(X, Y)
    assert warm.n_iter_ == 1
    assert_allclose(warm.coef_, alone, atol=1e-5)
    assert_allclose(make(early_stopping=True, random_state=0).fit(X, Y).coef_, alone, atol=0.2)
    assert not make().set_params(alpha=100).fit(X, Y).coef_.any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": [0, 1]}, "groups must have one label for each of the 3 features"),
        ({"groups": [[0, 1], [2]]}, "groups must have one label"),
        ({"groups": [[0, 1], [2], []]}, "groups must have one label"),
        ({"groups": 3}, "groups must have one label"),
        ({"groups": [0, "a", None]}, "groups must have one label"),
        ({"groups": [0, np.nan, 1]}, "groups has a missing label"),
        ({"groups": list("aab"), "penalty_factor": [1, 2, 1]}, "within a group.*'a'"),
        ({"groups": [0, 0, 1], "l1_ratio": 0}, "groups.*l1_ratio is 0"),
        ({"groups": [0, 0, 1], "mcp": 3}, "groups cannot be combined with mcp"),
        ({"groups": [0, 0, 1], "project": ds.sets.NonNegative()}, "groups .* with project"),
        *(
            ({name: value, "solver": solver}, f"solver='{solver}' cannot take {name}")
            for name, value in [("groups", [0, 0, 1]), ("mcp", 3)]
            for solver in ("newton", "dual", "direct", "adam")
        ),
        ({"mcp": 3, "batch_size": 2}, "cannot take mcp.*batch_size"),
        ({"mcp": 0}, "mcp"),
        ({"mcp": 3, "loss": "quantile"}, "mcp needs a loss without kinks"),
        ({"mcp": 3, "project": ds.sets.L2Ball(1)}, "mcp .* other than a box"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ValueError, match=message):
        LinearRegressor(l1_ratio=1).set_params(**given).fit(np.eye(3), [1, 2, 3])


def test_a_stream_refuses_them():
    with pytest.raises(ValueError, match="partial_fit cannot take groups"):
        LinearRegressor(l1_ratio=1, groups=[0, 0, 1]).partial_fit(np.eye(3), [1, 2, 3])


def test_no_solver_reads_a_penaltys_strengths():
    for path in Path(linear.__file__).with_name("_solvers").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr.lstrip("_") in ("l1", "l2"):
                assert "penalty" not in ast.unparse(node.value), path
