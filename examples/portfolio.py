"""Long-only portfolios of least variance: a quadratic on the simplex, then with a target return."""

import numpy as np

import downslope as ds

# Illustrative yearly figures, not market data.
ASSETS = ["cash", "bonds", "credit", "equity", "small caps", "gold"]
MEAN = np.array([0.020, 0.035, 0.045, 0.075, 0.085, 0.040])
VOLATILITY = np.array([0.01, 0.05, 0.08, 0.16, 0.22, 0.15])
LOADINGS = np.array([[0, 0.1], [-0.1, 0.9], [0.5, 0.7], [0.9, 0], [0.9, -0.1], [0.1, 0.2]])
CORRELATION = LOADINGS @ LOADINGS.T
np.fill_diagonal(CORRELATION, 1)
COVARIANCE = CORRELATION * np.outer(VOLATILITY, VOLATILITY)


def variance(w):
    return w @ COVARIANCE @ w, 2 * COVARIANCE @ w


def least_variance(target=None):
    floor = [] if target is None else [ds.Inequality(lambda w: target - MEAN @ w, lambda w: -MEAN)]
    start = np.full(len(ASSETS), 1 / len(ASSETS))
    return ds.minimize(variance, start, jac=True, project=ds.sets.Simplex(), constraints=floor)


if __name__ == "__main__":
    print(f"{'return':>8}{'risk':>8}", *(f"{name:>10}" for name in ASSETS))
    for target in (None, 0.04, 0.06, 0.08):
        result = least_variance(target)
        assert result.success, result.message
        print(f"{MEAN @ result.x:8.2%}{result.fun**0.5:8.2%}", *(f"{w:10.1%}" for w in result.x))
