"""Derivatives from function values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from downslope._engine.checks import Array

_MOST_TRIES = 4


class Differences:
    """Second-order differences of a scalar or vector function, that stay within bounds.

    The step is ∛eps·max(|xᵢ|, 1). It shrinks towards ∛eps·|xᵢ| where the function bends too much
    over it or is not finite, as happens for a variable whose natural size is far below 1.
    """

    def __init__(self, function: Callable[[Array], Any], lower: Array | None, upper: Array | None):
        self._function, self._lower, self._upper = function, lower, upper
        self._size = 0.0  # The function's largest magnitude so far.

    def __call__(self, x: Array, value: Any, eps: float) -> Array:
        """The derivative at x, with the shape of `value` followed by that of x."""
        self._size = max(self._size, float(np.max(np.abs(value), initial=0)))
        relative, trial = eps ** (1 / 3), x.copy()
        derivative = np.empty((*np.shape(value), x.size))
        for i, centre in enumerate(x.tolist()):
            least, step = relative * abs(centre), relative * max(abs(centre), 1)
            for _ in range(_MOST_TRIES):
                derivative[..., i], bend = self._parabola(trial, i, step, value)
                if step <= least or bend <= relative * self._size or self._size == 0:
                    break
                shrink = relative * (self._size / bend) ** 0.5 if bend < np.inf else 0
                step = max(least, step * max(shrink, 1e-4))
        return derivative

    def _parabola(self, x: Array, i: int, step: float, value: Any) -> tuple[Any, float]:
        """The slope at x of the parabola through three points, and its second difference."""
        centre = float(x[i])
        below = np.inf if self._lower is None else centre - self._lower[i]
        above = np.inf if self._upper is None else self._upper[i] - centre
        if min(below, above) >= step:
            offsets = step, -step
        else:
            step = min(step, max(below, above) / 2.5) * (1 if above >= below else -1)
            offsets = step, 2 * step
        a, b = ((centre + offset) - centre for offset in offsets)  # Exactly representable.
        if a == 0 or a == b:
            return 0.0, 0.0  # The bounds pin this variable.
        slopes = []
        for offset in (a, b):
            x[i] = centre + offset
            slopes.append((self._function(x) - value) / offset)
        x[i] = centre
        bend = (slopes[1] - slopes[0]) / (b - a)
        return slopes[0] - a * bend, 2 * a * a * float(np.max(np.abs(bend), initial=0))
