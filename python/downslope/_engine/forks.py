"""Hooks for `os.fork`, on the systems that have it."""

import os
import sys
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows has no forks, so there it does nothing."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)
