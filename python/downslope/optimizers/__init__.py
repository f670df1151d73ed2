"""Optimizers that update NumPy arrays in place, in one sweep over memory."""

from downslope._engine.gradients import Rows
from downslope._engine.pickling import publish as _publish
from downslope._engine.plan import StepInfo
from downslope.optimizers._base import Optimizer
from downslope.optimizers._rules import SGD, AdaGrad, Adam, AdamW, RMSProp

__all__ = ["SGD", "AdaGrad", "Adam", "AdamW", "Optimizer", "RMSProp", "Rows", "StepInfo"]

_publish(__name__, map(globals().get, __all__))
