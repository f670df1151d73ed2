"""Preconditioned Newton-CG, on the line search and the faces of `minimize`.

A loss with kinks is replaced by its Moreau envelope about the current dual variables, which then
move to the envelope's slopes while it sharpens. That is the augmented Lagrangian method, and it
ends on the optimum of the loss itself (Li, Sun and Toh, 2018).
"""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.line_search import Wolfe
from downslope.linear._certificate import has_certificate, lower_bound
from downslope.linear._preconditioner import Block, affords_covariances
from downslope.linear._task import SMALL, Task
from downslope.linear._threads import in_threads, serial_blas
from downslope.solve import Descent, Direction, Domain, Point, Problem, conjugate_gradients


class _Fit(Point):
    """Adds each row's slopes and curvature, and Σ weightᵢ·slopeᵢ·xᵢ."""

    slopes: Array
    curvatures: Array | None
    pull: Array


class _Smooth(Problem):
    def __init__(self, task: Task, smoothing: float, anchors: Array | None) -> None:
        self.task, self.smoothing, self.anchors = task, smoothing, anchors
        self.domain = Domain((task.size,), None, 0)
        if task.l1 or task.project is not None:
            self.domain.l1, self.domain.exempt, self.domain.plain = task.l1, task.outputs, False
            self.domain.lower, self.domain.upper = task.bounds

    def at(self, x: Array) -> _Fit:
        task, rows = self.task, self.task.data.rows
        pull, slopes = np.zeros(task.size), np.empty(rows * task.outputs)
        curvatures = None if task.is_softmax else np.empty(rows)
        loss = task.term.run(
            _core.Link.loss, x, pull, None, slopes, curvatures, self.smoothing, self.anchors
        )
        pull, w = task.total(pull), x[: -task.outputs]
        value = float(task.total(loss)) + task.l2 / 2 * _core.dot(w, w)
        point = _Fit(self, x, value, self.with_penalty(pull, x))
        point.slopes, point.curvatures, point.pull = slopes, curvatures, pull
        return point

    def with_penalty(self, sums: Array, x: Array) -> Array:
        task = self.task
        result = _core.combine(1, sums, task.l2, x)
        result[-task.outputs :] = sums[-task.outputs :] if task.fit_intercept else 0
        return result


class _Direction(Direction):
    is_scaled = True

    def __init__(self, problem: _Smooth, seed: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._full = affords_covariances(problem.task)
        self._spread = problem.task.spread
        if self._full:
            _ = problem.task.leverage  # Measured once, before the threads want it.
        self._blocks: list[Block] = []
        # Measuring the blocks costs about this many products, so it waits until they are spent.
        task, stored = problem.task, problem.task.total(float(problem.task.data.stored))
        is_costly = self._full and stored >= SMALL
        self._cost = min(300 * task.outputs * task.data.columns**2 / stored, 50) if is_costly else 0
        self._products = self._cost
        self.damping, self.decrement = 1e-8, math.inf

    def _masses(self, point: _Fit, k: int) -> Array:
        task = self._problem.task
        if point.curvatures is not None:
            return _core.multiply(task.weights, point.curvatures)
        size = np.abs(point.slopes[k :: task.outputs])
        return np.asarray(task.weights * size * np.maximum(1 - size, 0))

    def _prepare_blocks(self, point: _Fit, free: Array | None, damping: float) -> None:
        task, offset = self._problem.task, self._rng.random()
        stale = self._products >= self._cost
        if not stale and free is None:
            return
        # The threads take whole classes if there are several, and else share the one block's rows.
        threads = _core.thread_count() if self._cost and task.data.columns > 128 else 1
        outer = threads if task.outputs > 1 and not task.is_distributed else 1

        def prepare(k: int) -> Block:
            if stale:
                block = Block(task, self._masses(point, k), self._full, offset, threads // outer)
            else:
                block = self._blocks[k]
            block.prepare(damping, None if free is None else task.data.unpack(free)[0][k])
            return block

        with serial_blas():
            self._blocks = in_threads(prepare, range(task.outputs), outer)
        self._products = 0 if stale else self._products

    def choose_support(self, point: _Fit) -> _Fit:
        """A proximal Newton step on the blocks, which may change many signs and bounds at once.

        The step on a face cannot: among correlated features, cutting it off at zero ruins it.
        """
        problem, task, data = self._problem, self._problem.task, self._problem.task.data
        if problem.domain.plain or not self._full:
            return point
        damping = self.damping * task.stiffness
        self._prepare_blocks(point, None, damping)
        w, slopes = data.unpack(point.x)[0], np.column_stack(data.unpack(point.gradient))
        boxes = np.stack([data.unpack(bound)[0] for bound in task.bounds], axis=1)
        moves = np.array(
            [
                b.proximal_step(damping, *own)
                for b, *own in zip(self._blocks, w, slopes, boxes, strict=True)
            ]
        )
        move = data.pack(moves[:, :-1], moves[:, -1])
        for length in (1, 0.5, 0.2, 0.05, 0.01):
            trial = problem.at(np.clip(_core.combine(1, point.x, length, move), *task.bounds))
            if trial.value < point.value:
                return trial
        return point

    def propose(self, point: Point, free: Array | None) -> Array | None:
        assert isinstance(point, _Fit)
        problem, task, data = self._problem, self._problem.task, self._problem.task.data
        damping = self.damping * task.stiffness
        self._prepare_blocks(point, free, damping)
        rows = None if point.curvatures is None else np.flatnonzero(self._masses(point, 0))
        mean = task.columns.mean if task.fit_intercept else None
        # Adding one vector to every class changes no probability, and the optimum has none of it.
        symmetric = task.is_softmax and problem.domain.plain

        def product(v: Array) -> Array:
            self._products += 1
            sums = np.zeros(task.size)
            task.term.run(_core.Link.hessian, v, sums, rows, point.slopes, point.curvatures)
            image = problem.with_penalty(task.total(sums), v)
            (w, b), (image_w, image_b) = data.unpack(v), data.unpack(image)
            image_w += w * (damping * self._spread)
            if mean is not None:
                level = damping * (b + np.einsum("kj,j->k", w, mean))
                image_w += np.outer(level, mean)
                image_b += level
            return image if free is None else _core.multiply(image, free)

        def precondition(residual: Array) -> Array:
            guess = np.zeros(task.size)
            (w, b), (guess_w, guess_b) = data.unpack(residual), data.unpack(guess)
            for k, block in enumerate(self._blocks):
                guess_b[k] = block.solve(w[k], b[k], guess_w[k])
            if symmetric:
                guess_w -= guess_w.mean(axis=0)
                guess_b -= guess_b.mean()
            return guess

        right = -point.slope if free is None else -_core.multiply(point.slope, free)
        forcing = min(0.3, max(math.sqrt(self.decrement / (abs(point.value) or 1)), 0.03))
        step = conjugate_gradients(product, right, forcing, 200, precondition).step
        self.decrement = max(_core.dot(right, step), 0)
        return step


class Newton:
    def __init__(
        self, task: Task, start: Array | None, duals: Array | None, tol: float, seed: int
    ) -> None:
        self._task, self._tol = task, tol
        self.model = task.first_model() if start is None else start
        if task.project is not None:
            self.model = np.clip(self.model, *task.bounds)
        sharp = task.loss.curvature > 10 * task.stiffness
        anchors = np.zeros(task.data.rows) if duals is None else duals
        self._problem = _Smooth(
            task, 1 / task.stiffness if sharp else 0, anchors if sharp else None
        )
        self._direction = _Direction(self._problem, seed)
        search = Wolfe(curvature=0.5, strong=self._problem.domain.plain)
        self._descent = Descent(self._direction, search, None, 0)
        self._point = self._problem.at(self.model)
        self.duals: Array | None = None
        self.objective = task.objective(self.model) if sharp else self._point.value
        self.gap, self._bound, self.done, self.converged = math.nan, 0.0, False, False
        self._idle, self._blur = 0, 0.0

    def advance(self) -> None:
        task, problem, direction = self._task, self._problem, self._direction
        before, gap = self._point, self.gap
        new = self._descent.step(point := direction.choose_support(before))
        point = self._point = new if isinstance(new, _Fit) else point
        short = new is None or self._descent.last_length < 0.02
        direction.damping = min(max(direction.damping * (8 if short else 0.25), 1e-14), 1e3)

        objective, blur, drift = point.value, 0.0, 0.0
        if problem.anchors is not None:
            objective = task.objective(point.x)
            drift = problem.smoothing / 2 * task.mean(np.square(point.slopes - problem.anchors))
            blur = objective - point.value - drift  # The part of the gap that smoothing causes.
        if objective <= self.objective + point.noise:
            self.model, self.objective = point.x, objective
        self.duals = point.slopes
        allowed = task.allowance(self.objective, self._tol)
        remaining = max(direction.decrement, before.value - point.value)
        if has_certificate(task):
            self._bound = max(self._bound, lower_bound(task, point.slopes, point.pull))
            self.gap = max(self.objective - self._bound, 0.0)
            self.converged = self.gap <= allowed
        else:
            # A sharp envelope makes Newton's step short even where the slopes are out of balance.
            enough = problem.smoothing * (allowed / task.score_scale) ** 2 or math.inf
            balanced = direction.decrement <= max(enough, point.noise)
            self.converged = balanced and max(100 * remaining, 2 * blur) <= allowed

        self._idle = (
            0 if before.value - point.value > point.noise or self.gap < gap else self._idle + 1
        )
        if blur > max(allowed / 4, point.noise) and remaining <= 0.002 * max(drift, blur):
            problem.anchors = point.slopes
            if blur > self._blur / 4:  # Moving the anchors alone is too slow.
                problem.smoothing = max(problem.smoothing / 4, 1e-9 / task.stiffness)
            self._blur = blur
            self._point, self._idle = problem.at(point.x), 0
        self.done = self.converged or self._idle >= 5
