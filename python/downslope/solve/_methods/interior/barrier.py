"""The steps of the barrier method, and the fall of its parameter μ (sections 2.1 to 2.4)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._constraints.stacked import Evaluation
from downslope.solve._methods.interior.curvature import Curvature
from downslope.solve._methods.interior.filter import Filter
from downslope.solve._methods.interior.form import PENALTY, Iterate, StandardForm
from downslope.solve._methods.interior.newton import NewtonSystem
from downslope.solve._methods.saddle_point import SaddlePoints
from downslope.solve._problem.differences import EPS64
from downslope.solve._problem.point import ROUNDING_UNITS

FIRST_MU = 0.1
_STALE_MU = 100  # μ rises again after a restoration that has needed this multiple of it.
# μ falls once the error is within this multiple of it, to this share or this power (equation 7).
_SOLVED, _MU_SHARE, _MU_POWER = 10, 0.2, 1.5
_LARGE_MULTIPLIERS = 100  # Beyond this mean, the errors are relative to it (equation 5).
# The range of the share of the way to a bound that a step may go (equation 8).
_TO_BOUNDARY = 0.99, 1 - 1e-12
_MOST_OFF_CENTRE = 1e10  # The factor between a bound's multiplier and μ / gap (equation 16).
_MOST_FIRST_MULTIPLIER = 1e3  # Larger estimates are dropped (section 3.6).
# Second-order corrections: how many, and the share of the violation that each may leave. A step
# that the filter has refused may leave as much of the error in the optimality conditions.
_MOST_CORRECTIONS, _CORRECTED = 4, 0.99
_TINY_STEP = 10 * EPS64  # Of each variable. It is taken without a search (section 3.9).
# A gap or a multiplier that Newton's step for μ = 0 reduces to this share is taken to vanish.
# The first share decides every bound. The second leaves those alone at which both may vanish.
_VANISHING = 0.5, 0.1


class Step(NamedTuple):
    variables: Array
    gaps: Array
    multipliers: Array


def _longest(values: Array, steps: Array, share: float) -> float:
    """The longest length up to 1 that uses at most this share of each positive value."""
    steepest = -float((steps / values).min(initial=0))
    return share / steepest if steepest > share else 1.0


class Barrier:
    is_stuck = False  # Whether the last step was lost in rounding.

    def __init__(
        self, form: StandardForm, matrix: SaddlePoints, start: Iterate, mu: float, memory: int
    ) -> None:
        self.form, self.iterate, self.mu = form, start, mu
        self._matrix, self._memory = matrix, memory
        self.curvature, self.filter = Curvature(form, memory), Filter(start.violation)
        self._system = NewtonSystem(form, matrix, self.curvature)
        self.multipliers = np.zeros(start.residuals.size)
        self.bound_multipliers = np.ones(start.gaps.size)
        self._linearize()

    def estimate_multipliers(self) -> None:
        found = self._system.least_squares_multipliers(self.iterate, self._dual_residuals())
        if found is not None and _core.peak(found) <= _MOST_FIRST_MULTIPLIER:
            self.multipliers = found
            self._linearize()

    def _linearize(self) -> None:
        self._gradient = self.form.gradient(self.iterate)
        self._lagrangian_gradient = self._gradient + self.form.pull(self.iterate, self.multipliers)

    def _dual_residuals(self) -> Array:
        held = self.form.by_variable(self.form.sides * self.bound_multipliers)
        return np.asarray(self._lagrangian_gradient - held)

    def use_derivatives_of(self, evaluation: Evaluation) -> None:
        """From a new evaluation at the same x."""
        self.iterate = self.form.iterate(self.iterate.variables, self.iterate.gaps, evaluation)
        self._linearize()

    def lower_mu(self, least: float, tolerance: float) -> bool:
        """Lower μ while its problem is solved. Returns whether that of the `least` one is.

        Errors in the equations that are within the `tolerance` count as none.
        """
        iterate, z = self.iterate, self.bound_multipliers
        total, count = _core.l1_norm(z), z.size + self.multipliers.size
        mean = (total + _core.l1_norm(self.multipliers)) / max(count, 1)
        error = _core.peak(self._dual_residuals()) / max(mean / _LARGE_MULTIPLIERS, 1)
        error = max(error, min(_core.peak(iterate.residuals), iterate.violation))
        products, unit = z * iterate.gaps, max(total / max(z.size, 1) / _LARGE_MULTIPLIERS, 1)
        while self.is_stuck or (
            error <= max(_SOLVED * self.mu, tolerance)
            and _core.peak(products - self.mu) <= _SOLVED * self.mu * unit
        ):
            if not self.force_mu_down(least):
                return True
        return False

    def force_mu_down(self, least: float) -> bool:
        if self.mu <= least:
            return False
        self.mu = max(min(_MU_SHARE * self.mu, self.mu**_MU_POWER), least)
        self.is_stuck = False
        self.filter.clear()
        return True

    def step(self) -> bool:
        """Returns whether it has found one."""
        return self._try_step() or (self.curvature.secants.forget() and self._try_step())

    def _try_step(self) -> bool:
        form, iterate, mu = self.form, self.iterate, self.mu
        barrier_gradient = mu * form.barrier_gradient(iterate)
        gradient = self._lagrangian_gradient + barrier_gradient
        step = self._newton_step(gradient)
        slope = _core.dot(self._gradient + barrier_gradient, step.variables) if step else 0
        self.filter.begin(iterate, mu, slope, self._noise())
        if step is None:
            return False
        if (found := self._search(step, gradient)) is None:
            return self._step_for_optimality(step)
        new, step, length = found
        self.multipliers = _core.combine(1, self.multipliers, length, step.multipliers)
        self.curvature.learn(iterate.evaluation, new.evaluation, self.multipliers)
        self._move_to(new, step.gaps)
        return True

    def _noise(self) -> float:
        """The change in the merit that rounding, or noise in the functions, may cause."""
        form, iterate = self.form, self.iterate
        terms = abs(iterate.cost) + self.mu * abs(iterate.barrier)
        noise = EPS64 * (
            ROUNDING_UNITS * terms + _core.absolute_dot(self._gradient, iterate.variables)
        )
        noise += _core.absolute_dot(self.multipliers * form.row_scales, form.constraints.noise)
        return noise + form.has_objective * form.objective_scale * iterate.evaluation.own.noise

    def _error(self) -> float:
        products = self.bound_multipliers * self.iterate.gaps - self.mu
        return (
            _core.l1_norm(self._dual_residuals()) + self.iterate.violation + _core.l1_norm(products)
        )

    def _step_for_optimality(self, step: Step) -> bool:
        """The whole step, if it lowers the error in the optimality conditions (section 3.3)."""
        before, error = (self.iterate, self.multipliers, self.bound_multipliers), self._error()
        length = _longest(self.iterate.gaps, step.gaps, self._share)
        trial = self.form.moved(self.iterate, step.variables, step.gaps, length)
        if not (trial.evaluation.is_finite and trial.evaluation.has_sparse_derivatives()):
            return False
        self.multipliers = _core.combine(1, self.multipliers, length, step.multipliers)
        self._move_to(trial, step.gaps)
        if self._error() < _CORRECTED * error:
            self.curvature.learn(before[0].evaluation, trial.evaluation, self.multipliers)
            return True
        self.iterate, self.multipliers, self.bound_multipliers = before
        self._linearize()
        return False

    def _newton_step(self, gradient: Array) -> Step | None:
        if not self._system.load(self.iterate, self.multipliers):
            return None
        curvatures = self.form.curvatures(self.iterate, self.bound_multipliers)
        found = self._system.first_step(curvatures, gradient, self.iterate.residuals)
        return found and Step(found[0], self.form.gap_steps(found[0]), found[1])

    @property
    def _share(self) -> float:
        return min(max(_TO_BOUNDARY[0], 1 - self.mu), _TO_BOUNDARY[1])

    def _move_to(self, new: Iterate, gap_steps: Array) -> None:
        z, mu = self.bound_multipliers, self.mu
        change = (mu - z * gap_steps) / self.iterate.gaps - z
        z, centre = _core.combine(1, z, _longest(z, change, self._share), change), mu / new.gaps
        z = np.minimum(np.maximum(z, centre / _MOST_OFF_CENTRE), centre * _MOST_OFF_CENTRE)
        self.iterate, self.bound_multipliers = new, z
        self._linearize()

    def _search(self, step: Step, gradient: Array) -> tuple[Iterate, Step, float] | None:
        form, start = self.form, self.iterate
        length = longest = _longest(start.gaps, step.gaps, self._share)
        size = _core.peak(step.variables / (1 + np.abs(start.variables)))
        self.is_stuck = size < _TINY_STEP
        shortest = max(self.filter.shortest_length(), _TINY_STEP / size if size else 0)
        while length == longest or length > shortest:
            trial = form.moved(start, step.variables, step.gaps, length)
            if self._is_acceptable(trial, length):
                return trial, step, length
            is_curved = length == longest and start.violation <= trial.violation < math.inf
            if is_curved and trial.violation and (found := self._correct(trial, gradient, length)):
                return found
            length /= 2
        self.is_stuck = False
        return None

    def _is_acceptable(self, trial: Iterate, length: float) -> bool:
        here = trial.evaluation
        is_better = here.is_finite if self.is_stuck else self.filter.accepts(trial, length)
        return here.own.value == -math.inf or (is_better and here.has_sparse_derivatives())

    def _correct(
        self, trial: Iterate, gradient: Array, first_length: float
    ) -> tuple[Iterate, Step, float] | None:
        """Steps that allow for the curvature of the constraints (section 2.4)."""
        form, start, residuals, length = (
            self.form,
            self.iterate,
            self.iterate.residuals,
            first_length,
        )
        for _ in range(_MOST_CORRECTIONS):
            residuals = _core.combine(length, residuals, 1, trial.residuals)
            variables, multipliers, _ = self._system.solve(gradient, residuals)
            step = Step(variables, form.gap_steps(variables), multipliers)
            length, before = _longest(start.gaps, step.gaps, self._share), trial.violation
            trial = form.moved(start, step.variables, step.gaps, length)
            if self._is_acceptable(trial, first_length):
                return trial, step, length
            if not trial.violation < _CORRECTED * before:
                break
        return None

    def for_feasibility(self, near: Iterate) -> "Barrier":
        """The method for the least violation near an iterate of this one (section 3.3)."""
        form, start = self.form.elastic(near, self.mu)
        mu = max(self.mu, _core.peak(near.residuals))
        other = Barrier(form, self._matrix, start, mu, self._memory)
        own, added = self.bound_multipliers, start.gaps[self.bound_multipliers.size :]
        other.bound_multipliers = np.append(np.minimum(own, PENALTY), mu / added)
        return other

    def resume_at(self, new: Iterate, mu: float) -> None:
        """After the restoration of feasibility, which has begun with this μ."""
        # Unlike the paper, since it has led far from where a tiny μ had the iterates.
        if (mu := min(mu, FIRST_MU)) > _STALE_MU * self.mu:
            self.mu = mu
            self.filter.clear()
        self.multipliers = np.zeros(self.multipliers.size)
        self._move_to(new, new.gaps - self.iterate.gaps)
        if _core.peak(self.bound_multipliers) > _MOST_FIRST_MULTIPLIER:
            self.bound_multipliers = np.ones(new.gaps.size)

    def stated_multipliers(self, bound_multipliers: Array | None = None) -> tuple[Array, float]:
        """The constraints', and the sum of gap times multiplier over x's bounds, both unscaled.

        An inequality gets those of its slack's bounds, which always have the right sign.
        """
        form = self.form
        z = self.bound_multipliers if bound_multipliers is None else bound_multipliers
        multipliers, is_own = self.multipliers.copy(), form.bounded < form.size
        if form.rows.size:
            multipliers[form.rows] = -form.by_variable(form.sides * z)[form.size :]
        gap = _core.dot(z * is_own, self.iterate.gaps) / form.objective_scale
        return form.unscaled(multipliers), gap

    def limits(self) -> Iterator[tuple[Evaluation, Array]]:
        """Points and stated multipliers after Newton's step for μ = 0, with exact zeros.

        The shares of a gap and of its multiplier that this step leaves add up to 1, so they show
        which one vanishes in any units (Tapia's indicators; El-Bakry, Tapia and Zhang, 1994).
        """
        form, iterate = self.form, self.iterate
        if not iterate.gaps.size or (step := self._newton_step(self._lagrangian_gradient)) is None:
            return
        left, changes = 1 + step.gaps / iterate.gaps, form.unscaled(step.multipliers)
        changes[form.rows] = 0
        for share in _VANISHING:
            end = form.on_bounds(iterate, iterate.variables + step.variables, left < share)
            if end.evaluation.is_finite and not end.evaluation.is_feasible:
                # The other variables make up for the last bit of the way to the bounds.
                correction = self._system.solve(np.zeros(end.variables.size), end.residuals)[0]
                end = form.on_bounds(iterate, end.variables + correction, left < share)
            z = np.where(1 - left <= share, 0, self.bound_multipliers * (1 - left))
            yield end.evaluation, self.stated_multipliers(z)[0] + changes

    def is_at_saddle(self) -> bool:
        if not self.curvature.is_exact or self._system.shift == 0:
            return False
        curvatures = self.form.curvatures(self.iterate, self.bound_multipliers)
        is_finite = self._system.load(self.iterate, self.multipliers)
        return is_finite and not self.curvature.operators and self._system.is_at_saddle(curvatures)
