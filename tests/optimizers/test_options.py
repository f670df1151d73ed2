"""Clipping, tracking, averaging, overrides and gradients that are not finite."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import ENTRYWISE, build, every_rule_with, everything, state_arrays, taken_by


@pytest.mark.parametrize(
    ("kind", "size", "limit"),
    [
        (np.float32, 1e20, 1),
        (np.float32, 8e37, 1e-6),
        (np.float32, 1e-25, 1e-30),
        (np.float64, 1e200, 1),
        (np.float64, 4e307, 1e-20),
        (np.float64, 1e-200, 1e-210),
    ],
)
def test_clip_norm_at_extreme_sizes(kind, size, limit, isa):
    w = np.zeros(2, kind)
    ds.SGD(w, lr=1, clip_norm=limit).step(np.array([3 * size, 4 * size], kind))
    assert_allclose(w, [-0.6 * limit, -0.8 * limit], rtol=4 * np.finfo(kind).eps)


@pytest.mark.parametrize("keywords", [{"track": True}, {"clip_norm": 1.0}])
def test_norm_of_millions_of_mixed_values(keywords, isa, rng):
    gradient = (rng.standard_normal(3_000_001) * 10 ** rng.uniform(-4, 2, 3_000_001)).astype("f4")
    opt = ds.SGD(np.zeros_like(gradient), **keywords)
    opt.step(gradient)
    assert opt.last_step.grad_norm == pytest.approx(np.linalg.norm(gradient.astype("f8")), 1e-12)


@pytest.mark.parametrize("project", [None, ds.sets.NonNegative(), ds.sets.L2Ball(3)])
def test_track_measures_the_raw_gradient_and_the_real_step(project, rng):
    weights = [rng.random(9000), rng.random(5, np.float32), rng.random(3)]
    gradients = [rng.standard_normal(9000), rng.standard_normal(5, np.float32), None]
    before = np.concatenate(weights)
    opt = ds.Adam(weights, 0.5, track=True, clip_value=0.1, weight_decay=1, project=project)
    opt.step(gradients)
    assert opt.last_step.grad_norm == pytest.approx(np.linalg.norm(np.concatenate(gradients[:2])))
    assert opt.last_step.step_norm == pytest.approx(
        np.linalg.norm(np.concatenate(weights) - before)
    )


def test_norms_that_were_not_measured_are_none():
    opt = ds.SGD(np.ones(2))
    opt.step([1, 1])
    last = opt.last_step
    assert (last.grad_norm, last.step_norm, last.skipped) == (None, None, False)


def ema(iterates):
    mean = iterates[0]
    for iterate in iterates[1:]:
        mean = 0.9 * mean + 0.1 * iterate
    return mean


@pytest.mark.parametrize(
    ("average", "expected"),
    [
        (ds.Polyak(), lambda ws: np.mean(ws, 0)),
        (ds.Polyak(start=5), lambda ws: np.mean(ws[5:] or ws[-1:], 0)),
        (ds.SWA(4, 3), lambda ws: np.mean(ws[6::3] or ws[-1:], 0)),
        (ds.EMA(0.9), ema),
    ],
)
@pytest.mark.parametrize("project", [None, ds.sets.Simplex(50)])
def test_averages(average, expected, project, dtype, isa, rng):
    w = rng.random((10, 13), dtype).T
    opt = ds.SGD({"w": w}, lr=0.1, average=average, project=project)
    assert_array_equal(opt.averaged["w"], w)
    iterates = []
    for t in range(20):
        opt.step({"w": None if t % 7 == 6 else rng.standard_normal(w.shape)})
        iterates.append(w.astype(np.float64))
        assert opt.averaged["w"].dtype == dtype
        assert_allclose(opt.averaged["w"], expected(iterates), atol=20 * np.finfo(dtype).eps)


def test_a_long_polyak_average_keeps_moving_in_float32():
    w = np.ones(1, np.float32)
    opt = ds.SGD(w, average=ds.Polyak())
    for t in range(100_000):
        w[0] = 1 if t < 50_000 else 1.002
        opt.step(None)
    assert opt.averaged[0] == pytest.approx(1.001, abs=2e-7)


def test_use_averaged_swaps_and_always_swaps_back(tmp_path):
    w = np.zeros(3)
    opt = ds.SGD(w, lr=1, average=ds.Polyak())
    opt.step([1, 1, 1])
    opt.step([1, 1, 1])
    before = everything(opt)
    with opt.use_averaged():
        assert_array_equal(w, -1.5)
        with opt.use_averaged():
            assert_array_equal(w, -1.5)
        with pytest.raises(RuntimeError, match="inside use_averaged"):
            opt.save(tmp_path / "file")
    with pytest.raises(RuntimeError, match="inside use_averaged"), opt.use_averaged():
        opt.step([1, 1, 1])
    assert everything(opt) == before
    opt.step([1, 1, 1])


def test_overrides_equal_separate_optimizers(rng):
    shared = {"lr": 0.1, "weight_decay": 0.1, "average": ds.EMA(0.5)}
    overrides = {
        "b": {"lr": ds.schedules.InverseTime(1), "weight_decay": 0, "average": None},
        "c": {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True, "clip_value": 0.2},
    }
    together = ds.AdamW({key: np.ones(5) for key in "abc"}, overrides=overrides, **shared)
    apart = {key: ds.AdamW(np.ones(5), **{**shared, **overrides.get(key, {})}) for key in "abc"}
    for t in range(6):
        if t == 3:
            together.lr = apart["a"].lr = apart["c"].lr = 0.01
        gradients = {key: rng.standard_normal(5) for key in "cab"}
        together.step(gradients)
        for key, opt in apart.items():
            opt.step(gradients[key])
            assert_array_equal(together.params[key], opt.params)
            assert_array_equal(together.averaged[key], opt.averaged)


def test_only_lr_can_be_assigned():
    w = np.zeros(1)
    opt = ds.SGD(w, lr=1)
    opt.lr = lambda t: 10 + t
    opt.step([1])
    opt.step([1])
    opt.lr = 100
    opt.step([1])
    assert (w[0], opt.lr, opt.steps) == (-121, 100, 3)
    with pytest.raises(ValueError, match="lr must be at least 0"):
        opt.lr = -1
    with pytest.raises(AttributeError, match="only lr"):
        opt.momentum = 0.9


@every_rule_with(among=ENTRYWISE)
@pytest.mark.parametrize("extra", [{}, {"clip_value": 2, "l1": 0.1, "state_dtype": "bfloat16"}])
def test_a_bad_entry_in_any_slot_keeps_its_weight_and_state(rule, extra, dtype, isa):
    slots = [(n, i) for n in range(1, 71) for i in range(n) if n in (1, 64, 70) or i == n * 7 % 11]
    slots += [(n, n - 1) for n in range(2, 71)]
    clean = [np.full(n, 0.5, dtype) for n, _ in slots]
    dirty = [gradient.copy() for gradient in clean]
    for k, (_, i) in enumerate(slots):
        dirty[k][i] = (np.nan, np.inf, -np.inf)[k % 3]
    opt, control = (
        build(rule, [np.ones(n, dtype) for n, _ in slots], **taken_by(rule, **extra))
        for _ in range(2)
    )

    def flat(optimizer):
        records = optimizer.state_dict()["parameters"].values()
        columns = zip(*(record["arrays"].values() for record in records), strict=True)
        return np.array([np.concatenate(column) for column in (optimizer.params, *columns)])

    opt.step(clean)
    control.step(clean)
    before = flat(opt)
    control.step(clean)
    with pytest.raises(FloatingPointError, match=r"parameter 0, .* NaN or infinite"):
        opt.step(dirty)
    bad = ~np.isfinite(np.concatenate(dirty))
    assert_array_equal(flat(opt), np.where(bad, before, flat(control)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "keywords",
    [{"on_nonfinite": "skip"}, {"clip_norm": 1}, {"clip_norm": 1, "on_nonfinite": "skip"}],
)
def test_looking_first_changes_nothing(keywords, bad, dtype, isa):
    opt = ds.Adam({"a": np.ones(3), "b": np.ones(70, dtype)}, average=ds.EMA(0.5), **keywords)
    before = everything(opt)
    for slot in range(70):
        gradients = {"a": np.ones(3), "b": np.where(np.arange(70) == slot, bad, 1)}
        if "on_nonfinite" in keywords:
            opt.step(gradients)
        else:
            with pytest.raises(FloatingPointError, match=r"of parameter 'b' has .* nothing was"):
                opt.step(gradients)
        assert opt.last_step.skipped
        assert everything(opt) == before
    opt.step({"a": np.ones(3), "b": np.ones(70)})
    assert not opt.last_step.skipped


@every_rule_with("l1", among=ENTRYWISE)
def test_propagate_passes_nan_through_every_stage(rule, dtype, isa):
    for slot in range(70):
        w, where = np.ones(70, dtype), np.arange(70) == slot
        keywords = {"clip_value": 1, "l1": 0.1, "project": ds.sets.Box(-2, 2)}
        opt = build(rule, w, on_nonfinite="propagate", **keywords)
        opt.step(np.where(where, np.nan, 1))
        for array in (w, *state_arrays(opt).values()):
            assert_array_equal(np.isnan(array), where)


def test_a_gradient_too_large_for_float32_is_not_finite():
    w = np.zeros(2, np.float32)
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        ds.SGD(w, lr=1).step([1e300, 1])
    assert w.tolist() == [0, -1]


@pytest.mark.parametrize(
    ("kind", "keywords", "error", "message"),
    [
        (ds.SGD, {"lr": -1}, ValueError, "lr must be at least 0"),
        (ds.SGD, {"lr": math.nan}, ValueError, "lr must be finite"),
        (ds.SGD, {"lr": "0.1"}, TypeError, "lr must be a number"),
        (ds.SGD, {"lr": ds.schedules.Cosine}, TypeError, "instance"),
        (ds.SGD, {"momentum": -0.1}, ValueError, "momentum"),
        (ds.SGD, {"nesterov": True}, ValueError, "nesterov needs"),
        (ds.SGD, {"nestrov": True}, TypeError, "no keyword 'nestrov'"),
        (ds.AdaGrad, {"lr_decay": -1}, ValueError, "lr_decay"),
        (ds.RMSProp, {"alpha": 1}, ValueError, "alpha must be below 1"),
        (ds.Adam, {"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
        (ds.Adam, {"betas": 0.9}, TypeError, "pair"),
        (ds.Adam, {"eps": -1}, ValueError, "eps"),
        (ds.Adam, {"amsgrad": 0.01}, TypeError, "True or False"),
        (ds.Adam, {"clip_norm": 0}, ValueError, "clip_norm must be above 0"),
        (ds.Adam, {"clip_value": math.nan}, ValueError, "clip_value"),
        (ds.Adam, {"weight_decay": math.inf}, ValueError, "weight_decay"),
        (ds.Adam, {"l1": -1}, ValueError, "l1"),
        (ds.Adam, {"average": 0.99}, TypeError, "ds.EMA"),
        (ds.Adam, {"project": ds.sets.Simplex}, TypeError, "must be a set"),
        (ds.Adam, {"project": ds.sets.L2Ball(axis=1)}, ValueError, "the parameter: axis 1"),
        (ds.Adam, {"state_dtype": "float16"}, ValueError, "bfloat16"),
        (ds.Adam, {"on_nonfinite": "ignore"}, ValueError, "'skip'"),
        (ds.Adam, {"overrides": {1: {"lr": 1}}}, ValueError, "not a key"),
        (ds.Adam, {"overrides": {0: {"momentum": 1}}}, TypeError, "unknown keyword"),
        (ds.Adam, {"overrides": {0: {"clip_norm": 1}}}, ValueError, "whole step"),
        (ds.Adam, {"overrides": {0: {"lr": -1}}}, ValueError, "lr"),
        (ds.Adam, {"overrides": {"lr": 1}}, TypeError, "of the form"),
    ],
)
def test_bad_hyperparameters(kind, keywords, error, message):
    with pytest.raises(error, match=message):
        kind(np.ones(3), **keywords)


@pytest.mark.parametrize("rate", [math.nan, -1.0, None])
def test_a_bad_rate_from_a_schedule_changes_nothing(rate):
    opt = ds.Adam(np.ones(3), lr=lambda t: rate)
    before = everything(opt)
    with pytest.raises((TypeError, ValueError), match=r"lr\(0\) must be"):
        opt.step(np.ones(3))
    assert everything(opt) == before
