"""Imports that an optional extra provides."""

import contextlib
from collections.abc import Iterator

_PACKAGES = {
    "plot": "matplotlib",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "mpi": "mpi4py",
    "huggingface": "transformers accelerate",
}


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module into a message that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This part of downslope needs its [{extra}] extra: "
            f"pip install {_PACKAGES[extra]}",
            name=error.name,
        ) from error
