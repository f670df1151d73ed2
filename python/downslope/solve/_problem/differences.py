"""Derivatives from function values. cpp/solve/differences.h says how their steps are chosen."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._problem.arrays import Function
from downslope.solve._problem.noise import noise_level
from downslope.solve._problem.scales import sizes
from downslope.solve._problem.sparsity import Pattern

EPS32, EPS64 = 2.0**-23, 2.0**-52

_COMPLEX_STEP = 1e-30  # Of a variable's size. Its square is far below rounding.
NOISE_SPACING = 1e-7  # Of a variable's size: its fourth power is far below rounding.
_FEWEST_ULPS = 1000  # In that spacing, so that rounding inside the function leaves it three digits.
# A measurement of the noise holds until the function's magnitude has changed by this share.
_CALIBRATION_RANGE = 0.5
_SCHEMES = {None: "adaptive", False: "adaptive", "2-point": "adaptive", "3-point": "central"}


class Steps(NamedTuple):
    """Steps that the caller has fixed: absolute, or as shares of each variable's size."""

    absolute: Array | None = None
    relative: Array | None = None


def function_or_scheme(name: str, given: Any) -> tuple[Function | None, str]:
    """The caller's derivative or None, and the scheme that stands in for a missing one."""
    if callable(given):
        return given, "central"
    if given is None or (isinstance(given, bool | str) and (given == "cs" or given in _SCHEMES)):
        return None, _SCHEMES.get(given, "complex")
    raise TypeError(f"{name} must be a function, or None for finite differences, not {given!r}")


class Differences:
    """The derivative of a scalar or vector function, from calls that stay within the bounds.

    The scheme "central" takes 2n calls. "adaptive" takes n for as long as forward differences are
    accurate enough. "complex" takes n complex steps (Squire and Trapp, 1998). The function returns
    a float, or a contiguous float64 array. With a `pattern`, n is the number of its colours.
    """

    pattern: Pattern | None = None
    map: Callable[[list[Array]], list[Any]] | None = None  # The function on many points at once.
    scales: Array | None = None
    was_forward = False  # Of the last derivative.
    deviations: Array | None = None  # Of the noise in each value, once that has been measured.
    noise_spacings: tuple[float, ...] = (NOISE_SPACING,)  # Tried in turn, until one shows any.
    _measured_at = math.nan  # The function's magnitude then.

    def __init__(
        self,
        function: Callable[[Array], Any],
        size: int,
        lower: Array | None = None,
        upper: Array | None = None,
        scheme: str = "central",
        steps: Steps | None = None,
    ) -> None:
        self._function, self._lower, self._upper = function, lower, upper
        self._is_complex, self.may_go_forward = scheme == "complex", scheme == "adaptive"
        self._kernel = _core.Differences(
            size, lower, upper, self.may_go_forward, *(steps or (None, None))
        )

    def __call__(self, x: Array, value: Any, eps: float) -> Any:
        """The gradient of a float, or the Jacobian of a vector, which lies by columns."""
        is_scalar = isinstance(value, float)
        values = np.array([value]) if is_scalar else value
        if self._is_complex:
            rows = self._complex(x, values)
        else:
            rows = self._real(x, values, eps)
            if self._kernel.suspects_noise and not self.knows_noise(_core.peak(values)):
                self.measure_noise(x, values, eps)
                rows = self._real(x, values, eps)
            self.was_forward = self._kernel.was_forward
        if self.pattern is not None:
            return self.pattern.filled(rows)
        return rows.ravel() if is_scalar else rows.T

    def _real(self, x: Array, values: Array, eps: float) -> Array:
        if self.pattern is None:
            return self._kernel.of(self._function, self.map, x, values, eps)
        return self._kernel.of_sparse(self._function, self.map, x, values, eps, self.pattern.kernel)

    def set_scales(self, scales: Array | None) -> None:
        self.scales = scales
        self._kernel.set_scales(scales)

    def lengths(self, x: Array) -> Array:
        """For each variable, a distance over which the function changes appreciably."""
        return self._kernel.lengths(x)

    @property
    def curvatures(self) -> Array:
        """The largest for each variable. It is empty before the first central difference."""
        return self._kernel.curvatures

    def noise(self, magnitude: float) -> float:
        """The largest of the measured deviations, where the function has this magnitude."""
        return self._kernel.noise(magnitude, 0)

    def errors(self, x: Array, magnitude: float, eps: float) -> Array:
        """What noise may contribute to each entry of a central difference."""
        return np.asarray(self._kernel.noise(magnitude, eps) / self._kernel.central_steps(x, eps))

    def knows_noise(self, magnitude: float) -> bool:
        return abs(magnitude - self._measured_at) <= _CALIBRATION_RANGE * magnitude

    def measure_noise(self, x: Array, value: Any, eps: float) -> None:
        """Measure the noise, and use central differences with steps for it from now on."""
        flat, lengths = np.ravel(value), self.lengths(x)
        lengths = lengths if self.scales is None else np.minimum(lengths, self.scales)
        for share in self.noise_spacings:
            spacing = np.maximum(share * lengths, _FEWEST_ULPS * np.spacing(np.abs(x)))
            deviations = noise_level(self._function, x, flat, spacing, self._lower, self._upper)
            if deviations.any():
                break
        self.deviations = deviations
        self._measured_at = _core.peak(flat)
        self._kernel.set_noise(_core.peak(deviations), self._measured_at, eps)
        self.go_central()

    def ignore_noise(self, eps: float) -> None:
        """Choose the steps as for a smooth function. The `deviations` stay."""
        self._kernel.set_noise(0, 0, eps)

    def go_central(self) -> None:
        self.may_go_forward = False
        self._kernel.go_central()

    def _complex(self, x: Array, values: Array) -> Array:
        steps, pattern = _COMPLEX_STEP * sizes(x, self.scales), self.pattern
        colours = np.arange(x.size) if pattern is None else pattern.kernel.colours
        points = (x + 1j * steps * (colours == k) for k in range(int(colours.max()) + 1))
        results = self.map([*points]) if self.map else map(self._function, points)
        if pattern is None:
            rows = np.empty((x.size, values.size))
            for row, step, result in zip(rows, steps, results, strict=True):
                row[:] = np.ravel(result).imag / step
            return rows
        in_rows, in_columns = pattern.coordinates()
        entries, entry_colours = np.empty(in_rows.size), colours[in_columns]
        for colour, result in enumerate(results):
            is_own = entry_colours == colour
            entries[is_own] = np.ravel(result).imag[in_rows[is_own]]
        return np.asarray(entries / steps[in_columns])
