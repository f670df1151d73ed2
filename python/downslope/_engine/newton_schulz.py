"""Muon's orthogonalization. The matrix products are those of the caller's library."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from downslope._engine.checks import Array

# addmm(c, a, b, beta=, alpha=) returns beta·c + alpha·ab, as torch.addmm does.
Addmm: TypeAlias = Callable[..., Any]
Orthogonalize: TypeAlias = Callable[[Array, SimpleNamespace], None]

# Each iteration multiplies the rounding errors of a Gram matrix by 12. After this many they are
# still a hundred times smaller than bfloat16's, and the matrix is formed afresh.
_MOST_GRAM_STEPS = 5


def orthogonalized(matrix: Any, settings: SimpleNamespace, addmm: Addmm, gram: bool = True) -> Any:
    """Bring all singular values near 1, by X ← (a + bR + cR²) X with R = XXᵀ. It overwrites X.

    `gram` allows iterating on the smaller R alone, which bfloat16 is too coarse for.
    """
    tall = matrix.shape[0] > matrix.shape[1]
    flat, x = matrix.ravel(), matrix.T if tall else matrix
    x /= max(math.sqrt(flat @ flat), settings.eps) or 1
    (a, b, c), (rows, columns), left = settings.ns_coefficients, x.shape, settings.ns_steps
    # In products of R's size, a later iteration costs 4 there, and otherwise 1 + 2·columns/rows.
    at_once = _MOST_GRAM_STEPS if gram and 2 * columns > 3 * rows else 1
    while left:
        steps, r = min(left, at_once), x @ x.T
        terms = addmm(r, r, r, beta=b, alpha=c)
        if steps == 1:
            x = addmm(x, terms, x, beta=a)
        else:
            product = factor = _plus_identity(terms, a)
            for _ in range(steps - 1):
                r = factor @ r @ factor
                factor = _plus_identity(addmm(r, r, r, beta=b, alpha=c), a)
                product = factor @ product
            x = product @ x
        left -= steps
    return x.T if tall else x


def _plus_identity(square: Any, times: float) -> Any:
    square.reshape(-1)[:: len(square) + 1] += times
    return square


def rate_factor(shape: tuple[int, ...], settings: SimpleNamespace) -> float:
    """PyTorch's `adjust_lr_fn`."""
    if settings.adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(shape))
    return math.sqrt(max(1, shape[0] / shape[1]))


def _addmm(c: Array, a: Array, b: Array, beta: float, alpha: float = 1) -> Array:
    product: Array = a @ b
    if alpha != 1:
        product *= alpha
    product += beta * c
    return product


def with_numpy(direction: Array, settings: SimpleNamespace) -> None:
    with np.errstate(all="ignore"):  # `on_nonfinite` decides about such gradients.
        result = orthogonalized(direction, settings, _addmm)
        np.multiply(result, rate_factor(direction.shape, settings), out=direction)
