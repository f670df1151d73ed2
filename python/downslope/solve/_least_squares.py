"""`least_squares`, and its result."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine.checks import Array, choice, flag, integer, number
from downslope.solve import _driver
from downslope.solve._dialect import adapt_callback, box_from_sides
from downslope.solve._loops import verdicts
from downslope.solve._loops.descend import solve_unconstrained
from downslope.solve._methods.levenberg_marquardt import LevenbergMarquardt, Tolerances
from downslope.solve._problem.arrays import Function, flat_start
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.jacobians import dense_jacobian, with_scaled_rows
from downslope.solve._problem.point import Point
from downslope.solve._problem.residuals import ResidualPoint, Residuals
from downslope.solve._problem.robust import robust_loss
from downslope.solve._request import Request
from downslope.solve._tracking.monitor import Stop
from downslope.solve._tracking.result import Result, Verdict
from downslope.solve._tracking.run import Run
from downslope.solve._tracking.stop import GradientNorm
from downslope.solve._tracking.watch import check_callback

_MOST_UNKNOWN_ENTRIES = 10**6  # They take 8 MB.


@dataclass
class LeastSquaresResult(Result):
    """A `Result` in which, as in SciPy, `fun` holds the residuals and `jac` their Jacobian.

    Under a robust loss, each row of `jac` is scaled so that JᵀJ approximates the cost's Hessian.
    `jac` is sparse under `jac_sparsity`. It is also sparse, or an operator, if the function `jac`
    returns such and the fit has more than 100 variables or 10⁶ entries.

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
    jac: Any = field(repr=False)
    cost: float = math.nan
    grad: Array | None = None
    optimality: float = math.nan
    active_mask: Array | None = None

    def covariance(self, absolute_sigma: bool = False) -> Array:
        """The covariance of the estimate, s²·(JᵀJ)⁻¹, as `scipy.optimize.curve_fit` gives it.

        Like that one, it takes no account of bounds, but a variable whose two bounds are equal has
        no variance.

        Args:
            absolute_sigma: Whether the residuals are already divided by their known standard
                deviations, so that s² is 1. Otherwise s² is 2·cost / (residuals - variables).

        Raises:
            numpy.linalg.LinAlgError: If the residuals do not determine all the variables.

        Examples:
            >>> ds.least_squares(lambda x: x - [1.0, 3.0], 0.0).covariance().round(6)
            array([[1.]])
        """
        is_free = vars(self).get("_is_free", np.ones(self.jac.shape[1], bool))
        jacobian, result = dense_jacobian(self.jac)[:, is_free], np.zeros((is_free.size,) * 2)
        count, size = jacobian.shape
        if not size:
            return result
        if count <= size and not flag("absolute_sigma", absolute_sigma):
            raise np.linalg.LinAlgError(
                f"{count} residuals leave nothing from which to estimate the noise, beside {size} "
                "variables; if they are in units of their noise, pass absolute_sigma=True"
            )
        if not np.isfinite(jacobian).all():
            raise np.linalg.LinAlgError("the Jacobian is not finite at x")
        lengths = np.linalg.norm(jacobian, axis=0)
        _, values, vectors = np.linalg.svd(jacobian / np.where(lengths > 0, lengths, 1), False)
        if count < size or values[-1] <= vars(self)["_accuracy"] * values[0]:
            raise np.linalg.LinAlgError(
                "JᵀJ is not positive definite: the residuals do not determine all the variables"
            )
        factor = vectors.T / values / lengths[:, None]
        variance = 1 if absolute_sigma else 2 * self.cost / (count - size)
        result[np.ix_(is_free, is_free)] = factor @ factor.T * variance
        return result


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
    loss: str | Function = "linear",
    f_scale: float = 1.0,
    workers: int | Function | None = None,
    jac_sparsity: Any = None,
) -> LeastSquaresResult:
    """Minimize half the sum of the squares of fun(x, *args), by Levenberg-Marquardt.

    Args:
        fun: A function that returns the residuals, as an array of any shape.
        x0: The start, which is not changed.
        jac: A function that returns the Jacobian, with a row for each residual: dense, sparse or
            a LinearOperator. Otherwise it comes from differences,
            as in `minimize`: None, "2-point", "3-point" or "cs".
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
        xtol: Also stop at a step that is shorter than this share of x.
        gtol: Stop when the gradient's norm is this small, in place of the default test. With
            method="lm" it bounds the cosine between the residuals and the Jacobian's columns.
        max_nfev: SciPy's limit on the steps, which is taken as `max_iter`.
        diff_step: A fixed step for differences, as a share of each variable's size.
        verbose: SciPy's name for `progress`.
        loss: A robust loss in place of the square: "soft_l1", "huber", "cauchy" or "arctan". Or a
            function that takes the squares, and returns ρ and its two derivatives as rows.
        f_scale: The size of residual from which that loss grows more slowly than the square.
        workers: As in `minimize`.
        jac_sparsity: A matrix with the Jacobian's shape, whose entries mark where that can be other
            than zero. The differences then move many variables at once, and the steps are sparse.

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
    if kwargs:
        fun, jac = (functools.partial(f, **kwargs) if callable(f) else f for f in (fun, jac))  # type: ignore[assignment]
    request = Request(fun, x0, tuple(args) if isinstance(args, list) else args, jac=jac, stop=stop)
    request.max_iter, request.x_scale = max_nfev if max_iter is None else max_iter, x_scale
    request.max_evaluations, request.relative_step = max_evaluations, diff_step
    request.progress = flag("progress", progress) or bool(verbose)
    request.callback, request.workers = callback, workers
    if bounds is not None:
        request.project = box_from_sides(bounds, flat_start("x0", x0)[1] or (1,))
    given = {"ftol": ftol, "xtol": xtol, "gtol": gtol}
    limits = {name: number(name, tol) for name, tol in given.items() if tol is not None}
    if (bound := limits.pop("gtol", -1)) >= 0 and method == "lm":
        limits["cosine"] = bound
    elif bound >= 0:
        request.extra_rules = [GradientNorm(bound)]
    tolerances = Tolerances(**limits) if limits else None
    return solve_least_squares(request, loss, f_scale, tolerances, sparsity=jac_sparsity)[0]


def solve_least_squares(
    request: Request,
    loss: Any,
    f_scale: Any,
    tolerances: Tolerances | None,
    max_trials: float = math.inf,
    sparsity: Any = None,
) -> tuple[LeastSquaresResult, Residuals, tuple[str, ...]]:
    """The result, the problem with its counts, and the names of the tolerances that were met."""
    x, shape = flat_start("x0", request.x0)
    domain = Domain(shape or (1,), request.project, 0)
    differences = _driver.difference_steps(request, domain.shape)
    functions = request.fun, request.args, request.jac
    problem = Residuals(domain, *functions, differences, robust_loss(loss, f_scale), sparsity)
    if isinstance(request.x_scale, str):
        request.x_scale = choice("x_scale", request.x_scale, ("jac",)) and None
    problem.max_trials, monitor = max_trials, _driver.prepare(problem, request)
    total = None if request.max_iter is None else integer("max_iter", request.max_iter)
    run = Run(problem, monitor, _driver.MAX_ITER if total is None else total)
    if (callback := check_callback(request.callback)) is not None:
        run.callback = adapt_callback(callback, request.is_strict, request.is_strict)
    steps = LevenbergMarquardt(problem, tolerances)

    def whole_run() -> tuple[Point, Verdict]:
        return solve_unconstrained(problem.start_at(domain.nearest(x)), steps, run, None)

    point, verdict = _driver.run_to_end(whole_run, lambda: problem.incumbent, run, request, total)
    assert isinstance(point, ResidualPoint)
    if (met := point.met) and verdict is verdicts.STATIONARY:
        verdict = Verdict(verdict.status, f"The fit is within {' and '.join(met)}.")
    point = point if verdict.success else problem.lowest(point)
    result = _result(*_driver.finish(point, verdict, run))
    if problem.as_given and (request.is_strict or sparsity is not None or not problem.is_dense):
        result.jac = problem.as_given(result.jac)
    return result, problem, met


def _result(point: Any, fields: dict[str, Any]) -> LeastSquaresResult:
    domain, x, is_known = point.problem.domain, point.x, point.has_gradient
    at_bounds = np.zeros(x.size) if domain.plain else 1 * (x >= domain.upper) - (x <= domain.lower)
    fields.update(
        cost=point.value,
        grad=fields["jac"],
        optimality=_core.peak(point.projected_gradient) if is_known else math.nan,
        active_mask=at_bounds.astype(int).reshape(domain.shape),
        fun=point.residuals,
        jac=point.jacobian if is_known else _unknown_jacobian(point),
    )
    if point.weights is not None and is_known:
        fields["jac"] = with_scaled_rows(fields["jac"], point.weights.roots(0))
    result = LeastSquaresResult(**fields)
    if not domain.plain:
        vars(result)["_is_free"] = domain.lower < domain.upper
    vars(result)["_accuracy"] = x.size * point.problem.gradient_accuracy
    return result


def _unknown_jacobian(point: Any) -> Any:
    """NaN throughout. A large one is a view that takes no memory, or sparse with one such entry."""
    shape = point.residuals.size, point.x.size
    if point.problem.is_dense is False:
        from scipy.sparse import csr_array

        return csr_array(([math.nan], ([0], [0])), shape=shape)
    is_small = math.prod(shape) <= _MOST_UNKNOWN_ENTRIES
    return np.full(shape, math.nan) if is_small else np.broadcast_to(math.nan, shape)
