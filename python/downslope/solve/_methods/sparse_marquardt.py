"""Levenberg-Marquardt's steps for a Jacobian that is sparse, or only an operator.

Conjugate gradients solve (JᵀJ + λ·D²)·v = -g roughly (Wright and Holt, 1985), and λ follows the
gain of each step (Nielsen, 1999). Their preconditioner is block diagonal, until they prove slow.
From then on it is a sparse factorization, whose cost depends on the pattern and may be far higher.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.conjugate_gradients import Solution, conjugate_gradients
from downslope.solve._methods.saddle_point import SparseSaddlePoint
from downslope.solve._problem.arrays import Product, dense
from downslope.solve._problem.point import Point
from downslope.solve._problem.residuals import ResidualPoint, Residuals
from downslope.solve._problem.sparsity import sparse_rows

_FIRST_DAMPING = 1e-3  # Marquardt's, for columns of unit length.
_SCALING_DECAY, _SUFFICIENT_GAIN = 0.5, 1e-4  # As in cpp/solve/marquardt.cpp.
# The damping falls to at least the first share after a step that the model has foreseen exactly,
# and to at most the second after one that has gained more than it promised.
_FASTEST_FALL, _FALL_IF_BETTER = 1e-2, 1 / 3
# A solve leaves the share of the gradient by which the last step's gain missed the model's, within
# this range.
_FORCING = 1e-3, 0.1
# Rows of a large weight may make up nearly all of the gradient, and hide the rest from such a
# solve. One that may end the run goes on until the gradient, for columns of unit length, is this
# share of the residuals. That is enough for weights that differ by a factor of 10⁶.
_LAST_COSINE = 1e-9
_AS_GOOD = 2  # In place of that solve, a damped step may leave this multiple of as much.
# A solve may take as many products as a factorization is expected to cost, within this range. A
# banded matrix is ordered and factorized in the time of some dozens.
_FEWEST_PRODUCTS, _MOST_PRODUCTS = 200, 5000
# A product's time for each entry, in operations within the envelope. That bounds the factorization
# from far above, and those operations are the faster.
_OPERATIONS_PER_ENTRY = 20
# Without pivoting, the factorization keeps a few digits at this damping. If it does not, the
# damping grows by the second number.
_LEAST_FACTORIZED, _STIFFENING = 1e-13, 100
# An operator can be factorized only as a matrix, which takes about a second at so many entries.
_MOST_OPERATOR_ENTRIES = 10**6
_HELD = 1e30  # The damping that keeps a variable in place.
# A step that crosses bounds is projected on them, and halved at most so often until the model
# falls. The variables that are then free are solved for again (Moré and Toraldo, 1991), at most so
# often, until a projection keeps this share of its step's gain.
_MOST_HALVINGS, _MOST_BOUND_ROUNDS, _KEPT_GAIN = 30, 10, 0.9
_MOST_FAILURES = 12  # The damping has then grown by a factor of 2^78.


class SparseMarquardt:
    def __init__(self, problem: Residuals) -> None:
        self._problem, self._bounds = problem, problem.domain.box()
        self._matrix: SparseSaddlePoint | None = None
        self._most_products = 0  # Until the factorization's cost has been estimated.
        self.restart()

    def restart(self) -> None:
        """Forgets the damping, and the earlier columns' lengths, which may have been of noise."""
        self._remembered = np.zeros(self._problem.domain.size)
        self._damping, self._forcing = _FIRST_DAMPING, _FORCING[1]
        self._proposal: Array | None = None  # Over the free variables, whatever their bounds.

    def shorten(self) -> None:
        self._damping, self._proposal = self._damping / _FASTEST_FALL**2, None
        self._may_go_undamped = False

    def linearize(self, point: ResidualPoint) -> bool:
        """False if anything is not finite."""
        self._point, self._least_damping = point, self._problem.gradient_accuracy**2
        self._weights = None if point.weights is None else point.weights.roots() ** 2
        residuals = point.slopes if self._weights is None else point.slopes / np.sqrt(self._weights)
        self._residual_norm = _core.distance(residuals)
        self._blocks = point.products.normal_blocks(self._weights)
        self._squares = squares = self._blocks.diagonal()
        if not math.isfinite(_core.peak(squares) + point.gradient_norm):
            return False
        if (scales := self._problem.scales) is not None and self._problem.scales_are_known:
            squares = _core.peak(squares * scales * scales) / scales / scales
        self._remembered = np.maximum(_SCALING_DECAY**2 * self._remembered, squares)
        self._units = np.where(self._remembered > 0, self._remembered, 1)  # They are D².
        self._is_free = ~point.is_held & (self._bounds[0] < self._bounds[1])
        self._newton: Solution | None = None
        self._proposal, self._is_loaded, self._may_go_undamped = None, False, True
        return True

    @property
    def was_cut_short(self) -> bool:
        return self._newton is not None and self._newton.was_cut_short

    def outlook(self) -> tuple[float, Array, float]:
        """As that of `_core.Marquardt`, but of a damped step until `sharpen` has been called."""
        point, newton = self._point, self._newton
        lengths = np.sqrt(np.where(self._squares > 0, self._squares, 1))
        cosine = _core.peak(point.projected_gradient / lengths) / (self._residual_norm or 1)
        if self.was_cut_short:  # So nothing is known of what is left.
            return abs(point.value), np.full(point.x.size, math.inf), cosine
        step = self._damped_step() if newton is None else newton.step
        return self._gain(step), step, cosine

    def sharpen(self) -> Array:
        if self._newton is not None:
            return self._newton.step
        point, roots = self._point, self._is_free / np.sqrt(self._units)
        length = _core.distance(point.gradient * roots)
        forcing = min(_LAST_COSINE * self._residual_norm / (length or 1), _FORCING[0])
        if self._proposal is not None and self._matrix is None:
            # By the end of a run, the damping has often ceased to matter.
            left = point.gradient + point.products.normal_times(self._proposal, self._weights)
            if _core.distance(left * roots) <= _AS_GOOD * forcing * length:
                self._newton = Solution(self._proposal, None, 0.0)
                return self._proposal
        self._newton = self._solve(point.gradient, self._is_free, self._least_damping, forcing)
        return self._newton.step

    def _damped_step(self) -> Array:
        if self._proposal is None:
            settings = self._damping, self._forcing
            self._proposal = self._solve(self._point.gradient, self._is_free, *settings).step
        return self._proposal

    def step(self, evaluate: Callable[[Array], Point], least_gain: float) -> Point | None:
        point, growth = self._point, 2.0
        for failures in range(_MOST_FAILURES):
            step, damping = self._damped_step(), self._damping
            self._proposal = None
            is_held_back = self._newton is not None or not self._gain(step) > least_gain
            # The damping may be all that keeps the step short.
            if failures == 0 and is_held_back and self._may_go_undamped:
                step, damping = self.sharpen(), self._least_damping
                self._damping *= _FASTEST_FALL
            end, promised = self._within_bounds(step, damping)
            if promised > least_gain:
                new = evaluate(end)
                if (gain := (point.value - new.value) / promised) > _SUFFICIENT_GAIN:
                    self._adapt(gain)
                    return new
            elif not self._gain(step) > least_gain:
                break
            # The damping may have fallen far below the curvature along the step, and so do nothing.
            curvature = -_core.dot(point.gradient, step) / (
                _core.dot(step, self._units * step) or 1
            )
            self._damping = growth * max(self._damping, curvature / 2 if failures == 0 else 0)
            growth *= 2
        self.restart()
        return None

    def _adapt(self, gain: float) -> None:
        factor = 1 - (2 * min(gain, 2) - 1) ** 3
        factor = max(min(-factor, _FALL_IF_BETTER) if gain > 1 else factor, _FASTEST_FALL)
        self._damping = max(self._damping * factor, self._least_damping)
        self._forcing = min(max(abs(1 - gain), _FORCING[0]), _FORCING[1])

    def _within_bounds(self, step: Array, damping: float) -> tuple[Array, float]:
        """The end of a step that begins as this one, and the gain that the model promises there."""
        point, (lower, upper), nearest = self._point, self._bounds, self._problem.domain.nearest
        end, gain = point.x, 0.0
        for _ in range(_MOST_BOUND_ROUNDS):
            start, earlier, whole = end, gain, self._gain(end + step - point.x, damping)
            for halvings in range(_MOST_HALVINGS):
                trial = nearest(start + step / 2**halvings)
                if (found := self._gain(trial - point.x, damping)) > earlier:
                    end, gain = trial, found
                    break
            if end is start or gain - earlier >= _KEPT_GAIN * (whole - earlier):
                break
            moved = end - point.x
            slopes = point.gradient + point.products.normal_times(moved, self._weights)
            slopes += damping * self._units * moved
            step = self._solve(slopes, (lower < end) & (end < upper), damping, self._forcing).step
        return end, self._gain(end - point.x)

    def _gain(self, step: Array, damping: float = 0.0) -> float:
        image = self._point.products.times(step)
        square = _core.dot(image, image if self._weights is None else image * self._weights)
        square += damping and damping * _core.dot(step, self._units * step)
        return -_core.dot(self._point.gradient, step) - square / 2

    def _solve(self, gradient: Array, is_free: Array, damping: float, forcing: float) -> Solution:
        products, weights, diagonal = self._point.products, self._weights, damping * self._units
        mask = None if is_free.all() else is_free.astype(np.float64)

        def product(v: Array) -> Array:
            image = products.normal_times(v, weights)
            image += diagonal * v
            return image if mask is None else image * mask

        right_side = -gradient if mask is None else -gradient * mask
        if self._matrix is None:
            self._blocks.factorize(np.where(is_free, damping, _HELD) * self._units)
            solve = functools.partial(conjugate_gradients, product, right_side, forcing)
            if (found := self._solve_under_blocks(solve, mask)) is not None:
                return found
        # Under this preconditioner, no row outweighs the others.
        settings = max(forcing, _FORCING[0]), _FEWEST_PRODUCTS, self._factorized(is_free, damping)
        return conjugate_gradients(product, right_side, *settings)

    def _solve_under_blocks(
        self, solve: Callable[[int, Product], Solution], mask: Array | None
    ) -> Solution | None:
        """With the block-diagonal preconditioner. None if a factorization should take over."""
        products, size = self._point.products, self._point.x.size

        def scaled(v: Array) -> Array:
            return self._blocks.solve(v) if mask is None else self._blocks.solve(v) * mask

        if isinstance(products, _core.SparseRows):
            found = solve(self._most_products or _FEWEST_PRODUCTS, scaled)
            if found.was_cut_short and not self._most_products:
                self._most_products = _cost_in_products(products, size)
                if self._most_products > _FEWEST_PRODUCTS:
                    found = solve(self._most_products, scaled)
        else:
            found = solve(_MOST_PRODUCTS, scaled)
            if max(self._point.jacobian.shape) * size > _MOST_OPERATOR_ENTRIES:
                return found
        return None if found.was_cut_short else found

    def _factorized(self, is_free: Array, damping: float) -> Product:
        """Solves with [[λ·D², Jᵀ], [J, -I]], in which a dense row of J does no harm."""
        point, size = self._point, self._point.x.size
        count = point.residuals.size
        matrix = self._matrix = self._matrix or SparseSaddlePoint(np.ones(size + count), size)
        if not self._is_loaded:
            if not isinstance(rows := point.products, _core.SparseRows):
                rows = sparse_rows("the Jacobian", dense(point.jacobian))
            self._is_loaded = matrix.load({}, {0: rows})
        below = np.full(count, -1.0) if self._weights is None else -1 / self._weights
        damping, zeros = max(damping, _LEAST_FACTORIZED), np.zeros(count)
        while not matrix.factorize(
            np.append(np.where(is_free, damping, _HELD) * self._units, below)
        ):
            if (damping := damping * _STIFFENING) > 1:
                return lambda v: v / self._units
        return lambda v: matrix.solve(np.concatenate([v, zeros]))[:size] * is_free


def _cost_in_products(jacobian: _core.SparseRows, size: int) -> int:
    """From the envelope in Cuthill and McKee's order, since QDLDL gives no count beforehand."""
    from scipy.sparse import csgraph, csr_array

    rows, columns = jacobian.coordinates()
    rows += size
    ends, order = (np.append(rows, columns), np.append(columns, rows)), rows[-1] + 1
    graph = csr_array((np.ones(2 * rows.size, bool), ends), shape=(order, order))
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    earliest = places.copy()
    np.minimum.at(earliest, ends[0], places[ends[1]])
    operations = np.square(places - earliest, dtype=np.float64).sum()
    count = operations / _OPERATIONS_PER_ENTRY / rows.size
    return int(min(max(count, _FEWEST_PRODUCTS), _MOST_PRODUCTS))
