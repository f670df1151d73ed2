"""The dual solver. cpp/linear/dual.cpp has the steps.

Coordinate ascent needs a quadratic term on every variable. The intercept has none, and a weak or
absent L2 penalty is too little, so those get a proximal term about a centre that follows the
iterates. That changes the path and not the optimum.
"""

import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._certificate import has_certificate, lower_bound
from downslope.linear._task import Task

_SLICE = 2**25  # Entries between two chances for Ctrl-C.
_EASY, _TOO_HARD = 10, 300


def hardness(task: Task) -> float:
    """The steps that a row needs, roughly: how much more the penalty resists than the loss."""
    if task.l2 == 0:
        return math.inf
    squares = task.mean(task.data.matrix.squared_norms)
    if task.fit_intercept:
        means = task.centre[0]
        squares -= _core.dot(means, means)
    return squares * task.stiffness / (task.l2 * np.count_nonzero(task.weights))


class Dual:
    def __init__(
        self, task: Task, start: Array | None, duals: Array | None, tol: float, seed: int
    ) -> None:
        self._task, self._tol, self._seeds = task, tol, np.random.default_rng(seed)
        self._rows = self._unsettled = np.flatnonzero(task.weights)
        self._margin = task.score_scale
        self._choose_metric()
        self.model = task.first_model() if start is None else start
        self.objective = math.inf if start is None else task.objective(start)
        self.gap, self._bound, self.done, self.converged = math.nan, 0.0, False, False

        self.duals: Array = np.zeros(task.data.rows * task.outputs)
        # The iterate and the proximal centre, with the intercepts of the centred features.
        self._has_centre = task.fit_intercept or self._proximal is not None
        self._centre = self._shifted(self.model, 1) if self._has_centre else self.model
        self._pull: Array | None = None
        sums = np.zeros(task.size)
        if start is not None and (duals is not None or task.loss.curvature < math.inf):
            smoothing = 0 if duals is None or task.is_softmax else 1 / task.stiffness
            link = _core.Link
            task.term.run(link.loss, start, sums, None, self.duals, None, smoothing, duals)
            if has_certificate(task) and lower_bound(task, self.duals, sums) < self.objective / 2:
                self.duals[:], sums[:] = 0, 0  # They belong to some other problem.
            coefficients, intercepts = task.data.unpack(sums)
            coefficients -= np.outer(intercepts, task.centre[0])
        self._iterate = sums
        if start is not None or self._has_centre or not self._is_plain:
            self._follow(self._centre, first=True)
        self._rounds_at_centre = 0

    def _choose_metric(self) -> None:
        task, count = self._task, len(self._rows)
        self._means, self._centred = task.centre
        self._proximal: Array | None = None
        self._mobility, self._norms = np.array([1 / (task.l2 or 1)]), task.data.matrix.squared_norms
        if hardness(task) > _TOO_HARD:
            per_row = float(task.columns.presence.sum())
            wanted = (
                task.columns.entry_squares(self._means) * task.stiffness * per_row / (count * _EASY)
            )
            quadratic = np.maximum(np.where(wanted > 0, wanted, 1.0), task.l2)
            self._mobility, self._proximal = 1 / quadratic, quadratic - task.l2
        elif task.l1:
            self._mobility = np.repeat(self._mobility, task.data.columns)
        self._is_plain = self._proximal is None and task.l1 == 0
        if not self._is_plain or len(self._centred):
            scales = np.ones(task.data.columns) if self._is_plain else self._mobility
            self._norms = task.data.matrix.row_norms(scales, self._means)
        typical = task.mean(self._norms) * (self._mobility[0] if self._is_plain else 1)
        self._intercept_mobility = (
            max(typical / 4, 10 / task.stiffness) if task.fit_intercept else 0
        )

    def _shifted(self, model: Array, sign: int) -> Array:
        """A copy with the intercepts of the centred features, or with -1, of the given ones."""
        model = model.copy()
        coefficients, intercepts = self._task.data.unpack(model)
        intercepts += sign * (coefficients[:, self._centred] * self._means[self._centred]).sum(
            axis=1
        )
        return model

    def _follow(self, centre: Array, first: bool) -> None:
        """Add a move of the centre to the iterate, which at first holds Σ weightᵢ·aᵢ·xᵢ."""
        task, data = self._task, self._task.data
        (w, b), (centre_w, centre_b) = data.unpack(self._iterate), data.unpack(centre)
        if first:
            b *= -self._intercept_mobility
            w *= -self._mobility[0] if self._is_plain else -1
            self._pull = None if self._is_plain else w.ravel(data.order).copy()
        b += centre_b
        if self._pull is not None and (first or self._proximal is not None):
            pull = self._pull.reshape(w.shape, order=data.order)
            pull += 0 if self._proximal is None else self._proximal * centre_w
            w[...] = self._mobility * (pull - np.clip(pull, -task.l1, task.l1))

    def _sweep(self, rows: Array) -> tuple[Array, float]:
        """One step on each of these rows. Returns those that are not settled, and the gain."""
        task, kept, gain, shift = self._task, [], 0.0, 0.0
        _core.shuffle(rows, int(self._seeds.integers(2**63)))
        size = 1 + _SLICE * task.data.rows // max(task.data.stored * task.outputs, 1)
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            count, part_gain, part_shift = task.term.ascend(
                part,
                self.duals,
                self._iterate,
                self._pull,
                self._mobility,
                self._intercept_mobility,
                task.l1,
                self._norms,
                self._means,
                self._centred,
                self._margin,
            )
            kept.append(part[:count])
            gain, shift = gain + part_gain, max(shift, part_shift)
        self._margin = 0.3 * shift
        return np.concatenate(kept), gain

    def _are_few(self, moving: Array) -> bool:
        """Whether it pays to visit these rows alone."""
        return 0 < len(moving) < 0.9 * len(self._rows)

    def _measure(self, model: Array, moving: Array) -> float:
        """The objective. Its pass is parallel, so it also finds the rows for the next sweep.

        A row whose dual variable equals its slope would not move. Without a certificate no row is
        left out, since convergence is then judged by the gain of a whole sweep.
        """
        task, self._unsettled = self._task, self._rows
        if not (self._are_few(moving) and has_certificate(task)):
            return task.objective(model)
        objective = task.objective(model, slopes := np.empty_like(self.duals))
        unsettled = (slopes != self.duals) & (task.weights > 0)
        unsettled[moving] = True
        self._unsettled = np.flatnonzero(unsettled)
        return objective

    def advance(self) -> None:
        """A sweep of the unsettled rows, then about an epoch's work on those that still move."""
        task = self._task
        rows, gain = self._sweep(self._unsettled)
        budget, last_gain = len(self._rows), gain
        while self._are_few(rows) and budget > 0 and last_gain > 1e-4 * gain:
            budget -= max(len(rows), 16)
            rows, last_gain = self._sweep(rows)

        before, model = self.objective, self._iterate
        model = self._shifted(model, -1) if len(self._centred) else model
        if (objective := self._measure(model, rows)) < self.objective:
            self.model[...], self.objective = model, objective
        allowed = task.allowance(self.objective, self._tol)
        drift = self._recentre(last_gain)
        if self._is_plain and not task.fit_intercept:  # The iterate is the sum of the rows.
            bound = -task.term.conjugates(self.duals) - task.penalty(model)
        elif has_certificate(task):
            bound = lower_bound(task, self.duals)
        else:
            self.done = self.converged = (
                max(100 * drift, 100 * gain, abs(objective - before)) <= allowed
            )
            return
        self._bound = max(self._bound, bound)
        self.gap = max(self.objective - self._bound, 0.0)
        self.done = self.converged = self.gap <= allowed

    def _recentre(self, gain: float) -> float:
        """Move the centre to the iterate, once steps gain less than that. Returns its term."""
        task = self._task
        if not self._has_centre:
            return 0.0
        move = _core.combine(1, self._iterate, -1, self._centre)
        w, b = task.data.unpack(move)
        drift = float(np.sum(b * b)) / (self._intercept_mobility or 1) / 2
        drift += 0 if self._proximal is None else float(np.sum(self._proximal * w * w)) / 2
        self._rounds_at_centre += 1
        if gain <= drift or self._rounds_at_centre >= 4:
            self._centre, self._rounds_at_centre = self._iterate.copy(), 0
            self._follow(move, first=False)
        return drift
