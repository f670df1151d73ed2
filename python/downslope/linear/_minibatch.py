"""Minibatch training with the optimizers' rules. cpp/linear/minibatch.cpp has the steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope import _core
from downslope._checks import Array, number
from downslope.averaging import _Average
from downslope.linear._task import Task
from downslope.optimizers import SGD, AdaGrad, Adam, Optimizer, RMSProp
from downslope.optimizers._own_sets import OwnProjection, nearest_point
from downslope.optimizers._settings import LearningRate
from downslope.sets import _is_built_in, _Set

# The optimizer, its keywords, and for an adaptive rule the boldness of its automatic rate.
RULES: Mapping[str, tuple[type[Optimizer], Mapping[str, Any], float | None]] = {
    "sgd": (SGD, {}, None),
    "momentum": (SGD, {"momentum": 0.9}, None),
    "nesterov": (SGD, {"momentum": 0.9, "nesterov": True}, None),
    "adagrad": (AdaGrad, {}, 2.0),
    "rmsprop": (RMSProp, {}, 0.1),
    "adam": (Adam, {}, 0.3),
}
_SLICE = 2**24  # Entries between two chances for Ctrl-C.


@dataclass(frozen=True)
class Plan:
    rule: str
    lr: LearningRate | None  # None is automatic.
    batch_size: int
    average: _Average | bool


class Trainer:
    """All that lasts from one epoch, or one `partial_fit`, to the next. It holds no data.

    Arrays are (outputs, columns + 1) models, whose intercepts belong to the centred features.
    """

    def __init__(self, plan: Plan, task: Task, start: Array) -> None:
        self.plan, self._order = plan, task.data.order
        self.rate, self.rows_seen, self._samples = 1.0, 0, 0
        self._means, self._centred = np.zeros(task.data.columns), np.zeros(0, np.int64)
        self._units = np.ones(task.data.columns)
        self.restart(task, start)

    def restart(self, task: Task, start: Array) -> None:
        states = len(self._settings().rule.states)
        self._clock, self._samples = np.zeros(2), 0
        # The iterate, its average, the gradient, the metric, and the rule's state.
        self._arrays = [
            start.copy(),
            start.copy(),
            *(np.zeros(task.size) for _ in range(2 + states)),
        ]
        coefficients = task.data.unpack(self._arrays[0])[0]
        if task.project is not None:
            coefficients[...] = nearest_point(task.project, coefficients.reshape(task.set_shape))
        self._arrays[1][...] = self._arrays[0]
        self._shift(task, self._means)
        self._reset_metric(task)

    def _settings(self) -> Any:
        kind, keywords, _ = RULES[self.plan.rule]
        return kind(np.zeros(1), **keywords)._parameters[0].settings

    def _shift(self, task: Task, means: Array) -> None:
        for model in self._arrays[:2]:
            coefficients, intercepts = task.data.unpack(model)
            intercepts += np.einsum("kj,j->k", coefficients, means)

    def _reset_metric(self, task: Task) -> None:
        """A coefficient that no row has touched feels the penalty as under plain SGD."""
        if RULES[self.plan.rule][2] is None or self._clock[0] == 0:
            task.data.unpack(self._arrays[3])[0][...] = self._units**2

    def _take_order(self, task: Task) -> None:
        """A stream may change between dense and sparse."""
        if self._order != task.data.order:
            for model in self._arrays:
                old = model[: -task.outputs].reshape((task.outputs, -1), order=self._order)
                model[: -task.outputs] = old.flatten(task.data.order)
            self._order = task.data.order

    def model(self, task: Task) -> Array:
        model = self._arrays[1 if self._samples else 0].copy()
        coefficients, intercepts = task.data.unpack(model)
        intercepts -= np.einsum("kj,j->k", coefficients, self._means)
        return model

    def tune(self, task: Task) -> None:
        """Choose the features' units and centres, and from those a rate that is just stable."""
        self._take_order(task)
        if self.plan.lr is not None:
            return
        rows = np.flatnonzero(task.weights)
        if len(rows) >= 8:
            self._shift(task, task.centre[0] - self._means)
            self._means, self._centred = task.centre
        squares = task.entry_squares(self._means)
        self._units = np.where(squares > 0, 1 / np.sqrt(np.maximum(squares, 1e-200)), self._units)
        self._reset_metric(task)

        norms = task.data.matrix.row_norms(self._units**2, self._means) + task.fit_intercept
        typical = task.mean(norms) or 1.0
        top = self._top_eigenvalue(task, rows[:: 1 + len(rows) // 2000].copy()) or 1.0
        _, keywords, boldness = RULES[self.plan.rule]
        if boldness is not None:
            self.rate = boldness * task.score_scale / math.sqrt(typical * top)
            return
        # A loss whose slope has no bound blows up on its largest row. The others only jitter.
        largest = float(np.max(norms * task.weights)) * len(rows)
        noise = largest if task.loss.steepest == math.inf else typical
        noise /= min(self.plan.batch_size, len(rows)) * (1 - keywords.get("momentum", 0))
        self.rate = 1 / (task.stiffness * (top + noise))

    def _top_eigenvalue(self, task: Task, rows: Array) -> float:
        """Of the second moments of the centred, scaled rows, by the power method."""
        ones = np.ones(task.data.rows)
        term = _core.DataTerm(task.data.matrix, "squared", 0, 1, 0 * ones, ones / len(rows))
        v, length = np.ones(task.data.columns + 1), 0.0
        for _ in range(6):
            model, image = v / _core.distance(v), np.zeros_like(v)
            model[:-1] *= self._units
            model[-1] = model[-1] * task.fit_intercept - _core.dot(model[:-1], self._means)
            term.run(_core.Link.loss, model, image, rows)
            v = np.append((image[:-1] - image[-1] * self._means) * self._units, image[-1])
            v[-1] *= task.fit_intercept
            if (length := _core.distance(v)) == 0:
                break
        return length

    def epoch(self, task: Task, rows: Array, factor: float) -> None:
        """One pass over these rows, in their order, at `factor` times the automatic rate."""
        self._take_order(task)
        size, data = min(self.plan.batch_size, len(rows)), task.data
        per_batch = size * max(data.stored / data.rows, 1)
        # Averaging reads every coefficient, so it samples as often as the batches pay for that.
        every = math.ceil(data.columns / per_batch) if data.is_sparse else 1
        work = per_batch + (0 if task.is_separable else data.columns)
        span, group, project = (
            size * math.ceil(_SLICE / work / task.outputs),
            self._settings().group,
            self._set(task),
        )
        for first in range(0, len(rows), span):
            part, taken = rows[first : first + span], int(self._clock[0])
            steps = range(taken, taken + math.ceil(len(part) / size))
            if callable(lr := self.plan.lr):
                rates = np.array([number(f"lr({t})", lr(t), at_least=0) for t in steps])
            else:
                rates = np.full(len(steps), self.rate * factor if lr is None else lr)
            task.term.descend(
                part,
                size,
                len(rows),
                rates,
                self._average_weights(steps, every),
                group,
                self._clock,
                task.l1,
                task.l2,
                task.fit_intercept,
                self._arrays,
                self._units,
                self._means,
                self._centred,
                project,
            )
        self.rows_seen += len(rows)

    def _average_weights(self, steps: range, every: int) -> Array:
        average, weights = self.plan.average, np.zeros(len(steps))
        if average is False:
            return weights
        if isinstance(average, _Average):
            wanted = np.array([average._weight(t + 1) for t in steps])
        else:  # Polynomial decay (Shamir and Zhang, 2013), which forgets the first iterates.
            wanted = 4 / (np.array(steps) + 4.0)
        firsts = np.arange(0, len(steps), every)
        lasts = np.minimum(firsts + every, len(steps)) - 1
        weights[lasts] = 1 - np.multiply.reduceat(1 - wanted, firsts)
        self._samples += int(np.count_nonzero(weights))
        return weights

    def _set(self, task: Task) -> Any:
        if task.project is None:
            return None
        w, metric = (task.data.unpack(self._arrays[k])[0].reshape(task.set_shape) for k in (0, 3))
        if isinstance(task.project, _Set) and _is_built_in(task.project):
            return task.project._fit(w)
        old = w.copy()
        project = OwnProjection(task.project, w, metric, lambda: old)

        def project_and_remember() -> None:
            project()
            old[...] = w

        return project_and_remember


def diverged(lr: object) -> FloatingPointError:
    return FloatingPointError(
        f"training diverged with lr={lr!r}; lower it, or use lr='auto', which also scales features"
    )


class Minibatch:
    """Epochs until the objective stops falling. An automatic rate halves at each plateau."""

    def __init__(self, task: Task, start: Array | None, plan: Plan, tol: float, seed: int) -> None:
        self._task, self._tol, self._seeds = task, tol, np.random.default_rng(seed)
        self._rows = np.flatnonzero(task.weights)
        self.trainer = Trainer(plan, task, task.first_model() if start is None else start)
        self.trainer.tune(task)
        self.model = self.trainer.model(task)
        self.objective = self._first = self._mark = task.objective(self.model)
        self.gap, self.done, self.converged = math.nan, False, False
        self.duals: Array | None = None
        self._patience = min(max(2, math.ceil(100 * plan.batch_size / len(self._rows))), 20)
        self._factor, self._stale, self._plateaus = 1.0, 0, 0

    def advance(self) -> None:
        task, trainer = self._task, self.trainer
        _core.shuffle(self._rows, int(self._seeds.integers(2**63)))
        trainer.epoch(task, self._rows, self._factor)
        objective = task.objective(model := trainer.model(task))
        automatic, scale = trainer.plan.lr is None, task.stiffness * task.score_scale**2
        if not objective <= (1e2 if automatic else 1e20) * (self._first + scale):
            if not automatic:
                raise diverged(trainer.plan.lr)
            self._factor /= 4
            trainer.restart(task, self.model)
            return
        if objective < self.objective or not automatic:
            self.model, self.objective = model, objective

        self._stale += 1
        if objective < self._mark - task.allowance(objective, self._tol):
            self._mark, self._stale, self._plateaus = objective, 0, 0
        elif self._stale >= self._patience:
            self._factor, self._stale, self._plateaus = self._factor / 2, 0, self._plateaus + 1
        self.done = self._tol > 0 and self._plateaus >= 5
        # A given rate that is too high also stops improving, but away from its best value.
        settled = automatic or objective <= 1.1 * self._mark + task.allowance(0, 1)
        self.converged = self.done and settled
