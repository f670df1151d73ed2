"""The problem that a solver is given."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.sets import BuiltInSet, ConvexSet, is_box
from downslope.linear._data import Data
from downslope.sets import Box

SMALL = 2**18  # Stored entries, below which exactness costs nothing and threads gain nothing.


class Loss(NamedTuple):
    kernel: str
    curvature: float  # Its largest second derivative. Infinite if it has kinks.
    parameter: float = 0.0
    steepest: float = 1.0  # Its largest slope.


class Columns(NamedTuple):
    """Weighted moments of each feature."""

    presence: Array  # The share of the rows in which it is not zero.
    mean: Array
    variance: Array

    @classmethod
    def from_sums(cls, sums: Array, shift: Array) -> "Columns":
        """From Σ weight · (1, v, v²) over the entries that are not zero, with v = x - shift."""
        presence, linear, square = sums
        presence = np.where(presence > 1 - 1e-11, 1, presence)
        offset = linear - shift * (1 - presence)
        mean = shift + offset
        variance = square - offset * (2 * linear - offset * presence) + (1 - presence) * mean**2
        return cls(presence, mean, np.maximum(variance, 0))

    def sums(self) -> Array:
        """The inverse of `from_sums`, with the mean as the shift."""
        absent = 1 - self.presence
        return np.array([self.presence, absent * self.mean, self.variance - absent * self.mean**2])

    def entry_squares(self, means: Array) -> Array:
        """The mean square of each feature's entries where it has any, less these means."""
        squares = self.variance + (self.mean - means) ** 2
        return np.asarray(squares / np.maximum(self.presence, 1e-300))

    def centre(self) -> tuple[Array, Array]:
        """The means to subtract, and the features that have one.

        A mean matters when it exceeds the deviation. Such a feature is in over half of the rows,
        so centring it costs a sparse matrix little.
        """
        centred = self.mean**2 > self.variance
        return np.where(centred, self.mean, 0), np.flatnonzero(centred)


class Solver(Protocol):
    model: Array  # The best so far.
    objective: float
    gap: float  # NaN where there is none.
    done: bool
    converged: bool

    @property
    def duals(self) -> Array | None:
        """The loss's slopes, for a warm start."""

    def advance(self) -> None:
        """One epoch, or one outer iteration."""


def _alone(local: Any) -> Any:
    return local


@dataclass
class Task:
    """Minimize Σ weightᵢ·loss(yᵢ, xᵢ·w + b) + l1·‖w‖₁ + ½·l2·‖w‖² over w in `project`."""

    data: Data
    loss: Loss
    y: Array  # Targets, labels ±1, or with several outputs, class numbers.
    weights: Array  # They add up to 1.
    outputs: int
    is_regression: bool
    l1: float
    l2: float
    fit_intercept: bool
    project: ConvexSet | None
    mass: float  # What they added up to as the caller gave them.
    weighted_rows: int  # Those with a weight, on all ranks.
    total: Callable[[Any], Any] = _alone  # Adds up an array over the ranks that share the rows.
    serial: bool = False  # Set when other tasks keep the other threads busy.

    def __post_init__(self) -> None:
        self.size = self.outputs * (self.data.columns + 1)
        self.is_softmax = self.loss.kernel == "softmax"
        self.is_distributed = self.total is not _alone
        self.term = self.weighted(self.weights)

    def weighted(self, weights: Array) -> _core.DataTerm:
        kernel, _, parameter, _ = self.loss
        return _core.DataTerm(self.data.matrix, kernel, parameter, self.outputs, self.y, weights)

    def against_the_rest(self, k: int, serial: bool) -> "Task":
        part = dataclasses.replace(
            self, y=np.where(self.y == k, 1.0, -1.0), outputs=1, serial=serial
        )
        vars(part).update({name: value for name, value in vars(self).items() if name == "columns"})
        return part

    def mean(self, values: Array) -> float:
        return float(self.total(_core.dot(self.weights, values)))

    @cached_property
    def columns(self) -> Columns:
        # Sums about one of the rows keep their digits when a feature's mean dwarfs its spread.
        data = self.data
        shift = self.total(data.first_row()) / self.total(float(data.rows > 0))
        sums = self.total(data.matrix.moments(self.weights, shift).sum(axis=0))
        return Columns.from_sums(sums, shift)

    @cached_property
    def spread(self) -> Array:
        """Each feature's mean square, about its mean if the intercept can take that up."""
        _, mean, variance = self.columns
        return variance if self.fit_intercept else variance + mean**2

    @cached_property
    def centre(self) -> tuple[Array, Array]:
        """See `Columns.centre`. Without an intercept, no feature is centred."""
        if not self.fit_intercept:
            return np.zeros(self.data.columns), np.zeros(0, np.int64)
        return self.columns.centre()

    @cached_property
    def leverage(self) -> Array:
        """Each row's squared norm in standard units. Rare features and outliers raise it."""
        means = self.columns.mean if self.fit_intercept else np.zeros(self.data.columns)
        squares = self.spread + self.l2 / self.stiffness
        norms = self.data.matrix.row_norms(1 / np.where(squares > 1e-300, squares, math.inf), means)
        return np.fmin(norms, 1e30)  # A row of no weight may lie any distance out.

    @cached_property
    def score_scale(self) -> float:
        """The size of the scores that the model has to produce."""
        if not self.is_regression:
            return 1.0
        return self.mean(np.abs(self.y - self.target_mean)) or 1.0

    @cached_property
    def target_mean(self) -> float:
        """As far as the intercept can take it up."""
        return self.mean(self.y) if self.is_regression and self.fit_intercept else 0.0

    @property
    def stiffness(self) -> float:
        """The loss's curvature, as a step of the size of the scores feels it."""
        if self.loss.steepest < math.inf:
            return min(self.loss.curvature, self.loss.steepest / self.score_scale)
        return self.loss.curvature

    @cached_property
    def set_shape(self) -> tuple[int, ...]:
        """How the set sees the coefficients. One output is a vector, if that fits."""
        flat, whole = (self.data.columns,), (self.outputs, self.data.columns)
        if self.outputs == 1 and isinstance(self.project, BuiltInSet):
            try:
                self.project._fit(np.empty(flat))
            except ValueError:
                return whole
        return flat if self.outputs == 1 else whole

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The box on a whole model. Infinite for the intercepts, and without a box."""
        box = self.project if isinstance(self.project, Box) else Box(-math.inf, math.inf)
        box._fit(np.empty(self.set_shape))
        shape, free = (self.outputs, self.data.columns), np.full(self.outputs, math.inf)
        lower, upper = np.broadcast_to(box.lower, shape), np.broadcast_to(box.upper, shape)
        return self.data.pack(lower, -free), self.data.pack(upper, free)

    @property
    def is_separable(self) -> bool:
        return self.project is None or is_box(self.project)

    def first_model(self) -> Array:
        model = np.zeros(self.size)
        model[-1] = self.target_mean
        return model

    def penalty(self, model: Array) -> float:
        w = model[: -self.outputs]
        return self.l2 / 2 * _core.dot(w, w) + (self.l1 * _core.l1_norm(w) if self.l1 else 0)

    def objective(self, model: Array, slopes: Array | None = None) -> float:
        """Also writes each row's slopes, if given room for them."""
        loss = self.term.run(_core.Link.loss, model, slopes=slopes, serial=self.serial)
        return float(self.total(loss)) + self.penalty(model)

    def allowance(self, objective: float, tol: float) -> float:
        """`tol` as an absolute error. The floor serves data that a model can fit exactly."""
        return tol * max(objective, 1e-8 * self.stiffness * self.score_scale**2)
