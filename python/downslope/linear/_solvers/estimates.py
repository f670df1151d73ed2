"""What each solver would cost, in the units of `costs`. It is infinite where one cannot run.

With `fits` above 1, it is the cost of one fit along a path of that length.
"""

import math

from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.dual import condition_number, may_be_separable, needs_proximal
from downslope.linear._solvers.preconditioner import Plan

SURELY_CHEAPEST = 10  # Passes. No iterative solver takes fewer, so the data need not be measured.
_ITERATION = 10 * costs.CALL  # The Python of one outer iteration.
# Newton's iterations. Then its passes for each digit: with a diagonal, a sample and exact blocks.
# With a diagonal they grow from the last number, with the root of the condition number.
_NEWTON_ITERATIONS, _NEWTON_PASSES, _FEWEST_PASSES = 6, (15, 6, 3), 2.5
# A loss with kinks takes this many times as much, and so does a margin on separable data.
_SMOOTHING_ROUNDS = 20
_SHARP_ENVELOPES = 4  # And more on a diagonal, which cannot follow the few rows that then count.
_INTERIOR_ITERATIONS, _INTERIOR_PASSES, _INTERIOR_ROW = 20, 4, 50
_DUAL_ROW = 60  # An epoch reads the rows out of order, and then measures the gap.
# On top of an epoch for each digit, it takes this many for each unit of the condition number.
_EPOCHS_IF_SMOOTH, _EPOCHS_WITH_KINKS = 0.6, 1
_WORKING_SETS, _WORKING_SETS_ON_PATH = 3, 2
_USUAL_DIGITS = 4  # With blocks, the last ones take few passes.


def _gram(problem: Problem, fits: int) -> float:
    if not (problem.loss.is_quadratic and costs.can_hold(problem, problem.data.columns**2)):
        return math.inf
    return 0.0 if problem.gram is not None else costs.gram(problem) / fits


def direct(problem: Problem, fits: int) -> float:
    rows, columns = problem.data.rows, problem.data.columns
    if not (problem.loss.is_quadratic and problem.penalty.is_smooth):
        return math.inf
    if rows >= columns:
        return _gram(problem, fits) + costs.cholesky(columns)
    if not (problem.penalty.least_ridge and costs.can_hold(problem, rows**2)):
        return math.inf
    kernel = costs.products(problem, columns, rows, problem.stored / columns)
    return kernel + costs.cholesky(rows) + 4 * costs.one_pass(problem)


def coordinates_on_gram(problem: Problem, fits: int) -> float:
    sweeps = costs.gram_sweeps(problem.data.columns, problem.data.rows)
    return _gram(problem, fits) + problem.outputs * sweeps


def coordinates(problem: Problem, fits: int) -> float:
    """If few features enter. Whether they do is known only after its first pass."""
    sets = _WORKING_SETS if fits == 1 else _WORKING_SETS_ON_PATH
    steps = 1 if problem.loss.is_quadratic else 3 if problem.loss.is_smooth else 6
    return sets * (costs.one_pass(problem) + steps * problem.outputs * _ITERATION)


def _digits(tol: float) -> float:
    return -math.log10(min(max(tol, 1e-12), 0.1))


def newton(problem: Problem, tol: float) -> float:
    loss, plan = problem.loss, Plan(problem)
    is_exact = plan.first == problem.weighted_rows
    each: float = _NEWTON_PASSES[bool(plan.first) + is_exact]
    if not plan.first and loss.is_smooth and problem.penalty.is_smooth:
        each = min(each, _FEWEST_PASSES * (1 + 2 * math.sqrt(condition_number(problem))))
    blocks = _NEWTON_ITERATIONS if is_exact and not loss.is_quadratic else 2
    passes = (
        each * (_digits(tol) if not plan.first else _USUAL_DIGITS) + plan.cost(plan.first) * blocks
    )
    cost = passes * plan.one_pass + _NEWTON_ITERATIONS * _ITERATION
    if not problem.penalty.is_smooth:
        cost *= 2 if plan.first else math.inf
    if not (plan.first or loss.is_smooth):
        cost *= _SHARP_ENVELOPES
    is_separable = loss.has_margin and may_be_separable(problem) and needs_proximal(problem)
    is_separable &= not is_exact or plan.cost(plan.first) > 0
    return cost * _SMOOTHING_ROUNDS if is_separable or not loss.is_smooth else cost


def interior(problem: Problem) -> float:
    side = problem.data.columns + 1
    can_run = (
        not (problem.loss.is_smooth or problem.is_distributed) and problem.penalty.project is None
    )
    if not (can_run and costs.can_hold(problem, side**2)):
        return math.inf
    each = (
        costs.gram(problem) + costs.cholesky(side) + _INTERIOR_PASSES * costs.one_pass(problem, 1)
    )
    return problem.outputs * _INTERIOR_ITERATIONS * (each + _INTERIOR_ROW * problem.data.rows)


def dual_epoch(problem: Problem) -> float:
    """Its steps take one thread for each output."""
    one_pass, idle = costs.one_pass(problem, 1), max(costs.speedup(problem) / problem.outputs, 1)
    steps = one_pass + _DUAL_ROW * problem.data.rows
    return problem.outputs * (idle * steps + one_pass + 3 * _ITERATION)


def dual(problem: Problem, tol: float, rival: float) -> float:
    """The data are not measured if even the fewest epochs would cost more than the `rival`."""
    loss = problem.loss
    if problem.penalty.project is not None or loss.couples_outputs or not loss.has_dual_step:
        return math.inf
    least: float = _digits(tol) * dual_epoch(problem)
    least += costs.copy(problem, problem.stored) if problem.data.lies_by_column else 0.0
    if least >= rival:
        return least
    is_wide = problem.data.columns > problem.weighted_rows
    if (loss.has_margin or (is_wide and not loss.is_smooth)) and may_be_separable(problem):
        return 2 * least
    return least * (
        1
        + condition_number(problem) * (_EPOCHS_IF_SMOOTH if loss.is_smooth else _EPOCHS_WITH_KINKS)
    )
