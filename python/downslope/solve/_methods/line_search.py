"""The line searches. Below, φ(t) = f(x + t·d)."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine.checks import Array, flag, number, set_fields
from downslope._engine.pickling import Stored
from downslope.solve._methods.line import Line
from downslope.solve._problem.arrays import Function, flat_like, flat_start
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.objective import Objective

# Backtracking gives up at this share of its first trial, by when the step cannot change x.
SHORTEST_SHARE = 1e-30
_SLOWEST_SHRINKING = 0.99  # Beyond it, backtracking would take thousands of trials.
_EXPANSION = 4  # By which a trial grows, or shrinks, until a minimum is bracketed.


@dataclass(frozen=True)
class Step(Stored):
    """The outcome of one search. If no trial lowered f, `length` is 0.

    Args:
        length: The multiple of the direction that was taken.
        x: The point there.
        fun: Its value.
        nfev: The calls of the function.
        success: Whether the search's conditions hold there.

    Examples:
        >>> step = ds.line_search.Armijo().search(lambda x: x @ x, [1.0], [-4.0], lambda x: 2 * x)
        >>> step.x
        array([0.])
    """

    length: float
    x: Array
    fun: float
    nfev: int
    success: bool


_Found: TypeAlias = tuple[float, bool]  # A length, and whether the conditions hold there.


class _Search(Stored):
    def search(
        self,
        fun: Function,
        x: ArrayLike,
        direction: ArrayLike,
        jac: Function | bool | None = None,
        args: object = (),
        *,
        initial: float = 1.0,
    ) -> Step:
        """Search along one direction, and return a `Step`.

        Args:
            fun, jac, args: The function and its gradient, as in `minimize`.
            x: The point to start from.
            direction: A direction that leads downhill, in the shape of x.
            initial: The first length to try.
        """
        start, shape = flat_start("x", x)
        along = flat_like("direction", direction, shape)
        initial = number("initial", initial, above=0)
        objective = Objective(Domain(shape, None, 0), fun, args, jac)
        with np.errstate(all="ignore"):
            line = Line(objective.at(start), along)
            if not line.start.is_finite:
                raise ValueError("fun or its gradient is not finite at x")
            if not -math.inf < line.start_slope < 0:
                raise ValueError(f"direction must lead downhill; its slope is {line.start_slope}")
            length, satisfied = self._find(line, initial)
            end = line.point(length)
        return Step(length, objective.shaped(end.x), end.value, objective.nfev, satisfied)

    def _find(self, line: Line, t: float) -> _Found:
        raise NotImplementedError


@dataclass(frozen=True)
class Armijo(_Search):
    """Multiply t by `shrink` until φ(t) ≤ φ(0) + sufficient_decrease·t·φ'(0).

    Args:
        sufficient_decrease: The share of the decrease that the slope predicts which a step must
            achieve.
        shrink: The factor by which a rejected step is shortened.

    Examples:
        >>> step = ds.line_search.Armijo().search(lambda x: x @ x, [1.0], [-4.0], lambda x: 2 * x)
        >>> step.length
        0.25

    References:
        Armijo, Minimization of functions having Lipschitz continuous first partial derivatives,
        1966.
    """

    sufficient_decrease: float = 1e-4
    shrink: float = 0.5

    def __post_init__(self) -> None:
        decrease = number("sufficient_decrease", self.sufficient_decrease, above=0, below=1)
        shrink = number("shrink", self.shrink, above=0, at_most=_SLOWEST_SHRINKING)
        set_fields(self, sufficient_decrease=decrease, shrink=shrink)

    def _find(self, line: Line, t: float) -> _Found:
        shortest = t * SHORTEST_SHARE
        while t > shortest:
            if line.change(t) <= self.sufficient_decrease * t * line.start_slope:
                return t, True
            t *= self.shrink
        return 0.0, False


@dataclass(frozen=True)
class Goldstein(_Search):
    """Find (1 - c)·t·φ'(0) ≤ φ(t) - φ(0) ≤ c·t·φ'(0), where c is `sufficient_decrease` < ½.

    Args:
        sufficient_decrease: The share of the decrease that the slope predicts which a step must
            achieve.

    Examples:
        >>> step = ds.line_search.Goldstein().search(lambda x: x @ x, [1], [-4], lambda x: 2 * x)
        >>> step.length
        0.25

    References:
        Goldstein, On steepest descent, 1965.
    """

    sufficient_decrease: float = 0.25

    def __post_init__(self) -> None:
        decrease = number("sufficient_decrease", self.sufficient_decrease, above=0, below=0.5)
        set_fields(self, sufficient_decrease=decrease)

    def _find(self, line: Line, t: float) -> _Found:
        short, long = 0.0, math.inf
        for _ in range(line.most_trials):
            change, tangent = line.change(t), t * line.start_slope
            if change > self.sufficient_decrease * tangent:
                long = t
            elif change < (1 - self.sufficient_decrease) * tangent:
                short = t
            else:
                return t, True
            if long == math.inf:
                t *= _EXPANSION
            else:
                t = (short + long) / 2 if short else long / _EXPANSION
        return short, False


@dataclass(frozen=True)
class Wolfe(_Search):
    """Find φ(t) ≤ φ(0) + sufficient_decrease·t·φ'(0) and |φ'(t)| ≤ curvature·|φ'(0)|.

    Without `strong`, the second condition is φ'(t) ≥ curvature·φ'(0).

    Args:
        sufficient_decrease: The share of the decrease that the slope predicts which a step must
            achieve.
        curvature: The share of the first slope to which the slope must fall.
        strong: Whether that also limits a slope that has turned upwards.

    Examples:
        >>> step = ds.line_search.Wolfe().search(lambda x: x @ x, [1.0], [-4.0], lambda x: 2 * x)
        >>> step.length
        0.25

    References:
        Wolfe, Convergence conditions for ascent methods, 1969.
    """

    sufficient_decrease: float = 1e-4
    curvature: float = 0.9
    strong: bool = True

    def __post_init__(self) -> None:
        decrease = number("sufficient_decrease", self.sufficient_decrease, above=0, below=1)
        set_fields(
            self,
            sufficient_decrease=decrease,
            curvature=number("curvature", self.curvature, above=decrease, below=1),
            strong=flag("strong", self.strong),
        )

    def _find(self, line: Line, t: float) -> _Found:
        conditions = self.sufficient_decrease, self.curvature, self.strong
        limits = line.most_trials, line.most_slopes
        return _core.find_wolfe_step(line, line.start_slope, t, *conditions, *limits)


@dataclass(frozen=True)
class Exact(_Search):
    """Find a local minimum of φ: a root of φ', to the relative tolerance `tol`.

    Args:
        tol: The relative accuracy of the length.

    Examples:
        >>> step = ds.line_search.Exact().search(lambda x: x @ x, [1.0], [-4.0], lambda x: 2 * x)
        >>> step.length
        0.25

    References:
        Brent, Algorithms for Minimization without Derivatives, 1973.
    """

    tol: float = 1e-10

    def __post_init__(self) -> None:
        set_fields(self, tol=number("tol", self.tol, at_least=1e-15, below=1))

    def _find(self, line: Line, t: float) -> _Found:
        from scipy.optimize import brentq

        short, lowest, long = 0.0, 0.0, math.inf
        for _ in range(2 * line.most_trials):
            change = line.change(t)
            slope = line.slope(t) if math.isfinite(change) else math.nan
            if 0 <= slope < math.inf:
                root, _ = brentq(
                    line.slope, short, t, xtol=1e-300, rtol=self.tol, full_output=True, disp=False
                )
                if line.change(root) <= lowest and root > 0:
                    return root, True
                long = t = root or t  # That root lies beyond a hump.
            elif change < lowest and not math.isnan(slope):
                short, lowest = t, change
            else:
                long = t
            t = _EXPANSION * t if long == math.inf else (short + long) / 2
        return short, False
