"""Putting averages into the parameters for a while, for NumPy and PyTorch alike."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from downslope._engine.atomic import run_to_the_end


class Exchange(NamedTuple):
    """Two actions. `undo` must be safe to run twice, and before or after `do`."""

    do: Callable[[], object]
    undo: Callable[[], object]


class Swap:
    """`is_active` says whether the parameters hold the average. Swaps may nest."""

    def __init__(self) -> None:
        self.is_active = False

    def refuse(self, action: str) -> None:
        if self.is_active:
            raise RuntimeError(
                f"cannot {action} inside use_averaged(): the parameters hold the average, "
                "not the weights that training continues from"
            )

    @contextlib.contextmanager
    def applied(self, lock: Any, exchanges: Callable[[], Iterable[Exchange]]) -> Iterator[None]:
        """Does all the exchanges, and at the end undoes them in reverse, even after a Ctrl-C."""
        undo: list[Callable[[], object]] = []
        try:
            with lock:
                listed, before = list(exchanges()), self.is_active
                undo.append(lambda: setattr(self, "is_active", before))
                self.is_active = True
                for exchange in listed:
                    undo.append(exchange.undo)
                    exchange.do()
            yield
        finally:
            with lock:
                run_to_the_end(undo[::-1])
