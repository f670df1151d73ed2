"""Of all models with the least squares, the one with the shortest coefficients."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from downslope import _core, solve
from downslope._engine.checks import Array
from downslope.linear._problem.gram import Gram, centred_targets, feature_means, unit_diagonal
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs

# A Gram matrix gives a solution ten digits while its least eigenvalue is this share of the largest.
# Below the second share, an eigenvalue may be rounding error.
_ACCURATE_SPECTRUM, _ROUNDED_SPECTRUM = 1e-6, 1e-14
_HARMLESS = 1e-10  # A change in the predictions, in squares, as a share of the targets'.
_REFINEMENTS = 2  # Each is a pass, and gains at least two digits above the default cutoff.
_EXPECTED_PRODUCTS = 50  # Of conjugate gradients without a preconditioner.
# Those are run for this many times the features, which would do once in exact arithmetic.
_PRODUCTS_PER_FEATURE = 4


class LeastNorm(NamedTuple):
    model: Array
    singular_values: Array | None = None  # Of the centred, weighted features, if they are dense.
    rank: int | None = None
    is_solved: bool = True


def least_norm_solution(problem: Problem, cutoff: float) -> LeastNorm:
    """With the features in standard units, singular values below `cutoff` times the largest count
    as zero. So no feature is lost for being small beside another."""
    data = problem.data
    if data.is_sparse:
        cost = costs.gram(problem) + costs.eigenvalues(data.columns)
        if cost > _EXPECTED_PRODUCTS * costs.one_pass(problem) or data.rows <= data.columns:
            return _by_conjugate_gradients(problem, cutoff)
    found = _by_gram(problem, cutoff) if data.rows > data.columns else None
    if data.is_sparse:
        return LeastNorm(found.model) if found else _by_conjugate_gradients(problem, cutoff)
    return found or _by_singular_values(problem, cutoff)


def _by_gram(problem: Problem, cutoff: float) -> LeastNorm | None:
    """None if the matrix is too coarse to tell the rank."""
    gram, data = Gram.of(problem), problem.data
    features, w = gram.matrix[: data.columns, : data.columns], gram.mixed.copy()
    squares = np.linalg.eigvalsh(features) if not data.is_sparse else None
    if (
        squares is not None
        and squares[0] > max(_ACCURATE_SPECTRUM, data.columns * cutoff**2) * squares[-1]
    ):
        _core.solve_positive(features.copy(), w)
        return LeastNorm(data.pack(w, gram.intercepts(w)), np.sqrt(squares[::-1]), data.columns)
    scaled, units = unit_diagonal(features)
    values, vectors = np.linalg.eigh(scaled)
    if cutoff**2 < _ROUNDED_SPECTRUM and values[0] < _ACCURATE_SPECTRUM**2 * values[-1]:
        return None
    kept = values > cutoff**2 * values[-1]
    basis, inverse = vectors[:, kept] / units[:, None], 1 / values[kept]
    w = gram.mixed @ basis * inverse @ basis.T
    for _ in range(_REFINEMENTS * bool(np.any(values[kept] < _ACCURATE_SPECTRUM * values[-1]))):
        sums = np.zeros(problem.size)
        problem.term.loss(data.pack(w, gram.intercepts(w)), sums)
        slopes, level = data.unpack(sums)
        w -= (slopes - np.outer(level, gram.means[: data.columns])) @ basis * inverse @ basis.T
    if not kept.all():
        null_space = np.linalg.qr(vectors[:, ~kept] / units[:, None])[0]
        w = _shorter_if_as_good(problem, w, w - w @ null_space @ null_space.T)
    singular_values = None
    if squares is not None:
        root = (vectors * np.sqrt(np.where(kept, values, 0))).T * units
        singular_values = np.linalg.svd(root, compute_uv=False)
    return LeastNorm(data.pack(w, gram.intercepts(w)), singular_values, int(kept.sum()))


def _shorter_if_as_good(problem: Problem, w: Array, shorter: Array) -> Array:
    """A direction that is nearly null in standard units may be far from it in the features' own."""
    change = problem.data.scores(shorter - w, np.zeros(problem.outputs))
    change -= problem.mean(change) * problem.fit_intercept
    is_harmless = problem.mean(change**2) <= _HARMLESS * problem.mean(centred_targets(problem) ** 2)
    return np.where(is_harmless[:, None], shorter, w)


def _by_singular_values(problem: Problem, cutoff: float) -> LeastNorm:
    data, roots, means = problem.data, np.sqrt(problem.weights)[:, None], feature_means(problem)
    features, targets = roots * (data.X - means), roots * centred_targets(problem)
    solution, _, rank, singular_values = linalg.lstsq(features, targets, cutoff, check_finite=False)
    w, most = solution.T, min(problem.weighted_rows - problem.fit_intercept, data.columns)
    if rank < most:
        features[:, problem.spread == 0] = 0
        left, values, right = linalg.svd(features / problem.units, False, overwrite_a=True)
        if (kept := values > cutoff * values[0]).sum() > rank:
            w = targets.T @ left[:, kept] / values[kept] @ right[kept] / problem.units
            span = np.linalg.qr((right[kept] * problem.units).T)[0]
            w, rank = _shorter_if_as_good(problem, w, w @ span @ span.T), kept.sum()
    model = data.pack(w, problem.target_mean - np.einsum("kj,j->k", w, means))
    return LeastNorm(model, singular_values, int(rank))


def _by_conjugate_gradients(problem: Problem, cutoff: float) -> LeastNorm:
    """Without a preconditioner they stay in the span of the rows. `cutoff` is their tolerance."""
    data, means, ones = problem.data, problem.means, np.ones(problem.data.rows)
    models, is_solved = [], True
    for _, part in problem.parts:

        def centred(sums: Array) -> Array:
            return _core.combine(1, sums[:-1], -sums[-1], means)

        def product(w: Array, part: Problem = part) -> Array:
            model, sums = np.append(w, -_core.dot(means, w)), np.zeros(part.size)
            part.term.add_hessian_product(model, sums, None, ones, ones)
            return centred(sums)

        part.term.loss(model := part.first_model(), sums := np.zeros(part.size))
        right, most = -centred(sums), _PRODUCTS_PER_FEATURE * data.columns
        w = solve.conjugate_gradients(product, right, cutoff, most).step
        # One large feature may have hidden the others from that tolerance.
        left, first = (_core.distance(v / problem.units) for v in (right - product(w), right))
        is_solved &= left <= np.sqrt(cutoff) * first
        models.append(np.append(w, model[-1] - _core.dot(means, w)))
    found = np.array(models)
    return LeastNorm(data.pack(found[:, :-1], found[:, -1]), is_solved=is_solved)
