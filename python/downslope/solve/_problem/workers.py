"""The `workers` argument, which evaluates the points of a difference in parallel."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from downslope._engine.checks import Array, integer
from downslope.solve._problem.arrays import Function

Map: TypeAlias = Callable[[Function, list[Array]], Iterable[Any]]


def _call(function: Function, args: tuple[Any, ...], x: Array) -> Any:
    return function(x, *args)


def with_arguments(function: Function, args: tuple[Any, ...]) -> Function:
    """A function of x alone, which pickles if these do."""
    return functools.partial(_call, function, args)


@contextlib.contextmanager
def parallel_map(workers: Any, task: Function) -> Iterator[Map]:
    """`workers` is a function like `map`, a number of processes, or -1 for one on each CPU."""
    if callable(workers):
        yield workers
        return
    if (count := integer("workers", workers, at_least=-1)) == 0:
        raise ValueError("workers must be -1, a number of processes, or a function like map")
    if count == 1:
        yield map
        return
    try:
        pickle.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"workers={count} sends fun and its arguments to other processes, so they must pickle: "
            f"{error}. Define fun at the top of a module, or pass a thread pool's map as workers"
        ) from error
    from concurrent.futures import ProcessPoolExecutor

    count = count if count > 0 else os.cpu_count() or 1
    with ProcessPoolExecutor(count) as pool:
        # Each process gets one share, since the function and its data travel with every one.
        yield lambda function, points: pool.map(
            function, points, chunksize=max(-(-len(points) // count), 1)
        )
