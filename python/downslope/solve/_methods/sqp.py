"""SQP on the caller's problem. cpp/solve/sqp.h has its subproblem and its line search."""

from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.lagrangian import LagrangianPoint
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.base import first_extent
from downslope.solve._methods.lagrangian_hessian import convexified
from downslope.solve._methods.saddles import missed_negative_curvature, step_from_saddle

# The step from a saddle, as a share of x. It leaves curved constraints by the square of that. If a
# few shorter ones fail too, a constraint that is active without a multiplier is in the way.
_SADDLE_STEP, _SADDLE_TRIALS = 0.1, 3


class Solution(NamedTuple):
    step: Array
    multipliers: Array
    is_elastic: bool  # Whether the linearized constraints are inconsistent, and only penalized.


class Sqp:
    def __init__(self, start: Evaluation) -> None:
        self._constraints = rows = start.constraints
        problem, domain = start.own.problem, start.own.problem.domain
        are_estimated = problem.scales is not None and not problem.scales_are_known
        limits = domain.lower, domain.upper, rows.lower, rows.upper
        self._steps = _core.Sqp(domain.size, *limits, problem.scales, are_estimated)
        self.forget_merits = self._steps.forget_merits
        self.reset(start)

    def reset(self, here: Evaluation) -> None:
        """Start from a diagonal Hessian, under which a gradient step changes x by its scale."""
        scales = here.own.problem.scales
        extent = first_extent(here.x if scales is None else here.x / scales)
        self._steps.reset(here.own.gradient, extent)

    def use_hessian_at(self, point: LagrangianPoint) -> bool:
        """Replace the model with the Hessian itself, exact or by differences, if it is finite."""
        normals = np.concatenate([point.active_normals(), np.eye(point.x.size)[point.is_held]])
        hessian = point.problem.hessian_matrix(point)
        convex = convexified(hessian, normals, point.sizes, self._steps.typical_curvature)
        if convex is not None:
            self._steps.start_from(convex)
        return convex is not None

    def leave_saddle(self, point: LagrangianPoint) -> Evaluation | None:
        """A point near a stationary one, from which the run can reach a lower one."""
        if (direction := missed_negative_curvature(point, self._steps.steps)) is None:
            return None
        is_slack = (point.multipliers == 0) & (self._constraints.lower < self._constraints.upper)

        def keeps_slack_rows(trial: Any) -> bool:
            return bool(
                np.all((trial.evaluation.violations <= self._constraints.allowed)[is_slack])
            )

        lower: Any = step_from_saddle(
            point, direction, _SADDLE_STEP, _SADDLE_TRIALS, keeps_slack_rows
        )
        self.forget_merits()
        return None if lower is None else lower.evaluation

    def propose(self, here: Evaluation) -> Solution | None:
        own, rows = here.own, self._constraints
        at = here.x, own.value, own.gradient, here.values, here.jacobian
        if (solution := self._steps.propose(*at, rows.magnitudes, rows.allowed)) is None:
            self.reset(here)  # Rounding has made the model singular.
            solution = self._steps.propose(*at, rows.magnitudes, rows.allowed)
        return solution and Solution(*solution)

    def learn(self, new: Evaluation) -> None:
        """From the step that has led here from the last proposal's point."""
        self._steps.learn(new.x, new.own.gradient, new.jacobian)

    def run_batch(self, batch: _core.Batch, row_weights: Array) -> None:
        """Step on in C++, from the point of the last proposal."""
        rows = self._constraints
        measures = rows.least_magnitudes, row_weights, rows.allowed, rows.noise, rows.tolerance
        self._steps.run_batch(batch, rows.values_at, rows.jacobian_at, *measures)

    def search(self, here: Evaluation) -> Evaluation | None:
        """Along the step that has just been proposed for this point."""
        rows = self._constraints
        new: Evaluation | None = self._steps.search(rows.at, here.own.noise, rows.noise)
        return new
