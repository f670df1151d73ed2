"""Fast optimizers for the CPU, on NumPy arrays that change in place."""

from downslope import init, losses, schedules, sets
from downslope._runtime import get_num_threads, set_num_threads, show_config
from downslope.averaging import EMA, SWA, Polyak
from downslope.optimizers import SGD, AdaGrad, Adam, AdamW, Optimizer, RMSProp, Rows

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "SGD",
    "SWA",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "Polyak",
    "RMSProp",
    "Rows",
    "get_num_threads",
    "init",
    "losses",
    "schedules",
    "set_num_threads",
    "sets",
    "show_config",
]
