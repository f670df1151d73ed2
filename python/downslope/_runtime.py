"""Chooses the instruction set at import, and describes the build."""

import os

import numpy as np

from downslope import _core
from downslope._threads import get_num_threads

VERSION = "0.3.0"


def show_config() -> None:
    """Print the version, instruction set, threads and compiler.

    Examples:
        >>> ds.show_config()  # doctest: +ELLIPSIS
        downslope: ...
    """
    for name, value in config().items():
        print(f"{name}: {value}")


def config() -> dict[str, str]:
    return {
        "downslope": VERSION,
        "ISA": _core.active_isa().name,
        "ISAs on this CPU": ", ".join(supported_isas()),
        "threads": str(get_num_threads()),
        "OpenMP": "shared with PyTorch" if _core.shares_openmp() else "not used",
        "compiler": _core.compiler,
        "NumPy": np.__version__,
    }


def supported_isas() -> list[str]:
    """From the narrowest to the widest."""
    return [isa.name for isa in _core.Isa if _core.cpu_supports(isa)]


def _choose_isa() -> None:
    supported = supported_isas()
    name = os.environ.get("DOWNSLOPE_ISA") or supported[-1]
    if name not in supported:
        raise ImportError(f"DOWNSLOPE_ISA is {name!r}, but this CPU runs {', '.join(supported)}")
    _core.activate(_core.Isa[name])


_choose_isa()
