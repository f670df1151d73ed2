"""Classical test problems, with their standard starts and published optima.

`UNCONSTRAINED` is from Moré, Garbow and Hillstrom, "Testing unconstrained optimization software"
(1981). `CONSTRAINED` is from Hock and Schittkowski, "Test examples for nonlinear programming codes"
(1981), by number. Derivatives come from complex steps, which are exact to rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import cos, exp, inf, log, pi, sin, sqrt

import downslope as ds


def derivative(function):
    def jac(x):
        return np.array([np.imag(function(x + 1e-100j * e)) for e in np.eye(len(x))]).T * 1e100

    return jac


@dataclass
class Problem:
    fun: Callable
    start: list
    optima: tuple  # The published minimum, and any other local one that the paper lists.
    at_least_zero: Callable | None = None
    zero: Callable | None = None
    bounds: tuple | None = None

    def solve(self, *, derivatives=True, **keywords):
        def jac(function):
            return derivative(function) if derivatives else None

        def negated(x):
            return -np.array(self.at_least_zero(x))

        constraints = [ds.Inequality(negated, jac(negated))] if self.at_least_zero else []
        constraints += [ds.Equality(self.zero, jac(self.zero))] if self.zero else []
        box = self.bounds and ds.sets.Box(*self.bounds)
        return ds.minimize(
            self.fun,
            self.start,
            jac=jac(self.fun),
            project=box,
            constraints=constraints,
            **keywords,
        )

    def is_solved_by(self, x):
        """To the six digits that are published, and feasible to 1e-6."""
        slack = [0, *(self.at_least_zero(x) if self.at_least_zero else ())]
        slack += [-abs(value) for value in (self.zero(x) if self.zero else ())]
        value = self.fun(x)
        near = (abs(value - best) <= 1e-5 * abs(best) + 1e-9 for best in self.optima)
        return min(slack) >= -1e-6 and any(near)


def squares(residuals, start, *optima):
    def fun(x):
        return sum(np.sum(np.square(part)) for part in residuals(*x))

    return Problem(fun, start, optima or (0,))


def count(n):
    return np.arange(1.0, n + 1)


def helical(a, b, c):
    turn = np.arctan(b / a) / (2 * pi) + (0.5 if a.real < 0 else 0)
    return 10 * (c - 10 * turn), 10 * (sqrt(a * a + b * b) - 1), c


def box_3d(a, b, c):
    t = count(10) / 10
    return [exp(-t * a) - exp(-t * b) - c * (exp(-t) - exp(-10 * t))]


def wood(a, b, c, d):
    valleys = 10 * (b - a * a), 1 - a, sqrt(90) * (d - c * c), 1 - c
    return *valleys, sqrt(10) * (b + d - 2), (b - d) / sqrt(10)


def brown_dennis(a, b, c, d):
    t = count(20) / 5
    return [(a + t * b - exp(t)) ** 2 + (c + d * sin(t) - cos(t)) ** 2]


def biggs(a, b, c, d, e, f):
    t = count(13) / 10
    y = exp(-t) - 5 * exp(-10 * t) + 3 * exp(-4 * t)
    return [c * exp(-t * a) - d * exp(-t * b) + f * exp(-t * e) - y]


def watson(*x):
    t, polynomial = count(29) / 29, np.polynomial.Polynomial(x)
    return polynomial.deriv()(t) - polynomial(t) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


def variably_dimensioned(*x):
    total = count(len(x)) @ np.subtract(x, 1)
    return np.subtract(x, 1), total, total**2


def boundary_value(*x):
    h, padded = 1 / (len(x) + 1), np.array([0, *x, 0])
    return [-np.diff(padded, 2) + h * h * (np.array(x) + h * count(len(x)) + 1) ** 3 / 2]


def broyden_tridiagonal(*x):
    padded, x = np.array([0, *x, 0]), np.array(x)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]


def chebyquad(*x):
    means = np.polynomial.chebyshev.chebvander(2 * np.array(x) - 1, len(x)).mean(axis=0)
    return [means[i] + (0 if i % 2 else 1 / (i * i - 1)) for i in range(1, len(x) + 1)]


def extended_rosenbrock(*x):
    odd, even = np.array(x[::2]), np.array(x[1::2])
    return 10 * (even - odd**2), 1 - odd


UNCONSTRAINED = {
    "Rosenbrock": squares(extended_rosenbrock, [-1.2, 1]),
    "Freudenstein and Roth": squares(
        lambda a, b: (a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b),
        [0.5, -2],
        0,
        48.9842,
    ),
    "Powell badly scaled": squares(
        lambda a, b: (1e4 * a * b - 1, exp(-a) + exp(-b) - 1.0001), [0, 1]
    ),
    "Brown badly scaled": squares(lambda a, b: (a - 1e6, b - 2e-6, a * b - 2), [1, 1]),
    "Beale": squares(
        lambda a, b: [y - a * (1 - b**i) for i, y in enumerate((1.5, 2.25, 2.625), 1)], [1, 1]
    ),
    "Jennrich and Sampson": squares(
        lambda a, b: [2 + 2 * count(10) - exp(count(10) * a) - exp(count(10) * b)],
        [0.3, 0.4],
        124.362,
    ),
    "helical valley": squares(helical, [-1, 0, 0]),
    "Box three-dimensional": squares(box_3d, [0, 10, 20]),
    "Powell singular": squares(
        lambda a, b, c, d: (
            a + 10 * b,
            sqrt(5) * (c - d),
            (b - 2 * c) ** 2,
            sqrt(10) * (a - d) ** 2,
        ),
        [3, -1, 0, 1],
    ),
    "Wood": squares(wood, [-3, -1, -3, -1]),
    "Brown and Dennis": squares(brown_dennis, [25, 5, -5, -1], 85822.2),
    "Biggs EXP6": squares(biggs, [1, 2, 1, 1, 1, 1], 0, 5.65565e-3),
    "Watson, 6": squares(watson, [0] * 6, 2.28767e-3),
    "Watson, 9": squares(watson, [0] * 9, 1.39976e-6),
    "extended Rosenbrock, 20": squares(extended_rosenbrock, [-1.2, 1] * 10),
    "penalty I, 10": squares(
        lambda *x: (sqrt(1e-5) * np.subtract(x, 1), np.dot(x, x) - 0.25), count(10), 7.08765e-5
    ),
    "variably dimensioned, 10": squares(variably_dimensioned, 1 - count(10) / 10),
    "discrete boundary value, 10": squares(boundary_value, count(10) / 11 * (count(10) / 11 - 1)),
    "Broyden tridiagonal, 10": squares(broyden_tridiagonal, [-1] * 10),
    "Chebyquad, 8": squares(chebyquad, count(8) / 9, 3.51687e-3),
}


def program(fun, start, optimum, **functions):
    """The functions take the variables one by one."""
    bounds = functions.pop("bounds", None)
    spread = {name: lambda x, f=f: np.array(f(*x)) for name, f in functions.items()}
    return Problem(lambda x: fun(*x), start, (optimum,), bounds=bounds, **spread)


def hs100(a, b, c, d, e, f, g):
    first = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6
    return first + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g


CONSTRAINED = {
    "6": program(lambda a, b: (1 - a) ** 2, [-1.2, 1], 0, zero=lambda a, b: [10 * (b - a * a)]),
    "7": program(
        lambda a, b: log(1 + a * a) - b,
        [2, 2],
        -sqrt(3),
        zero=lambda a, b: [(1 + a * a) ** 2 + b * b - 4],
    ),
    "10": program(
        lambda a, b: a - b,
        [-10, 10],
        -1,
        at_least_zero=lambda a, b: [1 - 3 * a * a + 2 * a * b - b * b],
    ),
    "14": program(
        lambda a, b: (a - 2) ** 2 + (b - 1) ** 2,
        [2, 2],
        9 - 2.875 * sqrt(7),
        at_least_zero=lambda a, b: [1 - a * a / 4 - b * b],
        zero=lambda a, b: [a - 2 * b + 1],
    ),
    "18": program(
        lambda a, b: a * a / 100 + b * b,
        [2, 2],
        5,
        at_least_zero=lambda a, b: [a * b - 25, a * a + b * b - 25],
        bounds=([2, 0], 50),
    ),
    "19": program(
        lambda a, b: (a - 10) ** 3 + (b - 20) ** 3,
        [20.1, 5.84],
        -6961.81381,
        at_least_zero=lambda a, b: [
            (a - 5) ** 2 + (b - 5) ** 2 - 100,
            82.81 - (b - 5) ** 2 - (a - 6) ** 2,
        ],
        bounds=([13, 0], 100),
    ),
    "21": program(
        lambda a, b: a * a / 100 + b * b - 100,
        [-1, -1],
        -99.96,
        at_least_zero=lambda a, b: [10 * a - b - 10],
        bounds=([2, -50], 50),
    ),
    "26": program(
        lambda a, b, c: (a - b) ** 2 + (b - c) ** 4,
        [-2.6, 2, 2],
        0,
        zero=lambda a, b, c: [(1 + b * b) * a + c**4 - 3],
    ),
    "29": program(
        lambda a, b, c: -a * b * c,
        [1, 1, 1],
        -16 * sqrt(2),
        at_least_zero=lambda a, b, c: [48 - a * a - 2 * b * b - 4 * c * c],
    ),
    "35": program(
        lambda a, b, c: 9 - 8 * a - 6 * b - 4 * c + 2 * a * (a + b + c) + 2 * b * b + c * c,
        [0.5] * 3,
        1 / 9,
        at_least_zero=lambda a, b, c: [3 - a - b - 2 * c],
        bounds=(0, inf),
    ),
    "37": program(
        lambda a, b, c: -a * b * c,
        [10] * 3,
        -3456,
        at_least_zero=lambda a, b, c: [72 - a - 2 * b - 2 * c, a + 2 * b + 2 * c],
        bounds=(0, 42),
    ),
    "39": program(
        lambda a, b, c, d: -a,
        [2] * 4,
        -1,
        zero=lambda a, b, c, d: [b - a**3 - c * c, a * a - b - d * d],
    ),
    "40": program(
        lambda a, b, c, d: -a * b * c * d,
        [0.8] * 4,
        -0.25,
        zero=lambda a, b, c, d: [a**3 + b * b - 1, a * a * d - c, d * d - b],
    ),
    "43": program(
        lambda a, b, c, d: a * a + b * b + 2 * c * c + d * d - 5 * a - 5 * b - 21 * c + 7 * d,
        [0] * 4,
        -44,
        at_least_zero=lambda a, b, c, d: [
            8 - a * a - b * b - c * c - d * d - a + b - c + d,
            10 - a * a - 2 * b * b - c * c - 2 * d * d + a + d,
            5 - 2 * a * a - b * b - c * c - 2 * a + b + d,
        ],
    ),
    "64": program(
        lambda a, b, c: 5 * a + 5e4 / a + 20 * b + 7.2e4 / b + 10 * c + 1.44e5 / c,
        [1] * 3,
        6299.842428,
        at_least_zero=lambda a, b, c: [1 - 4 / a - 32 / b - 120 / c],
        bounds=(1e-5, inf),
    ),
    "71": program(
        lambda a, b, c, d: a * d * (a + b + c) + c,
        [1, 5, 5, 1],
        17.0140173,
        at_least_zero=lambda a, b, c, d: [a * b * c * d - 25],
        zero=lambda a, b, c, d: [a * a + b * b + c * c + d * d - 40],
        bounds=(1, 5),
    ),
    "72": program(
        lambda a, b, c, d: 1 + a + b + c + d,
        [1] * 4,
        727.67937,
        at_least_zero=lambda a, b, c, d: [
            0.0401 - 4 / a - 2.25 / b - 1 / c - 0.25 / d,
            0.010085 - 0.16 / a - 0.36 / b - 0.64 / c - 0.64 / d,
        ],
        bounds=(0.001, [4e5, 3e5, 2e5, 1e5]),
    ),
    "78": program(
        lambda *x: np.prod(x),
        [-2, 1.5, 2, -1, -1],
        -2.91970041,
        zero=lambda a, b, c, d, e: [
            a * a + b * b + c * c + d * d + e * e - 10,
            b * c - 5 * d * e,
            a**3 + b**3 + 1,
        ],
    ),
    "100": program(
        hs100,
        [1, 2, 0, 4, 0, 1, 1],
        680.6300573,
        at_least_zero=lambda a, b, c, d, e, f, g: [
            127 - 2 * a * a - 3 * b**4 - c - 4 * d * d - 5 * e,
            282 - 7 * a - 3 * b - 10 * c * c - d + e,
            196 - 23 * a - b * b - 6 * f * f + 8 * g,
            -4 * a * a - b * b + 3 * a * b - 2 * c * c - 5 * f + 11 * g,
        ],
    ),
    "106": program(
        lambda a, b, c, *rest: a + b + c,
        [5000, 5000, 5000, 200, 350, 150, 225, 425],
        7049.248,  # The book's 7049.331 was later improved.
        at_least_zero=lambda a, b, c, d, e, f, g, h: [
            1 - 0.0025 * (d + f),
            1 - 0.0025 * (e + g - d),
            1 - 0.01 * (h - e),
            a * f - 833.33252 * d - 100 * a + 83333.333,
            b * g - 1250 * e - b * d + 1250 * d,
            c * h - 1250000 - c * e + 2500 * e,
        ],
        bounds=([100, 1000, 1000, *[10] * 5], [*[10_000] * 3, *[1000] * 5]),
    ),
}
