"""Constraints by the augmented Lagrangian (Hestenes, 1969; Powell, 1969; Rockafellar, 1973).

Each round minimizes f + Σ (m² - λ²) / 2ρ over the set, where m = λ + ρ·c(x), cut off at zero for an
inequality. m then becomes the new λ, and ρ grows unless the violation has fallen well. The gradient
of that sum is the gradient of the plain Lagrangian f + mᵀc, so each round ends at a point that is
stationary for its multipliers, and only feasibility is left to converge.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve import _verdicts
from downslope.solve._constraints import BoundConstraint, _Constraint, row_sizes
from downslope.solve._loop import Run, descend
from downslope.solve._methods import Method
from downslope.solve._objective import Objective, Point, Problem
from downslope.solve._result import KKT, Result, Status, Verdict
from downslope.solve._verdicts import Yardstick

_MOST_ROUNDS = 100
_SOLVED = Verdict(Status.CONVERGED, "The optimality conditions hold, within the tolerance.")
_INFEASIBLE = Verdict(
    Status.INFEASIBLE,
    "The constraints could not be met: their violation stopped falling. Check that they and the "
    "set have a point in common; if they are not convex, start elsewhere.",
)
_ROUND_ENDS = (Status.CONVERGED, Status.STALLED)


class LagrangianPoint(Point):
    """Adds the objective's own point, the constraints' values and the multipliers m."""

    def __init__(self, problem: "Lagrangian", own: Point, values: Array) -> None:
        known, penalties = problem.multipliers, problem.penalties
        self.own, self.values = own, values
        # How far from feasible and complementary: c, or for an inequality max(c, -λ/ρ).
        self.defects = np.maximum(values, np.where(problem.one_sided, -known / penalties, -np.inf))
        self.multipliers = known + penalties * self.defects
        self.multipliers[problem.one_sided & (self.defects > values)] = 0
        self.violations = np.where(problem.one_sided, np.maximum(values, 0), np.abs(values))
        terms = self.defects * (known + penalties * self.defects / 2)
        self._magnitude = abs(own.value) + float(np.abs(terms).sum())
        super().__init__(problem, own.x, own.smooth + float(terms.sum()))

    @property
    def noise(self) -> float:
        assert isinstance(self.problem, Lagrangian)
        rounded = float(np.abs(self.multipliers) @ self.problem.extents)
        return 64 * self.problem.eps * (self._magnitude + rounded)


class Lagrangian(Problem):
    """All constraints are stacked into one vector c."""

    def __init__(self, objective: Objective, constraints: Sequence[_Constraint], x: Array) -> None:
        self.objective, self.domain, self.unit = objective, objective.domain, objective.unit
        self._parts = [BoundConstraint(i, c, objective) for i, c in enumerate(constraints)]
        self.first_values = [part.values(x) for part in self._parts]
        counts = [len(values) for values in self.first_values]
        self._cuts = np.cumsum(counts)[:-1]
        self.one_sided = np.repeat([part.is_inequality for part in self._parts], counts)
        self.multipliers, self.penalties = np.zeros(sum(counts)), np.ones(sum(counts))
        self.extents = np.zeros(sum(counts))  # The size of the terms that each c adds up.
        given = [objective.gradient_is_given, *(part.jac is not None for part in self._parts)]
        self.gradient_is_given = any(given)

    @property
    def eps(self) -> float:  # type: ignore[override]
        return self.objective.eps

    def at(self, x: Array) -> LagrangianPoint:
        values = np.concatenate([part.values(x) for part in self._parts])
        return LagrangianPoint(self, self.objective.at(x), values)

    def _jacobians(self, point: LagrangianPoint, wanted: Array) -> list[tuple[Array, Array]]:
        """Each constraint that has a wanted entry: those entries, and its Jacobian."""
        pieces = np.split(point.values, self._cuts), np.split(wanted, self._cuts)
        return [
            (weights, part.jacobian(point.x, values))
            for part, values, weights in zip(self._parts, *pieces, strict=True)
            if weights.any()
        ]

    def gradient(self, point: Point) -> Array:
        assert isinstance(point, LagrangianPoint)
        gradient = point.own.gradient
        for weights, jacobian in self._jacobians(point, point.multipliers):
            gradient = _core.combine(1, gradient, 1, np.asarray(jacobian.T @ weights, np.float64))
        return gradient

    def slopes(self, point: LagrangianPoint) -> Array:
        """The largest entry of each constraint's gradient."""
        jacobians = self._jacobians(point, np.ones_like(point.values))
        return np.concatenate([np.zeros(0), *(row_sizes(jacobian) for _, jacobian in jacobians)])

    def describe(self, point: LagrangianPoint, result: Result) -> None:
        """Fill in the multipliers, the dual value and the residuals."""
        pieces = zip(self._parts, np.split(point.multipliers, self._cuts), strict=True)
        result.multipliers = [piece.reshape(part.shape or (1,)) for part, piece in pieces]
        products = point.multipliers * point.values
        result.dual_value = point.own.value + float(products.sum())
        result.kkt = KKT(
            _core.peak(point.slope) if point.is_finite else math.nan,
            float(point.violations.max(initial=0)),
            float(np.abs(products[self.one_sided]).max(initial=0)),
        )


class _Rounds:
    def __init__(self, lagrangian: Lagrangian, run: Run, start: LagrangianPoint, tol: float):
        self._lagrangian, self._run, self._tol = lagrangian, run, tol
        self._first_sizes = self._sizes = self._measure(start, 0.0)
        # The penalty starts at ten times the objective, if a constraint is off by the size of x.
        extent, own = max(1, _core.peak(start.x)), start.own
        self._strength = 10 * (_core.peak(own.gradient) + lagrangian.domain.l1 or 1) / extent
        self._strength /= max(1, float(np.sum((start.violations / self._sizes / extent) ** 2)))

    def _measure(self, point: LagrangianPoint, least: Array | float) -> Array:
        """How fast each constraint changes with x, which makes their penalties comparable."""
        slopes, extent = self._lagrangian.slopes(point), max(1, _core.peak(point.x))
        sizes = np.maximum(np.maximum(slopes, np.abs(point.values) / extent / 100), least)
        self._lagrangian.extents = slopes * _core.peak(point.x)
        return np.where((sizes > 0) & (sizes < np.inf), sizes, 1.0)

    def _allowed(self) -> Array:
        rounding = 100 * self._lagrangian.eps * self._lagrangian.extents
        return np.asarray(self._tol * np.minimum(self._sizes, 1) + rounding)

    def _is_admissible(self, point: LagrangianPoint) -> bool:
        return bool(np.all(np.abs(point.defects) <= self._allowed()))

    def observe(self, point: Point) -> Verdict | None:
        assert isinstance(point, LagrangianPoint)
        row = {
            "fun": point.own.value,
            "grad_norm": point.slope_norm,
            "violation": float(point.violations.max(initial=0)),
        }
        verdict = self._run.report(point, row, self._is_admissible(point))
        strayed = np.max(point.violations / self._sizes, initial=0) > self._leash
        return verdict or (_verdicts.UNBOUNDED if strayed else None)

    def begin(self, point: LagrangianPoint) -> LagrangianPoint:
        """The same point, under the multipliers and penalties of a new round."""
        self._lagrangian.penalties = self._strength / self._sizes / self._sizes
        violation = np.max(point.violations / self._sizes, initial=1)
        self._leash = 1e8 * max(violation, _core.peak(point.x))
        return LagrangianPoint(self._lagrangian, point.own, point.values)

    def solve(
        self, point: LagrangianPoint, new_method: Callable[[], Method]
    ) -> tuple[Point, Verdict]:
        run, point = self._run, self.begin(point)
        if verdict := self.observe(point):
            return point, verdict
        yardstick = Yardstick(point)
        final = 0 if run.monitor._has_goal() else new_method().tolerance
        tolerance, last_defect, least_violation, fruitless = 1e-3, math.inf, math.inf, 0
        for _ in range(_MOST_ROUNDS):
            start, tolerance = self.begin(point), max(tolerance, final)
            end, verdict = descend(start, new_method(), run, yardstick, tolerance, self.observe)
            assert isinstance(end, LagrangianPoint)
            if verdict is _verdicts.UNBOUNDED and fruitless < 8:
                # Far from the constraints, f may fall faster than a weak penalty rises.
                self._strength, fruitless = 30 * self._strength, fruitless + 1
                continue
            if verdict.status not in _ROUND_ENDS or run.monitor._verdict:
                return end, verdict

            point = end
            self._sizes = self._measure(point, 1e-4 * self._first_sizes)
            if self._is_admissible(point):
                if verdict is not _verdicts.STATIONARY:
                    nearly = yardstick.is_stationary(point, 1e-6)
                    return point, _SOLVED if verdict.success or nearly else verdict
                if point.slope_norm == 0 or (final and yardstick.is_stationary(point, final)):
                    return point, _SOLVED
                tolerance = min(tolerance, 10 * final)
            else:
                violation = float(np.max(point.violations / self._first_sizes))
                if violation < 0.7 * least_violation or np.all(point.violations <= self._allowed()):
                    least_violation, fruitless = violation or math.inf, 0
                elif (fruitless := fruitless + 1) >= 10:
                    return point, _INFEASIBLE
            defect = float(np.max(np.abs(point.defects) / self._first_sizes, initial=0))
            if defect > 0.1 * last_defect and not self._is_admissible(point):
                self._strength *= 10
            self._lagrangian.multipliers, last_defect = point.multipliers, defect
            tolerance /= 10
        return point, _verdicts.STALLED


def solve_constrained(
    lagrangian: Lagrangian, x: Array, new_method: Callable[[], Method], run: Run, tol: float
) -> tuple[Point, Verdict]:
    values = np.concatenate(lagrangian.first_values)
    start = LagrangianPoint(lagrangian, lagrangian.objective.at(x), values)
    if not (np.isfinite(values).all() and start.is_finite):
        run.report(start, {"fun": start.own.value, "grad_norm": math.nan}, False)
        return start, _verdicts.NON_FINITE
    point, verdict = _Rounds(lagrangian, run, start, tol).solve(start, new_method)
    checked = verdict.status in (Status.CONVERGED, Status.INFEASIBLE)
    if checked and _verdicts.gradient_is_wrong(point, Yardstick(start)):
        verdict = _verdicts.WRONG_GRADIENT
    return point, verdict
