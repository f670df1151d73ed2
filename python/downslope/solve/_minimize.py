"""`minimize`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from downslope._engine.sets import ConvexSet
from downslope._engine.settings import LearningRate
from downslope.solve._dialect import run_request
from downslope.solve._methods.line_search import _Search
from downslope.solve._problem.arrays import Function
from downslope.solve._request import Request
from downslope.solve._tracking.monitor import Stop
from downslope.solve._tracking.result import Result


def minimize(
    fun: Function,
    x0: ArrayLike,
    args: object = (),
    method: str | Function | None = "auto",
    jac: Function | bool | str | None = None,
    hess: Any = None,
    hessp: Function | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Function | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    lr: LearningRate | None = None,
    line_search: str | _Search | None = None,
    project: ConvexSet | None = None,
    l1: float = 0.0,
    stop: Stop = None,
    max_iter: int | None = None,
    max_evaluations: int | None = None,
    x_scale: ArrayLike | None = None,
    progress: bool = False,
    workers: int | Function | None = None,
) -> Result:
    """Minimize fun(x, *args) + l1·‖x‖₁ within bounds or a set, subject to constraints.

    It runs programs written for `scipy.optimize.minimize`. A run that fails, or that Ctrl-C ends,
    returns too, so check `success` and read `message`.

    Args:
        fun: The objective. It gets its own float64 copy of x, in the shape of x0.
        x0: The start, which is not changed.
        args: Further arguments for fun, jac, hess and hessp.
        method: "auto", "lbfgs", "newton", "cg", "sqp", "interior-point", "gd", "subgradient",
            "momentum", "nesterov", "adagrad", "rmsprop", "adam", "anneal", or any of SciPy's names.
        jac: The gradient as a function, or True if fun returns (value, gradient). Otherwise it
            comes from differences: None or "2-point" for forward and then central ones, "3-point"
            for central ones, or "cs" for complex steps.
        hess: A function that returns the Hessian: dense, sparse or a LinearOperator.
        hessp: A function of x and v that returns the Hessian times v.
        bounds: A `scipy.optimize.Bounds`, or a (lower, upper) pair for each variable, where None
            is no bound. No function is called outside them.
        constraints: Any number of `Inequality`, `Equality`, or SciPy's three forms.
        tol: A bound on the gradient's norm, which replaces the default test of convergence.
        callback: Called after each iteration with x, which also has the fields of an `Iterate`.
            It ends the run by returning True or raising StopIteration. SciPy's other signatures
            work too.
        options: The method's own settings, or SciPy's. An unknown one gets a warning.
        lr: The rate or schedule of a method that takes fixed steps, or else the first length that
            the line search tries. Left out, it is chosen for you.
        line_search: "armijo", "goldstein", "wolfe", "exact", or an object from `ds.line_search`.
        project: A set from `ds.sets`, or your own, that holds every iterate.
        l1: The weight of an L1 penalty, which gives exact zeros.
        stop: Rules from `ds.stop`. A tolerance or a target replaces the default test.
        max_iter: The most iterations: 20,000 by default, and 100 hops for "anneal".
        max_evaluations: The most calls of fun, those for differences included.
        x_scale: The typical size of each variable, or one for all. By default it is estimated.
        progress: Whether to show a progress bar.
        workers: Evaluates the points of fun's differences in parallel: a number of processes, -1
            for one on each CPU, or a function like `map`.

    Examples:
        >>> result = ds.minimize(lambda x: np.sum((x - 2) ** 2), [0, 0], bounds=[(0, 1), (0, None)])
        >>> result.success, result.x.round(6)
        (True, array([1., 2.]))

    References:
        Nocedal and Wright, Numerical Optimization, second edition, 2006. Wächter and Biegler, On
        the implementation of an interior-point filter line-search algorithm for large-scale
        nonlinear programming, 2006.
    """
    result: Result = run_request(Request(**locals()))
    return result
