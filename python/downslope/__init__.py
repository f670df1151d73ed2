"""Fast optimizers for the CPU, on NumPy arrays that change in place."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from downslope import _legacy, diagnostics, init, line_search, losses, schedules, sets, stop
from downslope._engine.pickling import publish as _publish
from downslope._memory import keep_freed_memory
from downslope._runtime import VERSION as _VERSION
from downslope._runtime import show_config
from downslope._threads import get_num_threads, set_num_threads
from downslope.averaging import EMA, SWA, Polyak
from downslope.comparison import Comparison, compare
from downslope.optimizers import (
    ASGD,
    LAMB,
    SGD,
    SOAP,
    Adadelta,
    Adafactor,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Muon,
    MuonAdamW,
    NAdam,
    Optimizer,
    Prodigy,
    RAdam,
    RMSProp,
    Rows,
    Rprop,
    ScheduleFreeAdamW,
    StepInfo,
)
from downslope.solve import (
    KKT,
    CurveFits,
    Equality,
    History,
    Inequality,
    Iterate,
    LeastSquaresResult,
    Monitor,
    Result,
    Status,
    curve_fit_many,
    least_squares,
    minimize,
    scipy_method,
    train,
)

__version__ = _VERSION

__all__ = [
    "ASGD",
    "EMA",
    "KKT",
    "LAMB",
    "SGD",
    "SOAP",
    "SWA",
    "AdaGrad",
    "Adadelta",
    "Adafactor",
    "Adam",
    "AdamW",
    "Adamax",
    "Comparison",
    "CurveFits",
    "Equality",
    "History",
    "Inequality",
    "Iterate",
    "LeastSquaresResult",
    "Lion",
    "Monitor",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "Polyak",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "Result",
    "Rows",
    "Rprop",
    "ScheduleFreeAdamW",
    "Status",
    "StepInfo",
    "compare",
    "curve_fit_many",
    "diagnostics",
    "get_num_threads",
    "init",
    "keep_freed_memory",
    "least_squares",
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

_publish(__name__, (KKT, Equality, History, Inequality, Iterate, Monitor, Result, Status))
_publish(__name__, (get_num_threads, minimize, scipy_method, set_num_threads, show_config, train))
_publish(__name__, (Comparison, LeastSquaresResult, compare, keep_freed_memory, least_squares))
_publish(__name__, (CurveFits, curve_fit_many))
_legacy.install()


def __getattr__(name: str) -> _ModuleType:
    """Load the parts that need an extra, or much of SciPy, on first use."""
    if name not in ("linear", "optimize", "torch", "distributed"):
        raise AttributeError(f"module 'downslope' has no attribute {name!r}")
    return _importlib.import_module(f"downslope.{name}")
