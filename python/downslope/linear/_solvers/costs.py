"""Rough times of the solvers' parts, in nanoseconds on one core. Only their ratios matter.

`make bench ARGS=linear-choice` shows how well they choose.
"""

import numpy as np

from downslope import _core
from downslope.linear._problem.problem import Problem

CALL = 10_000  # The Python around a kernel.
_READ_BYTE, _DENSE_PRODUCT = 0.03, 0.07  # In a pass: for X itself, and for each output.
_SPARSE_READ, _SPARSE_PRODUCT = 0.8, 0.4
SCORE, _COEFFICIENT = 3, 4  # The loss of a score, and the vector arithmetic of an iteration.
_BLOCKED_PRODUCT, _PACKED_ENTRY = 0.02, 0.6  # In a Gram matrix or a factorization.
_SCATTERED_PRODUCT = 1.0  # In the Gram matrix of sparse rows.
_MATRIX_ENTRY = 4  # Clearing, centring, scaling and copying it.
_EIGENVALUE_PRODUCT = 0.25
_DENSE_SWEEP, _SPARSE_SWEEP = 5, 20  # For an entry, over about ten sweeps.
# So many quadratic models are swept on a working set. Dense softmax and kinks take the second.
_MODELS, _MODELS_IF_HARD = 3, 9
_GRAM_SWEEPS = 10  # The same, for an entry of a matrix.
_CACHE_MISS = 8  # One of several that are under way together.
_CACHED_COEFFICIENTS = 2**17  # They fill the second cache.
_COPIED_ENTRY = 3  # Into the other layout.
# A thread that has this many entries adds this much speed, until the memory is the limit.
_ENTRIES_OF_THREAD, _GAIN_OF_THREAD, _MOST_SPEEDUP = 2**18, 0.5, 8

# Matrices of the features may have this many entries, which take 130 MB, or this share of the data.
_MOST_ENTRIES, _SHARE_OF_DATA = 2**24, 1 / 4


def can_hold(problem: Problem, entries: int) -> bool:
    return entries <= max(_MOST_ENTRIES, _SHARE_OF_DATA * problem.stored)


def one_pass(problem: Problem, outputs: int | None = None) -> float:
    """Over all rows, for a gradient or a product with the Hessian."""
    data, outputs = problem.data, outputs or problem.outputs
    entry = (
        _SPARSE_READ + outputs * _SPARSE_PRODUCT
        if data.is_sparse
        else _READ_BYTE * data.X.dtype.itemsize + outputs * _DENSE_PRODUCT
    )
    if data.is_sparse and data.columns * outputs > _CACHED_COEFFICIENTS:
        entry += _CACHE_MISS * (1 + outputs) / 4
    vectors = problem.all_rows * SCORE + data.columns * _COEFFICIENT
    return float(CALL + problem.stored * entry + outputs * vectors)


def products(problem: Problem, rows: float, side: int, per_row: float) -> float:
    """Of so many rows with themselves."""
    each = side * (side / 2 * _BLOCKED_PRODUCT + _PACKED_ENTRY)
    if problem.data.is_sparse:
        each = min(each, (per_row + 4) ** 2 / 2 * _SCATTERED_PRODUCT)
    return rows * each + side**2 * _MATRIX_ENTRY


def gram(problem: Problem, rows: float | None = None) -> float:
    rows = problem.weighted_rows if rows is None else rows
    return products(problem, rows, problem.data.columns + 1, problem.stored / problem.all_rows)


def scattered_row(problem: Problem) -> float:
    """What it costs more to read one row out of order."""
    data = problem.data
    is_strided = data.lies_by_column and not (data.is_sparse or problem.is_distributed)
    return _CACHE_MISS * (data.columns if is_strided else 4)


def cholesky(side: int) -> float:
    return side**2 * (side / 6 * _BLOCKED_PRODUCT + 1.0)


def eigenvalues(side: int) -> float:
    return side**2 * (side * _EIGENVALUE_PRODUCT + 50)


def copy(problem: Problem, entries: float) -> float:
    return entries * _COPIED_ENTRY * (2 if problem.data.is_sparse else 1)


def entries_of(problem: Problem, features: np.typing.NDArray[np.int64]) -> float:
    """About how many these columns hold."""
    if not problem.data.is_sparse:
        return float(len(features) * problem.data.rows)
    return float(problem.moments.presence[features].sum() * problem.data.rows)


def sweeps(problem: Problem, entries: float) -> float:
    """Of coordinate descent on a working set, with its share of the copying."""
    each = _SPARSE_SWEEP if problem.data.is_sparse else _DENSE_SWEEP
    loss = problem.loss
    if loss.is_quadratic:
        return entries * each
    is_hard = loss.couples_outputs or not loss.is_smooth
    return entries * each * (_MODELS_IF_HARD if is_hard and not problem.data.is_sparse else _MODELS)


def gram_sweeps(side: int, rows: float) -> float:
    """Of coordinate descent on a matrix, for one output. No more features enter than are rows."""
    return _GRAM_SWEEPS * side * min(side, rows)


def working_gram_pays(problem: Problem, features: np.typing.NDArray[np.int64]) -> bool:
    """Whether to take the Gram matrix of a working set, and not sweep its columns."""
    side, rows, entries = len(features), problem.data.rows, entries_of(problem, features)
    tasks = problem.outputs if problem.penalty.couples_outputs else 1
    cost = products(problem, rows, side + tasks, entries / rows) + tasks * gram_sweeps(side, rows)
    each = _SPARSE_SWEEP if problem.data.is_sparse else _DENSE_SWEEP
    return can_hold(problem, side**2) and 10 * CALL + cost < tasks * entries * each


def speedup(problem: Problem) -> float:
    """Of a pass on all threads. Work that runs on one counts this many times."""
    threads = min(_core.thread_count(), 1 + problem.stored // _ENTRIES_OF_THREAD)
    return float(min(1 + _GAIN_OF_THREAD * (threads - 1), _MOST_SPEEDUP))
