"""Solves the outputs of a large model in turn, so that only a few solvers hold memory at a time."""

import dataclasses
from collections.abc import Callable

from downslope._engine.checks import Array
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import choose
from downslope.linear._solvers.driver import Run
from downslope.linear._solvers.outputs import outputs_at_once
from downslope.linear._solvers.runs import Effort, Runs

# Advancing all outputs together takes five to twenty float64 copies of the model. That matters from
# this many coefficients on.
_LARGE_MODEL = 2**18
# With fewer columns, what a run costs in Python and the passes that outputs can share make solving
# in turn take up to three times as long.
_MANY_COLUMNS = 2**13

Keep = Callable[[int, Array], None]  # Takes a model, after the number of its first output.
Outcome = tuple[int, str | None]  # The iterations and the solver's name.


def has_large_model(problems: list[Problem]) -> bool:
    """`problems` are one with all the outputs, or one for each. Dense passes are worth sharing."""
    first, size = problems[0], sum(problem.size for problem in problems)
    is_separable = first.is_split or len(problems) > 1
    is_large = size >= _LARGE_MODEL and first.data.columns >= _MANY_COLUMNS
    return is_separable and first.data.is_sparse and is_large


def shares_a_factorization(problem: Problem, tol: float) -> bool:
    return any(stage.name == "direct" for stage in choose("auto", problem, None, tol))


def solve_in_turn(
    problems: list[Problem], start: Array | None, effort: Effort, verbose: object, keep: Keep
) -> list[Outcome]:
    """`start` is a model of all the outputs."""
    first, outputs = problems[0], max(len(problems), problems[0].outputs)
    runs, starts = Runs(effort, outputs, verbose), start is not None and first.data.unpack(start)
    _ = first.spread, first.centre  # Measured once, and before the threads would each copy a CSC X.

    def solve(k: int) -> Outcome:
        if first.is_split:
            first.share_measurements(part := first.binary_part(k))
        else:
            part = dataclasses.replace(problems[k])  # What it measures is freed with the copy.
        own = Start(first.data.pack(starts[0][k], starts[1][k : k + 1]) if starts else None)
        run = Run(part, own, effort.aim, effort.seed + k, choose("auto", part, None, effort.aim))
        keep(k, runs.finish(run).model)
        return run.iterations, run.name

    with runs:
        return runs.side_by_side(solve, range(outputs), outputs_at_once(first))
