"""Scales, difference steps and noise, and the limit on evaluations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize, rosen, rosen_der

import downslope as ds


@pytest.mark.parametrize("offset", [0, 1, np.exp(-0.25)])
def test_a_narrow_dip_far_from_zero(offset):
    centre = 2459000.5
    result = ds.minimize(lambda x: offset - np.exp(-((x - centre) ** 2)), centre + 0.5)
    assert result.success
    assert result.fun == pytest.approx(offset - 1, abs=1e-10)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "newton", "sqp", "interior-point"])
@pytest.mark.parametrize("jac", [False, True])
@pytest.mark.parametrize("stated", [False, True])
def test_variables_of_very_different_sizes(method, jac, stated):
    units = np.array([1e-9, 1e7, 1, 1e-4])
    result = ds.minimize(
        lambda x: rosen(x / units),
        units * [1.3, 0.7, 0.8, 1.9],
        method=method,
        jac=jac and (lambda x: rosen_der(x / units) / units),
        x_scale=units if stated else None,
    )
    assert result.success, result.message
    assert result.nit < 400
    assert_allclose(result.x / units, 1, atol=1e-5)


def test_a_start_that_only_avoids_zero_is_not_a_scale():
    result = ds.minimize(rosen, [1e-12, -1.0, 1e-9])
    assert result.success
    assert_allclose(result.x, 1, atol=1e-5)


@pytest.mark.parametrize("constraints", [(), ds.Equality(np.sum, np.ones_like)])
def test_a_start_of_unequal_sizes_does_not_slow_a_well_scaled_problem(constraints, rng):
    start, weights = 10 ** rng.uniform(0, 5, 200), rng.uniform(1, 2, 200)
    result = ds.minimize(
        lambda x: (weights @ (x - 1) ** 2, 2 * weights * (x - 1)),
        start,
        jac=True,
        constraints=constraints,
    )
    assert result.success
    assert result.nit < 30


def test_x_scale_sets_the_first_step_and_is_checked():
    seen = []
    ds.minimize(
        lambda x: seen.append(x) or (x.sum(), [1, 1]),
        [0, 0],
        jac=True,
        x_scale=[1e-3, 1e-5],
        max_iter=1,
    )
    assert_allclose(seen[1], [-1e-3, -1e-7], rtol=1e-3)
    for scale, message in (([1, 0], "positive"), ([1, 2, 3], "shape"), (np.nan, "positive")):
        with pytest.raises(ValueError, match=f"x_scale .*{message}"):
            ds.minimize(rosen, [0, 0], x_scale=scale)


@pytest.mark.parametrize("seed", range(5))
def test_a_likelihood_with_rounding_noise(seed):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(0, 10, 80))
    y, gaps = np.sin(t) + 1e-3 * rng.standard_normal(80), np.subtract.outer(t, t) ** 2

    def deviance(logs):
        size, width, noise = np.exp(2 * logs)
        kernel = size * np.exp(-gaps / width / 2) + (noise + 1e-9) * np.eye(80)
        sign, logarithm = np.linalg.slogdet(kernel)
        return (y @ np.linalg.solve(kernel, y) + logarithm) / 2 if sign > 0 else np.inf

    ours, theirs = (
        ds.minimize(deviance, [0, 0, -2]),
        minimize(deviance, [0, 0, -2], method="L-BFGS-B"),
    )
    assert ours.success, ours.message
    assert ours.fun <= theirs.fun + 1e-5
    assert ours.nfev < 3 * theirs.nfev


def test_a_function_that_computes_in_float32_but_returns_a_float():
    result = ds.minimize(
        lambda x: float(np.sum(np.cosh(np.float32(x) - np.float32([1, 2])))), [0, 0]
    )
    assert_allclose(result.x, [1, 2], atol=2e-3)


def test_forward_differences_save_calls_and_no_accuracy():
    adaptive, central = (ds.minimize(rosen, np.zeros(20), jac=jac) for jac in (None, "3-point"))
    assert adaptive.nfev < 0.7 * central.nfev
    assert_allclose(adaptive.x, 1, atol=1e-7)
    with pytest.raises(TypeError, match="real for a complex x"):
        ds.minimize(lambda x: abs(x[0]), [1.0], jac="cs")


def test_a_symmetric_start_does_not_end_at_a_saddle():
    result = ds.minimize(
        lambda v: v[0] ** 2 - v[1] ** 2 + v[1] ** 4 / 4,
        [1, 0],
        jac=lambda v: [2 * v[0], v[1] ** 3 - 2 * v[1]],
    )
    assert (result.success, result.fun) == (True, pytest.approx(-1))


def test_a_flat_minimum_is_still_a_success():
    result = ds.minimize(lambda x: 1 + np.sum(np.maximum(x, 0) ** 2), [3.0, 1.0])
    assert (result.success, result.fun) == (True, pytest.approx(1))


@pytest.mark.parametrize(
    "keywords", [{}, {"method": "adam"}, {"method": "anneal"}, {"constraints": ds.Inequality(sum)}]
)
@pytest.mark.parametrize("limit", [1, 3, 10, 31])
def test_max_evaluations_is_never_exceeded(keywords, limit):
    values = []
    result = ds.minimize(
        lambda x: values.append(rosen(x)) or values[-1],
        [-1.2, 1],
        max_evaluations=limit,
        **keywords,
    )
    assert (result.status, result.nfev, len(values)) == (ds.Status.MAX_ITER, limit, limit)
    assert "max_evaluations" in result.message
    assert result.fun == rosen(result.x) <= values[0]
