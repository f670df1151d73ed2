"""The products that least squares needs of a Jacobian that is sparse, or only an operator."""

from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._problem.arrays import dense, flat_like
from downslope.solve._problem.sparsity import check_dense_size, is_operator, sparse_rows

# So many random products give a column's length to about a fifth, which is enough for a scale.
_PROBES = 12


class _Diagonal:
    """As `_core.BlockJacobi`, with blocks of one."""

    def __init__(self, entries: Array) -> None:
        self._entries = self._damped = entries

    def diagonal(self) -> Array:
        return self._entries

    def factorize(self, added: Array) -> None:
        self._damped = self._entries + added

    def solve(self, x: Array) -> Array:
        return np.asarray(x / self._damped)


class _Operator:
    """A LinearOperator, with the methods of `_core.SparseRows` that least squares calls."""

    def __init__(self, operator: Any) -> None:
        self._operator, (self._rows, self._columns) = operator, operator.shape

    def times(self, x: Array) -> Array:
        return flat_like("the Jacobian's matvec", self._operator.matvec(x.copy()), (self._rows,))

    def transposed_times(self, y: Array) -> Array:
        image = self._operator.rmatvec(y.copy())
        return flat_like("the Jacobian's rmatvec", image, (self._columns,))

    def normal_times(self, x: Array, weights: Array | None) -> Array:
        image = self.times(x)
        return self.transposed_times(image if weights is None else weights * image)

    def normal_blocks(self, weights: Array | None) -> _Diagonal:
        """An estimate (Hutchinson, 1989)."""
        rng, roots = np.random.default_rng(0), 1 if weights is None else np.sqrt(weights)
        probes = (roots * rng.standard_normal(self._rows) for _ in range(_PROBES))
        return _Diagonal(np.mean([self.transposed_times(probe) ** 2 for probe in probes], axis=0))


Products: TypeAlias = _core.SparseRows | _Operator


def products_of(jacobian: Any) -> Products:
    return _Operator(jacobian) if is_operator(jacobian) else sparse_rows("the Jacobian", jacobian)


def has_transpose(operator: Any) -> bool:
    try:
        operator.rmatvec(np.zeros(operator.shape[0]))
    except (NotImplementedError, AttributeError):
        return False
    return True


def with_scaled_rows(jacobian: Any, factors: Array) -> Any:
    if isinstance(jacobian, np.ndarray):
        return jacobian * factors[:, None]
    if not is_operator(jacobian):
        return type(jacobian)(jacobian.multiply(factors[:, None]))
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import aslinearoperator

    return aslinearoperator(diags_array(factors)) @ aslinearoperator(jacobian)


def dense_jacobian(jacobian: Any) -> Array:
    """For the covariance."""
    if isinstance(jacobian, np.ndarray):
        return jacobian
    count, size = jacobian.shape
    remedy = "solve with the sparse JᵀJ for the columns of the covariance that you need"
    check_dense_size("the Jacobian for the covariance", max(count, size), size, remedy)
    return dense(jacobian)
