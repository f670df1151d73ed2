"""Fit a decay to each pixel of a series of images, and plot the map of its lifetime.

Usage: python examples/pixels.py [picture.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import downslope as ds

SIDE, TIMES = 96, np.linspace(0, 10, 40)


def decay(t, brightness, lifetime, background):
    return brightness * np.exp(-t / lifetime) + background


def simulated_images():
    """The true lifetimes, and photon counts of shape (SIDE, SIDE, times). One pixel is dead."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    lifetimes = 1.5 + 0.5 * x + 2 * (np.hypot(x, y) < 0.4)
    counts = np.random.default_rng(0).poisson(decay(TIMES, 800, lifetimes[..., None], 20))
    counts = counts.astype(float)
    counts[10, 10] = np.nan
    return lifetimes, counts


def plot(truth, fits):
    lifetimes = np.where(fits.success, fits.x[:, 1], np.nan).reshape(SIDE, SIDE)
    errors = np.sqrt(fits.covariance[:, 1, 1]).reshape(SIDE, SIDE)
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    same = {"vmin": truth.min(), "vmax": truth.max()}
    maps = (
        ("True lifetime", truth, same),
        ("Fitted", lifetimes, same),
        ("Standard error", errors, {}),
    )
    for axes, (title, values, limits) in zip(panels, maps, strict=True):
        figure.colorbar(axes.imshow(values, **limits))
        axes.set(title=title, xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    truth, counts = simulated_images()
    rows = counts.reshape(-1, len(TIMES))
    fits = ds.curve_fit_many(
        decay, TIMES, rows, [500, 2, 0], np.sqrt(rows + 1), True, progress=True
    )
    distances = np.abs(fits.x[:, 1] - truth.ravel()) / np.sqrt(fits.covariance[:, 1, 1])
    print(f"{fits.success.sum():,} of {len(rows):,} pixels were fitted.")
    print(f"{np.mean(distances < 2):.0%} are within two standard errors of the truth.")
    figure = plot(truth, fits)
    figure.savefig(sys.argv[1]) if sys.argv[1:] else plt.show()
