"""The Hessian of the Lagrangian: the parts that the caller gives, and a model of the rest."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.warning import warn_the_caller
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.interior.form import StandardForm
from downslope.solve._problem.arrays import Product, matrix_product
from downslope.solve._problem.sparsity import as_csr, is_operator, is_sparse, sparse_rows

# A pair is kept if the cosine between s and y exceeds this. Otherwise the function is not convex
# along the step, and the model's diagonal falls by the second number.
_LEAST_COSINE, _FLATTENING = 1e-8, 0.2
_CURVATURES = 1e-10, 1e10  # The range of that diagonal.
# The model is the diagonal of the quotients yᵢ / sᵢ, as suits a sum of terms in one variable each,
# while the last such diagonal predicts y with at most this share of the error of L-BFGS's own.
_SEPARABLE = 0.5
_PROBES = 2  # Products from which the lengths of an operator's rows are estimated.
# A formula may give NaN at a special point, such as the start. After so many Hessians with NaN in
# a row, it is more likely to be wrong.
_NAN_HESSIANS = 10


class LowRank(NamedTuple):
    """The term -Wᵀ·M⁻¹·W of the compact form (Byrd, Nocedal and Schnabel, 1994)."""

    rows: Array
    middle: Array


class Secants:
    """L-BFGS, as a diagonal and a term of low rank."""

    def __init__(self, memory: int, first: float) -> None:
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=memory)
        self._first = first
        self.forget()

    def forget(self) -> bool:
        """Returns whether there was anything to forget."""
        had_pairs, self._multiple, self._is_separable = bool(self._pairs), self._first, False
        self._quotients: Array | None = None
        self._pairs.clear()
        return had_pairs

    @property
    def diagonal(self) -> Any:
        return self._quotients if self._is_separable else self._multiple

    def learn(self, step: Array, change: Array) -> None:
        length, product = _core.distance(step), _core.dot(step, change)
        if not length:
            return
        if not product > _LEAST_COSINE * length * _core.distance(change):
            flatter = _FLATTENING * self._multiple
            self.forget()
            self._multiple = flatter
            return
        self._pairs.append((step / length, change / length))
        self._multiple = float(np.clip(product / length / length, *_CURVATURES))
        if (earlier := self._quotients) is not None:
            errors = [_core.distance(change, guess * step) for guess in (earlier, self._multiple)]
            self._is_separable = errors[0] < _SEPARABLE * errors[1]
        quotients = change / step
        is_sound = (quotients >= 0) & (quotients < np.inf)
        self._quotients = np.where(
            is_sound, quotients, self._multiple if earlier is None else earlier
        )

    def low_rank(self) -> LowRank | None:
        if self._is_separable or not self._pairs:
            return None
        steps, changes = (np.array(vectors) for vectors in zip(*self._pairs, strict=True))
        products, scaled = steps @ changes.T, self._multiple * steps
        below = np.tril(products, -1)
        middle = np.block([[scaled @ steps.T, below], [below.T, -np.diag(products.diagonal())]])
        return LowRank(np.concatenate([scaled, changes]), middle)


def _finite_entries(hessian: Any, is_free: Array) -> tuple[_core.SparseRows, bool]:
    """A function may curve infinitely at a point, or in a variable that is fixed.

    Such entries count as zero. Also returns whether any that joins two free variables was NaN.
    """
    if (rows := sparse_rows("a Hessian", hessian)).is_finite():
        return rows, False
    hessian = as_csr("a Hessian", hessian).copy() if is_sparse(hessian) else hessian.copy()
    entries = hessian.data if is_sparse(hessian) else hessian
    entries[np.isinf(entries)] = 0
    has_nan = np.isnan(hessian[is_free][:, is_free].sum())
    entries[np.isnan(entries)] = 0
    return sparse_rows("a Hessian", hessian), bool(has_nan)


class Curvature:
    def __init__(self, form: StandardForm, memory: int) -> None:
        self._form, objective = form, form.constraints.objective
        self._has_objective = form.has_objective and objective.has_hessian
        self._lacks_objective = form.has_objective and not objective.has_hessian
        curved = [(rows, block) for rows, block in form.constraints.blocks if not block.is_linear]
        self._given = [(rows, b) for rows, b in curved if b.hess and rows.stop > rows.start]
        self._is_lacking = np.zeros(form.row_scales.size, bool)
        for rows, block in curved:
            self._is_lacking[rows] = block.hess is None
        self.is_exact = not (self._lacks_objective or self._is_lacking.any())
        self.secants = Secants(memory, float(self._lacks_objective))
        self.operators: list[Product] = []
        self._with_nan = 0  # Calls of `matrices` in a row.

    def matrices(self, here: Evaluation, multipliers: Array) -> dict[int, _core.SparseRows]:
        """The caller's, in the caller's units. Those known only by products go to `operators`."""
        weights, objective = self._form.unscaled(multipliers), here.constraints.objective
        found = {
            rows.start: block.given_hessian(here.x, weights[rows]) for rows, block in self._given
        }
        self.operators = []
        if self._has_objective and (own := objective.given_hessian(here.x)) is not None:
            found[-1] = own
        elif self._has_objective:
            self.operators.append(objective.hessian(here.own))
        for key in [key for key, matrix in found.items() if is_operator(matrix)]:
            self.operators.append(matrix_product("a Hessian", found.pop(key), here.x.size))
        is_free = ~self._form.is_fixed
        finite = {key: _finite_entries(matrix, is_free) for key, matrix in found.items()}
        self._count_nan(any(has_nan for _, has_nan in finite.values()))
        return {key: rows for key, (rows, _) in finite.items()}

    def _count_nan(self, has_nan: bool) -> None:
        self._with_nan = self._with_nan + 1 if has_nan else 0
        if self._with_nan == _NAN_HESSIANS:
            message = (
                f"A Hessian has had NaN entries {_NAN_HESSIANS} times in a row. They count as "
                "zero, so the run may be slow or stall. Check `hess`, or leave it out."
            )
            warn_the_caller(message, RuntimeWarning)

    def operators_times(self, vector: Array) -> Array:
        scales = self._form.column_scales
        image = sum(product(vector * scales) for product in self.operators)
        return np.asarray(image * scales * self._form.objective_scale)

    def operators_diagonal(self) -> Array:
        """For a preconditioner. It is exact where they are diagonal."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, self._form.size))
        return np.asarray(sum(np.abs(self.operators_times(probe)) for probe in signs) / _PROBES)

    def learn(self, old: Evaluation, new: Evaluation, multipliers: Array) -> None:
        if self.is_exact:
            return
        form, change = self._form, np.zeros(old.x.size)
        if self._lacks_objective:
            change += form.objective_scale * (new.own.gradient - old.own.gradient)
        if self._is_lacking.any():
            weights = multipliers * form.row_scales * self._is_lacking
            change += new.transposed_times(weights) - old.transposed_times(weights)
        self.secants.learn((new.x - old.x) / form.scales, change * form.column_scales)
