"""A hard-margin SVM on Fisher's irises. Its multipliers pick out the support vectors."""

import numpy as np
from sklearn.datasets import load_iris

import downslope as ds

X, species = load_iris(return_X_y=True)
y = np.where(species == 0, 1.0, -1.0)  # Setosa can be separated from the rest.


def fit():
    """Minimize ½‖w‖² subject to y·(w·x + b) ≥ 1. The variables are w, and then b."""
    rows = y[:, None] * np.column_stack([X, np.ones(len(X))])
    return ds.minimize(
        lambda v: (v[:-1] @ v[:-1] / 2, np.append(v[:-1], 0)),
        np.zeros(rows.shape[1]),
        jac=True,
        constraints=ds.Inequality(lambda v: 1 - rows @ v, lambda v: -rows),
    )


if __name__ == "__main__":
    result = fit()
    (alpha,) = result.multipliers
    print(result.message, result.kkt, sep="\n")
    print(f"primal value {result.fun:.8f}, dual value {result.dual_value:.8f}")
    for i in np.flatnonzero(alpha):
        print(f"support vector {i}: {X[i]}, label {y[i]:+.0f}, multiplier {alpha[i]:.4f}")
    print("w           =", result.x[:-1], "\nΣ αᵢ·yᵢ·xᵢ  =", (alpha * y) @ X)
