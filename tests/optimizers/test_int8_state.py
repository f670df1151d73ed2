"""`state_dtype="int8"`: its codes, its training, and its conversions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope import _core
from support import build, every_rule_with, everything, state_arrays, torch

with_moments = every_rule_with("state_dtype")


def decode(codes, scales):
    """The format as docs/checkpoints.md gives it, in plain NumPy."""
    rows = codes.reshape(len(codes) if codes.ndim > 1 else 1, -1).view(np.uint8).astype(np.int64)
    whole = rows.shape[1] // 64 * 64
    rows[:, :whole] = rows[:, :whole].reshape(-1, 16, 4).swapaxes(1, 2).reshape(len(rows), whole)
    scale = np.repeat(scales.view(np.uint16).reshape(len(rows), -1), 64, 1)[:, : rows.shape[1]]
    sign, level = np.divmod(rows, 128) if codes.dtype == np.int8 else (0, rows)
    wide, scale = np.divmod(scale, 2**15)
    upper = np.where(level, scale // 4 * 4 + (level << (2 + scale % 4 + 4 * wide)), 0) + (
        sign << 15
    )
    return (upper << 16).astype(np.uint32).view(np.float32).reshape(codes.shape)


def moment(opt, name):
    arrays = state_arrays(opt)
    return decode(arrays[f"{name}_codes"], arrays[f"{name}_scales"])


@pytest.mark.parametrize(
    "shape",
    [
        (4096,),
        (4133,),
        (70, 64),
        (41, 100),
        (3, 2, 1111),
        *((300, n) for n in (16, 17, 33, 63, 65)),
    ],
)
@pytest.mark.parametrize(("octaves", "error"), [(2, 2**-5), (12, 2**-3), (30, 2**-2)])
def test_a_value_is_within_one_level(shape, octaves, error, dtype, isa, rng):
    gradient = rng.choice([-1, 0, 1], shape) * 2 ** rng.uniform(-octaves, 0, shape)
    opt = ds.Adam(np.zeros(shape, dtype), betas=(0, 0), state_dtype="int8")
    opt.step(gradient)
    assert_allclose(moment(opt, "exp_avg"), gradient, rtol=error)
    assert_allclose(moment(opt, "exp_avg_sq"), gradient**2, rtol=error)
    codes, scales = (state_arrays(opt)[f"exp_avg_{part}"] for part in ("codes", "scales"))
    assert_array_equal(_core.decode(codes, scales), decode(codes, scales))


def test_a_second_moment_never_rounds_down_to_zero(isa):
    gradient = np.resize(np.float32([1e15, 1e-15]), 4096)
    opt = ds.Adam(w := np.zeros(4096, np.float32), 1, eps=0, state_dtype="int8")
    for _ in range(3):
        opt.step(gradient)
    assert (moment(opt, "exp_avg_sq") >= 1e-33).all()
    assert abs(w).max() < 3.5


def test_a_slow_average_decays_without_bias(isa, rng):
    gradient = rng.uniform(1, 2, 8192).astype(np.float32)
    opt = ds.Adam(np.zeros_like(gradient), state_dtype="int8")
    opt.step(gradient)
    for _ in range(1000):
        opt.step(0 * gradient)
    ratio = moment(opt, "exp_avg_sq") / (1e-3 * gradient**2 * 0.999**1000)
    assert ratio.mean() == pytest.approx(1, abs=0.03)
    assert ratio.std() < 0.2


@with_moments
def test_six_orders_in_one_block_step_as_in_float32(rule, rng):
    """Each entry descends a noisy parabola of its own."""
    curvature, results = 10.0 ** rng.integers(-6, 1, (64, 100)), []
    for state_dtype in (None, "int8"):
        noise, w, longest = np.random.default_rng(1), np.ones((64, 100), np.float32), 0
        opt = build(rule, w, lr=0.01, state_dtype=state_dtype)
        for _ in range(150):
            before = w.copy()
            opt.step(curvature * (w + noise.standard_normal(w.shape)))
            longest = max(longest, abs(w - before).max())
        results.append([longest, *(np.mean(w[curvature == c] ** 2) for c in (1e-6, 1e-3, 1))])
    exact, coded = np.array(results)
    assert coded[0] < 1.5 * exact[0]
    assert_allclose(coded[1:], exact[1:], atol=0.03)


@with_moments
def test_the_bits_do_not_depend_on_threads_or_on_a_resume(rule, rng, tmp_path):
    gradients, results = rng.standard_normal((3, 333, 200), np.float32), []
    for threads in (1, 3):
        ds.set_num_threads(threads)
        opt = build(rule, np.ones((333, 200), np.float32), state_dtype="int8", track=True)
        for gradient in gradients:
            opt.step(gradient)
            if threads == 3:
                opt.save(tmp_path / "run")
                opt = pickle.loads(pickle.dumps(opt))
                opt.load(tmp_path / "run")
        results.append(everything(opt))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("shape", "order", "size"),
    [((4095,), "C", 8), ((64, 64), "C", 2 + 1 / 16), ((64, 64), "F", 4), ((1024, 15), "C", 4)],
)
def test_which_arrays_get_codes(shape, order, size):
    opt = ds.Adam(w := np.zeros(shape, np.float32, order), state_dtype="int8")
    assert sum(array.nbytes for array in state_arrays(opt).values()) == size * w.size


@pytest.mark.parametrize("width", [16, 64, 100, 700])
@pytest.mark.parametrize("project", [None, ds.sets.L2Ball(axis=1)])
def test_sparse_rows_touch_no_other_row(width, project, rng):
    tables = np.zeros((2, 400, width), np.float32)
    keywords = {"lr": 0.01, "l1": 1e-3, "initial_accumulator_value": 0.5, "project": project}
    exact, coded = (
        ds.AdaGrad(tables[0], **keywords),
        ds.AdaGrad(tables[1], state_dtype="int8", **keywords),
    )
    for _ in range(4):
        rows = ds.Rows(2 * rng.integers(200, size=150), rng.standard_normal((150, width)))
        exact.step(rows), coded.step(rows)
    assert_array_equal(moment(coded, "sum")[1::2], 0.5)
    assert_allclose(coded.params, exact.params, atol=2e-3)


def test_rows_of_a_coded_vector_are_refused():
    with pytest.raises(ValueError, match="int8 state is in blocks"):
        ds.Adam(np.zeros(5000), state_dtype="int8").step(ds.Rows([1], [1.0]))


def test_a_gradient_that_is_not_finite_spoils_no_neighbour(isa):
    opt = ds.Adam(w := np.zeros(4096, np.float32), state_dtype="int8")
    with pytest.raises(FloatingPointError):
        opt.step(np.r_[np.nan, np.inf, np.ones(4094)])
    assert_allclose(moment(opt, "exp_avg"), np.r_[0, 0, np.full(4094, 0.1)], rtol=2**-5)
    assert_allclose(w, np.r_[0, 0, np.full(4094, -1e-3)], rtol=1e-5)


@pytest.mark.parametrize("saved", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("loaded", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("shape", [(300_001,), (700, 401)])
def test_loading_converts_the_state(saved, loaded, orders, shape, rng, tmp_path):
    def make(state_dtype, order):
        return ds.Adam(np.zeros(shape, np.float32, order), state_dtype=state_dtype)

    gradient = rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape)
    (first := make(saved, orders[0])).step(gradient)
    first.save(tmp_path / "run")
    (second := make(loaded, orders[1])).load(tmp_path / "run")
    (third := make(None, "C")).load_state_dict(second.state_dict())
    assert_array_equal(second.params, first.params)
    assert_allclose(state_arrays(third)["exp_avg"], 0.1 * gradient, rtol=2**-5)
    assert_allclose(state_arrays(third)["exp_avg_sq"], 1e-3 * gradient**2, rtol=2**-5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays: arrays.pop("sum_scales"),
        lambda arrays: arrays.update(sum_scales=arrays["sum_scales"][1:]),
        lambda arrays: arrays.update(sum_scales=arrays["sum_scales"].astype(float)),
        lambda arrays: arrays.update(sum_codes=arrays["sum_codes"].astype(np.float32)),
    ],
)
def test_damaged_codes_are_refused(damage):
    (opt := ds.AdaGrad(np.zeros(5000), state_dtype="int8")).step(np.ones(5000))
    saved, _, before = opt.state_dict(), opt.step(np.ones(5000)), everything(opt)
    damage(saved["parameters"][0]["arrays"])
    with pytest.raises(ValueError, match=r"scales"):
        opt.load_state_dict(saved)
    assert everything(opt) == before


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("average", [None, ds.EMA(0.5)])
@pytest.mark.parametrize("shape", [(130, 192), (11, 3000)])
def test_adams_own_loop_gives_the_bits_of_the_general_one(state_dtype, half, average, shape, isa):
    """`track` takes the general one."""
    results = []
    for track in (False, True):
        torch.manual_seed(0)
        w = torch.randn(shape).to(torch.bfloat16 if half else torch.float32)
        keywords = {"average": average, "clip_norm": 1, "maximize": True, "track": track}
        opt = ds.torch.AdamW([w], state_dtype=state_dtype, **keywords)
        for _ in range(3):
            w.grad = torch.randn_like(w) * 10 ** (-6 * torch.rand_like(w))
            opt.step()
        results.append([w, opt.state[w]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
