"""16-bit and complex parameters, master weights, and gradients of another dtype."""

import itertools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from support import ENTRYWISE, build, every_rule, every_rule_with, through_a_file

HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32, torch.float64


def test_every_float16_is_read_exactly(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    ds.SGD(w := np.zeros(2**16, np.float32), 1, on_nonfinite="propagate").step(halves)
    assert_array_equal(-w, halves.astype(np.float32))


def test_float16_rounds_to_the_nearest_beside_a_master(isa, rng):
    values = rng.choice([-1, 1], 50_000) * 2 ** rng.uniform(-27, 17, 50_000)
    values = np.r_[values, np.inf, np.nan].astype(np.float32)
    values = (values.view(np.uint32) | np.isfinite(values)).view(np.float32)  # No ties.
    w = np.zeros(len(values), np.float16)
    ds.SGD(w, 1, master_weights=True, on_nonfinite="propagate").step(-values)
    with np.errstate(over="ignore"):
        assert_array_equal(w, values.astype(np.float16))


@pytest.mark.parametrize(("start", "lr"), [(1.0, 1e-5), (2e-6, 1e-9)])
def test_float16_loses_no_small_step(start, lr, isa):
    opt = ds.SGD(w := np.full(5000, start, np.float16), lr)
    first = float(w[0])
    for _ in range(500):
        opt.step(np.ones(5000, np.float16))
    assert first - w.mean(dtype=float) == pytest.approx(500 * lr, rel=0.05)


@every_rule
def test_master_weights_follow_float32_exactly(rule, rng, tmp_path):
    narrow = rng.standard_normal((9, 70)).astype(np.float16)
    exact, opt = build(rule, narrow.astype(np.float32)), build(rule, narrow, master_weights=True)
    for gradient in rng.standard_normal((6, 9, 70)).astype(np.float16):
        exact.step(gradient), opt.step(gradient)
        opt.save(tmp_path / "run")
        (opt := pickle.loads(pickle.dumps(opt))).load(tmp_path / "run")
    if rule == "schedule-free":
        exact.eval(), opt.eval()
    assert_array_equal(opt.state_dict()["parameters"][0]["arrays"]["master_float32"], exact.params)
    assert_allclose(opt.params, exact.params, rtol=2**-11, atol=2**-25)


def master_of(opt, param):
    state = opt.state[param]
    if param.dtype == torch.float16:
        return state["master_float32"]
    assert state["master_low_bits"].itemsize == 2
    return ((param.view(torch.int16).int() << 16) + state["master_low_bits"]).view(torch.float32)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "LAMB", "ScheduleFreeAdamW"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_follow_float32_through_a_state_dict(half, name, layout, isa):
    def make(param):
        opt = getattr(dt, name)([param], 1e-3, master_weights=True)
        getattr(opt, "train", list)()
        return opt

    torch.manual_seed(0)
    narrow = torch.randn(5, 3, 4, 7).to(half, memory_format=layout)
    exact = make(wide := narrow.float())
    opt = make(narrow)
    for _ in range(8):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        opt.step(), exact.step()
        saved = through_a_file(opt.state_dict())
        (opt := make(narrow)).load_state_dict(saved)
    assert_close(master_of(opt, narrow), wide, rtol=0, atol=0)
    getattr(opt, "eval", list)(), getattr(exact, "eval", list)()
    assert_close(master_of(opt, narrow), wide)
    assert_close(narrow.float(), wide, rtol=torch.finfo(half).eps / 2, atol=1e-7)


@pytest.mark.parametrize("half", HALVES)
def test_weights_that_the_program_overwrites_win_over_their_master(half):
    w = torch.ones(100, dtype=half)
    w.grad, opt = torch.ones_like(w), dt.SGD([w], 1e-4, master_weights=True)
    opt.step()
    w[:50], w[50:] = 0, 3
    w.grad.zero_()
    opt.step()
    assert w.tolist() == [0] * 50 + [3] * 50


@pytest.mark.parametrize(("own", "other"), list(itertools.product(FLOATS, FLOATS)))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_of_any_dtype_keeps_its_precision(own, other, transposed):
    torch.manual_seed(0)
    w = torch.zeros(30, 70, dtype=own, requires_grad=True)
    w.grad_dtype = None
    gradient = torch.randn(30, 70, dtype=torch.float64).to(other)
    w.grad = gradient.T.contiguous().T if transposed else gradient
    (opt := dt.SGD([w], 0.0, momentum=0.5)).step()
    buffer = opt.state[w]["momentum_buffer"]
    assert_close(buffer, gradient.to(buffer.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("other", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_arrays_of_any_float_dtype_are_read_in_place(dtype, other, isa, rng):
    gradient = rng.standard_normal(200_003).astype(other)
    opt = ds.SGD(w := np.zeros(len(gradient), dtype), 1, clip_norm=1e9)
    tracemalloc.start()
    opt.step(gradient)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(gradient) / 10
    assert_array_equal(-w, gradient.astype(dtype))


def test_unsigned_integers_are_not_taken_for_bfloat16():
    ds.SGD(w := np.zeros(2, np.float16), 1).step(np.uint16([1, 2]))
    assert w.tolist() == [-1, -2]


@every_rule_with(among=[*ENTRYWISE, "lamb"])
@pytest.mark.parametrize(("shape", "order"), [((), "C"), ((3, 50), "C"), ((3, 50), "F")])
def test_a_complex_array_is_pairs_of_reals(rule, shape, order, rng, tmp_path):
    pairs = rng.standard_normal((*shape, 2))
    opt = build(rule, np.array(pairs @ [1, 1j], order=order), weight_decay=0.1)
    exact = build(rule, pairs, weight_decay=0.1)
    for gradient in rng.standard_normal((3, *shape, 2)):
        exact.step(gradient), opt.step(gradient @ [1, 1j])
        opt.save(tmp_path / "run")
        (opt := pickle.loads(pickle.dumps(opt))).load(tmp_path / "run")
    assert_allclose(opt.params, pairs @ [1, 1j], rtol=1e-12)
    assert_allclose(opt.averaged, exact.averaged @ [1, 1j], rtol=1e-12)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[::2], lambda t: t[0, 0]])
def test_complex_tensors_in_any_layout(state_dtype, view):
    results = []
    for library, keywords in ((torch.optim, {}), (dt, {"state_dtype": state_dtype, "track": True})):
        torch.manual_seed(0)
        w = view(torch.randn(140, 70, dtype=torch.complex64))
        opt = library.Adam([w], **keywords)
        for _ in range(3):
            w.grad = torch.randn(w.shape, dtype=w.dtype).conj()
            if library is torch.optim:
                w.grad = w.grad.resolve_conj()
            opt.step()
            opt.load_state_dict(through_a_file(opt.state_dict()))
        results.append(w)
    assert_close(*results, rtol=0, atol=5e-5 if state_dtype else 1e-6)


def test_what_has_no_meaning_for_complex_numbers_is_refused():
    w = np.ones((2, 2), complex)
    for keywords in ({"l1": 0.1}, {"project": ds.sets.L1Ball()}):
        with pytest.raises(ValueError, match="real and imaginary parts"):
            ds.SGD(w, **keywords)
    with pytest.raises(TypeError, match="rows and columns of real matrices"):
        ds.Adafactor(w)
    with pytest.raises(ValueError, match="it is complex"):
        ds.SGD(w).step(ds.Rows([0], [[1, 1]]))
