"""Threads for work that Python hands out."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_threads(function: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    if threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


def serial_blas() -> AbstractContextManager[Any]:
    """Idle BLAS threads spin, and then take the cores from our passes, and ours from them."""
    limit: AbstractContextManager[Any] = _libraries().limit(limits=1)
    return limit
