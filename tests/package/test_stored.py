"""What users stored with any release opens whole, and goes on. See also test_checkpoints.py."""

import functools
import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds
import stored_samples

DATA = Path(__file__).parents[1] / "data"
SAMPLES = {name: (make, use) for name, make, use in stored_samples.samples()}


@functools.cache
def stored(file):
    return pickle.loads(gzip.decompress((DATA / file).read_bytes()))


# The samples name NumPy 2's modules, which NumPy 1.26 can read too.
EVERY_STORED = [(f.name, name) for f in sorted(DATA.glob("samples-*")) for name in stored(f.name)]


def assert_same(actual, expected, tolerance):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert np.array_equal(actual, expected)


def skip_without_torch(name):
    if name.startswith("torch"):
        pytest.importorskip("torch")


@pytest.mark.parametrize(("file", "name"), EVERY_STORED)
def test_a_sample_goes_on_as_it_did_in_its_release(file, name):
    skip_without_torch(name)
    data, expected = stored(file)[name]
    use = SAMPLES[name][1]
    # Some parameters are float32, and instruction sets round differently.
    assert_same(use(pickle.loads(data)), expected, 1e-6)
    assert_same(use(pickle.loads(pickle.dumps(pickle.loads(data)))), expected, 1e-6)


@pytest.mark.parametrize(("file", "name"), [s for s in EVERY_STORED if "stream" in s[1]])
def test_a_stored_stream_keeps_learning(file, name):
    model = pickle.loads(stored(file)[name][0])
    chunks, before = model.n_iter_, model.history_.fun[-3:].mean()
    stored_samples.feed(model)
    # Some have converged, and jitter.
    assert model.history_.fun[-3:].mean() < 1.5 * before
    for _ in range(9):
        stored_samples.feed(model)
    assert model.history_.fun[-3:].mean() < (before if before > 0.01 else 1.1 * before)
    assert model.n_iter_ == chunks + 30


@pytest.mark.parametrize("solver", stored_samples.SOLVERS)
def test_a_stored_model_starts_warm(solver):
    model = pickle.loads(stored("samples-1.pickle.gz")[f"LinearRegressor {solver}"][0])
    reached = model.history_.fun[-1]
    assert model.fit(stored_samples.X, stored_samples.Y).history_.fun[0] <= reached * (1 + 1e-9)


def test_a_checkpoint_of_format_2_opens():
    (opt := stored_samples.lean_optimizer(None, steps=0)).load(DATA / "format-2.npz")
    arrays = opt.state_dict()["parameters"]["W"]["arrays"]
    gradient = np.resize([1, -2, 1e-3], (41, 100))
    assert opt.steps == 2
    assert_allclose(arrays["exp_avg"], 0.19 * gradient, rtol=0.25)
    assert_allclose(arrays["exp_avg_sq"], 0.001999 * gradient**2, rtol=0.25)
    assert_allclose(arrays["master_float32"], 1 - 2e-4 * np.sign(gradient), atol=1e-5)
    assert_allclose(opt.params["z"], 1 - 2e-4 * np.array([1, 1j, -1]), atol=1e-6)


def test_a_checkpoint_of_format_3_opens():
    (opt := stored_samples.spiked_optimizer(None, steps=0)).load(DATA / "format-3.npz")
    arrays, gradient = opt.state_dict()["parameters"][0]["arrays"], stored_samples.spiked_gradient()
    # The widest levels are the powers of two.
    assert abs(np.log2(arrays["exp_avg"] / (0.1 * gradient))).max() < 1
    assert abs(np.log2(arrays["exp_avg_sq"] / (1e-3 * gradient**2))).max() < 1


def test_the_objects_of_the_first_sample():
    objects = pickle.loads((DATA / "objects-1.pickle").read_bytes())
    result = objects["result"]  # Of x·x, subject to x₀ + x₁ = 1.
    assert (result.status, len(result.history["fun"])) == (ds.Status.CONVERGED, result.nit + 1)
    assert_allclose(
        [*result.x, *result.multipliers[0], result.kkt.feasibility], [0.5, 0.5, -1, 0], atol=1e-7
    )
    X = np.array([[0.0, 1], [1, 0], [2, 2], [3, 1]])
    y, stream = X @ [2, -1] + 5, objects["stream"]
    assert objects["classifier"].predict(X).tolist() == ["low", "high", "high", "high"]
    before = stream.score(X, y)
    assert stream.partial_fit(X, y).score(X, y) > before > 0.5
    assert stream.n_iter_ == 11


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("downslope") or "._" not in f"{module}.{name}"
        return super().find_class(module, name)


@pytest.mark.parametrize("name", SAMPLES)
def test_new_pickles_name_nothing_private_and_lose_nothing(name):
    skip_without_torch(name)
    make, use = SAMPLES[name]
    original = make()
    copy = PublicOnly(io.BytesIO(pickle.dumps(original))).load()
    assert_same(use(copy), use(original), 0)
    if "stream" in name:
        assert stored_samples.feed(copy) == stored_samples.feed(original)


@pytest.mark.parametrize(
    "name", ["result", "running monitor", "stream at a given rate", "plateau", "torch Adam"]
)
def test_a_pickle_of_a_newer_format_is_refused(name, monkeypatch):
    skip_without_torch(name)
    sample = SAMPLES[name][0]()
    with monkeypatch.context() as future:
        future.setattr(ds._engine.pickling, "FORMAT", 99)
        data = pickle.dumps(sample)
    with pytest.raises(ValueError, match=r"format 99.*upgrade downslope"):
        pickle.loads(data)


def test_a_monitor_counts_its_time_on_from_where_it_was_stored(monkeypatch):
    monitor = ds.Monitor(ds.stop.TimeLimit(1000))
    monitor.update(1.0)
    data = [pickle.dumps(monitor), stored("samples-1.pickle.gz")["running monitor"][0]]
    monkeypatch.setattr("time.perf_counter", lambda: 1e9)  # Another process has another clock.
    for resumed in map(pickle.loads, data):
        assert not resumed.update(0.5, np.zeros(3))
        assert 0 <= resumed.history.time[-1] < 100
