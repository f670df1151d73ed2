"""`curve_fit_many`, against a loop over SciPy's `curve_fit`."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import downslope as ds
from bench import nist
from bench.rough import peak
from bench.small_calls import peaks

T, ROWS, START = peaks(70)
SIGMA = np.random.default_rng(1).uniform(0.5, 2, ROWS.shape)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"sigma": SIGMA[0]},
        {"absolute_sigma": True},
        {"bounds": ([0, -0.5, 0, 0], [3, 5, 5, 5])},
    ],
)
def test_each_row_gets_scipys_fit(keywords):
    fits = ds.curve_fit_many(peak, T, ROWS[:20], START, **keywords)
    assert fits.success.all()
    for y, x, covariance, cost in zip(ROWS, fits.x, fits.covariance, fits.cost, strict=False):
        best, expected = optimize.curve_fit(peak, T, y, START, ftol=1e-13, **keywords)
        # That is what the default `ftol` allows on 50 points.
        assert np.all(np.abs(x - best) < 1e-3 * np.sqrt(expected.diagonal()))
        assert_allclose(covariance, expected, atol=1e-4 * expected.max())
        assert cost == pytest.approx(
            np.sum(((peak(T, *x) - y) / keywords.get("sigma", 1)) ** 2) / 2
        )


def test_chunks_threads_and_layouts_change_no_bit():
    expected = ds.curve_fit_many(peak, T, ROWS, START, SIGMA)
    for y, size in ((ROWS, 1), (np.asfortranarray(ROWS), 33), (pd.DataFrame(ROWS), 70)):
        fits = ds.curve_fit_many(peak, list(T), y, np.tile(START, (70, 1)), SIGMA, chunk_size=size)
        assert_array_equal(pickle.loads(pickle.dumps(fits)).x, expected.x)


def test_the_model_gets_a_column_for_the_unfinished_fits():
    shapes = []

    def model(t, *parameters):
        shapes.append({column.shape for column in parameters})
        return peak(t, *parameters)

    fits = ds.curve_fit_many(model, T, ROWS, START)
    assert shapes == [{(np.sum(fits.nfev > call), 1)} for call in range(fits.nfev.max())]


def test_one_bad_row_spoils_no_other():
    rows, starts = ROWS[:6].copy(), np.tile(START, (6, 1))
    rows[1, 3], rows[2], starts[3, 0], starts[4, 2], rows[5] = np.nan, np.inf, np.nan, 0, 0
    starts[4, 1] = T[7]
    fits = ds.curve_fit_many(peak, T, rows, starts)
    assert_array_equal(fits.status[1:5], ds.Status.NON_FINITE)
    assert np.isnan(fits.covariance[1:5]).all()
    assert_array_equal(fits.x[0], ds.curve_fit_many(peak, T, ROWS[:1], START).x[0])
    assert fits.cost[5] < 1e-20
    omitted = ds.curve_fit_many(peak, T, rows[1:2], START, nan_policy="omit")
    best, covariance = optimize.curve_fit(peak, T, rows[1], START, nan_policy="omit")
    assert_allclose(omitted.x[0], best, atol=2e-5)
    assert_allclose(omitted.covariance[0], covariance, atol=1e-4 * covariance.max())
    short = ds.curve_fit_many(peak, T, ROWS, START, max_evaluations=7)
    assert_array_equal(short.status, ds.Status.MAX_ITER)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_model_that_computes_in_float32(dtype):
    def model(t, *parameters):
        return peak(*(np.float32(given) for given in (t, *parameters))).astype(dtype)

    fits = ds.curve_fit_many(model, T, ROWS, START)
    assert fits.success.all()
    assert_allclose(fits.x, ds.curve_fit_many(peak, T, ROWS, START).x, atol=2e-3)


def test_columns_that_are_nearly_dependent():
    first = 2000
    t = first + np.arange(11.0)
    y = 3 * (t - first) + np.random.default_rng(0).standard_normal((20, 11))
    fits = ds.curve_fit_many(lambda t, a, b: (a + b * t).astype(np.float32), t, y, [1, 0])
    assert fits.success.all()
    assert_allclose(fits.x[:, 1], np.polyfit(t - first, y.T, 1)[0], atol=0.02)
    redundant = ds.curve_fit_many(lambda t, a, b: (a + b) * t, t - first, y, [1, 2])
    assert redundant.success.all()
    assert np.isinf(redundant.covariance).all()


@pytest.mark.parametrize("name", nist.MODELS)
def test_nists_certified_values(name):
    """From the nearer start. From the other, `curve_fit` may need the driver's help."""
    problem = nist.load(name)
    zeros = 0 * problem.residuals(problem.certified)

    def model(_, *columns):
        return [problem.residuals(row) for row in np.hstack(columns)]

    fits = ds.curve_fit_many(model, None, [zeros], problem.starts[1], max_evaluations=5000)
    assert fits.success.all()
    assert_allclose(fits.x[0], problem.certified, rtol=1e-3)
    assert_allclose(
        np.sqrt(fits.covariance[0].diagonal()),
        problem.deviations,
        rtol=0.1 if name == "Lanczos1" else 1e-2,
    )
    data = None, zeros, problem.starts[0]
    best = ds.optimize.curve_fit(lambda _, *p: problem.residuals(p), *data, maxfev=50_000)
    assert_allclose(best[0], problem.certified, rtol=1e-3)


def test_memory_does_not_grow_with_the_rows():
    rows = np.broadcast_to(ROWS[0].astype(np.float32), (8000, 50))
    tracemalloc.start()
    fits = ds.curve_fit_many(peak, T, rows, START, chunk_size=100)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 2 * fits.covariance.nbytes < 8 * rows.size


def test_progress_and_no_rows(capsys):
    ds.curve_fit_many(peak, T, ROWS, START, progress=True)
    assert "70/70" in capsys.readouterr().err
    assert ds.curve_fit_many(peak, T, ROWS[:0], START).x.shape == (0, 4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ydata": ROWS[0]}, "a row of points for each fit"),
        ({"p0": np.ones((3, 4))}, r"p0 has shape \(3, 4\)"),
        ({"p0": np.ones(51)}, "51 parameters"),
        ({"sigma": np.ones(70)}, "sigma has shape"),
        ({"bounds": (1, 0)}, "lower bound exceeds"),
        ({"nan_policy": "drop"}, "nan_policy"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"f": lambda t, *p: peak(t, *p).T}, r"model has shape \(50, 70\)"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        ds.curve_fit_many(**{"f": peak, "xdata": T, "ydata": ROWS, "p0": START} | keywords)
