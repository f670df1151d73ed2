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
from downslope.linear._solvers.trainer import MinibatchSettings

_COLUMNS_PER_ENTRY = 2  # With fewer, visiting every column costs no more than the entries do.
_PRESENCE = -4  # Of the states: the first of the statistics' four values.


def suits(stream: Stream, problem: Problem, settings: MinibatchSettings) -> bool:
    """Whether nothing but the penalty would reach the columns that the chunk does not touch."""
    data, penalty, trainer = problem.data, problem.penalty, stream.trainer
    return (
        data.is_sparse
        and _COLUMNS_PER_ENTRY * data.stored < data.columns
        and penalty.is_uniform
        and trainer is not None
        and trainer.order == data.order
        and trainer.settings == settings
        and settings.average is False
        and stream.statistics is not None
        and stream.constraints == (None, problem.fit_intercept)
    )


def _column_values(stream: Stream) -> list[tuple[Array, int]]:
    """As `Trainer.column_values`, for the whole stream. The statistics come last."""
    assert stream.trainer is not None
    assert stream.statistics is not None
    measured = [] if stream.measured is None else [stream.measured[None]]
    others = [*measured, *stream.statistics.column_values()]
    return [*stream.trainer.column_values(), *((values, 0) for values in others)]


def _with_columns(stream: Stream, count: int) -> Stream:
    assert stream.trainer is not None
    assert stream.statistics is not None
    return dataclasses.replace(
        stream,
        statistics=stream.statistics.with_columns(count),
        trainer=stream.trainer.with_columns(count),
        measured=None if stream.measured is None else np.empty(count, bool),
    )


def _put(table: Array, rows: Array, values: Array) -> None:
    """As one record a row, which NumPy copies several times as fast."""
    record = np.dtype((np.void, table.strides[0]))
    table.view(record)[rows, 0] = np.ascontiguousarray(values).view(record)[:, 0]


class WideStream:
    """Its `stream` has no columns. Their values lie in two tables, with a row for each.

    So a column costs three cache misses, and not one for each of a dozen arrays.
    """

    def __init__(self, stream: Stream, penalty: Penalty) -> None:
        assert stream.trainer is not None
        self.stream, self.penalty = _with_columns(stream, 0), penalty
        self._centred, self._now, self.intercepts = stream.trainer.centred, 0.0, np.zeros(0)
        self._gradient_scale = 1.0  # By which the rule's state has yet to be scaled.
        self._penalty_value = penalty.value(stream.trainer.coefficients)  # As they are stored.
        self._models, self._states = self._rows_of(stream)

    def _rows_of(self, part: Stream) -> tuple[Array, Array]:
        """The coefficients, their metric and their time; and all else."""
        scale = self._gradient_scale
        w, metric, *others = (
            values / scale**degree if degree else values for values, degree in _column_values(part)
        )
        model = [w, metric, np.broadcast_to(self._now, (1, w.shape[1]))]
        tables = [np.empty((w.shape[1], sum(map(len, own)))) for own in (model, others)]
        for own, table in zip((model, others), tables, strict=True):
            np.concatenate(own, out=table.T)
        return tables[0], tables[1]

    def _caught_up(self, models: Array) -> Array:
        outputs = self.penalty.shape[0]
        w, metric = models[:, :outputs].copy(), models[:, outputs:-1].copy()
        waited = np.repeat(self._now - models[:, -1], outputs)
        _core.feel_penalty(w, metric, waited, *self.penalty.flow())
        return w.T

    def coefficients(self, columns: Array | None = None) -> Array:
        """Of shape (outputs, columns), as they would be if they had not waited."""
        return self._caught_up(self._models if columns is None else self._models.take(columns, 0))

    def settled(self) -> Stream:
        """A copy with all the columns, of which none waits."""
        return self._part(self._models, self._states, self._centred)

    def _part(self, models: Array, states: Array, centred: Array) -> Stream:
        part, first = _with_columns(self.stream, len(models)), 0
        assert part.trainer is not None
        (w, _), (metric, _), *others = _column_values(part)
        w[...], metric[...] = self._caught_up(models), models.T[len(w) : -1]
        part.trainer.centred = centred
        for values, degree in others:
            values[...] = states.T[first : (first := first + len(values))]
            if degree:
                values *= self._gradient_scale**degree
        return part

    def learn(self, problem: Problem, settings: MinibatchSettings, seed: int) -> float | None:
        """Returns the objective, or None if the chunk needs the whole stream after all."""
        stream, kept = self.stream, self._centred
        if problem.weight_sum == 0:
            return None
        is_tuning = settings.lr is None and stream.has_doubled(problem)
        while True:
            if is_tuning:
                kept = np.append(np.flatnonzero(self._states[:, _PRESENCE] > 0), self._centred)
            data, columns = problem.data.compressed(kept=kept)
            penalty = dataclasses.replace(problem.penalty, shape=(problem.outputs, data.columns))
            own = dataclasses.replace(problem, data=data, penalty=penalty)
            models, states = self._models.take(columns, 0), self._states.take(columns, 0)
            part = self._part(models, states, np.searchsorted(columns, self._centred))
            trainer = part.trainer
            assert trainer is not None
            model, objective = part.learn(own, settings, trainer.model(own), False, seed)
            if part.trainer is not trainer:
                return None
            if is_tuning or part.tuned_at == stream.tuned_at:
                break
            is_tuning = True  # The rate depends on all the columns that have been seen.
        others = self._penalty_value - penalty.value(models[:, : problem.outputs].T)
        self._penalty_value = others + penalty.value(trainer.coefficients)
        self._gradient_scale *= trainer.gradient_scale
        self._now, self._centred = self._now + trainer.penalty_time, columns[trainer.centred]
        for table, rows in zip((self._models, self._states), self._rows_of(part), strict=True):
            _put(table, columns, rows)
        vars(stream).update(vars(_with_columns(part, 0)))
        self.intercepts = data.unpack(model)[1].copy()
        return objective + max(others, 0.0)
