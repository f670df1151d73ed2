"""Finding the wrappers of DeepSpeed that step an optimizer on flattened parts of a model."""

import sys

from downslope.torch._peers.lookup import required, running_in

_KEEPS_SHAPES = "FP16_UnfusedOptimizer"  # Any other, or this under a new name, is taken to flatten.


def is_flattening() -> bool:
    """Whether such a wrapper is running. The engine itself steps the parameters as they are."""
    for caller in running_in("deepspeed"):
        engine = required("deepspeed", sys.modules["deepspeed"], "DeepSpeedEngine")
        is_wrapper = hasattr(type(caller), "step") and not isinstance(caller, engine)
        if is_wrapper and type(caller).__name__ != _KEEPS_SHAPES:
            return True
    return False
