"""Sparse problems of any size, in vectorized NumPy. The benchmarks time the same ones."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse


class VanDerPol:
    """Steer Van der Pol's oscillator to rest over ten time units, with a control in [-1, 1].

    x holds the two states and the control at each of Euler's steps, one after another.
    """

    def __init__(self, size):
        self.steps = steps = size // 3
        self.h, k = 10 / steps, np.arange(steps - 1)
        a, b, u = k, steps + k, 2 * steps + k
        second = steps - 1 + k
        self._jacobian_at = (
            np.r_[k, k, k, k, second, second, second],
            np.r_[a + 1, a, b, u, b + 1, b, a],
        )
        self._hessian_at = np.r_[a, b, b], np.r_[b, a, b]
        self.lower = np.repeat([-np.inf, -np.inf, -1], steps)
        self.upper = -self.lower
        self.lower[[0, steps]] = self.upper[[0, steps]] = 0, 1
        self.lower[2 * steps :] = -0.75
        self.start = np.clip(0.0, self.lower, self.upper)

    def defects(self, x):
        a, b, u = (x[k * self.steps : (k + 1) * self.steps] for k in range(3))
        rate = (1 - b[:-1] ** 2) * a[:-1] - b[:-1] + u[:-1]
        return a[1:] - a[:-1] - self.h * rate, b[1:] - b[:-1] - self.h * a[:-1]

    def jacobian(self, x):
        (a, b, _), h, one = x.reshape(3, -1)[:, :-1], self.h, np.ones(self.steps - 1)
        entries = [one, -1 - h * (1 - b * b), h * (2 * a * b + 1), -h * one, one, -one, -h * one]
        shape = 2 * one.size, x.size
        return sparse.csr_array((np.concatenate(entries), self._jacobian_at), shape=shape)

    def hessian(self, x, multipliers):
        (a, b, _), weights = x.reshape(3, -1)[:, :-1], 2 * self.h * multipliers[: self.steps - 1]
        entries = np.concatenate([weights * b, weights * b, weights * a])
        return sparse.csr_array((entries, self._hessian_at), shape=(x.size, x.size))

    def call(self):
        """The arguments of `minimize`."""
        curvature = 2 * self.h * sparse.eye_array(self.start.size, format="csr")
        dynamics = optimize.NonlinearConstraint(
            lambda x: np.concatenate(self.defects(x)), 0, 0, self.jacobian, self.hessian
        )
        return {
            "fun": lambda x: self.h * (x @ x),
            "x0": self.start,
            "jac": lambda x: 2 * self.h * x,
            "hess": lambda x: curvature,
            "bounds": optimize.Bounds(self.lower, self.upper),
            "constraints": [dynamics],
        }


class MaximumEntropy:
    """The distribution on a grid with the most entropy among those with ten given moments."""

    def __init__(self, size):
        grid = np.linspace(-1, 1, size)
        self.matrix = np.polynomial.legendre.legvander(grid, 10).T.copy()
        truth = np.exp(-20 * (grid - 0.4) ** 2) + np.exp(-8 * (grid + 0.5) ** 2)
        self.moments, self.start = self.matrix @ truth / truth.sum(), np.full(size, 1 / size)

    def call(self):
        return {
            "fun": lambda x: x @ np.log(x),
            "x0": self.start,
            "jac": lambda x: np.log(x) + 1,
            "hess": lambda x: sparse.diags_array(1 / x),
            "bounds": optimize.Bounds(0, np.inf),
            "constraints": [optimize.LinearConstraint(self.matrix, self.moments, self.moments)],
        }


class FactorPortfolio:
    """Long positions that trade return against risk. x holds them, and then their exposures."""

    def __init__(self, size, factors=20, seed=0):
        rng, self.assets = np.random.default_rng(seed), size - factors
        is_exposed = rng.random((factors, self.assets)) < 0.25
        loadings = sparse.csr_array(0.2 * rng.standard_normal(is_exposed.shape) * is_exposed)
        self.variances = np.r_[rng.uniform(0.02, 0.2, self.assets), np.ones(factors)]
        self.returns = np.r_[rng.normal(0.05, 0.02, self.assets), np.zeros(factors)]
        blocks = [[np.ones((1, self.assets)), None], [loadings, -sparse.eye_array(factors)]]
        self.matrix, self.sides = sparse.block_array(blocks, format="csr"), np.eye(factors + 1)[0]
        self.lower = np.r_[np.zeros(self.assets), np.full(factors, -np.inf)]
        self.start = np.r_[np.full(self.assets, 1 / self.assets), np.zeros(factors)]

    def call(self):
        curvature = sparse.diags_array(10 * self.variances, format="csr")
        return {
            "fun": lambda x: 5 * (self.variances * x) @ x - self.returns @ x,
            "x0": self.start,
            "jac": lambda x: 10 * self.variances * x - self.returns,
            "hess": lambda x: curvature,
            "bounds": optimize.Bounds(self.lower, np.inf),
            "constraints": [optimize.LinearConstraint(self.matrix, self.sides, self.sides)],
        }


class BundleAdjustment:
    """Cameras and points from noisy pictures of the points. Each point is in four of them.

    A camera has three small angles and a position. Moving, turning or scaling the whole scene
    changes no picture, so the Jacobian has not full rank.
    """

    def __init__(self, size, seed=0):
        rng = np.random.default_rng(seed)
        self.cameras = max(size // 100, 5)
        points = size // 3 - 2 * self.cameras
        first, gaps = (
            rng.integers(self.cameras, size=points),
            1 + rng.integers(max(self.cameras // 4, 1), size=(points, 4)),
        )
        self._camera = ((first[:, None] + gaps.cumsum(axis=1)) % self.cameras).ravel()
        self._point = np.repeat(np.arange(points), 4)
        poses = rng.standard_normal((self.cameras, 6)) * [0.1, 0.1, 0.1, 2, 2, 0.5] + [
            0,
            0,
            0,
            0,
            0,
            8,
        ]
        truth = np.r_[poses.ravel(), rng.standard_normal(3 * points)]
        self._seen = 0
        self._seen = self.residuals(truth) + 1e-3 * rng.standard_normal(8 * points)
        self.start = truth + 0.02 * rng.standard_normal(truth.size)
        own = [
            6 * self._camera[:, None] + np.arange(6),
            6 * self.cameras + 3 * self._point[:, None] + np.arange(3),
        ]
        self._columns = np.repeat(np.hstack(own), 2, axis=0).ravel()
        self.pattern = self._matrix(np.ones(self._columns.size))

    def _matrix(self, entries):
        starts = np.arange(0, entries.size + 1, 9)
        return sparse.csr_array(
            (entries, self._columns, starts), (starts.size - 1, self.start.size)
        )

    def _view(self, x):
        poses = x[: 6 * self.cameras].reshape(-1, 6)[self._camera]
        points = x[6 * self.cameras :].reshape(-1, 3)[self._point]
        return poses, points, points + np.cross(poses[:, :3], points) + poses[:, 3:]

    def residuals(self, x):
        *_, seen = self._view(x)
        return (seen[:, :2] / seen[:, 2:]).ravel() - self._seen

    def jacobian(self, x):
        poses, points, seen = self._view(x)
        slopes = np.zeros((len(seen), 2, 3))
        slopes[:, 0, 0] = slopes[:, 1, 1] = 1 / seen[:, 2]
        slopes[:, :, 2] = -seen[:, :2] / seen[:, 2:] ** 2
        by_point = slopes + np.cross(slopes, poses[:, None, :3])
        entries = np.concatenate([np.cross(points[:, None], slopes), slopes, by_point], axis=2)
        return self._matrix(entries.ravel())


class Fit(NamedTuple):
    residuals: object
    jacobian: object
    start: np.ndarray


def bratu(size):
    """-u'' = exp(u) with zero ends, by differences. The condition number is about size²."""
    second = sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    h = 1 / (size + 1)
    return Fit(
        lambda u: second @ u / h**2 - np.exp(u),
        lambda u: second / h**2 - sparse.diags_array(np.exp(u)),
        np.zeros(size),
    )
