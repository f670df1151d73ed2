"""SciPy's `curve_fit`.

A plain fit runs in one call of C++. One with other options, or one that meets trouble there, goes
through `least_squares`, which can measure noise and name the cause of a failure.
"""

import inspect
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg
from scipy.optimize import OptimizeWarning

from downslope import _core, solve
from downslope._engine.checks import Array, choice, integer, number, packed, real_array
from downslope.optimize._least_squares import checked_box, is_unbounded, least_squares
from downslope.solve import Function

_PLAIN_OPTIONS = {"ftol", "xtol", "gtol", "maxfev", "max_nfev"}
# They tune MINPACK's first step, its scaling and its differences, all of which adapt here.
_WITHOUT_EFFECT = ("factor", "diag", "epsfcn")
# Singular values below these shares are the Jacobian's error.
_EXACT, _DIFFERENCES = 1e-15, 1e-9
_MINPACK_STATUSES = {1: 4, 2: 1, 3: 2, 4: 3}  # From those of `least_squares`.


@dataclass
class _Misfit:
    """The residuals and their Jacobian, in units of their noise. It pickles if the model does."""

    f: Function
    jac: Any
    xdata: Any
    ydata: Array
    weights: Array | None = None  # One for each point, or else the factor of their covariance.
    factor: Array | None = None
    is_transposed: bool = False

    def model(self, p: Array) -> Any:
        return self.f(self.xdata, *p)

    def slopes(self, p: Array) -> Array:
        matrix = real_array("the Jacobian", self.jac(self.xdata, *p))
        matrix, expected = matrix.T if self.is_transposed else matrix, (self.ydata.size, p.size)
        if matrix.shape != expected and not (1 in expected and matrix.size == math.prod(expected)):
            raise ValueError(f"the Jacobian has shape {matrix.shape}, but must have {expected}")
        return packed(matrix.reshape(expected), np.float64)

    def residuals(self, p: Array) -> Array:
        if (values := self.model(p)) is None:
            raise TypeError("the model returned None; is a return statement missing?")
        values = np.asarray(values) if np.iscomplexobj(p) else real_array("the model", values)
        try:
            return self._whitened(np.ravel(values - self.ydata))
        except ValueError:
            shapes = f"shape {values.shape}, which does not fit {self.ydata.shape}"
            raise ValueError(f"the result of the model has {shapes}") from None

    def jacobian(self, p: Array) -> Array:
        return self._whitened(self.slopes(p))

    def _whitened(self, rows: Array) -> Array:
        if self.factor is not None:
            return np.asarray(
                linalg.solve_triangular(self.factor, rows, lower=True, check_finite=False)
            )
        return rows if self.weights is None else np.asarray((rows.T * self.weights).T)


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: str | None = None,
    jac: Function | str | None = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> Any:
    """Fit f(xdata, *params) to ydata, and return the parameters and their covariance.

    A fit that fails raises a RuntimeError that names the cause. One that a kink or noise stops
    short of a minimum returns its best parameters, with an `OptimizeWarning`.

    Args:
        f, xdata, ydata, p0, sigma, absolute_sigma, check_finite, bounds, method, jac, full_output,
            nan_policy: As for `scipy.optimize.curve_fit`.
        **kwargs: `maxfev`, or any keyword of `least_squares`, such as `loss` and `workers`.

    Examples:
        >>> from downslope import optimize
        >>> t, y = [0, 1, 2, 3], [2.0, 1.2, 0.75, 0.44]
        >>> best, covariance = optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, y)
        >>> best.round(2), np.sqrt(np.diag(covariance)).round(3)
        (array([2. , 0.5]), array([0.014, 0.007]))

    References:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978.
    """
    if "args" in kwargs:
        raise ValueError("'args' is not a supported keyword argument; bind them in f")
    choice("method", method, (None, "lm", "trf", "dogbox"))
    start = _first_guess(f, bounds) if p0 is None else solve.flat_start("p0", p0)[0]
    box = checked_box(bounds, start)
    is_minpack = method == "lm" or (method is None and box is None)
    misfit = _read(f, jac, xdata, ydata, sigma, check_finite, nan_policy)
    if is_minpack and start.size > misfit.ydata.size > 1:
        raise TypeError(
            f"The number of func parameters={start.size} must not exceed the number of data "
            f"points={misfit.ydata.size}"
        )
    if kwargs:
        misfit.is_transposed = bool(kwargs.pop("col_deriv", False))
        kwargs = {name: value for name, value in kwargs.items() if name not in _WITHOUT_EFFECT}

    found = None
    is_plain = misfit.factor is None and (jac is None or callable(jac)) and misfit.ydata.size > 1
    # The kernel's `gtol` is MINPACK's, and it does not count a point of no weight.
    is_plain &= is_minpack or "gtol" not in kwargs
    is_plain &= misfit.weights is None or bool(misfit.weights.all())
    if is_plain and kwargs.keys() <= _PLAIN_OPTIONS:
        start, found = _fit_at_once(misfit, start, box, absolute_sigma, is_minpack, kwargs)
    if found is None:
        if "maxfev" in kwargs:
            kwargs["max_nfev"] = kwargs.pop("maxfev") or kwargs.get("max_nfev")
        found = _fit_by_driver(misfit, start, bounds, absolute_sigma, is_minpack, kwargs)
    if not math.isfinite(found[1][0, 0]):
        message = "Covariance of the parameters could not be estimated"
        warnings.warn(message, OptimizeWarning, stacklevel=2)
    return found if full_output else found[:2]


def _first_guess(f: Function, bounds: Any) -> Array:
    """Ones, or points inside the bounds."""
    parameters = inspect.signature(f).parameters.values()
    if (size := sum(one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters) - 1) < 1:
        raise ValueError("Unable to determine number of fit parameters from f; give p0")
    if is_unbounded(bounds):
        return np.ones(size)
    box = solve.box_from_sides(bounds, (size,))
    lower, upper = np.full(size, box.lower), np.full(size, box.upper)
    with np.errstate(invalid="ignore"):
        guesses = [(lower + upper) / 2, lower + 1, upper - 1]
    return np.asarray(np.select(list(np.isfinite(guesses)), guesses, 1.0))


def _floats(name: str, values: Any, must_be_finite: bool) -> Array:
    array = np.asarray(values, float, "C")
    if must_be_finite and not (
        math.isfinite(_core.distance(packed(array, float))) or np.isfinite(array).all()
    ):
        raise ValueError(f"{name} must not contain infs or NaNs; see nan_policy")
    return array


def _read(
    f: Function, jac: Any, xdata: Any, ydata: Any, sigma: Any, checks: bool | None, policy: Any
) -> _Misfit:
    checks = policy is None if checks is None else checks
    if isinstance(ydata, np.ma.MaskedArray):
        real_array("ydata", ydata)
    ydata = _floats("ydata", ydata, checks)
    if isinstance(xdata, list | tuple | np.ndarray):
        xdata = _floats("xdata", xdata, checks)
    if ydata.size == 0:
        raise ValueError("`ydata` must not be empty!")
    sigma = None if sigma is None else real_array("sigma", sigma)
    if not checks and choice("nan_policy", policy, (None, "raise", "omit")):
        gaps = np.isnan(np.asarray(xdata))
        if policy == "raise" and (gaps.any() or np.isnan(ydata).any()):
            raise ValueError("The input contains nan values, and nan_policy is 'raise'")
        if gaps.any() or np.isnan(ydata).any():
            kept = ~(gaps.reshape(-1, gaps.shape[-1]).any(axis=0) | np.isnan(ydata))
            xdata, ydata = np.asarray(xdata)[..., kept], ydata[kept]
            if sigma is not None and sigma.size > 1:
                sigma = sigma[np.ix_(*[kept] * sigma.ndim)]

    misfit, points = _Misfit(f, jac, xdata, ydata), ydata.size
    if sigma is None:
        return misfit
    if sigma.size == 1 or sigma.shape == (points,):
        misfit.weights = np.full(points, 1 / sigma.ravel().astype(float))
    elif sigma.shape != (points, points):
        raise ValueError(f"`sigma` has incorrect shape {sigma.shape}, for {points} points")
    else:
        try:
            misfit.factor = linalg.cholesky(sigma, lower=True)
        except linalg.LinAlgError as error:
            raise ValueError("`sigma` must be positive definite") from error
    return misfit


def _fit_at_once(
    misfit: _Misfit, start: Array, box: Any, is_absolute: bool, is_minpack: bool, options: Any
) -> tuple[Array, Any]:
    """The parameters to go on from, and the full output if that needs nothing more."""
    size, y = start.size, misfit.ydata
    tolerances = [solve.FIT_TOLERANCE, solve.FIT_TOLERANCE, 0.0]
    most = solve.LIMIT_FACTOR * solve.CALLS_PER_PARAMETER * (size + 1)
    if options:
        for at, name in enumerate(("ftol", "xtol", "gtol")):
            tolerances[at] = number(name, options.get(name, tolerances[at]) or 0)
        if limit := options.get("maxfev") or options.get("max_nfev"):
            most = integer("maxfev", min(limit, 2**32), at_least=1)
            most *= (
                1 if is_minpack or misfit.jac else size + 1
            )  # The others' limit leaves out the differences.
    lower, upper = (
        (None, None) if box is None else (np.full(size, box.lower), np.full(size, box.upper))
    )
    ftol, xtol, gtol = tolerances
    data = start[None], packed(y.reshape(1, -1), float), misfit.weights
    fits = _core.CurveFits(*data, lower, upper, ftol, xtol, gtol, most, misfit.jac is not None)
    with np.errstate(all="ignore"):
        fits.run_one(misfit.model, misfit.slopes, lambda v: solve.model_values(v, y.shape))
    x, covariance, _, status, calls = fits.results(bool(is_absolute))
    if (code := int(status[0])) == solve.OUT_OF_CALLS:
        raise RuntimeError(
            "Optimal parameters not found: "
            f"Number of calls to function has reached maxfev = {most}."
        )
    if code > solve.OUT_OF_CALLS:
        return x[0], None
    if not math.isfinite(covariance[0, 0, 0]):
        return start, None  # A parameter may have run off onto a plateau.
    if not is_minpack:
        code = next(own for own, theirs in _MINPACK_STATUSES.items() if theirs == code)
    facts = {"nfev": int(calls[0]), "fvec": fits.first_residuals()}
    return x[0], (x[0], covariance[0], facts, "The fit has converged, within its tolerance.", code)


def _fit_by_driver(
    misfit: _Misfit, start: Array, bounds: Any, is_absolute: bool, is_minpack: bool, options: Any
) -> Any:
    jac = misfit.jacobian if callable(misfit.jac) else misfit.jac or "2-point"
    if is_minpack:  # There, a tolerance of 0 is no mistake.
        options = {"method": "lm", "gtol": None} | {
            name: value or None if name.endswith("tol") else value
            for name, value in options.items()
        }
    if misfit.factor is not None:  # It mixes the rows, so the model's pattern does not hold.
        options = options | {"jac_sparsity": None}
    fit = least_squares(misfit.residuals, start, jac, bounds, **options)
    if solve.is_rough(fit.message):  # SciPy returns such a fit, so a program expects no error.
        warnings.warn(fit.message, OptimizeWarning, stacklevel=3)
        fit["status"] = 3
    elif not fit.success:
        raise RuntimeError(f"Optimal parameters not found: {fit.message}")
    points, size = fit.jac.shape
    lengths = np.linalg.norm(jacobian := solve.dense_jacobian(fit.jac), axis=0)
    lengths[lengths == 0] = 1
    _, values, vectors = np.linalg.svd(jacobian / lengths, full_matrices=False)
    is_kept = values > (_EXACT if callable(jac) else _DIFFERENCES) * size * values[0]
    factor = vectors[is_kept].T / values[is_kept] / lengths[:, None]
    covariance = factor @ factor.T
    if (is_minpack and is_kept.sum() < size) or (points <= size and not is_absolute):
        covariance.fill(np.inf)
    elif not is_absolute:
        covariance *= 2 * fit.cost / (points - size)
    status = _MINPACK_STATUSES[fit.status] if is_minpack else fit.status
    return fit.x, covariance, {"nfev": fit.nfev, "fvec": fit.fun}, fit.message, status
