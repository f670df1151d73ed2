"""The rules that torch.optim lacks, or that look at whole arrays, each against its reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import REFUSED, RULES, build, everything, state_arrays, torch

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
# Rows shorter and longer than a block, stacks of matrices, and one that the threads share.
SHAPES = [(), (1,), (70,), (1, 1), (5, 3), (3, 1001), (130, 64), (2, 3, 7, 5), (2, 300, 257)]
REDUCING = ["rowwise", "adafactor", "lamb", "muon"]


def run(opt, step_reference, rng, dtype, steps=8):
    for _ in range(steps):
        gradients = [np.asarray(rng.standard_normal(w.shape), dtype) for w in opt.params]
        opt.step(gradients)
        step_reference([gradient.astype(np.float64) for gradient in gradients])


def arrays(rng, dtype, shapes=SHAPES):
    return [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]


def assert_all_close(weights, expected, dtype):
    for w, other in zip(weights, expected, strict=True):
        assert_allclose(w, other, rtol=0, atol=TOLERANCE[dtype])


def on_tensors(make, weights):
    tensors = [torch.tensor(w, dtype=torch.float64) for w in weights]
    reference = make(tensors)

    def step(gradients):
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = torch.tensor(gradient)
        reference.step()

    return tensors, reference, step


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"lr": 0.5, "weight_decay": 0.1, "maximize": True, "d": 1.2, "beta2_decay": -1},
        {"eps": (0.9, 2.0)},
    ],
)
def test_adafactor_agrees_with_torch(keywords, dtype, isa, rng):
    weights, keywords = arrays(rng, dtype), {"eps": (float(np.finfo(dtype).eps), 1e-3)} | keywords
    tensors, _, step = on_tensors(lambda t: torch.optim.Adafactor(t, **keywords), weights)
    run(ds.Adafactor(weights, **keywords), step, rng, dtype)
    assert_all_close(weights, tensors, dtype)


def test_adafactor_keeps_a_row_and_a_column_and_survives_zero_rows():
    opt = ds.Adafactor(w := np.ones((3, 4), np.float32))
    opt.step(np.zeros((3, 4)))
    opt.step(np.outer([1, 0, 2], [0, 1, 1, 1]))
    assert {k: a.shape for k, a in state_arrays(opt).items()} == {
        "row_var": (3, 1),
        "col_var": (1, 4),
    }
    assert_array_equal(w < 1, np.outer([1, 0, 1], [0, 1, 1, 1]))
    assert w.max() == 1


@pytest.mark.parametrize("name", ["Lion", "LAMB"])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_agrees_with_optax(name, decay, dtype, isa, rng):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    weights = [*arrays(rng, dtype, [(), (70,), (5, 3), (400, 401)]), np.zeros(3, dtype)]
    if name == "Lion":  # Among many values, some blend would round to the other side of zero.
        del weights[3]
    with jax.enable_x64():
        transform = getattr(optax, name.lower())(0.01, weight_decay=decay)
        expected = [jax.numpy.array(w, np.float64) for w in weights]
        state = [transform.init(expected)]

        def step(gradients):
            updates, state[0] = transform.update(gradients, state[0], expected)
            expected[:] = optax.apply_updates(expected, updates)

        run(getattr(ds, name)(weights, 0.01, weight_decay=decay), step, rng, dtype)
    assert_all_close(weights, expected, dtype)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 3, "r": 0.5, "betas": (0.8, 0.9)}],
)
def test_schedule_free_agrees_with_its_package(keywords, dtype, isa, rng):
    package, weights = pytest.importorskip("schedulefree"), arrays(rng, dtype)
    opt = ds.ScheduleFreeAdamW(weights, **keywords)
    weights[2] *= 2  # As when a model is loaded after its optimizer was built.
    tensors, reference, step = on_tensors(
        lambda t: package.AdamWScheduleFree(t, **keywords), weights
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"call train\(\)"):
            opt.step(weights)
        opt.train(), opt.train(), reference.train()
        run(opt, step, rng, dtype)
        assert_all_close(weights, tensors, dtype)
        averaged = opt.averaged
        opt.eval(), opt.eval(), reference.eval()
        assert_all_close(weights, tensors, dtype)
        assert_all_close(averaged, tensors, dtype)


def test_rowwise_adagrad_agrees_with_its_formula(dtype, isa, rng):
    weights = arrays(rng, dtype, SHAPES[1:])
    expected, sums = (
        [w.astype(np.float64) for w in weights],
        [np.full(len(w), 0.1) for w in weights],
    )

    def step(gradients):
        for w, total, gradient in zip(expected, sums, gradients, strict=True):
            rows = (gradient + 0.2 * w).reshape(len(w), -1)
            total += np.mean(rows**2, axis=1)
            w -= (0.1 * rows / (np.sqrt(total)[:, None] + 1e-10)).reshape(w.shape)

    opt = ds.AdaGrad(weights, 0.1, initial_accumulator_value=0.1, rowwise=True, weight_decay=0.2)
    run(opt, step, rng, dtype)
    assert_all_close(weights, expected, dtype)
    assert_allclose(state_arrays(opt, 5)["sum"], sums[5], rtol=TOLERANCE[dtype])


MATRICES = [(1, 1), (8, 8), (40, 7), (7, 40), (20, 25), (64, 300)]


@pytest.mark.parametrize("ns_steps", [0, 1, 5, 7])
@pytest.mark.parametrize("order", "CF")
def test_muon_maps_the_singular_values(ns_steps, order, dtype, isa, rng):
    weights = [np.asarray(w, order=order) for w in arrays(rng, dtype, MATRICES)]
    expected, buffers = [w.astype(np.float64) for w in weights], [np.zeros(s) for s in MATRICES]

    def step(gradients):
        for w, buffer, gradient in zip(expected, buffers, gradients, strict=True):
            buffer += 0.05 * (gradient - buffer)
            left, values, right = np.linalg.svd(
                0.95 * buffer + 0.05 * gradient, full_matrices=False
            )
            values /= np.linalg.norm(values)
            for _ in range(ns_steps):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            w *= 1 - 0.01 * 0.1
            w -= 0.01 * max(1, len(w) / w.shape[1]) ** 0.5 * (left * values) @ right

    run(ds.Muon(weights, 0.01, ns_steps=ns_steps), step, rng, dtype, steps=4)
    assert_all_close(weights, expected, dtype)


def test_muon_keeps_its_accuracy_on_a_gradient_of_low_rank(rng):
    """Iterating on the Gram matrix squares the condition number."""
    gradient = (rng.standard_normal((64, 64)) * np.logspace(0, -9, 64)) @ rng.normal(size=(64, 999))
    narrow, wide = np.zeros(gradient.shape, np.float32), np.zeros(gradient.shape)
    for w in (narrow, wide):
        ds.Muon(w, 1).step(gradient)
    assert np.linalg.norm(narrow - wide, 2) < 1e-3


@pytest.mark.parametrize("rule", REDUCING)
def test_a_bad_entry_counts_as_zero_for_the_others(rule, dtype, isa, rng):
    start, gradient = arrays(rng, dtype, [(9, 70)] * 2)
    opt, control = (build(rule, start.copy(), weight_decay=0) for _ in range(2))
    bad = rng.random(start.shape) < 0.05
    control.step(np.where(bad, 0, gradient))
    with pytest.raises(FloatingPointError, match="those entries kept their weights"):
        opt.step(np.where(bad, np.nan, gradient))
    assert_array_equal(opt.params, np.where(bad, start, control.params))
    assert all(np.isfinite(array).all() for array in state_arrays(opt).values())


@pytest.mark.parametrize("rule", REDUCING)
def test_the_reductions_see_the_clipped_gradient(rule, rng):
    start, gradient = arrays(rng, np.float64, [(9, 70)] * 2)
    opt = build(rule, start.copy(), clip_norm=5, clip_value=0.3, maximize=True)
    control = build(rule, start.copy())
    for scale in (1, 0.01, 3):
        opt.step(scale * gradient)
        control.step(np.clip(-gradient * min(scale, 5 / np.linalg.norm(gradient)), -0.3, 0.3))
    assert_allclose(opt.params, control.params, atol=1e-12)


def test_ctrl_c_in_muons_products_changes_nothing(monkeypatch):
    opt = ds.Muon([np.ones((3, 2)), np.ones((2, 2))], average=ds.EMA())
    before, orthogonalize = everything(opt), ds._core.orthogonalize

    def interrupted(batch):
        orthogonalize(batch)
        raise KeyboardInterrupt

    monkeypatch.setattr(ds._core, "orthogonalize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        opt.step(opt.params)
    assert everything(opt) == before


@pytest.mark.parametrize("region", [None, ds.sets.Box(-0.5, 0.5), ds.sets.Simplex()])
def test_asgd_averages_the_iterates_as_they_end_up(region, rng):
    opt, iterates = ds.ASGD(w := np.zeros(70), 0.3, t0=3, project=region), []
    for _ in range(10):
        opt.step(rng.standard_normal(70))
        iterates.append(w.copy())
    assert_allclose(opt.averaged, np.mean(iterates[4:], axis=0), atol=1e-14)


SETTINGS = {
    "l1": ({"l1": 0.1}, "l1"),
    "set": ({"project": ds.sets.L2Ball()}, "project"),
    "project": ({"project": ds.sets.NonNegative()}, "project"),
    "average": ({"average": ds.EMA()}, "average"),
    "state_dtype": ({"state_dtype": "bfloat16"}, "state_dtype"),
    "schedule": ({"lr": ds.schedules.InverseSqrt(1)}, "a schedule as lr"),
}


@pytest.mark.parametrize(
    ("rule", "setting"), [(r, s) for r in REFUSED for s in sorted(REFUSED[r] & SETTINGS.keys())]
)
def test_a_keyword_without_a_meaning_is_refused_by_name(rule, setting):
    keywords, name = SETTINGS[setting]
    for given in (keywords, {"overrides": {0: keywords}}):
        with pytest.raises(ValueError, match=f"{RULES[rule][0].__name__} cannot take .*{name}: "):
            build(rule, [np.ones((2, 2))], **given)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ds.Muon({"b": np.ones(2)}), ValueError, "'b' has shape .* only matrices"),
        (lambda: ds.Muon(np.eye(2), adjust_lr_fn="x"), ValueError, "adjust_lr_fn"),
        (lambda: ds.Adafactor(np.ones((2, 3)).T), ValueError, "Fortran order"),
        (lambda: ds.Adafactor(np.eye(2), eps=1e-3), TypeError, "eps must be a pair"),
        (lambda: ds.Rprop(np.eye(2), etas=(0.5, 1)), ValueError, r"etas\[1\]"),
        (lambda: ds.Rprop(np.eye(2), step_sizes=(2, 1)), ValueError, "step_sizes"),
        (lambda: setattr(ds.Rprop(np.eye(2)), "lr", 1), AttributeError, "first step"),
        (lambda: ds.ScheduleFreeAdamW(np.eye(2), betas=(0, 0.9)), ValueError, r"betas\[0\]"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
