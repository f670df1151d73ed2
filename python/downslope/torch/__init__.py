"""Drop-in replacements for the classes of torch.optim, and autograd for `ds.minimize`."""

from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("torch"):
    from downslope.torch._autograd import hessp, value_and_grad
    from downslope.torch._rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "hessp", "value_and_grad"]

_publish(__name__, map(globals().get, __all__))
