"""`project=` and `l1=` inside a step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Lasso

import downslope as ds
from set_references import SETS, every_set, solve_with_scipy
from support import RULES, build, every_rule_with, everything, rules_with

_rng = np.random.default_rng(3)
A = _rng.standard_normal((40, 8)) * np.linspace(0.5, 1.5, 8)
B = A @ [2, -1.5, 0, 0, 1, 0, -0.05, 0.6] + 0.1 * _rng.standard_normal(40)
HESSIAN, UNCONSTRAINED = A.T @ A / 40, np.linalg.lstsq(A, B, rcond=None)[0]


def descend(rule, dtype=np.float64, steps=1500, **keywords):
    w = np.zeros(8, dtype)
    lr = 1.0 if RULES[rule][0] is ds.AdaGrad else ds.schedules.Exponential(0.05, 0.002, steps)
    if rule == "amsgrad" or RULES[rule][0] is ds.SGD:  # Their steps shrink with the gradient.
        lr = ds.schedules.Cosine(0.1, steps)
    if rule in ("adadelta", "adamax", "asgd", "radam", "adafactor", "lion"):
        lr = ds.schedules.Cosine(0.1, steps)
    if rule == "adadelta":
        keywords["eps"] = 0.01
    if rule == "lamb":  # Its steps do not shrink with the gradient.
        lr = ds.schedules.Exponential(0.1, 1e-4, steps)
    if rule in ("adagrad-decay", "rmsprop-centered", "rmsprop-both"):
        keywords |= {"lr_decay": 0.001} if "adagrad" in rule else {"eps": 0.03}
    opt = build(rule, w, lr=lr, weight_decay=0, **keywords)
    for _ in range(steps):
        opt.step(HESSIAN @ (w - UNCONSTRAINED))
    return w


@every_rule_with("set")
@every_set
def test_every_rule_reaches_the_constrained_optimum(rule, name, dtype):
    region = SETS[name](8)
    w = descend(rule, dtype, project=region)
    assert region.contains(w)
    assert_allclose(w, solve_with_scipy(region, UNCONSTRAINED, HESSIAN), atol=1e-3)


@pytest.mark.parametrize(
    ("rule", "extra"),
    [*((rule, {}) for rule in rules_with("l1")), ("momentum", {"lr_in_velocity": True})],
)
def test_every_rule_solves_a_lasso_with_exact_zeros(rule, extra, dtype, isa):
    expected = Lasso(0.2, fit_intercept=False, tol=1e-14).fit(A, B).coef_
    w = descend(rule, dtype, l1=0.2, **extra)
    assert_allclose(w, expected, atol=1e-3)
    assert 0 < np.count_nonzero(expected) < 8
    assert_array_equal(w == 0, expected == 0)


@every_set
@pytest.mark.parametrize("l1", [0, 0.3])
@pytest.mark.parametrize("rule", ["sgd", "adagrad"])
def test_one_step_is_the_exact_proximal_step(name, l1, rule, dtype, isa, rng):
    for _ in range(3):
        region, w = SETS[name](9), rng.standard_normal(9).astype(dtype)
        gradient = rng.choice([-1, 1], 9) * 10 ** rng.uniform(-1, 1, 9)
        curvature = (abs(gradient) if rule == "adagrad" else np.ones(9)) / 0.5
        expected = solve_with_scipy(region, w - gradient / curvature, np.diag(curvature), l1)
        build(rule, w, lr=0.5, project=region, l1=l1).step(gradient)
        assert_allclose(w, expected, atol=5e-6)


@every_set
@pytest.mark.parametrize("l1", [0, 1e-6])
def test_a_metric_that_spans_many_orders_stays_feasible(name, l1, dtype, isa, rng):
    for n in (2, 70, 20_001):
        region, w = SETS[name](n), rng.standard_normal(n).astype(dtype)
        opt = ds.Adam(w, lr=0.1, project=region, l1=l1)
        for _ in range(5):
            opt.step(rng.standard_normal(n) * 10 ** rng.uniform(-12, 8, n) * (rng.random(n) < 0.7))
            assert region.contains(w)


class OwnSimplex:
    def project(self, x):
        return ds.sets.Simplex().project(x).tolist()


class OwnBox:
    def project(self, x):
        return np.clip(x, -0.3, 0.2, out=x)


@pytest.mark.parametrize("rule", ["sgd", "adam", "adagrad", "rmsprop"])
@pytest.mark.parametrize("region", [ds.sets.Simplex(), OwnSimplex()])
def test_adaptive_rules_project_in_their_own_metric(rule, region):
    w = np.full(3, 1 / 3)
    opt = build(rule, w, lr=ds.schedules.Cosine(0.1, 600), project=region)
    for _ in range(600):
        opt.step(w - [0.6, 0.3, -0.2])
    assert_allclose(w, [0.65, 0.35, 0], atol=1e-4)


def test_an_own_box_equals_the_built_in_one():
    assert_array_equal(
        descend("adam", steps=50, project=OwnBox()),
        descend("adam", steps=50, project=ds.sets.Box(-0.3, 0.2)),
    )


def test_a_faulty_own_set_leaves_the_weights():
    class Faulty:
        def project(self, x):
            return x[:1] if opt.steps == 0 else opt.step(x)

    opt = ds.SGD(w := np.ones(3), project=Faulty())
    with pytest.raises(ValueError, match="project returned shape"):
        opt.step(np.ones(3))
    with pytest.raises(RuntimeError, match="inside a step"):
        opt.step(np.ones(3))
    assert_array_equal(w, 1)
    with pytest.raises(ValueError, match="set of your own"):
        ds.SGD(w, project=Faulty(), l1=0.1)


@pytest.mark.parametrize("kind", [ds.sets.L2Ball, ds.sets.L1Ball, ds.sets.Simplex])
@pytest.mark.parametrize("order", "CF")
def test_rows_of_a_matrix_step_as_separate_arrays(kind, order, rng):
    matrix = np.asarray(rng.standard_normal((20, 7)), order=order)
    rows, gradient = [row.copy() for row in matrix], rng.standard_normal((20, 7))
    ds.Adam(matrix, 0.3, project=kind(axis=1)).step(gradient)
    ds.Adam(rows, 0.3, project=kind()).step(list(gradient))
    assert_array_equal(matrix, rows)


@every_set
def test_a_bad_gradient_cannot_poison_a_projection(name):
    region, w = SETS[name](5), np.ones(5)
    opt = ds.Adam(w, project=region)
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        opt.step([1, np.nan, 1, np.inf, 1])
    assert np.isfinite(w).all()
    before = everything(opt)
    opt.step(None)
    assert everything(opt)[0] == before[0]
