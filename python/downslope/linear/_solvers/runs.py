"""Many runs that make up one fit."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

from downslope.linear._solvers.driver import Run
from downslope.linear._threads import in_threads
from downslope.solve import progress_bar

_T = TypeVar("_T")
_R = TypeVar("_R")


class Effort(NamedTuple):
    """How far to solve each problem. A run that misses `aim` warns only if it misses `tol` too."""

    tol: float
    aim: float
    max_iter: int
    seed: int


class Runs:
    """They share one progress bar, and only the worst of them warns."""

    def __init__(self, effort: Effort, count: int, verbose: object) -> None:
        self._effort, self._bar = effort, progress_bar(bool(verbose), count, "fit")
        self._lock, self._is_over = threading.Lock(), False
        self._worst: Run | None = None

    def __enter__(self) -> Self:
        self._advance_bar = self._bar.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._bar.__exit__(None, None, None)
        if kind is None and self._worst is not None:
            self._worst.warn_unless_within(self._effort.tol)

    def finish(self, run: Run) -> Run:
        run.iterate(self._effort.max_iter, lambda _: self._is_over)
        with self._lock:
            self._advance_bar()
            if not run.has_met(self._effort.tol if self._worst is None else self._worst.error):
                self._worst = run
        return run

    def side_by_side(
        self, function: Callable[[_T], _R], items: Sequence[_T], at_once: int
    ) -> list[_R]:
        """After an error or Ctrl-C, the runs that are under way end with their iteration."""

        def abandon() -> None:
            self._is_over = True

        return in_threads(function, items, at_once, abandon)
