"""What every solver offers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.duality import dual_objectives, feasible_duals, has_certificate
from downslope.linear._problem.problem import Problem

# A relative change in the objective that rounding alone may cause.
ROUNDING = 2.0**-46


class Start(NamedTuple):
    """Where a solver begins. Any of these may be None."""

    model: Array | None = None
    duals: Array | None = None
    # One that has solved the problem under another penalty, and whose work may be taken over.
    solver: "Solver | None" = None


class Solver:
    """Improves `model` with each `advance`, until it is `done`.

    `error` is the objective's distance from the optimum, as a share of `Problem.error_unit`. It is
    the duality gap or an estimate that can be trusted, and otherwise infinite. A solver that is
    done with an error above `tol` has given up, and another may take over.
    """

    patience = 0.0  # How many of its iterations the next solver would cost, if it knows.

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        self.problem, self.tol, self.seed = problem, tol, seed
        self.model = problem.first_model() if start.model is None else start.model
        if problem.penalty.project is not None and problem.penalty.is_separable:
            self.model = np.clip(self.model, *problem.bounds)
        self.objective, self.gap, self.error = math.inf, math.nan, math.inf
        self.duals: Array | None = None  # The loss's slopes, for a warm start.
        self.done = False
        # Set by one that gave up for a reason that the user must mend.
        self.advice: str | None = None

    def advance(self) -> None:
        """One epoch, or one outer iteration."""

    @property
    def may_be_singular(self) -> bool:
        """Whether the features may have a direction that is lost in rounding once it is squared."""
        return True

    def _adopt(self, other: "Solver") -> None:
        """Report another solver's state as this one's."""
        self.model, self.objective, self.duals = other.model, other.objective, other.duals
        self.gap, self.error, self.advice = other.gap, other.error, other.advice

    def _judge_parts(self, objectives: list[float], bounds: list[float] | None) -> None:
        """Each of the problem's parts must be within `tol` of its own optimum."""
        self.objective, self.errors = sum(objectives), [math.inf] * len(objectives)
        if bounds is not None:
            gaps = [max(own - bound, 0.0) for own, bound in zip(objectives, bounds, strict=True)]
            parts = zip(self.problem.parts, objectives, gaps, strict=True)
            self.errors = [part.error(gap, own) for (_, part), own, gap in parts]
            self.gap, self.error = sum(gaps), max(self.errors)

    def _check(self) -> None:
        """Judges the model by its duality gap, and ends."""
        problem, bounds = self.problem, None
        objectives, slopes = part_objectives(problem, self.model)
        if has_certificate(problem):
            duals = feasible_duals(problem, slopes)
            bounds = dual_objectives(problem, duals, problem.correlations(duals))
        self._judge_parts(objectives, bounds)
        self.done = True


Build = Callable[[Problem, Start, float, int], Solver]  # Takes the tolerance and a seed.


def part_objectives(problem: Problem, model: Array) -> tuple[list[float], Array]:
    """The objective of each of the problem's parts, and the slopes."""
    losses, slopes = problem.losses_at(problem.scores(model))
    w = problem.data.unpack(model)[0]
    return [
        loss + part.penalty.value(w[own])
        for loss, (own, part) in zip(losses, problem.parts, strict=True)
    ], slopes


class Check(Solver):
    """Takes no step, and measures the duality gap of the model that it starts from."""

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        super().__init__(problem, start, tol, seed)
        self._check()
