"""Minibatch training with the optimizers' rules. cpp/linear/minibatch.cpp has the steps."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.averages import Average
from downslope._engine.checks import Array, number
from downslope._engine.own_sets import OwnProjection, nearest_point
from downslope._engine.parameter import new_clock
from downslope._engine.rules import PRESETS
from downslope._engine.sets import built_in
from downslope._engine.settings import PER_ARRAY_DEFAULTS, LearningRate, Settings
from downslope.linear._problem.problem import Problem

# An adaptive rule's automatic rate, as the change in the scores that its first step may cause.
# RMSProp's first steps are ten times its rate, and AdaGrad's soon fall far below it.
_FIRST_STEP = {"adagrad": 2.0, "rmsprop": 0.1, "adam": 0.3}
ROWS_TO_CENTRE = 8  # With fewer, a feature can look constant by chance.
# The largest eigenvalue is needed to within a factor of two, which these give.
_SAMPLED_ROWS, _POWER_STEPS = 2000, 6
_RECENT_WEIGHT = 4.0  # `average=True` weights step t by about t³.
_LEAST_SQUARE = 1e-200  # Keeps the square of a feature's unit finite.
_SLICE = 2**24  # Entries between two chances for Ctrl-C.


@dataclass(frozen=True)
class MinibatchSettings:
    rule: str
    lr: LearningRate | None  # None is automatic.
    batch_size: int
    average: Average | bool


class Trainer:
    """All that lasts from one epoch, or one `partial_fit`, to the next. It holds no data.

    Arrays are (outputs, columns + 1) models, whose intercepts belong to the centred features.
    """

    _arrays: list[Array]
    _clock: Array
    # What a trainer has done to all its columns alike, which the others of a stream must follow.
    penalty_time, gradient_scale = 0.0, 1.0

    def __init__(self, settings: MinibatchSettings, problem: Problem, start: Array) -> None:
        self.settings, self.order = settings, problem.data.order
        self.rate, self.rows_seen, self._samples = 1.0, 0, 0
        self.means, self.centred = np.zeros(problem.data.columns), np.zeros(0, np.int64)
        self.units = np.ones(problem.data.columns)
        self.restart(problem, start)

    def to_data(self) -> dict[str, Any]:
        iterate, average, _, metric, *state = self._arrays
        arrays = {"iterate": iterate, "average": average, "metric": metric, "state": state}
        counts = {"clock": self._clock[:2], "rows_seen": self.rows_seen, "samples": self._samples}
        columns = {"means": self.means, "centred": self.centred, "units": self.units}
        layout = {"plan": dict(vars(self.settings)), "order": self.order, "rate": self.rate}
        return arrays | counts | columns | layout

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Trainer":
        """The arrays are copied, since joblib may hand them over as read-only maps."""
        self = cls.__new__(cls)
        self.settings, self.order, self.rate = (
            MinibatchSettings(**data["plan"]),
            data["order"],
            data["rate"],
        )
        self.rows_seen, self._samples = data["rows_seen"], data["samples"]
        self._clock = new_clock()
        self._clock[:2] = data["clock"]
        self.means, self.centred, self.units = (
            np.array(data[k]) for k in ("means", "centred", "units")
        )
        iterate, average, metric = data["iterate"], data["average"], data["metric"]
        self._arrays = [
            *map(np.array, (iterate, average, np.zeros(len(iterate)), metric, *data["state"]))
        ]
        return self

    @property
    def coefficients(self) -> Array:
        """A view of the iterate's."""
        return self._by_column(self._arrays[0])[:-1].T

    def _by_column(self, model: Array) -> Array:
        """For sparse data. The intercepts are the last row."""
        return model.reshape(len(self.units) + 1, -1)

    def _degrees(self) -> list[int]:
        """Of each array in the gradients."""
        return [0] * 4 + [state.degree for state in PRESETS[self.settings.rule].kernel.states]

    def column_values(self) -> list[tuple[Array, int]]:
        """Views of all that it holds for each sparse column, and their degrees in the gradients.

        The last axis runs over the columns. The first two are the coefficients, and how strongly
        each feels the penalty.
        """
        pairs = list(zip(self._arrays, self._degrees(), strict=True))
        del pairs[1:3]  # It has no average then, and the gradient is zero between steps.
        views = [(self._by_column(array)[:-1].T, degree) for array, degree in pairs]
        return [*views, (self.means[None], 0), (self.units[None], 0)]

    def with_columns(self, count: int) -> "Trainer":
        """A copy for this many sparse columns. Its `column_values` and `centred` are to be set."""
        part, outputs = copy.copy(self), len(self.coefficients)
        part.penalty_time, part.gradient_scale, part._clock = 0.0, 1.0, self._clock.copy()
        part.means, part.units = np.empty(count), np.empty(count)
        part._arrays = [np.zeros((count + 1) * outputs) for _ in self._arrays]
        for new, old in zip(part._arrays, self._arrays, strict=True):
            new[-outputs:] = old[-outputs:]
        return part

    def expect_gradients(self, size: float) -> None:
        """Give an adaptive rule a past gradient of this size.

        Without one, a chunk that the model fits well would get a full step, and a penalty as many
        times too strong as its gradient is small.
        """
        for degree, array in zip(self._degrees(), self._arrays, strict=True):
            array += size**2 if degree == 2 else 0

    def restart(self, problem: Problem, start: Array) -> None:
        self._clock = new_clock()
        # The iterate, its average, the gradient, the metric, and the rule's state.
        states = PRESETS[self.settings.rule].kernel.states
        self._arrays = [np.zeros(problem.size) for _ in range(4 + len(states))]
        self.move_to(problem, start)
        self._reset_metric(problem)

    def move_to(self, problem: Problem, model: Array) -> None:
        """Go on from the nearest point of the set to `model`, with a new average."""
        self.take_order(problem)
        self._samples = 0
        for own in self._arrays[:2]:
            own[...] = model
        self._project(problem)
        self._shift(problem, self.means)

    def _project(self, problem: Problem) -> None:
        for model in self._arrays[:2] if problem.penalty.project is not None else ():
            w = problem.data.unpack(model)[0]
            w[...] = nearest_point(problem.penalty.project, w.reshape(problem.penalty.set_shape))  # type: ignore[arg-type]

    def _shift(self, problem: Problem, means: Array) -> None:
        for model in self._arrays[:2]:
            coefficients, intercepts = problem.data.unpack(model)
            intercepts += np.einsum("kj,j->k", coefficients, means)

    def _reset_metric(self, problem: Problem) -> None:
        """A coefficient that no row has touched feels the penalty as under plain SGD."""
        if self.settings.rule not in _FIRST_STEP or self._clock[0] == 0:
            problem.data.unpack(self._arrays[3])[0][...] = self.units**2

    def take_order(self, problem: Problem) -> None:
        """A stream may change between dense and sparse."""
        if self.order != problem.data.order:
            for model in self._arrays:
                old = model[: -problem.outputs].reshape((problem.outputs, -1), order=self.order)
                model[: -problem.outputs] = old.flatten(problem.data.order)
            self.order = problem.data.order

    def model(self, problem: Problem, averaged: bool = True) -> Array:
        self.take_order(problem)
        model = self._arrays[1 if averaged and self._samples else 0].copy()
        coefficients, intercepts = problem.data.unpack(model)
        intercepts -= np.einsum("kj,j->k", coefficients, self.means)
        return model

    def tune(self, problem: Problem) -> None:
        """Choose the features' units and centres, and from those a rate that is just stable."""
        if self.settings.lr is not None:
            return
        if np.count_nonzero(problem.weights) >= ROWS_TO_CENTRE:
            self.centre_on(problem, *problem.centre)
        squares = problem.moments.entry_squares(self.means)
        self.set_units(problem, measured := np.flatnonzero(squares), units_for(squares[measured]))
        self.choose_rate(problem, self.top_eigenvalue(problem))

    def centre_on(self, problem: Problem, means: Array, centred: Array) -> None:
        self._shift(problem, means - self.means)
        self.means, self.centred = means, centred

    def set_units(self, problem: Problem, columns: Array, units: Array) -> None:
        self.units[columns] = units
        if self.settings.rule not in _FIRST_STEP or self._clock[0] == 0:
            problem.data.unpack(self._arrays[3])[0][:, columns] = units**2

    def scale_gradients(
        self, problem: Problem, factor: Array | float, columns: Array | None
    ) -> None:
        """Give the rule the state of gradients `factor` times as large, in some columns or all."""
        if columns is None:
            self.gradient_scale *= float(factor)
        for state, array in zip(
            PRESETS[self.settings.rule].kernel.states, self._arrays[4:], strict=True
        ):
            if columns is None:
                array *= factor**state.degree
            else:
                problem.data.unpack(array)[0][:, columns] *= factor**state.degree

    def scale_coefficients(self, problem: Problem, factors: Array, columns: Array) -> None:
        for model in self._arrays[:2]:
            problem.data.unpack(model)[0][:, columns] *= factors
        self._project(problem)

    def choose_rate(
        self, problem: Problem, top: float, typical: float | None = None, weight: float = 1.0
    ) -> None:
        """`typical` is the mean squared norm of a stream's rows in these units.

        `weight` is as for `epoch`.
        """
        adaptive, count = self.settings.rule in _FIRST_STEP, int(np.count_nonzero(problem.weights))
        if typical is None or not adaptive:
            norms = problem.data.by_row.row_norms(self.units**2, self.means) + problem.fit_intercept
            typical = max(typical or 0, weight * problem.mean(norms))
        typical = typical or 1.0
        top = max(top, typical / count)  # No sample of the rows has less.
        if adaptive:
            self.rate = (
                _FIRST_STEP[self.settings.rule] * problem.score_scale / math.sqrt(typical * top)
            )
            return
        # A loss whose slope has no bound blows up on its largest row. The others only jitter.
        largest = float(np.max(norms * problem.weights)) * count * weight
        noise = max(largest, typical) if problem.loss.max_slope == math.inf else typical
        momentum = PRESETS[self.settings.rule].settings.get("momentum", 0)
        noise /= min(self.settings.batch_size, count) * (1 - momentum)
        self.rate = 1 / (problem.typical_curvature * (top * max(weight, 1) + noise))

    def top_eigenvalue(self, problem: Problem) -> float:
        """Of the second moments of the centred, scaled rows, by the power method on a sample."""
        rows = np.flatnonzero(problem.weights)
        rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS].copy()
        data, used = problem.data, np.arange(problem.data.columns)
        if len(rows) * data.stored < data.rows * data.columns:  # They miss most of the columns.
            (data, used), rows = data.compressed(rows, self.centred), np.arange(len(rows))
        units, means, weights = (
            self.units[used],
            self.means[used],
            np.full(data.rows, 1 / len(rows)),
        )
        term = _core.DataTerm(
            data.by_row, _core.Targets("squared", 0, 1, 0 * weights, weights, None)
        )
        v, length = np.ones(len(used) + 1), 0.0
        for _ in range(_POWER_STEPS):
            model, image = v / _core.distance(v), np.zeros_like(v)
            model[:-1] *= units
            model[-1] = model[-1] * problem.fit_intercept - _core.dot(model[:-1], means)
            term.loss(model, image, rows)
            v = np.append(
                (image[:-1] - image[-1] * means) * units, image[-1] * problem.fit_intercept
            )
            if (length := _core.distance(v)) == 0:
                break
        return length or 1.0

    def epoch(self, problem: Problem, rows: Array, factor: float, weight: float = 1.0) -> None:
        """One pass over these rows, in their order, at `factor` times the automatic rate.

        `weight` is their mean weight over that of the whole stream. It scales loss and penalty.
        """
        self.take_order(problem)
        size, data = min(self.settings.batch_size, len(rows)), problem.data
        per_batch = size * max(data.stored / data.rows, 1)
        # Averaging reads every coefficient, so it samples as often as the batches pay for that.
        every = math.ceil(data.columns / per_batch) if data.is_sparse else 1
        work = per_batch + (0 if problem.penalty.is_separable else data.columns)
        span, project = size * math.ceil(_SLICE / work / problem.outputs), self._set(problem)
        preset = PRESETS[self.settings.rule]
        group = Settings(preset.rule, {**PER_ARRAY_DEFAULTS, **preset.settings}).group
        penalty = problem.penalty
        builds_up = penalty.threshold and penalty.is_separable
        cumulative = np.zeros(2 * problem.size) if builds_up else None
        for first in range(0, len(rows), span):
            part, taken = rows[first : first + span], int(self._clock[0])
            steps = range(taken, taken + math.ceil(len(part) / size))
            if callable(lr := self.settings.lr):
                rates = np.array([number(f"lr({t})", lr(t), at_least=0) for t in steps])
            else:
                rates = np.full(len(steps), self.rate * factor if lr is None else lr)
            self.penalty_time += weight * problem.term_by_row.descend(
                part,
                size,
                weight * len(rows),
                rates,
                self._average_weights(steps, every),
                group,
                self._clock,
                *penalty.flow(weight),
                penalty.factors,
                cumulative,
                problem.fit_intercept,
                self._arrays,
                self.units,
                self.means,
                self.centred,
                project,
            )
        self.rows_seen += len(rows)

    def _average_weights(self, steps: range, every: int) -> Array:
        average, weights = self.settings.average, np.zeros(len(steps))
        if average is False:
            return weights
        if isinstance(average, Average):
            wanted = np.array([average._weight(t + 1) for t in steps])
        else:  # Polynomial decay (Shamir and Zhang, 2013), which forgets the first iterates.
            wanted = _RECENT_WEIGHT / (np.array(steps) + _RECENT_WEIGHT)
        firsts = np.arange(0, len(steps), every)
        lasts = np.minimum(firsts + every, len(steps)) - 1
        weights[lasts] = 1 - np.multiply.reduceat(1 - wanted, firsts)
        self._samples += int(np.count_nonzero(weights))
        return weights

    def _set(self, problem: Problem) -> Any:
        if problem.penalty.project is None:
            return None
        w, metric = (
            problem.data.unpack(self._arrays[k])[0].reshape(problem.penalty.set_shape)
            for k in (0, 3)
        )
        if known := built_in(problem.penalty.project):
            return known._fit(w)
        old = w.copy()
        project = OwnProjection(problem.penalty.project, w, metric, lambda: old)

        def project_and_remember() -> None:
            project()
            old[...] = w

        return project_and_remember


def units_for(squares: Array) -> Array:
    """What brings entries of these mean squares to 1."""
    return np.asarray(1 / np.sqrt(np.maximum(squares, _LEAST_SQUARE)))


def diverged(lr: object) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged with lr={lr!r}; lower it, or use lr='auto', which also scales features"
    )
