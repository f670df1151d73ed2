"""Wrappers and trainers tell an optimizer nothing of themselves, so only the call stack can."""

import sys
from collections.abc import Iterator
from typing import Any


def callers_in(*modules: str) -> Iterator[tuple[str, Any]]:
    """The module and the `self` of each running method whose module's name starts like these."""
    frame: Any = sys._getframe(1)  # Not this frame, which would then hold itself and its callers.
    while frame:
        module = frame.f_globals.get("__name__")
        if isinstance(module, str) and module.startswith(modules) and "self" in frame.f_locals:
            yield module, frame.f_locals["self"]
        frame = frame.f_back
