"""Running, weighted moments of the features and targets of a stream."""

from dataclasses import dataclass

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._task import Columns, Task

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
    shift: Array | None = None  # With `sums`: see `Columns.from_sums`.
    sums: Array | None = None

    @classmethod
    def of_fit(cls, task: Task) -> "Statistics":
        """What a fit has measured anyway. If that is not the features, it counts as no rows."""
        self, rows = cls(task.mass / task.weighted_rows), task.weighted_rows
        known = vars(task).keys()  # Measuring more could be a collective, after Ctrl-C on one rank.
        measured = "columns" in known and ("score_scale" in known or not task.is_distributed)
        if measured and task.data.columns <= _MOST_KEPT_COLUMNS:
            self.rows, self.mass = rows, rows
            self.shift, self.sums = task.columns.mean, rows * task.columns.sums()
            self.target_sum, self.deviation_sum = rows * task.target_mean, rows * task.score_scale
        return self

    def add(self, task: Task) -> None:
        mass = task.mass / self.unit_weight
        if self.sums is None or self.shift is None:
            self.shift, self.sums = task.data.first_row(), np.zeros((3, task.data.columns))
        task.data.matrix.add_moments(mass * task.weights, self.shift, self.sums)
        self.rows, self.mass = self.rows + task.weighted_rows, self.mass + mass
        self.target_sum += mass * task.target_mean
        self.deviation_sum += mass * task.mean(np.abs(task.y - self.target_sum / self.mass))

    @property
    def mean_weight(self) -> float:
        return self.mass / self.rows if self.rows else 1.0

    @property
    def score_scale(self) -> float:
        """As `Task.score_scale` for a regression. One row has no spread, so its size serves."""
        return (self.deviation_sum or abs(self.target_sum)) / self.mass or 1.0

    def columns(self, which: Array | slice = slice(None)) -> Columns:
        assert self.sums is not None
        assert self.shift is not None
        return Columns.from_sums(self.sums[:, which] / self.mass, self.shift[which])
