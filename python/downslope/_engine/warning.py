"""Warnings that point at the caller's line."""

import inspect
import itertools
import os
import traceback
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def warn_the_caller(message: str, category: type[Warning]) -> None:
    """However deep the call is. From Python 3.12 on, `skip_file_prefixes` does the same."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = sum(1 for _ in itertools.takewhile(lambda file: file.startswith(_PACKAGE), files))
    warnings.warn(message, category, stacklevel=own + 1)
