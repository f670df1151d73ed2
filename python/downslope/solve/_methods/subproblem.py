"""SQP's quadratic subproblem, with an elastic mode for linearizations that are inconsistent."""

from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Evaluation

# A row's penalty is a weight times the objective's change over x, per magnitude of that row. The
# largest weight leaves the objective a few digits beside the violations.
_FIRST_WEIGHT, _LARGEST_WEIGHT, _WEIGHT_GROWTH = 1e1, 1e10, 10
# The elastic step must achieve this share of the best reduction in the linearized violation
# (Byrd, Nocedal and Waltz, 2008).
_STEERING_SHARE = 0.1
# Constraints that only a step of this many times the step limit could meet count as inconsistent.
_OUT_OF_REACH = 1e2


class Solution(NamedTuple):
    step: Array
    multipliers: Array
    bound_multipliers: Array
    penalties: Array | None  # In the elastic mode: the weights of the violations.


class Subproblem:
    """Minimize gᵀd + ½·dᵀB·d within the bounds, subject to the linearized constraints."""

    def __init__(self, start: Evaluation) -> None:
        domain, size = start.own.problem.domain, start.x.size
        self._constraints = start.constraints
        self.lower = np.full(size, -np.inf) if domain.lower is None else domain.lower
        self.upper = np.full(size, np.inf) if domain.upper is None else domain.upper
        self._lower = np.concatenate([self._constraints.lower, self.lower])
        self._upper = np.concatenate([self._constraints.upper, self.upper])
        self._hard, self._exact = np.full(size, np.inf), np.zeros(size)
        self._weight, self._unit_penalties = _FIRST_WEIGHT, np.zeros(0)
        self._radius: Array | None = None

    def solve(self, here: Evaluation, hessian: Array, limit: float) -> Solution | None:
        """`limit` is the longest step that will be taken, in the variables' sizes."""
        sizes, self._radius = here.own.sizes, None
        change = _core.peak(here.own.gradient * sizes) + float(
            np.max(np.diag(hessian) * sizes * sizes)
        )
        units = change / self._constraints.magnitudes
        plain = self._solve(here, hessian, here.values, _LARGEST_WEIGHT * units)
        if plain is None:
            return None
        is_near = here.is_feasible or _core.peak(plain.step / sizes) <= _OUT_OF_REACH * limit
        if is_near and np.all(np.abs(plain.multipliers) < _LARGEST_WEIGHT * units):
            self._weight, self._unit_penalties = _FIRST_WEIGHT, np.zeros(0)
            return plain
        if not self._unit_penalties.size:  # They stay, so that there is one function to lower.
            self._unit_penalties = (
                _core.peak(here.own.gradient * sizes) or change
            ) / self._constraints.magnitudes
        self._radius = limit * sizes
        return self._elastic(here, hessian)

    def correct(
        self, here: Evaluation, hessian: Array, first: Solution, trial: Evaluation
    ) -> Solution | None:
        """The second-order correction: the step for the constraints as they are at `trial`."""
        values = trial.values - here.jacobian @ (trial.x - here.x)
        caps = np.full(values.size, np.inf) if first.penalties is None else first.penalties
        return self._solve(here, hessian, values, caps)

    def _elastic(self, here: Evaluation, hessian: Array) -> Solution | None:
        """Violations are penalized, by the least weight at which the step reduces them fairly."""
        units = self._unit_penalties

        def reduction(solution: Solution) -> float:
            left = self._constraints.violations(here.values + here.jacobian @ solution.step)
            return float(units @ (here.violations - left))

        best = self._solve(here, hessian, here.values, _LARGEST_WEIGHT * units)
        while best is not None:
            solution = self._solve(here, hessian, here.values, self._weight * units)
            is_fair = solution and reduction(solution) >= _STEERING_SHARE * reduction(best)
            if is_fair or self._weight >= _LARGEST_WEIGHT:
                return solution and solution._replace(penalties=self._weight * units)
            self._weight *= _WEIGHT_GROWTH
        return None

    def _solve(
        self, here: Evaluation, hessian: Array, values: Array, caps: Array
    ) -> Solution | None:
        at, rows = np.concatenate([values, here.x]), values.size
        lower, upper = self._lower - at, self._upper - at
        if self._radius is not None:
            np.maximum(lower[rows:], -self._radius, out=lower[rows:])
            np.minimum(upper[rows:], self._radius, out=upper[rows:])
        solved = _core.solve_quadratic(
            hessian,
            here.own.gradient,
            here.jacobian,
            lower,
            upper,
            np.concatenate([caps, self._hard]),
            np.concatenate([self._constraints.allowed, self._exact]),
        )
        return solved and Solution(solved[0], solved[1][:rows], solved[1][rows:], None)
