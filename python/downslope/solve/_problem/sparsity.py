"""Patterns of sparse Jacobians, and the limit on dense matrices that stand in for them."""

from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array

# A dense matrix of ours has at most this many entries, which take 1.6 GB, and a method holds a few
# such. One with at most the second number of columns is a tall fit, which no pattern would help.
_MOST_DENSE_ENTRIES, _FEW_COLUMNS = 2 * 10**8, 1000


def check_dense_size(name: str, rows: int, columns: int, remedy: str) -> None:
    if columns > _FEW_COLUMNS and rows * columns > _MOST_DENSE_ENTRIES:
        raise ValueError(
            f"{name} would be a dense matrix of {rows:,} × {columns:,}, and the limit is "
            f"{_MOST_DENSE_ENTRIES:,} entries; {remedy}"
        )


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")


def is_operator(matrix: object) -> bool:
    return hasattr(matrix, "matvec")


def sparse_rows(name: str, matrix: Any) -> _core.SparseRows:
    """A copy of a dense or sparse matrix, for the kernels."""
    if isinstance(matrix, _core.SparseRows):
        return matrix
    if not is_sparse(matrix):
        return _core.SparseRows(matrix)
    matrix = as_csr(name, matrix)
    return _core.SparseRows(matrix.shape[1], matrix.indptr, matrix.indices, matrix.data)


def as_csr(name: str, matrix: Any) -> Any:
    """The matrix itself, if it is one."""
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    return matrix if matrix.format == "csr" else with_sound_indices(matrix).tocsr()


def with_sound_indices(matrix: Any) -> Any:
    """SciPy's conversions would crash on indices that are out of range."""
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        width = matrix.shape[matrix.format == "csr"]
        _core.SparseRows(width, matrix.indptr, matrix.indices, matrix.data.real)
    return matrix


class Pattern:
    """The entries of a Jacobian that can be other than zero.

    A zero that a sparse matrix stores counts among them, so a Jacobian at one point will serve.
    """

    def __init__(self, name: str, given: Any, shape: tuple[int, int]) -> None:
        from scipy.sparse import csc_array

        given = (
            with_sound_indices(given)
            if is_sparse(given)
            else np.atleast_2d(real_array(name, given)) != 0
        )
        if given.shape != shape:
            raise ValueError(f"{name} has shape {given.shape}, but the Jacobian has {shape}")
        self._matrix = matrix = csc_array(given, copy=True)
        matrix.sum_duplicates()
        self.kernel = _core.Sparsity(shape[0], matrix.indptr, matrix.indices)

    def coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each entry."""
        entries = self._matrix.tocoo()
        return entries.row, entries.col

    def filled(self, entries: Array) -> Any:
        matrix = self._matrix
        return type(matrix)((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
