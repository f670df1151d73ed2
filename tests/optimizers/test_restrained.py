"""`cautious=` and `clip_update=`, against their papers' formulas in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import OptimizeWarning

import downslope as ds


def masked(step, g):
    agrees = step * g > 0
    return step * agrees / max(agrees.mean(), 1e-3)


def gradients(rng, shape, dtype):
    """With a spike, zeros, and a turn against all the momentum."""
    series = rng.standard_normal((12, *shape), dtype) + 1
    series[5] *= 100
    series[8, ..., ::2], series[10] = 0, -abs(series[10]) / 100
    return series


@pytest.mark.parametrize("kind", [ds.Adam, ds.AdamW])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("cautious", "limit"), [(True, None), (False, 1.0), (True, 0.5)])
@pytest.mark.parametrize("shape", [(3,), (50, 33), (140_001,)])
def test_adam(kind, amsgrad, cautious, limit, shape, dtype, isa, rng):
    w = rng.standard_normal(shape, dtype)
    x, s, r, top = np.float64(w).copy(), 0, 0, 0
    keywords = {"cautious": cautious, "clip_update": limit, "weight_decay": 0.2}
    opt = kind(w, 0.01, amsgrad=amsgrad, **keywords)
    for t, given in enumerate(gradients(rng, shape, dtype), start=1):
        opt.step(given)
        g = given + 0.2 * x * (kind is ds.Adam)
        s, r = 0.9 * s + 0.1 * g, 0.999 * r + 0.001 * g * g
        square = (top := np.maximum(top, r) if amsgrad else r) / (1 - 0.999**t)
        rms = np.sqrt(np.mean(g * g / np.maximum(square, 1e-16)))
        lr, step = (
            0.01 / max(1, rms / (limit or np.inf)),
            s / (1 - 0.9**t) / (np.sqrt(square) + 1e-8),
        )
        x = x - lr * 0.2 * x * (kind is ds.AdamW) - lr * (masked(step, g) if cautious else step)
    # In float32, a gradient within rounding of zero may take the other side of the mask.
    close = np.isclose(w, x, rtol=0, atol=2e-5 if dtype == np.float32 else 1e-12)
    assert np.count_nonzero(~close) <= (2 if dtype == np.float32 and w.size > 10**5 else 0)


@pytest.mark.parametrize("shape", [(3,), (50, 33)])
def test_lion(shape, dtype, isa, rng):
    opt = ds.Lion(w := rng.standard_normal(shape, dtype), 0.01, cautious=True, weight_decay=0.2)
    x, s = np.float64(w).copy(), 0
    for g in gradients(rng, shape, dtype):
        opt.step(g)
        x, s = x * (1 - 0.002) - 0.01 * masked(np.sign(0.9 * s + 0.1 * g), g), 0.99 * s + 0.01 * g
    assert_allclose(w, x, atol=1e-5 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ds.Adam(np.ones(2), clip_update=0), "clip_update must be above 0"),
        (lambda: ds.Lion(np.ones(2), cautious=True, l1=1), "cannot take l1: with cautious"),
        (lambda: ds.Adam(np.ones(2), cautious=True, project=ds.sets.Simplex()), "with cautious"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_minimize_does_not_offer_them():
    with pytest.warns(OptimizeWarning, match="Unknown solver options: cautious"):
        ds.minimize(np.square, 1, method="adam", options={"cautious": True}, max_iter=1)
