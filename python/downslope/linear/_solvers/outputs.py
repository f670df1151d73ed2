"""One solver for each target, or for each class against the rest."""

import math
from operator import methodcaller

import numpy as np

from downslope import _core
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.base import Build, Check, Solver, Start
from downslope.linear._threads import in_threads

# Outputs run side by side if a pass costs this many times the Python around it, for which the
# threads would queue.
_THREADED_FROM = 20
# Each then has vectors of its own. Those may take this share of the data's memory, and that many
# outputs may always run at once.
_VECTORS, _SHARE_OF_DATA, _ALWAYS_AT_ONCE = 4, 1 / 2, 4


def outputs_at_once(problem: Problem) -> int:
    if problem.is_distributed or costs.one_pass(problem, 1) < _THREADED_FROM * costs.CALL:
        return 1
    affordable = _SHARE_OF_DATA * problem.stored / (_VECTORS * sum(problem.data.X.shape))
    return min(_core.thread_count(), max(int(affordable), _ALWAYS_AT_ONCE))


class Separately(Solver):
    """For solvers that visit only the rows that matter to their output, and so can share no pass.

    Outputs that the start has solved already are left alone.
    """

    def __init__(
        self, problem: Problem, start: Start, tol: float, seed: int, *, build: Build
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._at_once = outputs_at_once(problem)
        if problem.fit_intercept:
            _ = problem.centre  # Measured once, for all outputs.
        self.model = self.model.copy()
        self._w, self._b = w, b = problem.data.unpack(self.model)
        is_smooth = start.model is not None and problem.loss.is_smooth
        errors = (
            Check(problem, start, tol, seed).errors if is_smooth else [np.inf] * problem.outputs
        )
        self._states = np.array([[math.inf, math.nan, math.inf]] * problem.outputs)
        self._parts: dict[int, Solver] = {}
        for k, part in enumerate(parts := problem.binary_parts):
            (parts[0] if k else problem).share_measurements(part)
            own = Start(None if start.model is None else np.append(w[k], b[k]))
            self._parts[k] = (Check if errors[k] <= tol else build)(part, own, tol, seed + k)
        self._gather()

    def advance(self) -> None:
        in_threads(methodcaller("advance"), [*self._parts.values()], self._at_once)
        self._gather()

    def _gather(self) -> None:
        """Solvers that are done are dropped, with their memory."""
        for k, part in [*self._parts.items()]:
            self._w[k], self._b[k] = part.model[:-1], part.model[-1]
            self._states[k] = part.objective, part.gap, part.error
            if part.done:
                del self._parts[k]
        objectives, gaps, errors = self._states.T.tolist()
        self.objective, self.gap, self.error = sum(objectives), sum(gaps), max(errors)
        self.done = not self._parts
