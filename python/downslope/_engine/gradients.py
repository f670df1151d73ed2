"""Gradients that the kernels cannot read as they are: converted here, or refused."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from downslope._engine.checks import FLOATS, Array, packed, real_array
from downslope._engine.parameter import Parameter
from downslope._engine.pickling import Stored
from downslope._engine.sets import built_in, is_box
from downslope._engine.storage import BFLOAT16, CODES, as_pairs, from_bfloat16

_READABLE = *FLOATS, np.dtype(np.float16)


@dataclass(frozen=True, eq=False)
class Rows(Stored):
    """A sparse gradient: `values[k]` is the gradient of row `indices[k]`.

    Only those rows and their state are touched. Repeated indices add up. `indices` may have any
    shape, such as (batch, tokens); `values` then has that shape followed by the shape of a row.
    Other rows feel `weight_decay`, `l1` and `average` later: see `Optimizer.catch_up`.

    Args:
        indices: The rows' numbers.
        values: Their gradients.

    Examples:
        >>> table = np.zeros((3, 2))
        >>> ds.SGD(table, lr=1).step(ds.Rows([2, 2], [[1, 2], [3, 4]]))
        >>> table[2]
        array([-4., -6.])
    """

    indices: ArrayLike
    values: ArrayLike


def convert(
    parameter: Parameter, gradient: Any, keep_dtype: bool = False
) -> Array | tuple[Array, Array, int]:
    """An array that is laid out as the parameter is, or sparse rows.

    Those are the indices, the values, and the number of leading axes that the indices run over.
    With `keep_dtype`, floats that the kernels can read as they are keep their precision.
    """
    # A value too large for float32 becomes infinite, and `on_nonfinite` then deals with it.
    with np.errstate(over="ignore"):
        if isinstance(gradient, Rows):
            if obstacle := obstacle_to_rows(parameter):
                raise ValueError(f"{parameter.name} cannot take ds.Rows: {obstacle}")
            indices, values = _convert_rows(parameter, gradient)
            if parameter.kernel.moves_all_rows:
                dense = np.zeros(parameter.shape, parameter.real, parameter.order)
                add_rows(parameter, dense, indices, values)
                return dense
            return indices, values, 1
        name = f"the gradient of {parameter.name}"
        dtype = getattr(gradient, "dtype", None)
        if isinstance(dtype, np.dtype) and dtype.name == "bfloat16":  # JAX's, from ml_dtypes.
            array = np.asarray(gradient).view(BFLOAT16)
            if keep_dtype and not parameter.is_complex:
                return _checked(name, packed(array, BFLOAT16, parameter.order), parameter)
            gradient = from_bfloat16(array)
        if parameter.is_complex:
            array = (
                np.asarray(gradient) if np.iscomplexobj(gradient) else real_array(name, gradient)
            )
            array = _checked(name, array, parameter)
            return as_pairs(packed(array, parameter.given.dtype, parameter.order))
        array = _checked(name, real_array(name, gradient), parameter)
        keeps = keep_dtype and array.dtype in _READABLE and array.flags.aligned
        return np.asarray(array, array.dtype if keeps else parameter.real, parameter.order)


def _checked(name: str, array: Array, parameter: Parameter) -> Array:
    if array.shape != (shape := parameter.given.shape):
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape}")
    return array


def row_indices(parameter: Parameter, indices: object) -> Array:
    name = f"the row indices of {parameter.name}"
    array = real_array(name, indices)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return packed(array, np.int64)


def add_rows(parameter: Parameter, dense: Array, indices: Array, values: Array) -> None:
    if len(wrong := indices[(indices < 0) | (indices >= len(dense))]):
        raise IndexError(
            f"row index {wrong[0]} is out of range for {parameter.name}, "
            f"which has {len(dense)} rows"
        )
    with np.errstate(invalid="ignore"):
        np.add.at(dense, indices, values.reshape(len(indices), *dense.shape[1:]))


def _convert_rows(parameter: Parameter, rows: Rows) -> tuple[Array, Array]:
    indices = row_indices(parameter, rows.indices)
    values = real_array(f"the row values of {parameter.name}", rows.values)
    expected = indices.shape + parameter.shape[1:]
    if values.shape != expected and (indices.size or values.size):
        raise ValueError(
            f"the row values of {parameter.name} have shape {values.shape}, "
            f"but {indices.size} rows need {expected}"
        )
    return indices.ravel(), packed(values, parameter.real)


def changes_every_row(parameter: Parameter) -> bool:
    """Whether rows without a gradient have something to catch up on."""
    group = parameter.settings.group
    return bool(
        group.weight_decay or group.decoupled_decay or group.l1 or parameter.settings.average
    )


def obstacle_to_rows(parameter: Parameter) -> str | None:
    """Why a step on some rows alone would be wrong for this parameter."""
    if not parameter.shape:
        return "it has no rows"
    if parameter.is_complex:
        return "it is complex"
    if parameter.kernel.moves_all_rows:
        return None
    if len(parameter.shape) == 1 and any(name.endswith(CODES) for name in parameter.state):
        return "its int8 state is in blocks of many entries. Give it state_dtype='bfloat16'"
    if parameter.order != "C":
        return "it is in Fortran order, so its rows are not contiguous"
    group, project = parameter.settings.group, parameter.settings.project
    by_row = (known := built_in(project)) and known._line_axis(parameter.weights)
    if project is not None and not (by_row or is_box(project)):
        return "its set ties rows together. Use a box, or a ball or simplex with axis=1"
    for keyword, has_no_closed_form, remedy in (
        (
            "weight_decay",
            group.weight_decay and (group.adaptive or not group.rests),
            "AdamW or plain SGD",
        ),
        ("l1", group.l1 and not group.rests, "AdaGrad or plain SGD"),
    ):
        if has_no_closed_form:
            return (
                f"under this rule, a row cannot catch up on the {keyword} that it has missed. "
                f"Use {remedy}, set {keyword}=0 for this parameter through overrides, or give a "
                "dense gradient"
            )
    shrinks = group.weight_decay or group.decoupled_decay or group.l1
    if known and shrinks and not known._holds_zero(len(parameter.shape)):
        return "weight_decay and l1 would take its other rows out of a set that lacks zero"
    return None
