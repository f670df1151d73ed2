"""The noise in a function's values, from a table of differences (Moré and Wild, 2011)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope._engine.checks import Array

# Eight points leave four differences of the fourth order. Over so short a distance those hold
# nothing of a smooth function, and four samples give the noise to within a factor of about two.
_POINTS, _ORDER = 8, 4
# A function that rounds x, as to float32, is constant over short distances. The spacing then
# grows by this factor, at most this often.
_WIDENING, _MOST_WIDENINGS = 100, 2
_SMOOTH_FALL = 30  # Noise gives one level at every order. This fall over two orders is not noise.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def generic_direction(size: int) -> Array:
    """Fixed entries between ½ and 1 in size, of both signs and without any symmetry."""
    return _FIRST_ENTRIES[:size] if size <= _FIRST_ENTRIES.size else _golden_sequence(size)


def _golden_sequence(size: int) -> Array:
    centred = np.arange(1, size + 1) * _GOLDEN_RATIO % 1 - 0.5
    return np.asarray(centred + np.copysign(0.5, centred))


_FIRST_ENTRIES = _golden_sequence(128)  # Small problems would spend longer on these than on a step.
_FIRST_ENTRIES.flags.writeable = False


def inward(x: Array, move: Array, lower: Array | None, upper: Array | None) -> Array:
    """The move, with the entries that would leave the bounds turned round, and then cut short."""
    if lower is None or upper is None:
        return move
    below, above = x - lower, upper - x
    leaves = (move > above) | (-move > below)
    if not leaves.any():
        return move
    turned = np.where(leaves, np.copysign(move, above - below), move)
    return np.asarray(np.minimum(np.maximum(turned, -below), above))


def noise_level(
    function: Callable[[Array], Any],
    x: Array,
    value: Array,
    spacing: Array,
    lower: Array | None,
    upper: Array | None,
) -> Array:
    """The standard deviation of the noise in each of the function's values, near x.

    It is zero if the table is that of a smooth function, for which the spacing is too wide.
    """
    level = np.zeros(value.size)
    for widenings in range(_MOST_WIDENINGS + 1):
        whole = generic_direction(x.size) * spacing * _POINTS * _WIDENING**widenings
        move = inward(x, whole, lower, upper) / _POINTS
        # Equal steps that are exact, since the rounding of x would pass for noise.
        grid = np.spacing(np.abs(x) + np.abs(whole))
        move = np.trunc(move / grid) * grid
        table = np.array([value, *(np.ravel(function(x + k * move)) for k in range(1, _POINTS))])
        lower_order, higher = _deviations(table, _ORDER), _deviations(table, _ORDER + 2)
        if not np.isfinite(lower_order).all():
            break
        level = lower_order
        if _SMOOTH_FALL * higher.max() < level.max():
            return 0 * level
        if 2 * np.diff(table, axis=0).any(axis=1).sum() >= _POINTS:
            break
    return level


def _deviations(table: Array, order: int) -> Array:
    squares = np.mean(np.diff(table, order, axis=0) ** 2, axis=0)
    return np.asarray(np.sqrt(squares / math.comb(2 * order, order)))
