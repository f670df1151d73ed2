"""Parameters and gradients as users hold them."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import downslope as ds
from support import everything, posix, run_python, shifted


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("bad", "cure"),
    [
        (np.ones(4, np.int64), "astype"),
        (np.ones(4, np.bool_), "astype"),
        (np.ones(4, np.uint16), "astype"),
        (np.ones(4, ">f8"), "native byte order"),
        (read_only(np.ones(4)), "writable"),
        (np.ones(8)[::2], "ascontiguousarray"),
        (1.0, "np.array"),
        (np.float64(1), "np.array"),
        ([1.0], "np.array"),
        (pd.Series([1.0]), "np.array"),
        (np.ma.ones(4), "np.array"),
    ],
)
def test_a_parameter_is_never_copied(bad, cure):
    with pytest.raises((TypeError, ValueError), match=f"parameter 'bad' .*{cure}"):
        ds.SGD({"good": np.ones(2), "bad": bad})


GRADIENT = np.arange(1.0, 7).reshape(2, 3)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "gradient",
    [
        GRADIENT,
        np.asfortranarray(GRADIENT),
        np.repeat(GRADIENT, 2, axis=1)[:, ::2],
        GRADIENT[::-1].copy()[::-1],
        read_only(GRADIENT.copy()),
        shifted(GRADIENT, 1),
        *(GRADIENT.astype(kind) for kind in ("f2", "f4", ">f8", "g", "i4", "u2", "O")),
        GRADIENT.tolist(),
        pd.DataFrame(GRADIENT),
        pd.DataFrame(GRADIENT).astype({0: "Int64"}),
    ],
)
def test_any_layout_and_dtype_of_gradient(gradient, order, dtype):
    w = np.zeros((2, 3), dtype, order)
    ds.SGD(w, lr=1).step(gradient)
    assert_array_equal(w, -GRADIENT)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones((3, 1)), r"shape \(3, 1\)"),
        (1.0, r"shape \(\)"),
        (np.ones(3, complex), "real numbers"),
        (["a", "b", "c"], "real numbers"),
        ([1, None, 1], "real numbers"),
        ([1, [1, 2], 1], "not an array of numbers"),
        (np.ma.masked_equal([1.0, 2, 3], 2), "masked"),
        (scipy.sparse.csr_array(np.ones((1, 3))), "sparse"),
    ],
)
def test_a_bad_last_gradient_changes_nothing(bad, message):
    opt = ds.Adam([np.ones(3), np.ones(3)], average=ds.Polyak())
    before = everything(opt)
    with pytest.raises((TypeError, ValueError), match=f"gradient of parameter 1 .*{message}"):
        opt.step([np.ones(3), bad])
    assert everything(opt) == before


def test_gradients_must_have_the_structure_of_params():
    g = np.ones(2)
    by_name, by_place = ds.SGD({"a": g * 1, "b": g * 1}), ds.SGD((g * 1, g * 1))
    for opt, gradients, message in [
        (by_name, [g, g], "must be a dict"),
        (by_name, {"a": g, "c": g}, r"missing for \['b'\]"),
        (by_name, {"a": g, "b": g, "c": g}, r"no parameters \['c'\]"),
        (by_place, np.ones((2, 2)), "list or tuple"),
        (by_place, [g], "1 gradients for 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            opt.step(gradients)
    assert isinstance(by_place.averaged, tuple)
    with pytest.raises(ValueError, match="empty"):
        ds.SGD([])


@pytest.mark.parametrize("project", [None, ds.sets.L2Ball(0.5)])
def test_odd_but_valid_parameters(project, dtype, isa, tmp_path, rng):
    ones = np.ones(131, dtype)
    odd = [
        np.ones((0, 3), dtype),
        np.ones((), dtype),
        shifted(ones, 1),
        pickle.loads(pickle.dumps(ones)),
        np.lib.stride_tricks.as_strided(ones.copy(), (1, 131, 1), (-7, ones.itemsize, 12345)),
        np.lib.format.open_memmap(tmp_path / "w.npy", "w+", dtype, (131,)),
    ]
    plain = [np.array(array) for array in odd]
    gradients = [rng.standard_normal(array.shape).astype(dtype) for array in odd]
    for params in (odd, plain):
        opt = ds.Adam(params, average=ds.EMA(0.5), project=project, clip_norm=1, track=True)
        opt.step([shifted(gradient, 3) for gradient in gradients] if params is odd else gradients)
    for array, expected in zip(odd, plain, strict=True):
        assert_array_equal(array, expected)
    assert np.load(tmp_path / "w.npy").all()


def test_parameters_may_touch_but_not_overlap():
    flat = np.zeros(10)
    for params in ([flat, flat], [flat[:6], flat[5:]], [flat[2:3], flat[:0], flat]):
        with pytest.raises(ValueError, match="overlap"):
            ds.SGD(params)
    ds.SGD([flat[5:], flat[:5]], lr=1).step([np.ones(5), np.full(5, 2)])
    assert flat.tolist() == [-2] * 5 + [-1] * 5


def test_a_gradient_that_overlaps_a_parameter_acts_as_its_copy(rng):
    flat = rng.random(50_000)
    a, b = flat[1:20_001], flat[30_000:]
    expected = a - flat[:20_000], b - a
    ds.SGD([a, b], lr=1).step([flat[:20_000], a])
    assert_array_equal((a, b), expected)


def test_gradients_are_never_written(dtype, isa, rng):
    gradient = rng.standard_normal(1000, dtype)
    before = gradient.tobytes()
    keywords = {"weight_decay": 0.1, "clip_norm": 1, "clip_value": 0.01, "maximize": True}
    ds.SGD(np.ones(1000, dtype), momentum=0.9, nesterov=True, **keywords).step(gradient)
    assert gradient.tobytes() == before


def test_the_optimizer_holds_its_parameters_and_then_lets_go():
    w = np.zeros(1000)
    alive, opt = weakref.ref(w), ds.SGD(w, lr=1, project=ds.sets.L1Ball(1e9))
    del w
    gc.collect()
    opt.step(np.ones(1000))
    assert_array_equal(opt.params, -1)
    del opt
    assert alive() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "meddle",
    [
        lambda w: setattr(w, "shape", (3, 2)),
        lambda w: setattr(w, "dtype", np.int64),
        lambda w: w.setflags(write=False),
        lambda w: w.__setstate__(np.ones(2).__reduce__()[2]),
    ],
)
def test_a_parameter_changed_in_place_is_noticed(meddle):
    w = np.zeros((2, 3))
    opt = ds.Adam(w)
    meddle(w)
    with pytest.raises(ValueError, match="the parameter"):
        opt.step(np.ones((2, 3)))
    assert opt.steps == 0


def test_memory_under_a_parameter_cannot_be_resized_away():
    base = np.zeros(100)
    opt = ds.SGD(base[:50], lr=1)
    with pytest.raises(ValueError, match="cannot resize"):
        base.resize(10**6, refcheck=False)
    opt.step(np.ones(50))
    assert base.sum() == -50


def test_a_step_allocates_no_array():
    gradient = np.ones(1 << 20, np.float32)
    opt = ds.AdamW(gradient.copy(), clip_norm=1, average=ds.EMA(0.9), project=ds.sets.L1Ball())
    tracemalloc.start()
    opt.step(gradient)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096


@posix
@pytest.mark.memory
def test_a_step_does_not_raise_the_peak_memory():
    growth = run_python("""
        import resource
        gradient = np.ones(1 << 23, np.float32)
        opt = ds.AdamW(gradient.copy(), clip_norm=1, average=ds.EMA(0.9), track=True)
        opt.load_state_dict(state := opt.state_dict())  # Touches every page of the state.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        opt.step(gradient)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)
    """)
    assert float(growth) < 1.03


@pytest.mark.huge
def test_more_than_2_to_the_31_values():
    n = 2**31 + 1001
    w, gradient = np.zeros(n, np.float32), np.zeros(n, np.float32)
    places = [0, 2**31 - 1, 2**31, n - 1]
    gradient[places] = 2, 4, 5, 6
    opt = ds.SGD(w, lr=1, track=True)
    opt.step(gradient)
    assert w[places].tolist() == [-2, -4, -5, -6]
    assert opt.last_step.grad_norm == opt.last_step.step_norm == 9
