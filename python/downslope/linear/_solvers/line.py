"""The line search of a proximal Newton step, whose objective has no derivative to offer."""

from collections.abc import Callable

from scipy.optimize import minimize_scalar

from downslope.linear._solvers.base import ROUNDING

_MOST_HALVINGS = 40  # A shorter step would be lost in the rounding of the scores.
_LENGTH_ACCURACY = 1e-3  # Relative. It takes about a dozen values.


def step_length(value_at: Callable[[float], float], start: float) -> float:
    """1 if that lowers the value. Otherwise the best length, or 0 if there is none.

    A loss that is flat in places is least just where another row begins to count. A step that
    stopped short of that would meet the same row again.
    """
    for halvings in range(_MOST_HALVINGS):
        if value_at(length := 0.5**halvings) <= start * (1 + ROUNDING):
            if halvings == 0:
                return 1.0
            best = minimize_scalar(
                value_at, bounds=(0, 2 * length), options={"xatol": _LENGTH_ACCURACY * length}
            )
            return float(best.x) if best.fun < start else length
    return 0.0
