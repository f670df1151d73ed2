"""Swing a pendulum upright with a motor that is too weak to lift it directly.

The angle, the speed and the torque at each of 2,001 times are the variables. The trapezoidal rule
ties each time to the next, which gives 4,000 sparse constraints.

Usage: python examples/control.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, sparse

import downslope as ds

TIMES, MOST_TORQUE = np.linspace(0, 15, 2001), 0.25  # Gravity's torque is at most 1.
STEP = TIMES[1]
RISE = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(TIMES.size - 1, TIMES.size))
AREA = STEP / 2 * abs(RISE)


def defects(x):
    angle, speed, torque = x
    return [RISE @ angle - AREA @ speed, RISE @ speed - AREA @ (torque - np.sin(angle))]


def jacobian(x):
    gravity = AREA @ sparse.diags_array(np.cos(x[0]))
    return sparse.block_array([[RISE, -AREA, None], [gravity, RISE, -AREA]])


def hessian(x, multipliers):
    bends = -np.sin(x[0]) * (multipliers[TIMES.size - 1 :] @ AREA)
    return sparse.diags_array(np.r_[bends, np.zeros(2 * TIMES.size)])


def swing_up():
    weights = np.zeros((3, TIMES.size))
    weights[2] = AREA.sum(axis=0)  # So the objective is the integral of the squared torque.
    upper = np.repeat([[np.inf], [np.inf], [MOST_TORQUE]], TIMES.size, axis=1)
    lower = -upper
    lower[:2, [0, -1]] = upper[:2, [0, -1]] = [[0, np.pi], [0, 0]]
    # The problem is not convex, so the start has to suggest swings that grow.
    guess = np.pi * TIMES / TIMES[-1] * np.cos(4 * np.pi * TIMES / TIMES[-1])
    return ds.minimize(
        lambda x: np.sum(weights * x * x),
        [guess, np.gradient(guess, STEP), 0 * TIMES],
        jac=lambda x: 2 * weights * x,
        hess=lambda x: sparse.diags_array(2 * weights.ravel()),
        bounds=optimize.Bounds(lower, upper),
        constraints=ds.Equality(defects, jacobian, hessian),
    )


def plot(x):
    figure, panels = plt.subplots(3, sharex=True, figsize=(7, 6), layout="constrained")
    for axes, values, name in zip(panels, x, ["angle", "speed", "torque"], strict=True):
        axes.plot(TIMES, values)
        axes.set_ylabel(name)
    panels[2].hlines([-MOST_TORQUE, MOST_TORQUE], 0, TIMES[-1], colors="0.6", linestyles="--")
    panels[2].set_xlabel("time")
    figure.suptitle("The swing up with the least effort")
    return figure


if __name__ == "__main__":
    result = swing_up()
    print(result.message)
    print(f"{result.x.size:,} variables, {result.nit} iterations, effort {result.fun:.4f}")
    figure = plot(result.x)
    figure.savefig(sys.argv[1]) if sys.argv[1:] else plt.show()
