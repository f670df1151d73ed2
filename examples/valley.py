"""Diagnose Rosenbrock's curved valley, and plot how each method gets down it.

Usage: python examples/valley.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import rosen, rosen_der, rosen_hess

import downslope as ds

START = np.array([-1.2, 1.0])
METHODS = ["gd", "momentum", "adam", "cg", "lbfgs", "newton"]


def diagnose(x):
    gradient, hessian = rosen_der(x), rosen_hess(x)
    longest = ds.diagnostics.curvature(gradient, hessian).max_step
    return (
        f"at {x.round(3)}: {ds.diagnostics.classify_point(gradient, hessian)}, "
        f"condition number {ds.diagnostics.condition_number(hessian):.0f}, "
        f"gradient steps rise past lr = {longest:.2g}"
    )


def path_of(method):
    path = [START]
    result = ds.minimize(
        rosen,
        START,
        method=method,
        jac=rosen_der,
        stop=ds.stop.TargetValue(1e-8),
        callback=lambda iterate: path.append(iterate.x),
    )
    return result, np.array(path)


def plot():
    figure, panels = plt.subplots(
        2, 3, sharex=True, sharey=True, figsize=(10, 6), layout="constrained"
    )
    grid = np.array(np.meshgrid(np.linspace(-1.6, 1.6, 300), np.linspace(-0.6, 1.8, 300)))
    for axes, method in zip(panels.flat, METHODS, strict=True):
        result, path = path_of(method)
        axes.contour(*grid, rosen(grid), np.geomspace(0.3, 1000, 8), colors="0.8", linewidths=0.8)
        axes.plot(*path.T, ".-", markersize=4, linewidth=1)
        axes.plot(1, 1, "r*", markersize=10)
        axes.set(title=f"{method}: {result.nit:,} steps", xlim=(-1.6, 1.6), ylim=(-0.6, 1.8))
    figure.suptitle("Steps to bring Rosenbrock's function below 1e-8")
    return figure


if __name__ == "__main__":
    for point in (START, np.array([0.9, 0.81]), ds.minimize(rosen, START, jac=rosen_der).x):
        print(diagnose(point))
    figure = plot()
    figure.savefig(sys.argv[1]) if sys.argv[1:] else plt.show()
