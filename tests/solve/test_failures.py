"""`minimize` never claims a success that it has not had, and refuses what makes no sense."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import rosen, rosen_der

import downslope as ds
from downslope import Status, stop
from support import LOCAL_METHODS

every_method = pytest.mark.parametrize("method", LOCAL_METHODS)


def bowl(x):
    return np.sum((x - 3) ** 2)


@pytest.mark.parametrize("method", [*LOCAL_METHODS, "anneal"])
@pytest.mark.parametrize(
    "fun", [lambda x: (np.nan, x), lambda x: (np.inf, x), lambda x: (1.0, x * np.nan)]
)
@pytest.mark.parametrize("project", [None, "box"])
def test_not_finite_at_the_start(method, fun, project):
    project = ds.sets.NonNegative() if project and method != "cg" else None
    result = ds.minimize(fun, [0.0, 1.0], jac=True, method=method, project=project)
    assert (result.success, result.status) == (False, Status.NON_FINITE)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (x[0], [1]),
        lambda x: (-(x[0] ** 2), -2 * x),
        lambda x: (-np.log(x[0]), -1 / x),
        lambda x: (np.log(x[0]), 1 / x),
        lambda x: (-np.exp(x[0]), -np.exp(x)),
    ],
)
@every_method
def test_unbounded_below(fun, method):
    result = ds.minimize(fun, [1.0], jac=True, method=method, max_iter=500)
    assert not result.success
    assert np.isfinite([result.fun, *result.x]).all()
    if method == "lbfgs" and result.x[0] > 1:
        assert result.status is Status.DIVERGED
        assert "unbounded" in result.message


@pytest.mark.parametrize(
    "jac",
    [
        lambda x: -2 * (x - 3),
        lambda x: 2 * (x - 1),
        lambda x: 2 * (x - 5),
        lambda x: 0 * x,
        lambda x: 2 * (x - 3) * [1, 0],
    ],
)
@every_method
@pytest.mark.parametrize("rule", [None, stop.GradientNorm(1e-5), stop.ObjectiveChange(1e-12)])
def test_a_wrong_gradient(jac, method, rule):
    result = ds.minimize(bowl, [0, 0], jac=jac, method=method, stop=rule, max_iter=600)
    assert not result.success or np.allclose(result.x, 3, atol=1e-4)
    if method == "lbfgs" and not np.allclose(result.x, 3, atol=1e-4):
        assert result.status is Status.WRONG_GRADIENT
        assert "check_gradient" in result.message


@pytest.mark.parametrize("method", ["lbfgs", "cg", "newton", "gd", "nesterov"])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_kink_is_not_mistaken_for_a_minimum(method, given, seed):
    rng = np.random.default_rng(seed)
    matrix, answer = rng.standard_normal((6, 4)) * [1, 3, 10, 30], rng.standard_normal(4)
    result = ds.minimize(
        lambda x: np.sum(abs(matrix @ (x - answer))),
        np.zeros(4),
        method=method,
        jac=(lambda x: matrix.T @ np.sign(matrix @ (x - answer))) if given else None,
        max_iter=300,
    )
    assert result.fun < result.history["fun"][0]
    assert not result.success or result.fun < 1e-3


def test_noise_is_not_mistaken_for_a_minimum(rng):
    for _ in range(20):
        result = ds.minimize(lambda x: bowl(x) + 1e-2 * rng.random(), [0, 0], max_iter=200)
        assert not result.success


@pytest.mark.parametrize("lr", [1.01, 1.5, 1e6])
def test_too_large_a_rate(lr):
    result = ds.minimize(bowl, [0.0], method="gd", lr=lr, max_iter=1000)
    assert (result.success, result.status, result.fun) == (False, Status.DIVERGED, 9)
    assert "Lower lr" in result.message


@pytest.mark.parametrize("rule", [stop.ObjectiveChange(1e-8), stop.ParameterChange(1e-8)])
def test_too_small_a_rate(rule):
    result = ds.minimize(bowl, [0.0], method="gd", lr=1e-12, stop=rule)
    assert (result.success, result.status) == (False, Status.STALLED)
    assert "Raise lr" in result.message


@pytest.mark.parametrize("search", ["armijo", "goldstein", "wolfe", "exact"])
def test_a_trial_outside_the_domain_backs_off(search):
    result = ds.minimize(
        lambda x: x - np.log(x), 4, method="gd", jac=lambda x: 1 - 1 / x, lr=10, line_search=search
    )
    assert result.success
    assert_allclose(result.x, 1, atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"fun": lambda x: x}, ValueError, r"one number, but has shape \(2,\)"),
        ({"fun": lambda x: None}, TypeError, "return statement"),
        ({"fun": lambda x: "1"}, TypeError, "real numbers"),
        ({"fun": lambda x: 1j}, TypeError, "real numbers"),
        ({"fun": lambda x: (1.0, x)}, TypeError, "jac=True"),
        ({"fun": 3}, TypeError, "fun must be a function"),
        ({"jac": True}, TypeError, "must return a pair"),
        ({"jac": lambda x: x[:, None]}, ValueError, r"gradient has shape \(2, 1\)"),
        ({"jac": np.ones(2)}, TypeError, "jac must be a function"),
        ({"hess": lambda x: np.eye(3)}, ValueError, "Hessian has shape"),
        ({"hessp": lambda x, v: v[:1]}, ValueError, "hessp has shape"),
        ({"x0": []}, ValueError, "empty"),
        ({"x0": [np.nan, 1]}, ValueError, "NaN"),
        ({"method": "BFG"}, ValueError, "method must be one of"),
        ({"method": "lbfgs", "project": ds.sets.Simplex()}, ValueError, "use method='nesterov'"),
        ({"method": "cg", "l1": 1}, ValueError, "use method='lbfgs'"),
        ({"method": "adam", "line_search": "wolfe"}, ValueError, "takes no line search"),
        ({"method": "gd", "l1": 1, "line_search": "wolfe"}, ValueError, "'armijo'"),
        ({"method": "subgradient", "constraints": ds.Equality(sum)}, ValueError, "method='auto'"),
        ({"method": "anneal", "stop": stop.GradientNorm(1)}, ValueError, "first local minimum"),
        ({"method": "adam", "options": {"betas": (1, 1)}}, ValueError, "betas"),
        ({"method": "sqp", "l1": 1}, ValueError, "'sqp' takes no"),
        ({"bounds": [(0, 1)], "project": ds.sets.Box(0, 1)}, ValueError, "not both"),
        ({"max_evaluations": 0}, ValueError, "max_evaluations"),
        ({"lr": 0}, ValueError, "lr must be above 0"),
        ({"l1": -1}, ValueError, "l1"),
        ({"stop": 1e-6}, TypeError, "stop must be a rule"),
        ({"max_iter": -1}, ValueError, "max_iter"),
        ({"project": (0, 1)}, TypeError, "project must be a set"),
        ({"constraints": np.sum}, TypeError, "each constraint must be"),
        ({"constraints": ds.Inequality(lambda x: x[0] > 1)}, TypeError, "truth value"),
        ({"constraints": ds.Equality(sum, lambda x: [1])}, ValueError, "Jacobian of constraint 0"),
    ],
)
def test_bad_input_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        ds.minimize(**{"fun": bowl, "x0": [0.0, 1.0], **keywords})


def failing_at(call, error):
    calls = iter(range(10**9))

    def fun(x):
        if next(calls) == call:
            raise error
        return rosen(x), rosen_der(x)

    return fun


@pytest.mark.parametrize(
    "error", [ZeroDivisionError, FloatingPointError, StopIteration, ValueError]
)
@pytest.mark.parametrize("method", ["auto", "adam", "anneal"])
def test_the_callers_exception_passes_through(error, method):
    with pytest.raises(error, match="mine"):
        ds.minimize(failing_at(9, error("mine")), [-1, 1], jac=True, method=method)


@pytest.mark.parametrize(
    ("keywords", "call"),
    [
        ({}, 12),
        ({"method": "adam"}, 12),
        ({"method": "anneal"}, 150),
        ({"method": "anneal"}, 12),
        ({"constraints": ds.Equality(sum)}, 5),
        ({"constraints": ds.Equality(sum), "method": "lbfgs"}, 12),
    ],
)
def test_ctrl_c_returns_the_best_point(keywords, call):
    result = ds.minimize(failing_at(call, KeyboardInterrupt), [-1, 1], jac=True, **keywords)
    assert (result.success, result.status) == (False, Status.INTERRUPTED)
    assert result.fun == rosen(result.x) <= rosen([-1, 1])
    if "constraints" not in keywords:
        assert result.fun < rosen([-1, 1])
        assert all(result.fun <= value for value in result.history.get("fun", ()))
