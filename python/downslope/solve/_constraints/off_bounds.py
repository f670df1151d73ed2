"""The Lagrangian at points that only approach their bounds, as a barrier method's do."""

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.lagrangian import Lagrangian, LagrangianPoint
from downslope.solve._constraints.stacked import Constraints
from downslope.solve._problem.point import Point


class OffBoundsPoint(LagrangianPoint):
    problem: "OffBoundsLagrangian"

    def measure(self) -> None:
        """Each slope counts only over the room that its bound leaves (Coleman and Li, 1996)."""
        gradient, domain, x = self.gradient, self.problem.domain, self.x
        if domain.lower is not None and domain.upper is not None:
            room = np.where(gradient > 0, x - domain.lower, domain.upper - x)
            gradient = gradient * np.minimum(room / self.sizes, 1)
        self._set_norms(gradient)

    @property
    def gap(self) -> float:  # type: ignore[override]
        excess = np.maximum(np.abs(self.residuals) - self.problem.constraints.allowed, 0)
        return self.problem.bounds_gap + _core.absolute_dot(self.multipliers, excess)

    @property
    def is_feasible(self) -> bool:  # type: ignore[override]
        return self.evaluation.is_feasible and self.gap <= self.problem.most_gap

    def for_covariance(self) -> Point:
        point = super().for_covariance()
        point.knows_active_set = self.gap == 0
        return point


class OffBoundsLagrangian(Lagrangian):
    point_type = OffBoundsPoint

    def __init__(
        self, constraints: Constraints, multipliers: Array, bounds_gap: float, most_gap: float
    ) -> None:
        """A point may end a run only if its duality gap is at most `most_gap`."""
        super().__init__(constraints, multipliers)
        self.bounds_gap, self.most_gap = bounds_gap, most_gap
