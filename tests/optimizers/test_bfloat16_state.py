"""Moments kept in 16 bits."""

import numpy as np
import pytest
from digits import fit

import downslope as ds
from support import build, every_rule_with, state_arrays, torch


def widen(bits):
    return torch.from_numpy(bits).view(torch.bfloat16).double().numpy()


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_is_unbiased_for_each_entry_over_time(sign, isa):
    """With no memory in the moment, each step rounds the same value afresh."""
    value = sign * (1 + 0.3 * 2**-7)
    opt = ds.Adam(np.zeros(70, np.float32), betas=(0, 0), state_dtype="bfloat16")
    rounded_up = []
    for _ in range(3000):
        opt.step(np.full(70, value, np.float32))
        rounded_up.append((sign * widen(state_arrays(opt)["exp_avg"]) - 1) * 2**7)
    assert set(np.ravel(rounded_up)) == {0, 1}
    assert np.abs(np.mean(rounded_up, axis=0) - 0.3).max() < 4 * (0.3 * 0.7 / 3000) ** 0.5


def test_a_slow_second_moment_still_decays(dtype, isa):
    opt = ds.Adam(np.zeros(4096, dtype), state_dtype="bfloat16")
    opt.step(np.ones(4096))
    for _ in range(2000):
        opt.step(np.zeros(4096, dtype))
    moment = state_arrays(opt)["exp_avg_sq"]
    assert moment.itemsize == 2
    assert widen(moment).mean() == pytest.approx(0.001 * 0.999**2000, rel=0.01)


@every_rule_with("state_dtype")
def test_follows_the_full_precision_run(rule, dtype, isa, rng):
    narrow, full = np.zeros((2, 20, 50), dtype)
    optimizers = build(rule, narrow, state_dtype="bfloat16"), build(rule, full)
    for _ in range(50):
        gradient = 1 + rng.standard_normal((20, 50))
        for opt in optimizers:
            opt.step(gradient)
    # These turn a small error in the state into a whole step of the other sign or direction.
    slack = 0.05 if rule in ("lion", "muon", "muon-adamw") else 0.01
    assert np.linalg.norm(narrow - full) < slack * np.linalg.norm(full)


def test_trains_the_digits_example_as_well_as_float32():
    full, narrow = (fit(ds.Adam, 0.01, state_dtype=kind)[0] for kind in (None, "bfloat16"))
    assert full > 0.96
    assert narrow > full - 0.005
