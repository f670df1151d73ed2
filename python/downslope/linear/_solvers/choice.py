"""Which solvers to run on a problem. Each takes over where the one before it has given up."""

import math
from functools import partial
from typing import NamedTuple

from downslope._engine.rules import PRESETS
from downslope.linear._problem.data import SMALL
from downslope.linear._problem.duality import has_certificate
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Build, Check
from downslope.linear._solvers.coordinates import CoordinateDescent
from downslope.linear._solvers.dual import Dual, condition_number, needs_proximal
from downslope.linear._solvers.least_squares import CoordinatesOnGram, Direct
from downslope.linear._solvers.minibatch import Minibatch
from downslope.linear._solvers.newton import Newton
from downslope.linear._solvers.orthogonal import NewtonThenOnBasis, affords_a_basis
from downslope.linear._solvers.outputs import Separately
from downslope.linear._solvers.preconditioner import (
    Kind,
    can_hold_covariances,
    covariance_cost,
    has_cheap_covariances,
)
from downslope.linear._solvers.smoothing import needs_smoothing
from downslope.linear._solvers.trainer import MinibatchSettings

SOLVERS = ("auto", *PRESETS, "cd", "direct", "dual", "newton")
NEEDS_ALL_ROWS = SOLVERS[-4:]

# A Gram matrix costs no more than an iterative solver's passes up to this many multiplications for
# each stored entry, or this many in all. Along a path it pays up to the third number.
_GRAM_PER_ENTRY, _NEGLIGIBLE_GRAM, _GRAM_PER_ENTRY_ON_A_PATH = 512, 2**28, 2048
# The dual solver needs fewer passes than Newton below these condition numbers: for a smooth loss if
# Newton has covariances, and if it has only a diagonal; and for a loss with kinks.
_EASY_DUAL, _EASY_WIDE_DUAL, _EASY_KINKED_DUAL = 3, 30, 100
# Newton on a loss with kinks costs about this many epochs of the dual solver, and this many blocks.
_EPOCHS_OF_NEWTON, _BLOCKS_OF_NEWTON = 100, 20
# With up to this many rows for each feature, data may be separable. The dual solver then gets at
# least this many epochs without its proximal term.
_ROWS_PER_FEATURE, _EPOCHS_OF_PLAIN_DUAL = 4, 300
# With fewer features a Newton iteration takes no time, and its result owes nothing to chance.
_NEGLIGIBLE_FEATURES = 128


class Stage(NamedTuple):
    name: str | None  # For `solver_`. None keeps that of the stage before.
    build: Build


def choose(
    name: str, problem: Problem, minibatches: MinibatchSettings | None, *, on_path: bool = False
) -> list[Stage]:
    """`minibatches` are the settings for a rule. With "auto", they ask for one."""
    _check(name, problem)
    if minibatches is not None:
        first = Stage(minibatches.rule, partial(Minibatch, settings=minibatches))
        exact = _automatic(problem, on_path) if problem.penalty.is_separable else []
        return [first, *(Stage(None, stage.build) for stage in exact)]
    if name == "auto":
        return _automatic(problem, on_path)
    if name == "newton":
        return _newton(problem)
    firsts = [Stage(name, Direct)]
    if name != "direct":
        firsts = _coordinates(problem, on_path) if name == "cd" else _duals(problem, gives_up=False)
    return [*firsts, *(Stage(None, stage.build) for stage in _newton(problem))]


def _check(name: str, problem: Problem) -> None:
    loss, penalty = problem.loss, problem.penalty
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


def _automatic(problem: Problem, on_path: bool) -> list[Stage]:
    """Newton comes last, since it alone can judge a model that has no duality gap."""
    penalty, on_path = problem.penalty, on_path or problem.gram is not None
    is_ridge = problem.loss.is_quadratic and penalty.is_smooth
    if is_ridge and _gram_pays(problem, on_path, either_side=penalty.weakest_l2 > 0):
        firsts = [Stage("direct", Direct)]
    elif not penalty.is_smooth and _coordinates_pay(problem, on_path):
        firsts = _coordinates(problem, on_path)
    else:
        firsts = _duals(problem, gives_up=True) if _dual_pays(problem) else []
    return [*firsts, *_newton(problem)]


def _coordinates_pay(problem: Problem, on_path: bool) -> bool:
    """Newton is as fast on tall, dense data, and copies none of them."""
    data, has_l1 = problem.data, problem.penalty.l1 > 0
    if problem.loss.is_quadratic:
        return has_l1 or _gram_pays(problem, on_path)
    is_tall = not data.is_sparse and data.rows > data.columns and has_cheap_covariances(problem)
    return has_l1 and not is_tall


def _dual_pays(problem: Problem) -> bool:
    loss, has_covariances = problem.loss, has_cheap_covariances(problem)
    if problem.penalty.project is not None or loss.couples_outputs or not loss.has_dual_step:
        return False
    is_narrow = problem.data.columns < max(problem.weighted_rows, _NEGLIGIBLE_FEATURES)
    if has_covariances and problem.stored < SMALL and is_narrow:
        return False
    if (loss.has_margin or not loss.is_smooth) and _may_be_separable(problem):
        return True
    if loss.is_smooth:
        return condition_number(problem) < (_EASY_DUAL if has_covariances else _EASY_WIDE_DUAL)
    return not has_covariances or condition_number(problem) < _EASY_KINKED_DUAL


def _may_be_separable(problem: Problem) -> bool:
    return (
        problem.penalty.l2 > 0 and problem.weighted_rows <= _ROWS_PER_FEATURE * problem.data.columns
    )


def _gram_pays(problem: Problem, on_path: bool, *, either_side: bool = False) -> bool:
    """`either_side` allows the products of the rows, if they are fewer."""
    rows, columns = problem.data.rows, problem.data.columns
    if rows < columns and not either_side:
        return False
    per_entry = _GRAM_PER_ENTRY_ON_A_PATH if on_path else _GRAM_PER_ENTRY
    return rows * columns * min(rows, columns) <= max(per_entry * problem.stored, _NEGLIGIBLE_GRAM)


def paths_use_gram(problem: Problem) -> bool:
    return problem.loss.is_quadratic and _gram_pays(problem, on_path=True)


def _coordinates(problem: Problem, on_path: bool) -> list[Stage]:
    if problem.loss.is_quadratic and _gram_pays(problem, on_path):
        check = [Stage(None, Check)] if has_certificate(problem) else []
        return [Stage("cd", CoordinatesOnGram), *check]
    if problem.is_split and needs_smoothing(problem):
        return [Stage("cd", partial(Separately, build=CoordinateDescent, is_serial=True))]
    return [Stage("cd", CoordinateDescent)]


def _duals(problem: Problem, *, gives_up: bool) -> list[Stage]:
    """It `gives_up` if Newton would be faster, which needs covariances."""
    patience = float(_EPOCHS_OF_NEWTON)
    if can_hold_covariances(problem):
        patience += _BLOCKS_OF_NEWTON * covariance_cost(problem, Kind.SAMPLED)
    is_last = not (gives_up and can_hold_covariances(problem))
    builds: list[Build] = [partial(Dual, patience=math.inf if is_last else patience)]
    if _may_be_separable(problem) and needs_proximal(problem):
        plain = partial(Dual, patience=max(patience, _EPOCHS_OF_PLAIN_DUAL), is_plain=True)
        builds = [plain, *builds * is_last]
    return [
        Stage("dual", partial(Separately, build=b, is_serial=True) if problem.is_split else b)
        for b in builds
    ]


def _newton(problem: Problem) -> list[Stage]:
    build = NewtonThenOnBasis if affords_a_basis(problem) else Newton
    together, apart = (
        Stage("newton", build),
        Stage("newton", partial(Separately, build=build, is_serial=False)),
    )
    if not problem.is_split:
        return [together]
    return [apart] if needs_smoothing(problem) else [together, apart]
