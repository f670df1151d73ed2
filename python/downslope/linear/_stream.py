"""`partial_fit`: all that lasts from one chunk of a stream to the next.

A stream minimizes one objective over all its rows, so nothing is taken from a chunk alone. Weights
count against the mean weight so far, and the features' units and centres come from their running
moments. A model that the stream did not produce stands for the rows that did: at an automatic
rate, steps shrink to the share of the weight that the stream has added.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._statistics import Statistics
from downslope.linear._task import Task
from downslope.linear._trainer import ROWS_TO_CENTRE, Plan, Trainer, diverged, units_for

# A model of unknown origin stands for this many rows. A good one then survives a small chunk, and
# a bad one delays learning by about as many rows.
_ASSUMED_ROWS = 100
# A feature whose entries have grown by this factor gets a new unit at once. Smaller changes wait
# until the stream has doubled.
_GROWTH = 2.0
# Its coefficient was fitted on the old scale, maybe to noise. It shrinks, as in Ross, Mineiro and
# Langford (2013), if that saves the loss of scores that are off by this many times their size.
_GROSS_ERROR = 3.0
# An adaptive rule takes a full step however small the gradient, so below this share of the mean
# weight the rate falls with a chunk's weight too.
_SLIGHT_WEIGHT = 1e-2
# A chunk that outweighs all before it by this factor, in all and by row, starts the stream anew.
_OVERWHELMING = 1e3
# The rate of a rule other than AdaGrad falls as 1/√t once it has taken about this many steps.
_STEPS_AT_FULL_RATE = 100


@dataclasses.dataclass
class Stream:
    statistics: Statistics | None = None
    trainer: Trainer | None = None
    checksum: int | None = None  # Of the model as it was last handed out.
    has_begun: bool = False
    mass_before: float = 0.0  # The weight that the model stood for when the trainer began.
    mass_since: float = 0.0
    tuned_at: int = 0  # The trainer's rows at that time.
    top: float = 0.0  # The largest eigenvalue, and the trace, of the scaled rows' second moments.
    trace: float = 0.0
    measured: Array | None = None  # Whether each feature's unit comes from data.
    constraints: tuple[Any, ...] = ()  # The set and `fit_intercept` that the trainer has kept to.

    @classmethod
    def after_fit(cls, task: Task, checksum: int) -> "Stream":
        return cls(Statistics.of_fit(task), checksum=checksum, mass_before=task.weighted_rows)

    def to_data(self) -> dict[str, Any]:
        statistics = self.statistics and dict(vars(self.statistics))
        trainer = self.trainer and self.trainer.to_data()
        return vars(self) | {"statistics": statistics, "trainer": trainer}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Stream":
        statistics = data["statistics"] and Statistics(**_writable(data["statistics"]))
        trainer = data["trainer"] and Trainer.from_data(data["trainer"])
        return cls(**_writable(data | {"statistics": statistics, "trainer": trainer}))

    @classmethod
    def from_format_1(cls, old: Any, tuned_at: int, checksum: int) -> "Stream":
        """Such a stream kept no moments, so they start with the next chunk. All else goes on."""
        data = {name.lstrip("_"): value for name, value in vars(old).items()}
        iterate, average, _, metric, *state = data["arrays"]
        data |= {"iterate": iterate, "average": average, "metric": metric, "state": state}
        trainer = Trainer.from_data(data | {"plan": vars(old.plan)})
        measured = trainer.units != 1
        return cls(None, trainer, checksum, True, 0, trainer.rows_seen, tuned_at, measured=measured)

    def learn(
        self, task: Task, plan: Plan, last: Array | None, assigned: bool, seed: int
    ) -> tuple[Array, float]:
        """The model after one epoch over the chunk, and its objective there.

        `last` is the estimator's model, and `assigned` says that it is not the one that we left.
        """
        if task.mass == 0:
            self.has_begun = True
            return np.zeros(task.size) if last is None else last, math.nan
        try:
            trainer = self._step(task, plan, last, assigned, seed)
            if not math.isfinite(objective := task.objective(model := trainer.model(task))):
                raise diverged("auto" if plan.lr is None else plan.lr)
        except BaseException:
            self._drop_trainer()  # The estimator keeps its model, which the next chunk starts from.
            raise
        self.has_begun = True
        return model, objective

    def _step(
        self, task: Task, plan: Plan, last: Array | None, assigned: bool, seed: int
    ) -> Trainer:
        last = self._forget_what_is_void(task, last, assigned)
        statistics = self.statistics = self.statistics or Statistics(task.mass / task.weighted_rows)
        earlier_weight = statistics.mean_weight
        statistics.add(task)
        if task.is_regression:
            task.score_scale = statistics.score_scale
        trainer = self._trainer_for(task, plan, last, assigned)
        if statistics.mean_weight != earlier_weight:
            trainer.scale_gradients(task, earlier_weight / statistics.mean_weight, None)

        rows, mass = np.flatnonzero(task.weights), task.mass / statistics.unit_weight
        weight = mass / len(rows) / statistics.mean_weight
        self.mass_since += mass
        if plan.lr is None:
            self._adapt(task, trainer, statistics, weight)
        steps = trainer.rows_seen / min(plan.batch_size, len(rows))
        factor = 1 if plan.rule == "adagrad" else (1 + steps / _STEPS_AT_FULL_RATE) ** -0.5
        factor *= self.mass_since / (self.mass_before + self.mass_since)
        _core.shuffle(rows, seed + trainer.rows_seen)
        trainer.epoch(task, rows, factor * min(1, weight / _SLIGHT_WEIGHT), weight)
        return trainer

    def _drop_trainer(self) -> None:
        self.trainer, self.tuned_at, self.top, self.measured = None, 0, 0.0, None
        self.mass_before, self.mass_since = self.mass_before + self.mass_since, 0.0

    def _forget_what_is_void(self, task: Task, last: Array | None, assigned: bool) -> Array | None:
        """Returns the model to go on from, or None to start afresh."""
        known, mass = self.statistics, self.mass_before + self.mass_since
        outweighed = known is not None and (
            task.mass / known.unit_weight
            > _OVERWHELMING * max(mass, task.weighted_rows * known.mean_weight)
        )
        if last is None or outweighed:
            self._drop_trainer()
            self.statistics, self.mass_before = None, 0.0
            is_better = last is not None and task.objective(last) < task.objective(
                task.first_model()
            )
            return last if is_better else None
        if assigned and self.trainer is None:
            self.mass_before = _ASSUMED_ROWS * (known.mean_weight if known else 1)
        return last if assigned or mass else None  # Chunks of no weight have taught it nothing.

    def _trainer_for(self, task: Task, plan: Plan, last: Array | None, assigned: bool) -> Trainer:
        """Only the rule, and whether its rate is automatic, give its state another meaning."""
        trainer, constraints = self.trainer, (task.project, task.fit_intercept)
        if trainer and (trainer.plan.rule, trainer.plan.lr is None) != (plan.rule, plan.lr is None):
            self._drop_trainer()
        if self.trainer is None or trainer is None or last is None:
            trainer = self.trainer = Trainer(
                plan, task, task.first_model() if last is None else last
            )
        elif (
            assigned
            or plan.average != trainer.plan.average
            or self.constraints not in ((), constraints)
        ):
            if not task.fit_intercept:
                trainer.centre_on(task, *task.centre)
            trainer.move_to(task, last)
        trainer.take_order(task)
        trainer.plan, self.constraints = plan, constraints
        return trainer

    def _adapt(self, task: Task, trainer: Trainer, statistics: Statistics, weight: float) -> None:
        """Follow the features' scales and centres, and choose the rate for them."""
        if self.measured is None:
            self.measured = np.zeros(task.data.columns, bool)
        rows, enough = trainer.rows_seen + task.weighted_rows, statistics.rows >= ROWS_TO_CENTRE
        grown = self._follow_growth(task, trainer, statistics, self.measured)
        doubled = rows >= 2 * self.tuned_at or not self.top
        if (doubled or grown) and (enough or statistics.rows >= rows):
            columns = statistics.columns()
            if enough and task.fit_intercept:
                trainer.centre_on(task, *columns.centre())
            squares = columns.entry_squares(trainer.means)
            trainer.set_units(task, seen := np.flatnonzero(squares), units_for(squares[seen]))
            self.measured[seen] = True
            self.top, self.tuned_at = trainer.top_eigenvalue(task), rows
            self.trace = float(columns.presence[seen].sum()) + task.fit_intercept
        if self.top:
            trainer.choose_rate(task, self.top, self.trace, weight)

    @staticmethod
    def _follow_growth(
        task: Task, trainer: Trainer, statistics: Statistics, measured: Array
    ) -> bool:
        """Look at the chunk's own features. Returns whether a common one has outgrown its unit."""
        data = task.data
        X: Any = data.X
        few = data.is_sparse and data.stored < data.columns
        touched = np.unique(X.indices) if few else np.arange(data.columns)
        columns = statistics.columns(touched)
        squares = columns.entry_squares(trainer.means[touched])
        ratios = units_for(squares) / trainer.units[touched]
        new, grown = (squares > 0) & ~measured[touched], measured[touched] & (ratios < 1 / _GROWTH)
        which, ratios = touched[grown], ratios[grown]
        if len(which):
            trainer.scale_gradients(task, ratios, which)
            if _shrinking_pays(task, trainer, ratios**2, which):
                trainer.scale_coefficients(task, ratios**2, which)
        trainer.set_units(task, touched[new | grown], units_for(squares[new | grown]))
        measured[touched[new]] = True
        return bool(np.any(columns.presence[grown] > 0.5))


def _shrinking_pays(task: Task, trainer: Trainer, factors: Array, columns: Array) -> bool:
    model = trainer.model(task, averaged=False)
    before = task.term.run(_core.Link.loss, model)
    coefficients, intercepts = task.data.unpack(model)
    change = coefficients[:, columns] * (factors - 1)
    coefficients[:, columns] *= factors
    intercepts -= change @ trainer.means[columns]
    gross = task.stiffness * (_GROSS_ERROR * task.score_scale) ** 2 / 2
    return not before - task.term.run(_core.Link.loss, model) <= gross


def _writable(data: dict[str, Any]) -> dict[str, Any]:
    return {k: np.array(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
