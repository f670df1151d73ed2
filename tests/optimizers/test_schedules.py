"""Schedules and initial weights."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope import schedules as s


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (s.InverseTime(6), [6, 3, 2, 1.5]),
        (s.InverseSqrt(2), [2, 2**0.5, 2 / 3**0.5, 1]),
        (s.Piecewise([1, 3], [5, 4, 3]), [5, 4, 4, 3, 3]),
        (s.Exponential(8, 0.25, steps=2), [8, 4, 2, 1]),
        (s.Linear(5, 2, final=1), [5, 3, 1, 1]),
        (s.Cosine(5, 3, final=1), [5, 4, 2, 1, 1, 1]),
        (s.Warmup(s.Linear(6, 2), 3), [2, 4, 6, 6, 3, 0, 0]),
        (s.Warmup(2, 2), [1, 2, 2]),
        (s.Warmup(s.Cosine(1, 2), 0), [1, 0.5, 0, 0]),
        (s.Warmup(s.Cosine(1, 0, final=0.5), 2), [0.25, 0.5, 0.5]),
    ],
)
def test_rates(schedule, rates):
    assert_allclose([schedule(t) for t in range(len(rates))], rates)
    assert 0 <= schedule(10**15) <= max(rates)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("cooldown", [0, 2])
def test_plateau_agrees_with_torch(mode, cooldown, rng):
    keywords = {"factor": 0.5, "patience": 2, "threshold": 0.01, "min_lr": 1e-4}
    ours = s.Plateau(1, mode=mode, cooldown=cooldown, **keywords)
    opt = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, mode, cooldown=cooldown, **keywords)
    for metric in [np.nan, *(20 + rng.standard_normal(100).cumsum())]:
        ours.step(metric)
        theirs.step(metric)
        assert ours(0) == opt.param_groups[0]["lr"]
    assert ours(0) < 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.InverseTime(-1), "c must"),
        (lambda: s.Cosine(1, -1), "steps must"),
        (lambda: s.Cosine(1, 2.5), "whole number"),
        (lambda: s.Piecewise([1], [1]), "need 2 values"),
        (lambda: s.Piecewise([2, 1], [1, 1, 1]), "increasing"),
        (lambda: s.Exponential(1, 2), "gamma"),
        (lambda: s.Warmup("fast", 1), "schedule must"),
        (lambda: s.Plateau(1, mode="up"), "mode"),
        (lambda: ds.EMA(1), "decay"),
        (lambda: ds.SWA(0, 0), "every"),
        (lambda: ds.Polyak(-1), "start"),
        (lambda: ds.init.he_normal((3,)), "fan_in"),
        (lambda: ds.init.he_normal((3, 3), dtype=int), "dtype"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("draw", "variance"),
    [
        (ds.init.glorot_normal, 2 / (9 * 300)),
        (ds.init.glorot_uniform, 2 / (9 * 300)),
        (ds.init.he_normal, 2 / (9 * 100)),
        (ds.init.he_uniform, 2 / (9 * 100)),
    ],
)
def test_initial_weights(draw, variance, dtype):
    weights = draw((3, 3, 100, 200), np.random.default_rng(1), dtype)
    assert weights.dtype == dtype
    assert np.mean(weights**2) == pytest.approx(variance, rel=0.02)
    assert abs(weights.mean()) < 0.01 * variance**0.5
    assert (abs(weights).max() < 1.74 * variance**0.5) == ("uniform" in draw.__name__)
    assert_array_equal(weights, draw((3, 3, 100, 200), 1, dtype))
