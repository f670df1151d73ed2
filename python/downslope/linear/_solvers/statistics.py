"""Running, weighted moments of the features and targets of a stream."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.moments import Moments
from downslope.linear._problem.problem import Problem

# A fitted model keeps the moments of up to this many features. For wider ones, which are sparse
# and whose entries a few rows measure well, they would make it five times as large.
_MOST_KEPT_COLUMNS = 2**16


@dataclass
class Statistics:
    """Plain data. Weights are in units of `unit_weight`, so that the sums stay in range."""

    unit_weight: float
    rows: int = 0
    mass: float = 0.0
    target_sum: float = 0.0
    deviation_sum: float = 0.0  # Of |y - the mean at that time|.
    shift: Array | None = None  # With `sums`: see `Moments.from_sums`.
    sums: Array | None = None

    @classmethod
    def of_fit(cls, problem: Problem) -> "Statistics":
        """What a fit has measured anyway. If that is not the features, it counts as no rows."""
        self, rows = cls(problem.weight_sum / problem.weighted_rows), problem.weighted_rows
        known = vars(
            problem
        ).keys()  # Measuring more could be a collective, after Ctrl-C on one rank.
        measured = "moments" in known and ("target_size" in known or not problem.is_distributed)
        if measured and problem.seen.y.ndim == 1 and problem.data.columns <= _MOST_KEPT_COLUMNS:
            self.rows, self.mass = rows, rows
            self.shift, self.sums = problem.moments.mean, rows * problem.moments.sums()
            self.target_sum, self.deviation_sum = (
                rows * problem.target_mean,
                rows * problem.target_size,
            )
        return self

    def add(self, problem: Problem) -> None:
        mass = problem.weight_sum / self.unit_weight
        if self.sums is None or self.shift is None:
            self.shift, self.sums = problem.data.first_row(), np.zeros((3, problem.data.columns))
        problem.data.by_row.add_moments(mass * problem.weights, self.shift, self.sums)
        self.rows, self.mass = self.rows + problem.weighted_rows, self.mass + mass
        self.target_sum += mass * problem.target_mean
        if (values := problem.loss.magnitudes(problem.seen)) is not None:
            self.deviation_sum += mass * problem.mean(np.abs(values - self.target_sum / self.mass))

    def column_values(self) -> list[Array]:
        """Views whose last axis runs over the columns. The first row is 0 where none was seen."""
        assert self.sums is not None
        assert self.shift is not None
        return [self.sums, self.shift[None]]

    def with_columns(self, count: int) -> "Statistics":
        """A copy whose `column_values` are to be set."""
        return dataclasses.replace(self, shift=np.empty(count), sums=np.empty((3, count)))

    @property
    def mean_weight(self) -> float:
        return self.mass / self.rows if self.rows else 1.0

    @property
    def target_size(self) -> float:
        """As `Problem.target_size`. One row has no spread, so its size serves."""
        return (self.deviation_sum or abs(self.target_sum)) / self.mass or 1.0

    def moments(self, which: Array | slice = slice(None)) -> Moments:
        assert self.sums is not None
        assert self.shift is not None
        return Moments.from_sums(self.sums[:, which] / self.mass, self.shift[which])
