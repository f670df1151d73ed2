"""`lasso_path` and `enet_path`."""

import numbers
from typing import Any

import numpy as np
from sklearn.utils.validation import check_X_y

from downslope._engine.checks import Array, choice, flag, integer, number
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.namesake import DEFAULT_MAX_ITER, effort_for, plain_penalty
from downslope.linear._problem.block_penalties import MultiTask
from downslope.linear._problem.data import Data
from downslope.linear._problem.losses import SQUARED
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.paths import Paths, largest_alpha

_DEFAULT_COUNT = 100  # Of alphas, as in scikit-learn.
_LEAST_ALPHA = float(np.finfo(np.float64).resolution)  # scikit-learn's grid for a constant target.


def alpha_grids(
    problem: Problem, alphas: Any, n_alphas: Any, eps: float, l1_ratios: Array
) -> Array:
    """A row of falling alphas for each ratio. Either argument may give their number."""
    if alphas is None or isinstance(alphas, str):  # scikit-learn marks its defaults with words.
        alphas = (
            _DEFAULT_COUNT
            if n_alphas is None or isinstance(n_alphas, str)
            else integer("n_alphas", n_alphas, at_least=1)
        )
    if not isinstance(alphas, numbers.Integral):
        given = reading.finite_values("alphas", alphas)
        if given.ndim != 1 or not given.size or (given < 0).any():
            raise ValueError(
                "alphas must be their number, or a list of values that are not negative"
            )
        return np.tile(np.sort(given)[::-1], (len(l1_ratios), 1))
    if not l1_ratios.all():
        raise ValueError("with l1_ratio=0 no alpha makes all coefficients zero; give the alphas")
    count, largest = integer("alphas", alphas, at_least=1), largest_alpha(problem)
    if largest <= _LEAST_ALPHA:
        return np.full((len(l1_ratios), count), _LEAST_ALPHA)
    return np.outer(largest / l1_ratios, np.geomspace(1, number("eps", eps, above=0), count))


def enet_path(
    X: Any,
    y: Any,
    *,
    l1_ratio: float = 0.5,
    eps: float = 1e-3,
    n_alphas: int = _DEFAULT_COUNT,
    alphas: Any = None,
    precompute: Any = "auto",
    Xy: Any = None,
    copy_X: bool = True,
    coef_init: Any = None,
    verbose: bool | int = False,
    return_n_iter: bool = False,
    positive: bool = False,
    check_input: bool = True,
    tol: float = 1e-4,
    max_iter: int = DEFAULT_MAX_ITER,
    random_state: Any = None,
    selection: str = "cyclic",
    sample_weight: Any = None,
) -> tuple[Any, ...]:
    """`ElasticNet` without an intercept, at falling alphas (Friedman, Hastie and Tibshirani, 2010).

    Returns the alphas, the (features, alphas) coefficients and the duality gaps, and with
    `return_n_iter`, the iterations.

    Args:
        X, y: The features, dense or sparse, and the targets. Centre both if you want an
            intercept. Several targets get `MultiTaskElasticNet`'s penalty, and a first axis.
        alphas: Their values, or their number, which defaults to `n_alphas`. They then fall in equal
            ratios from the least at which all coefficients are zero, to `eps` times that.
        coef_init: Where the first fit starts. Each later one starts from the one before.
        sample_weight: A weight for each row, or None.
        positive: Keep the coefficients from being negative.
        verbose: Show a progress bar.
        l1_ratio, tol, max_iter: As for `ElasticNet`.
        precompute, Xy, copy_X, check_input, random_state, selection: They change nothing.

    Examples:
        >>> alphas, coefs, gaps = ds.linear.enet_path([[-1], [1]], [-2, 2], alphas=[4, 2, 0.5])
        >>> coefs.round(3)
        array([[0. , 0.5, 1.4]])
    """
    X = reading.checked_containers(X, y=y, sample_weight=sample_weight)
    if not reading.is_clean(X, y):
        X, y = check_X_y(X, y, y_numeric=True, multi_output=True, **reading.ACCEPTED)
    targets, outputs = reading.read_targets(y, SQUARED)
    if outputs > 1 and positive:
        raise ValueError("positive=True is not allowed for several targets")
    choice("selection", selection, ("cyclic", "random"))
    data, l1_ratio = Data(X), number("l1_ratio", l1_ratio, at_least=0, at_most=1)
    penalty = plain_penalty((1, data.columns), flag("positive", positive))
    penalty = MultiTask((outputs, data.columns)) if outputs > 1 else penalty
    problem = reading.make_problem(
        reading.Inputs(data, targets, reading.read_weights(sample_weight, data.rows)),
        SQUARED,
        penalty,
        False,
    )
    (grid,), start = alpha_grids(problem, alphas, n_alphas, eps, np.array([l1_ratio])), Start()
    if coef_init is not None:
        if (first := reading.finite_values("coef_init", coef_init)).size != outputs * data.columns:
            raise ValueError(
                f"coef_init has shape {first.shape}, but X has {data.columns} features"
            )
        start = Start(data.pack(first.reshape(outputs, -1), np.zeros(outputs)))
    effort = effort_for(
        problem, number("tol", tol, at_least=0), integer("max_iter", max_iter), None
    )
    coefs, gaps, iterations = (
        np.empty((len(grid), outputs, data.columns), data.X.dtype),
        np.empty(len(grid)),
        [],
    )
    with Paths(effort, len(grid), verbose) as paths:
        for k, run in enumerate(paths.follow(problem, grid, l1_ratio, start)):
            coefs[k], gaps[k] = data.unpack(run.model)[0], run.gap
            iterations.append(run.iterations)
    path = grid, np.moveaxis(coefs, 0, -1) if y.ndim == 2 else coefs[:, 0].T, gaps
    return (*path, iterations) if return_n_iter else path


def lasso_path(X: Any, y: Any, **keywords: Any) -> tuple[Any, ...]:
    """`Lasso` without an intercept, at falling alphas (Friedman, Hastie and Tibshirani, 2010).

    X, y and the keywords are those of `enet_path`, apart from `l1_ratio`, and so is the result.

    Examples:
        >>> alphas, coefs, gaps = ds.linear.lasso_path([[-1], [1]], [-2, 2], alphas=3, eps=0.25)
        >>> alphas, coefs.round(3)
        (array([2. , 1. , 0.5]), array([[0. , 1. , 1.5]]))
    """
    return enet_path(X, y, l1_ratio=1.0, **keywords)
