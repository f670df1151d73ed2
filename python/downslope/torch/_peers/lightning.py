"""Finding a running Lightning `Trainer`, and what it does to gradients."""

import sys
from typing import NamedTuple

from downslope.torch._peers.lookup import required, running_instance


class GradientHandling(NamedTuple):
    clips: str | None  # The remedy, if it does.
    batches: int  # For each step.


def gradient_handling() -> GradientHandling | None:
    """None unless a trainer is running."""
    for module in ("lightning.pytorch", "pytorch_lightning"):
        if (trainer := running_instance(module, "Trainer")) is None:
            continue
        package = module.partition(".")[0]
        base = required(package, sys.modules[module], "LightningModule")
        usual = required(package, base, "configure_gradient_clipping")
        own = type(required(package, trainer, "lightning_module")).configure_gradient_clipping
        clips = None
        if own is not usual:
            clips = "remove configure_gradient_clipping"
        elif required(package, trainer, "gradient_clip_val"):
            clips = "set gradient_clip_val=None"
        return GradientHandling(clips, required(package, trainer, "accumulate_grad_batches"))
    return None
