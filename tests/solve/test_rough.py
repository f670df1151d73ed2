"""Kinked, noisy and rounded functions end soon, near their minimum, and with the cause."""

import warnings

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

import downslope as ds
from bench import rough, small_calls
from downslope import optimize


def cases(*words, seeds=range(3)):
    names = [name for name in rough.FAMILIES if any(word in name for word in words)]
    return pytest.mark.parametrize(("name", "seed"), [(n, s) for n in names for s in seeds])


@pytest.mark.parametrize("library", [ds, optimize])
@pytest.mark.parametrize(
    "name", [n for n in rough.FAMILIES if "kinked" in n and "largest" not in n]
)
def test_a_kink_is_named_soon_and_mostly_no_higher_than_scipy_ends(name, library):
    """Both paths turn on the last bits, which differ between CPUs. One in twenty ends higher."""
    slower = higher = unnamed = 0
    for seed in range(12):
        case = rough.FAMILIES[name](np.random.default_rng(seed))
        their_calls, theirs, _ = rough.outcome(scipy.optimize, case)
        calls, ours, result = rough.outcome(library, case)
        unnamed += not (result.success or "at a kink" in result.message)
        slower += calls > 5 * their_calls
        higher += not rough.is_no_worse(case, ours, theirs)
    assert max(slower, higher, unnamed) <= 3


@cases("rounded: the same, L-BFGS-B", "float32 logistic", "network")
def test_within_five_times_scipys_calls_and_no_worse(name, seed):
    case = rough.FAMILIES[name](np.random.default_rng(seed))
    their_calls, theirs, _ = rough.outcome(scipy.optimize, case)
    for library in (ds, optimize):
        calls, ours, result = rough.outcome(library, case)
        assert calls <= 5 * their_calls
        assert rough.is_no_worse(case, ours, theirs)
        assert result.success


@cases("peak", "without a gradient", "bowl")
def test_the_optimum_of_the_clean_function_is_found(name, seed):
    case = rough.FAMILIES[name](np.random.default_rng(seed))
    best = rough.outcome(scipy.optimize, case._replace(fun=case.clean))[1]
    for library in (ds, optimize):
        calls, ours, result = rough.outcome(library, case)
        assert ours == pytest.approx(best, rel=1e-4)
        assert calls < 700
        assert result.success or "noise" in result.message


def test_a_fit_through_an_integrator():
    """The noise has minima of its own, and the last bits of the start decide between them."""
    case = rough.predators(np.random.default_rng(0))
    for ulps in range(16):
        calls, cost, result = rough.outcome(ds, case._replace(x0=case.x0 * (1 + 1e-15 * ulps)))
        assert cost < rough.objective(case, case.x0) / 10
        if cost < 0.3 and calls < 500:
            break
    assert (cost < 0.3, calls < 500) == (True, True)
    assert_allclose(result.x, [1.5, 1, 3, 1], rtol=0.1)


@pytest.mark.parametrize("start", [0, 1e-8, 1])
@pytest.mark.parametrize("floor", [0, 1])
@pytest.mark.parametrize("library", [ds, optimize])
def test_a_quadratic_near_zero(start, floor, library):
    result = library.minimize(lambda x: np.sum((x / 1e-8 - 3) ** 2) + floor, [start])
    assert result.success
    assert_allclose(result.x, 3e-8, rtol=1e-4)


@pytest.mark.parametrize("library", [ds, optimize])
def test_a_tiny_start_does_not_hide_the_slope(library):
    result = library.minimize(lambda x: np.sum((x - 100) ** 2), [1e-8, 2e-8])
    assert_allclose(result.x, 100, rtol=1e-6)
    fit = library.least_squares(lambda x: x - [1e4, 2e4], [1e-8, 2e-8])
    assert_allclose(fit.x, [1e4, 2e4])


def test_the_edge_of_a_level_minimum_is_no_slope():
    result = ds.minimize(lambda x: np.sum(np.maximum(np.abs(x) - 1, 0) ** 2), [0.999, 0.0])
    assert (result.success, result.nit) == (True, 0)


def test_noise_is_named(rng):
    result = ds.minimize(lambda x: rosen(x) + 1e-3 * rng.random(), [0, 0])
    assert (result.status, "noise" in result.message) == (ds.Status.STALLED, True)
    assert result.nfev < 1500


def test_a_model_with_a_corner_still_returns_from_curve_fit():
    def corner(t, at, slope):
        return slope * np.maximum(t - at, 0)

    t = np.arange(12.0)
    y = corner(t, 5, 2) - 0.5 * (t == 5)  # The best corner lies exactly on that point.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*at a kink", scipy.optimize.OptimizeWarning)
        assert_allclose(optimize.curve_fit(corner, t, y, [3.3, 1])[0], [5, 2], atol=1e-2)


@pytest.mark.parametrize("name", [name for name in small_calls.CALLS if name.endswith("-jac")][:-1])
@pytest.mark.parametrize("keywords", [{}, {"tol": 1e-4}, {"max_iter": 4}, {"max_evaluations": 6}])
def test_a_batch_in_cpp_takes_the_steps_of_the_watched_loop(name, keywords):
    _, arguments, given = small_calls.CALLS[name]()
    alone = ds.minimize(*arguments, **given, **keywords)
    watched = ds.minimize(*arguments, **given, **keywords, callback=lambda x: None)
    assert (alone.status, alone.nit, alone.nfev) == (watched.status, watched.nit, watched.nfev)
    assert_array_equal(alone.x, watched.x)
    for column in set(watched.history) - {"time"}:
        assert_allclose(alone.history[column], watched.history[column], atol=1e-14)


@pytest.mark.parametrize("size", [2000, 2001])
def test_on_both_sides_of_the_largest_batch(size):
    result = ds.minimize(rosen, np.full(size, 1.1), jac=rosen_der, method="L-BFGS-B")
    assert_allclose(result.x, 1, atol=1e-5)
    assert result.hess_inv.shape == (size, size)


def test_the_covariance_of_a_fixed_variable_is_zero():
    bounds, t = ([-9, 2], [9, 2]), np.arange(5.0)
    fit = ds.least_squares(lambda p: p[0] + p[1] * t - t**2, [0, 2], bounds=bounds)
    assert_allclose(fit.covariance(), [[np.var(2 * t - t**2, ddof=1) / 5, 0], [0, 0]])
    result = ds.minimize(lambda x: x @ x, [1, 2], bounds=np.transpose(bounds))
    assert_allclose(result.covariance(), [[0.5, 0], [0, 0]], atol=1e-6)
    wide = ds.minimize(lambda x: (x @ x, 2 * x), np.ones(100_000), jac=True)
    with pytest.raises(ValueError, match="at most 20,000 variables"):
        wide.covariance()


def test_a_large_bounded_problem_succeeds_at_its_optimum():
    """Elastic torsion. The sum's rounding stops the steps before the gradient's test holds."""
    side = 120
    ticks, load = np.arange(1, side + 1) / (side + 1), 5 / (side + 1) ** 2
    room = np.minimum.outer(*[np.minimum(ticks, 1 - ticks)] * 2).ravel()
    line = scipy.sparse.diags([-1.0, 2, -1], [-1, 0, 1], (side, side))
    laplacian = scipy.sparse.kronsum(line, line).tocsr()

    def energy(x):
        forces = laplacian @ x
        return 100 + x @ forces / 2 - load * x.sum(), forces - load

    result = ds.minimize(energy, 0 * room, jac=True, bounds=scipy.optimize.Bounds(-room, room))
    assert result.success
    assert np.abs(result.jac[result.x < room]).max() < 1e-3 * load
