"""The losses, as solvers see them. Their formulas are in cpp/kernels/losses.h and cpp/linear."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.moments import TINY


def alone(local: Any) -> Any:
    return local


class Observations(NamedTuple):
    """All that a problem knows of each row, apart from its features."""

    y: Array  # Targets, with a column for each if there are several; labels ±1; or class numbers.
    weights: Array  # They add up to 1.
    offsets: Array | None = None  # Of shape (rows, outputs). They are added to the scores.
    total: Callable[[Any], Any] = alone  # Adds up an array over the ranks that share the rows.

    def mean(self, values: Array) -> Any:
        """A number, or one for each column of `values`."""
        if values.ndim == 1:
            return float(self.total(_core.dot(self.weights, values)))
        return self.total(np.einsum("i,ik->k", self.weights, values))


@dataclass(frozen=True)
class Loss:
    """A loss of one score. This base serves those of a margin, which have no units."""

    kernel: str
    max_curvature: float  # Its largest second derivative. Infinite if it has none.
    max_slope: float = 1.0
    parameter: float = 0.0
    # Whether it is zero for a row that is fitted well enough, which then leaves the problem.
    has_margin: bool = False

    couples_outputs: ClassVar[bool] = False
    has_dual_step: ClassVar[bool] = True
    # Whether a constant added to the targets is undone by the same constant in the scores.
    is_shift_invariant: ClassVar[bool] = False

    @property
    def is_smooth(self) -> bool:
        return self.max_curvature < math.inf

    @property
    def is_quadratic(self) -> bool:
        return self.kernel == "squared"

    @property
    def is_convex(self) -> bool:
        return True

    @property
    def one_against_the_rest(self) -> "Loss":
        """The loss of one output, while the others are fixed."""
        return self

    def check_targets(self, y: Array) -> None:
        """Raise ValueError for a target outside the domain."""

    def prediction(self, scores: Array) -> Array:
        return scores

    def magnitudes(self, seen: Observations) -> Array | None:
        """The values that give the loss its units, if it has any."""
        return None

    def null_intercepts(self, seen: Observations) -> Any:
        """A good start for a model without coefficients, unless the loss is shift-invariant."""
        return 0.0

    def score_scale(self, target_size: float) -> float:
        """The size of the scores that a model has to produce."""
        return 1.0

    def typical_curvature(self, target_size: float) -> float:
        """The curvature, as a step of the size of the scores feels it."""
        return min(self.max_curvature, self.max_slope / self.score_scale(target_size))

    @property
    def has_dispersion(self) -> bool:
        """Whether the variance of y has a factor that the data must tell."""
        return False

    def information(self, seen: Observations, scores: Array, curvatures: Array) -> Array:
        """What the curvatures are expected to be, at these scores."""
        return curvatures

    def hessian_diagonal(self, slopes: Array, curvatures: Array | None) -> Array:
        assert curvatures is not None
        return curvatures

    def other_outputs(self, scores: Array) -> Iterator[Array | None]:
        """For each output in turn, the offset that the others give to `one_against_the_rest`.

        `scores` has a row for each output, which the caller may change when its turn has come.
        """
        return iter([None] * len(scores))

    def balance(self, seen: Observations, duals: Array) -> Array:
        """Nearby dual variables with a mean of zero, as an intercept demands.

        Those of the heavier sign shrink, which keeps each within the domain of the conjugate.
        """
        if (mean := seen.mean(duals)) == 0:
            return duals
        heavier = np.maximum(duals, 0) if mean > 0 else np.minimum(duals, 0)
        return _core.combine(1, duals, -min(mean / seen.mean(heavier), 1), heavier)


class ResidualLoss(Loss):
    """A loss of score - target."""

    is_shift_invariant = True

    def magnitudes(self, seen: Observations) -> Array:
        return seen.y if seen.offsets is None else seen.y - seen.offsets.reshape(seen.y.shape)

    def score_scale(self, target_size: float) -> float:
        return target_size

    @property
    def has_dispersion(self) -> bool:
        return True

    def information(self, seen: Observations, scores: Array, curvatures: Array) -> Array:
        return np.broadcast_to(seen.mean(curvatures), curvatures.shape)


class TweedieLoss(Loss):
    """Half the deviance of a Tweedie distribution, whose mean is the exponential of the score."""

    has_dual_step = False

    @classmethod
    def of_power(cls, power: float) -> "TweedieLoss":
        return cls("tweedie", math.inf, math.inf, power)

    @property
    def is_smooth(self) -> bool:
        return True

    @property
    def is_convex(self) -> bool:
        return 1 <= self.parameter <= 2

    def check_targets(self, y: Array) -> None:
        power, least = self.parameter, y.min(initial=math.inf)
        if (power > 0 and least < 0) or (power >= 2 and least == 0):
            name = {1: "Poisson loss", 2: "gamma loss"}.get(
                power, f"Tweedie loss with power={power:g}"
            )  # type: ignore[call-overload]
            raise ValueError(
                f"y contains {least:g}, which is out of the valid range of the {name}: "
                f"each target must be {'above' if power >= 2 else 'at least'} 0"
            )

    def prediction(self, scores: Array) -> Array:
        return np.asarray(np.exp(scores))

    def magnitudes(self, seen: Observations) -> Array:
        return seen.y

    @property
    def has_dispersion(self) -> bool:
        return self.parameter != 1

    def information(self, seen: Observations, scores: Array, curvatures: Array) -> Array:
        return np.asarray(np.exp((2 - self.parameter) * scores))

    def null_intercepts(self, seen: Observations) -> Any:
        """These make the mean prediction equal to the mean target."""
        offsets = (
            np.zeros(seen.y.shape) if seen.offsets is None else seen.offsets.reshape(seen.y.shape)
        )
        level = seen.mean(offsets)
        logarithm = np.log(np.divide(seen.mean(seen.y), seen.mean(np.exp(offsets - level))))
        return np.where(np.isfinite(logarithm), logarithm, 0) - level

    def typical_curvature(self, target_size: float) -> float:
        return float(np.clip(np.power(target_size, 2 - self.parameter), TINY, 1 / TINY))


class SoftmaxLoss(Loss):
    """The cross-entropy of one score for each class."""

    couples_outputs = True

    @property
    def one_against_the_rest(self) -> Loss:
        return LOGISTIC

    def hessian_diagonal(self, slopes: Array, curvatures: Array | None) -> Array:
        size = np.abs(slopes)
        size *= 1 - size
        return np.asarray(np.maximum(size, 0, out=size))

    def other_outputs(self, scores: Array) -> Iterator[Array | None]:
        # Sums from both ends, since a difference from the whole sum would cancel.
        top = scores.max(axis=0)
        later, earlier = np.cumsum(np.exp(scores[:0:-1] - top), axis=0)[::-1], 0.0
        for k, own in enumerate(scores):
            yield -top - np.log(earlier + (later[k] if k < len(later) else 0) + TINY)
            earlier += np.exp(own - top)

    def balance(self, seen: Observations, duals: Array) -> Array:
        """Blends each row's probabilities with one distribution, as little as will do."""
        labels, rows = seen.y.astype(np.int64), np.arange(len(seen.y))
        shares = seen.total(np.bincount(labels, seen.weights, duals.shape[1]))
        if not shares.all():  # A class without weight can have no probability: the label gets it.
            duals = duals * (shares > 0)
            duals[rows, labels] -= duals.sum(axis=1)
        excess = seen.mean(duals)
        surplus = np.maximum(excess, 0)
        blend = float(np.max(surplus / np.maximum(shares + surplus, TINY)))
        blended = (1 - blend) * duals
        blended += blend * shares - (1 - blend) * excess
        blended[rows, labels] -= blend
        return np.asarray(blended)


LOGISTIC = Loss("logistic", 0.25)
SOFTMAX = SoftmaxLoss("softmax", 0.5)
HINGE = Loss("hinge", math.inf, has_margin=True)
SQUARED_HINGE = Loss("squared_hinge", 2, math.inf, has_margin=True)
MODIFIED_HUBER = Loss("modified_huber", 2, 4, has_margin=True)
SQUARED = ResidualLoss("squared", 1, math.inf)


def log_loss(classes: int) -> Loss:
    return SOFTMAX if classes > 2 else LOGISTIC


def huber(epsilon: float) -> Loss:
    return ResidualLoss("huber", 1, epsilon, epsilon)


def epsilon_insensitive(epsilon: float) -> Loss:
    return ResidualLoss("epsilon_insensitive", math.inf, 1, epsilon)


def squared_epsilon_insensitive(epsilon: float) -> Loss:
    return ResidualLoss("squared_epsilon_insensitive", 2, math.inf, epsilon)


def quantile(level: float) -> Loss:
    return ResidualLoss("quantile", math.inf, 1, level)
