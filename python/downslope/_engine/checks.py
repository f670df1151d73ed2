"""Checks on arguments. Each returns the clean value, or raises an error that names it."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Order: TypeAlias = Literal["C", "F"]
_T = TypeVar("_T")

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    finite: bool = True,
) -> float:
    """A real number within the given limits. Never NaN."""
    if type(value) is not float:
        if getattr(value, "shape", None) == ():
            value = value.item()  # type: ignore[attr-defined]
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float") from None
    if math.isnan(value) or (finite and math.isinf(value)):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}, not {value}")
    if above is not None and value <= above:
        raise ValueError(f"{name} must be above {above:g}, not {value}")
    if at_least is not None and value < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, not {value}")
    if below is not None and value >= below:
        raise ValueError(f"{name} must be below {below:g}, not {value}")
    if at_most is not None and value > at_most:
        raise ValueError(f"{name} must be at most {at_most:g}, not {value}")
    return value


def integer(name: str, value: Any, *, at_least: int = 0, at_most: int = 2**53) -> int:
    """A whole number within the given limits. A float such as 1e4 counts."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    whole = operator.index(value)
    if whole < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {whole}")
    if whole > at_most:
        raise ValueError(f"{name} must be at most {at_most}, not {whole}")
    return whole


def flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: _T, choices: Collection[object]) -> _T:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def real_array(name: str, value: object) -> Array:
    """An array of real numbers of any dtype and layout, copied only if it was not an array."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries; fill them first")
        if hasattr(value, "tocsr"):
            raise TypeError(f"{name} is a sparse matrix; give a dense array")
        try:
            value = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not an array of numbers: {error}") from error
    if value.dtype.kind in "fiub":
        return value
    # A data frame of mixed or nullable columns arrives as objects.
    if value.dtype == object and all(isinstance(item, numbers.Real) for item in value.flat):
        return value.astype(np.float64)
    raise TypeError(f"{name} must hold real numbers only, but its dtype is {value.dtype}")


def scalar(name: str, value: object) -> float:
    """One real number that a caller's function returned. It may be NaN, or an array of size 1."""
    if isinstance(value, float):
        return float(value)
    if value is None:
        raise TypeError(f"{name} is None; is a return statement missing?")
    array = real_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return float(array.item())


def float_dtype(array: Array) -> np.dtype[Any]:
    """The dtype in which to compute on an array: float32 stays, and all else becomes float64."""
    return FLOATS[0] if array.dtype.type is np.float32 else FLOATS[1]


def order_of(array: Array) -> Order:
    return "F" if array.flags.fnc else "C"


def packed(array: Array, dtype: np.dtype[Any] | type, order: Order = "C") -> Array:
    """The array as a kernel reads it: aligned and contiguous. Copied only if it must be."""
    array = np.asarray(array, dtype, order)
    return array if array.flags.aligned else array.copy(order)


def output(out: object, shape: tuple[int, ...]) -> Array:
    """An `out=` argument, of any layout."""
    if not isinstance(out, np.ndarray) or out.dtype.kind != "f":
        raise TypeError("out must be a NumPy array of floats")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return out


def set_fields(frozen: object, **values: object) -> None:
    """Store checked values in a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
