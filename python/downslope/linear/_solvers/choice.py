"""Which solvers to run on a problem. Each takes over where the one before it has given up.

"auto" estimates what each would cost, and starts with the cheapest. One whose work is hard to
foresee gets the next one's estimate as its budget, and gives up once it expects to exceed that.
"""

import math
from functools import partial
from typing import NamedTuple

from downslope._engine.rules import PRESETS
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs, estimates
from downslope.linear._solvers.base import Build
from downslope.linear._solvers.coordinates import CoordinateDescent
from downslope.linear._solvers.dual import Dual, may_be_separable, needs_proximal
from downslope.linear._solvers.interior import Interior
from downslope.linear._solvers.least_squares import CoordinatesOnGram, Direct
from downslope.linear._solvers.minibatch import Minibatch
from downslope.linear._solvers.newton import Newton
from downslope.linear._solvers.orthogonal import ThenOnBasis, affords_a_basis
from downslope.linear._solvers.outputs import Separately
from downslope.linear._solvers.smoothing import needs_smoothing
from downslope.linear._solvers.trainer import MinibatchSettings

SOLVERS = ("auto", *PRESETS, "cd", "direct", "dual", "newton")
NEEDS_ALL_ROWS = SOLVERS[-4:]

# On data that may be separable, the dual solver gets this many epochs without its proximal term.
_EPOCHS_OF_PLAIN_DUAL = 300


class Stage(NamedTuple):
    name: str | None  # For `solver_`. None keeps that of the stage before.
    build: Build


def choose(
    name: str, problem: Problem, minibatches: MinibatchSettings | None, tol: float, fits: int = 1
) -> list[Stage]:
    """`minibatches` are the settings for a rule. `fits` is the length of the problem's path."""
    _check(name, problem)
    if not problem.penalty.is_polyhedral:
        return [_on_working_sets(problem, math.inf)]
    if problem.is_distributed:
        return _newton(problem, tol)
    if minibatches is not None:
        first = Stage(minibatches.rule, partial(Minibatch, settings=minibatches))
        exact = _automatic(problem, tol, fits) if problem.penalty.is_separable else []
        return [first, *(Stage(None, stage.build) for stage in exact)]
    if name == "auto":
        return _automatic(problem, tol, fits)
    if name == "newton":
        return _newton(problem, tol)
    firsts = [Stage(name, Direct)]
    if name != "direct":
        firsts = (
            _coordinates(problem, fits, math.inf) if name == "cd" else _duals(problem, math.inf)
        )
    return [*firsts, *(Stage(None, stage.build) for stage in _newton(problem, tol))]


def _check(name: str, problem: Problem) -> None:
    loss, penalty = problem.loss, problem.penalty
    if not (penalty.is_polyhedral or name in ("auto", "cd")):
        raise ValueError(
            f"solver={name!r} cannot take {penalty.name}; use solver='auto' or 'cd', without lr, "
            "batch_size or average"
        )
    if not (penalty.is_convex or loss.is_smooth):
        raise ValueError(f"{penalty.name} needs a loss without kinks")
    if name == "dual" and not loss.has_dual_step:
        raise ValueError(
            "solver='dual' has no step for the Poisson, gamma and Tweedie losses; use solver='auto'"
        )
    if name == "direct" and not (loss.is_quadratic and penalty.is_smooth):
        raise ValueError(
            "solver='direct' needs loss='squared_error', l1_ratio=0 and no set; use solver='auto'"
        )
    if (name == "dual" and penalty.project is not None) or (
        name in NEEDS_ALL_ROWS and not penalty.is_separable
    ):
        raise ValueError(f"solver={name!r} cannot keep to this set; use solver='auto'")


def _automatic(problem: Problem, tol: float, fits: int) -> list[Stage]:
    """Newton comes last, since it alone can judge any model that has no duality gap."""
    if (direct := estimates.direct(problem, fits)) < estimates.SURELY_CHEAPEST * costs.one_pass(
        problem
    ):
        return [Stage("direct", Direct), *_newton(problem, tol)]
    newton = min(estimates.newton(problem, tol), estimates.interior(problem))
    firsts: list[Stage] = []
    if problem.penalty.threshold or (problem.loss.is_quadratic and not problem.penalty.is_smooth):
        firsts = _coordinates(problem, fits, newton)
    elif direct < newton:
        firsts, newton = [Stage("direct", Direct)], direct
    elif (
        problem.data.is_sparse
        and not problem.loss.is_smooth
        and newton < estimates.interior(problem)
    ):
        firsts = [
            _on_working_sets(problem, math.inf)
        ]  # It bears kinks better than a diagonal does.
    if not problem.penalty.threshold and estimates.dual(problem, tol, newton) < newton:
        firsts = [*_duals(problem, newton), *firsts]
    return [*firsts, *_newton(problem, tol)]


def paths_use_gram(problem: Problem, fits: int) -> bool:
    if not (problem.loss.is_quadratic and problem.penalty.is_polyhedral):
        return False
    return estimates.coordinates_on_gram(problem, fits) < estimates.coordinates(problem, fits)


def _coordinates(problem: Problem, fits: int, rival: float) -> list[Stage]:
    """`rival` is the cost of the solver that would follow. The list is empty if that is cheaper."""
    on_gram, stages = estimates.coordinates_on_gram(problem, fits), []
    if on_gram < rival:
        stages, rival = [Stage("cd", CoordinatesOnGram)], on_gram
    if estimates.coordinates(problem, fits) >= rival:
        return stages
    return [_on_working_sets(problem, rival), *stages]


def _on_working_sets(problem: Problem, budget: float) -> Stage:
    is_apart = problem.is_split and needs_smoothing(problem)
    build = partial(CoordinateDescent, budget=budget / (problem.outputs if is_apart else 1))
    return Stage("cd", partial(Separately, build=build) if is_apart else build)


def _duals(problem: Problem, budget: float) -> list[Stage]:
    patience = budget / estimates.dual_epoch(problem)
    builds: list[Build] = [partial(Dual, patience=patience)]
    if may_be_separable(problem) and needs_proximal(problem):
        is_last = budget == math.inf or not costs.can_hold(problem, problem.data.columns**2)
        epochs = (
            _EPOCHS_OF_PLAIN_DUAL
            if is_last or problem.data.columns > problem.data.rows
            else patience
        )
        plain = partial(Dual, patience=epochs, is_plain=True)
        builds = [plain, *builds * is_last]
    return [Stage("dual", partial(Separately, build=b) if problem.is_split else b) for b in builds]


def _newton(problem: Problem, tol: float) -> list[Stage]:
    def stage(method: Build, *, is_apart: bool) -> Stage:
        build = partial(ThenOnBasis, build=method) if affords_a_basis(problem) else method
        return Stage("newton", partial(Separately, build=build) if is_apart else build)

    last = stage(Newton, is_apart=problem.is_split)
    if not problem.loss.is_smooth and estimates.interior(problem) < estimates.newton(problem, tol):
        return [stage(Interior, is_apart=problem.is_split), last]
    shares_passes = problem.is_split and not needs_smoothing(problem)
    return [stage(Newton, is_apart=False), last] if shares_passes else [last]
