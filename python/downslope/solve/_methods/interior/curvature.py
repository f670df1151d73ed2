"""The Hessian of the Lagrangian: the parts that the caller gives, and L-BFGS for the rest."""

from collections import deque
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.interior.form import StandardForm
from downslope.solve._problem.sparsity import sparse_rows

# A pair is kept if the cosine between s and y exceeds this. Otherwise the function is not convex
# along the step, and the model's multiple of the identity falls by the second number.
_LEAST_COSINE, _FLATTENING = 1e-8, 0.2
_MULTIPLES = 1e-10, 1e10  # The range of that multiple.


class LowRank(NamedTuple):
    """The term -Wᵀ·M⁻¹·W of the compact form (Byrd, Nocedal and Schnabel, 1994)."""

    rows: Array
    middle: Array


class Curvature:
    def __init__(self, form: StandardForm, memory: int) -> None:
        self._form, objective = form, form.constraints.objective
        self._has_objective = form.has_objective and objective.has_hessian
        self._lacks_objective = form.has_objective and not objective.has_hessian
        curved = [(rows, block) for rows, block in form.constraints.blocks if not block.is_linear]
        self._given = [(rows, block) for rows, block in curved if block.hess]
        self._is_lacking = np.zeros(form.row_scales.size, bool)
        for rows, block in curved:
            self._is_lacking[rows] = block.hess is None
        self.is_exact = not (self._lacks_objective or self._is_lacking.any())
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=memory)
        self.multiple = 0.0
        self.forget()

    def forget(self) -> bool:
        """Returns whether there was anything to forget."""
        had_pairs, self.multiple = bool(self._pairs), float(self._lacks_objective)
        self._pairs.clear()
        return had_pairs

    def matrices(self, here: Evaluation, multipliers: Array) -> dict[int, _core.SparseRows]:
        """The caller's, in the caller's units."""
        weights, objective = self._form.unscaled(multipliers), here.constraints.objective
        found = {
            rows.start: block.given_hessian(here.x, weights[rows])
            for rows, block in self._given
            if rows.stop > rows.start
        }
        if self._has_objective:
            found[-1] = objective.given_hessian(here.x)
        return {key: sparse_rows("a Hessian", matrix) for key, matrix in found.items()}

    def learn(self, old: Evaluation, new: Evaluation, multipliers: Array) -> None:
        if self.is_exact:
            return
        form, change = self._form, np.zeros(old.x.size)
        if self._lacks_objective:
            change += form.objective_scale * (new.own.gradient - old.own.gradient)
        if self._is_lacking.any():
            weights = multipliers * form.row_scales * self._is_lacking
            change += new.transposed_times(weights) - old.transposed_times(weights)
        step, change = (new.x - old.x) / form.scales, change * form.column_scales
        length, product = _core.distance(step), _core.dot(step, change)
        if product > _LEAST_COSINE * length * _core.distance(change):
            self._pairs.append((step / length, change / length))
            self.multiple = float(np.clip(product / length / length, *_MULTIPLES))
        elif length:
            self._pairs.clear()
            self.multiple *= _FLATTENING

    def low_rank(self) -> LowRank | None:
        if not self._pairs:
            return None
        steps, changes = (np.array(vectors) for vectors in zip(*self._pairs, strict=True))
        products, scaled = steps @ changes.T, self.multiple * steps
        below = np.tril(products, -1)
        middle = np.block([[scaled @ steps.T, below], [below.T, -np.diag(products.diagonal())]])
        return LowRank(np.concatenate([scaled, changes]), middle)
