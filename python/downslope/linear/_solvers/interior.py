"""The interior-point solver for piecewise linear losses. cpp/linear/interior.cpp has the steps."""

import math

import numpy as np

from downslope import _core
from downslope.linear._problem.duality import has_certificate, lower_bound
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import ROUNDING, Solver, Start

# The last steps gain several digits each, and settle which coefficients are zero. So the method's
# own gap is taken this far below the tolerance, but not into its rounding errors.
_BEYOND_TOLERANCE, _LEAST_AIM = 1e-3, 1e-13
_MARGIN = 100  # For the estimate of what the imbalance of the dual variables costs.
# It gives up after so many steps that each leave that much of the gap.
_PATIENCE, _STALLED = 8, 0.95
_WIDEST_START = 1e8  # Times the typical residual, of which half the digits then remain.
_SINGULAR = 1e-11  # An eigenvalue, with a diagonal of ones, that may owe much to rounding.


class Interior(Solver):
    """For one output and no set. Its iterations hardly depend on the scales or the penalty."""

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        super().__init__(problem, start, tol, seed)
        self._first, self.model = self.model, self.model.copy()
        # It diverges from a start that is much too near the kinks, so far targets count in full.
        scale, values = problem.score_scale, problem.loss.magnitudes(problem.seen)
        if values is not None:
            full = problem.mean(np.abs(values - problem.target_mean))
            scale = min(max(scale, full), _WIDEST_START * scale)
        l1 = problem.penalty.kinks
        self._method = _core.InteriorPoint(problem.term, problem.features, l1, self.model, scale)
        self._aim = max(_BEYOND_TOLERANCE * tol, _LEAST_AIM)
        self._own_gap, self._stalls = math.inf, 0

    def advance(self) -> None:
        before = self._own_gap
        self.objective, self._own_gap = self._method.advance()
        self._stalls = 0 if self._own_gap < _STALLED * before else self._stalls + 1
        has_arrived = self._own_gap <= self._aim * self.problem.error_unit(self.objective)
        if has_arrived or self._stalls >= _PATIENCE:
            self._finish()

    @property
    def may_be_singular(self) -> bool:
        if self.error > self.tol:
            return True
        problem, none = self.problem, np.empty((self.problem.data.rows, 0))
        products = _core.cross_products(
            problem.data.in_place, None, problem.weights, *problem.centre, none
        )
        varies = np.append(problem.spread > 0, problem.fit_intercept)
        products = np.ascontiguousarray(products[varies][:, varies])
        return _core.solve_positive(products, np.empty((0, len(products)))) < _SINGULAR

    def _finish(self) -> None:
        problem, self.done, self.duals = self.problem, True, np.empty(self.problem.data.rows)
        imbalance, tracked = self._method.finish(self.duals), self.objective
        self.objective = problem.objective(self.model)
        noise = ROUNDING * self.objective
        if (
            not self.objective
            <= (first := problem.objective(self._first)) + problem.loss_scale + noise
        ):
            self.model, self.objective, self.duals = self._first, first, None
            return
        excess = self._own_gap + max(self.objective - tracked - noise, 0)
        excess += _MARGIN * imbalance * problem.error_unit(self.objective)
        if has_certificate(problem):
            self.gap = max(self.objective - lower_bound(problem, self.duals), 0.0)
            excess = min(excess, self.gap) if self.gap <= noise else self.gap
        self.error = problem.error(excess if excess >= 0 else math.inf, self.objective)
