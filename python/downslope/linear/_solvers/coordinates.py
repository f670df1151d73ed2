"""Coordinate descent on working sets, in a proximal Newton loop. cpp/linear has the sweeps.

An iteration solves the problem on the support and on the blocks that violate their optimality
condition the most (Bertrand et al., 2022). One pass over all features then gives the duality gap
and the next violators. Losses other than squares are replaced by quadratic models, with a line
search (Yuan, Ho and Lin, 2012). Softmax takes its classes in turn, as glmnet does. A loss with
kinks is smoothed, and has one output.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.duality import (
    dual_objectives,
    feasible_duals,
    has_certificate,
    stationarity,
)
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.base import ROUNDING, Solver, Start
from downslope.linear._solvers.line import step_length
from downslope.linear._solvers.smoothing import Smoothing
from downslope.linear._solvers.working_set import (
    Model,
    OnColumns,
    OnGram,
    WorkingColumns,
    parts_of,
    quadratic_on,
)

# As many features enter as the support has, and at least these: a fixed number, and a share of all,
# on which sweeps cost about as much as the pass that finds them.
_FEWEST_ENTRANTS, _SHARE_OF_ENTRANTS = 50, 1 / 100
# An iteration aims to cut the gap by a factor. It is modest while features are still left waiting,
# since the work would be undone. Otherwise the aim lies a little beyond the tolerance.
_CUT_WHILE_GROWING, _DEEPEST_CUT, _BEYOND_TOLERANCE = 0.1, 1e-4, 0.3
_NEWTON_FORCING = 1e-2  # A quadratic model is solved until a sweep gains this share of the first's.
_MOST_NEWTON_STEPS = 20  # On one working set.
_ROUNDING_GAIN = 1e-30  # Of the objective. The rounding errors of the slopes cause about as much.
# Added to the curvature, as a share of its typical value, where a loss is flat. It grows when steps
# have to be shortened, as in Levenberg and Marquardt's method.
_LEAST_DAMPING, _DAMPING_AFTER_FAILURE, _DAMPING_FACTOR = 1e-12, 1e-4, 8
_PATIENCE = 3  # Iterations without progress.
# Without a certificate it hands over once an iteration gains less than this share of the tolerance.
_SLIGHT_GAIN = 1e-2


@dataclass
class _WorkingSet:
    """That of one output, or of all if the penalty couples them."""

    k: int
    features: Array
    penalty: _core.PenaltyTerms
    cut: float
    quadratic: OnColumns | OnGram = field(init=False)
    goal: float | None = None  # The gain of a sweep at which the cut is made.


def _next_damping(damping: float, length: float) -> float:
    if length == 1:
        return max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
    return min(max(damping * _DAMPING_FACTOR, _DAMPING_AFTER_FAILURE), 1 / _LEAST_DAMPING)


class CoordinateDescent(Solver):
    """It gives up before its working sets would have cost more than `budget`, as in `costs`."""

    def __init__(
        self, problem: Problem, start: Start, tol: float, seed: int, *, budget: float = math.inf
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._budget, penalty = budget, problem.penalty
        self.model = self.model.copy()
        self._w, self._b = problem.data.unpack(self.model)
        # The outputs that share a working set.
        self._tasks = [slice(k, k + 1) for k in range(problem.outputs)]
        self._tasks = [slice(None)] if penalty.couples_outputs else self._tasks
        self._is_certified, self._idle = has_certificate(problem), 0
        self._damping = [_LEAST_DAMPING] * problem.outputs
        self._entry_point, self._smoothed = penalty.threshold, math.inf
        last, self._smoothing = start.solver, Smoothing(problem, start.duals)
        if (
            isinstance(last, CoordinateDescent)
            and last.model is start.model
            and last._tasks == self._tasks
            and not self._smoothing.parameter
        ):
            self._columns: WorkingColumns = last._columns
            self._scores: Array = last._scores
            self._supports: list[Array] = last._supports
            self._measured: tuple[list[float], Array, Array, Array] = last._measured
            self._smoothed_loss: float = last._smoothed_loss
            # The sequential strong rule (Tibshirani et al., 2012) predicts the features that enter.
            self._entry_point -= max(last.problem.penalty.threshold - penalty.threshold, 0)
        else:
            self._columns = WorkingColumns(problem)
            self._scores = np.ascontiguousarray(problem.scores(self.model).T)
            self._supports = [np.flatnonzero(self._w[own].any(axis=0)) for own in self._tasks]
            self._measure()
        self._judge()

    def advance(self) -> None:
        before, error = self._smoothed, self.error
        if not self._solve_on_working_sets():
            self.done = True
            return
        self._measure()
        self._judge()
        gain, unit = before - self._smoothed, self.problem.error_unit(self.objective)
        hands_over = self.problem.penalty.is_polyhedral and not self._is_certified
        least_gain = max(ROUNDING, _SLIGHT_GAIN * self.tol * hands_over)
        self._idle = 0 if gain > least_gain * unit or self.error < error / 2 else self._idle + 1
        # The gap is the smoothing's error, and more unless the envelope is at its optimum.
        remaining = 0.0 if self.gap <= 2 * self._smoothing.error else gain
        if self.error > self.tol and self._smoothing.sharpen(
            remaining, max(self.tol, ROUNDING) * unit
        ):
            self._idle, self._smoothed = 0, math.inf
        self.done = self.error <= self.tol or self._idle >= _PATIENCE

    def _solve_on_working_sets(self) -> bool:
        """Returns False if they are beyond the budget."""
        problem = self.problem
        entry_points = problem.penalty.entry_points(self._measured[3])
        errors = self.errors if problem.is_split else self.errors * len(self._tasks)
        pending = chosen = {
            k: self._choose(k, entry_points[k], error)
            for k, error in enumerate(errors)
            if not error < self.tol
        }
        sets = [part for parts in chosen.values() for part in parts]
        if self._budget < math.inf:
            entries = sum(costs.entries_of(problem, own.features) for own in sets)
            self._budget -= costs.one_pass(problem) + costs.sweeps(problem, entries)
            if self._budget < 0:
                return False
        for own in sets:
            own.quadratic = quadratic_on(problem, own.features, self._columns)
        for _ in range(_MOST_NEWTON_STEPS):
            moving = {
                k: pending[k]
                for k, offset in enumerate(problem.loss.other_outputs(self._scores))
                if k in pending and sum(self._step(own, offset) for own in pending[k])
            }
            if not moving or (problem.loss.is_quadratic and len(sets) == len(chosen)):
                break
            pending = pending if problem.loss.couples_outputs else moving
        for k, parts in chosen.items():
            features = np.concatenate([own.features for own in parts])
            self._supports[k] = features[self._w[self._tasks[k], features].any(axis=0)]
        self._entry_point = problem.penalty.threshold
        return True

    def _measure(self) -> None:
        losses, slopes = self.problem.losses_at(self._scores.T)
        self._smoothed_loss = sum(losses)
        if self._smoothing.parameter:
            self.duals, unused = slopes[:, 0], np.empty(len(slopes))
            self._smoothed_loss = self._evaluate(0, self._scores, slopes.T, unused)
            self._smoothing.measure(losses[0], self._smoothed_loss, self.duals)
        duals = feasible_duals(self.problem, slopes)
        self._measured = losses, slopes, duals, self.problem.correlations(duals)

    def _evaluate(self, k: int, scores: Array, slopes: Array, curvatures: Array) -> float:
        """The loss of the outputs that share working set k, which have one curvature."""
        problem, smoothing = self.problem, (self._smoothing.parameter, self._smoothing.multipliers)
        parts = [problem] if problem.outputs == 1 else problem.binary_parts[self._tasks[k]]
        loss = sum(
            part.targets.evaluate(own, out, curvatures, *smoothing)
            for part, own, out in zip(parts, scores, slopes, strict=True)
        )
        return float(problem.total(loss))

    def _judge(self) -> None:
        problem, (losses, _, duals, correlations) = self.problem, self._measured
        penalties = [
            problem.penalty.value(self._w[tasks, own], own)
            for tasks, own in zip(self._tasks, self._supports, strict=True)
        ]
        objectives = [
            loss + sum(penalties[own]) for loss, (own, _) in zip(losses, problem.parts, strict=True)
        ]
        self._smoothed = self._smoothed_loss + sum(penalties)  # What the steps lower.
        self._judge_parts(
            objectives,
            dual_objectives(problem, duals, correlations) if self._is_certified else None,
        )
        if not problem.penalty.is_polyhedral and (self._idle > 1 or not self._is_certified):
            self._judge_by_slopes(objectives)

    def _judge_by_slopes(self, objectives: list[float]) -> None:
        """Where there is no gap, or rounding keeps it open, and no other solver can follow."""
        problem, (_, slopes, duals, gradient) = self.problem, self._measured
        level = problem.mean(slopes)
        if duals is not slopes:
            gradient = problem.correlations(slopes) - np.outer(level, problem.means)
        steepest, errors = stationarity(problem, self._w, gradient, level), []
        for (own, part), objective in zip(problem.parts, objectives, strict=True):
            unit = part.error_unit(objective)
            error = float(steepest[own].max()) / math.sqrt(part.typical_curvature * unit)
            errors.append(max(error, 2 * self._smoothing.error / unit))
        if max(errors) < self.error:
            self.errors, self.error, self.gap = errors, max(errors), math.nan

    def _choose(self, k: int, entry_points: Array, error: float) -> list[_WorkingSet]:
        penalty, support = self.problem.penalty, self._supports[k]
        if len(penalty.unpenalized):
            support = np.union1d(support, penalty.unpenalized)
        entry_points[support := penalty.blocks_of(support)] = 0
        entrants = np.flatnonzero(entry_points > max(self._entry_point, 0))
        fewest = math.ceil(_FEWEST_ENTRANTS * len(entry_points) / penalty.shape[1])
        room = max(len(support), fewest, int(_SHARE_OF_ENTRANTS * len(entry_points)))
        cut = min(max(_BEYOND_TOLERANCE * self.tol / (error or 1), _DEEPEST_CUT), _BEYOND_TOLERANCE)
        if len(entrants) > room and penalty.threshold:
            ranked = entrants[np.argpartition(entry_points[entrants], -room - 1)]
            entrants, is_growing = (
                ranked[-room:],
                entry_points[ranked[-room - 1]] > penalty.threshold,
            )
            cut = max(cut, _CUT_WHILE_GROWING * is_growing)
        parts = parts_of(self.problem, np.sort(np.concatenate([support, entrants])))
        return [_WorkingSet(k, own, penalty.kernel(k, own), cut) for own in parts]

    def _step(self, own: _WorkingSet, offset: Array | None) -> bool:
        """One proximal Newton step. Returns whether another is wanted."""
        problem, k, tasks, features = self.problem, own.k, self._tasks[own.k], own.features
        scores = self._scores[tasks] if offset is None else self._scores[tasks] + offset
        slopes, curvatures = np.empty(scores.shape), np.empty(problem.data.rows)
        old, penalty = np.ascontiguousarray(self._w[tasks, features]), own.penalty
        value = self._evaluate(k, scores, slopes, curvatures) + problem.penalty.value(old, features)
        reduction = own.cut**2  # The gap falls as the square root of a sweep's gain.
        if not problem.loss.is_quadratic:
            part = problem if problem.outputs == 1 else problem.binary_parts[k]
            damping = self._damping[k] * part.typical_curvature
            curvatures = _core.combine(1, curvatures, damping, problem.weights)
            reduction = max(reduction, _NEWTON_FORCING)
            penalty = problem.penalty.convex_bound(penalty, old)  # So a short step descends.
        negligible = max(own.goal or 0.0, _ROUNDING_GAIN * value)
        slopes *= problem.weights
        step = own.quadratic.descend(Model(slopes, curvatures, penalty, reduction, negligible), old)
        if own.goal is None:
            own.goal = max(step.gain * own.cut**2, negligible)

        def coefficients_at(length: float) -> Array:
            if length == 1:
                return step.w
            return np.asarray(np.clip(old + length * (step.w - old), *penalty.terms[2:]))

        def value_at(length: float) -> float:
            moved = _core.combine(1, scores[0], length, step.scores[0])[None]
            loss = self._evaluate(k, moved, slopes, curvatures)
            return loss + problem.penalty.value(coefficients_at(length), features)

        length = 1.0 if problem.loss.is_quadratic else step_length(value_at, value)
        self._damping[k] = _next_damping(self._damping[k], length)
        if length > 0 and math.isfinite(step.gain):
            self._scores[tasks] += step.scores if length == 1 else length * step.scores
            self._w[tasks, features] = coefficients_at(length)
            self._b[tasks] += length * step.intercepts
        has_shifted = length * _core.peak(step.levels) > own.cut * problem.score_scale
        return bool(step.gain > own.goal or length < 1 or has_shifted)
