"""Least squares through a Gram matrix."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.duality import has_certificate
from downslope.linear._problem.gram import (
    WELL_CONDITIONED,
    Gram,
    centred_targets,
    feature_means,
    row_products,
)
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import ROUNDING, Solver, Start

# Sweeps end when no slope is off by more than this share of the tolerance times the L1 penalty, or
# when they gain this share of the target's variance, which is rounding error.
_SLOPE_ACCURACY, _ROUNDING_GAIN = 1e-2, 1e-30
# The estimate of the least eigenvalue is from above, and taken to be within this factor.
_EIGENVALUE_MARGIN = 100


def negligible_gain(gram: Gram, l1: float, tol: float, output: int = 0) -> float:
    """Of a sweep, at which coordinate descent has done enough."""
    deviations = gram.deviations
    widest = float(deviations[: gram.columns].max()) or 1.0
    floor = _ROUNDING_GAIN * float(deviations[gram.columns + output]) ** 2
    return max(min(_SLOPE_ACCURACY * tol * l1 / widest, 1e100) ** 2 / 2, floor)


def errors_on_gram(
    problem: Problem, w: Array, gradients: Array, terms: Array, tol: float
) -> tuple[Array, Array, list[float]]:
    """The objectives, gaps and errors, for rows as in `Gram.judge`."""
    gram, parts = Gram.of(problem), [part for _, part in problem.parts]
    parts = parts if problem.is_split else parts * len(w)
    for is_last in (False, True):
        least = gram.least_eigenvalue if is_last else 0.0
        least = least / _EIGENVALUE_MARGIN if least > WELL_CONDITIONED else 0.0
        objectives, gaps = gram.judge(w, gradients, terms, least)
        errors = [*map(Problem.error, parts, gaps.tolist(), objectives.tolist())]
        if max(errors) <= max(tol, ROUNDING):
            break
    return objectives, gaps, errors


class _OnGram(Solver):
    def _take(self, w: Array, gradients: Array, terms: Array) -> None:
        problem = self.problem
        objectives, gaps, errors = errors_on_gram(problem, w, gradients, terms, self.tol)
        self.model = problem.data.pack(w, Gram.of(problem).intercepts(w))
        self.objective, self.error = float(objectives.sum()), max(errors)
        self.gap = float(gaps.sum()) if has_certificate(problem) else math.nan

    def _terms(self) -> Array:
        penalty, features = self.problem.penalty, np.arange(self.problem.data.columns)
        return np.array([penalty.terms(k, features) for k in range(self.problem.outputs)])


class CoordinatesOnGram(_OnGram):
    """Coordinate descent for tall data. A step costs no more than the features are many."""

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        super().__init__(problem, start, tol, seed)
        self._gram, self._w = Gram.of(problem), problem.data.unpack(self.model)[0].copy()
        mixed = self._gram.mixed
        self._gradients = self._gram.gradients(self._w, mixed) if self._w.any() else -mixed

    def advance(self) -> None:
        gram, terms, before, have_ended = self._gram, self._terms(), self.objective, True
        for k, (w, gradient) in enumerate(zip(self._w, self._gradients, strict=True)):
            negligible = negligible_gain(gram, self.problem.penalty.threshold, self.tol, k)
            kernel = _core.PenaltyTerms(terms[k])
            have_ended &= _core.descend_on_matrix(gram.matrix, gradient, kernel, 0, negligible, w)[
                0
            ]
        self._take(self._w, self._gradients, terms)
        is_idle = before - self.objective <= ROUNDING * self.objective
        self.done = self.error <= self.tol or (have_ended and is_idle)


class Direct(_OnGram):
    """Ridge regression by one Cholesky factorization, of the features' or the rows' products."""

    def advance(self) -> None:
        problem, self.done = self.problem, True
        is_wide = problem.data.columns > problem.data.rows and problem.penalty.least_ridge > 0
        is_reliable = self._solve_by_rows() if is_wide else self._solve_by_features()
        if self.error > max(self.tol, ROUNDING) and not is_reliable:
            self._check()
        elif self.error > max(self.tol, ROUNDING):  # The gap cannot show it.
            self.gap, self.error = math.nan, 0.0

    def _solve_by_features(self) -> bool:
        gram, terms = Gram.of(self.problem), self._terms()
        matrix, w = gram.matrix[: gram.columns, : gram.columns].copy(), gram.mixed.copy()
        matrix.flat[:: gram.columns + 1] += terms[0, 1]
        if not (least := _core.solve_positive(matrix, w)):
            w[...] = 0
        del matrix
        if not self.problem.penalty.has_ridge:
            gram.least_eigenvalue = least
        self._take(w, gram.gradients(w, gram.mixed), terms)
        return least > WELL_CONDITIONED

    def _solve_by_rows(self) -> bool:
        problem, data, inverse_l2 = self.problem, self.problem.data, 1 / self.problem.penalty.ridge
        kernel, means = row_products(problem, inverse_l2), feature_means(problem)
        roots = np.sqrt(problem.weights)
        kernel.flat[:: data.rows + 1] += 1
        solution = np.multiply(centred_targets(problem).T, roots, order="C")
        if not (least := _core.solve_positive(kernel, solution)):
            solution[...] = 0
        duals = (solution * roots).T
        w = (data.correlations(duals) - np.outer(duals.sum(axis=0), means)) * inverse_l2
        self.model = data.pack(w, problem.target_mean - np.einsum("kj,j->k", w, means))
        self._check()
        # The products are those of the features as they are, and a large mean then cancels.
        return least > WELL_CONDITIONED * max(1, _core.dot(means * means, inverse_l2))
