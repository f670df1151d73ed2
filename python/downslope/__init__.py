"""Fast optimizers for the CPU, on NumPy arrays that change in place."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from downslope import diagnostics, init, line_search, losses, schedules, sets, stop
from downslope._runtime import VERSION as __version__
from downslope._runtime import show_config
from downslope._threads import get_num_threads, set_num_threads
from downslope.averaging import EMA, SWA, Polyak
from downslope.optimizers import SGD, AdaGrad, Adam, AdamW, Optimizer, RMSProp, Rows
from downslope.solve._constraints import Equality, Inequality
from downslope.solve._history import History
from downslope.solve._minimize import minimize
from downslope.solve._monitor import Monitor
from downslope.solve._result import Result, Status
from downslope.solve._scipy import scipy_method
from downslope.solve._train import train

__all__ = [
    "EMA",
    "SGD",
    "SWA",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Equality",
    "History",
    "Inequality",
    "Monitor",
    "Optimizer",
    "Polyak",
    "RMSProp",
    "Result",
    "Rows",
    "Status",
    "diagnostics",
    "get_num_threads",
    "init",
    "line_search",
    "losses",
    "minimize",
    "schedules",
    "scipy_method",
    "set_num_threads",
    "sets",
    "show_config",
    "stop",
    "train",
]


def __getattr__(name: str) -> _ModuleType:
    """Load the parts that need an extra on first use."""
    if name not in ("linear", "torch", "distributed"):
        raise AttributeError(f"module 'downslope' has no attribute {name!r}")
    return _importlib.import_module(f"downslope.{name}")
