"""Checks on the arrays that the caller gives, and that the caller's functions return."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, Order, real_array
from downslope.solve._problem.sparsity import as_csr, with_sound_indices

Function: TypeAlias = Callable[..., Any]
Product: TypeAlias = Callable[[Array], Array]
FLOAT64 = np.dtype(np.float64)


def flat_start(name: str, x: object) -> tuple[Array, tuple[int, ...]]:
    """A flat float64 copy of a point, and its shape."""
    array = real_array(name, x)
    if array.size == 0:
        raise ValueError(f"{name} is empty: there is nothing to optimize")
    flat = array.astype(np.float64, "C").ravel()
    if not (math.isfinite(_core.distance(flat)) or np.isfinite(flat).all()):
        raise ValueError(f"{name} has NaN or infinite entries")
    return flat, array.shape


def flat_like(name: str, value: object, shape: tuple[int, ...]) -> Array:
    """A flat float64 copy of what should have this shape. The caller may reuse its own array."""
    if value is None:
        raise TypeError(f"{name} is None; is a return statement missing?")
    array, size = real_array(name, value), math.prod(shape)
    if array.shape not in (shape, (size,)) and not array.size == size == 1:
        raise ValueError(f"{name} has shape {array.shape}, but x has shape {shape}")
    return np.array(array, np.float64, order="C").ravel()


def square_matrix(name: str, matrix: Any, size: int) -> Any:
    """A dense or sparse matrix or a LinearOperator, of shape (size, size)."""
    if not (hasattr(matrix, "tocsr") or hasattr(matrix, "matvec")):
        matrix = real_array(name, matrix)
        half = matrix.ndim // 2
        if matrix.size == size * size and math.prod(matrix.shape[:half]) == size:
            matrix = matrix.reshape(size, size)
    if matrix.shape != (size, size):
        raise ValueError(f"{name} has shape {matrix.shape}, but there are {size} variables")
    return matrix


def matrix_product(name: str, matrix: Any, size: int) -> Product:
    """v ↦ matrix @ v, for any `square_matrix`."""
    matrix = square_matrix(name, matrix, size)
    return lambda v: flat_like(f"the product with {name}", matrix @ v, (size,))


def dense(matrix: Any, order: Order = "C") -> Array:
    """A float64 copy of a dense or sparse matrix or a LinearOperator."""
    if type(matrix) is not np.ndarray:
        if hasattr(matrix, "matvec"):
            matrix = matrix @ np.eye(matrix.shape[1])
        matrix = (
            as_csr("a derivative", with_sound_indices(matrix)).toarray()
            if hasattr(matrix, "tocsr")
            else matrix
        )
    return np.array(matrix, np.float64, order=order)
