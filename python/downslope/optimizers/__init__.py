"""Optimizers that update NumPy arrays in place, in one sweep over memory."""

from downslope.optimizers._base import Optimizer
from downslope.optimizers._gradients import Rows
from downslope.optimizers._rules import SGD, AdaGrad, Adam, AdamW, RMSProp

__all__ = ["SGD", "AdaGrad", "Adam", "AdamW", "Optimizer", "RMSProp", "Rows"]

# Pickles record these names, so they must not mention the private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
