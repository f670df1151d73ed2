"""Preconditioned Newton-CG, on the line search and the faces of `minimize`."""

import functools
import math

import numpy as np

from downslope import _core, solve
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.line_search import Wolfe
from downslope.linear._problem.duality import has_certificate, lower_bound
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Solver, Start, part_objectives
from downslope.linear._solvers.line import step_length
from downslope.linear._solvers.preconditioner import Preconditioner
from downslope.linear._solvers.smoothing import Smoothing

# Damping is added to the curvature, as a share of its typical value, as in Levenberg and
# Marquardt's method. It rises after a step that the line search has cut to less than the last
# number.
_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-8, 1e-14, 1e3
_DAMPING_RISE, _DAMPING_FALL, _SHORT_STEP = 8, 0.25, 0.02
# Conjugate gradients cut the residual by a forcing term, which falls with the Newton decrement
# between these limits. Tighter solves cost more passes than the iterations that they save.
_LOOSEST_FORCING, _TIGHTEST_FORCING, _MOST_PRODUCTS = 0.3, 0.03, 200
# A loose solve can miss a direction of little curvature. A verdict that rests on the decrement
# therefore needs one of these.
_CAREFUL_FORCING, _MOST_CAREFUL_PRODUCTS = 1e-4, 2000
# The objective is trusted to be within this many decrements of its optimum.
_DECREMENT_MARGIN = 100
# The gap costs a pass, so it waits for a step that gains less than this many times the tolerance.
_NEARLY_THERE = 1e4
_GAP_MARGIN = 1.5  # Or for an estimate of it within this factor, where there is one.
# Stricter than usual, since a trial costs less than a Newton iteration. On separable data a full
# step leaves 1/e of the slope, and a longer one is wanted.
_WOLFE_CURVATURE = 0.3
_SHORT_PROXIMAL_STEP = 0.5  # The same as _SHORT_STEP, for a step whose length is exact.
_PATIENCE = 5  # Iterations without progress.


class _Point(solve.Point):
    """Adds each row's slopes and curvatures, and the gradient of the data term."""

    slopes: Array
    curvatures: Array | None
    correlations: Array | None

    @lazy
    def curved_rows(self) -> Array | None:
        """Those that count in the Hessian, or None for all."""
        problem = self.problem.problem  # type: ignore[attr-defined]
        if self.curvatures is None or problem.outputs > 1:
            return None
        is_curved = (self.curvatures[:, 0] > 0) & (problem.weights > 0)
        return None if is_curved.all() else np.flatnonzero(is_curved)


class _Smooth(solve.Problem):
    def __init__(self, problem: Problem, smoothing: Smoothing, system: _core.NewtonSystem) -> None:
        self.problem, self.smoothing, self._system = problem, smoothing, system
        self.domain, penalty = solve.Domain((problem.size,), None, 0), problem.penalty
        if not penalty.is_smooth:
            factors = np.broadcast_to(penalty.kinks, penalty.shape)
            self.domain.l1, self.domain.plain = float(penalty.threshold > 0), False
            self.domain.l1_factors = problem.data.pack(factors, np.zeros(problem.outputs))
            self.domain.lower, self.domain.upper = problem.bounds

    def at(self, x: Array) -> _Point:
        problem, shape = self.problem, (self.problem.data.rows, self.problem.outputs)
        sums, slopes = np.zeros(problem.size), np.empty(shape)
        curvatures = None if problem.loss.couples_outputs else np.empty(shape)
        loss = problem.term.loss(
            x, sums, None, slopes, curvatures, self.smoothing.parameter, self.smoothing.multipliers
        )
        value = float(problem.total(loss)) + problem.penalty.ridge_value(problem.data.unpack(x)[0])
        gradient = problem.total(sums)
        # With an intercept, the gap needs those of other slopes.
        correlations = None if problem.fit_intercept else problem.data.unpack(gradient)[0].copy("K")
        self._system.regularize(x, 0, None, gradient)
        point = _Point(self, x, value, gradient)
        point.slopes, point.curvatures, point.correlations = slopes, curvatures, correlations
        return point


class _Direction(solve.Direction):
    is_scaled = True

    def __init__(self, smooth: _Smooth, preconditioner: Preconditioner) -> None:
        self._smooth, self._problem = smooth, smooth.problem
        self.preconditioner = preconditioner
        self.damping, self.decrement = _FIRST_DAMPING, math.inf
        self.is_careful = False
        self.proximal_length: float | None = None  # Of the last such step. 0 if it failed.
        self._has_converged = False  # Whether the last solve has.

    @property
    def is_reliable(self) -> bool:
        """Whether the last decrement is."""
        return self._has_converged and (self.is_careful or self.preconditioner.is_well_conditioned)

    def _prepare(self, point: _Point) -> float:
        """Returns the damping in the loss's units."""
        damping = self.damping * self._problem.typical_curvature
        self.preconditioner.prepare(point.slopes, point.curvatures, damping)
        return damping

    def choose_support(self, point: _Point) -> _Point:
        """A proximal Newton step on the blocks, which may change many signs and bounds at once.

        The step on a face cannot: among correlated features, cutting it off at zero ruins it.
        """
        if self._smooth.domain.plain or not self.preconditioner.has_blocks:
            return point
        self._prepare(point)
        move = self.preconditioner.proximal_step(point.x, point.gradient)

        @functools.lru_cache(maxsize=1)
        def at(length: float) -> _Point:
            return self._smooth.at(
                np.clip(_core.combine(1, point.x, length, move), *self._problem.bounds)
            )

        length = self.proximal_length = step_length(lambda length: at(length).value, point.value)
        if length < _SHORT_PROXIMAL_STEP:
            self.preconditioner.renew()
        return at(length) if length else point

    def propose(self, point: solve.Point, free: Array | None) -> Array | None:
        assert isinstance(point, _Point)
        problem, system, products = self._problem, self.preconditioner.system, 0
        damping = self._prepare(point)
        self.preconditioner.restrict(free)
        # Adding one vector to every class changes no probability, and the optimum has none of it.
        is_symmetric = problem.loss.couples_outputs and self._smooth.domain.plain

        def product(v: Array) -> Array:
            nonlocal products
            products, sums = products + 1, np.zeros(problem.size)
            problem.term.add_hessian_product(
                v, sums, point.curved_rows, point.slopes, point.curvatures
            )
            system.regularize(v, damping, free, image := problem.total(sums))
            return np.asarray(image)

        def precondition(residual: Array) -> Array:
            return system.solve(residual, is_symmetric)

        right = -(
            point.projected_gradient
            if free is None
            else _core.multiply(point.projected_gradient, free)
        )
        forcing = min(
            _LOOSEST_FORCING,
            max(math.sqrt(self.decrement / problem.error_unit(point.value)), _TIGHTEST_FORCING),
        )
        forcing, most = (
            (_CAREFUL_FORCING, _MOST_CAREFUL_PRODUCTS)
            if self.is_careful
            else (forcing, _MOST_PRODUCTS)
        )
        if self.preconditioner.is_inverse_at(point.slopes) and not self.is_careful:
            step = precondition(right)
        else:
            step = solve.conjugate_gradients(product, right, forcing, most, precondition).step
        self.decrement = max(_core.dot(right, step), 0)
        self._has_converged = products < most
        self.preconditioner.count_products(products)
        return step


class Newton(Solver):
    """It takes all outputs at once, so that they share each pass. A loss with kinks has one."""

    def __init__(self, problem: Problem, start: Start, tol: float, seed: int) -> None:
        super().__init__(problem, start, tol, seed)
        self._smoothing, preconditioner = (
            Smoothing(problem, start.duals),
            Preconditioner(problem, seed),
        )
        self._smooth = _Smooth(problem, self._smoothing, preconditioner.system)
        self._direction = _Direction(self._smooth, preconditioner)
        search = Wolfe(curvature=_WOLFE_CURVATURE, strong=self._smooth.domain.plain)
        self._descent = solve.Descent(self._direction, search, None, 0)
        self._point = self._smooth.at(self.model)
        self.objective = (
            problem.objective(self.model) if self._smoothing.parameter else self._point.value
        )
        self._is_certified, self._bound = has_certificate(problem), 0.0
        self._idle = 0

    def advance(self) -> None:
        problem, smooth, direction = self.problem, self._smooth, self._direction
        before, gap, decrement = self._point, self.gap, direction.decrement
        new = self._descent.step(point := direction.choose_support(before))
        point = self._point = new if isinstance(new, _Point) else point
        is_short = new is None or self._descent.last_length < _SHORT_STEP
        if direction.proximal_length is not None:
            is_short = direction.proximal_length < _SHORT_PROXIMAL_STEP
        damping = direction.damping * (_DAMPING_RISE if is_short else _DAMPING_FALL)
        direction.damping = min(max(damping, _LEAST_DAMPING), _MOST_DAMPING)

        objective, self.duals = point.value, point.slopes.ravel()
        if self._smoothing.parameter:
            objective = problem.objective(point.x)
            self._smoothing.measure(objective, point.value, self.duals)
        if objective <= self.objective + point.noise:
            self.model, self.objective = point.x, objective
        remaining = max(direction.decrement, before.value - point.value - point.noise)
        allowed = self.tol * problem.error_unit(self.objective)
        if self._is_certified:
            if not allowed or self._idle or self._may_close_the_gap(remaining, allowed):
                self._bound = max(
                    self._bound, lower_bound(problem, point.slopes, point.correlations)
                )
            self.gap = max(self.objective - self._bound, 0.0)
        has_progressed = before.value - point.value > point.noise or self.gap < gap / 2
        # A large constant may hide all progress from the values, but not from the slopes.
        has_progressed |= self._noise < direction.decrement < min(decrement / 2, point.noise)
        self._idle = 0 if has_progressed else self._idle + 1
        self._judge(remaining, allowed)
        if self._smoothing.sharpen(remaining, max(allowed, point.noise)):
            self._point, self._idle = smooth.at(point.x), 0
        self.done = self.error <= self.tol or self._idle >= _PATIENCE

    @property
    def _noise(self) -> float:
        """Of the objective, without the part that `error_unit` takes for a constant."""
        value = abs(self._point.value)
        return self._smooth.noise(min(value, self.problem.error_unit(value)))

    @property
    def may_be_singular(self) -> bool:
        return self._direction.preconditioner.may_be_singular

    def _may_close_the_gap(self, remaining: float, allowed: float) -> bool:
        """Measuring the gap takes up to a pass of its own."""
        problem, penalty = self.problem, self.problem.penalty
        if self._smoothing.parameter or not (penalty.is_smooth and penalty.least_ridge):
            return remaining <= _NEARLY_THERE * allowed
        # The gap of a ridge penalty is the squared gradient over twice its strength.
        (w, b), l2 = problem.data.unpack(self._point.gradient), problem.features[-1]
        squares = np.einsum("kj,kj->j", w, w) - problem.means * (
            2 * np.einsum("k,kj->j", b, w) - problem.means * _core.dot(b, b)
        )
        return float(np.sum(squares / l2)) <= 2 * _GAP_MARGIN * allowed

    def _judge(self, remaining: float, allowed: float) -> None:
        """By the gap. Where there is none, or rounding keeps it open, by the Newton decrement."""
        problem, direction, noise = self.problem, self._direction, self._noise
        excess = self.gap if self._is_certified else self.objective  # No loss is negative.
        if excess > max(allowed, noise) and (not self._is_certified or self._idle > 1):
            # A sharp envelope makes Newton's step short even where the slopes are out of balance.
            enough = self._smoothing.parameter * (allowed / problem.score_scale) ** 2 or math.inf
            estimate = max(_DECREMENT_MARGIN * max(remaining - noise, 0), 2 * self._smoothing.error)
            if direction.decrement <= max(enough, noise) and estimate <= max(allowed, noise):
                if direction.is_reliable:
                    excess, self.gap = estimate, math.nan
                elif not direction.is_careful:
                    direction.is_careful, direction.damping, self._idle = True, _LEAST_DAMPING, 0
        self.error = problem.error(excess, self.objective)
        if problem.is_split and self.error <= self.tol:  # The whole excess may lie in any part.
            parts = zip(problem.binary_parts, part_objectives(problem, self.model)[0], strict=True)
            self.error = max(part.error(excess, own) for part, own in parts)
