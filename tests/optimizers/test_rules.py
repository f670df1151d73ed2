"""The update rules, against torch.optim and against plain float64 formulas."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds
from downslope._engine.rules import RULES as REGISTRY
from support import (
    IN_TORCH,
    RULES,
    build,
    every_rule,
    every_rule_with,
    everything,
    shifted,
    taken_by,
    torch,
)

TORCH_NAMES = {ds.AdaGrad: "Adagrad", ds.RMSProp: "RMSprop"}
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
LENGTHS = [*range(71), 4097, 20011]
OPTIONS = {
    "defaults": {},
    "decay": {"weight_decay": 0.1},
    "maximize": {"maximize": True, "weight_decay": 0.1},
    "clip_value": {"clip_value": 0.5},
    "everything": {"clip_norm": 50.0, "clip_value": 0.5, "weight_decay": 0.1, "maximize": True},
}


def in_torch(rule):
    kind = RULES[rule][0]
    return getattr(torch.optim, TORCH_NAMES.get(kind, kind.__name__))


def pieces(flat):
    """One array of each length, each at another misalignment."""
    parts = np.split(flat, np.cumsum(LENGTHS)[:-1])
    return [shifted(part, index * flat.itemsize % 64) for index, part in enumerate(parts)]


@every_rule_with(among=IN_TORCH)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.usefixtures("torch_in_float64")
def test_agrees_with_torch(rule, options, dtype, isa, rng):
    """The rules act on each entry alone, so one float64 tensor is the reference for all arrays."""
    options = dict(OPTIONS[options])
    if rule == "rprop":  # PyTorch's has none.
        options.pop("weight_decay", None)
    start = rng.standard_normal(sum(LENGTHS)).astype(dtype)
    weights = pieces(start)
    opt = build(rule, weights, **options)
    clip_norm, clip_value = options.pop("clip_norm", np.inf), options.pop("clip_value", np.inf)
    tensor = torch.tensor(start, dtype=torch.float64)
    reference = in_torch(rule)([tensor], **RULES[rule][1], **options)
    for step in range(20):
        # Away from zero, where the adaptive rules amplify any rounding of g + decay·w.
        gradient = rng.choice([-1, 1], start.size) * rng.uniform(1.5, 3, start.size)
        gradient = gradient.astype(dtype)
        if clip_norm < np.inf:
            gradient[np.abs(start) > 1] = 0
        ds.set_num_threads(1 + step % 2)
        opt.step(pieces(gradient))
        exact = gradient.astype(np.float64)
        exact *= min(1, clip_norm / np.linalg.norm(exact))
        tensor.grad = torch.tensor(exact.clip(-clip_value, clip_value))
        reference.step()
    assert_allclose(np.concatenate(weights), tensor.numpy(), rtol=0, atol=TOLERANCE[dtype])


@every_rule_with("schedule", among=IN_TORCH)
@pytest.mark.usefixtures("torch_in_float64")
def test_long_run_with_a_schedule_agrees_with_torch(rule, rng):
    schedule = ds.schedules.Cosine(1e-3, 1000)
    target, w = rng.standard_normal(70) + 30, np.zeros(70)
    opt, tensor = build(rule, w, lr=schedule), torch.zeros(70, dtype=torch.float64)
    reference = in_torch(rule)([tensor], lr=1e-3, **RULES[rule][1])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 1000)
    for _ in range(1000):
        noise = 10 * rng.standard_normal(70)
        opt.step(w - target + noise)
        tensor.grad = tensor - torch.tensor(target - noise)
        reference.step()
        scheduler.step()
    assert_allclose(w, tensor.numpy(), rtol=1e-11)


def velocity_form(nesterov):
    def update(state, g, lr, t):
        state["v"] = 0.9 * state.get("v", 0) - lr * g
        return 0.9 * state["v"] - lr * g if nesterov else state["v"]

    return update


def adagrad_inside(state, g, lr, t):
    state["r"] = state.get("r", 0) + g**2
    return -lr * g / np.sqrt(state["r"] + 0.1)


def rmsprop_inside(state, g, lr, t):
    state["r"] = 0.99 * state.get("r", 0) + 0.01 * g**2
    return -lr * g / np.sqrt(state["r"] + 0.1)


def adam_inside(state, g, lr, t):
    state["s"] = 0.9 * state.get("s", 0) + 0.1 * g
    state["r"] = 0.999 * state.get("r", 0) + 0.001 * g**2
    return -lr * state["s"] / (1 - 0.9**t) / np.sqrt(state["r"] / (1 - 0.999**t) + 0.1)


INSIDE = {"eps": 0.1, "eps_inside_sqrt": True}


@pytest.mark.parametrize(
    ("rule", "keywords", "update"),
    [
        ("momentum", {"lr_in_velocity": True}, velocity_form(False)),
        ("nesterov", {"lr_in_velocity": True}, velocity_form(True)),
        ("adagrad", INSIDE, adagrad_inside),
        ("rmsprop", INSIDE, rmsprop_inside),
        ("adam", INSIDE, adam_inside),
    ],
)
def test_textbook_forms(rule, keywords, update, dtype, isa, rng):
    expected, state = np.zeros(sum(LENGTHS)), {}
    weights = pieces(expected.astype(dtype))
    opt = build(rule, weights, lr=ds.schedules.InverseTime(0.1), **keywords)
    for t in range(1, 30):
        gradient = rng.standard_normal(expected.size).astype(dtype)
        opt.step(pieces(gradient))
        expected += update(state, gradient.astype(np.float64), 0.1 / t, t)
    assert_allclose(np.concatenate(weights), expected, rtol=0, atol=TOLERANCE[dtype])


def test_nesterov_array_holds_the_look_ahead_point():
    theta, velocity, w = 1.0, 0.0, np.array(1.0)
    opt = ds.SGD(w, ds.schedules.InverseTime(0.3), 0.9, nesterov=True, lr_in_velocity=True)
    for t in range(10):
        velocity = 0.9 * velocity - 0.3 / (1 + t) * (theta + 0.9 * velocity) ** 3
        theta += velocity
        opt.step(w**3)
        assert w == pytest.approx(theta + 0.9 * velocity)


@every_rule
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_same_bits_at_every_thread_count(rule, state_dtype, dtype, isa):
    def run(threads):
        rng = np.random.default_rng(1)
        ds.set_num_threads(threads)
        shapes = (1, 3), (331, 91), (0, 2), (64, 64), (9001, 1), (521, 259)
        weights = [rng.random(shape, dtype) for shape in shapes[: 5 if rule == "muon" else 6]]
        own = {1: taken_by(rule, project=ds.sets.Simplex(1e4)), 4: taken_by(rule, l1=0.01)}
        keywords = taken_by(rule, average=ds.EMA(0.9), state_dtype=state_dtype, overrides=own)
        opt = build(rule, weights, clip_norm=1.0, track=True, **keywords)
        for _ in range(3):
            opt.step([rng.standard_normal(w.shape, dtype) for w in weights])
        return everything(opt), opt.last_step

    assert run(1) == run(2) == run(5)


@every_rule
def test_options_that_only_observe_change_no_bit(rule, dtype, isa, rng):
    gradients = rng.standard_normal((5, 10, 100), dtype)
    results = []
    for keywords in ({}, {"track": True}, {"on_nonfinite": "skip"}, {"on_nonfinite": "propagate"}):
        opt = build(rule, np.ones((10, 100), dtype), **keywords)
        for gradient in gradients:
            opt.step(gradient)
        results.append(everything(opt))
    assert all(result == results[0] for result in results)


def test_a_late_parameter_has_its_own_step_count():
    a, b = np.zeros(1), np.zeros(1)
    opt = ds.Adam([a, b], lr=0.1)
    for _ in range(4):
        opt.step([[1.0], None])
    opt.step([[1.0], [2.0]])
    assert b[0] == pytest.approx(-0.1)


def test_centered_rmsprop_survives_cancellation(isa):
    w = np.zeros(70, np.float32)
    opt = ds.RMSProp(w, alpha=0.5, centered=True)
    for _ in range(50):
        opt.step(np.full(70, 0.3, np.float32))
    assert np.isfinite(w).all()


@pytest.mark.parametrize("name", REGISTRY)
def test_a_class_has_the_settings_and_defaults_of_its_entry_in_the_registry(name):
    _, _, *own, _ = inspect.signature(getattr(ds, name)).parameters.values()
    defaults = {p.name: p.default for p in own}
    assert defaults.pop("weight_decay", REGISTRY[name].weight_decay) == REGISTRY[name].weight_decay
    assert defaults == REGISTRY[name].defaults
