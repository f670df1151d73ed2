"""Newton's equations for the barrier problem, with the correction of their inertia (section 3.1).

The extra variables are eliminated, which leaves a diagonal below the Jacobian. The factorization
does not pivot, so it is that of a slightly regularized matrix, and GMRES removes the difference.
A Hessian that is only an operator has a diagonal in its place there.
"""

import functools
import math

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._methods.interior.curvature import Curvature
from downslope.solve._methods.interior.form import Iterate, StandardForm
from downslope.solve._methods.saddle_point import SaddlePoints

# A pivot of this size costs the others about as many digits as it changes the matrix by.
_REGULARIZATION = 1e-9
# That of the Hessian is multiplied by one of these, and that of the constraints divided. Which one
# suits depends on which of the two is the nearer to singular, so they are tried in turn.
_BALANCES = 1.0, 1e3, 1e-3
# The multiple of the identity that is added to the Hessian: its first value and its range, how it
# falls from one iteration to the next, and how it grows at first and later.
_FIRST_SHIFT, _LEAST_SHIFT, _MOST_SHIFT = 1e-4, 1e-20, 1e20
_SHIFT_FALL, _FIRST_GROWTH, _GROWTH = 1 / 3, 100, 8
# A solve aims at the first relative residual. Beyond the second, the matrix counts as singular.
# Once every remedy has been applied, the third will do, and the line search judges the step.
_AIMED_RESIDUAL, _USABLE_RESIDUAL, _LAST_RESORT = 1e-9, 1e-5, 0.1
# Plain refinement goes on while each pass reduces the residual to this share. GMRES then gets one
# cycle of this length.
_GOOD_PASS, _GMRES_STEPS = 1e-2, 20
# With a diagonal in place of operators, it has the real work: so many steps in so many cycles, for
# this relative residual.
_GMRES_FOR_OPERATORS, _AIM_FOR_OPERATORS = (60, 10), 1e-6


def _regularization(counts: tuple[int, int], balance: float) -> tuple[Array, Array]:
    """For each variable and each constraint: the unit of its diagonal, and what is added to it."""
    units = np.repeat([balance, -1 / balance], counts)
    return np.abs(units), _REGULARIZATION * units


class NewtonSystem:
    shift = math.nan  # That of the last step. Only zero shows that the Hessian was convex.

    def __init__(self, form: StandardForm, matrices: SaddlePoints, curvature: Curvature) -> None:
        self._form, self._matrices, self._curvature = form, matrices, curvature
        self._last_shift = 0.0
        self._balance, counts = _BALANCES[0], (form.size, form.row_scales.size)
        self._regularization = functools.lru_cache(1)(functools.partial(_regularization, counts))

    def load(self, iterate: Iterate, multipliers: Array) -> bool:
        here = iterate.evaluation
        jacobians = {rows.start: matrix for rows, matrix in here.sparse_pieces}
        hessians = self._curvature.matrices(here, multipliers)
        self._matrix = self._matrices.suited_to(hessians, jacobians)
        self._stand_in = self._curvature.operators_diagonal() if self._curvature.operators else None
        return self._matrix.load(hessians, jacobians)

    def least_squares_multipliers(self, iterate: Iterate, gradient: Array) -> Array | None:
        """Those that cancel most of the gradient (equation 36)."""
        count = iterate.residuals.size
        # The Hessians are loaded for their pattern, which saves a second ordering.
        if not (count and self.load(iterate, np.ones(count))):
            return None
        self._matrix.clear_hessian()
        self._stand_in = None
        if not self.factorize(np.ones(gradient.size), has_model=False):
            return None
        return self.solve(gradient, np.zeros(count))[1]

    def first_step(
        self, curvatures: Array, gradient: Array, residuals: Array
    ) -> tuple[Array, Array] | None:
        """Factorize what has been loaded, shifted as far as a step downhill needs, and solve."""
        self.shift = 0.0
        while self.shift <= _MOST_SHIFT:
            if found := self._step_if_convex(curvatures + self.shift, gradient, residuals):
                self._last_shift = self.shift or self._last_shift
                return found
            if self.shift:
                self.shift *= _GROWTH if self._last_shift else _FIRST_GROWTH
            elif self._last_shift:
                # The multipliers, and so the Hessian, may have fallen by far more than that. Its
                # largest entry would make a diagonal one singular.
                enough = max(2 * self._matrix.hessian_peak, _FIRST_SHIFT)
                self.shift = max(min(_SHIFT_FALL * self._last_shift, enough), _LEAST_SHIFT)
            else:
                self.shift = _FIRST_SHIFT
        return None

    def _step_if_convex(
        self, curvatures: Array, gradient: Array, residuals: Array
    ) -> tuple[Array, Array] | None:
        if self._stand_in is not None:
            return self._step_if_curved_upwards(curvatures, gradient, residuals)
        first = self._balance
        for self._balance in sorted(_BALANCES, key=first.__ne__):
            if self.factorize(curvatures):
                step, multipliers, error = self.solve(gradient, residuals)
                if error <= _USABLE_RESIDUAL:
                    return step, multipliers
            elif self._balance == first:
                return None
        # The constraints may be dependent, so their regularization stays in the equations.
        self._balance = first
        self.factorize(curvatures)
        self._diagonal[self._form.size :] -= _REGULARIZATION / first
        step, multipliers, error = self.solve(gradient, residuals)
        is_usable = error <= (_LAST_RESORT if self.shift else _USABLE_RESIDUAL)
        return (step, multipliers) if is_usable else None

    def _step_if_curved_upwards(
        self, curvatures: Array, gradient: Array, residuals: Array
    ) -> tuple[Array, Array] | None:
        """Operators have no inertia to read, so the step is tested (Chiang and Zavala, 2016)."""
        if not self.factorize(curvatures):
            return None
        size = self._form.size
        step, multipliers, error = self.solve(gradient, residuals)
        image = self._times(np.concatenate([step[:size], np.zeros(multipliers.size)]))
        curvature = _core.dot(step[:size], image[:size]) + step[size:] ** 2 @ curvatures[size:]
        return (step, multipliers) if error <= _LAST_RESORT and curvature >= 0 else None

    def is_at_saddle(self, curvatures: Array) -> bool:
        """Whether the Hessian that has been loaded curves clearly downwards on the constraints."""
        return not self.factorize(curvatures + _FIRST_SHIFT)

    def factorize(self, curvatures: Array, has_model: bool = True) -> bool:
        """Returns whether the inertia is that of a minimum."""
        form, matrix, size = self._form, self._matrix, self._form.size
        self._compliances = 1 / curvatures[size:]
        own = curvatures[:size] + self._curvature.secants.diagonal * has_model
        diagonal = np.concatenate([own, -form.by_row(self._compliances)])
        units, regularization = self._regularization(self._balance)
        if self._stand_in is not None:
            regularization = regularization + np.pad(self._stand_in, (0, diagonal.size - size))
        if not matrix.factorize(diagonal + regularization):
            return False
        self._diagonal = matrix.diagonal - regularization
        self._weights = 1 / np.sqrt(np.maximum(np.abs(matrix.diagonal), units))
        self._low_rank = self._curvature.secants.low_rank() if has_model else None
        if self._low_rank is not None:  # By the formula of Sherman, Morrison and Woodbury.
            rows, middle = self._low_rank
            self._images = matrix.solve(np.pad(rows, ((0, 0), (0, diagonal.size - size))))
            try:
                self._inverses = np.linalg.inv([middle, middle - self._images[:, :size] @ rows.T])
            except np.linalg.LinAlgError:
                return self._curvature.secants.forget() and self.factorize(curvatures)
        return True

    def solve(self, gradient: Array, residuals: Array) -> tuple[Array, Array, float]:
        """The steps of the variables and of the multipliers, and the solve's relative residual."""
        form, size = self._form, self._form.size
        extra = gradient[size:] * self._compliances
        right_side = np.concatenate([-gradient[:size], form.by_row(form.signs * extra) - residuals])
        solution, error = self._refined(right_side)
        multipliers = solution[size:]
        extra += form.signs * multipliers[form.rows] * self._compliances
        return np.concatenate([solution[:size], -extra]), multipliers, error

    def _times(self, vector: Array) -> Array:
        image = self._matrix.times_off_diagonal(vector) + self._diagonal * vector
        if self._low_rank is not None:
            rows, size = self._low_rank.rows, self._form.size
            image[:size] -= self._inverses[0] @ (rows @ vector[:size]) @ rows
        if self._stand_in is not None:
            image[: self._form.size] += self._curvature.operators_times(vector[: self._form.size])
        return np.asarray(image)

    def _solve_roughly(self, right_side: Array) -> Array:
        solution = self._matrix.solve(right_side)
        if self._low_rank is not None:
            along = self._low_rank.rows @ solution[: self._form.size]
            solution += self._inverses[1] @ along @ self._images
        return solution

    def _refined(self, right_side: Array) -> tuple[Array, float]:
        weights, solution, residual = self._weights, np.zeros(right_side.size), right_side
        unit, error = _core.distance(weights * right_side), 1.0
        if not 0 < unit < math.inf:
            return solution, unit

        def corrected(correction: Array) -> tuple[Array, Array, float]:
            better = solution + self._solve_roughly(correction)
            left = right_side - self._times(better)
            return better, left, _core.distance(weights * left) / unit

        aim = _AIMED_RESIDUAL if self._stand_in is None else _AIM_FOR_OPERATORS
        while error > aim:
            before, found = error, corrected(residual)
            # The first pass always counts, since it meets the constraints' equations.
            if found[2] < error or residual is right_side:
                solution, residual, error = found
            if not error < _GOOD_PASS * before:
                break
        if error > aim:
            found = corrected(self._gmres(residual, aim / error))
            if found[2] < error:
                solution, residual, error = found
        return solution, error

    def _gmres(self, residual: Array, share: float) -> Array:
        """The right side for which a rough solve leaves this share of the residual."""
        from scipy.sparse.linalg import LinearOperator, gmres

        weights = self._weights
        operator = LinearOperator(
            (weights.size, weights.size),
            lambda v: weights * self._times(self._solve_roughly(v / weights)),
            dtype=np.float64,
        )
        steps, cycles = (_GMRES_STEPS, 1) if self._stand_in is None else _GMRES_FOR_OPERATORS
        found, _ = gmres(operator, weights * residual, rtol=share, restart=steps, maxiter=cycles)
        return np.asarray(found / weights)
