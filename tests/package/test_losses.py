"""Losses, against PyTorch, mpmath and the subgradient inequality."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import zero_one_loss

import downslope as ds
from downslope import losses
from support import torch

REFERENCES = {
    losses.Absolute(): lambda y, p: (p - y).abs(),
    losses.EpsilonInsensitive(0.25): lambda y, p: torch.relu((p - y).abs() - 0.25),
    losses.Quantile(0.75): lambda y, p: 0.75 * torch.relu(y - p) + 0.25 * torch.relu(p - y),
    losses.Huber(0.5): lambda y, p: torch.nn.functional.huber_loss(
        p, y, reduction="none", delta=0.5
    ),
    losses.Squared(): lambda y, p: (p - y) ** 2 / 2,
    losses.Hinge(): lambda y, p: torch.relu(1 - y * p),
    losses.SquaredHinge(): lambda y, p: torch.relu(1 - y * p) ** 2,
    losses.Logistic(): lambda y, p: -torch.nn.functional.logsigmoid(y * p),
}
every_loss = pytest.mark.parametrize("loss", REFERENCES, ids=repr)


def check_against(reference, loss, y, pred, weights):
    eps = float(np.finfo(pred.dtype).eps)
    tensor = torch.tensor(pred, dtype=torch.float64, requires_grad=True)
    shares = torch.tensor(np.ones(len(y)) if weights is None else weights, dtype=torch.float64)
    expected = (reference(torch.tensor(y), tensor) * shares).sum() / shares.sum()
    expected.backward()
    value, gradient = loss.value_and_gradient(y, pred, sample_weight=weights)
    assert value == pytest.approx(expected.item(), rel=16 * eps, abs=2 * eps)
    assert_allclose(gradient, tensor.grad, rtol=16 * eps, atol=8 * eps / len(y))
    assert gradient.dtype == pred.dtype
    assert loss.value(y, pred, sample_weight=weights) == value
    assert_array_equal(loss.gradient(y, pred, sample_weight=weights), gradient)


@every_loss
@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_autograd(loss, weighted, dtype, isa, rng):
    for n in [*range(1, 71), 50_001]:
        y, pred = rng.choice([-1.0, 1.0], n), 2 * rng.standard_normal(n, dtype)
        check_against(REFERENCES[loss], loss, y, pred, rng.random(n, dtype) if weighted else None)


@pytest.mark.parametrize("shape", [(5, 1), (1, 2), (70, 3), (3001, 10), (9, 70), (5, 5003)])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy_agrees_with_torch(shape, weighted, dtype, isa, rng):
    y, logits = rng.integers(shape[1], size=shape[0]), rng.standard_normal(shape, dtype)
    weights = rng.random(shape[0], dtype) if weighted else None

    def reference(labels, scores):
        return torch.nn.functional.cross_entropy(scores, labels, reduction="none")

    check_against(reference, losses.CrossEntropy(), y, logits, weights)


@every_loss
@pytest.mark.parametrize("y", [-1.0, 1.0])
def test_subdifferential_at_and_away_from_kinks(loss, y, dtype, isa):
    grid = np.arange(-3, 3.01, 0.25).astype(dtype)  # Holds every kink exactly.
    labels = np.full(len(grid), y)

    def f(points):
        return REFERENCES[loss](torch.tensor(labels), torch.tensor(points).double()).numpy()

    lower, upper = loss.subdifferential(labels, grid)
    exact, h = grid.astype(np.float64), 2.0**-24
    assert_allclose(lower, (f(exact) - f(exact - h)) / h, atol=1e-6)
    assert_allclose(upper, (f(exact + h) - f(exact)) / h, atol=1e-6)
    slope = loss.gradient(labels, grid) * len(grid)
    assert_allclose(slope, np.clip(0, lower, upper), atol=1e-6)
    for g in (lower, slope, upper):
        assert np.all(f(grid)[:, None] >= f(grid) + g * (grid[:, None] - grid) - 1e-5)
    assert_array_equal(
        loss.subdifferential(labels, grid, sample_weight=abs(labels) * 2)[0], 2 * lower
    )


def test_logistic_is_within_4_ulps_at_any_score(dtype, isa, rng):
    """This holds the accuracy of exp and log1p, which cross-entropy shares."""
    reach = 87 if dtype == np.float32 else 708
    scores = np.r_[rng.uniform(-reach, reach, 500), rng.uniform(-3, 3, 1500), 0, 1e-20]
    scores, loss = scores.astype(dtype), losses.Logistic()
    slopes = loss.subdifferential(np.ones(len(scores)), scores)[0]
    with mpmath.workprec(100):
        for score, slope in zip(scores, slopes, strict=True):
            e = mpmath.exp(-float(score))
            for got, exact in (
                (loss.value([1], score[None]), mpmath.log1p(e)),
                (-slope, e / (1 + e)),
            ):
                assert abs(float(got) - exact) <= 4 * float(np.spacing(dtype(float(exact))))
    value, gradient = loss.value_and_gradient([1, 1, 1], dtype([-3e30, 3e30, np.inf]))
    assert value == pytest.approx(1e30)
    assert_allclose(gradient, [-1 / 3, 0, 0])


def test_cross_entropy_at_extreme_scores(dtype, isa):
    loss = losses.CrossEntropy()
    gradient = loss.gradient([0], dtype([[-900, -901, -902]]))
    assert_allclose(gradient[0] + [1, 0, 0], [0.665, 0.245, 0.090], atol=5e-4)
    value, gradient = loss.value_and_gradient([0], dtype([[60, 0, -np.inf]]))
    assert_allclose([value, *gradient[0]], np.exp(-60) * np.array([1, -1, 1, 0]), rtol=1e-6)
    assert loss.value([1], dtype([[1e30, -1e30]])) == pytest.approx(2e30)


@every_loss
def test_nan_in_any_slot_shows_there_alone(loss, dtype, isa):
    for n in range(1, 71):
        for slot in range(n):
            where = np.arange(n) == slot
            pred = np.where(where, np.nan, 0.5).astype(dtype)
            value, gradient = loss.value_and_gradient(np.ones(n), pred)
            assert np.isnan(value)
            assert np.array_equal(np.isnan(gradient), where)
        assert np.array_equal(np.isnan(loss.subdifferential(np.ones(n), pred)), [where, where])


def test_nan_in_any_logit_shows_in_its_row_alone(dtype, isa):
    for classes in range(1, 71):
        logits = np.where(np.eye(classes + 1, classes), np.nan, 1).astype(dtype)
        value, gradient = losses.CrossEntropy().value_and_gradient([0] * (classes + 1), logits)
        assert np.isnan(value)
        assert np.isnan(gradient[:-1]).all()
        assert np.isfinite(gradient[-1]).all()


def test_an_example_of_weight_zero_counts_for_nothing():
    value, gradient = losses.Squared().value_and_gradient([0, 0], [2, np.nan], sample_weight=[3, 0])
    assert (value, gradient.tolist()) == (2, [2, 0])


def test_same_bits_at_every_thread_count(rng):
    y, scores = rng.integers(7, size=30_011), rng.standard_normal((30_011, 7), np.float32)
    results = set()
    for threads in (1, 2, 5):
        ds.set_num_threads(threads)
        results.add((losses.CrossEntropy().value(y, scores), losses.Huber().value(y, scores[:, 0])))
    assert len(results) == 1


def test_data_as_users_hold_it(rng):
    loss, (y, pred) = losses.Huber(), rng.standard_normal((2, 6, 3))
    weights = rng.random(6)
    expected = loss.gradient(y.ravel(), pred.ravel(), sample_weight=weights.repeat(3)).reshape(6, 3)
    same = pred.copy()
    for targets, scores, out in [
        (y.tolist(), pd.DataFrame(pred), None),
        (np.asfortranarray(y), pred.astype(">f8"), np.zeros((6, 3), order="F")),
        (y, same, same),
    ]:
        result = loss.gradient(targets, scores, out, sample_weight=pd.Series(weights))
        assert_array_equal(result, expected)
        assert out is None or result is out
    expected = losses.CrossEntropy().gradient([0, 1, 2, 0, 1, 2], pred)
    assert_array_equal(losses.CrossEntropy().gradient([0.0, 1, 2, 0, 1, 2], pred, pred), expected)


def test_zero_one(rng):
    y, scores, weights = rng.integers(4, size=99), rng.standard_normal((99, 4)), rng.random(99)
    loss = losses.ZeroOne()
    expected = zero_one_loss(y, scores.argmax(1), sample_weight=weights)
    assert loss.value(y, scores, sample_weight=weights) == pytest.approx(expected)
    assert loss.value([1, -1, 1, -1], [2, 2, 0, -3]) == 0.5


@pytest.mark.parametrize(
    ("loss", "y", "pred", "weights", "message"),
    [
        (losses.Hinge(), [0, 1], [1, 1], None, "labels of -1 or 1"),
        (losses.SquaredHinge(), [1, 2], [1, 1], None, "labels of -1 or 1"),
        (losses.Logistic(), [1, np.nan], [1, 1], None, "labels of -1 or 1"),
        (losses.Squared(), [[1], [1]], [1, 1], None, "shape"),
        (losses.Squared(), [], [], None, "no examples"),
        (losses.Squared(), ["a"], [1], None, "real numbers"),
        (losses.Squared(), [1, 1], [1, 1], [1], "sample_weight has shape"),
        (losses.Squared(), [1, 1], [1, 1], [2, -1], "not negative"),
        (losses.Squared(), [1, 1], [1, 1], [1, np.nan], "finite"),
        (losses.Squared(), [1, 1], [1, 1], [0, 0], "positive"),
        (losses.CrossEntropy(), [0, 2], np.ones((2, 2)), None, "class number 2"),
        (losses.CrossEntropy(), [0, -1], np.ones((2, 2)), None, "class number -1"),
        (losses.CrossEntropy(), [0, 0.5], np.ones((2, 2)), None, "whole"),
        (losses.CrossEntropy(), [0], np.ones((1, 0)), None, "0 classes"),
        (losses.CrossEntropy(), np.eye(2), np.ones((2, 2)), None, "one class number"),
    ],
)
def test_bad_input_leaves_out_alone(loss, y, pred, weights, message):
    out = np.full(np.shape(pred), 7.0)
    with pytest.raises((TypeError, ValueError), match=message):
        loss.gradient(y, pred, out, sample_weight=weights)
    assert np.all(out == 7)
