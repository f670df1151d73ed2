"""Pickles from the first release still open. test_checkpoints.py has the optimizers."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds

X = np.array([[0.0, 1], [1, 0], [2, 2], [3, 1]])
Y = X @ [2, -1] + 5


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "data/objects-1.pickle").read_bytes())


def test_a_result(stored):
    result = stored["result"]  # Of x·x, subject to x₀ + x₁ = 1.
    assert (result.status, len(result.history["fun"])) == (ds.Status.CONVERGED, result.nit + 1)
    assert_allclose(
        [*result.x, *result.multipliers[0], result.kkt.feasibility], [0.5, 0.5, -1, 0], atol=1e-7
    )


def test_estimators_predict_and_go_on(stored):
    assert stored["classifier"].predict(X).tolist() == ["low", "high", "high", "high"]
    stream = stored["stream"]
    before = stream.score(X, Y)
    assert stream.partial_fit(X, Y).score(X, Y) > before > 0.5
    assert stream.n_iter_ == 11
