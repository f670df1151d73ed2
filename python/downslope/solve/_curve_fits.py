"""Fits of one model to many rows of data. cpp/solve/curve_fit.h has the steps."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine.checks import Array, choice, flag, float_dtype, integer, packed, real_array
from downslope._engine.pickling import Stored
from downslope.solve._dialect import box_from_sides
from downslope.solve._problem.arrays import Function
from downslope.solve._problem.domain import Domain
from downslope.solve._tracking.result import Status
from downslope.solve._tracking.watch import progress_bar

FIT_TOLERANCE = 2.0**-26  # MINPACK's `ftol` and `xtol`: the root of the precision.
CALLS_PER_PARAMETER = 200  # MINPACK's limit, which counts one parameter more.
# A chunk has about this many values, so that the model's temporary arrays stay in the cache.
_CHUNK_VALUES = 2**15
# `FitStatus` in cpp/solve/curve_fit.h. The lower numbers are successes.
OUT_OF_CALLS = 5
_STATUSES = np.array([Status.CONVERGED] * 5 + [Status.MAX_ITER, Status.STALLED, Status.NON_FINITE])


@dataclass
class CurveFits(Stored):
    """What `curve_fit_many` returns. Each field has an entry for each row of the data.

    Attributes:
        x: The parameters. After a failure, they are the best that were found.
        covariance: Their covariance. It is infinite if the data do not determine them, and NaN
            after a failure.
        cost: Half the sum of the squared residuals, in units of `sigma`.
        success: Whether the fit has converged.
        status: The number of its `Status`: CONVERGED, MAX_ITER, STALLED or NON_FINITE.
        nfev: The calls of the model in which it took part.

    Examples:
        >>> ds.curve_fit_many(lambda t, a: a * t, [1, 2], [[2, 4], [1, np.nan]], [1]).success
        array([ True, False])
    """

    x: Array
    covariance: Array = field(repr=False)
    cost: Array
    success: Array
    status: Array = field(repr=False)
    nfev: Array = field(repr=False)


def model_values(values: object, shape: tuple[int, ...]) -> Array:
    """What a model has returned, as the kernel reads it."""
    if values is None:
        raise TypeError("the model returned None; is a return statement missing?")
    array = real_array("the result of the model", values)
    if array.shape != shape:
        array = _broadcast("the result of the model", array, shape)
    return packed(array, float_dtype(array))


def _broadcast(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, which does not fit {shape}") from None


def curve_fit_many(
    f: Function,
    xdata: Any,
    ydata: ArrayLike,
    p0: ArrayLike,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    *,
    bounds: Any = None,
    nan_policy: str | None = None,
    max_evaluations: int | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> CurveFits:
    """Fit one model to each row of ydata, by Levenberg-Marquardt.

    Each row takes the steps of `optimize.curve_fit`, without its remedies for noise and plateaus.
    A row that fails spoils no other.

    Args:
        f: The model, `f(xdata, *params)`. Each parameter is a column, with a row for each
            unfinished fit of a chunk, and the result has a row for each too.
        xdata: Its first argument, which all fits share. A list becomes an array.
        ydata: The data, of shape (fits, points). It is read a chunk at a time.
        p0: The start, for all fits or with a row for each.
        sigma: The standard deviation of each point, in a shape that broadcasts to that of ydata.
        absolute_sigma: Whether those are known in size. Otherwise each row's residuals scale them.
        bounds: One pair (lower, upper) of numbers or arrays, or a `scipy.optimize.Bounds`.
        nan_policy: "omit" leaves out the points at which ydata is NaN. By default such a row fails.
        max_evaluations: The most calls of f for one fit. The default is 200·(parameters + 1).
        chunk_size: How many fits run together. By default they have about 32,000 points in all.
        progress: Whether to show a progress bar.

    Examples:
        >>> t = np.linspace(0, 2, 20)
        >>> y = np.exp(-np.array([[0.5], [1.0], [2.0]]) * t)
        >>> ds.curve_fit_many(lambda t, a, k: a * np.exp(-k * t), t, y, [2, 1]).x.round(6)
        array([[1. , 0.5],
               [1. , 1. ],
               [1. , 2. ]])

    References:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    data, starts = real_array("ydata", ydata), np.atleast_1d(real_array("p0", p0))
    if data.ndim != 2 or not data.shape[1]:
        raise ValueError(
            f"ydata must have a row of points for each fit, but has shape {data.shape}"
        )
    (count, points), size = data.shape, starts.shape[-1]
    if not 0 < size <= points:
        raise ValueError(f"p0 has {size} parameters, but must have from 1 to the {points} points")
    starts = _broadcast("p0", starts, (count, size))
    sigma = None if sigma is None else _broadcast("sigma", real_array("sigma", sigma), data.shape)
    if isinstance(xdata, list | tuple | np.ndarray) or hasattr(xdata, "dtype"):
        xdata = np.asarray(xdata, float)
    domain = Domain((size,), None if bounds is None else box_from_sides(bounds, (size,)), 0)
    omits = choice("nan_policy", nan_policy, (None, "omit")) == "omit"
    is_absolute = flag("absolute_sigma", absolute_sigma)
    most = CALLS_PER_PARAMETER * (size + 1) if max_evaluations is None else max_evaluations
    settings = (
        FIT_TOLERANCE,
        FIT_TOLERANCE,
        0.0,
        integer("max_evaluations", most, at_least=1),
        False,
    )
    rows = math.ceil(_CHUNK_VALUES / points) if chunk_size is None else chunk_size
    rows = integer("chunk_size", rows, at_least=1)

    x, covariance, cost = np.empty((count, size)), np.empty((count, size, size)), np.empty(count)
    codes, calls = np.empty(count, int), np.empty(count, int)
    with progress_bar(progress, count, "fit") as advance_bar, np.errstate(all="ignore"):
        for first in range(0, count, rows):
            own = slice(first, first + rows)
            y = packed(data[own], np.float64)
            weights = None if sigma is None else 1 / packed(sigma[own], np.float64)
            if omits:
                weights = packed(np.where(np.isnan(y), 0, 1 if weights is None else weights), float)
            start = packed(starts[own], np.float64)
            fits = _core.CurveFits(start, y, weights, domain.lower, domain.upper, *settings)
            while (columns := fits.requests()).size:
                values = f(xdata, *columns[:, :, None])
                fits.take(model_values(values, (columns.shape[1], points)))
            x[own], covariance[own], cost[own], codes[own], calls[own] = fits.results(is_absolute)
            advance_bar(len(y))
    return CurveFits(x, covariance, cost, codes < OUT_OF_CALLS, _STATUSES[codes], calls)
