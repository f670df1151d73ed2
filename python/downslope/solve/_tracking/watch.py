"""What the caller sees of a run while it goes on: the callback and the progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from downslope._engine.checks import flag
from downslope._engine.pickling import Stored
from downslope.solve._tracking.result import Status, Verdict


@dataclass(frozen=True)
class Iterate(Stored):
    """What a callback is given after each iteration, or each epoch of `train`.

    Args:
        x, fun, grad_norm: The point, its value, and its gradient's norm if that was measured.
        nit, nfev: The iterations and the calls of the objective so far.

    Examples:
        >>> ds.minimize(np.cosh, 3.0, callback=lambda iterate: iterate.nit == 2).nit
        2
    """

    x: Any
    fun: float
    nit: int
    nfev: int
    grad_norm: float | None


Callback: TypeAlias = Callable[[Iterate], object]


def check_callback(callback: Callback | None) -> Callback | None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {callback!r}")
    return callback


def call_back(callback: Callback, iterate: Iterate) -> Verdict | None:
    try:
        answer = callback(iterate)
    except StopIteration:
        answer = True
    if isinstance(answer, bool | np.bool_) and answer:
        return Verdict(Status.CALLBACK, "The callback ended the run.")
    return None


@contextlib.contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, /, **figures)`, which counts so many units and shows the figures."""
    if not flag("progress", shown):
        yield lambda count=1, /, **figures: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit) as bar:

        def advance(count: int = 1, /, **figures: float) -> None:
            bar.set_postfix(figures, refresh=False)
            bar.update(count)

        yield advance
