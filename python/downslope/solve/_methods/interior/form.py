"""The problem as the barrier method sees it: scaled, with equations, and bounds on the variables.

The variables are x over its scales, and then extra ones, each of which is a term of one equation.
An inequality has its slack as such a term. The restoration of feasibility adds two to every row.
"""

import copy
import math
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._problem.point import Problem

# Each function is scaled until its steepest slope at the start is within this range (section 3.8).
# The paper only scales down, which leaves a function in tiny units to the barrier.
_SLOPES = 1.0, 100.0
_DAMPING = 1e-5  # Holds back a variable that has only one bound (section 3.7).
PENALTY = 1e3  # On the violation, while feasibility is restored (section 3.3).


class Iterate(NamedTuple):
    evaluation: Evaluation
    variables: Array
    # The distances from the bounds. They are kept apart, since they fall below x's rounding.
    gaps: Array
    residuals: Array  # Of the equations.
    violation: float  # Their 1-norm beyond rounding.
    cost: float
    barrier: float

    def merit(self, mu: float) -> float:
        return self.cost + mu * self.barrier


def pushed_inside(values: Array, lower: Array, upper: Array, share: float) -> Array:
    """At least this share of its size, or of the width, from each bound (section 3.6)."""
    width, limits = upper - lower, []
    for bound, sign in ((lower, 1), (upper, -1)):
        margin = share * np.minimum(np.maximum(np.abs(bound), 1), width)
        limits.append(bound + sign * np.where(np.isfinite(bound), margin, 0))
    return np.asarray(np.minimum(np.maximum(values, limits[0]), limits[1]))


def variable_scales(start: Evaluation) -> Array:
    """Many a start merely avoids zero, so an estimate below 1 needs a slope that bears it out."""
    problem = start.own.problem
    if problem.scales is None:
        return np.ones(start.x.size)
    if problem.scales_are_known:
        return problem.scales
    slopes = np.fmax(np.abs(start.own.gradient), 1)
    for _, matrix in start.sparse_pieces:
        slopes = np.fmax(slopes, matrix.column_peaks(np.ones(matrix.rows)))
    return np.asarray(np.maximum(problem.scales, 1 / slopes))


def pushed_start(problem: Problem, x: Array, scales: Array, share: float) -> Array:
    lower, upper = problem.domain.box()
    inside = pushed_inside(x / scales, lower / scales, upper / scales, share)
    return np.where(inside == x / scales, x, np.clip(inside * scales, lower, upper))


def _row_scales(start: Evaluation, scales: Array) -> Array:
    """One row may be flat by chance, so only a whole constraint is scaled up."""
    constraints, factors = start.constraints, np.ones(start.values.size)
    distances = np.minimum(
        *(abs(start.values - ends) for ends in (constraints.lower, constraints.upper))
    )
    for rows, matrix in start.sparse_pieces:
        slopes = matrix.row_sizes(start.x, scales)[0]
        if 0 < (size := max(slopes.max(), distances[rows].max())) < _SLOPES[0]:
            factors[rows] = _SLOPES[0] / size
        else:
            factors[rows] = _SLOPES[1] / np.maximum(slopes, _SLOPES[1])
    return factors


class StandardForm:
    has_objective = True
    # While feasibility is restored, the cost has a term ½·Σ weight·(variable - centre)².
    _centre = _proximity = np.zeros(0)

    def __init__(self, start: Evaluation, scales: Array, steepest: float) -> None:
        """`steepest` is the objective's slope over the variables' scales."""
        self.constraints = rows = start.constraints
        problem, self.size = rows.objective, start.x.size
        self.scales = scales
        lower, upper = problem.domain.box()
        self.is_fixed = lower == upper
        self.column_scales = np.where(self.is_fixed, 0, self.scales)
        self.objective_scale = (
            min(max(steepest, _SLOPES[0]), _SLOPES[1]) / steepest if steepest else 1.0
        )
        is_limited = np.isfinite(rows.lower) | np.isfinite(rows.upper)
        self.row_scales = _row_scales(start, self.column_scales) * is_limited
        self._targets = np.where(rows.lower == rows.upper, rows.lower, 0) * self.row_scales

        self.rows = np.flatnonzero(is_limited & (rows.lower < rows.upper))  # Of the extra ones.
        self.signs, self._costs = -np.ones(self.rows.size), np.zeros(self.rows.size)
        self._limits = tuple(
            np.append(
                np.where(self.is_fixed, missing, bounds / self.scales),
                limits[self.rows] * self.row_scales[self.rows],
            )
            for bounds, limits, missing in (
                (lower, rows.lower, -math.inf),
                (upper, rows.upper, math.inf),
            )
        )
        has_lower, has_upper = (np.isfinite(limits) for limits in self._limits)
        # For each bound: its variable, and 1 if it is a lower one or -1.
        self.bounded = np.append(np.flatnonzero(has_lower), np.flatnonzero(has_upper))
        self.sides = np.repeat([1.0, -1.0], [has_lower.sum(), has_upper.sum()])
        self._bounds = np.append(self._limits[0][has_lower], self._limits[1][has_upper])
        self._damping = _DAMPING * (has_lower != has_upper)[self.bounded]

    def first_iterate(self, start: Evaluation, push: float) -> Iterate:
        """The start must be off the bounds already. The slacks are pushed off theirs here."""
        lower, upper = (limits[self.size :] for limits in self._limits)
        slacks = pushed_inside((start.values * self.row_scales)[self.rows], lower, upper, push)
        variables = np.append(start.x / self.scales, slacks)
        gaps = self.sides * (variables[self.bounded] - self._bounds)
        return self.iterate(variables, np.maximum(gaps, np.spacing(np.abs(self._bounds))), start)

    def iterate(self, variables: Array, gaps: Array, at: Evaluation | None = None) -> Iterate:
        rows, size = self.constraints, self.size
        at = at or rows.at(rows.objective.domain.nearest(variables[:size] * self.scales))
        residuals = at.values * self.row_scales - self._targets
        if self.rows.size:
            residuals += self.by_row(self.signs * variables[size:])
        violation = float(np.maximum(np.abs(residuals) - rows.noise * self.row_scales, 0).sum())
        if self.has_objective:
            cost = self.objective_scale * at.own.value
        else:
            distances = variables[:size] - self._centre
            cost = _core.dot(self._costs, variables[size:])
            cost += _core.dot(self._proximity * distances, distances) / 2
        barrier = _core.dot(self._damping, gaps) - float(np.log(gaps).sum())
        return Iterate(at, variables, gaps, residuals, violation, cost, barrier)

    def moved(self, iterate: Iterate, step: Array, gap_steps: Array, length: float) -> Iterate:
        variables = _core.combine(1, iterate.variables, length, step)
        return self.iterate(variables, _core.combine(1, iterate.gaps, length, gap_steps))

    def on_bounds(self, near: Iterate, variables: Array, is_reached: Array) -> Iterate:
        """With the variables exactly on these bounds. It keeps the gaps of the iterate `near`."""
        domain, held = self.constraints.objective.domain, self.bounded[is_reached]
        variables[held] = self._bounds[is_reached]
        x = domain.nearest(variables[: self.size] * self.scales)
        for side, bounds in zip((1, -1), domain.box(), strict=True):  # The scales may round them.
            own = held[(held < self.size) & (self.sides[is_reached] == side)]
            x[own] = bounds[own]
        return self.iterate(variables, near.gaps, self.constraints.at(x))

    def gradient(self, iterate: Iterate) -> Array:
        """Of the cost."""
        if self.has_objective:
            own = iterate.evaluation.own.gradient * self.column_scales * self.objective_scale
        else:
            own = self._proximity * (iterate.variables[: self.size] - self._centre)
        return np.concatenate([own, self._costs])

    def barrier_gradient(self, iterate: Iterate) -> Array:
        return self.by_variable(self.sides * (self._damping - 1 / iterate.gaps))

    def pull(self, iterate: Iterate, multipliers: Array) -> Array:
        """The transposed Jacobian of the equations, times their multipliers."""
        own = iterate.evaluation.transposed_times(multipliers * self.row_scales)
        return np.concatenate([own * self.column_scales, self.signs * multipliers[self.rows]])

    def curvatures(self, iterate: Iterate, bound_multipliers: Array) -> Array:
        """The diagonal that the bounds add to the Hessian, with that of the cost's own terms."""
        diagonal = self.by_variable(bound_multipliers / iterate.gaps)
        diagonal[: self.size] += self.is_fixed if self.has_objective else self._proximity
        return diagonal

    def gap_steps(self, step: Array) -> Array:
        return np.asarray(self.sides * step[self.bounded])

    def by_variable(self, for_bounds: Array) -> Array:
        return _sums(self.bounded, for_bounds, self.size + self.rows.size)

    def by_row(self, for_extras: Array) -> Array:
        return _sums(self.rows, for_extras, self.row_scales.size)

    def unscaled(self, multipliers: Array) -> Array:
        return np.asarray(multipliers * self.row_scales / self.objective_scale)

    def elastic(self, iterate: Iterate, mu: float) -> tuple["StandardForm", Iterate]:
        """The problem of the least violation near this iterate, and its start (section 3.3)."""
        form, count = copy.copy(self), self.row_scales.size
        form.has_objective, form._centre = False, iterate.variables[: self.size]
        form._proximity = math.sqrt(mu) / np.maximum(np.abs(form._centre), 1) ** 2
        form.rows = np.append(self.rows, np.tile(np.arange(count), 2))
        form.signs = np.append(self.signs, np.repeat([-1.0, 1.0], count))
        form._costs = np.append(self._costs, np.full(2 * count, PENALTY))
        form.bounded = np.append(self.bounded, iterate.variables.size + np.arange(2 * count))
        form.sides = np.append(self.sides, np.ones(2 * count))
        form._damping = np.append(self._damping, np.zeros(2 * count))
        # Equation 33, in a form without cancellation.
        residuals, unit = iterate.residuals, max(mu, _core.peak(iterate.residuals)) / PENALTY
        smaller = (unit + unit * unit / (np.hypot(residuals, unit) + np.abs(residuals))) / 2
        parts = [smaller + np.maximum(residuals, 0), smaller + np.maximum(-residuals, 0)]
        variables, gaps = (np.concatenate([old, *parts]) for old in iterate[1:3])
        return form, form.iterate(variables, gaps, iterate.evaluation)

    def without_elastic(self, iterate: Iterate) -> Iterate:
        variables = iterate.variables[: self.size + self.rows.size]
        return self.iterate(variables, iterate.gaps[: self.bounded.size], iterate.evaluation)


def _sums(indices: Array, terms: Array, size: int) -> Array:
    return np.bincount(indices, terms, size) if terms.size else np.zeros(size)
