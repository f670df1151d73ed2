"""Random initial weights.

A shape is `(fan_in, fan_out)`, as in `x @ W`. Any axes before those two are a convolution's window,
and multiply both fans. `rng` is a `numpy.random.Generator` or a seed for one.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from downslope._engine.checks import FLOATS, Array, integer

__all__ = ["glorot_normal", "glorot_uniform", "he_normal", "he_uniform"]

_Seed: TypeAlias = "np.random.Generator | int | None"


def glorot_uniform(shape: Sequence[int], rng: _Seed = None, dtype: DTypeLike = np.float32) -> Array:
    """Uniform, with variance 2 / (fan_in + fan_out). Suits tanh and linear layers.

    Args:
        shape: (fan_in, fan_out), after any axes of a convolution's window.
        rng: A `numpy.random.Generator`, or a seed for one.
        dtype: The dtype of the weights.

    Examples:
        >>> weights = ds.init.glorot_uniform((200, 200), rng=0)
        >>> round(float(weights.var()), 3)
        0.005

    References:
        Glorot and Bengio, Understanding the difficulty of training deep feedforward neural
        networks, 2010.
    """
    return _draw(shape, rng, dtype, count_fan_out=True, uniform=True)


def glorot_normal(shape: Sequence[int], rng: _Seed = None, dtype: DTypeLike = np.float32) -> Array:
    """Normal, with variance 2 / (fan_in + fan_out). Suits tanh and linear layers.

    Args:
        shape: (fan_in, fan_out), after any axes of a convolution's window.
        rng: A `numpy.random.Generator`, or a seed for one.
        dtype: The dtype of the weights.

    Examples:
        >>> weights = ds.init.glorot_normal((200, 200), rng=0)
        >>> round(float(weights.var()), 3)
        0.005

    References:
        Glorot and Bengio, Understanding the difficulty of training deep feedforward neural
        networks, 2010.
    """
    return _draw(shape, rng, dtype, count_fan_out=True, uniform=False)


def he_uniform(shape: Sequence[int], rng: _Seed = None, dtype: DTypeLike = np.float32) -> Array:
    """Uniform, with variance 2 / fan_in. Suits ReLU layers.

    Args:
        shape: (fan_in, fan_out), after any axes of a convolution's window.
        rng: A `numpy.random.Generator`, or a seed for one.
        dtype: The dtype of the weights.

    Examples:
        >>> weights = ds.init.he_uniform((200, 200), rng=0)
        >>> round(float(weights.var()), 3)
        0.01

    References:
        He, Zhang, Ren and Sun, Delving deep into rectifiers, 2015.
    """
    return _draw(shape, rng, dtype, count_fan_out=False, uniform=True)


def he_normal(shape: Sequence[int], rng: _Seed = None, dtype: DTypeLike = np.float32) -> Array:
    """Normal, with variance 2 / fan_in. Suits ReLU layers.

    Args:
        shape: (fan_in, fan_out), after any axes of a convolution's window.
        rng: A `numpy.random.Generator`, or a seed for one.
        dtype: The dtype of the weights.

    Examples:
        >>> weights = ds.init.he_normal((200, 200), rng=0)
        >>> round(float(weights.var()), 3)
        0.01

    References:
        He, Zhang, Ren and Sun, Delving deep into rectifiers, 2015.
    """
    return _draw(shape, rng, dtype, count_fan_out=False, uniform=False)


def _draw(
    shape: Sequence[int], rng: _Seed, dtype: DTypeLike, *, count_fan_out: bool, uniform: bool
) -> Array:
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise ValueError(f"shape must end in (fan_in, fan_out), not be {shape!r}")
    lengths = [integer("each length in shape", length) for length in shape]
    kind: np.dtype[Any] = np.dtype(dtype)
    if kind not in FLOATS:
        raise TypeError(f"dtype must be float32 or float64, not {kind}")
    *window, fan_in, fan_out = lengths
    fan = math.prod(window) * (fan_in + fan_out if count_fan_out else fan_in)
    deviation = math.sqrt(2 / max(fan, 1))
    generator = np.random.default_rng(rng)
    if uniform:
        weights = generator.random(lengths, kind)
        weights -= 0.5
        weights *= math.sqrt(12) * deviation
    else:
        weights = generator.standard_normal(lengths, kind)
        weights *= deviation
    return weights
