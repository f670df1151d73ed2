"""Optimizers that update NumPy arrays in place, in one sweep over memory."""

from downslope._engine.gradients import Rows
from downslope._engine.pickling import publish as _publish
from downslope._engine.plan import StepInfo
from downslope.optimizers._adam import Adam, Adamax, AdamW, Lion, NAdam, RAdam
from downslope.optimizers._base import Optimizer
from downslope.optimizers._layerwise import LAMB, Adafactor, Muon
from downslope.optimizers._preconditioned import SOAP, MuonAdamW
from downslope.optimizers._prodigy import Prodigy
from downslope.optimizers._rules import ASGD, SGD, Adadelta, AdaGrad, RMSProp, Rprop
from downslope.optimizers._schedule_free import ScheduleFreeAdamW

__all__ = [
    "ASGD",
    "LAMB",
    "SGD",
    "SOAP",
    "AdaGrad",
    "Adadelta",
    "Adafactor",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "Rows",
    "Rprop",
    "ScheduleFreeAdamW",
    "StepInfo",
]

_publish(__name__, map(globals().get, __all__))
