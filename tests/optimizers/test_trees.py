"""Nested parameters, and gradients from JAX."""

import collections
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import everything

Layer = collections.namedtuple("Layer", "W b")


def nested(a, b, c, d):
    return {"layers": [Layer(a, b), (c,)], "none": {}, "scale": d}


def model(**keywords):
    return ds.Adam(nested(np.ones((2, 2)), np.ones(2), np.ones(3), np.ones(())), 0.1, **keywords)


GRADIENTS = [[[1, 2], [3, 4]], [1, -1], np.arange(3), 2.0]


def test_equal_to_a_flat_list(tmp_path):
    overrides = {"layers": {"l1": 0.1}, ("layers", 0): {"lr": 0.2}, ("layers", 0, 1): {"l1": 0}}
    by_index = {0: {"l1": 0.1, "lr": 0.2}, 1: {"lr": 0.2}, 2: {"l1": 0.1}}
    opt = model(overrides=overrides, clip_norm=1)
    flat = ds.Adam([np.ones(np.shape(g)) for g in GRADIENTS], 0.1, overrides=by_index, clip_norm=1)
    opt.step(nested(*GRADIENTS))
    flat.step(GRADIENTS)
    opt.step({"layers": [None, [GRADIENTS[2]]], "none": {}, "scale": None})
    flat.step([None, None, GRADIENTS[2], None])
    np.testing.assert_equal(opt.averaged, nested(*flat.params))
    assert_array_equal(opt.params["layers"][0].b, flat.params[1])

    opt.save(tmp_path / "saved")
    (loaded := model(overrides=overrides, clip_norm=1)).load(tmp_path / "saved")
    copies = [opt, loaded, pickle.loads(pickle.dumps(opt))]
    for copy in copies:
        copy.step(nested(*GRADIENTS))
    assert everything(copies[0]) == everything(copies[1]) == everything(copies[2])


def test_train_restores_the_best_nested_parameters():
    opt, scores = model(), iter([2, 1, 3, 3])
    rule = ds.stop.EarlyStopping(lambda _: next(scores), patience=2)
    result = ds.train(opt, lambda rows: (1.0, nested(*GRADIENTS)), 1, stop=rule)
    assert_allclose(result.x["layers"][0].W, 0.8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layers": [None]}, ValueError, "1 gradients for 2 parameters under 'layers'"),
        ({"layers": [{}, None]}, TypeError, r"under \('layers', 0\) must be a list or tuple"),
        ({"layers": [(None, [1]), None]}, ValueError, r"parameter \('layers', 0, 1\) has shape"),
        ({"none": {"x": 1}}, ValueError, r"no parameters \['x'\] under 'none'"),
    ],
)
def test_gradients_of_another_structure(change, error, message):
    before = everything(opt := model())
    with pytest.raises(error, match=message):
        opt.step(nested(*GRADIENTS) | change)
    assert everything(opt) == before


def test_structures_that_are_refused():
    (loop := [np.ones(1)]).append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        ds.SGD(loop)
    with pytest.raises(ValueError, match="also the path"):
        ds.SGD({("a", "b"): np.ones(1), "a": {"b": np.ones(1)}})
    with pytest.raises(TypeError, match=r"parameter \('a', 'b'\) is a list"):
        ds.SGD({"a": {"b": [1.0, 2.0]}})


def test_gradients_from_jax_are_read_in_place(rng):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    params = {"layer": Layer(rng.random((3, 2), np.float32), np.zeros(2, np.float32))}
    grad = jax.grad(lambda p: ((p["layer"].W + p["layer"].b - 2) ** 4).sum())
    expected, transform = jax.tree.map(jax.numpy.array, params), optax.adam(0.1)
    opt, state = ds.Adam(params, 0.1), transform.init(expected)
    for _ in range(5):
        opt.step(gradients := grad(opt.params))
        updates, state = transform.update(grad(expected), state)
        expected = optax.apply_updates(expected, updates)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), params, expected)
    read = ds._engine.gradients.convert(opt._parameters[0], gradients["layer"].W)
    assert read.ctypes.data == gradients["layer"].W.unsafe_buffer_pointer()
