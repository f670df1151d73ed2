"""What a loop asks of each iterate: whether it has converged, and whether the loop has stalled.

cpp/solve/judges.h has the tests, and the one policy for stalls. An idle loop may try a rescue, such
as Newton's step, for as long as its rescues lead somewhere. To crawl is no fault on a smooth
function, but it ends the run on a kinked or noisy one, where it would go on for ever.
"""

import math
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope.solve._loops.convergence import GradientTest
from downslope.solve._problem.objective import Objective
from downslope.solve._problem.point import Point
from downslope.solve._tracking.run import Run

_MOST_RESCUES = 20  # Beyond them, the method is unfit for the problem.


class ScipyTolerances(NamedTuple):
    """Those of `ScipyTest`, and the order of the gradient's norm."""

    gtol: float
    ftol: float = 0.0
    is_absolute: bool = False
    wanted: float = math.inf
    norm: float = math.inf


def has_goal(run: Run, tolerances: ScipyTolerances | None) -> bool:
    """Whether the caller has replaced the default test."""
    return run.monitor._has_goal() or (tolerances is not None and tolerances.wanted == math.inf)


class Judge:
    _rescues = 0
    _rescued_at: Point | None = None

    def __init__(
        self,
        start: Point,
        run: Run,
        test: GradientTest,
        patience: float,
        real_gain: float = 0.0,
        tolerances: ScipyTolerances | None = None,
    ) -> None:
        self.best, self._run, self._test, self._tolerances = start, run, test, tolerances
        self._settings = start.problem.gradient_is_exact, patience, real_gain
        self._scipy_test = tolerances and _core.ScipyTest(*tolerances[:4])
        if self._scipy_test:
            self._scipy_test.note(start.own.value)
        self.begin_at(start)

    def begin_at(self, point: Point) -> None:
        """Forget the progress so far."""
        self._progress = _core.Progress(point.value, point.stationarity, *self._settings)

    def note(self, point: Point, violation: float = math.inf, counts: bool = True) -> None:
        """Under constraints, give their `violation`, and say whether the objective `counts`."""
        if point.value < self.best.value:
            self.best = point
        calls = self._run.objective.nfev
        self._progress.note(point.value, point.noise, point.stationarity, violation, counts, calls)
        if self._scipy_test:
            self._scipy_test.note(point.own.value)

    def meets_scipys_test(self, point: Point) -> bool:
        if not (self._scipy_test and self._tolerances):
            return False
        gradient, order = point.projected_gradient, self._tolerances.norm
        size = _core.peak(gradient) if order == math.inf else float(np.linalg.norm(gradient, order))
        reference = self._test.reference(point)
        return self._scipy_test.holds(size, point.stationarity, reference, self._run.nit)

    @property
    def is_idle(self) -> bool:
        return self._progress.is_idle()

    def has_crawled(self) -> bool:
        """Or has gone on long after SciPy would have ended. It says so once for each time."""
        is_overdue = self._scipy_test is not None and self._scipy_test.is_overdue(self._run.nit)
        return self._progress.has_crawled(self._run.objective.nfev) or is_overdue

    def allows_rescue(self, point: Point) -> bool:
        """Counts one. A second one from the same x would be in vain."""
        is_repeated = self._rescued_at is not None and self._rescued_at.x is point.x
        self._rescues, self._rescued_at = self._rescues + 1, point
        self._progress.wake()
        return not is_repeated and self._rescues <= _MOST_RESCUES

    def new_batch(self, tolerance: float) -> _core.Batch | None:
        """For iterations in C++, unless something needs to see each of them."""
        run, objective = self._run, self._run.objective
        if (
            run.callback
            or run.advance_bar
            or type(objective) is not Objective
            or not objective.is_plain
            or (self._tolerances and self._tolerances.norm != math.inf)
            or (thresholds := run.monitor._thresholds()) is None
        ):
            return None
        judges = self._test.kernel, self._scipy_test, self._progress
        counts, seconds = (run.nit, run.max_iter, objective.nfev), run.monitor._elapsed()
        return _core.Batch(objective, *judges, tolerance, *thresholds, *counts, seconds)
