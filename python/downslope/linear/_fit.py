"""Chooses a solver, and runs it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.rules import PRESETS
from downslope.linear._dual import Dual, hardness
from downslope.linear._epochs import Minibatch
from downslope.linear._newton import Newton
from downslope.linear._preconditioner import affords_covariances
from downslope.linear._task import SMALL, Solver, Task
from downslope.linear._threads import in_threads
from downslope.linear._trainer import Plan
from downslope.sets import Box
from downslope.solve import Monitor, progress_bar

SOLVERS = ("auto", *PRESETS, "dual", "newton")


def choose_solver(name: str, task: Task, wants_minibatches: bool) -> str:
    """`wants_minibatches` says that the caller has set lr, batch_size or average."""
    if name == "newton" and task.loss.curvature == math.inf:
        raise ValueError("solver='newton' needs a smooth loss; use solver='auto' or 'dual'")
    if (name == "dual" and task.project is not None) or (
        name == "newton" and not task.is_separable
    ):
        raise ValueError(f"solver={name!r} cannot keep to this set; use solver='auto'")
    if name != "auto":
        return name
    if wants_minibatches:
        return "sgd"
    if not task.is_separable:
        return "adam"
    if task.project is not None or task.is_softmax:
        return "newton"
    if not affords_covariances(task):
        has_kinks = task.loss.curvature == math.inf
        return "dual" if has_kinks or task.l1 or hardness(task) < 30 else "newton"
    if task.data.stored < SMALL:
        return "newton"
    return "dual" if hardness(task) < (100 if task.loss.curvature == math.inf else 3) else "newton"


class OneAgainstTheRest:
    """One solver for each class. Dual ones are serial, so they run side by side."""

    def __init__(self, task: Task, build: Callable[[Task, int], Solver], threads: int) -> None:
        self._task, self._threads = task, threads
        if task.fit_intercept:
            _ = task.columns  # Measured once, for all classes.
        self._parts = [build(task.against_the_rest(k, threads > 1), k) for k in range(task.outputs)]
        self._gather()

    def advance(self) -> None:
        running = [part for part in self._parts if not part.done]
        in_threads(lambda part: part.advance(), running, self._threads)
        self._gather()

    def _gather(self) -> None:
        parts, models = self._parts, np.array([part.model for part in self._parts])
        self.model = self._task.data.pack(models[:, :-1], models[:, -1])
        self.objective, self.gap = sum(p.objective for p in parts), sum(p.gap for p in parts)
        self.done, self.converged = all(p.done for p in parts), all(p.converged for p in parts)
        self.duals: Array | None = None


@dataclass
class Start:
    """Where a warm start begins. Either may be None."""

    model: Array | None = None
    duals: Array | None = None


def build_solver(name: str, task: Task, start: Start, plan: Plan, tol: float, seed: int) -> Solver:
    if name in PRESETS:
        return Minibatch(task, start.model, plan, tol, seed)
    kind = Dual if name == "dual" else Newton
    if task.outputs == 1 or task.is_softmax:
        return kind(task, start.model, start.duals, tol, seed)

    def build(part: Task, k: int) -> Solver:
        if task.project is not None:
            lower, upper = (task.data.unpack(bound)[0][k] for bound in task.bounds)
            part.project = Box(lower, upper)
        own = None
        if start.model is not None:
            coefficients, intercepts = task.data.unpack(start.model)
            own = np.append(coefficients[k], intercepts[k])
        return kind(part, own, None, tol, seed + k)

    threaded = name == "dual" and task.data.stored >= SMALL
    return OneAgainstTheRest(task, build, _core.thread_count() if threaded else 1)


def iterate(solver: Solver, monitor: Monitor, max_iter: int, verbose: bool) -> None:
    """Until the solver is done, or the monitor's validation score stops improving."""
    with progress_bar(verbose, None, "it") as advance_bar:
        for _ in range(max_iter):
            solver.advance()
            if not math.isfinite(solver.objective):
                raise FloatingPointError("the objective overflows; scale X and y down")
            advance_bar(objective=solver.objective, gap=solver.gap)
            ended = monitor._record({"fun": solver.objective, "gap": solver.gap}, solver.model)
            if ended or solver.done:
                break
