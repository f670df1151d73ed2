"""Newton's methods without a penalty, on features that may be nearly dependent.

The Hessian squares their condition number. Beyond 1e8, as with the powers of one variable, it hides
directions in which the objective still falls, and there is no duality gap to tell. An orthogonal
basis of the features has none of those, and without a penalty it poses the same problem.
"""

import dataclasses

import numpy as np
from scipy import linalg

from downslope._engine.checks import Array
from downslope.linear._problem.data import Data
from downslope.linear._problem.penalty import ElasticNet
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Build, Solver, Start

# The basis is dense. These limits on its entries, and on those times the features, hold it to 130
# MB and a few seconds.
_MOST_ENTRIES, _MOST_WORK = 2**24, 2**33
_ITERATIONS_ON_FEATURES = 50  # More than a well-conditioned problem takes.
_DEPENDENT = 1e-12  # A singular value below this share of the largest is the data's rounding error.


def affords_a_basis(problem: Problem) -> bool:
    penalty, entries = problem.penalty, problem.data.rows * problem.data.columns
    is_free = penalty.is_smooth and not penalty.has_ridge and not problem.is_distributed
    return is_free and entries <= _MOST_ENTRIES and entries * problem.data.columns <= _MOST_WORK


class ThenOnBasis(Solver):
    def __init__(
        self, problem: Problem, start: Start, tol: float, seed: int, *, build: Build
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._build, self._inner = build, build(problem, start, tol, seed)
        self._to_features: Array | None = None
        self._iterations = 0
        self._adopt(self._inner)

    def advance(self) -> None:
        inner = self._inner
        inner.advance()
        self._adopt(inner)
        self.done = inner.done
        if self._to_features is not None:
            on_basis, b = inner.problem.data.unpack(inner.model)
            w = on_basis @ self._to_features
            self.model = self.problem.data.pack(w, b - w @ self._means)
            return
        self._iterations += 1
        is_due = inner.done or self._iterations == _ITERATIONS_ON_FEATURES
        if is_due and inner.may_be_singular and self.problem.spread.any():
            self._change_basis()
            self.done, self.error = False, np.inf

    def _change_basis(self) -> None:
        problem, (w, b) = self.problem, self.problem.data.unpack(self.model)
        self._means, units = problem.means, problem.units
        features = (problem.data.dense_columns(slice(None)) - self._means) / units
        features[problem.weights == 0] = 0
        _, values, directions = linalg.svd(
            features * np.sqrt(problem.weights)[:, None], False, True, True
        )
        kept = values > _DEPENDENT * values[0]
        values, directions = values[kept, None], directions[kept]
        data, self._to_features = (
            Data(features @ (directions / values).T),
            directions / values / units,
        )
        penalty = ElasticNet((problem.outputs, data.columns))
        start = Start(
            data.pack((w * units) @ (directions * values).T, b + w @ self._means), self.duals
        )
        self._inner = self._build(
            dataclasses.replace(problem, data=data, penalty=penalty), start, self.tol, self.seed
        )
