"""`downslope.optimize` gives what SciPy gives. `make test-peers` runs SciPy's own tests on it."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import OptimizeResult, OptimizeWarning, rosen, rosen_der, rosen_hess

import downslope as ds
from downslope import optimize

_rng = np.random.default_rng(0)
T = np.linspace(0, 4, 40)
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + 0.05 * _rng.standard_normal(40)
WILD = Y + 3 * (np.arange(40) % 9 == 4)
SIGMA = _rng.uniform(0.5, 2, 40)
TIGHT = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14)
IS_OLD_SCIPY = np.lib.NumpyVersion(scipy.__version__) < "1.17.0"
METHODS = ["BFGS", "CG", "L-BFGS-B", "TNC", "SLSQP", "Newton-CG", "trust-constr", "trust-exact"]


def decay(t, a, b, c):
    return a * np.exp(-b * t) + c


def slopes(t, a, b, c):
    return np.c_[np.exp(-b * t), -a * t * np.exp(-b * t), np.ones_like(t)]


def misfit(p, y=Y):
    return decay(T, *p) - y


def derivatives(method):
    return {"jac": rosen_der} | ({"hess": rosen_hess} if method in METHODS[5:] else {})


def test_the_names_are_scipys():
    assert set(optimize.__all__) == set(scipy.optimize.__all__)
    assert optimize.brentq is scipy.optimize.brentq


@pytest.mark.skipif(IS_OLD_SCIPY, reason="ours are those of SciPy 1.17")
def test_the_signatures_are_scipys():
    for name in ("minimize", "least_squares", "curve_fit"):
        ours, theirs = (inspect.signature(getattr(m, name)) for m in (optimize, scipy.optimize))
        pairs = (
            [(p.name, p.kind, p.default) for p in s.parameters.values()] for s in (ours, theirs)
        )
        assert next(pairs) == next(pairs)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:.*isfortran:DeprecationWarning:scipy")  # From NumPy 2.6.
def test_the_statuses_are_scipys(method):
    def stop(intermediate_result):
        raise StopIteration

    limit = {"options": {"maxfun" if method == "TNC" else "maxiter": 2}}
    can_stop = method != "TNC" and not (IS_OLD_SCIPY and method == "SLSQP")
    for keywords in ({}, limit, {"callback": stop}) if can_stop else ({}, limit):
        ours, theirs = (
            m.minimize(rosen, [-1.2, 1], method=method, **derivatives(method), **keywords)
            for m in (optimize, scipy.optimize)
        )
        assert type(ours) is OptimizeResult
        assert ours.success is bool(theirs.success) is (not keywords)
        assert ours.status == theirs.status or (method == "TNC" and not keywords)
        assert keywords or ours.fun <= max(theirs.fun, 1e-11)


def test_gtol_bounds_the_largest_entry_of_the_gradient():
    seen, start = [], np.linspace(1, 2, 400)

    def note(x):
        seen.append(np.abs(4 * x**3).max())

    options = {"gtol": 1e-3}
    optimize.minimize(
        lambda x: np.sum(x**4), start, jac=lambda x: 4 * x**3, callback=note, options=options
    )
    assert seen[-1] <= 1e-3 < seen[-2]


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP"])
def test_default_tolerances_are_not_fooled_by_small_units(method):
    result = optimize.minimize(lambda x: 1e-9 * rosen(x), [-1.2, 1], method=method)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-2)


@pytest.mark.parametrize("library", [optimize, ds])
def test_scipys_forms(library):
    states = []

    def note(intermediate_result):
        states.append(intermediate_result)

    disc = scipy.optimize.NonlinearConstraint(lambda x: x @ x, 0, 1)
    keywords = {"constraints": disc, "callback": note, "options": {"maxiter": np.inf}}
    result = library.minimize(rosen, [2.0, 2], method="trust-constr", **keywords)
    result["k"] = 1
    assert result.k == 1
    assert_allclose([s.constr_violation for s in states], [max(s.x @ s.x - 1, 0) for s in states])
    fit = library.least_squares(misfit, [1, 1, 1], loss="linear", callback=note)
    assert states[-1].cost == fit.cost


@pytest.mark.parametrize("finish", [optimize.minimize, ds.minimize])
def test_minimize_finishes_a_grid_search(finish):
    grid = [(-2, 2)] * 2
    best, value, *_ = optimize.brute(rosen, grid, Ns=4, finish=finish, full_output=True, disp=True)
    assert_allclose(best, 1, atol=1e-4)
    assert value == rosen(best)


@pytest.mark.filterwarnings("ignore:.*require:DeprecationWarning:statsmodels")  # From NumPy 2.6.
def test_other_code_that_calls_minimize():
    series = scipy.signal.lfilter([1], [1, -0.6], np.random.default_rng(0).standard_normal(80))
    model = sm.tsa.SARIMAX(series, order=(1, 0, 0))
    ours = model.fit(method="minimize", min_method=ds.scipy_method("L-BFGS-B"), disp=False)
    assert_allclose(ours.params, model.fit(disp=False).params, atol=1e-3)


def test_a_hessian_that_the_method_does_not_use_is_never_called():
    with pytest.warns(RuntimeWarning, match="does not use Hessian"):
        assert optimize.minimize(rosen, [0, 0], (), "BFGS", rosen_der, pytest.fail).success


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), ([0, 0, 0.55], [2.2, 5, 5])])
@pytest.mark.parametrize("library", [optimize, ds])
def test_robust_losses_agree_with_scipys(loss, bounds, library):
    keywords = {"bounds": bounds, "loss": loss, "f_scale": 0.2, "args": (WILD,)}
    ours = library.least_squares(misfit, [2, 1, 0.6], **keywords)
    theirs = scipy.optimize.least_squares(misfit, [2, 1, 0.6], **keywords, **TIGHT)
    assert ours.success
    assert ours.status > 0 or library is ds
    assert ours.cost == pytest.approx(theirs.cost, rel=1e-8)
    for name in ("x", "fun", "jac"):
        assert_allclose(ours[name], theirs[name], atol=2e-3)
    assert_array_equal(ours.active_mask, theirs.active_mask)


@pytest.mark.parametrize("library", [optimize, ds])
def test_the_tolerances_of_least_squares_are_relative(library):
    t = np.linspace(0, 1e-8, 30)
    fit = library.least_squares(lambda p: np.exp(-t / p) - np.exp(-t / 4e-9), 1e-9, xtol=1e-8)
    assert_allclose(fit.x, 4e-9, rtol=1e-6)
    for keywords in ({"method": "lm", "gtol": 1e-8}, {}):
        fit = library.least_squares(lambda p: 1e-5 * misfit(p), [1, 1, 1], **keywords)
        assert_allclose(fit.x, scipy.optimize.least_squares(misfit, [1, 1, 1]).x, rtol=1e-4)


def test_least_squares_counts_and_fails_as_scipys_does():
    short = optimize.least_squares(misfit, [1, 1, 1], max_nfev=2)
    assert (short.status, short.success, short.nfev) == (0, False, 2)
    assert optimize.least_squares(misfit, [1, 1, 1], callback=lambda x: True).status == -2
    with pytest.raises(ValueError, match="not finite in the initial point"):
        optimize.least_squares(np.log, -1)
    with pytest.raises(ValueError, match="outside of provided bounds"):
        optimize.least_squares(misfit, [1, 1, 1], bounds=(2, 3))
    with pytest.raises(ValueError, match="loss must be one of"):
        optimize.least_squares(misfit, [1, 1, 1], loss="l1")


@pytest.mark.parametrize("shape", [(3, 5), (40, 7), (300, 140)])
@pytest.mark.parametrize("seed", range(3))
def test_bounded_linear_problems_of_any_rank(shape, seed):
    rng = np.random.default_rng(seed)
    A, b = (
        rng.standard_normal(shape) * rng.uniform(0.1, 10, shape[1]),
        rng.standard_normal(shape[0]),
    )
    A[:, -1] = A[:, 0] if seed else A[:, -1]
    for bounds in ((-np.inf, np.inf), (-0.01, 0.02)):
        fit = optimize.least_squares(lambda x: A @ x - b, np.zeros(shape[1]), lambda x: A, bounds)
        assert fit.success
        if np.isfinite(bounds[0]):
            best = scipy.optimize.lsq_linear(A, b, bounds, "bvls", 1e-14).cost
        else:  # `lsq_linear` may keep a singular value that is only rounding, and fit the noise.
            best = np.sum((A @ np.linalg.pinv(A, 1e-12) @ b - b) ** 2) / 2
        assert fit.cost <= best * (1 + 1e-8) + 1e-18


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"p0": (2, 1, 0), "jac": slopes},
        {"sigma": SIGMA},
        {"sigma": np.where(SIGMA < 1.5, SIGMA, np.inf)},
        {"bounds": ([-np.inf] * 3, [np.inf] * 3), "gtol": 1e-9},
        {"sigma": SIGMA, "absolute_sigma": True, "jac": slopes},
        {"sigma": 0.5 ** np.abs(np.subtract.outer(T, T) * 5)},
        {"bounds": (0, [2.2, 5, 5])},
        {"method": "dogbox", "jac": "3-point"},
        {"method": "trf", "loss": "soft_l1", "f_scale": 0.05},
        {"maxfev": 500, "ftol": 1e-12},
    ],
)
def test_curve_fit_agrees_with_scipys(keywords):
    best, covariance, facts, _, status = optimize.curve_fit(
        decay, T, Y, full_output=True, **keywords
    )
    theirs = scipy.optimize.curve_fit(decay, T, Y, full_output=True, **keywords)
    assert_allclose(best, theirs[0], rtol=1e-4)
    assert_allclose(covariance, theirs[1], rtol=2e-3)
    assert_allclose(facts["fvec"], theirs[2]["fvec"], atol=1e-4)
    assert status in (1, 2, 3, 4)


def test_curve_fit_takes_data_as_users_hold_it():
    best = optimize.curve_fit(decay, T, Y)[0]
    frame = pd.DataFrame({"t": T, "y": Y})
    for t, y in ((list(T), list(Y)), (frame.t, frame.y), (T[::-1], Y[::-1])):
        assert_allclose(optimize.curve_fit(decay, t, y)[0], best, rtol=1e-6)
    gaps = np.append(T, 5), np.append(Y, np.nan)
    assert_allclose(optimize.curve_fit(decay, *gaps, nan_policy="omit")[0], best)
    with pytest.raises(ValueError, match="infs or NaNs"):
        optimize.curve_fit(decay, *gaps)
    with pytest.raises(ValueError, match="masked"):
        optimize.curve_fit(decay, T, np.ma.masked_greater(Y, 2))
    with pytest.raises(ValueError, match=r"model has shape \(39,\)"):
        optimize.curve_fit(lambda t, a: a * t[1:], T, Y)


def test_curve_fit_says_what_it_could_not_do():
    with pytest.raises(RuntimeError, match="maxfev = 5"):
        optimize.curve_fit(decay, T, Y, maxfev=5)
    with pytest.raises(RuntimeError, match="gradient does not match"):
        optimize.curve_fit(decay, T, Y, jac=lambda *p: -slopes(*p))
    with pytest.warns(OptimizeWarning, match="could not be estimated"):
        best, covariance = optimize.curve_fit(lambda t, a, b: (a + b) * t, T, Y)
    assert_allclose(best.sum(), T @ Y / (T @ T))
    assert np.isinf(covariance).all()


@pytest.mark.parametrize("units", [(1e9, 1, 1e9), (1e-9, 1e-6, 1), (1, 1e7, 1e-8)])
def test_curve_fit_in_any_units(units):
    best, covariance = scipy.optimize.curve_fit(decay, T, Y, **TIGHT)
    ours = optimize.curve_fit(lambda t, *p: 1e6 + decay(t, *np.divide(p, units)), T, 1e6 + Y, units)
    assert_allclose(ours[0] / units, best, rtol=1e-4)
    assert_allclose(ours[1] / np.outer(units, units), covariance, rtol=1e-3)


@pytest.mark.parametrize("jac", ["2-point", "cs"])
def test_workers_change_no_result(jac):
    alone = ds.minimize(rosen, [0.5, 0, 2], jac=jac), ds.least_squares(misfit, [1, 1, 1], jac)
    with ThreadPoolExecutor(2) as pool:
        for workers in (pool.map, 2):
            results = (
                ds.minimize(rosen, [0.5, 0, 2], jac=jac, workers=workers),
                ds.least_squares(misfit, [1, 1, 1], jac, workers=workers),
            )
            for result, expected in zip(results, alone, strict=True):
                assert_array_equal(result.x, expected.x)
                assert result.nfev == expected.nfev


def test_workers_get_the_points_of_the_differences():
    sizes = []

    def mapper(function, points):
        sizes.append(len(points))
        return map(function, points)

    optimize.minimize(rosen, [0.5, 0, 2], options={"workers": mapper})
    optimize.curve_fit(decay, T, Y, method="trf", workers=mapper)
    assert {3, 6} <= set(sizes)
    with pytest.raises(TypeError, match="they must pickle"):
        ds.minimize(lambda x: x @ x, [1.0], workers=2)
    with pytest.raises(ValueError, match="workers"):
        ds.minimize(rosen, [1.0, 2], workers=0)


@pytest.mark.parametrize("library", [optimize, ds])
def test_least_squares_with_variables_far_from_one(library):
    def apart(x):
        return [x[0] / 1e10 - 1, np.exp(x[1]) - 2]

    assert_allclose(library.least_squares(apart, [1e10, 5], xtol=1e-8).x, [1e10, np.log(2)])
    assert_allclose(library.least_squares(lambda q: q / 1.6e-19 - 1, [0.0]).x, 1.6e-19)


def test_a_loss_of_your_own_may_be_negative():
    def welsch(z):
        return np.exp(-z) * np.array([[-1], [1], [-1]])

    arguments = lambda m: m - np.array([0.1, 0.5, 0.2]), 0.0
    ours = ds.least_squares(*arguments, loss=welsch)
    assert ours.success
    assert_allclose(
        ours.x, scipy.optimize.least_squares(*arguments, loss=welsch, **TIGHT).x, rtol=1e-6
    )


def test_each_tolerance_and_option_holds_beside_the_others():
    loose = ds.least_squares(misfit, [1, 1, 1], ftol=1e-2, gtol=1e-30)
    assert "within ftol" in loose.message
    assert ds.minimize(lambda x: x @ x, [1.0], jac=lambda x: 2 * x, workers=2).success


def test_a_model_that_is_singular_on_its_bound():
    assert_allclose(optimize.least_squares(lambda x: np.log(x) - 1, 0, bounds=(0, np.inf)).x, np.e)
    t = T[1:]
    keywords = {"bounds": (0, np.inf), "jac": lambda t, a: (0.7 * t * (a * t) ** -0.3)[:, None]}
    best = optimize.curve_fit(lambda t, a: (a * t) ** 0.7, t, (0.01 * t) ** 0.7, [1], **keywords)[0]
    assert_allclose(best, 0.01)
