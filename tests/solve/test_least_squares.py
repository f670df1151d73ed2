"""`least_squares` and `covariance()`, against NIST, SciPy and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special

import downslope as ds
from bench import nist

_rng = np.random.default_rng(0)
T = np.linspace(0, 4, 50)
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + 0.05 * _rng.standard_normal(50)
X = sm.add_constant(_rng.standard_normal((300, 3)) * [1, 1e3, 1e-3])
LABELS = _rng.random(300) < special.expit(X @ [0.3, 1, -1e-3, 500])


def decay(t, a, b, c):
    return a * np.exp(-b * t) + c


def misfit(p, t=T, y=Y):
    return decay(t, *p) - y


def slopes(p, t=T, y=Y):
    return np.c_[np.exp(-p[1] * t), -p[0] * t * np.exp(-p[1] * t), np.ones_like(t)]


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", nist.MODELS)
def test_nists_certified_values_and_deviations(name, start):
    problem = nist.load(name)
    result = ds.least_squares(problem.residuals, problem.starts[start])
    assert result.success, result.message
    assert_allclose(result.x, problem.certified, rtol=1e-5)
    # The residuals of Lanczos1 are 1e-13, so float64 holds three digits of them.
    digits = 2 if name == "Lanczos1" else 4
    assert_allclose(np.sqrt(np.diag(result.covariance())), problem.deviations, rtol=10.0**-digits)


@pytest.mark.parametrize("library", [ds, ds.optimize])
def test_a_fit_that_loses_rank_is_made_again(library):
    """The first step saturates an exponential, and rounding decides the next one."""
    problem = nist.load("Rat43")
    for k in range(20):
        fit = library.least_squares(problem.residuals, problem.starts[0] * (1 + 1e-14 * k))
        assert fit.success
        assert_allclose(fit.x, problem.certified, rtol=1e-3)


def test_a_second_fit_that_runs_out_of_calls_leaves_the_first():
    def residuals(p):  # Beyond the first step, only the sum counts.
        return [p[0] + p[1] - 3, max(p[0] - p[1], 0) + 1]

    whole = ds.least_squares(residuals, [2, 1.5])
    costs = whole.history["fun"]
    assert np.diff(costs).max() > 0.1  # It has started again.
    before_that = int(whole.history["nfev"][np.diff(costs).argmax() + 1]) - 1
    for limit in range(before_that, whole.nfev):
        fit = ds.least_squares(residuals, [2, 1.5], max_evaluations=limit)
        assert (fit.success, fit.cost) == (True, pytest.approx(0.5))


@pytest.mark.parametrize("name", ["Rat42", "MGH10", "Eckerle4", "BoxBOD"])
def test_minimize_claims_no_success_on_a_plateau(name):
    problem = nist.load(name)
    result = ds.minimize(problem.squares, problem.starts[0], max_iter=1500)
    assert result.success == (result.fun == pytest.approx(problem.sum_of_squares, rel=1e-6))
    assert result.success or name == "MGH10"


@pytest.mark.parametrize(
    "jac", [None, "3-point", "cs", slopes, lambda p: sparse.csr_array(slopes(p))]
)
@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_the_fit_and_its_covariance_are_those_of_curve_fit(jac, absolute_sigma):
    best, covariance = optimize.curve_fit(
        decay, T, Y, absolute_sigma=absolute_sigma, ftol=1e-15, xtol=1e-15
    )
    result = pickle.loads(pickle.dumps(ds.least_squares(misfit, [1, 1, 1], jac)))
    assert result.success
    assert_allclose(result.x, best, rtol=1e-6)
    assert_allclose(result.covariance(absolute_sigma), covariance, rtol=1e-5)
    assert_array_equal(result.fun, misfit(result.x))
    assert_allclose(result.jac, slopes(result.x), atol=1e-7)
    assert result.cost == pytest.approx(result.fun @ result.fun / 2) == result.history.fun[-1]


@pytest.mark.parametrize("seed", range(20))
def test_bounds_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    lower = np.where(
        rng.random(3) < 0.7, np.array([2.5, 1.3, 0.5]) * rng.uniform(0.3, 1.3, 3), -np.inf
    )
    upper = np.maximum(lower, 0) + rng.choice([0.3, 2, np.inf], 3)

    def checked(p):
        assert np.all((lower <= p) & (p <= upper))
        return misfit(p)

    ours, tight = (
        ds.least_squares(checked, [1, 1, 1], bounds=(lower, upper)),
        dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14),
    )
    theirs = optimize.least_squares(
        misfit, np.clip(1, lower, upper), slopes, (lower, upper), "dogbox", **tight
    )
    assert ours.success, ours.message
    assert ours.cost <= theirs.cost * (1 + 1e-9)
    assert_allclose(ours.x, theirs.x, rtol=1e-4)
    assert_array_equal(ours.active_mask, theirs.active_mask)


def test_arguments_rules_and_limits():
    best = ds.least_squares(misfit, [1, 1, 1]).x
    frame = pd.DataFrame({"t": T, "y": Y})
    same = ds.least_squares(
        misfit, (1, 1, 1), args=(frame.t,), kwargs={"y": frame.y}, x_scale=[2, 1, 1], method="lm"
    )
    assert_allclose(same.x, best, rtol=1e-6)
    early = ds.least_squares(misfit, [1, 1, 1], stop=ds.stop.TargetValue(1))
    assert (early.status, early.cost <= 1) == (ds.Status.TARGET_REACHED, True)
    assert ds.least_squares(misfit, [1, 1, 1], callback=lambda it: it.nit == 2).nit == 2
    assert ds.least_squares(misfit, [1, 1, 1], max_nfev=1).status is ds.Status.MAX_ITER
    for limit in (1, 5, 12):
        short = ds.least_squares(misfit, [1, 1, 1], max_evaluations=limit)
        assert (short.status, short.nfev) == (ds.Status.MAX_ITER, limit)
        assert_array_equal(short.fun, misfit(short.x))


def test_failures_are_named():
    assert ds.least_squares(np.log, [-1.0]).status is ds.Status.NON_FINITE
    wrong = ds.least_squares(misfit, [1, 1, 1], lambda p: slopes(p) * [1, 0, 1])
    assert wrong.status is ds.Status.WRONG_GRADIENT
    with pytest.raises(ValueError, match=r"Jacobian has shape \(3, 50\)"):
        ds.least_squares(misfit, [1, 1, 1], lambda p: slopes(p).T)
    with pytest.raises(ValueError, match="one pair"):
        ds.least_squares(misfit, [1, 1, 1], bounds=[(0, 1)] * 3)
    with pytest.raises(ValueError, match="no residuals"):
        ds.least_squares(lambda p: [], [1.0])
    redundant = ds.least_squares(lambda p: (p[0] + p[1]) * T - Y, [1, 2])
    assert redundant.success
    with pytest.raises(np.linalg.LinAlgError, match="do not determine"):
        redundant.covariance()
    square = ds.least_squares(lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1])
    assert_allclose(square.x, 1)
    with pytest.raises(np.linalg.LinAlgError, match="absolute_sigma"):
        square.covariance()


def deviance(w):
    return np.sum(np.logaddexp(0, X @ w) - LABELS * (X @ w))


def score(w):
    return X.T @ (special.expit(X @ w) - LABELS)


def information(w):
    return X.T * (special.expit(X @ w) * special.expit(-X @ w)) @ X


@pytest.mark.parametrize(
    "derivatives",
    [
        {},
        {"jac": score},
        {"jac": score, "hess": information},
        {"jac": score, "hessp": lambda w, v: information(w) @ v},
    ],
)
def test_standard_errors_are_those_of_statsmodels(derivatives):
    expected, result = (
        sm.Logit(LABELS, X).fit(disp=0, tol=1e-14),
        ds.minimize(deviance, np.zeros(4), **derivatives),
    )
    assert result.success
    assert_allclose(result.x, expected.params, rtol=1e-4)
    assert_allclose(np.sqrt(np.diag(result.covariance())), expected.bse, rtol=1e-4)


@pytest.mark.parametrize("method", ["sqp", "interior-point", "lbfgs"])
def test_covariance_on_the_space_that_constraints_leave_free(method):
    counts = np.array([30.0, 50, 20])
    shares = ds.minimize(
        lambda p: -counts @ np.log(p[:3]) + p[3],
        [0.2] * 4,
        method=method,
        bounds=[(1e-6, 1)] * 3 + [(0, 1)],
        constraints=[ds.Equality(lambda p: p[:3].sum() - 1), ds.Inequality(lambda p: p[0] - 0.9)],
    )
    p = np.append(counts / 100, 0)
    assert_allclose(shares.covariance(), (np.diag(p) - np.outer(p, p)) / 100, atol=1e-8)
    # All the curvature here is the constraint's.
    circle = ds.minimize(
        lambda x: 4 * x[0], [-1, 1], (), method, constraints=ds.Equality(lambda x: x @ x - 1)
    )
    assert_allclose(circle.covariance(), [[0, 0], [0, 0.25]], atol=1e-5)


def test_covariance_of_a_narrow_peak_far_from_zero():
    result = ds.minimize(lambda t: np.log1p((t - 2459000.5) ** 2), 2459001.0)
    assert_allclose(result.covariance(), 0.5, rtol=1e-4)


def test_covariance_is_refused_where_it_means_nothing():
    saddle = ds.minimize(lambda x: x[0] ** 2 - x[1] ** 2, [1.0, 0.0], max_iter=0)
    for result in (saddle, ds.minimize(lambda x: np.cosh(x.sum() - 1), [0.0, 3.0])):
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            result.covariance()
    with pytest.raises(ValueError, match="edge of this set"):
        ds.minimize(np.sum, [0, 0], project=ds.sets.L2Ball(1)).covariance()
    with pytest.raises(ValueError, match="does not hold its objective"):
        pickle.loads(pickle.dumps(saddle)).covariance()
