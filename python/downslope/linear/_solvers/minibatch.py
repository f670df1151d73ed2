"""The solver that fits by epochs of minibatches."""

import math

import numpy as np

from downslope import _core
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Solver, Start, part_objectives
from downslope.linear._solvers.trainer import MinibatchSettings, Trainer, diverged

# A plateau is about this many steps without progress, in whole epochs within these limits.
_PLATEAU_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 100, 2, 20
_PLATEAUS = 5  # In a row. The rate has then fallen 32-fold, to no avail.
# Training has diverged when the objective grows by this factor. An automatic rate then starts again
# from the best model, lower by the last factor. A given rate is left to recover while it may.
_AUTOMATIC_DIVERGENCE, _GIVEN_DIVERGENCE, _RETREAT = 1e2, 1e20, 4
# A given rate that is too high also stops improving, but at this multiple of its best objective.
_UNSETTLED = 1.1


class Minibatch(Solver):
    """Epochs until the objective stops falling. An automatic rate halves at each plateau.

    A plateau may lie far above the optimum, so its `error` stays unknown. Only within a set for
    which there is no other solver does it count as convergence.
    """

    def __init__(
        self, problem: Problem, start: Start, tol: float, seed: int, *, settings: MinibatchSettings
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._seeds, self._rows = np.random.default_rng(seed), np.flatnonzero(problem.weights)
        self._trainer = Trainer(settings, problem, self.model)
        self._trainer.tune(problem)
        self.model = self._trainer.model(problem)
        self.objective = self._first = self._best = sum(part_objectives(problem, self.model)[0])
        epochs = math.ceil(_PLATEAU_STEPS * settings.batch_size / len(self._rows))
        self._patience = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
        self._factor, self._stale, self._plateaus = 1.0, 0, 0

    def advance(self) -> None:
        problem, trainer = self.problem, self._trainer
        _core.shuffle(self._rows, int(self._seeds.integers(2**63)))
        trainer.epoch(problem, self._rows, self._factor)
        objective = problem.objective(model := trainer.model(problem))
        automatic, scale = (
            trainer.settings.lr is None,
            problem.typical_curvature * problem.score_scale**2,
        )
        if not objective <= (_AUTOMATIC_DIVERGENCE if automatic else _GIVEN_DIVERGENCE) * (
            self._first + scale
        ):
            if not automatic:
                raise diverged(trainer.settings.lr)
            self._factor /= _RETREAT
            trainer.restart(problem, self.model)
            return
        if objective < self.objective or not automatic:
            self.model, self.objective = model, objective

        self._stale += 1
        if objective < self._best - self.tol * problem.error_unit(objective):
            self._best, self._stale, self._plateaus = objective, 0, 0
        elif self._stale >= self._patience:
            self._factor, self._stale, self._plateaus = self._factor / 2, 0, self._plateaus + 1
        self.done = self.tol > 0 and self._plateaus >= _PLATEAUS
        if (
            self.done
            and not automatic
            and objective > _UNSETTLED * self._best + problem.error_unit(0)
        ):
            self.advice = "Lower lr"
        elif self.done and not problem.penalty.is_separable:
            self.error = 0.0
