"""What the classes share whose targets, or classes against the rest, are separate problems."""

from typing import Any

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import Namesake
from downslope.linear._problem.data import Data
from downslope.linear._problem.losses import Loss
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.in_turn import (
    Outcome,
    has_large_model,
    shares_a_factorization,
    solve_in_turn,
)
from downslope.linear._solvers.runs import Effort


class SeparateOutputs(Namesake):
    n_features_in_: int
    _coef_dtype: Any = None  # None stands for that of X.

    def _against_the_rest(self, inputs: Inputs, loss: Loss) -> list[Problem]:
        """Where classes are fitted one by one, each has its weight only in its own problem."""
        class_weight = getattr(self, "class_weight", None)
        if class_weight is None or len(self.classes_) == 2:
            return [self._problem(inputs, loss)]
        labels, penalty = reading.read_labels(inputs.y, self.classes_), (1, inputs.data.columns)
        factors = reading.class_factors(class_weight, self.classes_, labels, inputs.weights)
        problems = []
        for k, factor in enumerate(factors):
            weights = inputs.weights * np.where(labels == k, factor, 1)
            own = inputs._replace(y=np.where(labels == k, 1.0, -1.0), weights=weights)
            problems.append(
                reading.make_problem(own, loss, self._penalty(penalty), self.fit_intercept)
            )
        return problems

    def _fit_inputs(self, inputs: Inputs) -> None:
        self.n_iter_, _ = self._fit_problems(self._problems(inputs))

    def _fit_problems(self, problems: list[Problem], start: Array | None = None) -> Outcome:
        """They are one with all the outputs, or one for each. `start` is a model of all of them.

        Returns the outcome of the run that took the most iterations.
        """
        data, outputs = problems[0].data, sum(problem.outputs for problem in problems)
        w = np.empty((outputs, self.n_features_in_), self._coef_dtype or data.X.dtype)
        b = np.empty(outputs)

        def keep(k: int, model: Array) -> None:
            own_w, own_b = self._unpack(data, model)
            w[k : k + len(own_b)], b[k : k + len(own_b)] = own_w, own_b

        if effort := self._effort_in_turn(problems):
            outcomes = solve_in_turn(problems, start, effort, getattr(self, "verbose", 0), keep)
        else:
            outcomes = []
            for k, problem in enumerate(problems):
                own = slice(k, k + problem.outputs)
                part = start if start is None else data.pack(*(p[own] for p in data.unpack(start)))
                model, outcome = self._solve_part(problem, part)
                keep(k, model)
                outcomes.append(outcome)
        self._store_model(w, b, w.dtype)
        return max(outcomes, key=lambda outcome: outcome[0])

    def _effort_in_turn(self, problems: list[Problem]) -> Effort | None:
        """None if they are not to be solved by `solve_in_turn`."""
        if not has_large_model(problems):
            return None
        effort = self._effort(problems[0])
        return None if shares_a_factorization(problems[0], effort.aim) else effort

    def _solve_part(self, problem: Problem, start: Array | None) -> tuple[Array, Outcome]:
        run = self._solve(problem, start)
        return run.model, (run.iterations, run.name)

    def _unpack(self, data: Data, model: Array) -> tuple[Array, Array]:
        return data.unpack(model)
