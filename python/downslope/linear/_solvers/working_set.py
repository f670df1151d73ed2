"""The quadratic model on a working set of features: by its columns, or as their Gram matrix."""

import math
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, packed
from downslope.linear._problem.data import Data, bind
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs

_CONSTANT = 1e-14  # A feature whose variance is below this share of its mean square has none.
# Across ranks, a working set is cut into parts of about this many features, whose matrices take 34
# MB. They take their steps in turn.
_FEATURES_AT_ONCE = 2048


class Model(NamedTuple):
    """Σ slope·u + ½·curvature·u² in the change u of the scores, and how far to minimize it."""

    slopes: Array  # Of shape (outputs, rows). These and the curvatures hold the rows' weights.
    curvatures: Array
    penalty: _core.PenaltyTerms
    reduction: float  # See `Coordinates` in cpp/linear/linear_api.h.
    negligible: float


class Step(NamedTuple):
    w: Array  # The new coefficients.
    intercepts: Array  # This and the next two are changes.
    levels: Array  # Of the intercepts that centred features would have.
    scores: Array
    gain: float  # Of the first sweep.


class WorkingColumns:
    """Copies of the columns that a solver has asked for, in the order of its asking.

    With an intercept, a float64 column that has an entry in every row is centred. Its mean may
    dwarf its spread, which that of a column with a zero in it cannot.
    """

    def __init__(self, problem: Problem) -> None:
        self._data = data = problem.data
        if data.is_sparse and max(data.rows, data.stored) >= 2**31:
            raise ValueError("solver='cd' takes sparse data with fewer than 2³¹ rows and entries")
        centres = problem.fit_intercept and data.X.dtype == np.float64
        self._weights = problem.weights if centres else None
        self.kernel = _core.WorkingSet()
        self._places = np.zeros(data.columns, np.int64)  # From 1. The pages stay untouched at 0.
        self.shifts = np.zeros(0)  # What has been subtracted from each copy.

    def places(self, columns: Array) -> Array:
        """Where the kernel has these columns."""
        if len(new := columns[self._places[columns] == 0]):
            self._places[new] = len(self.shifts) + 1 + np.arange(len(new))
            self._add(new)
        return np.asarray(self._places[columns] - 1)

    def _add(self, columns: Array) -> None:
        block = self._data.take_columns(columns)
        shifts, weights = np.zeros(block.shape[1]), self._weights
        if self._data.is_sparse:
            block.indices = packed(block.indices, np.int32)
            block.indptr = packed(block.indptr, np.int32)
            if weights is not None and (full := np.diff(block.indptr) == self._data.rows).any():
                shifts = full * (block.T @ weights)
                block.data -= np.repeat(shifts, np.diff(block.indptr))
        elif weights is not None:
            block -= (shifts := np.einsum("ij,i->j", block, weights))
        self.kernel.extend(bind(block if self._data.is_sparse else block.T))
        self.shifts = np.concatenate([self.shifts, shifts])


class OnColumns:
    def __init__(self, problem: Problem, features: Array, columns: WorkingColumns) -> None:
        self._fit_intercept, self._columns = problem.fit_intercept, columns
        self._places = columns.places(features)

    def descend(self, model: Model, old: Array) -> Step:
        w, scores = old.copy(), np.empty(model.slopes.shape)
        levels, gain = self._columns.kernel.descend(
            self._places, *model[:3], self._fit_intercept, *model[3:], w, scores
        )
        shift = np.einsum("kj,j->k", w - old, self._columns.shifts[self._places])
        return Step(w, levels - shift, levels, scores, gain)


class OnGram:
    """Its sums add up across ranks."""

    def __init__(self, problem: Problem, features: Array) -> None:
        self._problem, data = problem, problem.data
        if len(features) < data.columns or np.any(np.diff(features) < 0):
            data = Data(data.X[:, features] if data.is_sparse else data.take_columns(features))
        self._data, self._origin = data, problem.centre[0][features]

    def descend(self, model: Model, old: Array) -> Step:
        problem, n, weights = self._problem, old.shape[1], model.curvatures
        extra = np.divide(model.slopes, weights, np.zeros(model.slopes.shape), where=weights > 0)
        centre = self._origin, np.flatnonzero(self._origin)
        products = problem.total(
            _core.cross_products(self._data.in_place, None, weights, *centre, extra.T.copy())
        )
        means = np.zeros(len(products) - 1)
        if problem.fit_intercept and (mass := products[-1, -1]) > 0:
            means, squares = products[-1, :-1] / mass, products.diagonal()[:n].copy()
            products[:-1, :n] -= np.multiply.outer(means, mass * means[:n])
            is_constant = np.flatnonzero(products.diagonal()[:n] <= _CONSTANT * squares)
            products[is_constant] = products[:, is_constant] = 0
        w, gradients = old.copy(), products[n:-1, :n].copy()
        _, gain = _core.descend_on_matrix(products, gradients, *model[2:], w)
        intercepts = -means[n:] - np.einsum("kj,j->k", w - old, means[:n] + self._origin)
        return Step(w, intercepts, -means[n:], self._data.scores(w - old, intercepts).T, gain)


def parts_of(problem: Problem, blocks: Array) -> list[Array]:
    """The features of a working set, in as few parts as will do."""
    features = problem.penalty.features_of(blocks)
    if not problem.is_distributed or len(features) <= _FEATURES_AT_ONCE:
        return [features]
    count = min(math.ceil(len(features) / _FEATURES_AT_ONCE), len(blocks))
    return [problem.penalty.features_of(part) for part in np.array_split(blocks, count)]


def quadratic_on(problem: Problem, features: Array, columns: WorkingColumns) -> OnColumns | OnGram:
    """Tall data with a polyhedral penalty have solvers of their own, and so need no matrix here."""
    is_on_gram = problem.is_distributed or (
        not problem.penalty.is_polyhedral and costs.working_gram_pays(problem, features)
    )
    return OnGram(problem, features) if is_on_gram else OnColumns(problem, features, columns)
