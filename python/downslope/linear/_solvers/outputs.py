"""One solver for each target, or for each class against the rest."""

import numpy as np

from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Build, Check, Solver, Start
from downslope.linear._threads import in_threads


class Separately(Solver):
    """For solvers that visit only the rows that matter to their output, and so can share no pass.

    Outputs that the start has solved already are left alone. Serial solvers run side by side.
    """

    def __init__(
        self,
        problem: Problem,
        start: Start,
        tol: float,
        seed: int,
        *,
        build: Build,
        is_serial: bool,
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._threads = problem.threads if is_serial and not problem.is_distributed else 1
        if problem.fit_intercept:
            _ = problem.moments  # Measured once, for all outputs.
        w, b = problem.data.unpack(self.model)
        is_smooth = start.model is not None and problem.loss.is_smooth
        errors = (
            Check(problem, start, tol, seed).errors if is_smooth else [np.inf] * problem.outputs
        )
        self._parts = []
        for k, part in enumerate(problem.binary_parts):
            problem.share_measurements(part)
            own = Start(None if start.model is None else np.append(w[k], b[k]))
            self._parts.append((Check if errors[k] <= tol else build)(part, own, tol, seed + k))
        self._gather()

    def advance(self) -> None:
        in_threads(
            lambda part: part.advance(), [p for p in self._parts if not p.done], self._threads
        )
        self._gather()

    def _gather(self) -> None:
        parts, models = self._parts, np.array([part.model for part in self._parts])
        self.model = self.problem.data.pack(models[:, :-1], models[:, -1])
        self.objective, self.gap = sum(p.objective for p in parts), sum(p.gap for p in parts)
        self.error, self.done = max(p.error for p in parts), all(p.done for p in parts)
