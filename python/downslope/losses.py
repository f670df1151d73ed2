"""Losses, with their gradients and subgradients.

`y` holds the targets and `pred` the predictions. A value is the mean over the examples, or with
`sample_weight` the weighted mean Σwᵢℓᵢ / Σwᵢ. Arithmetic is in float32 if `pred` is, and otherwise
in float64; sums are always in float64.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine import checks
from downslope._engine.checks import Array, number, set_fields
from downslope._engine.pickling import Stored

__all__ = [
    "Absolute",
    "CrossEntropy",
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Logistic",
    "Quantile",
    "Squared",
    "SquaredHinge",
    "ZeroOne",
]


class _Examples(NamedTuple):
    """Contiguous arrays, as the kernels read them."""

    y: Array
    pred: Array
    weights: Array | None

    def mean_factor(self) -> float:
        if self.y.size == 0:
            raise ValueError("there are no examples to take the mean of")
        if self.weights is None:
            return 1 / self.y.size
        total = float(self.weights.sum(dtype=np.float64))
        if not 0 < total < np.inf:
            raise ValueError(f"sample_weight must have a positive, finite sum, not {total}")
        return 1 / total


def _weights(sample_weight: ArrayLike | None, y: Array, pred: Array) -> Array | None:
    if sample_weight is None:
        return None
    weights = checks.real_array("sample_weight", sample_weight)
    if weights.shape not in (y.shape, y.shape[:1]):
        raise ValueError(f"sample_weight has shape {weights.shape}, but y has shape {y.shape}")
    if weights.size and not (weights.min() >= 0 and weights.max() < np.inf):
        raise ValueError("sample_weight must be finite and not negative")
    per_entry = np.broadcast_to(weights.T, y.shape[::-1]).T
    return checks.packed(per_entry, pred.dtype)


def _paired_examples(y: ArrayLike, pred: ArrayLike, sample_weight: ArrayLike | None) -> _Examples:
    targets, scores = checks.real_array("y", y), checks.real_array("pred", pred)
    if targets.shape != scores.shape:
        raise ValueError(f"y has shape {targets.shape}, but pred has shape {scores.shape}")
    scores = checks.packed(scores, checks.float_dtype(scores))
    targets = checks.packed(targets, scores.dtype)
    return _Examples(targets, scores, _weights(sample_weight, targets, scores))


def _class_examples(y: ArrayLike, pred: ArrayLike, sample_weight: ArrayLike | None) -> _Examples:
    labels, scores = checks.real_array("y", y), checks.real_array("pred", pred)
    if scores.ndim != 2 or labels.shape != scores.shape[:1]:
        raise ValueError(
            "pred must have shape (examples, classes) and y one class number for each example, "
            f"but their shapes are {scores.shape} and {labels.shape}"
        )
    if labels.dtype.kind == "f" and not np.all((labels == np.floor(labels)) & (abs(labels) < 2e9)):
        raise ValueError("y must hold whole class numbers")
    scores = checks.packed(scores, checks.float_dtype(scores))
    labels = checks.packed(labels, np.int64)
    return _Examples(labels, scores, _weights(sample_weight, labels, scores))


class _Loss(Stored):
    _examples = staticmethod(_paired_examples)

    def _evaluate(self, examples: _Examples, scale: float, gradient: Array | None) -> float:
        """Return the weighted sum of the losses, and write `scale` times its gradient."""
        raise NotImplementedError

    def value(
        self, y: ArrayLike, pred: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> float:
        """The mean loss.

        Args:
            y: The targets or labels.
            pred: The predictions.
            sample_weight: A weight for each example, or None.
        """
        examples = self._examples(y, pred, sample_weight)
        return examples.mean_factor() * self._evaluate(examples, 0.0, None)

    def gradient(
        self,
        y: ArrayLike,
        pred: ArrayLike,
        out: Array | None = None,
        *,
        sample_weight: ArrayLike | None = None,
    ) -> Array:
        """The gradient of the mean loss by `pred`; at a kink, the subgradient nearest to zero.

        Args:
            y: The targets or labels.
            pred: The predictions.
            out: An array for the gradient, or None for a new one.
            sample_weight: A weight for each example, or None.
        """
        return self.value_and_gradient(y, pred, out, sample_weight=sample_weight)[1]

    def value_and_gradient(
        self,
        y: ArrayLike,
        pred: ArrayLike,
        out: Array | None = None,
        *,
        sample_weight: ArrayLike | None = None,
    ) -> tuple[float, Array]:
        """The mean loss and its gradient, in one pass.

        Args:
            y: The targets or labels.
            pred: The predictions.
            out: An array for the gradient, or None for a new one.
            sample_weight: A weight for each example, or None.
        """
        examples = self._examples(y, pred, sample_weight)
        scale = examples.mean_factor()
        if out is None or not _can_write_directly(out, examples):
            gradient = np.empty_like(examples.pred)
        else:
            gradient = out
        value = scale * self._evaluate(examples, scale, gradient)
        if out is None or out is gradient:
            return value, gradient
        out[...] = gradient
        return value, out


def _can_write_directly(out: Array, examples: _Examples) -> bool:
    checks.output(out, examples.pred.shape)
    if not (out.flags.carray and out.dtype == examples.pred.dtype):
        return False
    inputs = (examples.y, examples.weights, None if out is examples.pred else examples.pred)
    return not any(np.may_share_memory(out, array) for array in inputs if array is not None)


@dataclass(frozen=True)
class _ScalarLoss(_Loss):
    _name: ClassVar[str]

    def _parameter(self) -> float:
        return 0.0

    def _evaluate(self, examples: _Examples, scale: float, gradient: Array | None) -> float:
        return _core.ScalarLoss(self._name, self._parameter()).evaluate(*examples, scale, gradient)

    def subdifferential(
        self, y: ArrayLike, pred: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """The least and greatest subgradient of each example's own loss, times its weight.

        Args:
            y: The targets or labels.
            pred: The predictions.
            sample_weight: A weight for each example, or None.
        """
        examples = self._examples(y, pred, sample_weight)
        lower, upper = np.empty_like(examples.pred), np.empty_like(examples.pred)
        _core.ScalarLoss(self._name, self._parameter()).subdifferential(*examples, lower, upper)
        return lower, upper


class Absolute(_ScalarLoss):
    """|r|, where r = pred - y.

    Examples:
        >>> ds.losses.Absolute().value_and_gradient([0, 0], [1, -3])
        (2.0, array([ 0.5, -0.5]))
    """

    _name = "epsilon_insensitive"


@dataclass(frozen=True)
class EpsilonInsensitive(_ScalarLoss):
    """max(|r| - epsilon, 0), where r = pred - y.

    Args:
        epsilon: The size of residual that costs nothing.

    Examples:
        >>> ds.losses.EpsilonInsensitive(2).value_and_gradient([0, 0], [1, -3])
        (0.5, array([ 0. , -0.5]))

    References:
        Vapnik, The Nature of Statistical Learning Theory, 1995.
    """

    epsilon: float = 0.1
    _name = "epsilon_insensitive"

    def __post_init__(self) -> None:
        set_fields(self, epsilon=number("epsilon", self.epsilon, at_least=0))

    def _parameter(self) -> float:
        return self.epsilon


@dataclass(frozen=True)
class Quantile(_ScalarLoss):
    """q·(y - pred) where pred < y, and (1 - q)·(pred - y) elsewhere: the pinball loss.

    Args:
        q: The quantile of y that the best prediction equals, between 0 and 1.

    Examples:
        >>> ds.losses.Quantile(0.75).value_and_gradient([0, 0], [1, -3])
        (1.25, array([ 0.125, -0.375]))

    References:
        Koenker and Bassett, Regression quantiles, 1978.
    """

    q: float = 0.5
    _name = "quantile"

    def __post_init__(self) -> None:
        set_fields(self, q=number("q", self.q, at_least=0, at_most=1))

    def _parameter(self) -> float:
        return self.q


@dataclass(frozen=True)
class Huber(_ScalarLoss):
    """½r² where |r| ≤ delta, and delta·(|r| - ½delta) elsewhere, where r = pred - y.

    Args:
        delta: The size of residual beyond which the loss is linear.

    Examples:
        >>> ds.losses.Huber(2).value_and_gradient([0, 0], [1, -3])
        (2.25, array([ 0.5, -1. ]))

    References:
        Huber, Robust estimation of a location parameter, 1964.
    """

    delta: float = 1.0
    _name = "huber"

    def __post_init__(self) -> None:
        set_fields(self, delta=number("delta", self.delta, above=0))

    def _parameter(self) -> float:
        return self.delta


class Squared(_ScalarLoss):
    """½r², where r = pred - y.

    Examples:
        >>> ds.losses.Squared().value_and_gradient([0, 0], [1, -3])
        (2.5, array([ 0.5, -1.5]))
    """

    _name = "squared"


class Hinge(_ScalarLoss):
    """max(1 - y·pred, 0), for labels ±1.

    Examples:
        >>> ds.losses.Hinge().value_and_gradient([1, -1], [2, 0.5])
        (0.75, array([0. , 0.5]))

    References:
        Cortes and Vapnik, Support-vector networks, 1995.
    """

    _name = "hinge"


class SquaredHinge(_ScalarLoss):
    """max(1 - y·pred, 0)², for labels ±1.

    Examples:
        >>> ds.losses.SquaredHinge().value_and_gradient([1, -1], [2, 0.5])
        (1.125, array([-0. ,  1.5]))
    """

    _name = "squared_hinge"


class Logistic(_ScalarLoss):
    """ln(1 + exp(-y·pred)), for labels ±1.

    Examples:
        >>> round(ds.losses.Logistic().value([1, -1], [0, 0]), 4)
        0.6931

    References:
        Cox, The regression analysis of binary sequences, 1958.
    """

    _name = "logistic"


@dataclass(frozen=True)
class CrossEntropy(_Loss):
    """ln Σₖ exp(pred[k]) - pred[y], for logits of shape (examples, classes) and class numbers y.

    Examples:
        >>> ds.losses.CrossEntropy().gradient([1], [[0, 0]])
        array([[ 0.5, -0.5]])
    """

    _examples = staticmethod(_class_examples)

    def _evaluate(self, examples: _Examples, scale: float, gradient: Array | None) -> float:
        return _core.cross_entropy(*examples, scale, gradient)


@dataclass(frozen=True)
class ZeroOne(Stored):
    """The error rate. It has a value and no gradient.

    With labels ±1, an example is wrong where y·pred ≤ 0. With scores of shape (examples, classes)
    and class numbers, it is wrong unless its own class has the one highest score.

    Examples:
        >>> ds.losses.ZeroOne().value([1, -1], [2, 0.5])
        0.5
    """

    def value(
        self, y: ArrayLike, pred: ArrayLike, *, sample_weight: ArrayLike | None = None
    ) -> float:
        """The share of examples that are wrong.

        Args:
            y: The targets or labels.
            pred: The predictions.
            sample_weight: A weight for each example, or None.
        """
        labels, scores = checks.real_array("y", y), checks.real_array("pred", pred)
        if scores.ndim == 2 and labels.ndim == 1:
            labels, scores = _class_margins(_class_examples(labels, scores, None))
        examples = _paired_examples(labels, scores, sample_weight)
        errors = _core.ScalarLoss("zero_one", 0.0).evaluate(*examples, 0.0, None)
        return examples.mean_factor() * errors


def _class_margins(examples: _Examples) -> tuple[Array, Array]:
    """The same question with labels of 1: by how much does each example's own class lead?"""
    classes = examples.pred.shape[1]
    own = examples.y[:, None] == np.arange(classes)
    if own.sum() != len(own):
        raise ValueError(f"a class number is out of range for {classes} classes")
    rivals = examples.pred.max(axis=1, where=~own, initial=-np.inf)
    return np.ones(len(own)), examples.pred[own] - rivals
