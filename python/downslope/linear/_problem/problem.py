"""The problem that a solver is given."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.linear._problem.data import Data
from downslope.linear._problem.losses import Loss, Observations, alone
from downslope.linear._problem.moments import TINY, Moments, winsorized
from downslope.linear._problem.penalty import Penalty

# Where a model can fit the data exactly, no error is small beside the objective. It is then judged
# against this share of the loss at scores that are off by their own size.
_EXACT_FIT = 1e-8
_SCORE_ROUNDING = 1e-15  # A few units in the last place.
# Targets that differ by less than this share of their mean may differ by rounding alone.
_CONSTANT_TARGETS = 1e-8
_LARGEST_LEVERAGE = 1e30  # A row of no weight may lie any distance out.


@dataclass
class Problem:
    """Minimize Σ weightᵢ·loss(yᵢ, xᵢ·w + b + offsetᵢ) + penalty(w)."""

    data: Data
    loss: Loss
    penalty: Penalty
    seen: Observations
    fit_intercept: bool
    weight_sum: float  # What the weights added up to as the caller gave them.
    weighted_rows: int  # Those with a weight, on all ranks.

    def __post_init__(self) -> None:
        self.outputs = self.penalty.shape[0]
        self.size = self.outputs * (self.data.columns + 1)
        self.weights, self.total, self.mean = self.seen.weights, self.seen.total, self.seen.mean
        self.gram: Any = None  # See `Gram.of`.
        self.is_distributed = self.total is not alone

    @property
    def is_split(self) -> bool:
        """Whether it is several problems that share only their features."""
        return self.outputs > 1 and not (self.loss.couples_outputs or self.penalty.couples_outputs)

    # Related problems

    def with_penalty(self, penalty: Penalty) -> "Problem":
        """Keeps all that has been measured of the data."""
        other = object.__new__(Problem)
        other.__dict__.update(vars(self), penalty=penalty)
        for name in ("bounds", "features"):
            vars(other).pop(name, None)
        if parts := vars(other).pop("binary_parts", None):
            other.binary_parts = [
                part.with_penalty(penalty.of_output(k)) for k, part in enumerate(parts)
            ]
        return other

    def on_rows(self, shares: Array) -> "Problem":
        """The weights are multiplied by these shares, so that a subset of rows needs no copy."""
        weights = self.weights * shares
        share, count = self.total(np.array([weights.sum(), np.count_nonzero(weights)])).tolist()
        seen = self.seen._replace(weights=weights / (share or 1))
        return dataclasses.replace(
            self, seen=seen, weight_sum=self.weight_sum * share, weighted_rows=int(count)
        )

    def binary_part(self, k: int) -> "Problem":
        """An output as a problem of its own: one target, or one class against the rest."""
        y, offsets = self.seen.y, self.seen.offsets
        seen = self.seen._replace(
            y=y[:, k].copy() if y.ndim == 2 else np.where(y == k, 1.0, -1.0),
            offsets=None if offsets is None else offsets[:, [k]].copy(),
        )
        loss, penalty = self.loss.one_against_the_rest, self.penalty.of_output(k)
        return dataclasses.replace(self, loss=loss, penalty=penalty, seen=seen)

    @lazy
    def binary_parts(self) -> list["Problem"]:
        return [self.binary_part(k) for k in range(self.outputs)]

    @property
    def parts(self) -> list[tuple[slice, "Problem"]]:
        """The independent problems in this one, each with the outputs that belong to it."""
        if not self.is_split:
            return [(slice(None), self)]
        return [(slice(k, k + 1), part) for k, part in enumerate(self.binary_parts)]

    # The objective

    @lazy
    def targets(self) -> _core.Targets:
        return _core.Targets(self.loss.kernel, self.loss.parameter, self.outputs, *self.seen[:3])

    @lazy
    def term(self) -> _core.DataTerm:
        """The data term, for passes over the rows."""
        return _core.DataTerm(self.data.in_place, self.targets)

    @lazy
    def term_by_row(self) -> _core.DataTerm:
        """The same, for steps on single rows."""
        return _core.DataTerm(self.data.by_row, self.targets)

    def objective(self, model: Array, slopes: Array | None = None) -> float:
        """Also writes each row's slopes, if given room for them."""
        loss = self.total(self.term.loss(model, slopes=slopes))
        return float(loss) + self.penalty.value(self.data.unpack(model)[0])

    def scores(self, model: Array) -> Array:
        """Of shape (rows, outputs), with the offsets."""
        w, b = self.data.unpack(model)
        scores = self.data.scores(w, b) if w.any() else np.tile(b, (self.data.rows, 1))
        return scores if self.seen.offsets is None else scores + self.seen.offsets

    def losses_at(self, scores: Array) -> tuple[list[float], Array]:
        """The data term of each of the `parts`, and the slopes. It does not read the features."""
        if self.loss.couples_outputs:
            labels, slopes = self.seen.y.astype(np.int64), np.empty(scores.shape)
            scores = np.ascontiguousarray(scores)
            _core.cross_entropy(labels, scores, None, 1, slopes)
            return [
                float(self.total(_core.cross_entropy(labels, scores, self.weights, 1, None)))
            ], slopes
        slopes, unused = np.empty(scores.shape, order="F"), np.empty(self.data.rows)
        parts = self.binary_parts if self.outputs > 1 else [self]
        losses = [
            float(self.total(part.targets.evaluate(np.ascontiguousarray(own), out, unused)))
            for part, own, out in zip(parts, scores.T, slopes.T, strict=True)
        ]
        return losses if self.is_split else [sum(losses)], slopes

    def conjugates(self, duals: Array) -> float:
        """The weighted sum of the loss's conjugates, on this rank."""
        if self.outputs == 1 or self.loss.couples_outputs:
            return self.targets.conjugates(duals)
        parts = zip(self.binary_parts, duals.T, strict=True)
        return sum(part.conjugates(np.ascontiguousarray(own)) for part, own in parts)

    def correlations(self, slopes: Array) -> Array:
        """The gradient of the data term in the coefficients, where the loss has these slopes."""
        return np.asarray(self.total(self.data.correlations(slopes * self.weights[:, None])))

    @lazy
    def loss_scale(self) -> float:
        """The loss at scores that are off by their own size."""
        return self.typical_curvature * self.score_scale**2

    def error_unit(self, objective: float) -> float:
        """What `tol` is a share of.

        A regression's objective above `loss_scale` is mostly a constant, which far targets cause.
        """
        capped = objective if self.magnitudes is None else min(objective, self.loss_scale)
        return max(capped, _EXACT_FIT * self.loss_scale, TINY)

    def error(self, excess: float, objective: float) -> float:
        """A distance from the optimum in units of `error_unit`, less what no model could help."""
        return max(excess - self._score_noise, 0.0) / self.error_unit(objective)

    @lazy
    def _score_noise(self) -> float:
        """A loss with kinks feels the rounding of a large intercept in full."""
        if self.loss.is_smooth:
            return 0.0
        return _SCORE_ROUNDING * float(np.max(np.abs(self.target_mean)))

    def first_model(self) -> Array:
        model = np.zeros(self.size)
        if self.fit_intercept:
            is_known = self.loss.is_shift_invariant
            model[-self.outputs :] = (
                self.target_mean if is_known else self.loss.null_intercepts(self.seen)
            )
        return model

    @lazy
    def bounds(self) -> tuple[Array, Array]:
        """The box on a whole model."""
        (lower, upper), free = self.penalty.box, np.full(self.outputs, math.inf)
        return self.data.pack(lower, -free), self.data.pack(upper, free)

    # The scales of the targets

    @lazy
    def target_mean(self) -> Any:
        """As far as the intercept can take it up."""
        can_shift = self.loss.is_shift_invariant and self.fit_intercept
        return self.mean(self.magnitudes) if can_shift else 0.0

    @lazy
    def magnitudes(self) -> Any:
        """Those of the loss. If its slope is bounded, far ones count as if they were nearer."""
        values = self.loss.magnitudes(self.seen)
        if values is None or self.loss.max_slope == math.inf:
            return values
        return winsorized(values, self.weights, self.total)

    @lazy
    def target_size(self) -> float:
        """The targets' mean distance from `target_mean`."""
        if self.magnitudes is None:
            return 1.0
        sizes = self.mean(np.abs(self.magnitudes - self.target_mean))
        if isinstance(sizes, float):
            return max(sizes, _CONSTANT_TARGETS * abs(self.target_mean)) or 1.0
        return (
            float(np.mean(np.maximum(sizes, _CONSTANT_TARGETS * np.abs(self.target_mean)))) or 1.0
        )

    @property
    def score_scale(self) -> float:
        return self.loss.score_scale(self.target_size)

    @property
    def typical_curvature(self) -> float:
        return self.loss.typical_curvature(self.target_size)

    # The scales of the features

    @lazy
    def stored(self) -> float:
        """The entries of X, on all ranks."""
        return float(self.total(float(self.data.stored)))

    @lazy
    def all_rows(self) -> float:
        """On all ranks, with or without a weight."""
        return float(self.total(float(self.data.rows)))

    @lazy
    def moments(self) -> Moments:
        # Sums about one of the rows keep their digits when a feature's mean dwarfs its spread.
        data = self.data
        shift = self.total(data.first_row()) / self.total(float(data.rows > 0))
        sums = self.total(data.in_place.moments(self.weights, shift).sum(axis=0))
        return Moments.from_sums(sums, shift)

    @lazy
    def spread(self) -> Array:
        """Each feature's mean square, about its mean if the intercept can take that up."""
        _, mean, variance = self.moments
        return variance if self.fit_intercept else variance + mean**2

    @property
    def means(self) -> Array:
        """The features' means, as far as the intercept can take them up."""
        return self.moments.mean if self.fit_intercept else np.zeros(self.data.columns)

    @property
    def units(self) -> Array:
        """What to divide each feature by, for a spread of 1. It is 1 for a constant one."""
        return np.asarray(np.sqrt(np.where(self.spread > 0, self.spread, 1)))

    @lazy
    def centre(self) -> tuple[Array, Array]:
        """See `Moments.centre`. Without an intercept, no feature is centred."""
        if not self.fit_intercept:
            return np.zeros(self.data.columns), np.zeros(0, np.int64)
        return self.moments.centre()

    @lazy
    def features(self) -> tuple[Any, ...]:
        """As the second-order kernels take them."""
        return self.fit_intercept, *self.centre, self.means, self.spread, self.penalty.ridge

    @lazy
    def leverage(self) -> Array:
        """Each row's squared norm in standard units. Rare features and outliers raise it."""
        squares = self.spread + self.penalty.ridge / self.typical_curvature
        norms = self.data.in_place.row_norms(
            1 / np.where(squares > TINY, squares, math.inf), self.means
        )
        return np.fmin(norms, _LARGEST_LEVERAGE)

    def share_measurements(self, other: "Problem") -> None:
        """Give a problem on the same rows and weights what has been measured of the features."""
        known = vars(self).keys() & {
            "moments",
            "spread",
            "centre",
            "leverage",
            "stored",
            "all_rows",
        }
        vars(other).update({name: vars(self)[name] for name in known})
