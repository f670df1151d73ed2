"""Coordinate descent on working sets, in a proximal Newton loop. cpp/linear has the sweeps.

An iteration solves the problem on the support and on the features that violate their optimality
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
from downslope.linear._problem.data import WorkingColumns
from downslope.linear._problem.duality import dual_objectives, feasible_duals, has_certificate
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.base import ROUNDING, Solver, Start
from downslope.linear._solvers.line import step_length
from downslope.linear._solvers.smoothing import Smoothing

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
class _Output:
    """The working set of one output."""

    k: int
    features: Array
    terms: Array  # See `Penalty.terms`.
    cut: float
    places: Array = field(init=False)  # Those of the features among the copied columns.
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
        self._budget = budget
        self.model = self.model.copy()
        self._w, self._b = problem.data.unpack(self.model)
        self._is_certified, self._idle = has_certificate(problem), 0
        self._damping = [_LEAST_DAMPING] * problem.outputs
        self._entry_point, self._smoothed = problem.penalty.l1, math.inf
        last, self._smoothing = start.solver, Smoothing(problem, start.duals)
        if (
            isinstance(last, CoordinateDescent)
            and last.model is start.model
            and not self._smoothing.parameter
        ):
            self._columns: WorkingColumns = last._columns
            self._scores: Array = last._scores
            self._supports: list[Array] = last._supports
            self._measured: tuple[list[float], Array, Array] = last._measured
            self._smoothed_loss: float = last._smoothed_loss
            # The sequential strong rule (Tibshirani et al., 2012) predicts the features that enter.
            self._entry_point -= max(last.problem.penalty.l1 - problem.penalty.l1, 0)
        else:
            self._columns = WorkingColumns(
                problem.data, problem.weights if problem.fit_intercept else None
            )
            self._scores = np.ascontiguousarray(problem.scores(self.model).T)
            self._supports = [np.flatnonzero(w) for w in self._w]
            self._measure()
        self._judge()

    def advance(self) -> None:
        before, gap = self._smoothed, self.gap
        if not self._solve_on_working_sets():
            self.done = True
            return
        self._measure()
        self._judge()
        gain, unit = before - self._smoothed, self.problem.error_unit(self.objective)
        least_gain = ROUNDING if self._is_certified else max(ROUNDING, _SLIGHT_GAIN * self.tol)
        self._idle = 0 if gain > least_gain * unit or self.gap < gap / 2 else self._idle + 1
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
        entry_points = problem.penalty.entry_points(self._measured[2])
        errors = self.errors if problem.is_split else self.errors * problem.outputs
        pending = {
            k: self._choose(k, entry_points[k], error)
            for k, error in enumerate(errors)
            if not error < self.tol
        }
        chosen = list(pending.values())
        if self._budget < math.inf:
            entries = sum(costs.entries_of(problem, output.features) for output in chosen)
            self._budget -= costs.one_pass(problem) + costs.sweeps(problem, entries)
            if self._budget < 0:
                return False
        for output in chosen:
            output.places = self._columns.places(output.features)
        for _ in range(_MOST_NEWTON_STEPS):
            offsets = enumerate(problem.loss.other_outputs(self._scores))
            moving = {
                k: pending[k]
                for k, offset in offsets
                if k in pending and self._step(pending[k], offset)
            }
            if not moving or problem.loss.is_quadratic:
                break
            pending = pending if problem.loss.couples_outputs else moving
        for output in chosen:
            self._supports[output.k] = output.features[self._w[output.k, output.features] != 0]
        self._entry_point = problem.penalty.l1
        return True

    def _measure(self) -> None:
        losses, slopes = self.problem.losses_at(self._scores.T)
        self._smoothed_loss = sum(losses)
        if self._smoothing.parameter:
            self.duals, unused = slopes[:, 0], np.empty(len(slopes))
            self._smoothed_loss = self._evaluate(self.problem, self._scores[0], self.duals, unused)
            self._smoothing.measure(losses[0], self._smoothed_loss, self.duals)
        duals = feasible_duals(self.problem, slopes)
        self._measured = losses, duals, self.problem.correlations(duals)

    def _evaluate(self, part: Problem, scores: Array, slopes: Array, curvatures: Array) -> float:
        return part.targets.evaluate(
            scores, slopes, curvatures, self._smoothing.parameter, self._smoothing.multipliers
        )

    def _judge(self) -> None:
        problem, (losses, duals, correlations) = self.problem, self._measured
        penalties = [
            problem.penalty.value(w[own], own)
            for w, own in zip(self._w, self._supports, strict=True)
        ]
        objectives = [
            loss + sum(penalties[own]) for loss, (own, _) in zip(losses, problem.parts, strict=True)
        ]
        self._smoothed = self._smoothed_loss + sum(penalties)  # What the steps lower.
        self._judge_parts(
            objectives,
            dual_objectives(problem, duals, correlations) if self._is_certified else None,
        )

    def _choose(self, k: int, entry_points: Array, error: float) -> _Output:
        penalty, support = self.problem.penalty, self._supports[k]
        if len(penalty.unpenalized):
            support = np.union1d(support, penalty.unpenalized)
        entry_points[support] = 0
        entrants = np.flatnonzero(entry_points > max(self._entry_point, 0))
        room = max(len(support), _FEWEST_ENTRANTS, int(_SHARE_OF_ENTRANTS * len(entry_points)))
        cut = min(max(_BEYOND_TOLERANCE * self.tol / (error or 1), _DEEPEST_CUT), _BEYOND_TOLERANCE)
        if len(entrants) > room and penalty.l1:
            ranked = entrants[np.argpartition(entry_points[entrants], -room - 1)]
            entrants = ranked[-room:]
            cut = max(cut, _CUT_WHILE_GROWING * (entry_points[ranked[-room - 1]] > penalty.l1))
        features = np.sort(np.concatenate([support, entrants]))
        return _Output(k, features, penalty.terms(k, features), cut)

    def _step(self, output: _Output, offset: Array | None) -> bool:
        """One proximal Newton step. Returns whether another is wanted."""
        problem, k, features = self.problem, output.k, output.features
        part = problem if problem.outputs == 1 else problem.binary_parts[k]
        scores = self._scores[k] if offset is None else self._scores[k] + offset
        slopes, curvatures, change = np.empty((3, problem.data.rows))
        old, new = self._w[k, features], self._w[k, features]
        value = self._evaluate(part, scores, slopes, curvatures) + problem.penalty.value(
            old, features
        )
        reduction = output.cut**2  # The gap falls as the square root of a sweep's gain.
        if not problem.loss.is_quadratic:
            curvatures = _core.combine(
                1, curvatures, self._damping[k] * part.typical_curvature, problem.weights
            )
            reduction = max(reduction, _NEWTON_FORCING)
        negligible = max(output.goal or 0.0, _ROUNDING_GAIN * value)
        intercept, gain = self._columns.kernel.descend(
            output.places, _core.multiply(slopes, problem.weights), curvatures, output.terms,
            problem.fit_intercept, reduction, negligible, new, change,
        )  # fmt: skip
        if output.goal is None:
            output.goal = max(gain * output.cut**2, negligible)

        def coefficients_at(length: float) -> Array:
            return np.asarray(
                new if length == 1 else np.clip(old + length * (new - old), *output.terms[2:])
            )

        def value_at(length: float) -> float:
            loss = self._evaluate(
                part, _core.combine(1, scores, length, change), slopes, curvatures
            )
            return loss + problem.penalty.value(coefficients_at(length), features)

        length = 1.0 if problem.loss.is_quadratic else step_length(value_at, value)
        trial, self._damping[k] = coefficients_at(length), _next_damping(self._damping[k], length)
        if length > 0 and math.isfinite(gain):
            self._scores[k] += length * change
            self._w[k, features] = trial
            self._b[k] += length * intercept - _core.dot(
                self._columns.shifts[output.places], trial - old
            )
        return bool(
            gain > output.goal
            or length < 1
            or abs(length * intercept) > output.cut * problem.score_scale
        )
