"""The augmented Lagrangian, and our methods under `scipy.optimize.minimize`."""

import numpy as np
import portfolio
import pytest
import svm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import rosen, rosen_der
from sklearn.svm import SVC

import downslope as ds
from bench.problems import CONSTRAINED


@pytest.mark.parametrize("name", CONSTRAINED)
@pytest.mark.parametrize("keywords", [{}, {"derivatives": False}, {"method": "newton"}], ids=str)
def test_published_optima(name, keywords):
    result = CONSTRAINED[name].solve(**keywords)
    assert result.success, result.message
    assert CONSTRAINED[name].is_solved_by(result.x)


@pytest.mark.parametrize(
    ("name", "expected"), [("35", [2 / 9]), ("43", [1, 0, 2]), ("37", [144, 0])]
)
def test_known_multipliers(name, expected):
    result = CONSTRAINED[name].solve()
    assert_allclose(result.multipliers[0], expected, rtol=1e-6)
    assert result.dual_value == pytest.approx(CONSTRAINED[name].optima[0], rel=1e-10)
    assert max(vars(result.kkt).values()) < 1e-5


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_a_linear_program_and_its_dual(seed, form):
    rng = np.random.default_rng(seed)
    inside, cost = rng.random(12), rng.random(12) - 0.3
    upper, equal = rng.random((9, 12)), rng.standard_normal((3, 12))
    limits, targets = upper @ inside + rng.random(9), equal @ inside
    exact = optimize.linprog(cost, upper, limits, equal, targets)
    result = ds.minimize(
        lambda x: (cost @ x, cost),
        np.zeros(12),
        jac=True,
        project=ds.sets.NonNegative(),
        constraints=[
            ds.Inequality(lambda x: upper @ x - limits, lambda x: form(upper)),
            ds.Equality(lambda x: equal @ x - targets, lambda x: form(equal)),
        ],
    )
    assert result.success
    assert_allclose([result.fun, result.dual_value], exact.fun, atol=1e-6)
    assert_allclose(result.multipliers[0], -exact.ineqlin.marginals, atol=1e-5)
    assert_allclose(result.multipliers[1], -exact.eqlin.marginals, atol=1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "newton", "gd", "nesterov", "momentum", "adam"])
def test_each_method_inside(method):
    line = ds.Equality(lambda x: x.sum() - 1)
    result = ds.minimize(lambda x: x @ x, [3, -1], method=method, constraints=line)
    assert result.success, result.message
    assert_allclose([*result.x, *result.multipliers[0]], [0.5, 0.5, -1], atol=1e-4)


@pytest.mark.parametrize("objective", [1e-8, 1, 1e8])
@pytest.mark.parametrize("constraint", [1e-10, 1, 1e8])
def test_units_do_not_matter(objective, constraint):
    disc = ds.Inequality(lambda x: constraint * (x @ x - 2))
    result = ds.minimize(lambda x: objective * x.sum(), [0, 0], constraints=disc)
    assert result.success
    assert_allclose(result.x, -1, atol=1e-6)
    assert_allclose(result.multipliers[0], objective / constraint / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "keywords",
    [
        {"constraints": [ds.Inequality(lambda x: 3 - x), ds.Inequality(lambda x: x - 2)]},
        {"constraints": ds.Inequality(lambda x: 3 - x), "project": ds.sets.Box(0, 2)},
        {"constraints": ds.Inequality(lambda x: 3 - x), "project": ds.sets.L2Ball(2)},
        {"constraints": ds.Equality(lambda x: x * x + 1)},
        {"constraints": ds.Equality(lambda x: [x[0] - 1, x[0] - 1.001])},
        {"constraints": ds.Inequality(lambda x: 1.0)},
    ],
)
@pytest.mark.parametrize("rule", [None, ds.stop.TargetValue(100), ds.stop.ObjectiveChange(1e-3)])
def test_infeasible(keywords, rule):
    result = ds.minimize(lambda x: x @ x, [0.0], stop=rule, **keywords)
    assert (result.success, result.status) == (False, ds.Status.INFEASIBLE)
    assert result.kkt.feasibility > 4e-4


def test_other_failures():
    line = ds.Equality(lambda x: x[0] - x[1])
    assert ds.minimize(sum, [0, 0], constraints=line).status is ds.Status.DIVERGED
    undefined = ds.Inequality(lambda x: np.nan)
    assert ds.minimize(rosen, [0, 0], constraints=undefined).status is ds.Status.NON_FINITE
    wrong = ds.Equality(lambda x: x[0] + 2 * x[1] - 1, lambda x: [1, 1])
    result = ds.minimize(lambda x: (x @ x, 2 * x), [0, 0], jac=True, constraints=wrong)
    assert result.status is ds.Status.WRONG_GRADIENT


def test_inactive_empty_and_matrix_valued_constraints():
    target = np.array([[1.0, -2], [3, 0.5]])
    constraints = [
        ds.Inequality(lambda x: x - 1.5),
        ds.Inequality(lambda x: x.sum() - 50, np.ones_like),
        ds.Equality(lambda x: []),
    ]
    result = ds.minimize(lambda x: np.sum((x - target) ** 2), 0 * target, constraints=constraints)
    assert_allclose(result.x, np.minimum(target, 1.5), atol=1e-7)
    assert_allclose(result.multipliers[0], [[0, 0], [3, 0]], atol=1e-6)
    assert [m.tolist() for m in result.multipliers[1:]] == [[0], []]


def test_the_svm_example_finds_the_support_vectors():
    result, exact = svm.fit(), SVC(kernel="linear", C=1e9, tol=1e-9).fit(svm.X, svm.y)
    assert_array_equal(np.flatnonzero(result.multipliers[0]), np.sort(exact.support_))
    assert_allclose(result.multipliers[0][exact.support_], abs(exact.dual_coef_[0]), rtol=1e-4)
    assert result.dual_value == pytest.approx(result.fun, rel=1e-7)


@pytest.mark.parametrize("target", [None, 0.04, 0.08])
@pytest.mark.filterwarnings("ignore:Equality and inequality")
def test_the_portfolio_example_agrees_with_slsqp(target):
    exact = optimize.minimize(
        lambda w: 1e3 * portfolio.variance(w)[0],
        np.ones(6) / 6,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint([np.ones(6), portfolio.MEAN], [1, target or 0], 1),
        tol=1e-13,
    )
    result = portfolio.least_variance(target)
    assert result.success
    assert_allclose(result.x, exact.x, atol=1e-5)


@pytest.mark.parametrize(
    "constraints",
    [
        (),
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "args": (0.5,), "jac": lambda x, r: -2 * x},
        [{"type": "eq", "fun": lambda x: x.sum() - 1}],
        optimize.LinearConstraint([[1, 2], [2, 1]], [-np.inf, 1], [1, 1]),
        optimize.NonlinearConstraint(lambda x: x @ x, 0.1, 0.4),
    ],
)
@pytest.mark.parametrize("bounds", [None, [(None, 0.6), (0, None)], optimize.Bounds(-1, 0.7)])
@pytest.mark.filterwarnings("ignore:Equality and inequality")
def test_scipy_method_agrees_with_slsqp(constraints, bounds):
    ours, theirs = (
        optimize.minimize(
            rosen, [0.5, 0], (), method, rosen_der, bounds=bounds, constraints=constraints, tol=tol
        )
        for method, tol in ((ds.scipy_method("lbfgs"), None), ("SLSQP", 1e-14))
    )
    assert isinstance(ours, optimize.OptimizeResult)
    assert (ours.success, ours.status) == (True, 0)
    assert_allclose(ours.x, theirs.x, atol=1e-5)


def test_scipy_method_takes_options_and_both_kinds_of_callback():
    points, values = [], []
    for callback in (
        points.append,
        lambda intermediate_result: values.append(intermediate_result.fun),
    ):
        result = optimize.minimize(
            lambda x: (rosen(x), rosen_der(x)),
            [-1, 1],
            jac=True,
            method=ds.scipy_method("adam", lr=0.01),
            callback=callback,
            options={"maxiter": 5, "eps": 1e-3},
        )
        assert (result.nit, result.success) == (5, False)
    assert [rosen(x) for x in points] == values
    loose = optimize.minimize(rosen, [-1, 1], method=ds.scipy_method("cg"), tol=0.1)
    assert 1e-6 < np.linalg.norm(loose.jac) <= 0.1
