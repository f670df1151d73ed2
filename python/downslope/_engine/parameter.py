"""One array of weights, with the state and scratch memory that go with it."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine import newton_schulz
from downslope._engine.checks import FLOATS, Array, order_of
from downslope._engine.own_sets import OwnProjection
from downslope._engine.rule_parts import State
from downslope._engine.sets import built_in, is_box
from downslope._engine.settings import Settings

BFLOAT16 = np.dtype(np.uint16)  # NumPy has no bfloat16, so these arrays hold its bits.

FIRST_SCALAR = 2  # In a clock.


def to_bfloat16(values: Any) -> Array:
    """Round to the nearest bfloat16."""
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0x8000)) >> np.uint32(16), BFLOAT16)


def from_bfloat16(bits: Array) -> Array:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def check_weights(name: str, array: object) -> Array:
    """Refuse whatever could not be updated in place. A silent copy would never reach the caller."""
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a {type(array).__name__}, which cannot be updated in place; "
            "give a NumPy array, such as np.array(value, dtype=np.float32)"
        )
    if array.dtype not in FLOATS:
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must be float32 or float64 in native byte "
            "order; convert it with .astype(np.float32), and use the result in your model"
        )
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; give a writable array, such as its .copy()")
    if not array.flags.forc:
        raise ValueError(
            f"{name} is not contiguous; convert it with np.ascontiguousarray, "
            "and use the result in your model"
        )
    return array


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def new_clock() -> Array:
    """A C++ Clock at step 0: the steps, the carry and then the rule's scalars."""
    return np.zeros(FIRST_SCALAR + 2)


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    initial: float


class Parameter:
    """`state` holds the rule's arrays and the average, by name. `clock` is a C++ Clock."""

    def __init__(self, name: str, weights: Array, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.shape, self.order = weights.shape, order_of(weights)
        self.real = FLOATS[0] if weights.dtype == BFLOAT16 else weights.dtype
        self.kernel = kernel = settings.kernel.for_shape(self.shape)  # For its structure alone.
        if kernel.orthogonalizes and weights.ndim != 2:
            raise ValueError(
                f"{name} has shape {self.shape}, but {settings.rule.name} takes only matrices; "
                "give the other parameters to an optimizer such as AdamW"
            )
        if kernel.needs_c_order and self.order != "C":
            raise ValueError(
                f"{name} is in Fortran order, but this rule keeps state by row; give its .T, "
                "or convert it with np.ascontiguousarray and use the result in your model"
            )
        self.clock = new_clock()
        for index, scalar in enumerate(kernel.scalars, FIRST_SCALAR):
            self.clock[index] = self._initial(scalar)
        self.state: dict[str, Array] = {}
        self.move_to(weights)

    def move_to(self, weights: Array) -> None:
        """Take an array of the same layout as the weights. A plan must be told as well."""
        self.weights = owner = weights
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        # NumPy will not move the data of an array that has a weak reference, even when told to
        # skip its other checks. So `resize` cannot free memory under a running step.
        self._pin = weakref.ref(owner)

    def values(self) -> Array:
        """The weights as floats."""
        narrow = self.weights.dtype == BFLOAT16
        return from_bfloat16(self.weights) if narrow else np.asarray(self.weights)

    def _initial(self, state: State) -> float:
        return self.settings.group.lr if state.initial is None else state.initial

    def state_layouts(self) -> dict[str, ArrayLayout]:
        settings = self.settings
        layouts = {}
        for state in self.kernel.states:
            dtype = BFLOAT16 if settings.narrow_state and state.narrows else self.real
            layouts[state.name] = ArrayLayout(state.shape(self.shape), dtype, self._initial(state))
        if settings.average is not None:
            dtype = FLOATS[1] if settings.average._needs_float64 else self.real
            layouts["average"] = ArrayLayout(self.shape, dtype, 0.0)
        return layouts

    def slot(
        self, seed: int, orthogonalize: newton_schulz.Orthogonalize = newton_schulz.with_numpy
    ) -> _core.Slot:
        """Bind the weights and `state`, with whatever scratch memory the projection needs."""
        settings, project = self.settings, self.settings.project
        bound: _core.Region | OwnProjection | None = None
        proposal = metric = None
        if project is not None and not is_box(project):
            proposal = np.empty(self.shape, self.real, self.order)
            metric = np.empty_like(proposal) if settings.group.adaptive else None
        if known := built_in(project):
            try:
                bound = known._fit(np.empty(self.shape, self.real, self.order))
            except ValueError as error:
                raise ValueError(f"{self.name}: {error}") from None
        elif project is not None and proposal is not None:
            bound = OwnProjection(project, proposal, metric, self.values)
        moments = [self.state[state.name] for state in self.kernel.states]
        average = self.state.get("average")
        slot = _core.Slot(
            self.name,
            self.weights,
            settings.group,
            self.kernel.name,
            moments,
            self.clock,
            seed,
            average,
            bound,
            proposal,
            metric,
        )
        if self.kernel.orthogonalizes:
            direction = np.empty(self.shape, self.real, self.order)
            transform = functools.partial(_transform, orthogonalize, direction, settings)
            slot.bind_transform(direction, transform)
        return slot

    def averaged(self, steps: int) -> Array | None:
        """The running average after this many steps of the optimizer, if it has begun."""
        average = self.settings.average
        if average is None:
            own = self.kernel.average
            return self.state[own] if own and self.clock[0] else None
        return self.state["average"] if steps >= average._first_step() else None


def _transform(
    orthogonalize: newton_schulz.Orthogonalize, direction: Array, settings: Settings
) -> None:
    if direction.size:
        orthogonalize(direction, settings.kernel.values)


def allocate_state(parameters: Sequence[Parameter]) -> None:
    """Give each parameter the state arrays that it lacks, from one block of memory.

    One block gets huge pages even when the arrays are small. Small arrays start a cache line. Large
    ones share their weights' place in a line, and lie a quarter of a page apart from them and from
    each other: streams at one offset in their pages compete for the same cache sets, which costs a
    fifth of the speed.
    """
    line, page = 64, 4096
    placed, end = [], 0
    for p in parameters:
        for k, (name, layout) in enumerate(p.state_layouts().items(), start=1):
            if name in p.state:
                continue
            size = math.prod(layout.shape) * layout.dtype.itemsize
            start = end + -end % line
            if size >= 4 * page:
                start += (_address(p.weights) // 8 * 8 + k * page // 4 - start) % page
            placed.append((p, name, layout, start))
            end = start + size
    block = np.zeros(end + page, np.uint8)
    origin = -_address(block) % page
    for p, name, (shape, dtype, initial), start in placed:
        array = p.state[name] = np.ndarray(shape, dtype, block, origin + start, order=p.order)
        if initial:
            array[...] = to_bfloat16(initial) if dtype == BFLOAT16 else initial
