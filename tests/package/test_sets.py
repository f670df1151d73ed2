"""Projections alone."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope import sets
from set_references import SETS, every_set, solve_with_scipy
from support import shifted


@every_set
@pytest.mark.parametrize("n", [1, 2, 7, 70])
def test_agrees_with_scipy(name, n, dtype, isa, rng):
    region = SETS[name](n)
    for scale in (0.05, 1, 3):
        x = (scale * rng.standard_normal(n)).astype(dtype)
        result = region.project(x)
        assert result.dtype == dtype
        assert_allclose(result, solve_with_scipy(region, x), atol=2e-6)


@every_set
def test_feasible_idempotent_and_non_expansive(name, dtype, isa, rng):
    eps = np.finfo(dtype).eps
    for n in [*range(1, 71), 4097, 50_001]:
        region = SETS[name](n)
        x, z = (rng.standard_normal((2, n)) * 10 ** rng.uniform(-3, 3)).astype(dtype)
        px, pz = region.project(x), region.project(z)
        assert region.contains(px)
        assert region.contains(x) == np.allclose(px, x, rtol=4 * eps, atol=0)
        assert_allclose(region.project(px), px, atol=16 * eps * abs(px).max())
        slack = 16 * eps * np.linalg.norm(x)
        assert np.linalg.norm(px - pz) <= np.linalg.norm(x - z) + slack


def simplex_exactly(x, total):
    values = [Fraction(float(value)) for value in x]
    level, running = None, -Fraction(total)
    for count, value in enumerate(sorted(values, reverse=True), start=1):
        running += value
        if value > running / count:
            level = running / count
    return np.array([float(max(value - level, 0)) for value in values])


N = 9001
AWKWARD = {
    "ties": np.full(N, 0.3),
    "two levels": np.arange(N) % 2 * 1e-5,
    "ascending": np.linspace(0, 1, N),
    "descending": np.linspace(1, 0, N) ** 8,
    "almost feasible": np.full(N, 1 / N) + 1e-9 * np.sin(np.arange(N)),
    "one large": np.r_[0.9, np.full(N, 0.1 / N) + 1e-6 * np.sin(np.arange(N))],
    "geometric": -(1.009 ** np.arange(N)),
    "far away": 1e6 + np.sin(np.arange(N)),
    "huge": 3e37 * np.sin(np.arange(N)),
    "tiny": 1e-30 * np.sin(np.arange(N)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_simplex_and_l1_ball_against_exact_arithmetic(case, dtype, isa):
    x = AWKWARD[case].astype(dtype)
    tolerance = {"rtol": 2 * np.finfo(dtype).eps, "atol": 4e-16}
    assert_allclose(sets.Simplex().project(x), simplex_exactly(x, 1), **tolerance)
    outside = abs(x).sum(dtype=np.float64) > 0.5
    expected = np.sign(x) * simplex_exactly(abs(x), 0.5) if outside else x
    assert_allclose(sets.L1Ball(0.5).project(x), expected, **tolerance)


@pytest.mark.parametrize(
    ("region", "x", "expected"),
    [
        (sets.Simplex(), np.float32([3e8, 1e8]), [1, 0]),
        (sets.Simplex(), [1.7e308, -1.7e308, 1.7e308], [0.5, 0, 0.5]),
        (sets.Simplex(0), [1, 2], [0, 0]),
        (sets.L1Ball(), [-3e300, 1e300], [-1, 0]),
        (sets.L1Ball(0), [1, 2], [0, 0]),
        (sets.L2Ball(), np.float32([3e20, 4e20]), [0.6, 0.8]),
        (sets.L2Ball(), [3e200, 4e200], [0.6, 0.8]),
        (sets.L2Ball(1e-210), [3e-200, 4e-200], [6e-211, 8e-211]),
        (sets.L2Ball(0), [1, 2], [0, 0]),
        (sets.L2Ball(), np.zeros((0, 3)), np.zeros((0, 3))),
        (sets.L2Ball(), -5, -1),
        (sets.Hyperplane([1e200, 1e200], 1e200), [0, 0], [0.5, 0.5]),
        (sets.Hyperplane([1, 1], 1), [1e30, 1e30], [0.5, 0.5]),
        (sets.Box([0, -np.inf], 1), [[-2, -2], [np.inf, np.nan]], [[0, -2], [1, np.nan]]),
    ],
)
def test_extreme_points(region, x, expected, isa):
    assert_allclose(region.project(x), expected, rtol=2e-7)


@pytest.mark.parametrize("kind", [sets.L2Ball, sets.L1Ball, sets.Simplex])
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("order", "CF")
def test_each_line_alone(kind, axis, order, dtype, rng):
    x = np.asarray(rng.standard_normal((19, 70, 21)), dtype, order)
    expected = np.apply_along_axis(kind(2).project, axis, x)
    region = kind(2, axis=axis)
    assert not region.contains(x)
    assert region.project(x, out=x) is x
    assert_array_equal(x, expected)
    assert region.contains(x)


@every_set
def test_same_bits_at_every_thread_count(name, dtype, rng):
    x = rng.standard_normal(300_007, dtype) * 1e-3
    results = set()
    for threads in (1, 2, 5):
        ds.set_num_threads(threads)
        results.add(SETS[name](x.size).project(x).tobytes())
    assert len(results) == 1


@every_set
def test_any_layout_of_x_and_out(name, rng):
    region, x = SETS[name](80), rng.standard_normal(80)
    expected, buffer = region.project(x), np.r_[x, 0]
    for given, out in [
        (x.tolist(), None),
        (x.astype(">f8"), None),
        (shifted(x, 1), shifted(x, 3)),
        (np.repeat(x, 2)[::2], np.zeros(160)[::2]),
        (buffer[:-1], buffer[1:]),
    ]:
        result = region.project(given, out)
        assert_array_equal(result, expected)
        assert out is None or result is out
    assert_array_equal(pickle.loads(pickle.dumps(region)).project(x), expected)


def test_array_arguments_follow_the_order_of_x(rng):
    x, a = rng.standard_normal((2, 3, 4))
    for region in (sets.Box(a, a + 0.5), sets.Box(a[0], 9), sets.Hyperplane(a, 1)):
        assert_allclose(region.project(np.asfortranarray(x)), region.project(x))


@every_set
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_entry_in_any_slot(name, bad, dtype, isa):
    for n in range(1, 71):
        region = SETS[name](n)
        for slot in range(n):
            x = np.where(np.arange(n) == slot, bad, 2).astype(dtype)
            if isinstance(region, sets.Box):
                expected = x.clip(dtype(region.lower), dtype(region.upper))
                assert np.array_equal(region.project(x), expected, equal_nan=True)
                continue
            before = x.tobytes()
            with pytest.raises(ValueError, match="NaN or infinite"):
                region.project(x, out=x)
            assert x.tobytes() == before
        assert not region.contains(x)


def test_a_bad_last_row_changes_no_row():
    x = np.array([[5, 5], [5, np.nan]])
    with pytest.raises(ValueError, match="NaN"):
        sets.Simplex(axis=1).project(x, out=x)
    assert_array_equal(x[0], 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sets.Box(1, 0), "empty"),
        (lambda: sets.Box([0, 2], [1, 1]), "empty"),
        (lambda: sets.Box(np.inf, np.inf), "empty"),
        (lambda: sets.Box(np.nan, 1), "NaN"),
        (lambda: sets.Box([0, 0], [1, 1, 1]), "broadcast"),
        (lambda: sets.Box([0, 0], 1).project(np.ones(3)), "broadcast"),
        (lambda: sets.L2Ball(-1), "radius"),
        (lambda: sets.L1Ball(np.nan), "radius"),
        (lambda: sets.Simplex(-1), "total"),
        (lambda: sets.Simplex().project([]), "empty"),
        (lambda: sets.Simplex(axis=1).project([1, 2]), "axis 1"),
        (lambda: sets.Halfspace([0, 0], -1), "not all zero"),
        (lambda: sets.Hyperplane([1, 1], 0).project([1, 2, 3]), "shape"),
        (lambda: sets.L2Ball().project([1j]), "real numbers"),
        (lambda: sets.L2Ball().project([1], out=np.ones(2)), "out has shape"),
        (lambda: sets.L2Ball().project([1], out=np.ones(1, int)), "floats"),
        (lambda: sets.L2Ball().project([1], out=np.broadcast_to(1.0, 1)), "read-only"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
