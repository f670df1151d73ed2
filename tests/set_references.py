"""Every kind of set, and an independent solver for quadratic problems over it."""

import numpy as np
import pytest
import scipy.optimize

from downslope import sets

SETS = {
    "non-negative": lambda n: sets.NonNegative(),
    "box": lambda n: sets.Box(-0.3, 0.2),
    "box of arrays": lambda n: sets.Box(np.linspace(-1, 0, n), np.linspace(0, 0.5, n)),
    "l2 ball": lambda n: sets.L2Ball(0.7),
    "l1 ball": lambda n: sets.L1Ball(1.5),
    "simplex": lambda n: sets.Simplex(2),
    "halfspace": lambda n: sets.Halfspace(np.cos(np.arange(n)), -0.5),
    "hyperplane": lambda n: sets.Hyperplane(np.cos(np.arange(n)), 0.5),
}
every_set = pytest.mark.parametrize("name", SETS)


def solve_with_scipy(region, target, hessian=None, l1=0.0):
    """Minimize ½(w - target)ᵀH(w - target) + l1·‖w‖₁ by SLSQP, with w = u - v and u, v ≥ 0."""
    n = len(target)
    target = np.asarray(target, np.float64)
    hessian = np.eye(n) if hessian is None else hessian
    split = np.hstack([np.eye(n), -np.eye(n)])
    linear = scipy.optimize.LinearConstraint

    def objective(z):
        pull = hessian @ (split @ z - target)
        return pull @ (split @ z - target) / 2 + l1 * z.sum(), pull @ split + l1

    match region:
        case None:
            constraints = []
        case sets.Box():
            constraints = [linear(split, region.lower, region.upper)]
        case sets.L2Ball():
            constraints = [
                {
                    "type": "ineq",
                    "fun": lambda z: region.radius**2 - np.sum((split @ z) ** 2),
                    "jac": lambda z: -2 * (split @ z) @ split,
                }
            ]
        case sets.L1Ball():
            constraints = [linear(np.ones(2 * n), ub=region.radius)]
        case sets.Simplex():
            constraints = [linear(split, 0), linear(split.sum(0), region.total, region.total)]
        case sets.Halfspace():
            constraints = [linear(region.a @ split, ub=region.b)]
        case sets.Hyperplane():
            constraints = [linear(region.a @ split, region.b, region.b)]
    result = scipy.optimize.minimize(
        objective,
        np.zeros(2 * n),
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * (2 * n),
        constraints=constraints,
        options={"ftol": 1e-15, "maxiter": 300},
    )
    return split @ result.x
