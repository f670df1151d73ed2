"""`least_squares`, and its result."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from downslope._engine.checks import Array, choice, flag, integer
from downslope.solve import _driver
from downslope.solve._dialect import adapt_callback, box_from_sides, tolerance_rules
from downslope.solve._loops.descend import solve_unconstrained
from downslope.solve._methods.levenberg_marquardt import LevenbergMarquardt
from downslope.solve._problem.arrays import Function, flat_start
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.residuals import Residuals
from downslope.solve._request import Request
from downslope.solve._tracking.monitor import Stop
from downslope.solve._tracking.result import Result
from downslope.solve._tracking.run import Run
from downslope.solve._tracking.watch import check_callback


@dataclass
class LeastSquaresResult(Result):
    """A `Result` in which, as in SciPy, `fun` holds the residuals and `jac` their Jacobian.

    Attributes:
        cost: Half the sum of the squared residuals, which the history calls "fun".
        grad: The gradient of the cost.
        optimality: The largest magnitude in the projected gradient.
        active_mask: -1 for a variable at its lower bound, 1 at its upper bound, and otherwise 0.

    Examples:
        >>> result = ds.least_squares(lambda x: x - [1.0, 3.0], 0.0)
        >>> result.fun.round(6), round(result.cost, 6)
        (array([ 1., -1.]), 1.0)
    """

    fun: Array  # type: ignore[assignment]
    jac: Array = field(repr=False)
    cost: float = math.nan
    grad: Array | None = None
    optimality: float = math.nan
    active_mask: Array | None = None

    def covariance(self, absolute_sigma: bool = False) -> Array:
        """The covariance of the estimate, s²·(JᵀJ)⁻¹, as `scipy.optimize.curve_fit` gives it.

        Like that one, it takes no account of bounds.

        Args:
            absolute_sigma: Whether the residuals are already divided by their known standard
                deviations, so that s² is 1. Otherwise s² is 2·cost / (residuals - variables).

        Raises:
            numpy.linalg.LinAlgError: If the residuals do not determine all the variables.

        Examples:
            >>> ds.least_squares(lambda x: x - [1.0, 3.0], 0.0).covariance().round(6)
            array([[1.]])
        """
        count, size = self.jac.shape
        if count <= size and not flag("absolute_sigma", absolute_sigma):
            raise np.linalg.LinAlgError(
                f"{count} residuals leave nothing from which to estimate the noise, beside {size} "
                "variables; if they are in units of their noise, pass absolute_sigma=True"
            )
        if not np.isfinite(self.jac).all():
            raise np.linalg.LinAlgError("the Jacobian is not finite at x")
        lengths = np.linalg.norm(self.jac, axis=0)
        _, values, vectors = np.linalg.svd(self.jac / np.where(lengths > 0, lengths, 1), False)
        if count < size or values[-1] <= vars(self)["_accuracy"] * values[0]:
            raise np.linalg.LinAlgError(
                "JᵀJ is not positive definite: the residuals do not determine all the variables"
            )
        factor = vectors.T / values / lengths[:, None]
        return np.asarray(
            factor @ factor.T * (1 if absolute_sigma else 2 * self.cost / (count - size))
        )


def least_squares(
    fun: Function,
    x0: ArrayLike,
    jac: Function | str | None = None,
    bounds: Any = None,
    args: object = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    x_scale: ArrayLike | str | None = None,
    stop: Stop = None,
    max_iter: int | None = None,
    max_evaluations: int | None = None,
    callback: Function | None = None,
    progress: bool = False,
    method: str | None = None,
    ftol: float | None = None,
    xtol: float | None = None,
    gtol: float | None = None,
    max_nfev: int | None = None,
    diff_step: ArrayLike | None = None,
    verbose: int = 0,
) -> LeastSquaresResult:
    """Minimize half the sum of the squares of fun(x, *args), by Levenberg-Marquardt.

    Args:
        fun: A function that returns the residuals, as an array of any shape.
        x0: The start, which is not changed.
        jac: A function that returns the Jacobian, with a row for each residual. Otherwise it comes
            from differences, as in `minimize`: None, "2-point", "3-point" or "cs".
        bounds: A `scipy.optimize.Bounds`, or as in SciPy's `least_squares`, one pair
            (lower, upper) of numbers or arrays. No function is called outside them.
        args: Further arguments for fun and jac.
        kwargs: Further keyword arguments for them.
        x_scale: The typical size of each variable. By default, or with "jac", the steps are scaled
            by the Jacobian's columns.
        stop: Rules from `ds.stop`, which see the cost as the objective.
        max_iter: The most iterations, 20,000 by default.
        max_evaluations: The most calls of fun, those for differences included.
        callback: As in `minimize`.
        progress: Whether to show a progress bar.
        method: Any of SciPy's names, which all select the one method here.
        ftol: Also stop when the cost changes by less than this share of itself.
        xtol: Also stop at a step that is shorter than this.
        gtol: Stop when the gradient's norm is this small, in place of the default test.
        max_nfev: SciPy's limit on the steps, which is taken as `max_iter`.
        diff_step: A fixed step for differences, as a share of each variable's size.
        verbose: SciPy's name for `progress`.

    Examples:
        >>> t, y = np.array([0, 1, 2, 3]), np.array([2.0, 1.2, 0.75, 0.44])
        >>> fit = ds.least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [1.0, 1.0])
        >>> fit.x.round(2), np.sqrt(np.diag(fit.covariance())).round(3)
        (array([2. , 0.5]), array([0.014, 0.007]))

    References:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978. Transtrum and
        Sethna, Improvements to the Levenberg-Marquardt algorithm for nonlinear least-squares
        minimization, 2012.
    """
    choice("method", method, (None, "trf", "dogbox", "lm"))
    x, shape = flat_start("x0", x0)
    shape = shape or (1,)
    if kwargs:
        fun, jac = (functools.partial(f, **kwargs) if callable(f) else f for f in (fun, jac))  # type: ignore[assignment]
    request = Request(fun, x, stop=stop, max_evaluations=max_evaluations, relative_step=diff_step)
    request.x_scale = None if isinstance(x_scale, str) and x_scale == "jac" else x_scale
    request.extra_rules = tolerance_rules(gtol, ftol, xtol, least_value=0)
    domain = Domain(shape, None if bounds is None else box_from_sides(bounds, shape), 0)
    problem = Residuals(
        domain,
        fun,
        tuple(args) if isinstance(args, list) else args,
        jac,
        _driver.difference_steps(request, shape),
    )
    monitor, limit = _driver.prepare(problem, request), max_nfev if max_iter is None else max_iter
    total = None if limit is None else integer("max_iter", limit)
    watcher = None if (given := check_callback(callback)) is None else adapt_callback(given, False)
    run = Run(problem, monitor, _driver.MAX_ITER if total is None else total, watcher)
    steps = LevenbergMarquardt(problem.scales)

    point, verdict = _driver.run_to_end(
        lambda: solve_unconstrained(problem.start_at(domain.nearest(x)), steps, run),
        lambda: problem.incumbent,
        run,
        flag("progress", progress) or bool(verbose),
        total,
    )
    return _result(
        *_driver.finish(point if verdict.success else problem.lowest(point), verdict, run)
    )


def _result(point: Any, fields: dict[str, Any]) -> LeastSquaresResult:
    domain, x, is_known = point.problem.domain, point.x, point.has_gradient
    at_bounds = np.zeros(x.size) if domain.plain else 1 * (x >= domain.upper) - (x <= domain.lower)
    fields.update(
        cost=point.value,
        grad=fields["jac"],
        optimality=float(np.abs(point.projected_gradient).max()) if is_known else math.nan,
        active_mask=at_bounds.astype(int).reshape(domain.shape),
        fun=point.residuals,
        jac=point.jacobian if is_known else np.full((point.residuals.size, x.size), math.nan),
    )
    result = LeastSquaresResult(**fields)
    vars(result)["_accuracy"] = x.size * point.problem.gradient_accuracy
    return result
