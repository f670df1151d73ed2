"""Python's share of a fit, on the threads of the kernels."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from downslope import _core

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_threads(
    function: Callable[[_T], _R],
    items: Sequence[_T],
    at_once: int,
    abandon: Callable[[], None] = lambda: None,
) -> list[_R]:
    """Map `function` over the items, with so many calls at once. Those share the threads.

    `abandon` is called after an error or Ctrl-C, before the wait for the calls that are under way.
    """
    if (at_once := min(at_once, len(items))) <= 1:
        return [function(item) for item in items]
    waiting, results = list(enumerate(items))[::-1], dict[int, _R]()
    caller, changed, running = threading.get_ident(), threading.Condition(), set[int]()

    def work(team: int) -> None:
        try:
            while True:
                with changed:
                    if not waiting:
                        break
                    place, item = waiting.pop()
                    running.add(team)
                results[place] = function(item)
        except BaseException:
            with changed:
                waiting.clear()
            abandon()
            raise
        finally:
            with changed:
                running.discard(team)
                changed.notify_all()
        if threading.get_ident() == caller:  # It waits here, where Ctrl-C can reach it.
            with changed:
                try:
                    changed.wait_for(lambda: not running)
                except BaseException:
                    abandon()
                    raise

    _core.call_in_teams(work, at_once, _core.thread_count())
    return [results[place] for place in range(len(items))]
