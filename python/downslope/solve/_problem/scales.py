"""The scale of each variable: the size that it has for our purposes when it is near zero.

None stands for scales that are all 1, which is the usual case and costs no arithmetic.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, real_array
from downslope.solve._problem.sparsity import sparse_rows

# Estimates within this factor of 1 are taken as 1. The starting point says too little to justify
# so small a correction, and a wrong one slows a well-scaled problem down.
_NEARLY_ONE = 10
# Squares of scales, times a gradient, must neither overflow nor underflow.
_EXTREME = 1e100


def sizes(x: Array, scales: Array | None) -> Array:
    return np.asarray(np.maximum(np.abs(x), 1.0 if scales is None else scales))


def positive_vector(name: str, given: object, shape: tuple[int, ...]) -> Array:
    """One positive number for each variable, from a number or an array."""
    array = real_array(name, given)
    if array.shape == (math.prod(shape),):
        array = array.reshape(shape)
    try:
        flat = np.broadcast_to(array, shape).astype(np.float64, order="C").ravel()
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, but x has shape {shape}") from None
    if not np.all((flat >= 1 / _EXTREME) & (flat <= _EXTREME)):
        raise ValueError(f"{name} must be positive, between {1 / _EXTREME:g} and {_EXTREME:g}")
    return flat


def row_sizes(matrix: Any, x: Array, weights: Array) -> tuple[Array, Array]:
    """For each row of a dense or sparse matrix: max |Jᵢ|·weightᵢ, and Σ |Jᵢ·xᵢ|."""
    if isinstance(matrix, np.ndarray):
        return _core.row_sizes(np.ascontiguousarray(matrix, np.float64), x, weights)
    return sparse_rows("a Jacobian", matrix).row_sizes(x, weights)


def _column_peaks(matrix: Any, weights: Array) -> Array:
    if isinstance(matrix, np.ndarray):
        return np.asarray(np.abs(matrix * weights[:, None]).max(axis=0))
    return sparse_rows("a Jacobian", matrix).column_peaks(weights)


def estimate_scales(x: Array, functions: Iterable[tuple[Array, Any]]) -> Array | None:
    """Scales from the start x, and the values and Jacobians there of one or more functions.

    Either a variable's scale is 1, or the caller has started it at its natural size, or it lies in
    between. Within that range we take the one at which the variable changes the functions as much
    as the others do. So a start of 1e-9 that merely avoids zero is not taken for a scale, and nor
    is a date of 2,459,000 days in which a day matters.
    """
    starts = np.abs(x)
    largest = float(starts.max())
    if largest <= _NEARLY_ONE and _NEARLY_ONE * starts.min(where=starts > 0, initial=1) >= 1:
        return None
    starts[starts == 0] = min(largest, 1)
    least, most, sensitivities = np.minimum(starts, 1), np.maximum(starts, 1), np.zeros(x.size)
    for values, jacobian in functions:
        changes = np.maximum(np.abs(values), row_sizes(jacobian, x, least)[0])
        shares = _column_peaks(jacobian, 1 / np.where(changes > 0, changes, 1))
        sensitivities = np.fmax(sensitivities, shares)
    scales = np.clip(np.clip(1 / sensitivities, least, most), 1 / _EXTREME, _EXTREME)
    scales[(scales <= _NEARLY_ONE) & (scales * _NEARLY_ONE >= 1)] = 1
    return None if np.all(scales == 1) else scales
