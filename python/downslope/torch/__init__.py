"""A drop-in replacement for torch.optim, and autograd for `ds.minimize`.

Each class also takes maximize, clip_norm, clip_value, weight_decay, l1, project, average, track,
state_dtype, master_weights, state_dir and on_nonfinite, as `downslope.Optimizer` describes them,
and lazy_rows, as its method `catch_up` does. A parameter group may set any of them but clip_norm,
track, state_dir and on_nonfinite, which here defaults to "propagate". `process_group` is the group
whose ranks each hold a part of the parameters, and so of their norm. `foreach`, `fused` and
`capturable` change nothing on the CPU.

`LBFGS`, `Optimizer`, `lr_scheduler`, `swa_utils` and `swap_in_optimizer_params_and_state` are
PyTorch's own objects.
"""

import sys as _sys

from downslope import _core
from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("torch"):
    from torch import __version__ as _torch_version
    from torch import optim as _optim
    from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

    if _torch_version < "2.7":  # Its AdamW derives from Adam, as ours does, from then on.
        raise RuntimeError(f"downslope.torch needs PyTorch 2.7 or later, not {_torch_version}")

    from downslope.torch._adam import Adam, Adamax, AdamW, Lion, NAdam, RAdam, SparseAdam
    from downslope.torch._autograd import hessp, value_and_grad
    from downslope.torch._layerwise import LAMB, Adafactor, Muon
    from downslope.torch._peers.pytorch import EXTENSION_FILE as _EXTENSION_FILE
    from downslope.torch._preconditioned import SOAP, MuonAdamW
    from downslope.torch._prodigy import Prodigy
    from downslope.torch._rules import ASGD, SGD, Adadelta, Adagrad, RMSprop, Rprop
    from downslope.torch._schedule_free import ScheduleFreeAdamW

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "SGD",
    "SOAP",
    "Adadelta",
    "Adafactor",
    "Adagrad",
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
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "hessp",
    "lr_scheduler",
    "swa_utils",
    "value_and_grad",
]
if hasattr(_optim, "swap_in_optimizer_params_and_state"):  # Older releases of PyTorch lack it.
    swap_in_optimizer_params_and_state = _optim.swap_in_optimizer_params_and_state
    __all__ += ["swap_in_optimizer_params_and_state"]

_core.share_openmp_of(_EXTENSION_FILE)
_publish(
    __name__,
    (
        item
        for item in map(globals().get, __all__)
        if getattr(item, "__module__", "").startswith(__name__)
    ),
)
# For `from downslope.torch.lr_scheduler import StepLR`.
_sys.modules.update({f"{__name__}.lr_scheduler": lr_scheduler, f"{__name__}.swa_utils": swa_utils})
