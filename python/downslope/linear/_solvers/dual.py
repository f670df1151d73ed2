"""The dual solver. cpp/linear/dual.cpp has the steps.

Coordinate ascent needs a quadratic term on every variable. The intercept has none, and a weak or
absent L2 penalty is too little, so those get a proximal term about a centre that follows the
iterates (Shalev-Shwartz and Zhang, 2016). That changes the path and not the optimum.
"""

import math
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.duality import has_certificate, lower_bound
from downslope.linear._problem.moments import TINY
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Solver, Start

_SLICE = 2**25  # Entries between two chances for Ctrl-C.
# Above the first condition number, a proximal term brings it down to the second.
_ILL_CONDITIONED, _WELL_CONDITIONED = 300, 10
# The intercept's proximal term makes it count as this share of a row's squared norm, and at least
# as this many inverse curvatures. More would slow each step, and less would slow the intercept.
_INTERCEPT_SHARE, _LEAST_INTERCEPT_WEIGHT = 0.25, 10
_MOST_ROUNDS_AT_CENTRE = 4
# A row is set aside if it would stay put though its score moved by this share of the largest move.
_SHRINKING_MARGIN = 0.3
# The other rows are swept alone if they are at most this share, until a sweep gains only this share
# of the first. A sweep costs as much as this many rows, however few it has.
_FEW_ROWS, _SLIGHT_SWEEP, _SWEEP_OVERHEAD = 0.9, 1e-4, 16
# Without a certificate it hands over once an epoch gains less than this share of the tolerance.
_SLIGHT_GAIN = 1e-2
# The gap's rate of decline is measured over this many epochs.
_RATE_WINDOW = 5
_ROWS_PER_FEATURE = 4  # With up to this many, data may be separable.
# Between two merges, a thread takes this many entries for each column of its replica, and at least
# this many in all. That also holds the replicas to a share of the data's memory.
_ENTRIES_PER_REPLICA_COLUMN, _ENTRIES_OF_WORKER = 2, 2**16
# Replicas shorten the steps as if the condition number were as many times larger. Above this
# product, the further epochs cost more than the threads save.
_CROWDED_CONDITION = 0.2


def condition_number(problem: Problem) -> float:
    """Of the dual, for each row: about the epochs that it takes to cut the gap by a factor of e."""
    if (l2 := problem.penalty.least_ridge) == 0:
        return math.inf
    if problem.fit_intercept or problem.data.lies_by_column or problem.is_distributed:
        _, mean, variance = problem.moments
        squares = float(variance.sum()) + _core.distance(mean, problem.centre[0]) ** 2
    else:
        squares = problem.mean(problem.data.by_row.squared_norms)
    return float(squares * problem.typical_curvature / (l2 * problem.weighted_rows))


def may_be_separable(problem: Problem) -> bool:
    is_wide = problem.weighted_rows <= _ROWS_PER_FEATURE * problem.data.columns
    return is_wide and problem.penalty.has_ridge


def needs_proximal(problem: Problem) -> bool:
    return condition_number(problem) > _ILL_CONDITIONED


class _Crowd(NamedTuple):
    """See `DualState` in cpp/linear/linear_api.h."""

    rows: int  # Between two merges.
    norms: Array
    crowding: Array
    replicas: Array


class Dual(Solver):
    """It gives up when the gap falls so slowly that more than `patience` further epochs are due.

    `is_plain` leaves out the proximal term wherever there is an L2 term. Where the rows that matter
    are fewer than the features, as in separable data, the dual is well conditioned without it.
    """

    def __init__(
        self,
        problem: Problem,
        start: Start,
        tol: float,
        seed: int,
        *,
        patience: float = math.inf,
        is_plain: bool = False,
    ) -> None:
        super().__init__(problem, start, tol, seed)
        self._seeds, self.patience = np.random.default_rng(seed), patience
        self._rows = self._unsettled = np.flatnonzero(problem.weights)
        self._margin, self._is_certified = problem.score_scale, has_certificate(problem)
        self._choose_metric(is_plain)
        self._bound, self._errors = 0.0, list[float]()

        self._duals = self.duals = np.zeros(problem.data.rows * problem.outputs)
        # The iterate and the proximal centre, with the intercepts of the centred features.
        self._has_centre = problem.fit_intercept or self._proximal is not None
        self._centre = self._shifted(self.model, 1) if self._has_centre else self.model
        self._correlations: Array | None = None
        self._iterate = np.zeros(problem.size)
        if start.model is not None:
            self.model, self.objective = self.model.copy(), problem.objective(self.model)
            self._start_warm(start.duals)
        if start.model is not None or self._has_centre or not self._is_uniform:
            self._follow(self._centre, first=True)
        self._rounds_at_centre = 0

    def _start_warm(self, duals: Array | None) -> None:
        problem, sums = self.problem, self._iterate
        if duals is None and not problem.loss.is_smooth:
            return
        smoothing = 0 if duals is None or problem.outputs > 1 else 1 / problem.typical_curvature
        problem.term.loss(
            self.model, sums, None, self._duals, None, smoothing, duals if smoothing else None
        )
        coefficients, intercepts = problem.data.unpack(sums)
        if (
            self._is_certified
            and lower_bound(problem, self._duals, coefficients) < self.objective / 2
        ):
            self._duals[:], sums[:] = 0, 0  # They belong to some other problem.
        coefficients -= np.outer(intercepts, problem.centre[0])

    def _choose_metric(self, is_plain: bool) -> None:
        problem, penalty, count = self.problem, self.problem.penalty, len(self._rows)
        self._means, self._centred = problem.centre
        self._proximal: Array | None = None
        self._inverse_l2 = np.array([1 / (penalty.least_ridge or 1)])
        self._norms = problem.data.by_row.squared_norms
        is_proximal = penalty.least_ridge == 0 if is_plain else needs_proximal(problem)
        self._is_uniform = not is_proximal and penalty.is_smooth and penalty.is_uniform
        self._l1 = None if self._is_uniform else penalty.kinks
        if is_proximal:
            per_row, l2 = float(problem.moments.presence.sum()), penalty.ridge
            wanted = (
                problem.moments.entry_squares(self._means)
                * problem.typical_curvature
                * per_row
                / (count * _WELL_CONDITIONED)
            )
            quadratic = np.maximum(np.where(wanted > 0, wanted, 1.0), l2)
            quadratic = np.where(l2 > 0, l2, quadratic) if is_plain else quadratic
            self._inverse_l2, self._proximal = 1 / quadratic, quadratic - l2
        elif not self._is_uniform:
            self._inverse_l2 = 1 / penalty.ridge
        if not self._is_uniform or len(self._centred):
            scales = np.ones(problem.data.columns) if self._is_uniform else self._inverse_l2
            self._norms = problem.data.by_row.row_norms(scales, self._means)
        self._crowd: _Crowd | None = None
        crowded = _CROWDED_CONDITION / max(condition_number(problem), TINY)
        self._most_workers = int(min(crowded, count))
        typical = problem.mean(self._norms) * (self._inverse_l2[0] if self._is_uniform else 1)
        least = _LEAST_INTERCEPT_WEIGHT / problem.typical_curvature
        self._intercept_inverse_l2 = (
            max(_INTERCEPT_SHARE * typical, least) if problem.fit_intercept else 0
        )

    def _shifted(self, model: Array, sign: int) -> Array:
        """A copy with the intercepts of the centred features, or with -1, of the given ones."""
        model = model.copy()
        coefficients, intercepts = self.problem.data.unpack(model)
        intercepts += sign * (coefficients[:, self._centred] * self._means[self._centred]).sum(
            axis=1
        )
        return model

    def _follow(self, centre: Array, first: bool) -> None:
        """Add a move of the centre to the iterate, which at first holds Σ weightᵢ·aᵢ·xᵢ."""
        data = self.problem.data
        (w, b), (centre_w, centre_b) = data.unpack(self._iterate), data.unpack(centre)
        if first:
            b *= -self._intercept_inverse_l2
            w *= -self._inverse_l2[0] if self._is_uniform else -1
            self._correlations = None if self._is_uniform else w.ravel(data.order).copy()
        b += centre_b
        if self._correlations is not None and (first or self._proximal is not None):
            assert self._l1 is not None
            sums = self._correlations.reshape(w.shape, order=data.order)
            sums += 0 if self._proximal is None else self._proximal * centre_w
            w[...] = self._inverse_l2 * (sums - np.clip(sums, -self._l1, self._l1))

    def _crowd_for(self, rows: int) -> _Crowd | None:
        """How threads would share a sweep of so many rows, if that pays."""
        problem, data = self.problem, self.problem.data
        entries = max(_ENTRIES_PER_REPLICA_COLUMN * data.columns, _ENTRIES_OF_WORKER)
        each = math.ceil(entries * data.rows / max(data.stored, 1))  # Rows, between two merges.
        workers = min(_core.thread_count(), len(self._rows) // each, self._most_workers)
        if workers < 2 or rows < workers * each or problem.outputs > 1:
            return None
        if self._crowd is None or len(self._crowd.replicas) != workers:
            # The threads that move a column, given that one does.
            crowding = 1 - (workers - 1) * np.expm1(-each * problem.moments.presence)
            scales = crowding if self._is_uniform else crowding * self._inverse_l2
            room = problem.size + (0 if self._correlations is None else data.columns)
            norms = data.by_row.row_norms(scales, self._means)
            self._crowd = _Crowd(workers * each, norms, crowding, np.empty((workers, room)))
        return self._crowd

    def _sweep(self, rows: Array) -> tuple[Array, float]:
        """One step on each of these rows. Returns those that are not settled, and the gain."""
        problem, kept, gain, shift = self.problem, [], 0.0, 0.0
        _core.quick_shuffle(rows, int(self._seeds.integers(2**63)))
        size = 1 + _SLICE * problem.data.rows // max(problem.data.stored * problem.outputs, 1)
        norms, crowding, replicas = self._norms, None, None
        if crowd := self._crowd_for(len(rows)):
            size, norms, crowding, replicas = (
                math.ceil(len(rows) / max(len(rows) // crowd.rows, 1)),
                *crowd[1:],
            )
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            count, part_gain, part_shift = problem.term_by_row.ascend(
                part,
                self._duals,
                self._iterate,
                self._correlations,
                self._inverse_l2,
                self._l1,
                self._intercept_inverse_l2,
                norms,
                self._means,
                self._centred,
                self._margin,
                crowding,
                replicas,
            )
            kept.append(part[:count])
            gain, shift = gain + part_gain, max(shift, part_shift)
        self._margin = _SHRINKING_MARGIN * shift
        return np.concatenate(kept), gain

    def _are_few(self, moving: Array) -> bool:
        """Whether it pays to visit these rows alone."""
        return 0 < len(moving) < _FEW_ROWS * len(self._rows)

    def _measure(self, model: Array, moving: Array) -> float:
        """The objective. Its pass is parallel, so it also finds the rows for the next sweep.

        A row whose dual variable equals its slope would not move. Without a certificate no row is
        left out, since progress is then judged by the gain of a whole sweep.
        """
        problem, self._unsettled = self.problem, self._rows
        if not (self._are_few(moving) and self._is_certified):
            return problem.objective(model)
        objective = problem.objective(model, slopes := np.empty_like(self._duals))
        unsettled = (slopes != self._duals) & (problem.weights > 0)
        unsettled[moving] = True
        self._unsettled = np.flatnonzero(unsettled)
        return objective

    def advance(self) -> None:
        """A sweep of the unsettled rows, then about an epoch's work on those that still move."""
        problem = self.problem
        rows, gain = self._sweep(self._unsettled)
        budget, last_gain = len(self._rows), gain
        while self._are_few(rows) and budget > 0 and last_gain > _SLIGHT_SWEEP * gain:
            budget -= max(len(rows), _SWEEP_OVERHEAD)
            rows, last_gain = self._sweep(rows)

        before, model = self.objective, self._iterate
        model = self._shifted(model, -1) if len(self._centred) else model
        if (objective := self._measure(model, rows)) < self.objective:
            self.model[...], self.objective = model, objective
        unit, drift = problem.error_unit(self.objective), self._recentre(last_gain)
        if self._is_certified:
            # Without a centre, the iterate is the sum of the rows, and no pass is needed.
            is_known = self._is_uniform and not problem.fit_intercept
            known = problem.data.unpack(model)[0] / -self._inverse_l2[0] if is_known else None
            self._bound = max(self._bound, lower_bound(problem, self._duals, known))
            self.gap = max(self.objective - self._bound, 0.0)
            remaining = self.error = problem.error(self.gap, self.objective)
        else:
            remaining = (
                max(drift / _SLIGHT_GAIN, gain / _SLIGHT_GAIN, abs(objective - before)) / unit
            )
        self._errors.append(remaining)
        self.done = remaining <= self.tol or self._is_too_slow()

    def _is_too_slow(self) -> bool:
        errors = self._errors
        if len(errors) <= _RATE_WINDOW or self.tol == 0 or self.patience == math.inf:
            return False
        rate = math.log(errors[-1 - _RATE_WINDOW] / errors[-1]) / _RATE_WINDOW
        has_tried = len(errors) * _RATE_WINDOW >= self.patience
        return has_tried and math.log(errors[-1] / self.tol) > rate * self.patience

    def _recentre(self, gain: float) -> float:
        """Move the centre to the iterate, once steps gain less than that. Returns its term."""
        if not self._has_centre:
            return 0.0
        move = _core.combine(1, self._iterate, -1, self._centre)
        w, b = self.problem.data.unpack(move)
        drift = float(np.sum(b * b)) / (self._intercept_inverse_l2 or 1) / 2
        drift += 0 if self._proximal is None else float(np.sum(self._proximal * w * w)) / 2
        self._rounds_at_centre += 1
        if gain <= drift or self._rounds_at_centre >= _MOST_ROUNDS_AT_CENTRE:
            self._centre, self._rounds_at_centre = self._iterate.copy(), 0
            self._follow(move, first=False)
        return drift
