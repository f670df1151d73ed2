"""Gradients that the kernels cannot read as they are: converted here, or refused."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from downslope._engine.checks import Array, packed, real_array
from downslope._engine.parameter import BFLOAT16, Parameter
from downslope._engine.pickling import Stored
from downslope._engine.sets import built_in, is_box


@dataclass(frozen=True, eq=False)
class Rows(Stored):
    """A sparse gradient: `values[k]` is the gradient of row `indices[k]`.

    Only those rows and their state are touched. Repeated indices add up. `indices` may have any
    shape, such as (batch, tokens); `values` then has that shape followed by the shape of a row.
    """

    indices: ArrayLike
    values: ArrayLike


def convert(parameter: Parameter, gradient: object) -> Array | tuple[Array, Array]:
    """An array that is laid out as the parameter is, or the (indices, values) of sparse rows."""
    # A value too large for float32 becomes infinite, and `on_nonfinite` then deals with it.
    with np.errstate(over="ignore"):
        if isinstance(gradient, Rows):
            return _convert_rows(parameter, gradient)
        name = f"the gradient of {parameter.name}"
        array = real_array(name, gradient)
        if array.shape != parameter.shape:
            raise ValueError(f"{name} has shape {array.shape}, but must have {parameter.shape}")
        holds_bfloat16 = array.dtype == parameter.weights.dtype == BFLOAT16
        return np.asarray(array, BFLOAT16 if holds_bfloat16 else parameter.real, parameter.order)


def _convert_rows(parameter: Parameter, rows: Rows) -> tuple[Array, Array]:
    if obstacle := obstacle_to_rows(parameter):
        raise ValueError(f"{parameter.name} cannot take ds.Rows: {obstacle}")
    indices = real_array(f"the row indices of {parameter.name}", rows.indices)
    values = real_array(f"the row values of {parameter.name}", rows.values)
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(
            f"the row indices of {parameter.name} must be integers, not {indices.dtype}"
        )
    expected = indices.shape + parameter.shape[1:]
    if values.shape != expected and (indices.size or values.size):
        raise ValueError(
            f"the row values of {parameter.name} have shape {values.shape}, "
            f"but {indices.size} rows need {expected}"
        )
    return packed(indices.ravel(), np.int64), packed(values, parameter.real)


def obstacle_to_rows(parameter: Parameter) -> str | None:
    """Why a step on some rows alone would be wrong for this parameter."""
    settings = parameter.settings
    if not parameter.shape:
        return "it has no rows"
    if parameter.order != "C":
        return "it is in Fortran order, so its rows are not contiguous"
    group, project = settings.group, settings.project
    for keyword, active, off in (
        ("weight_decay", group.weight_decay or group.decoupled_decay, 0),
        ("l1", group.l1, 0),
        ("average", settings.average, None),
    ):
        if active:
            return (
                f"{keyword} changes every row in every step. Set {keyword}={off} for this "
                "parameter through overrides, or give a dense gradient"
            )
    by_row = (known := built_in(project)) and known._line_axis(parameter.weights)
    if project is not None and not (by_row or is_box(project)):
        return "its set ties rows together. Use a box, or a ball or simplex with axis=1"
    return None
