"""The objectives of the linear models in NumPy, and their optima from independent solvers."""

import functools

import numpy as np
from scipy import optimize, sparse, special
from sklearn.linear_model import ElasticNet, LogisticRegression, Ridge
from sklearn.svm import SVC, LinearSVC

from downslope.linear import LinearClassifier, LinearRegressor

CLASSIFIERS = ["log_loss", "hinge", "squared_hinge"]
REGRESSORS = ["squared_error", "absolute_error", "huber", "epsilon_insensitive", "quantile"]
SMOOTH = ["log_loss", "squared_hinge", "squared_error", "huber"]
RULES = ["sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam"]
EPSILON, QUANTILE = 0.3, 0.8

_rng = np.random.default_rng(0)
X = _rng.standard_normal((300, 12)) * (_rng.random((300, 12)) < 0.5)
X[:, 0], X[7] = _rng.random(300) + 0.5, 0
TARGETS = X @ (_rng.standard_normal(12) * (np.arange(12) % 3 > 0)) + 1 + _rng.standard_normal(300)
SIGNS = np.where(np.quantile(TARGETS, 0.35) < TARGETS, 1, -1)
CLASSES = (X @ _rng.standard_normal((12, 4)) + _rng.gumbel(size=(300, 4))).argmax(axis=1)


def targets(loss):
    return SIGNS if loss in CLASSIFIERS else TARGETS


def estimator(loss, **keywords):
    if loss in CLASSIFIERS:
        return LinearClassifier(loss, random_state=0, **keywords)
    return LinearRegressor(loss, epsilon=EPSILON, quantile=QUANTILE, random_state=0, **keywords)


def mean_loss(loss, y, scores):
    if scores.shape[1] > 1 and loss == "log_loss":
        return -special.log_softmax(scores, axis=1)[np.arange(len(y)), y].mean()
    y = y[:, None] if scores.shape[1] == 1 else np.where(y[:, None] == np.unique(y), 1, -1)
    r, gap = scores - y, np.maximum(1 - y * scores, 0)
    return {
        "log_loss": np.logaddexp(0, -y * scores),
        "hinge": gap,
        "squared_hinge": gap**2,
        "squared_error": r**2 / 2,
        "absolute_error": abs(r),
        "huber": special.huber(EPSILON, r),
        "epsilon_insensitive": np.maximum(abs(r) - EPSILON, 0),
        "quantile": np.maximum(-QUANTILE * r, (1 - QUANTILE) * r),
    }[loss].sum() / len(y)


def value(loss, X, y, w, b, alpha, l1_ratio):
    w = np.atleast_2d(w)
    penalty = l1_ratio * abs(w).sum() + (1 - l1_ratio) / 2 * np.sum(w * w)
    return mean_loss(loss, y, X @ w.T + b) + alpha * penalty


def objective(model, X, y):
    return value(model.loss, X, y, model.coef_, model.intercept_, model.alpha, model.l1_ratio)


def linear_program(loss, X, y, l1, intercept):
    """The optimum of a loss with kinks under an L1 penalty. Variables: w⁺, w⁻, b, the losses."""
    n, d = X.shape
    scores = np.hstack([X, -X, np.full((n, 1), float(intercept))])
    width = EPSILON if loss == "epsilon_insensitive" else 0
    slopes = (1 - QUANTILE, -QUANTILE) if loss == "quantile" else (1, -1)
    pieces = [(-y[:, None] * scores, -np.ones(n))]
    if loss != "hinge":
        pieces = [(slope * scores, slope * y + width) for slope in slopes]
    return optimize.linprog(
        np.concatenate([np.full(2 * d, l1), [0], np.full(n, 1 / n)]),
        sparse.vstack([sparse.hstack([sparse.csr_array(A), -sparse.eye(n)]) for A, _ in pieces]),
        np.concatenate([limit for _, limit in pieces]),
        bounds=[(0, None)] * (2 * d) + [(None, None)] + [(0, None)] * n,
    ).fun


def _by_quadratic_program(loss, alpha, intercept):
    """The dual of a regression loss with kinks: a = up - down, within a box."""
    n, y = X.shape[0], TARGETS
    width = EPSILON if loss == "epsilon_insensitive" else 0
    most = (1 - QUANTILE, QUANTILE) if loss == "quantile" else (1, 1)

    def at(b):
        def negated_dual(parts):
            a = parts[:n] - parts[n:]
            pull = X.T @ a
            slope = y - b + X @ pull / (alpha * n)
            total = a @ (y - b) + width * parts.sum() + pull @ pull / (2 * alpha * n)
            return total, np.concatenate([slope, -slope]) + width

        bounds = optimize.Bounds(0, np.repeat(most, n))
        solved = optimize.minimize(
            negated_dual, np.zeros(2 * n), jac=True, bounds=bounds, tol=1e-14
        )
        return -solved.fun / n

    return optimize.minimize_scalar(at, (0, 2), tol=1e-4).fun if intercept else at(0)


def logistic_regression(C, **keywords):
    """From scikit-learn 1.10, alpha = 1 / C replaces C."""
    strength = {"alpha": 1 / C} if "alpha" in LogisticRegression().get_params() else {"C": C}
    return LogisticRegression(**strength, **keywords)


@functools.cache
def optimum(loss, alpha, l1_ratio, intercept):
    y, C = targets(loss), 1 / (alpha * len(X) or 1e-300)
    if loss not in SMOOTH and l1_ratio == 1:
        return linear_program(loss, X, y, alpha, intercept)
    if loss in REGRESSORS and loss not in SMOOTH:
        return _by_quadratic_program(loss, alpha, intercept)
    if loss == "squared_error":
        exact = Ridge(alpha * len(X), fit_intercept=intercept)
        if l1_ratio and alpha:
            exact = ElasticNet(alpha, l1_ratio=l1_ratio, fit_intercept=intercept, tol=1e-12)
    elif loss == "hinge" and intercept:
        exact = SVC(C=C, kernel="linear", tol=1e-8)
    elif loss in ("hinge", "squared_hinge") and not intercept and l1_ratio == 0:
        exact = LinearSVC(loss=loss, C=C, fit_intercept=False, tol=1e-9, max_iter=10**6)
    elif loss == "log_loss" and l1_ratio == 0:
        exact = logistic_regression(C, fit_intercept=intercept, tol=1e-10, solver="newton-cg")
    else:  # With w = w⁺ - w⁻, the problem is smooth within bounds.
        d = X.shape[1]

        def split(v):
            smooth = value(
                loss, X, y, v[:d] - v[d:-1], v[-1] * intercept, alpha * (1 - l1_ratio), 0
            )
            return smooth + alpha * l1_ratio * v[:-1].sum()

        bounds = [(0, None)] * (2 * d) + [(None, None)]
        return optimize.minimize(split, np.zeros(2 * d + 1), bounds=bounds, tol=1e-13).fun
    exact.fit(X, y)
    return value(loss, X, y, exact.coef_, exact.intercept_, alpha, l1_ratio)
