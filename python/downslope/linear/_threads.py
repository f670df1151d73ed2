"""Threads for work that Python hands out."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from downslope import _core
from downslope._engine.forks import at_fork

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_threads(
    function: Callable[[_T], _R],
    items: Sequence[_T],
    threads: int,
    abandon: Callable[[], None] = lambda: None,
) -> list[_R]:
    """Map `function` over the items on `threads` threads, which start no more of their own.

    `abandon` is called after an error or Ctrl-C, before the wait for the calls that are under way.
    """
    if threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads, initializer=_core.make_this_thread_serial)
    try:
        return list(pool.map(function, items))
    except BaseException:
        abandon()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _SerialBlas:
    """BLAS has one count for the process, so the first fit sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._limit = _blas().limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._limit.restore_original_limits()

    def reset_after_fork(self) -> None:
        if self._users:
            self._limit.restore_original_limits()
        self._lock, self._users = threading.Lock(), 0


# Idle BLAS threads spin, and would take the cores from our passes.
serial_blas = _SerialBlas()
at_fork(after_in_child=serial_blas.reset_after_fork)
