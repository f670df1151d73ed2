"""Conjugate gradients for a linear system (Hestenes and Stiefel, 1952)."""

from typing import NamedTuple

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.solve._problem.arrays import Product


class Solution(NamedTuple):
    step: Array
    downward: Array | None  # A direction of negative curvature, if one ended the solve.
    curvature: float  # Its vᵀHv.
    was_cut_short: bool = False  # By the limit on products.


def conjugate_gradients(
    product: Product, b: Array, tolerance: float, most: int, precondition: Product = lambda v: v
) -> Solution:
    """Solve H·step = b until the residual is `tolerance`·‖b‖, or H shows that it is not convex."""
    step, residual, v = np.zeros_like(b), b, precondition(b)
    squares = _core.dot(b, v)
    goal = tolerance * tolerance * squares
    for _ in range(most):
        if squares <= goal:
            break
        image = product(v)
        if not (curvature := _core.dot(v, image)) > 0:
            return Solution(step, v if curvature < 0 else None, curvature)
        step = _core.combine(1, step, squares / curvature, v)
        residual = _core.combine(1, residual, -squares / curvature, image)
        guess = precondition(residual)
        before, squares = squares, _core.dot(residual, guess)
        v = _core.combine(1, guess, squares / before, v)
    return Solution(step, None, 0.0, squares > goal)
