"""The narrow formats of state and weights, and conversion between them a slab at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array, Order, packed

BFLOAT16 = np.dtype(np.uint16)  # NumPy has no bfloat16, so these arrays hold its bits.
HALVES = BFLOAT16, np.dtype(np.float16)

STATE_DTYPES = None, "bfloat16", "int8"
CODES, SCALES = "_codes", "_scales"  # The endings of the two names that int8 state has.
SIGNED_CODE, UNSIGNED_CODE, SCALE = map(np.dtype, ("i1", "u1", "i2"))
# For each dtype of 16-bit weights, the array that completes them.
MASTERS: Mapping[np.dtype[Any], tuple[str, np.dtype[Any]]] = {
    HALVES[0]: ("master_low_bits", np.dtype(np.int16)),
    HALVES[1]: ("master_float32", np.dtype(np.float32)),
}
MASTER_NAMES = frozenset(name for name, _ in MASTERS.values())

# Smaller arrays, such as biases and gains, are a tiny share of a model and its most sensitive part.
LEAST_CODED_SIZE = 4096
LEAST_CODED_WIDTH = 16  # A shorter row takes as long as a whole block, and its scale weighs more.
_SLAB = 1 << 18  # Values that are converted together: a few megabytes of temporaries.


def to_bfloat16(values: Any) -> Array:
    """Round to the nearest bfloat16."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0x8000)) >> np.uint32(16), BFLOAT16)


def from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def as_pairs(array: Array) -> Array:
    """A view of a contiguous complex array as reals, with a new axis that runs fastest."""
    if array.flags.c_contiguous:
        return array[..., None].view(array.real.dtype)
    return as_pairs(array.T).T


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], order: Order) -> Array:
    """It starts a cache line, which NumPy's own need not."""
    block = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, block, -_core.address_of(block) % 64, order=order)


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks stay within the rows of the first axis, so that rows can be stepped and sharded."""
    rows = shape[:1] if len(shape) > 1 else ()
    return *rows, -(-math.prod(shape[len(rows) :]) // _core.CODE_BLOCK)


def names_of(state: str) -> tuple[str, ...]:
    """All under which one of a rule's arrays may be stored."""
    return state, state + CODES, state + SCALES


def find_master(arrays: Mapping[str, Any]) -> Any:
    """The master weights among a parameter's state, or None."""
    return next(map(arrays.get, MASTER_NAMES & arrays.keys()), None)


class Encoded(NamedTuple):
    """One of a rule's arrays. The parts may be arrays, tensors or members of a file."""

    values: Any
    scales: Any = None  # If the values are codes.

    @classmethod
    def find(cls, arrays: Mapping[str, Any], state: str) -> "Encoded | None":
        values, codes, scales = map(arrays.get, names_of(state))
        if values is not None:
            return cls(values)
        if (codes is None) != (scales is None):
            raise ValueError(f"{state + CODES} and {state + SCALES} must come together")
        return None if codes is None else cls(codes, scales)

    def slab(self, rows: Any) -> "Encoded":
        if self.scales is None:
            return Encoded(self.values[rows])
        block = 1 if len(self.values.shape) > 1 else _core.CODE_BLOCK
        return Encoded(self.values[rows], self.scales[rows.start // block : rows.stop // block])

    def floats(self) -> Array:
        values: Array = np.asarray(self.values, self.values.dtype.newbyteorder("="))
        if self.scales is not None:
            return _core.decode(packed(values, values.dtype), packed(self.scales, SCALE))
        return from_bfloat16(values) if values.dtype == BFLOAT16 else values

    def assign(self, source: "Encoded") -> None:
        """Copy it, or else round it to the nearest."""
        if source.values.dtype.newbyteorder("=") == self.values.dtype:
            self.values[...] = source.values
            if self.scales is not None:
                self.scales[...] = source.scales
            return
        with np.errstate(over="ignore"):
            if self.scales is not None:
                _core.encode(packed(source.floats(), np.float32), self.values, self.scales)
            elif self.values.dtype == BFLOAT16:
                self.values[...] = to_bfloat16(source.floats())
            else:
                self.values[...] = source.floats()

    def fill(self, slab_of: Callable[[Any], "Encoded"]) -> None:
        """Assign each slab in turn, which `slab_of` gives for the rows that it covers."""
        for rows in _slabs(self.values.shape):
            self.slab(rows).assign(slab_of(rows))

    def fill_with(self, value: float) -> None:
        self.fill(lambda rows: Encoded(np.full(self.values[rows].shape, value)))


def _slabs(shape: tuple[int, ...]) -> Iterator[Any]:
    if not shape:
        yield ...
        return
    rows = max(_SLAB // max(math.prod(shape[1:]), 1), 1)
    yield from (slice(first, first + rows) for first in range(0, shape[0], rows))
