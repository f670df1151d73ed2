"""Each search meets its own conditions, checked from the function alone."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from downslope.line_search import Armijo, Exact, Goldstein, Wolfe

CONDITIONS = {
    Armijo(0.3, 0.7): lambda share, slope: share >= 0.3,
    Goldstein(0.4): lambda share, slope: 0.4 <= share <= 0.6,
    Wolfe(): lambda share, slope: share >= 1e-4 and abs(slope) <= 0.9,
    Wolfe(0.01, 0.02): lambda share, slope: share >= 0.01 and abs(slope) <= 0.02,
    Wolfe(0.1, 0.5, strong=False): lambda share, slope: share >= 0.1 and slope <= 0.5,
    Exact(): lambda share, slope: share > 0 and abs(slope) <= 1e-7,
}


@pytest.mark.parametrize("search", CONDITIONS, ids=repr)
@pytest.mark.parametrize("initial", [1e-9, 1e-3, 1, 1e6])
def test_conditions_hold(search, initial, rng):
    for _ in range(30):
        x, d = rng.standard_normal((2, 4))
        d *= -np.sign(first := rosen_der(x) @ d)
        step = search.search(rosen, x, d, rosen_der, initial=initial)
        assert step.success
        assert step.fun == rosen(step.x) == pytest.approx(rosen(x + step.length * d))
        share = (step.fun - rosen(x)) / (step.length * -abs(first))
        assert CONDITIONS[search](share, rosen_der(step.x) @ d / -abs(first))


def test_exact_on_a_quadratic_and_armijo_by_hand():
    scales, x = np.array([1.0, 10]), np.ones(2)
    g = scales * x
    step = Exact().search(lambda v: scales @ v**2 / 2, x, -g)
    assert step.length == pytest.approx(g @ g / (scales @ g**2), rel=1e-8)
    step = Armijo().search(lambda v: (v - np.log(v), 1 - 1 / v), 4, -0.75, True, initial=10)
    assert (step.length, step.nfev) == (5, 3)


@pytest.mark.parametrize("search", [Goldstein(), Wolfe(), Exact()], ids=repr)
def test_an_endless_slope_is_no_success(search):
    assert not search.search(lambda x: (-x, -1), 0, 1, True).success


def test_bad_input():
    with pytest.raises(ValueError, match="downhill"):
        Wolfe().search(rosen, [0, 0], [-1, 0])
    with pytest.raises(ValueError, match="direction has shape"):
        Wolfe().search(rosen, [0, 0], [1])
    with pytest.raises(ValueError, match="curvature must be above"):
        Wolfe(0.5, 0.4)
    with pytest.raises(ValueError, match="sufficient_decrease"):
        Goldstein(0.5)
