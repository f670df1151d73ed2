"""What the engine needs to know of a set. `downslope.sets` has the kinds."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine import checks
from downslope._engine.checks import Array, number, set_fields
from downslope._engine.pickling import Stored


class ConvexSet(Protocol):
    """What `project=` takes: any object with this method.

    Examples:
        >>> class UnitCube:
        ...     def project(self, x):
        ...         return np.clip(x, 0, 1)
        >>> ds.minimize(lambda x: np.sum((x - 2) ** 2), [0.5], project=UnitCube()).x
        array([1.])
    """

    def project(self, x: Any, /) -> Any:
        """Return the point of the set that is nearest to the array x, which it may overwrite."""


@dataclass(frozen=True, eq=False)
class BuiltInSet(Stored):
    _kind: ClassVar[_core.SetKind]
    # The set as fitted to the last array, so that a loop over like arrays goes straight to C++.
    _last: ClassVar[_core.Region | None] = None

    def project(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Return the point of the set that is nearest to x. `out=x` works in place.

        The result is float32 if x is, and otherwise float64.

        Args:
            x: An array of any shape.
            out: An array of that shape for the result, or None for a new one.
        """
        region = self._last
        if region is not None and (result := region.project(x, out)) is not None:
            return result
        array = checks.real_array("x", x)
        array = checks.packed(array, checks.float_dtype(array), checks.order_of(array))
        if out is not None:
            checks.output(out, array.shape)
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

        Args:
            x: An array of any shape.
            tol: The tolerance, or None for the default.
        """
        array = checks.real_array("x", x)
        array = np.asarray(array, checks.float_dtype(array))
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

    def _holds_zero(self, ndim: int) -> bool:
        """For a box, a ball or a simplex, shrinking any entries then stays in the set."""
        return bool(np.all(self._holds(np.zeros((1,) * ndim), 0)))

    def _line_axis(self, like: Array) -> int | None:
        """The axis along which each line has a set of its own, if there is one."""
        return None

    def _treats_entries_alike(self) -> bool:
        """Whether each entry is projected alone, and in the same way."""
        return False

    # Arrays travel as bytes, which `torch.load` accepts at its default settings.

    def _to_data(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "_last"}
        arrays = {name: values.pop(name) for name in self._array_fields() if np.ndim(values[name])}
        packed = {name: (a.shape, a.astype("<f8").tobytes()) for name, a in arrays.items()}
        return {"values": values, "arrays": packed}

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        set_fields(self, **data["values"])
        for name, (shape, content) in data["arrays"].items():
            set_fields(self, **{name: np.frombuffer(content, "<f8").reshape(shape)})

    def _array_fields(self) -> tuple[str, ...]:
        return ()


def built_in(project: object) -> BuiltInSet | None:
    """The set, if a kernel can stand in for its `project`."""
    own = isinstance(project, BuiltInSet) and type(project).project is BuiltInSet.project
    return project if own else None  # type: ignore[return-value]


def is_box(project: object) -> bool:
    """Whether it is a built-in box, which is the same in every diagonal metric."""
    return (known := built_in(project)) is not None and known._kind is _core.SetKind.box


def check_set(project: object) -> None:
    if isinstance(project, type) or not callable(getattr(project, "project", None)):
        raise TypeError(f"project must be a set such as ds.sets.L2Ball(), not {project!r}")
