"""Runs a list of solvers on one problem."""

import math
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from downslope._engine.warning import warn_the_caller
from downslope.linear._problem.duality import has_certificate
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import ROUNDING, Check, Solver, Start
from downslope.linear._solvers.choice import Stage

# The last digits may cost this many times the others, once those have taken so many iterations. On
# such problems LIBLINEAR's dual steps run into their own limit, further from the optimum.
_OVERTIME, _SLOW_FIT = 4, 60


class Run(Solver):
    """Goes on to the next stage whenever one gives up.

    An error that is `enough` ends it short of `tol`, if both this stage and the next would take far
    longer for the last digits than all the others have taken.
    """

    enough, _is_in_overtime = 0.0, False

    def __init__(
        self, problem: Problem, start: Start, tol: float, seed: int, stages: list[Stage]
    ) -> None:
        self.problem, self.tol, self.seed = problem, tol, seed
        self.name, self._stages, self.iterations, self.done = stages[0].name, stages[1:], 0, False
        with np.errstate(all="ignore"):
            self.first = self._current = stages[0].build(problem, start, tol, seed)
        self._adopt(self._current)

    def advance(self) -> None:
        if not self._current.done:
            self._current.advance()
        self._adopt(self._current)
        self.iterations += 1
        if not math.isfinite(self.objective):
            raise FloatingPointError("the objective overflows; scale X and y down")
        if self._has_done_enough():
            self.done = True
            return
        while self._current.done and not (self.has_met(self.tol) or self.advice) and self._stages:
            stage = self._stages.pop(0)
            self._current = stage.build(
                self.problem, Start(self.model, self.duals), self.tol, self.seed
            )
            self.name = stage.name or self.name
            if self._current.done:
                self._adopt(self._current)
        self.done = self._current.done

    def _has_done_enough(self) -> bool:
        if self.iterations < _SLOW_FIT or not self.error <= self.enough:
            return False
        if self._current.patience > _OVERTIME * self.iterations and not self._is_in_overtime:
            self._current.patience, self._is_in_overtime = _OVERTIME * self.iterations, True
        return self._is_in_overtime and self._current.done

    def has_met(self, tol: float) -> bool:
        return self.error <= max(tol, ROUNDING)

    def iterate(self, max_iter: int, watch: Callable[["Run"], object] = lambda run: None) -> "Run":
        """Until it is done, or `watch` returns something true."""
        with np.errstate(all="ignore"):
            while self.iterations < max_iter:
                self.advance()
                if self.iterations == max_iter and self.tol and not self.has_met(self.tol):
                    self._check_at_the_end()
                if watch(self) or self.done:
                    break
        return self

    def _check_at_the_end(self) -> None:
        """The solver may have put off measuring the gap, or have no way to."""
        if has_certificate(self.problem) and not self.gap < self.objective:
            check = Check(self.problem, Start(self.model), self.tol, self.seed)
            if check.error < self.error:
                self.gap, self.error = check.gap, check.error

    def warn_unless_within(self, tol: float) -> None:
        if tol == 0 or self.has_met(tol):
            return
        gap = f", and the duality gap is {self.gap:.3g}" if math.isfinite(self.gap) else ""
        advice = self.advice or (
            "Raise tol, or remove features that nearly repeat others"
            if self.done
            else "Raise max_iter or tol"
        )
        warn_the_caller(
            f"solver={self.name!r} did not converge to tol={tol:g} in {self.iterations} "
            f"iterations: the objective is {self.objective:.6g}{gap}. {advice}.",
            ConvergenceWarning,
        )
