"""One array of weights, with the state and scratch memory that go with it."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from downslope import _core
from downslope._engine import storage
from downslope._engine.checks import FLOATS, Array, order_of, packed
from downslope._engine.own_sets import OwnProjection
from downslope._engine.rule_parts import State
from downslope._engine.sets import built_in, is_box
from downslope._engine.settings import Settings
from downslope._engine.state_files import StateFiles
from downslope._engine.storage import BFLOAT16, HALVES, Encoded

FIRST_SCALAR = 2  # In a clock.

_FLOAT32_RANGE = 2.0**126  # It and its inverse are normal numbers.
_SLOWEST_ROOT = 100  # A mean of squares takes in as little as 1 / 100² of each, at β₂ = 0.9999.

_DTYPES = *FLOATS, *map(np.dtype, ("float16", "complex64", "complex128"))


def check_weights(name: str, array: object) -> Array:
    """Refuse whatever could not be updated in place. A silent copy would never reach the caller."""
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a {type(array).__name__}, which cannot be updated in place; "
            "give a NumPy array, such as np.array(value, dtype=np.float32)"
        )
    if array.dtype not in _DTYPES:
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must be float16, float32, float64, complex64 or "
            "complex128 in native byte order; convert it with .astype(np.float32), and use the "
            "result in your model"
        )
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; give a writable array, such as its .copy()")
    if not array.flags.forc:
        raise ValueError(
            f"{name} is not contiguous; convert it with np.ascontiguousarray, "
            "and use the result in your model"
        )
    return array


def new_clock() -> Array:
    """A C++ Clock at step 0: the steps, the carry and then the rule's scalars."""
    return np.zeros(FIRST_SCALAR + 2)


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Parameter:
    """`state` holds the rule's arrays and the average, by name. `clock` is a C++ Clock."""

    direction: Array  # Scratch for a transform, once there is a slot.
    # For a shard: gather(direction, change) has change(whole) work on the whole of it.
    gather: Callable[[Array, Callable[[Array], None]], None] | None = None

    def __init__(
        self,
        name: str,
        given: Array,
        settings: Settings,
        *,
        whole_shape: tuple[int, ...] | None = None,
        may_code: bool = True,
    ) -> None:
        """`whole_shape` is that of the parameter of which this is a shard."""
        self.name, self.settings, self.is_complex = name, settings, given.dtype.kind == "c"
        self.move_to(given)
        weights = self.weights
        self.shape, self.order = weights.shape, order_of(weights)
        self.real = FLOATS[0] if weights.dtype in HALVES else weights.dtype
        self.whole_shape = self.shape if whole_shape is None else whole_shape
        # For its structure alone.
        self.kernel = kernel = settings.kernel.for_shape(
            self.shape if self.is_complex else self.whole_shape
        )
        if self.is_complex:
            self.check_complex()
        if kernel.needs_matrices and weights.ndim != 2:
            raise ValueError(
                f"{name} has shape {self.shape}, but {settings.rule.name} takes only matrices; "
                "use MuonAdamW, which gives the other parameters to AdamW"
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
        self._may_code = may_code and self.order == "C" and not self.is_complex

    def check_complex(self) -> None:
        settings = self.settings
        if self.kernel.needs_c_order or self.kernel.transform:
            raise TypeError(
                f"{self.name} is complex, but {settings.rule.name} works on the rows and columns "
                "of real matrices; use a rule such as AdamW for it"
            )
        if settings.project is not None or settings.group.l1:
            raise ValueError(
                f"{self.name} is complex, and project and l1 would treat its real and imaginary "
                "parts as separate entries; give a real view of it if you mean that"
            )

    def move_to(self, given: Array) -> None:
        """Take an array of the same layout. A plan must be told of the new `weights` as well."""
        self.given = owner = given
        self.weights = storage.as_pairs(given) if self.is_complex else given
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        # NumPy will not move the data of an array that has a weak reference, even when told to
        # skip its other checks. So `resize` cannot free memory under a running step.
        self._pin = weakref.ref(owner)

    def values(self) -> Array:
        """The weights as floats."""
        if (master := self._master()) is not None:
            return _core.decode(self.weights, master)
        return np.asarray(Encoded(self.weights).floats(), self.real)

    def assign(self, values: Array) -> None:
        """Round them into the weights. Master weights keep all their digits."""
        if (master := self._master()) is None:
            Encoded(self.weights).assign(Encoded(values))
        else:
            _core.encode(packed(values, np.float32, self.order), self.weights, master)

    def like_given(self, values: Array) -> Array:
        """A copy of an array of the weights' shape, as one of the caller's dtype and shape."""
        copy = np.empty(self.given.shape, self.given.dtype, self.order)
        (storage.as_pairs(copy) if self.is_complex else copy)[...] = values
        return copy

    def _master(self) -> Array | None:
        return storage.find_master(self.state)  # type: ignore[no-any-return]

    def _initial(self, state: State) -> float:
        return self.settings.group.lr if state.initial is None else state.initial

    def state_dtype(self, state: State) -> str | None:
        """The nearest to the setting that this array and this part of its state allow."""
        wanted, shape = self.settings.state_dtype, self.whole_shape
        if state.narrowest is None or wanted is None:
            return None
        if wanted == "int8" and math.prod(shape) < storage.LEAST_CODED_SIZE:
            return None
        has_long_rows = len(shape) < 2 or math.prod(shape[1:]) >= storage.LEAST_CODED_WIDTH
        codes = wanted == state.narrowest == "int8" and self._may_code and has_long_rows
        return "int8" if codes else "bfloat16"

    def state_layouts(self, shape: tuple[int, ...] | None = None) -> Mapping[str, ArrayLayout]:
        """Of every array in `state`, were the weights to have this shape."""
        shape = self.shape if shape is None else shape
        key = shape, self.shape, self.whole_shape, self.weights.dtype, self._may_code
        if (known := self.settings.layouts.get(key)) is None:
            known = self.settings.layouts[key] = self._find_layouts(shape)
        return known

    def _find_layouts(self, shape: tuple[int, ...]) -> Mapping[str, ArrayLayout]:
        settings, layouts = self.settings, {}
        for state in self.kernel.states:
            name, codes, scales = storage.names_of(state.name)
            if (dtype := self.state_dtype(state)) == "int8":
                code = storage.SIGNED_CODE if state.signed else storage.UNSIGNED_CODE
                layouts[codes] = ArrayLayout(shape, code)
                layouts[scales] = ArrayLayout(storage.scales_shape(shape), storage.SCALE)
            else:
                layouts[name] = ArrayLayout(state.shape(shape), BFLOAT16 if dtype else self.real)
        if settings.average is not None:
            real = FLOATS[1] if settings.average._needs_float64 else self.real
            layouts["average"] = ArrayLayout(shape, real)
        if settings.master_weights and self.weights.dtype in HALVES:
            name, extra = storage.MASTERS[self.weights.dtype]
            layouts[name] = ArrayLayout(shape, extra)  # Zeros stand for the weights as they are.
        return layouts

    def stored(self, state: State) -> Encoded:
        if (plain := self.state.get(state.name)) is not None:
            return Encoded(plain)
        found = Encoded.find(self.state, state.name)
        assert found is not None
        return found

    def start(self, state: State) -> None:
        """Give a newly allocated array its initial value."""
        if initial := self._initial(state):
            self.stored(state).fill_with(initial)

    def slot(self, seed: int) -> _core.Slot:
        """Bind the weights and `state`, with whatever scratch memory the projection needs."""
        settings, project = self.settings, self.settings.project
        bound: _core.Region | OwnProjection | None = None
        proposal = metric = None
        if project is not None and not is_box(project):
            proposal = np.empty(self.shape, self.real, self.order)
            metric = np.empty_like(proposal) if settings.group.adaptive else None
        if project is not None and (known := built_in(project)):
            try:
                bound = known._fit(np.empty(self.shape, self.real, self.order))
            except ValueError as error:
                raise ValueError(f"{self.name}: {error}") from None
        elif project is not None and proposal is not None:
            bound = OwnProjection(project, proposal, metric, self.values)
        held: dict[str, list[Any]] = {"functor": [], "inner": [], "totals": [], "transform": []}
        for state in self.kernel.states:
            part = self.stored(state)
            held[state.holder].append(part.values if part.scales is None else tuple(part))
        average = self.state.get("average")
        slot = _core.Slot(
            self.name,
            self.weights,
            settings.group,
            self.kernel.name,
            held["functor"],
            self.clock,
            seed,
            average,
            bound,
            proposal,
            metric,
        )
        if (master := self._master()) is not None:
            slot.bind_master(master)
        if settings.state_dtype and self.real == FLOATS[1]:
            slot.limit_gradient(*self._range_of_narrow_state())
        if self.kernel.transform:
            self.direction = storage.aligned_empty(self.shape, self.real, self.order)
            slot.bind_direction(self.direction)
        if self.kernel.inner_rule:
            slot.bind_inner_rule(self.kernel.inner_rule, *held["inner"])
        if totals := held["totals"]:
            slot.bind_totals(totals[0], totals[1], self.kernel.stride)
        return slot

    def _range_of_narrow_state(self) -> tuple[float, float]:
        """The least and the greatest gradient whose moments fit in the exponents of float32."""
        degree = max((s.degree for s in self.kernel.states if self.state_dtype(s)), default=0)
        if degree == 0:
            return 0.0, math.inf
        most = _FLOAT32_RANGE ** (1 / degree)
        # Squares that vanish do no harm while ε outweighs their roots.
        eps = getattr(self.settings.kernel.values, "eps", math.inf)
        needs_squares = degree == 2 and isinstance(eps, float) and eps < _SLOWEST_ROOT / most
        return _SLOWEST_ROOT / most if needs_squares else 0.0, most

    def averaged(self, steps: int) -> Array | None:
        """The running average after this many steps of the optimizer, if it has begun."""
        average = self.settings.average
        if average is None:
            own = self.kernel.average
            return self.state[own] if own and self.clock[0] else None
        return self.state["average"] if steps >= average._first_step() else None


def allocate_state(parameters: Sequence[Parameter], files: StateFiles | None) -> None:
    """Give each parameter the state arrays that it lacks, from one block of untouched zeros.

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
                start += (_core.address_of(p.weights) // 8 * 8 + k * page // 4 - start) % page
            placed.append((p, name, layout, start))
            end = start + size
    if not placed:
        return
    block = np.zeros(end + page, np.uint8) if files is None else files.zeros(end + page)
    origin = -_core.address_of(block) % page
    for p, name, (shape, dtype), start in placed:
        p.state[name] = np.ndarray(shape, dtype, block, origin + start, order=p.order)
