"""Every loop that the sweep may choose, at every length and alignment, against plain float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import build, every_rule, everything, shifted, taken_by

STAGES = {
    "maximize": True,
    "clip_value": 0.8,
    "weight_decay": 0.3,
    "average": ds.EMA(0.75),
    "project": ds.sets.Box(-1, 1.5),
}
SUBSETS = [names for k in range(6) for names in itertools.combinations(STAGES, k)]


def adam(w, gradients, names):
    """Entries with a gradient that is not finite keep their weight and their state."""
    w, s, r, mean = np.float64(w), 0, 0, None
    for t, given in enumerate(np.float64(gradients), start=1):
        good = np.isfinite(given)
        g = np.where(good, -given if "maximize" in names else given, 0)
        g = (np.clip(g, -0.8, 0.8) if "clip_value" in names else g) + 0.3 * (
            "weight_decay" in names
        ) * w
        s, r = np.where(good, 0.9 * s + 0.1 * g, s), np.where(good, 0.999 * r + 0.001 * g * g, r)
        moved = w - 0.1 * s / (1 - 0.9**t) / (np.sqrt(r / (1 - 0.999**t)) + 1e-3)
        w = np.where(good, np.clip(moved, -1, 1.5) if "project" in names else moved, w)
        mean = w if t == 1 else 0.75 * mean + 0.25 * w
    return w, mean if "average" in names else w


@pytest.mark.parametrize("names", SUBSETS, ids="+".join)
def test_each_set_of_stages(names, dtype, isa, rng):
    for size, offset in [
        *zip(range(1, 40, 3), itertools.cycle([0, 8, 16])),
        (4096, 16),
        (9001, 56),
    ]:
        start, gradients = rng.standard_normal(size, dtype), rng.standard_normal((3, size), dtype)
        gradients[1, rng.integers(size, size=2)] = np.nan, np.inf
        opt = ds.Adam(w := shifted(start, offset), 0.1, eps=1e-3, **{n: STAGES[n] for n in names})
        opt.step(gradients[0])
        with pytest.raises(FloatingPointError):
            opt.step(gradients[1])
        opt.step(gradients[2])
        assert_allclose(
            [w, opt.averaged], adam(start, gradients, names), atol=50 * np.finfo(dtype).eps
        )


def test_finite_gradients_whose_sum_overflows_are_no_error(dtype, isa):
    ds.SGD(w := np.zeros(100, dtype), 2**-8).step(np.full(100, np.finfo(dtype).max))
    assert_array_equal(w, -np.finfo(dtype).max / 2**8)


@every_rule
def test_the_loops_of_a_rule_give_the_same_bits(rule, dtype, isa, rng):
    """A box that confines nothing takes the loop that tests for each stage."""
    start, gradients = rng.standard_normal((37, 21), dtype), rng.standard_normal((7, 37, 21), dtype)
    results = []
    for more in ({}, {"track": True}, taken_by(rule, project=ds.sets.Box(-1e9, 1e9))):
        opt = build(rule, start.copy(), **more)
        for gradient in gradients:
            opt.step(gradient)
        results.append(everything(opt))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("size", [(3 << 19) - 200, 3 << 19])
def test_with_and_without_prefetching(size, rng):
    start, gradients = (
        rng.standard_normal(size, np.float32),
        rng.standard_normal((2, size), np.float32),
    )
    opt = ds.Adam(w := start.copy(), 0.1, eps=1e-3)
    for gradient in gradients:
        opt.step(gradient)
    assert_allclose(w, adam(start, gradients, ())[0], atol=1e-5)


def test_neighbouring_arrays_keep_their_own_clocks_and_settings(rng):
    starts, gradients = rng.standard_normal((2, 4, 20))
    opt = ds.Adam(weights := list(starts.copy()), 0.1, eps=1e-3, overrides={3: {"maximize": True}})
    opt.step([gradients[0], None, gradients[2], gradients[3]])
    opt.step(list(gradients))
    for k, w in enumerate(weights):
        names = ["maximize"] * (k == 3)
        assert_allclose(w, adam(starts[k], [gradients[k]] * (1 if k == 1 else 2), names)[0])
