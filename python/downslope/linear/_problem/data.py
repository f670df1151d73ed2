"""The matrix of features, as the kernels read it: by row, or by column."""

import copy
from typing import Any

import numpy as np
from scipy import sparse

from downslope import _core
from downslope._engine.checks import FLOATS, Array, Order, packed
from downslope._engine.lazy import lazy

# Values below this can be squared and added up.
LARGEST_VALUE = 1e150
# With this many columns to an entry, it pays to drop the empty ones. With the second number,
# sorting the entries finds those sooner than a bit for each column does.
_FEW_ENTRIES, _COLUMNS_TO_SORT = 50, 2000
_FEW_COLUMNS = 2**16  # A look at so many costs less than building a sparse matrix.

_MESSAGES = {
    _core.Defect.row_starts: "X is a malformed {form} matrix: indptr must rise from 0 to len(data)",
    _core.Defect.column_index: "X is a malformed {form} matrix: a {minor} index is out of range",
    _core.Defect.not_finite: (
        "Input X contains NaN, infinity or a value too large to square (above 1e150); "
        "impute or drop those entries"
    ),
}


def check_structure(X: Any) -> Any:
    """SciPy trusts a sparse matrix when it converts one, and would crash on a malformed one.

    Returns X without the entries that follow its last row, which would crash some conversions too.
    """
    if isinstance(X, np.ndarray) or not sparse.issparse(X) or X.ndim != 2:
        return X
    if X.format in ("csr", "csc") and len(X.indptr) and 0 <= (end := X.indptr[-1]) < len(X.data):
        X = copy.copy(X)
        X.data, X.indices = X.data[:end], X.indices[:end]
    if X.format == "coo":
        type(X)((X.data, (X.row, X.col)), X.shape)
    elif X.format == "bsr" or (X.format in ("csr", "csc") and X.dtype not in FLOATS):
        if X.indptr[0] != 0 or (X.indptr[1:] < X.indptr[:-1]).any():  # SciPy's check can skip this.
            raise ValueError(f"X is a malformed {X.format.upper()} matrix: indptr must rise from 0")
        type(X)((X.data, X.indices, X.indptr), X.shape).check_format(full_check=True)
    return X


def as_slice(rows: Array) -> Array | slice:
    """A slice if the rows follow each other, since indexing by one copies nothing."""
    return slice(rows[0], rows[-1] + 1) if len(rows) and np.all(np.diff(rows) == 1) else rows


def _has_contiguous_rows(X: Array) -> bool:
    return bool(X.flags.aligned and (X.strides[1] == X.itemsize or X.shape[1] == 1))


def bind(X: Any) -> _core.Matrix:
    """The rows of an array or a CSR matrix, or the columns of a CSC matrix."""
    if isinstance(X, np.ndarray):
        return _core.Matrix(X, None, None, *X.shape)
    major, minor = X.shape if X.format == "csr" else X.shape[::-1]
    if X.indptr.shape != (major + 1,) or X.indices.shape != X.data.shape:
        raise ValueError(
            f"X is a malformed {X.format.upper()} matrix: its arrays have the wrong lengths"
        )
    index = np.int32 if X.indices.dtype == X.indptr.dtype == np.int32 else np.int64
    indices = packed(X.indices, index), packed(X.indptr, index)
    return _core.Matrix(packed(X.data, X.dtype), *indices, major, minor)


class Data:
    """A float32 or float64 array, or a CSR or CSC matrix, which is read as it lies in memory.

    Products and single columns come from either layout. Only the solvers that visit single rows
    need `by_row`, which copies data that lie by column.
    """

    def __init__(self, X: Any) -> None:
        if X.dtype not in FLOATS:  # scikit-learn leaves the dtype of a sparse data frame alone.
            X = X.astype(np.float64)
        self.rows, self.columns = int(X.shape[0]), int(X.shape[1])
        self.is_sparse = not isinstance(X, np.ndarray)
        # How a model keeps its (outputs, columns) coefficients.
        self.order: Order = "F" if self.is_sparse else "C"
        if self.is_sparse:
            self.lies_by_column = X.format == "csc"
        else:
            self.lies_by_column = not _has_contiguous_rows(X) and _has_contiguous_rows(X.T)
            X = X if self.lies_by_column or _has_contiguous_rows(X) else np.array(X, order="C")
        self._view = bind(X.T if self.lies_by_column and not self.is_sparse else X)
        if self._view.defect is _core.Defect.repeated_column:
            X = X.copy()
            X.sum_duplicates()
            self._view = bind(X)
        if self._view.defect is not _core.Defect.none:
            form, minor = ("CSC", "row") if self.lies_by_column else ("CSR", "column")
            raise ValueError(_MESSAGES[self._view.defect].format(form=form, minor=minor))
        self.X = X
        self.stored: int = X.data.size if self.is_sparse else X.size

    @property
    def has_few_entries(self) -> bool:
        """Whether `compressed` costs less than a look at each column."""
        return self.is_sparse and _FEW_ENTRIES * self.stored < self.columns > _FEW_COLUMNS

    @lazy
    def by_row(self) -> _core.Matrix:
        if not self.lies_by_column:
            return self._view
        return bind(self.X.tocsr() if self.is_sparse else np.array(self.X, order="C"))

    @lazy
    def in_place(self) -> _core.Matrix:
        """For passes over all rows. Only a CSC matrix is copied."""
        is_by_column = self.lies_by_column and not self.is_sparse
        return self._view.transposed() if is_by_column else self.by_row

    @property
    def by_column(self) -> _core.Matrix:
        """The transpose, for passes. Only a CSR matrix is copied."""
        if self.lies_by_column:
            return self._view
        return bind(self.X.tocsc()) if self.is_sparse else self._view.transposed()

    def take_columns(self, columns: Array) -> Any:
        """A copy of these columns, as a CSC matrix or an array in Fortran order."""
        return (
            self.X[:, columns].tocsc() if self.is_sparse else np.asfortranarray(self.X.T[columns].T)
        )

    def compressed(self, rows: Array | None = None, kept: Any = ()) -> tuple["Data", Array]:
        """Sparse rows without their empty columns, but for `kept` and the first; and the others."""
        part = (self.X if rows is None else self.X[rows]).tocsr()
        listed = np.concatenate([part.indices, np.asarray(kept, np.int64), [0]])
        if _COLUMNS_TO_SORT * len(listed) < self.columns:
            used, places = np.unique(listed, return_inverse=True)
        else:
            used, places = _core.renumber(listed, self.columns), listed
        arrays = part.data, places[: part.nnz].astype(part.indices.dtype, copy=False), part.indptr
        return Data(sparse.csr_array(arrays, (part.shape[0], len(used)))), used

    def dense_columns(self, columns: Array | slice) -> Array:
        part = self.X[:, columns]
        return np.asarray(part.toarray() if self.is_sparse else part, np.float64)

    def touched_columns(self) -> Array:
        """At least those that have an entry."""
        if self.is_sparse and self.stored < self.columns:
            return np.flatnonzero(np.bincount(self.X.tocsr().indices) > 0)
        return np.arange(self.columns)

    def dense_rows(self, rows: Array | slice) -> Array:
        part = self.X[rows]
        return np.asarray(part.toarray() if self.is_sparse else part, np.float64)

    def without_rows(self, is_sparse: bool, dtype: np.dtype[Any]) -> "Data":
        empty = np.empty((0, self.columns), dtype)
        return Data(sparse.csr_array(empty) if is_sparse else empty)

    def with_constant(self, value: float) -> "Data":
        """A copy with one more column, which holds this value in every row."""
        column = np.full((self.rows, 1), value, self.X.dtype)
        if self.is_sparse:
            return Data(sparse.hstack([self.X, type(self.X)(column)], format=self.X.format))
        return Data(np.concatenate([self.X, column], axis=1))

    def first_row(self) -> Array:
        """Zeros if there is none."""
        if not self.rows:
            return np.zeros(self.columns)
        return self.dense_rows(slice(1)).flatten()

    def pack(self, coefficients: Array, intercepts: Array) -> Array:
        """The model as one vector."""
        return np.concatenate([coefficients.ravel(self.order), intercepts], dtype=np.float64)

    def unpack(self, model: Array) -> tuple[Array, Array]:
        """Views of the (outputs, columns) coefficients and of the intercepts."""
        outputs = model.size // (self.columns + 1)
        return model[:-outputs].reshape((outputs, -1), order=self.order), model[-outputs:]

    def scores(self, coefficients: Array, intercepts: Array) -> Array:
        """X · coefficientsᵀ + intercepts, of shape (rows, outputs)."""
        if self.is_sparse and self.lies_by_column:
            return np.add(
                self._sum_of_rows(self._view, coefficients.T, self.rows).T, intercepts, order="C"
            )
        if self.has_few_entries:
            part, used = self.compressed()
            return part._products(part.by_row, coefficients[:, used], intercepts, self.rows)
        return self._products(self.in_place, coefficients, intercepts, self.rows)

    def correlations(self, factors: Array) -> Array:
        """factorsᵀ · X, of shape (outputs, columns), for factors of shape (rows, outputs)."""
        if self.is_sparse and self.lies_by_column:
            return self._products(self._view, factors.T, np.zeros(factors.shape[1]), self.columns).T
        return self._sum_of_rows(self.in_place, factors, self.columns)

    def _products(self, matrix: _core.Matrix, vectors: Array, constants: Array, rows: int) -> Array:
        products = np.empty((rows, len(constants)))
        _core.multiply_matrix(matrix, self.pack(vectors, constants), products)
        return products

    def _sum_of_rows(self, matrix: _core.Matrix, factors: Array, columns: int) -> Array:
        outputs = factors.shape[1]
        total = np.zeros(outputs * (columns + 1))
        _core.add_transposed_product(matrix, np.require(factors, float, ["C", "A", "W"]), total)
        return total[:-outputs].reshape((outputs, columns), order=self.order)
