"""Convex sets, and the nearest point in each.

Use a set alone, or as `project=` of an optimizer or of `minimize`. Any object whose `project(x)`
returns the nearest point serves there too.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from downslope import _checks, _core
from downslope._checks import Array, number, set_fields

__all__ = ["Box", "Halfspace", "Hyperplane", "L1Ball", "L2Ball", "NonNegative", "Simplex"]


class _Projects(Protocol):
    def project(self, x: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class _Set:
    # The set as fitted to the last array, so that a loop over like arrays goes straight to C++.
    _last: ClassVar[_core.Region | None] = None

    def project(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Return the point of the set that is nearest to x. `out=x` works in place.

        The result is float32 if x is, and otherwise float64.
        """
        region = self._last
        if region is not None and (result := region.project(x, out)) is not None:
            return result
        array = _checks.real_array("x", x)
        array = _checks.packed(array, _checks.float_dtype(array), _checks.order_of(array))
        if out is not None:
            _checks.output(out, array.shape)
        region = self._fit(array)
        set_fields(self, _last=region)
        result = region.project(array, out)
        if result is None:
            assert out is not None
            out[...] = region.project(array, None)
            return out
        return result

    def contains(self, x: ArrayLike, tol: float | None = None) -> bool:
        """Whether x lies in the set, to the relative tolerance `tol`.

        The default allows for rounding alone: 1e-6 for float32, and otherwise 1e-12.
        """
        array = _checks.real_array("x", x)
        array = np.asarray(array, _checks.float_dtype(array))
        self._fit(np.empty_like(array, order="C"))
        if tol is None:
            tol = 1e-6 if array.dtype == np.float32 else 1e-12
        tol = number("tol", tol, at_least=0)
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            return bool(np.isfinite(array).all() and np.all(self._holds(array, tol)))

    def _fit(self, like: Array) -> _core.Region:
        """The set for contiguous arrays of this shape, dtype and order."""
        raise NotImplementedError

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        raise NotImplementedError

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), tuple(getattr(self, f.name) for f in fields(self) if f.init)


def _is_built_in(project: object) -> bool:
    """Whether a kernel can stand in for this object's `project`."""
    return isinstance(project, _Set) and type(project).project is _Set.project


def _check_set(project: object) -> None:
    if isinstance(project, type) or not callable(getattr(project, "project", None)):
        raise TypeError(f"project must be a set such as ds.sets.L2Ball(), not {project!r}")


def _frozen_copy(name: str, value: object) -> Array:
    array = np.array(_checks.real_array(name, value), np.float64)
    if np.isnan(array).any():
        raise ValueError(f"{name} has NaN entries")
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Box(_Set):
    """{x : lower ≤ x ≤ upper}. Bounds are numbers, or arrays that broadcast to x; ±inf is no bound.

    They are rounded to x's dtype. A NaN entry of x stays NaN.
    """

    lower: ArrayLike
    upper: ArrayLike

    def __post_init__(self) -> None:
        lower, upper = _frozen_copy("lower", self.lower), _frozen_copy("upper", self.upper)
        try:
            empty = (lower > upper) | (lower == math.inf) | (upper == -math.inf)
        except ValueError:
            raise ValueError(
                f"lower has shape {lower.shape} and upper {upper.shape}, which do not broadcast"
            ) from None
        if empty.any():
            raise ValueError("the box is empty: no number lies between lower and upper")
        set_fields(
            self,
            lower=lower if lower.ndim else lower.item(),
            upper=upper if upper.ndim else upper.item(),
        )

    def _bounds(self, like: Array) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            return np.asarray(self.lower, like.dtype), np.asarray(self.upper, like.dtype)

    def _fit(self, like: Array) -> _core.Region:
        if isinstance(self.lower, float) and isinstance(self.upper, float):
            return _core.Region(_core.SetKind.box, like, lower=self.lower, upper=self.upper)
        try:
            lower, upper = (
                np.asarray(np.broadcast_to(bound, like.shape), order=_checks.order_of(like))
                for bound in self._bounds(like)
            )
        except ValueError:
            raise ValueError(
                f"bounds of shapes {np.shape(self.lower)} and {np.shape(self.upper)} "
                f"do not broadcast to shape {like.shape}"
            ) from None
        return _core.Region(_core.SetKind.box, like, lower=lower, upper=upper)

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        lower, upper = self._bounds(x)
        slack = tol * np.abs(x)
        return (lower <= x + slack) & (x - slack <= upper)


class NonNegative(Box):
    """{x : x ≥ 0}."""

    def __init__(self) -> None:
        super().__init__(0.0, math.inf)

    def __repr__(self) -> str:
        return "NonNegative()"

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), ()


class _Lines(_Set):
    """A set that holds all entries together, or each line along `axis` alone."""

    axis: int | None
    _kind: ClassVar[_core.SetKind]
    _size_name: ClassVar[str] = "radius"

    def __post_init__(self) -> None:
        size = number(self._size_name, getattr(self, self._size_name), at_least=0, at_most=1e290)
        set_fields(self, **{self._size_name: size})
        if self.axis is not None:
            set_fields(self, axis=_checks.integer("axis", self.axis, at_least=-64, at_most=63))

    def _axis_for(self, like: Array) -> int | None:
        if self.axis is None:
            return None
        if not -like.ndim <= self.axis < like.ndim:
            raise ValueError(f"axis {self.axis} is out of range for shape {like.shape}")
        return self.axis % like.ndim

    def _fit(self, like: Array) -> _core.Region:
        return _core.Region(self._kind, like, self._axis_for(like), getattr(self, self._size_name))


@dataclass(frozen=True, eq=False)
class L2Ball(_Lines):
    """{x : ‖x‖₂ ≤ radius}. With `axis=1`, each row of a matrix lies in its own ball."""

    radius: float = 1.0
    axis: int | None = None
    _kind = _core.SetKind.l2_ball

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        if self.radius == 0:
            return np.equal(x, 0)
        squares = np.square(x.astype(np.float64) / self.radius)
        return bool(np.all(np.sqrt(squares.sum(self.axis)) <= 1 + tol))


@dataclass(frozen=True, eq=False)
class L1Ball(_Lines):
    """{x : ‖x‖₁ ≤ radius}. With `axis=1`, each row of a matrix lies in its own ball."""

    radius: float = 1.0
    axis: int | None = None
    _kind = _core.SetKind.l1_ball

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        return bool(np.all(np.abs(x).sum(self.axis, np.float64) <= self.radius * (1 + tol)))


@dataclass(frozen=True, eq=False)
class Simplex(_Lines):
    """{x : x ≥ 0, Σx = total}. With `axis=1`, each row of a matrix lies in its own simplex."""

    total: float = 1.0
    axis: int | None = None
    _kind = _core.SetKind.simplex
    _size_name = "total"

    def _fit(self, like: Array) -> _core.Region:
        axis = self._axis_for(like)
        if self.total > 0 and (like.size if axis is None else like.shape[axis]) == 0:
            raise ValueError(f"the simplex is empty: no entries can add up to {self.total}")
        return super()._fit(like)

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        slack = tol * self.total
        excess = x.sum(self.axis, np.float64) - self.total
        return bool(np.all(x >= -slack) and np.all(np.abs(excess) <= slack))


@dataclass(frozen=True, eq=False)
class _Plane(_Set):
    a: ArrayLike
    b: float
    _kind: ClassVar[_core.SetKind]

    def __post_init__(self) -> None:
        a = _frozen_copy("a", self.a)
        if np.isinf(a).any() or not a.any():
            raise ValueError("a must be finite, and not all zero")
        set_fields(self, a=a, b=number("b", self.b))

    def _scaled(self) -> tuple[Array, float]:
        """a and b, divided by a power of two that brings a near 1, so that a·a stays in range."""
        exponent = -math.frexp(np.abs(self.a).max())[1]
        return np.asarray(np.ldexp(self.a, exponent)), float(np.ldexp(self.b, exponent))

    def _fit(self, like: Array) -> _core.Region:
        a, b = self._scaled()
        if a.shape != like.shape:
            raise ValueError(f"a has shape {a.shape}, but the array has shape {like.shape}")
        normal = np.asarray(a, order=_checks.order_of(like))
        return _core.Region(self._kind, like, size=b, normal=normal)

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        a, b = self._scaled()
        terms = a * x
        excess = terms.sum() - b
        two_sided = self._kind == _core.SetKind.hyperplane
        return bool((abs(excess) if two_sided else excess) <= tol * (np.abs(terms).sum() + abs(b)))


class Halfspace(_Plane):
    """{x : Σ aᵢxᵢ ≤ b}, where a has the shape of x."""

    _kind = _core.SetKind.halfspace


class Hyperplane(_Plane):
    """{x : Σ aᵢxᵢ = b}, where a has the shape of x."""

    _kind = _core.SetKind.hyperplane
