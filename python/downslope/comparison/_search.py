"""The two searches: for the best rate, and for the fewest steps that reach a loss."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

_RATES_PER_DECADE = 4  # The loss is flat enough near its best rate for a factor of 1.8 to do.
_MOST_DECADES = 6  # From the first rate, where the loss may fall or stay infinite for ever.
_USUAL_RATE = 1e-3
_RESOLUTION = 1.08  # Of a number of steps. Two seeds commonly differ by more.


def first_rate(candidate: Callable[..., Any]) -> float:
    """Its own default, if it has one."""
    try:
        default = inspect.signature(candidate).parameters["lr"].default
    except (KeyError, TypeError, ValueError):
        return _USUAL_RATE
    return default if isinstance(default, int | float) and 0 < default < math.inf else _USUAL_RATE


def best_rate(
    loss: Callable[[float], float],
    start: float,
    given: Sequence[float] | None,
    *,
    is_near: bool = False,
) -> float:
    """The best of those `given`, or else of a grid that grows until both its neighbours are worse.

    `loss` must remember its results. If the best `is_near` the start, no long strides are tried.
    """
    if given is not None:
        return min(given, key=loss)

    def rate(k: int) -> float:
        return float(f"{10 ** (k / _RATES_PER_DECADE):.2g}")

    k = first = round(_RATES_PER_DECADE * math.log10(start))
    for stride in (1,) if is_near else (2, 1):
        while abs(k - first) < _MOST_DECADES * _RATES_PER_DECADE:
            better = min((k, k - stride, k + stride), key=lambda k: loss(rate(k)))
            if loss(rate(better)) == math.inf:
                better = k - 2 * stride  # All three failed, most likely for being too large.
            if better == k:
                break
            k = better
    return rate(k)


def fewest_steps(
    reaches: Callable[[int], bool], steps: int, may_grow: Callable[[int], bool]
) -> int | None:
    """A length that reaches the loss, within `_RESOLUTION` of a shorter one that does not.

    It starts from `steps`, and doubles that for as long as a run of that length `may_grow`.
    """
    enough, too_few = steps, 0
    while not reaches(enough):
        if not may_grow(enough):
            return None
        enough, too_few = 2 * enough, enough
    while enough - too_few > 1 and enough > _RESOLUTION * too_few:
        middle = round(math.sqrt(too_few * enough)) if too_few else enough // 2
        middle = min(max(middle, too_few + 1), enough - 1)
        enough, too_few = (middle, too_few) if reaches(middle) else (enough, middle)
    return enough


def longer(steps: int) -> int:
    return math.ceil(_RESOLUTION * steps)


def shorter(steps: int) -> int:
    return math.floor(steps / _RESOLUTION)
