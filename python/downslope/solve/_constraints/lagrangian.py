"""The Lagrangian L = f + λᵀ(c - limit), and its augmented form, as problems to minimize.

A multiplier is positive where a constraint presses on its upper limit, and negative at the lower.
"""

import functools
import math
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Constraints, Evaluation
from downslope.solve._problem.arrays import Product, dense, matrix_product
from downslope.solve._problem.differences import Differences
from downslope.solve._problem.point import Point, Problem
from downslope.solve._tracking.result import KKT


class LagrangianPoint(Point):
    """Its gradient is that of the plain Lagrangian, under `multipliers`.

    `residuals` say how far each row is from being feasible and complementary to its multiplier.
    """

    problem: "Lagrangian"
    gap = 0.0  # By how much a barrier still keeps f above its minimum.
    earlier_gap = 0.0  # That of the last iterate, which still bounds the error in their limit.

    def __init__(
        self,
        problem: "Lagrangian",
        evaluation: Evaluation,
        multipliers: Array,
        residuals: Array,
        terms: tuple[float, float],
    ) -> None:
        """`terms` are the sum of what the constraints add, and that of the magnitudes."""
        self.evaluation, self.multipliers, self.residuals = evaluation, multipliers, residuals
        self._terms = terms
        super().__init__(problem, evaluation.x, evaluation.own.smooth + terms[0])

    @property
    def own(self) -> Point:
        return self.evaluation.own

    @property
    def is_feasible(self) -> bool:  # type: ignore[override]
        """Whether the constraints hold, and only active ones have multipliers."""
        allowed = self.problem.constraints.allowed
        violations = self.evaluation.violations
        return _core.is_within(violations, allowed) and _core.is_within(self.residuals, allowed)

    @property
    def noise(self) -> float:
        constraints = self.problem.constraints
        own = constraints.objective.noise(abs(self.evaluation.own.value) + self._terms[1])
        return own + _core.absolute_dot(self.multipliers, constraints.noise)

    def figures(self) -> dict[str, float]:
        row, here = super().figures(), self.evaluation
        row["fun"], row["violation"] = here.own.value, _core.peak(here.violations)
        return row

    def state(self) -> dict[str, Any]:
        return {"constr_violation": _core.peak(self.evaluation.violations)}

    def optimality(self) -> dict[str, Any]:
        constraints, multipliers = self.problem.constraints, self.multipliers
        products = multipliers * constraints.limits.slacks(self.evaluation.values, multipliers)
        return {
            "multipliers": [
                multipliers[rows].reshape(block.shape or (1,)) for rows, block in constraints.blocks
            ],
            "dual_value": self.own.value + float(products.sum()),
            "kkt": KKT(
                _core.peak(self.projected_gradient) if self.has_gradient else math.nan,
                _core.peak(self.evaluation.violations),
                _core.peak(products[constraints.lower < constraints.upper]),
            ),
        }

    def for_covariance(self) -> Point:
        return Lagrangian(self.problem.constraints, self.multipliers).on(self.evaluation)

    def active_normals(self) -> Array:
        constraints = self.problem.constraints
        is_active = (self.multipliers != 0) | (constraints.lower == constraints.upper)
        return np.asarray(self.evaluation.jacobian[is_active])


class Lagrangian(Problem):
    point_type = LagrangianPoint

    def __init__(self, constraints: Constraints, multipliers: Array) -> None:
        self.constraints, self.multipliers = constraints, multipliers
        objective = constraints.objective
        self.domain, self.eps = objective.domain, objective.eps
        self.scales, self.metric = objective.scales, objective.metric
        self.scales_are_known = objective.scales_are_known
        self.gradient_is_given = constraints.gradient_is_given
        self.has_hessian = constraints.has_hessians
        self.gradient_is_exact = not constraints.differences_in_use

    def on(self, evaluation: Evaluation) -> LagrangianPoint:
        known = self.multipliers
        residuals = self.constraints.limits.slacks(evaluation.values, known)
        terms = _core.dot(known, residuals), _core.absolute_dot(known, residuals)
        return self.point_type(self, evaluation, known, residuals, terms)

    def at(self, x: Array) -> LagrangianPoint:
        return self.on(self.constraints.at(x))

    def probe(self, x: Array) -> LagrangianPoint:
        return self.on(self.constraints.probe(x))

    def gradient(self, point: Any) -> Array:
        return np.asarray(point.own.gradient + point.evaluation.transposed_times(point.multipliers))

    def gradient_at(self, x: Array) -> Array:
        if not self.gradient_is_exact:
            return self.probe(x).gradient
        gradient = self.constraints.objective.gradient_at(x)  # No values are needed.
        for rows, block in self.constraints.blocks:
            if self.multipliers[rows].any():
                gradient += self.multipliers[rows] @ block.jacobian(x, block.first_values)
        return gradient

    def is_calibrated(self, point: Point) -> bool:
        return self.constraints.objective.is_calibrated(point.own)

    def calibrate(self, point: Any) -> LagrangianPoint:
        return self.on(self.constraints.calibrate(point.evaluation))

    def renew(self, point: Any) -> LagrangianPoint:
        return self.on(self.constraints.renew(point.evaluation))

    def differences_in_use(self) -> list[Differences]:
        return self.constraints.differences_in_use

    def gradient_errors(self, point: Any) -> Array | float:
        errors = self.constraints.objective.gradient_errors(point.own)
        for rows, block in self.constraints.blocks:
            if not block.jacobian_is_exact and point.multipliers[rows].any():
                magnitude = float(self.constraints.magnitudes[rows].max())
                weight = np.abs(point.multipliers[rows]).sum()
                errors = errors + weight * block.differences.errors(point.x, magnitude, self.eps)
        return errors

    def hessian(self, point: Any) -> Product:
        """From each Hessian that the caller gives, and by differences for the rest."""
        constraints, x, multipliers = self.constraints, point.x, point.multipliers
        if not (constraints.objective.has_hessian or any(b.hess for _, b in constraints.blocks)):
            return super().hessian(point)
        products, lacking = [constraints.objective.hessian(point.own)], np.zeros(multipliers.size)
        for rows, block in constraints.blocks:
            if block.hess and multipliers[rows].any():
                matrix = block.given_hessian(x, multipliers[rows])
                products.append(matrix_product("a constraint's Hessian", matrix, x.size))
            elif not block.is_linear:
                lacking[rows] = multipliers[rows]
        if lacking.any():

            def pull(z: Array) -> Array:
                here = Evaluation(constraints, Point(self, z, 0), constraints.values_at(z))
                return here.transposed_times(lacking)

            for differences in self.differences_in_use():
                differences.go_central()
            products.append(self._differenced(pull, x, pull(x)))
        products += self._penalty_products(point)
        return lambda v: sum((product(v) for product in products), np.zeros(v.size))

    def _penalty_products(self, point: Any) -> list[Product]:
        return []

    def hessian_matrix(self, point: Any) -> Array:
        if not self.has_hessian:
            return super().hessian_matrix(point)
        matrix = self.constraints.objective.hessian_matrix(point.own)
        for rows, block in self.constraints.blocks:
            if block.hess and point.multipliers[rows].any():
                matrix += dense(block.given_hessian(point.x, point.multipliers[rows]))
        return matrix


class AugmentedLagrangian(Lagrangian):
    """f + Σ (m² - λ²) / 2ρ, where m = λ + ρ·r and r = c - clip(c + λ/ρ, lower, upper).

    Its gradient is that of the plain Lagrangian under the multipliers m.
    """

    def __init__(self, constraints: Constraints, multipliers: Array, penalties: Array) -> None:
        super().__init__(constraints, multipliers)
        self._penalties, self.has_hessian = penalties, False

    def on(self, evaluation: Evaluation) -> LagrangianPoint:
        known, penalties, values = self.multipliers, self._penalties, evaluation.values
        shifted = values + known / penalties
        limits = np.minimum(np.maximum(shifted, self.constraints.lower), self.constraints.upper)
        is_slack = (self.constraints.lower < shifted) & (shifted < self.constraints.upper)
        residuals = np.where(is_slack, -known / penalties, values - limits)
        multipliers = np.where(is_slack, 0, known + penalties * residuals)
        terms = residuals * (known + penalties * residuals / 2)
        sums = float(terms.sum()), _core.l1_norm(terms)
        return LagrangianPoint(self, evaluation, multipliers, residuals, sums)

    def gradient_at(self, x: Array) -> Array:
        return self.probe(x).gradient

    def _penalty_products(self, point: Any) -> list[Product]:
        is_active = (point.multipliers != 0) | (self.constraints.lower == self.constraints.upper)
        weights = self._penalties * is_active
        return [
            functools.partial(_normal_times, matrix, weights[rows])
            for rows, matrix in point.evaluation.sparse_pieces
        ]


def _normal_times(matrix: _core.SparseRows, weights: Array, vector: Array) -> Array:
    return matrix.normal_times(vector, weights)
