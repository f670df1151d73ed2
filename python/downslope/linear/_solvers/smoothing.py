"""Lets a method for smooth losses minimize one with kinks.

The loss is replaced by its Moreau envelope about the current multipliers, which then move to the
envelope's slopes while it sharpens. That is the augmented Lagrangian method, and it ends on the
optimum of the loss itself (Li, Sun and Toh, 2018).
"""

import numpy as np

from downslope._engine.checks import Array
from downslope.linear._problem.problem import Problem

# A loss is smoothed if its curvature can exceed the typical one by this factor.
_SHARP = 10
# The multipliers move once the envelope's optimum is this near, as a share of what that changes.
_INNER_ACCURACY = 0.002
# The parameter then falls by this factor unless the error has, down to this share of its first
# value.
_SHARPENING, _LEAST_SMOOTHING = 4, 1e-9


def needs_smoothing(problem: Problem) -> bool:
    loss = problem.loss
    can_smooth = loss.has_dual_step and problem.penalty.is_convex
    return can_smooth and loss.max_curvature > _SHARP * problem.typical_curvature


class Smoothing:
    """For one output. Its `parameter` is 0 for a loss that needs none."""

    def __init__(self, problem: Problem, duals: Array | None) -> None:
        self._problem, self.parameter = problem, 0.0
        self.multipliers: Array | None = None
        if needs_smoothing(problem):
            self.parameter = 1 / problem.typical_curvature
            self.multipliers = np.zeros(problem.data.rows) if duals is None else duals
        self.error = 0.0  # The part of the duality gap that smoothing causes.
        self._proximal_term = self._last_error = 0.0

    def measure(self, loss: float, envelope: float, slopes: Array) -> None:
        """From the loss and the envelope at one point, and the envelope's slopes there."""
        self._slopes = slopes
        self._proximal_term = (
            self.parameter / 2 * self._problem.mean(np.square(slopes - self.multipliers))
        )
        self.error = loss - envelope - self._proximal_term

    def sharpen(self, remaining: float, allowed: float) -> bool:
        """Moves on if that is due. `remaining` is what the envelope may still fall."""
        if self.error <= allowed / _SHARPENING or remaining > _INNER_ACCURACY * max(
            self._proximal_term, self.error
        ):
            return False
        if self.error > self._last_error / _SHARPENING:
            self.parameter = max(
                self.parameter / _SHARPENING, _LEAST_SMOOTHING / self._problem.typical_curvature
            )
        self.multipliers, self._last_error = self._slopes, self.error
        return True
