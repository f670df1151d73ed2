"""Stopping rules, for `minimize`, `train` and `Monitor`. Any one of them ends a run.

A rule holds no state, so it can serve any number of runs. `StoppingRule` shows how to write one.
"""

from downslope._engine.pickling import publish as _publish
from downslope.solve import (
    EarlyStopping,
    GradientNorm,
    ObjectiveChange,
    ParameterChange,
    StoppingRule,
    TargetValue,
    TimeLimit,
)

__all__ = [
    "EarlyStopping",
    "GradientNorm",
    "ObjectiveChange",
    "ParameterChange",
    "StoppingRule",
    "TargetValue",
    "TimeLimit",
]

_publish(__name__, map(globals().get, __all__))
