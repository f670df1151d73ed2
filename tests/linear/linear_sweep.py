"""Seeded linear problems of many shapes, scales, losses and penalties, with independent optima."""

import dataclasses
import warnings

import numpy as np
from scipy import optimize, signal, sparse, special

from downslope.linear import LinearClassifier, LinearRegressor

POWERS = {"poisson": 1, "gamma": 2, "tweedie": 1.5}
CLASSIFIERS = ["log_loss", "hinge", "squared_hinge"]
KINKED = ["hinge", "absolute_error", "quantile"]
LOSSES = [*CLASSIFIERS, "squared_error", "huber", "absolute_error", "quantile", *POWERS]
QUANTILE = 0.8


@dataclasses.dataclass
class Case:
    loss: str
    X: np.ndarray
    y: np.ndarray
    alpha: float = 0.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    factors: np.ndarray | None = None
    epsilon: float = 0.5
    form: object = np.asarray

    def __post_init__(self):
        rows, columns = self.X.shape
        self.shares = (
            np.full(rows, 1 / rows) if self.weights is None else self.weights / self.weights.sum()
        )
        self.shift = 0 if self.offset is None else self.offset
        strength = self.alpha * (np.ones(columns) if self.factors is None else self.factors)
        self.l1, self.l2 = strength * self.l1_ratio, strength * (1 - self.l1_ratio)

    def fit(self, **keywords):
        keywords |= {name: getattr(self, name) for name in ("alpha", "l1_ratio", "fit_intercept")}
        keywords |= {"penalty_factor": self.factors, "random_state": 0}
        if self.loss in CLASSIFIERS:
            model = LinearClassifier(self.loss, **keywords)
        else:
            model = LinearRegressor(self.loss, epsilon=self.epsilon, quantile=QUANTILE, **keywords)
        return model.fit(self.form(self.X), self.y, self.weights, self.offset)

    def losses_and_slopes(self, z):
        y, r = self.y, z - self.y
        if self.loss in POWERS:
            power, mean = POWERS[self.loss], np.exp(np.minimum(z, 200))
            if power == 1.5:
                value = 2 * (np.sqrt(mean) - np.sqrt(y)) ** 2 / np.sqrt(mean)
            else:
                value = special.kl_div(y, mean) if power == 1 else y / mean - np.log(y / mean) - 1
            return value, (mean - y) * mean ** (1 - power)
        gap = np.maximum(1 - y * z, 0)
        return {
            "log_loss": lambda: (np.logaddexp(0, -y * z), -y * special.expit(-y * z)),
            "hinge": lambda: (gap, None),
            "squared_hinge": lambda: (gap**2, -2 * y * gap),
            "squared_error": lambda: (r**2 / 2, r),
            "huber": lambda: (
                special.huber(self.epsilon, r),
                np.clip(r, -self.epsilon, self.epsilon),
            ),
            "absolute_error": lambda: (abs(r), None),
            "quantile": lambda: (np.maximum(-QUANTILE * r, (1 - QUANTILE) * r), None),
        }[self.loss]()

    def value(self, w, b):
        losses = self.losses_and_slopes(self.X @ w + b + self.shift)[0]
        return self.shares @ losses + self.l1 @ abs(w) + self.l2 @ w**2 / 2

    def objective(self, model):
        return self.value(np.ravel(model.coef_), model.intercept_)

    def optimum(self):
        """The objective at SciPy's solution, which it finds in standard units."""
        if self.loss in KINKED and self.l2.any():
            with warnings.catch_warnings(action="ignore"):
                return self._dual_optimum()
        means = self.X.mean(axis=0) * self.fit_intercept
        units = np.sqrt(np.mean((self.X - means) ** 2, axis=0))
        units[units == 0] = 1
        Z = (self.X - means) / units
        split = np.hstack([Z, -Z, np.full((len(Z), 1), float(self.fit_intercept))])
        solve = self._by_linear_program if self.loss in KINKED else self._by_quasi_newton
        with warnings.catch_warnings(action="ignore"):
            v = solve(split, np.append(np.tile(self.l1 / units, 2), 0), self.l2 / units**2)
        w = (v[: len(units)] - v[len(units) : -1]) / units
        return self.value(w, v[-1] * self.fit_intercept - means @ w)

    def _dual_optimum(self):
        """Under an L2 penalty alone, the dual of a kinked loss is a quadratic program in a box."""
        assert not self.l1.any()
        ends = {"hinge": (0 * self.y, self.y), "quantile": (QUANTILE - 1, QUANTILE)}
        ends = [self.shares * end for end in ends.get(self.loss, (-1, 1))]
        free, n = self.l2 == 0, len(self.y)
        scaled, target = self.X[:, ~free] / np.sqrt(self.l2[~free]), self.y - self.shift
        unpenalized = np.vstack([self.X[:, free].T, np.ones((int(self.fit_intercept), n))])

        def negative_dual(v):  # The variables are n times the multipliers, so near 1.
            image = scaled.T @ v / n
            return n * image @ image / 2 - v @ target, scaled @ image - target

        result = optimize.minimize(
            negative_dual,
            np.zeros(n),
            jac=True,
            method="SLSQP",
            bounds=optimize.Bounds(n * np.minimum(*ends), n * np.maximum(*ends)),
            constraints=[optimize.LinearConstraint(unpenalized, 0, 0)] * len(unpenalized[:1]),
            options={"ftol": 1e-12, "maxiter": 2000},
        )
        return -result.fun / n

    def _by_quasi_newton(self, split, l1, l2):
        def at(v):
            w = v[: len(l2)] - v[len(l2) : -1]
            losses, slopes = self.losses_and_slopes(split @ v + self.shift)
            gradient = (self.shares * slopes) @ split + l1 + np.concatenate([l2 * w, -l2 * w, [0]])
            return self.shares @ losses + l1 @ v + l2 @ w**2 / 2, gradient

        bounds, options = (
            [(0, None)] * (len(l1) - 1) + [(None, None)],
            {"maxiter": 2000, "maxcor": 30},
        )
        return optimize.minimize(
            at, np.zeros(len(l1)), jac=True, bounds=bounds, tol=1e-15, options=options
        ).x

    def _by_linear_program(self, split, l1, l2):
        """The residual is the difference of two slack variables."""
        assert not l2.any()
        rows, y = len(split), self.y
        above, below = {"hinge": (y < 0, y > 0), "quantile": (1 - QUANTILE, QUANTILE)}.get(
            self.loss, (1, 1)
        )
        costs = np.concatenate([l1, above * self.shares, below * self.shares])
        matrix = sparse.hstack([sparse.csr_array(split), -sparse.eye(rows), sparse.eye(rows)])
        bounds = [(0, None)] * (len(l1) - 1) + [(None, None)] + [(0, None)] * (2 * rows)
        return optimize.linprog(costs * rows, A_eq=matrix, b_eq=y - self.shift, bounds=bounds).x[
            : len(l1)
        ]


def random_case(seed, shapes=((30, 3), (200, 12), (60, 59), (60, 61), (40, 150), (400, 40))):
    rng = np.random.default_rng(seed)
    loss, (rows, columns) = LOSSES[seed % len(LOSSES)], shapes[rng.integers(len(shapes))]
    correlation = rng.choice([0, 0.6, 0.99])
    Z = signal.lfilter(
        [np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal((rows, columns))
    )
    form = rng.choice([np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_array])
    if rng.random() < 0.3:
        Z *= rng.random(Z.shape) < 0.2
    scores = Z[:, rng.integers(columns, size=4)] @ rng.standard_normal(4)
    scores /= scores.std() or 1
    X = Z * 10 ** (rng.choice([0, 1, 4]) * rng.uniform(-1, 1, columns))
    fit_intercept = rng.random() < 0.8
    if fit_intercept and rng.random() < 0.4:
        X[:, ::3] += 1000 * X[:, ::3].std(axis=0)

    size = 10 ** rng.uniform(-3, 5)
    if loss in CLASSIFIERS:
        y, size = np.where(scores + rng.logistic(size=rows) / 2 > 0.3, 1.0, -1.0), 1
    elif loss in POWERS:
        y = rng.gamma(2, np.exp(scores) / 2) if loss == "gamma" else rng.poisson(np.exp(scores))
        y, size = y * size**fit_intercept, size ** (fit_intercept * (2 - POWERS[loss]))
    else:
        y = size * (scores + rng.standard_t(4, rows) / 3 + 50 * fit_intercept)
    case = {"epsilon": size / 3, "form": form, "fit_intercept": fit_intercept}
    case["l1_ratio"] = 1 if loss in KINKED else rng.choice([0, 0.5, 1, 1])
    case["alpha"] = (1 if loss in KINKED else size) * 10 ** rng.uniform(-4, -0.5)
    if rows > 8 * columns and rng.random() < 0.3:
        case["alpha"] = 0
    if rng.random() < 0.3:
        case["weights"] = rng.integers(4, size=rows) * rng.uniform(0.1, 10, rows)
    if rng.random() < 0.3:
        case["offset"] = rng.standard_normal(rows) / 2
    if rng.random() < 0.3:
        case["factors"] = rng.uniform(0.1, 10, columns) * (np.arange(columns) >= rng.integers(3))
    return Case(loss, X, y, **case)
