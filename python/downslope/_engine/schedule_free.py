"""The scalar part of schedule-free AdamW, which all the parameters of a group share."""

from collections.abc import Mapping
from typing import Any

from downslope._engine.settings import Settings

# With the names that the schedulefree package gives them in a parameter group.
START: Mapping[str, Any] = {"k": 0, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}


def begin_step(settings: Settings, progress: Mapping[str, Any]) -> dict[str, Any]:
    """Warm up the rate that has just been set, and give the kernel this step's share of the mean.

    Returns the progress as it will be once the step has been taken.
    """
    values, group, steps = settings.kernel.values, settings.group, progress["k"]
    lr = group.lr * ((steps + 1) / values.warmup_steps if steps < values.warmup_steps else 1)
    lr_max = max(lr, progress["lr_max"])
    weight = (steps + 1) ** values.r * lr_max**values.weight_lr_power
    total = progress["weight_sum"] + weight
    group.lr = lr
    group.configure((*settings.kernel.constants, steps, weight / total if total else 0))
    return {"k": steps + 1, "weight_sum": total, "lr_max": lr_max, "scheduled_lr": lr}


def toward_z(beta1: float, train: bool) -> float:
    """The share of z - w that takes the weights from the average to the blend, or back again."""
    return 1 - beta1 if train else 1 - 1 / beta1


def refuse_step() -> RuntimeError:
    return RuntimeError("call train() on the optimizer before step(), and eval() before evaluating")
