"""A chunk that touches few of a stream's columns is learned by a stream of only those.

The other columns wait. Each has the time up to which it has felt the penalty, and makes up for the
rest when a chunk next touches it, or when it is read.
"""

import dataclasses

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.penalty import Penalty
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.stream import Stream
from downslope.linear._solvers.trainer import MinibatchSettings, Trainer

_COLUMNS_PER_ENTRY = 2  # With fewer, visiting every column costs no more than the entries do.


def suits(stream: Stream, problem: Problem, settings: MinibatchSettings) -> bool:
    """Whether nothing but the penalty would reach the columns that the chunk does not touch."""
    data, penalty, trainer = problem.data, problem.penalty, stream.trainer
    return (
        data.is_sparse
        and _COLUMNS_PER_ENTRY * data.stored < data.columns
        and penalty.project is None
        and penalty.factors is None
        and trainer is not None
        and trainer.order == data.order
        and trainer.settings == settings
        and settings.average is False
        and stream.statistics is not None
        and stream.constraints == (None, problem.fit_intercept)
    )


class WideStream:
    """It changes the `stream` in place, which only `settled` makes whole again."""

    def __init__(self, stream: Stream, penalty: Penalty) -> None:
        assert stream.trainer is not None
        self.stream, self.penalty, self._trainer = stream, penalty, stream.trainer
        self._now, self._times = 0.0, np.zeros(penalty.shape[1])
        self._gradient_scale = 1.0  # By which the rule's state has yet to be scaled.
        self._penalty_value = penalty.value(self._trainer.coefficients)  # As they are stored.
        self.intercepts = np.zeros(0)

    def coefficients(self, columns: Array | slice = slice(None)) -> Array:
        """Of shape (outputs, columns), as they would be if they had not waited."""
        w, metric = (
            np.array(values[:, columns], order="F")
            for values in (self._trainer.coefficients, self._trainer.metric)
        )
        waited = np.repeat(self._now - self._times[columns], len(w))
        _core.feel_penalty(w, metric, waited, self.penalty.l1, self.penalty.l2)
        return w

    def settled(self) -> Stream:
        """A copy in which no column waits."""
        return self._part(np.arange(self.penalty.shape[1]))

    def _part(self, columns: Array) -> Stream:
        stream = self.stream
        assert stream.statistics is not None
        trainer = self._trainer.restricted(columns, self._gradient_scale)
        trainer.coefficients[...] = self.coefficients(columns)
        return dataclasses.replace(
            stream,
            statistics=stream.statistics.restricted(columns),
            trainer=trainer,
            measured=None if stream.measured is None else stream.measured[columns],
        )

    def learn(self, problem: Problem, settings: MinibatchSettings, seed: int) -> float | None:
        """Returns the objective, or None if the chunk needs the whole stream after all."""
        stream, kept = self.stream, self._trainer.centred
        if problem.weight_sum == 0:
            return None
        is_tuning = settings.lr is None and stream.has_doubled(problem)
        while True:
            assert stream.statistics is not None
            kept = stream.statistics.seen_columns() if is_tuning else kept
            data, columns = problem.data.compressed(kept=np.append(kept, self._trainer.centred))
            penalty = dataclasses.replace(problem.penalty, shape=(problem.outputs, data.columns))
            part, own = (
                self._part(columns),
                dataclasses.replace(problem, data=data, penalty=penalty),
            )
            trainer = part.trainer
            assert trainer is not None
            model, objective = part.learn(own, settings, trainer.model(own), False, seed)
            if part.trainer is not trainer:
                return None
            if is_tuning or part.tuned_at == stream.tuned_at:
                break
            is_tuning = True  # The rate depends on all the columns that have been seen.
        others = self._penalty_value - penalty.value(self._trainer.coefficients[:, columns])
        self._absorb(part, trainer, columns)
        self._penalty_value = others + penalty.value(trainer.coefficients)
        self.intercepts = data.unpack(model)[1].copy()
        return objective + max(others, 0.0)

    def _absorb(self, part: Stream, trainer: Trainer, columns: Array) -> None:
        stream = self.stream
        assert stream.statistics is not None
        assert part.statistics is not None
        self._gradient_scale *= trainer.gradient_scale
        self._now = self._times[columns] = self._now + trainer.penalty_time
        self._trainer.absorb(trainer, columns, self._gradient_scale)
        stream.statistics.absorb(part.statistics, columns)
        if stream.measured is not None and part.measured is not None:
            stream.measured[columns] = part.measured
        arrays = {name: vars(stream)[name] for name in ("statistics", "trainer", "measured")}
        vars(stream).update(vars(part) | arrays)
