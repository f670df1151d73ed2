"""Convex sets, and the nearest point in each.

Use a set alone, or as `project=` of an optimizer or of `minimize`. Any `ConvexSet`, an object whose
`project(x)` returns the nearest point, serves there too.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine import checks
from downslope._engine.checks import Array, number, set_fields
from downslope._engine.sets import BuiltInSet, ConvexSet

__all__ = [
    "Box",
    "ConvexSet",
    "Halfspace",
    "Hyperplane",
    "L1Ball",
    "L2Ball",
    "NonNegative",
    "Simplex",
]


def _frozen_copy(name: str, value: object) -> Array:
    array = np.array(checks.real_array(name, value), np.float64)
    if np.isnan(array).any():
        raise ValueError(f"{name} has NaN entries")
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Box(BuiltInSet):
    """{x : lower ≤ x ≤ upper}. Bounds are numbers, or arrays that broadcast to x; ±inf is no bound.

    They are rounded to x's dtype. A NaN entry of x stays NaN.

    Args:
        lower: The lower bounds.
        upper: The upper bounds.

    Examples:
        >>> ds.sets.Box(0, [1, 2]).project([-1, 5])
        array([0., 2.])
    """

    lower: ArrayLike
    upper: ArrayLike
    _kind = _core.SetKind.box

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

    def _array_fields(self) -> tuple[str, ...]:
        return "lower", "upper"

    def _treats_entries_alike(self) -> bool:
        return isinstance(self.lower, float) and isinstance(self.upper, float)

    def _fit(self, like: Array) -> _core.Region:
        if isinstance(self.lower, float) and isinstance(self.upper, float):
            return _core.Region(_core.SetKind.box, like, lower=self.lower, upper=self.upper)
        try:
            lower, upper = (
                np.asarray(np.broadcast_to(bound, like.shape), order=checks.order_of(like))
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
    """{x : x ≥ 0}.

    Examples:
        >>> ds.sets.NonNegative().project([-1, 5])
        array([0., 5.])
    """

    def __init__(self) -> None:
        super().__init__(0.0, math.inf)

    def __repr__(self) -> str:
        return "NonNegative()"


class _Lines(BuiltInSet):
    """A set that holds all entries together, or each line along `axis` alone."""

    axis: int | None
    _size_name: ClassVar[str] = "radius"

    def __post_init__(self) -> None:
        size = number(self._size_name, getattr(self, self._size_name), at_least=0, at_most=1e290)
        set_fields(self, **{self._size_name: size})
        if self.axis is not None:
            set_fields(self, axis=checks.integer("axis", self.axis, at_least=-64, at_most=63))

    def _line_axis(self, like: Array) -> int | None:
        if self.axis is None:
            return None
        if not -like.ndim <= self.axis < like.ndim:
            raise ValueError(f"axis {self.axis} is out of range for shape {like.shape}")
        return self.axis % like.ndim

    def _fit(self, like: Array) -> _core.Region:
        return _core.Region(self._kind, like, self._line_axis(like), getattr(self, self._size_name))


@dataclass(frozen=True, eq=False)
class L2Ball(_Lines):
    """{x : ‖x‖₂ ≤ radius}. With `axis=1`, each row of a matrix lies in its own ball.

    Args:
        radius: The largest Euclidean norm.
        axis: None for one set over all entries, or the axis along which each line has its own.

    Examples:
        >>> ds.sets.L2Ball(1).project([3, 4])
        array([0.6, 0.8])
    """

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
    """{x : ‖x‖₁ ≤ radius}. With `axis=1`, each row of a matrix lies in its own ball.

    Args:
        radius: The largest sum of magnitudes.
        axis: None for one set over all entries, or the axis along which each line has its own.

    Examples:
        >>> ds.sets.L1Ball(2).project([3, -2])
        array([ 1.5, -0.5])

    References:
        Condat, Fast projection onto the simplex and the L1 ball, 2016.
    """

    radius: float = 1.0
    axis: int | None = None
    _kind = _core.SetKind.l1_ball

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        return bool(np.all(np.abs(x).sum(self.axis, np.float64) <= self.radius * (1 + tol)))


@dataclass(frozen=True, eq=False)
class Simplex(_Lines):
    """{x : x ≥ 0, Σx = total}. With `axis=1`, each row of a matrix lies in its own simplex.

    Args:
        total: The sum of the entries.
        axis: None for one set over all entries, or the axis along which each line has its own.

    Examples:
        >>> ds.sets.Simplex().project([1, 0.5, -1])
        array([0.75, 0.25, 0.  ])

    References:
        Condat, Fast projection onto the simplex and the L1 ball, 2016.
    """

    total: float = 1.0
    axis: int | None = None
    _kind = _core.SetKind.simplex
    _size_name = "total"

    def _fit(self, like: Array) -> _core.Region:
        axis = self._line_axis(like)
        if self.total > 0 and (like.size if axis is None else like.shape[axis]) == 0:
            raise ValueError(f"the simplex is empty: no entries can add up to {self.total}")
        return super()._fit(like)

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        slack = tol * self.total
        excess = x.sum(self.axis, np.float64) - self.total
        return bool(np.all(x >= -slack) and np.all(np.abs(excess) <= slack))


@dataclass(frozen=True, eq=False)
class _Plane(BuiltInSet):
    a: ArrayLike
    b: float

    def __post_init__(self) -> None:
        a = _frozen_copy("a", self.a)
        if np.isinf(a).any() or not a.any():
            raise ValueError("a must be finite, and not all zero")
        set_fields(self, a=a, b=number("b", self.b))

    def _array_fields(self) -> tuple[str, ...]:
        return ("a",)

    def _scaled(self) -> tuple[Array, float]:
        """a and b, divided by a power of two that brings a near 1, so that a·a stays in range."""
        exponent = -math.frexp(np.abs(self.a).max())[1]
        return np.asarray(np.ldexp(self.a, exponent)), float(np.ldexp(self.b, exponent))

    def _fit(self, like: Array) -> _core.Region:
        a, b = self._scaled()
        if a.shape != like.shape:
            raise ValueError(f"a has shape {a.shape}, but the array has shape {like.shape}")
        normal = np.asarray(a, order=checks.order_of(like))
        return _core.Region(self._kind, like, size=b, normal=normal)

    def _holds(self, x: Array, tol: float) -> ArrayLike:
        a, b = self._scaled()
        terms = a * x
        excess = terms.sum() - b
        two_sided = self._kind == _core.SetKind.hyperplane
        return bool((abs(excess) if two_sided else excess) <= tol * (np.abs(terms).sum() + abs(b)))


class Halfspace(_Plane):
    """{x : Σ aᵢxᵢ ≤ b}, where a has the shape of x.

    Args:
        a: The normal, which points out of the set.
        b: The limit on the sum.

    Examples:
        >>> ds.sets.Halfspace([1, 1], 1).project([2, 1])
        array([1., 0.])
    """

    _kind = _core.SetKind.halfspace


class Hyperplane(_Plane):
    """{x : Σ aᵢxᵢ = b}, where a has the shape of x.

    Args:
        a: The normal.
        b: The value of the sum.

    Examples:
        >>> ds.sets.Hyperplane([1, 1], 1).project([0, 0])
        array([0.5, 0.5])
    """

    _kind = _core.SetKind.hyperplane
