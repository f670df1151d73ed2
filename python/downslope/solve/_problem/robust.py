"""Robust losses, by SciPy's definitions: the cost is ½·Σ C²·ρ(r² / C²)."""

from typing import Any, NamedTuple

import numpy as np

from downslope._engine.checks import Array, choice, number, real_array
from downslope.solve._problem.differences import EPS64

# The curvature that the steps assume is at least this share of ρ'. With all of it, they would be
# those of iteratively reweighted least squares, which are safe but slow.
_LEAST_CURVATURE = 0.1


def _soft_l1(z: Array) -> tuple[Array, ...]:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, -0.5 / root / (1 + z)


def _huber(z: Array) -> tuple[Array, ...]:
    root = np.sqrt(np.maximum(z, 1))
    return np.where(z <= 1, z, 2 * root - 1), 1 / root, np.where(z <= 1, 0, -0.5 / root**3)


def _cauchy(z: Array) -> tuple[Array, ...]:
    return np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2


def _arctan(z: Array) -> tuple[Array, ...]:
    return np.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2


LOSSES = {
    "linear": None,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}


class Weights(NamedTuple):
    cost: float
    slopes: Array  # Of the cost in each residual.
    first: Array  # ρ'.
    curvatures: Array  # Of the cost in each residual (Triggs et al., 2000). They may be negative.

    def roots(self, least_share: float = _LEAST_CURVATURE) -> Array:
        """Of the curvatures, once those have been made positive."""
        floor = np.maximum(least_share * self.first, EPS64)
        return np.asarray(np.sqrt(np.maximum(self.curvatures, floor)))


class RobustLoss:
    def __init__(self, rho: Any, scale: float) -> None:
        self._rho, self._scale = rho, scale

    def __call__(self, residuals: Array) -> Weights:
        z = np.square(residuals / self._scale)
        rho = real_array("the result of loss", self._rho(z)).astype(np.float64, copy=False)
        if rho.shape != (3, z.size):
            raise ValueError(
                f"loss must return ρ and two derivatives, of shape {(3, z.size)}, not {rho.shape}"
            )
        # A loss that levels off would hide a residual that has overflowed.
        cost = self._scale**2 * float(rho[0].sum()) / 2 if np.isfinite(residuals).all() else np.inf
        return Weights(cost, rho[1] * residuals, rho[1], rho[1] + 2 * rho[2] * z)


def robust_loss(loss: Any, f_scale: Any) -> RobustLoss | None:
    """None for plain squares."""
    rho = loss if callable(loss) else LOSSES[choice("loss", loss, LOSSES)]
    return None if rho is None else RobustLoss(rho, number("f_scale", f_scale, above=0))
