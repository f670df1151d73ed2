"""Plots the lasso's path on the diabetes data, and the penalty that cross-validation chooses.

Run it as `python examples/lasso_path.py [picture.png]`.
"""

import sys

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_diabetes

from downslope.linear import LassoCV, lasso_path

diabetes = load_diabetes()
X, y = diabetes.data, diabetes.target

# The path has no intercept. These features are centred already, and so the target must be too.
alphas, coefs, _ = lasso_path(X, y - y.mean())
model = LassoCV(alphas=alphas, cv=10, verbose=True).fit(X, y)
print(f"alpha {model.alpha_:.3f} keeps {np.count_nonzero(model.coef_)} of {X.shape[1]} features")

figure, (path, errors) = pyplot.subplots(2, sharex=True, figsize=(7, 7), layout="constrained")
path.semilogx(alphas, coefs.T, label=diabetes.feature_names)
path.set_ylabel("coefficient")
path.legend(ncols=2)
errors.plot(alphas, model.mse_path_.mean(axis=1), color="black")
errors.set(xlabel="alpha", ylabel="mean squared error on held-out rows")
for axes in (path, errors):
    axes.axvline(model.alpha_, color="grey", linestyle="--")
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1])
else:
    pyplot.show()
