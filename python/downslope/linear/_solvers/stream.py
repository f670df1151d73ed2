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
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.statistics import Statistics
from downslope.linear._solvers.trainer import (
    ROWS_TO_CENTRE,
    MinibatchSettings,
    Trainer,
    diverged,
    units_for,
)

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
_COMMON = 0.5  # A feature in this share of the rows has a say in the rate.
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
    def after_fit(cls, problem: Problem, checksum: int) -> "Stream":
        return cls(Statistics.of_fit(problem), checksum=checksum, mass_before=problem.weighted_rows)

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
        self,
        problem: Problem,
        settings: MinibatchSettings,
        last: Array | None,
        assigned: bool,
        seed: int,
    ) -> tuple[Array, float]:
        """The model after one epoch over the chunk, and its objective there.

        `last` is the estimator's model, and `assigned` says that it is not the one that we left.
        """
        if problem.weight_sum == 0:
            self.has_begun = True
            return np.zeros(problem.size) if last is None else last, math.nan
        try:
            trainer = self._step(problem, settings, last, assigned, seed)
            if not math.isfinite(objective := problem.objective(model := trainer.model(problem))):
                raise diverged("auto" if settings.lr is None else settings.lr)
        except BaseException:
            self._drop_trainer()  # The estimator keeps its model, which the next chunk starts from.
            raise
        self.has_begun = True
        return model, objective

    def _step(
        self,
        problem: Problem,
        settings: MinibatchSettings,
        last: Array | None,
        assigned: bool,
        seed: int,
    ) -> Trainer:
        last = self._forget_what_is_void(problem, last, assigned)
        statistics = self.statistics = self.statistics or Statistics(
            problem.weight_sum / problem.weighted_rows
        )
        earlier_weight = statistics.mean_weight
        statistics.add(problem)
        problem.target_size = statistics.target_size
        vars(problem).pop("loss_scale", None)
        trainer = self._trainer_for(problem, settings, last, assigned)
        if statistics.mean_weight != earlier_weight:
            trainer.scale_gradients(problem, earlier_weight / statistics.mean_weight, None)

        rows, mass = np.flatnonzero(problem.weights), problem.weight_sum / statistics.unit_weight
        weight = mass / len(rows) / statistics.mean_weight
        self.mass_since += mass
        if settings.lr is None:
            self._adapt(problem, trainer, statistics, weight)
        steps = trainer.rows_seen / min(settings.batch_size, len(rows))
        factor = 1 if settings.rule == "adagrad" else (1 + steps / _STEPS_AT_FULL_RATE) ** -0.5
        factor *= self.mass_since / (self.mass_before + self.mass_since)
        _core.shuffle(rows, seed + trainer.rows_seen)
        trainer.epoch(problem, rows, factor * min(1, weight / _SLIGHT_WEIGHT), weight)
        return trainer

    def _drop_trainer(self) -> None:
        self.trainer, self.tuned_at, self.top, self.measured = None, 0, 0.0, None
        self.mass_before, self.mass_since = self.mass_before + self.mass_since, 0.0

    def _forget_what_is_void(
        self, problem: Problem, last: Array | None, assigned: bool
    ) -> Array | None:
        """Returns the model to go on from, or None to start afresh."""
        known, mass = self.statistics, self.mass_before + self.mass_since
        outweighed = known is not None and (
            problem.weight_sum / known.unit_weight
            > _OVERWHELMING * max(mass, problem.weighted_rows * known.mean_weight)
        )
        if last is None or outweighed:
            self._drop_trainer()
            self.statistics, self.mass_before = None, 0.0
            is_better = last is not None and problem.objective(last) < problem.objective(
                problem.first_model()
            )
            return last if is_better else None
        if assigned and self.trainer is None:
            self.mass_before = _ASSUMED_ROWS * (known.mean_weight if known else 1)
        return last if assigned or mass else None  # Chunks of no weight have taught it nothing.

    def _trainer_for(
        self, problem: Problem, settings: MinibatchSettings, last: Array | None, assigned: bool
    ) -> Trainer:
        """Only the rule, and whether its rate is automatic, give its state another meaning."""
        trainer, constraints = self.trainer, (problem.penalty.project, problem.fit_intercept)
        if trainer and (trainer.settings.rule, trainer.settings.lr is None) != (
            settings.rule,
            settings.lr is None,
        ):
            self._drop_trainer()
        if self.trainer is None or trainer is None or last is None:
            trainer = self.trainer = Trainer(
                settings, problem, problem.first_model() if last is None else last
            )
            if self.mass_before and settings.lr is None:  # That of one row, among a batch.
                slope = problem.typical_curvature * problem.score_scale
                trainer.expect_gradients(slope / min(settings.batch_size, problem.weighted_rows))
        elif (
            assigned
            or settings.average != trainer.settings.average
            or self.constraints not in ((), constraints)
        ):
            if not problem.fit_intercept:
                trainer.centre_on(problem, *problem.centre)
            trainer.move_to(problem, last)
        trainer.take_order(problem)
        trainer.settings, self.constraints = settings, constraints
        return trainer

    def has_doubled(self, problem: Problem) -> bool:
        """With this chunk, since the rate was last chosen."""
        assert self.trainer is not None
        return self.trainer.rows_seen + problem.weighted_rows >= 2 * self.tuned_at or not self.top

    def _adapt(
        self, problem: Problem, trainer: Trainer, statistics: Statistics, weight: float
    ) -> None:
        """Follow the features' scales and centres, and choose the rate for them."""
        if self.measured is None:
            self.measured = np.zeros(problem.data.columns, bool)
        rows, enough = trainer.rows_seen + problem.weighted_rows, statistics.rows >= ROWS_TO_CENTRE
        grown = self._follow_growth(problem, trainer, statistics, self.measured)
        if (self.has_doubled(problem) or grown) and (enough or statistics.rows >= rows):
            columns = statistics.moments()
            if enough and problem.fit_intercept:
                trainer.centre_on(problem, *columns.centre())
            squares = columns.entry_squares(trainer.means)
            trainer.set_units(problem, seen := np.flatnonzero(squares), units_for(squares[seen]))
            self.measured[seen] = True
            self.top, self.tuned_at = trainer.top_eigenvalue(problem), rows
            self.trace = float(columns.presence[seen].sum()) + problem.fit_intercept
        if self.top:
            trainer.choose_rate(problem, self.top, self.trace, weight)

    @staticmethod
    def _follow_growth(
        problem: Problem, trainer: Trainer, statistics: Statistics, measured: Array
    ) -> bool:
        """Look at the chunk's own features. Returns whether a common one has outgrown its unit."""
        touched = problem.data.touched_columns()
        columns = statistics.moments(touched)
        squares = columns.entry_squares(trainer.means[touched])
        ratios = units_for(squares) / trainer.units[touched]
        new, grown = (squares > 0) & ~measured[touched], measured[touched] & (ratios < 1 / _GROWTH)
        which, ratios = touched[grown], ratios[grown]
        if len(which):
            trainer.scale_gradients(problem, ratios, which)
            if _shrinking_pays(problem, trainer, ratios**2, which):
                trainer.scale_coefficients(problem, ratios**2, which)
        trainer.set_units(problem, touched[new | grown], units_for(squares[new | grown]))
        measured[touched[new]] = True
        return bool(np.any(columns.presence[grown] > _COMMON))


def _shrinking_pays(problem: Problem, trainer: Trainer, factors: Array, columns: Array) -> bool:
    model = trainer.model(problem, averaged=False)
    before = problem.term.loss(model)
    coefficients, intercepts = problem.data.unpack(model)
    change = coefficients[:, columns] * (factors - 1)
    coefficients[:, columns] *= factors
    intercepts -= change @ trainer.means[columns]
    gross = problem.typical_curvature * (_GROSS_ERROR * problem.score_scale) ** 2 / 2
    return not before - problem.term.loss(model) <= gross


def _writable(data: dict[str, Any]) -> dict[str, Any]:
    return {k: np.array(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
