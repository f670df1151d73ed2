"""Programs written for `scipy.optimize.minimize` run unchanged, and agree with it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import (
    BFGS,
    SR1,
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    rosen,
    rosen_der,
    rosen_hess,
    rosen_hess_prod,
)
from scipy.sparse.linalg import aslinearoperator

import downslope as ds

START = [1.3, 0.7, 0.8, 1.9, 1.2]


def through_scipy(fun, x0, args=(), method=None, *others, **keywords):
    return optimize.minimize(fun, x0, args, ds.scipy_method(method or "auto"), *others, **keywords)


both_ways = pytest.mark.parametrize("minimize", [ds.minimize, through_scipy])


@both_ways
@pytest.mark.parametrize(
    "keywords",
    [
        {"method": None},
        {"method": "Nelder-Mead", "options": {"xatol": 1e-8}},
        {"method": "powell", "tol": 1e-10},
        {"method": "BFGS", "jac": rosen_der, "options": {"gtol": 1e-6, "norm": np.inf}},
        {"method": "bfgs", "jac": "2-point", "options": {"finite_diff_rel_step": 1e-6}},
        {"method": "BFGS", "jac": "3-point", "options": {"c1": 1e-3, "c2": 0.5, "xrtol": 0}},
        {"method": "BFGS", "jac": "cs", "options": {"hess_inv0": np.eye(5), "maxiter": 1e4}},
        {"method": "CG", "jac": rosen_der, "tol": 1e-7},
        {"method": "CG", "bounds": [(0, 2)] * 5},
        {"method": "L-BFGS-B", "options": {"ftol": 1e-14, "maxfun": 999, "eps": 1e-7, "maxcor": 7}},
        {"method": "L-BFGS-B", "bounds": Bounds(0, 2, keep_feasible=True), "options": {"maxls": 9}},
        {"method": "TNC", "options": {"gtol": -1, "scale": [1] * 5, "maxCGit": 3, "maxfun": None}},
        {"method": "Newton-CG", "jac": rosen_der, "hess": rosen_hess, "options": {"xtol": 1e-8}},
        {"method": "Newton-CG", "jac": rosen_der, "hessp": rosen_hess_prod},
        {"method": "Newton-CG", "jac": rosen_der, "hess": "3-point"},
        {"method": "trust-ncg", "jac": rosen_der, "hess": SR1(), "options": {"gtol": 1e-8}},
        {"method": "trust-krylov", "jac": rosen_der, "hessp": rosen_hess_prod},
        {"method": "trust-exact", "jac": rosen_der, "hess": rosen_hess},
        {"method": "dogleg", "jac": rosen_der, "hess": rosen_hess, "options": {"eta": 0.1}},
        {"method": "trust-constr", "jac": "2-point", "hess": BFGS(), "options": {"verbose": 0}},
        {"method": "SLSQP", "tol": 1e-14, "options": {"iprint": 1}},
        {"bounds": np.array([[0, 2]] * 5)},
        {"bounds": pd.DataFrame({"low": [0] * 5, "high": [np.inf] * 5})},
        {"bounds": [(0, None)], "constraints": None},
    ],
    ids=lambda keywords: str(keywords.get("method")),
)
def test_each_method_and_its_options(minimize, keywords):
    result = minimize(rosen, START, **keywords)
    assert (result.success, result.status) == (True, 0)
    assert_allclose(result["x"], 1, atol=1e-4)


def _ellipses(x):
    return [x[0] ** 2 + x[1], x[0] ** 2 - x[1]]


def _slopes(x):
    return [[2 * x[0], 1], [2 * x[0], -1]]


def _curvature(x, v):
    return np.diag([2 * v.sum(), 0])


@both_ways
@pytest.mark.parametrize(
    "second",
    [
        {"jac": _slopes, "hess": _curvature},
        {"jac": _slopes, "hess": lambda x, v: sparse.csc_array(_curvature(x, v))},
        {"jac": _slopes, "hess": lambda x, v: aslinearoperator(_curvature(x, v))},
        {"jac": _slopes, "hess": "2-point"},
        {"jac": "cs", "hess": BFGS()},
        {},
    ],
)
def test_trust_constr_with_each_form_of_derivative(minimize, second):
    linear = LinearConstraint([[1, 2], [2, 1]], [-np.inf, 1], [1, 1])
    constraints = [linear, NonlinearConstraint(_ellipses, -np.inf, 1, **second)]
    bounds = Bounds([0, -0.5], [1, 2])
    result = minimize(
        rosen, [0.5, 0], (), "trust-constr", rosen_der, rosen_hess, None, bounds, constraints
    )
    assert result.success
    assert_allclose(result.x, [0.41494432, 0.17011137], atol=1e-7)
    assert max(result.constr_violation, result.optimality) < 1e-7
    assert_allclose(result.grad + result.v[0] @ linear.A, 0, atol=1e-7)


@both_ways
@pytest.mark.parametrize(
    "constraints",
    [
        lambda: ({"type": "ineq", "fun": lambda x, k=k: 0.4 + k / 10 - x[k]} for k in range(3)),
        lambda: [
            {"type": "INEQ", "fun": lambda x, r: r - x[:2], "args": (0.5,)},
            {"type": "EQ", "fun": lambda x: x.sum() - 1, "jac": np.ones_like},
        ],
        lambda: (
            LinearConstraint(sparse.eye_array(3), [0.3, -1, 0.1], [0.3, 0.05, np.inf]),
            NonlinearConstraint(lambda x: [x @ x, x[0] * x[2]], [0.2, -1], [5, 1]),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Equality and inequality")
def test_multipliers_have_the_order_and_signs_of_slsqp(minimize, constraints):
    start, bounds = [0.3, 0, 0.4], lambda: zip([-2] * 3, [2] * 3, strict=True)
    ours = minimize(rosen, start, jac=rosen_der, bounds=bounds(), constraints=constraints())
    theirs = optimize.minimize(
        rosen, start, jac=rosen_der, bounds=bounds(), constraints=constraints(), tol=1e-15
    )
    assert ours.success
    assert_allclose(ours.x, theirs.x, atol=1e-6)
    if "multipliers" not in theirs:
        pytest.skip("this SciPy reports no multipliers")
    assert_allclose(ours.multipliers, theirs.multipliers, rtol=1e-4, atol=1e-6)


@both_ways
@pytest.mark.parametrize("method", [None, "SLSQP", "L-BFGS-B", "newton", "anneal", "adam"])
@pytest.mark.parametrize("given", [False, True])
def test_nothing_is_called_outside_the_bounds(minimize, method, given):
    lower, upper = np.array([0.1, 0.3, 1]), np.array([0.7, 0.3 + 1e-9, 1])

    def within(function):
        def checked(x):
            assert np.all((lower <= x) & (x <= upper)), x
            return function(x)

        return checked

    floor = {"type": "ineq", "fun": within(lambda x: np.log(x[0]) + 0.5)}
    result = minimize(
        within(rosen),
        [-5, 9, 0],
        method=method,
        jac=within(rosen_der) if given else None,
        bounds=Bounds(lower, upper),
        constraints=floor,
        options={"maxiter": 3} if method == "anneal" else None,
    )
    assert result.x[0] == pytest.approx(np.exp(-0.5), abs=1e-6)


@both_ways
@pytest.mark.parametrize("method", [None, "BFGS", "trust-constr"])
def test_each_form_of_callback(minimize, method):
    plain, named, pairs = [], [], []
    for callback in (
        lambda xk: plain.append((xk.copy(), rosen(xk), isinstance(xk, np.ndarray))),
        lambda intermediate_result: named.append((intermediate_result.x, intermediate_result.fun)),
        lambda x, state: pairs.append((x, state.fun)),
    ):
        result = minimize(rosen, START, method=method, callback=callback, options={"maxiter": 4})
    assert (result.success, result.nit, len(plain)) == (False, 4, 4)
    for (x, value, is_array), *others in zip(plain, named, pairs, strict=True):
        assert is_array
        for other in others:
            assert_array_equal([*x, value], [*other[0], other[1]])
    stopped = minimize(rosen, START, method=method, callback=lambda xk: next(iter(())))
    assert (stopped.success, stopped.nit) == (False, 1)
    # Of SciPy's methods, only trust-constr heeds what a callback returns.
    assert minimize(rosen, START, method=method, callback=lambda xk: True).success == (
        method == "BFGS"
    )


def test_a_callbacks_argument_is_both_x_and_an_iterate():
    seen = []
    ds.minimize(rosen, START, callback=seen.append, max_iter=2)
    last = seen[-1]
    assert isinstance(last, ds.Iterate)
    assert (last.nit, last.fun, type(last - 1)) == (2, rosen(last), np.ndarray)
    restored = pickle.loads(pickle.dumps(last))
    assert (type(restored), restored.nit) == (ds.Iterate, 2)
    assert_array_equal(restored.x, last)


def test_the_result_is_a_mapping_with_hess_inv(capsys):
    hessian = np.array([[3.0, 1], [1, 2]])
    options = {"return_all": True, "disp": True}
    result = ds.minimize(lambda x: x @ hessian @ x / 2, [1, 5], method="BFGS", options=options)
    assert {"x", "fun", "jac", "nit", "nfev", "njev", "status", "hess_inv"} <= result.keys()
    assert dict(result)["fun"] == result.get("fun") == result.fun
    assert result.get("nothing", 7) == 7
    assert_allclose(result.hess_inv, np.linalg.inv(hessian), atol=0.02)
    assert_array_equal(pickle.loads(pickle.dumps(result))["hess_inv"], result.hess_inv)
    assert_array_equal(np.array(result.allvecs)[[0, -1]], [[1, 5], result.x])
    assert result.message in capsys.readouterr().out
    assert ds.minimize(rosen, START).hess_inv.shape == (5, 5)
    assert ds.minimize(rosen, START, bounds=[(0, 2)]).hess_inv.todense().shape == (5, 5)
    assert not hasattr(ds.minimize(rosen, START, method="CG"), "hess_inv")


def test_a_scalar_start_becomes_a_vector_in_scipys_calls():
    assert_allclose(ds.minimize(lambda x: (x[0] - 2) ** 2, 0, method="BFGS").x, [2])
    assert ds.minimize(lambda x: (x - 2) ** 2, 0).x.shape == ()


def test_a_method_of_ones_own_and_those_without_derivatives_are_scipys():
    def stay(fun, x0, **unused):
        return optimize.OptimizeResult(x=x0, fun=fun(x0))

    assert ds.minimize(rosen, START, method=stay).fun == rosen(START)
    ours, theirs = (
        m(rosen, START, method="COBYLA", options={"maxiter": 20})
        for m in (ds.minimize, optimize.minimize)
    )
    assert_array_equal(ours.x, theirs.x)
    with pytest.raises(ValueError, match="run by SciPy, which takes no l1"):
        ds.minimize(rosen, START, method="Powell", l1=0.1)


@both_ways
def test_an_unknown_option_is_named_in_a_warning(minimize):
    with pytest.warns(optimize.OptimizeWarning, match="Unknown solver options: gtoll"):
        assert minimize(rosen, START, options={"gtoll": 1e-3}).success


@both_ways
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bounds": [(0, 1)] * 3}, r"bounds have shape \(3,\), but x0 has shape \(2,\)"),
        ({"bounds": Bounds([0] * 3, 1)}, "bounds have shape"),
        ({"bounds": [(0, 1), (2, 1)]}, r"lower bound exceeds the upper one for x\[1\]"),
        ({"bounds": (0, 1)}, "pair for each variable"),
        ({"bounds": [(0, 1), (np.nan, 1)]}, "NaN"),
        ({"constraints": LinearConstraint(np.eye(3), 0, 1)}, "has 3 columns"),
        ({"constraints": NonlinearConstraint(np.sum, 1, 0)}, "no number lies between"),
        ({"constraints": NonlinearConstraint(np.sin, [0] * 3, 1)}, "returned 2 values"),
        ({"constraints": NonlinearConstraint(np.sum, 0, 1, keep_feasible=True)}, "keep_feasible"),
        ({"constraints": {"type": "eq"}}, "has no 'fun'"),
        ({"constraints": {"type": "less", "fun": np.sum}}, "type must be one of"),
        ({"options": {"eps": [1e-8] * 3}}, "eps has shape"),
    ],
)
def test_inconsistent_input_is_refused_before_any_evaluation(minimize, keywords, message):
    with pytest.raises(ValueError, match=message):
        minimize(lambda x: pytest.fail("evaluated"), [0.5, 0.5], **keywords)


def test_scipy_method_pickles_and_serves_basinhopping():
    method = pickle.loads(pickle.dumps(ds.scipy_method("adam", lr=0.01, max_iter=3)))
    assert optimize.minimize(rosen, START, method=method).nit == 3
    local = {"method": ds.scipy_method(), "jac": rosen_der}
    assert optimize.basinhopping(rosen, [-1, 1], 3, minimizer_kwargs=local, seed=0).fun < 1e-12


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
