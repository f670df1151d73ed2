"""When to measure which approximate inverse of the Hessian. cpp/linear/newton_system.cpp has them.

A diagonal undoes the features' scales. A block for each output undoes correlation too, and the
better the more rows it is measured on. A fit starts with what is cheap beside a pass over the data,
and takes more rows when conjugate gradients have cost as much as those would.
"""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs

# Blocks are taken from the start if they cost up to this many passes, and on all rows up to the
# second number. Softmax's gain less from those, since they leave out what couples the classes.
_CHEAP_BLOCKS, _CHEAP_EXACT_BLOCKS, _CHEAP_EXACT_SOFTMAX = 12, 3, 1
# The first sample has twice the features and this many rows, or what this share of a pass buys.
_SAMPLED_ROWS, _SHARE_OF_PASS, _SAMPLE_GROWTH = 300, 0.3, 4
# Blocks that cost no more calls than an iteration's Python count as free. They are then always
# fresh, so that weights give the same iterates as repeated rows.
_FREE_BLOCKS = 10
_STALE = 2  # Blocks are measured again once the passes since have cost this many times as much.
# A solve that takes fewer products needs nothing better. The second is for a block that could be
# the Hessian itself.
_SLOW_SOLVE, _SLOW_SOLVE_ON_SAMPLE = 20, 3
# The plain diagonal overrates the frequent features of sparse data, which are correlated with each
# other. Beside an L2 penalty it counts for this share.
_SPARSE_DIAGONAL_SHARE = 0.1
# An eigenvalue that is the first multiple of the shift owes nothing to it. Below the second, it may
# owe all.
_CLEARLY_POSITIVE, _BARELY_POSITIVE = 100, 10
_PROXIMAL_REDUCTION = 1e-8  # The proximal step ends when a sweep gains this share of the first's.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread the samples' offsets evenly.


class Plan:
    """The rows that a problem's blocks start with, where 0 stands for the diagonal."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self.one_pass = problem, costs.one_pass(problem)
        columns, rows = problem.data.columns, problem.weighted_rows
        each_row = problem.outputs * (costs.gram(problem) / rows + costs.scattered_row(problem))
        self._sample = max(2 * columns + _SAMPLED_ROWS, _SHARE_OF_PASS * self.one_pass / each_row)
        self._can_hold = costs.can_hold(problem, problem.outputs * columns**2)
        cheap = _CHEAP_EXACT_SOFTMAX if problem.loss.couples_outputs else _CHEAP_EXACT_BLOCKS
        if problem.loss.has_margin and problem.is_split:  # Few rows count against each class.
            cheap = _CHEAP_BLOCKS
        self.first = self.after(0)
        # Only a block can choose the support well.
        if (cost := self.cost(self.first)) > _CHEAP_BLOCKS and not problem.penalty.threshold:
            self.first = 0
        elif self.first and self.cost(rows) <= max(cheap, cost):
            self.first = rows

    def after(self, rows: float) -> float:
        """The next better choice, or the same if there is none."""
        more = min(max(_SAMPLE_GROWTH * rows, self._sample), self._problem.weighted_rows)
        return more if self._can_hold else 0

    def cost(self, rows: float) -> float:
        """Of measuring and factorizing the blocks, in passes."""
        problem = self._problem
        if rows < problem.weighted_rows:  # Dense samples are taken in single precision.
            products = costs.gram(problem, rows / (1 if problem.data.is_sparse else 2))
            products += rows * costs.scattered_row(problem)
        else:
            products = costs.gram(problem)
        each = products + costs.cholesky(problem.data.columns) + costs.SCORE * problem.all_rows
        total = problem.outputs * each
        return total / self.one_pass if rows and total > _FREE_BLOCKS * costs.CALL else 0.0


class Preconditioner:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._plan, self._draws = problem, Plan(problem), seed
        self.system = _core.NewtonSystem(problem.term, problem.features)
        self._keeps_blocks = not problem.penalty.is_smooth
        self._measured_at: Array | None = None  # The slopes there, which tell the point.
        self._since_measuring = 0
        self._take(self._plan.first)

    def _take(self, rows: float) -> None:
        self._rows, self._cost, self._is_measured = rows, self._plan.cost(rows), False
        self._since_upgrade = 0

    @property
    def has_blocks(self) -> bool:
        return self._rows > 0

    @property
    def is_well_conditioned(self) -> bool:
        """Whether no direction can hide from a loose solve."""
        return self.system.least_eigenvalue() > _CLEARLY_POSITIVE

    @property
    def may_be_singular(self) -> bool:
        return self.system.least_eigenvalue() < _BARELY_POSITIVE

    def is_inverse_at(self, slopes: Array) -> bool:
        """Whether it is the exact inverse of the Hessian, at the point that has these slopes."""
        is_fresh = self._measured_at is slopes or self._problem.loss.is_quadratic
        return is_fresh and not self._problem.loss.couples_outputs and self.system.is_exact()

    def count_products(self, products: int) -> None:
        """Take note of what one solve has cost, with the gradient that follows it."""
        self._since_measuring += products + 1
        could_be_exact = self.has_blocks and not self._problem.loss.couples_outputs
        if products < (_SLOW_SOLVE_ON_SAMPLE if could_be_exact else _SLOW_SOLVE):
            return
        self._since_upgrade += products
        more = self._plan.after(self._rows)
        if more > self._rows and self._since_upgrade > self._plan.cost(more):
            self._take(more)

    def renew(self) -> None:
        """Have the next `prepare` measure the blocks again, since they have misled a step."""
        self._is_measured = False

    def prepare(self, slopes: Array, curvatures: Array | None, damping: float) -> None:
        problem, self._damping = self._problem, damping
        if not self.has_blocks:
            self._weights = problem.mean(problem.loss.hessian_diagonal(slopes, curvatures))
            return
        is_whole = self.system.is_exact() and not problem.loss.couples_outputs
        is_due = self._since_measuring >= _STALE * self._cost
        is_due = (
            is_due or (is_whole and self._rows == self._plan.first)
        ) and not problem.loss.is_quadratic
        if self._is_measured and not (is_due and self._measured_at is not slopes):
            return
        self._draws += 1
        leverage = problem.leverage if self._rows < problem.weighted_rows else None
        add_up = problem.total if problem.is_distributed else None
        offset = self._draws * _GOLDEN_RATIO % 1
        self.system.measure(
            slopes,
            curvatures,
            leverage,
            self._rows,
            offset,
            damping,
            self._keeps_blocks,
            add_up,
        )
        self._is_measured, self._measured_at, self._since_measuring = True, slopes, 0

    def restrict(self, free: Array | None) -> None:
        """After `prepare`, get ready to solve for the coefficients that `free` marks."""
        problem = self._problem
        if not self.has_blocks:
            is_overrated = problem.data.is_sparse and problem.penalty.has_ridge
            share = _SPARSE_DIAGONAL_SHARE if is_overrated else 1
            self.system.use_diagonal(self._weights, share, self._damping, free)
        elif self._keeps_blocks:
            self.system.factorize(self._damping, free)

    def proximal_step(self, model: Array, gradient: Array) -> Array:
        """The move to the least of the blocks' quadratics plus the L1 term, within the box."""
        problem, move = self._problem, np.zeros(model.size)
        (w, _), (slopes, b), (change, shift) = map(problem.data.unpack, (model, gradient, move))
        for k in range(problem.outputs):
            hessian, means, weight = self.system.block(k, self._damping)
            terms, new = problem.penalty.terms(k, np.arange(len(means))), w[k].copy()
            terms[1] = 0  # The block holds the L2 term.
            _core.descend_on_matrix(
                hessian,
                slopes[k] - b[k] * means,
                _core.PenaltyTerms(terms),
                _PROXIMAL_REDUCTION,
                0,
                new,
            )
            change[k] = new = new - w[k]
            shift[k] = (-b[k] / weight - _core.dot(new, means)) * problem.fit_intercept
        return move
