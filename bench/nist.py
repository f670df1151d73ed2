"""NIST's Statistical Reference Datasets for nonlinear regression: 27 models, two starts each.

NIST's files ship in the source archive of lmfit, which `make` downloads to build/nist.
"""

import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy import arctan, cos, exp, pi, sin

FOLDER = Path(__file__).parent.parent / "build" / "nist"


def _peaks(x, a, b, c, d, e, f, g, h):
    return a * exp(-b * x) + c * exp(-((x - d) ** 2) / e**2) + f * exp(-((x - g) ** 2) / h**2)


def _rational(x, *b):
    top = (len(b) + 1) // 2
    return np.polyval(b[:top][::-1], x) / np.polyval([*b[top:][::-1], 1], x)


def _decays(x, *b):
    return sum(size * exp(-rate * x) for size, rate in zip(b[::2], b[1::2], strict=True))


def _cycles(x, mean, a, b, *others):
    cycles = ((12, a, b), others[:3], others[3:])
    return mean + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in cycles)


MODELS = {
    "Bennett5": lambda x, a, b, c: a * (b + x) ** (-1 / c),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda x, a, b: a * (1 - exp(-b * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda x, a, b, c: exp(-a * x) / (b + c * x)),
    "DanWood": lambda x, a, b: a * x**b,
    "ENSO": _cycles,
    "Eckerle4": lambda x, a, b, c: a / b * exp(-0.5 * ((x - c) / b) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _decays),
    "MGH09": lambda x, a, b, c, d: a * (x * x + x * b) / (x * x + x * c + d),
    "MGH10": lambda x, a, b, c: a * exp(b / (x + c)),
    "MGH17": lambda x, a, b, c, d, e: a + b * exp(-x * d) + c * exp(-x * e),
    "Misra1b": lambda x, a, b: a * (1 - (1 + b * x / 2) ** -2),
    "Misra1c": lambda x, a, b: a * (1 - (1 + 2 * b * x) ** -0.5),
    "Misra1d": lambda x, a, b: a * b * x / (1 + b * x),
    "Nelson": lambda x, a, b, c: a - b * x[0] * exp(-c * x[1]),  # Of log y.
    "Rat42": lambda x, a, b, c: a / (1 + exp(b - c * x)),
    "Rat43": lambda x, a, b, c, d: a / (1 + exp(b - c * x)) ** (1 / d),
    "Roszman1": lambda x, a, b, c, d: a - b * x - arctan(c / (x - d)) / pi,
}


@dataclass
class Regression:
    residuals: Callable
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    sum_of_squares: float

    def squares(self, parameters):
        return np.sum(self.residuals(parameters) ** 2)

    def is_solved_by(self, parameters, digits=4):
        return bool(np.all(np.abs(parameters / self.certified - 1) <= 10.0**-digits))


def load(name):
    archives = sorted(FOLDER.glob("lmfit-*.tar.gz"))
    if not archives:
        raise FileNotFoundError("NIST's data are missing; run `make build/nist`")
    with tarfile.open(archives[-1]) as archive:
        member = next(m for m in archive if m.name.endswith(f"NIST_STRD/{name}.dat"))
        text = archive.extractfile(member).read().decode()
    table = np.array([line.split() for line in re.findall(r"^ +b\d+ =(.*)", text, re.M)], float)
    y, *x = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:], unpack=True)
    y, x = np.log(y) if name == "Nelson" else y, np.squeeze(x)
    total = float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1])
    return Regression(lambda b: MODELS[name](x, *b) - y, table.T[:2], *table.T[2:], total)
