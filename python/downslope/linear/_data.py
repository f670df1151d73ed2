"""The matrix of features, as the kernels read it."""

from typing import Any

import numpy as np
from scipy import sparse

from downslope import _core
from downslope._engine.checks import FLOATS, Array, Order, packed

_MESSAGES = {
    _core.Defect.row_starts: "X is a malformed CSR matrix: indptr must rise from 0 to len(data)",
    _core.Defect.column_index: "X is a malformed CSR matrix: a column index is out of range",
    _core.Defect.not_finite: (
        "Input X contains NaN, infinity or a value too large to square (above 1e150); "
        "impute or drop those entries"
    ),
}


def check_structure(X: Any) -> None:
    """SciPy trusts a sparse matrix when it converts one, and would crash on a malformed one."""
    if not sparse.issparse(X) or X.ndim != 2:
        return
    if X.format == "coo":
        type(X)((X.data, (X.row, X.col)), X.shape)
    elif X.format in ("csc", "bsr") or (X.format == "csr" and X.dtype not in FLOATS):
        if X.indptr[0] != 0 or (X.indptr[1:] < X.indptr[:-1]).any():  # SciPy's check can skip this.
            raise ValueError(f"X is a malformed {X.format.upper()} matrix: indptr must rise from 0")
        type(X)((X.data, X.indices, X.indptr), X.shape).check_format(full_check=True)


class Data:
    """A float32 or float64 array or CSR matrix. Neither is copied if its rows are contiguous."""

    def __init__(self, X: Any) -> None:
        if X.dtype not in FLOATS:  # scikit-learn leaves the dtype of a sparse data frame alone.
            X = X.astype(np.float64)
        self.rows, self.columns = X.shape
        self.is_sparse = sparse.issparse(X)
        # How a model keeps its (outputs, columns) coefficients.
        self.order: Order = "F" if self.is_sparse else "C"
        self.matrix = self._bind(X)
        if self.matrix.defect is _core.Defect.repeated_column:
            summed = X.copy()
            summed.sum_duplicates()
            self.matrix = self._bind(summed)
        if self.matrix.defect is not _core.Defect.none:
            raise ValueError(_MESSAGES[self.matrix.defect])

    def _bind(self, X: Any) -> _core.Matrix:
        self.stored: int = X.data.size if self.is_sparse else X.size
        if not self.is_sparse:
            usable = X.flags.aligned and (X.strides[1] == X.itemsize or self.columns == 1)
            self.X = X if usable else np.array(X, order="C")
            return _core.Matrix(self.X, None, None, *X.shape)
        if X.indptr.shape != (self.rows + 1,) or X.indices.shape != X.data.shape:
            raise ValueError("X is a malformed CSR matrix: its arrays have the wrong lengths")
        self.X = X
        index = np.int32 if X.indices.dtype == X.indptr.dtype == np.int32 else np.int64
        indices = packed(X.indices, index), packed(X.indptr, index)
        return _core.Matrix(packed(X.data, X.dtype), *indices, *X.shape)

    def without_rows(self, is_sparse: bool, dtype: np.dtype[Any]) -> "Data":
        empty = np.empty((0, self.columns), dtype)
        return Data(sparse.csr_array(empty) if is_sparse else empty)

    def first_row(self) -> Array:
        """Zeros if there is none."""
        row = np.zeros(self.columns)
        if self.rows:
            self.matrix.gather(np.zeros(1, np.int64), np.ones(1), row + 1, row.copy(), row)
        return row

    def pack(self, coefficients: Array, intercepts: Array) -> Array:
        """The model as one vector."""
        return np.concatenate([coefficients.ravel(self.order), intercepts], dtype=np.float64)

    def unpack(self, model: Array) -> tuple[Array, Array]:
        """Views of the (outputs, columns) coefficients and of the intercepts."""
        outputs = model.size // (self.columns + 1)
        return model[:-outputs].reshape((outputs, -1), order=self.order), model[-outputs:]

    def scores(self, coefficients: Array, intercepts: Array) -> Array:
        scores, unused = np.empty((self.rows, len(intercepts))), np.zeros(self.rows)
        term = _core.DataTerm(self.matrix, "squared", 0, len(intercepts), unused, unused)
        term.run(_core.Link.predict, self.pack(coefficients, intercepts), slopes=scores)
        return scores
