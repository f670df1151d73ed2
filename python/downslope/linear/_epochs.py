"""The solver that fits by epochs of minibatches."""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._task import Task
from downslope.linear._trainer import Plan, Trainer, diverged


class Minibatch:
    """Epochs until the objective stops falling. An automatic rate halves at each plateau."""

    def __init__(self, task: Task, start: Array | None, plan: Plan, tol: float, seed: int) -> None:
        self._task, self._tol, self._seeds = task, tol, np.random.default_rng(seed)
        self._rows = np.flatnonzero(task.weights)
        self.trainer = Trainer(plan, task, task.first_model() if start is None else start)
        self.trainer.tune(task)
        self.model = self.trainer.model(task)
        self.objective = self._first = self._mark = task.objective(self.model)
        self.gap, self.done, self.converged = math.nan, False, False
        self.duals: Array | None = None
        self._patience = min(max(2, math.ceil(100 * plan.batch_size / len(self._rows))), 20)
        self._factor, self._stale, self._plateaus = 1.0, 0, 0

    def advance(self) -> None:
        task, trainer = self._task, self.trainer
        _core.shuffle(self._rows, int(self._seeds.integers(2**63)))
        trainer.epoch(task, self._rows, self._factor)
        objective = task.objective(model := trainer.model(task))
        automatic, scale = trainer.plan.lr is None, task.stiffness * task.score_scale**2
        if not objective <= (1e2 if automatic else 1e20) * (self._first + scale):
            if not automatic:
                raise diverged(trainer.plan.lr)
            self._factor /= 4
            trainer.restart(task, self.model)
            return
        if objective < self.objective or not automatic:
            self.model, self.objective = model, objective

        self._stale += 1
        if objective < self._mark - task.allowance(objective, self._tol):
            self._mark, self._stale, self._plateaus = objective, 0, 0
        elif self._stale >= self._patience:
            self._factor, self._stale, self._plateaus = self._factor / 2, 0, self._plateaus + 1
        self.done = self._tol > 0 and self._plateaus >= 5
        # A given rate that is too high also stops improving, but away from its best value.
        settled = automatic or objective <= 1.1 * self._mark + task.allowance(0, 1)
        self.converged = self.done and settled
