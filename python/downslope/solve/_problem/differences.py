"""Derivatives from function values, with a step for each variable that adapts to the function.

A difference over a step h has a truncation error that grows with h, and an error from noise that
falls with it. Let L be the distance over which the function changes appreciably along a variable,
and V that change. The two errors balance at h = L·∛(noise / V) for a central difference, and at
L·√(noise / V) for a forward one (Gill, Murray, Saunders and Wright, 1983). Each central difference
also gives the curvature, from which L and V follow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from downslope._engine.checks import Array
from downslope.solve._problem.arrays import Function
from downslope.solve._problem.noise import noise_level
from downslope.solve._problem.scales import sizes

EPS32, EPS64 = 2.0**-23, 2.0**-52

# A difference is taken again if its step was off by this factor, which costs a hundredfold error.
_REPEAT_FACTOR, _MOST_TRIES = 10, 5
# The step shrinks by this much where the function is not finite, and never by more in one try.
_MOST_SHRINKING = 1e-4
# h / L stays above this share of ∛eps, since a value near zero hides the rounding of its terms,
# and below _LONGEST_STEP, beyond which a difference is no longer local.
_SHORTEST_STEP, _LONGEST_STEP = 0.1, 1e-2
_FEWEST_ULPS = 1000  # In a step, so that rounding inside the function leaves it three digits.
# The function's magnitude counts as at least this share of the largest that it has had.
_MAGNITUDE_MEMORY = 1e-8
# Forward differences go on while the derivative is the first of these multiples of their error,
# and are replaced at once below the second.
_FORWARD_IS_SAFE, _FORWARD_IS_USABLE = 1e4, 1e2
_COMPLEX_STEP = 1e-30  # Of a variable's size. Its square is far below rounding.
_NOISE_SPACING = 1e-7  # Of L: its fourth power is far below rounding.
_SCHEMES = {None: "adaptive", False: "adaptive", "2-point": "adaptive", "3-point": "central"}


class Steps(NamedTuple):
    """Steps that the caller has fixed: absolute, or as shares of each variable's size."""

    absolute: Array | None = None
    relative: Array | None = None


def function_or_scheme(name: str, given: Any) -> tuple[Function | None, str]:
    """The caller's derivative or None, and the scheme that stands in for a missing one."""
    if callable(given):
        return given, "central"
    if isinstance(given, bool | str | None) and (given == "cs" or given in _SCHEMES):
        return None, _SCHEMES.get(given, "complex")
    raise TypeError(f"{name} must be a function, or None for finite differences, not {given!r}")


class Differences:
    """The derivative of a scalar or vector function, from calls that stay within the bounds.

    The scheme "central" takes 2n calls. "adaptive" takes n for as long as forward differences are
    accurate enough. "complex" takes n complex steps (Squire and Trapp, 1998).
    """

    def __init__(
        self,
        function: Callable[[Array], Any],
        lower: Array | None,
        upper: Array | None,
        scheme: str = "central",
        steps: Steps | None = None,
    ) -> None:
        self._function, self._lower, self._upper = function, lower, upper
        self._fixed = None if steps is None or steps[0] is steps[1] is None else steps
        self.scheme = "central" if self._fixed and scheme == "adaptive" else scheme
        self.scales: Array | None = None
        self.was_forward = False  # Of the last derivative.
        self._goes_forward = False
        self._largest = 0.0  # Of the function's values so far.
        self._noise: Array | float = 0.0
        self._noise_was_at = np.inf  # The function's magnitude where that was measured.
        # For each variable: L, unless its size is less; h / L; and the largest curvature.
        self._lengths = self._ratios = self.curvatures = np.zeros(0)

    def __call__(self, x: Array, value: Any, eps: float) -> Array:
        """The derivative at x, with the shape of `value` followed by that of x."""
        flat = np.ravel(value)
        if self.scheme == "complex":
            rows = self._complex(x, flat)
        elif (forward := self._forward(x, flat, eps)) is not None:
            rows = forward
        else:
            rows = self._central(x, flat, eps)
        return np.ascontiguousarray(rows.T).reshape((*np.shape(value), x.size))

    def lengths(self, x: Array) -> Array:
        """L for each variable."""
        own = sizes(x, self.scales)
        return np.minimum(own, self._lengths) if self._lengths.size else own

    def noise(self, magnitude: float) -> Array | float:
        """The measured standard deviation of each value. It falls in step with the function."""
        if magnitude >= self._noise_was_at:
            return self._noise
        return self._noise * (magnitude / self._noise_was_at)

    def errors(self, x: Array, magnitude: float, eps: float) -> Array:
        """What noise may contribute to each entry of a central difference."""
        return np.asarray(self._noise_bound(magnitude, eps) / self._central_steps(x, eps))

    def probe_rounding(self, x: Array, eps: float) -> float:
        """The rounding in the values that a central difference subtracts, from their curvature.

        It dwarfs the noise at x when a step is far too long for its variable.
        """
        if not self.curvatures.size:
            return 0.0
        return eps * float(np.max(self.curvatures * self._central_steps(x, eps) ** 2))

    def measure_noise(self, x: Array, value: Any, eps: float) -> None:
        """Measure the noise, and use central differences with steps for it from now on."""
        flat, lengths = np.ravel(value), self.lengths(x)
        lengths = lengths if self.scales is None else np.minimum(lengths, self.scales)
        spacing = np.maximum(_NOISE_SPACING * lengths, _FEWEST_ULPS * np.spacing(np.abs(x)))
        self._noise = noise_level(self._function, x, flat, spacing, self._lower, self._upper)
        self._noise_was_at = float(np.abs(flat).max(initial=0))
        if np.max(self._noise, initial=0) > _REPEAT_FACTOR * eps * self._noise_was_at:
            self._lengths = np.zeros(0)  # The noise has passed for curvature.
        self.go_central()

    def go_central(self) -> None:
        if self.scheme == "adaptive":
            self.scheme, self._goes_forward = "central", False

    def _noise_bound(self, magnitude: float, eps: float) -> float:
        return max(eps * magnitude, float(np.max(self.noise(magnitude), initial=0)))

    def _complex(self, x: Array, value: Array) -> Array:
        rows, trial = np.empty((x.size, value.size)), x.astype(complex)
        for i, step in enumerate(_COMPLEX_STEP * sizes(x, self.scales)):
            trial[i] += 1j * step
            rows[i], trial[i] = np.ravel(self._function(trial)).imag / step, x[i]
        return rows

    def _forward(self, x: Array, value: Array, eps: float) -> Array | None:
        self.was_forward = False
        if not self._goes_forward:
            return None
        lengths = self.lengths(x)
        steps, error = self._forward_steps(x, value, lengths, eps)
        if self._lower is not None and self._upper is not None:
            steps = np.where(self._upper - x >= np.minimum(steps, x - self._lower), steps, -steps)
        rows, _ = self._quotients(x, value, np.arange(x.size), steps)
        variation = np.max(np.abs(rows).max(axis=1, initial=0) * lengths)
        self._goes_forward = variation >= _FORWARD_IS_SAFE * error
        self.was_forward = _FORWARD_IS_USABLE * error <= variation < np.inf
        return rows if self.was_forward else None

    def _forward_steps(
        self, x: Array, value: Array, lengths: Array, eps: float
    ) -> tuple[Array, float]:
        """The steps, and the largest error that they cause in a derivative times its L."""
        steps = lengths * np.maximum(self._ratios, eps ** (1 / 3)) ** 1.5
        steps = np.maximum(steps, _FEWEST_ULPS * EPS64 * np.abs(x))
        noise = self._noise_bound(float(np.abs(value).max(initial=0)), eps)
        return steps, float(np.max((2 * noise / steps + steps * self.curvatures / 2) * lengths))

    def _central_steps(self, x: Array, eps: float) -> Array:
        if self._fixed is not None:
            absolute, relative = self._fixed
            steps = sizes(x, self.scales) * relative if absolute is None else absolute
        else:
            steps = self.lengths(x) * (self._ratios if self._lengths.size else eps ** (1 / 3))
        return np.asarray(np.maximum(steps, _FEWEST_ULPS * EPS64 * np.abs(x)))

    def _central(self, x: Array, value: Array, eps: float) -> Array:
        steps, which = self._central_steps(x, eps), np.arange(x.size)
        rows, curvatures = self._parabolas(x, value, which, steps)
        if self._fixed is not None:
            return rows
        has_shrunk = np.zeros(x.size, bool)
        for tries in range(1, _MOST_TRIES + 1):
            slopes = np.abs(rows).max(axis=1, initial=0)
            self._adapt(x, value, steps, slopes, curvatures, eps)
            better = self._central_steps(x, eps)
            shrinks = better * _REPEAT_FACTOR < steps
            which = np.flatnonzero(shrinks | ((better > _REPEAT_FACTOR * steps) & ~has_shrunk))
            if which.size == 0 or tries == _MOST_TRIES:
                break
            has_shrunk |= shrinks
            steps[which] = better[which]
            rows[which], curvatures[which] = self._parabolas(x, value, which, steps[which])
        if self.scheme == "adaptive":
            lengths = self.lengths(x)
            error = self._forward_steps(x, value, lengths, eps)[1]
            self._goes_forward = bool(np.max(slopes * lengths) >= _FORWARD_IS_SAFE * error)
        return rows

    def _adapt(
        self, x: Array, value: Array, steps: Array, slopes: Array, curvatures: Array, eps: float
    ) -> None:
        """Estimate L and h / L from differences that were taken with these steps."""
        used, magnitude = self.lengths(x), float(np.abs(value).max(initial=0))
        noise, is_finite = self._noise_bound(magnitude, eps), np.isfinite(slopes + curvatures)
        slopes = np.where(is_finite, slopes, 0)
        # A second difference adds up the noise of four values.
        curvatures = np.where(is_finite, np.maximum(curvatures - 4 * noise / steps / steps, 0), 0)
        # The change that counts as appreciable is the function's magnitude, which must not vanish
        # just because its minimum is zero or a constraint is met.
        magnitude = max(magnitude, float(np.max(slopes * used + curvatures * steps * steps)))
        self._largest = max(self._largest, magnitude)
        magnitude = max(magnitude, min(self._largest, 1), _MAGNITUDE_MEMORY * self._largest)
        with np.errstate(divide="ignore", invalid="ignore"):
            limits = np.fmax(np.sqrt(magnitude / curvatures), slopes / curvatures)
            limits = np.where(is_finite, np.where(limits > 0, limits, np.inf), 0)
            self._lengths = np.maximum(limits, _MOST_SHRINKING * used)
            lengths = self.lengths(x)
            ratios = np.cbrt(noise / (lengths * (slopes + curvatures * lengths)))
        ratios = np.where(is_finite & (ratios >= 0), ratios, eps ** (1 / 3))
        self._ratios = np.clip(ratios, _SHORTEST_STEP * eps ** (1 / 3), _LONGEST_STEP)
        self.curvatures = curvatures

    def _parabolas(self, x: Array, value: Array, which: Array, steps: Array) -> tuple[Array, Array]:
        """The slopes at x of parabolas through three points, and their largest curvatures."""
        first, second = steps, -steps
        if self._lower is not None and self._upper is not None:
            below, above = (x - self._lower)[which], (self._upper - x)[which]
            # Beside a bound, both points lie on the other side.
            inner = np.copysign(np.minimum(steps, np.maximum(below, above) / 2), above - below)
            has_room = np.minimum(below, above) >= steps
            first, second = np.where(has_room, steps, inner), np.where(has_room, -steps, 2 * inner)
        near, a = self._quotients(x, value, which, first)
        far, b = self._quotients(x, value, which, second)
        halves = (far - near) / np.where(a == b, np.inf, b - a)
        return near - a * halves, 2 * np.abs(halves).max(axis=1, initial=0)

    def _quotients(self, x: Array, value: Array, which: Array, steps: Array) -> tuple[Array, Array]:
        """A row of difference quotients for each of these variables, and the exact steps."""
        centres, trial = x[which], x.copy()
        targets = centres + steps
        if self._lower is not None and self._upper is not None:
            targets = np.minimum(np.maximum(targets, self._lower[which]), self._upper[which])
        values = np.empty((which.size, value.size))
        moves = zip(which.tolist(), centres.tolist(), targets.tolist(), strict=True)
        for row, (i, centre, target) in enumerate(moves):
            trial[i] = target
            values[row] = value if target == centre else self._function(trial)
            trial[i] = centre
        offsets = (targets - centres)[:, None]
        return (values - value) / np.where(offsets == 0, 1, offsets), offsets
