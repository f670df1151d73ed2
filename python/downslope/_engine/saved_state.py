"""Checks on a parameter's saved state, which NumPy and PyTorch both make before they copy any."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine import storage
from downslope._engine.checks import Array, packed
from downslope._engine.storage import Encoded


class Described(NamedTuple):
    """An array or a tensor. `dtype` is NumPy's name for it, or else PyTorch's."""

    shape: tuple[int, ...]
    dtype: str


def check_complete(owner: str, saved: Mapping[str, Any], needed: Iterable[str]) -> None:
    """Each of the `needed` states must be there, as values or as codes with their scales."""
    if missing := sorted(name for name in needed if not Encoded.find(saved, name)):
        raise ValueError(
            f"the saved state lacks {', '.join(missing)} of {owner}; "
            "build the optimizer with the same options"
        )


def check_fits(
    owner: str, saved: Mapping[str, Described], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Each of these states, if it is there, must have this shape, in whichever format."""
    for name, shape in shapes.items():
        if (found := Encoded.find(saved, name)) is None:
            continue
        values, scales = found
        if values.shape != shape:
            raise ValueError(
                f"{name} of {owner} has shape {values.shape}, but the parameter needs {shape}"
            )
        if scales is None:
            continue
        if values.dtype not in ("int8", "uint8") or scales.dtype != "int16":
            raise ValueError(
                f"the codes and scales of {name} of {owner} have the dtypes {values.dtype} and "
                f"{scales.dtype}, but must keep the integer ones that they were saved with"
            )
        if not shape or scales.shape != storage.scales_shape(shape):
            raise ValueError(
                f"the scales of {name} of {owner} have shape {scales.shape}, "
                f"which does not fit values of shape {shape}"
            )


def completed_by(master: Array, weights: Array) -> Array | None:
    """The float32 values that a saved master stands for, given a wide copy of the 16-bit ones.

    None if the `weights` are no such copy, since the master then says nothing about them.
    """
    half = next(dtype for dtype, (_, own) in storage.MASTERS.items() if own == master.dtype)
    narrowed = Encoded(np.empty(weights.shape, half))
    narrowed.assign(Encoded(weights))
    if not np.array_equal(narrowed.floats(), weights):
        return None
    return _core.decode(narrowed.values, packed(master, master.dtype))
