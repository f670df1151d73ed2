"""Narrow state against float32 state over thousands of steps, and the ends of its range."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds
from support import build, every_rule_with, everything, torch

STEPS, SHAPE, KINDS = 3000, (64, 64), ("steady", "noisy", "spiky", "vanishing")
narrow = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def gradients(kind):
    """Their entries differ tenfold in size. A spike hits the first entry of every block."""
    rng = np.random.default_rng(0)
    sizes = np.float32(1e-2 * 10 ** rng.random(SHAPE))
    noise = rng.standard_normal(2**18, np.float32) * (0.02 if kind == "steady" else 1 / 3)
    for step, start in enumerate(rng.integers(len(noise) - sizes.size, size=STEPS)):
        gradient = sizes * (1 + noise[start : start + sizes.size].reshape(SHAPE))
        if kind == "spiky" and step % 1000 == 300:
            gradient[:, 0] = 10.0 ** (4 + step // 1000 * 3)
        if kind == "vanishing":  # Half of the entries stop, and the others fade.
            gradient *= 0.998**step
            gradient[:, 1::2] *= step < 500
        yield gradient


@functools.cache
def travel(rule, kind, state_dtype):
    """How far each entry beside the spikes has moved in each third of the run, and in one step."""
    w, thirds, longest = np.zeros(SHAPE, np.float32), [], 0
    keywords = {"ns_steps": 0} if rule == "muon" else {}  # Its products see no state.
    opt = build(rule, w, lr=1e-3, state_dtype=state_dtype, **keywords)
    for step, gradient in enumerate(gradients(kind)):
        if step % 1000 == 0:
            thirds.append(np.zeros_like(w))
        if rule != "schedule-free":  # Its weights are a part of its state.
            w[...] = 1
        before = w.copy()
        opt.step(gradient)
        thirds[-1] += (move := before - w)
        longest = max(longest, abs(move[:, 1:]).max())
    return np.array(thirds)[..., 1:], longest


@every_rule_with("state_dtype")
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_run_follows_float32(rule, kind):
    exact, longest = travel(rule, kind, None)
    for state_dtype in ("bfloat16", "int8"):
        moved, step = travel(rule, kind, state_dtype)
        # Beside a spike or a vanishing entry, int8 keeps one or two bits of the mantissa.
        is_coarse = state_dtype == "int8" and kind in ("spiky", "vanishing")
        totals = moved.sum(axis=(1, 2)), exact.sum(axis=(1, 2))
        assert_allclose(*totals, rtol=0.15 if is_coarse else 0.02, atol=1e-3 * totals[1][0])
        assert step < (4 if is_coarse else 1.5) * longest


@narrow
def test_centered_rmsprop_keeps_its_variance(state_dtype, rng):
    opt = ds.RMSProp(w := np.zeros(4096, np.float32), 1e-3, centered=True, state_dtype=state_dtype)
    for _ in range(1500):
        w[:] = 0
        opt.step(1 + rng.standard_normal(4096, np.float32) / 3)
        assert abs(w).max() < 0.012


@narrow
def test_amsgrad_is_unbiased_after_12000_noisy_steps(state_dtype, rng):
    weights, noise = np.zeros((2, 4096), np.float32), rng.standard_normal(2**20, np.float32)
    pair = [
        ds.Adam(w, amsgrad=True, state_dtype=d)
        for w, d in zip(weights, (None, state_dtype), strict=True)
    ]
    for step, start in enumerate(rng.integers(2**20 - 4096, size=12_000)):
        weights *= step != 11_000
        for opt in pair:
            opt.step(1 + 2 * noise[start : start + 4096])
    assert weights[1].mean() == pytest.approx(weights[0].mean(), rel=0.005)


@pytest.mark.parametrize("spike", [1e10, 1e22, 1e30])
@pytest.mark.parametrize("width", [64, 40])
def test_the_neighbours_of_a_spike_go_on(spike, width, isa):
    shape = 128, width
    opt, gradient = (
        ds.Adam(w := np.zeros(shape, np.float32), state_dtype="int8"),
        np.full(shape, 1e-2),
    )
    for step in range(1050):
        gradient[:, 0] = spike if step == 50 else 1e-2
        w *= step % 50 != 1
        opt.step(gradient)
        if step % 50 == 0 and step > 50:
            assert w[:, 1:].mean() == pytest.approx(-0.05, rel=0.2)


@narrow
@pytest.mark.parametrize(
    ("size", "keywords", "message"),
    [
        (1e25, {}, "too large"),
        (1e25, {"on_nonfinite": "propagate", "clip_norm": 1e24}, "too large"),
        (1e-25, {"eps": 0}, "too small"),
        (1e15, {}, None),
        (1e25, {"clip_norm": 1}, None),
        (1e25, {"clip_value": 1}, None),
        (1e-15, {"eps": 0}, None),
    ],
)
def test_float64_gradients_are_right_or_refused(size, keywords, message, state_dtype):
    opt = ds.Adam(w := np.zeros(4096), state_dtype=state_dtype, **keywords)
    before = everything(opt)
    if message:
        with pytest.raises(ValueError, match=f"{message} for its state_dtype"):
            opt.step(np.full(4096, size))
        assert everything(opt) == before
    else:
        for _ in range(20):
            opt.step(np.full(4096, size))
        assert w.mean() == pytest.approx(-0.02, rel=0.02)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@pytest.mark.parametrize("project", [None, ds.sets.L2Ball(1e3)])
def test_new_optimizers_do_not_repeat_their_rounding_noise(half, project):
    w = torch.ones(3000, dtype=getattr(torch, half))
    w.grad, spacing = torch.ones_like(w), torch.finfo(w.dtype).eps / 2
    for _ in range(100):
        opt = ds.torch.SGD([w], spacing / 80, project=project)
        for _ in range(10):
            opt.step()
    assert (w < 1).all()
    assert (1 - w.double()).mean() / spacing == pytest.approx(12.5, rel=0.03)
