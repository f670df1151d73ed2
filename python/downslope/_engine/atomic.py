"""Changes that no thread, forked child or Ctrl-C may see half-way."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

from downslope._engine.forks import at_fork

# While a fork waits for one lock it holds the others, and so could block that lock's owner. It
# therefore lets go of all of them after this many seconds, and tries again.
_PATIENCE = 1.0

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_registry = threading.RLock()
_held: "list[threading.RLock]" = []
_midway: set[CodeType] = set()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock. A fork waits until no other thread holds it."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _take_all() -> None:
    while True:
        _registry.acquire()
        _held.append(_registry)
        for lock in list(_locks):
            if not lock.acquire(timeout=_PATIENCE):
                break
            _held.append(lock)
        else:
            return
        _release_all()


def _release_all() -> None:
    while _held:
        _held.pop().release()  # The registry is the last, since it guards this list.


at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)


def all_or_nothing(function: _Function) -> _Function:
    """Marks a function in the middle of which an optimizer is in no state to be saved."""
    _midway.add(function.__code__)
    return function


def refuse_midway(action: str, is_stepping: bool) -> None:
    """A lock cannot keep out a signal handler or a callback, which run in the thread that holds it.

    The stack is asked, since a flag could be left standing by a Ctrl-C.
    """
    frame: Any = sys._getframe(1)
    while frame and frame.f_code not in _midway:
        frame = frame.f_back
    if frame or is_stepping:
        raise RuntimeError(
            f"cannot {action} in the middle of a step or a load, of which it would hold only a "
            "part. In a signal handler, set a flag, and act on it after the step"
        )


@all_or_nothing
def run_to_the_end(actions: Sequence[Callable[[], object]]) -> None:
    """Run every action, and only then raise what a signal handler raised meanwhile.

    The actions must be safe to repeat, and must not fail. One that fails twice in a row with an
    ordinary exception is taken to have failed by itself, and ends the run.
    """
    done, failed_at = 0, None
    interruption: BaseException | None = None
    while done < len(actions):
        try:
            while done < len(actions):
                actions[done]()
                done += 1
        except BaseException as error:
            if isinstance(error, Exception):
                if failed_at == done:
                    raise
                failed_at = done
            interruption = interruption or error
    if interruption is not None:
        raise interruption
