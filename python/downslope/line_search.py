"""Line searches: how far to go along a direction d, for `minimize` or alone.

In their descriptions, φ(t) = f(x + t·d). A trial at which f is NaN or infinite counts as too long.
"""

from downslope._engine.pickling import publish as _publish
from downslope.solve import Armijo, Exact, Goldstein, Step, Wolfe

__all__ = ["Armijo", "Exact", "Goldstein", "Step", "Wolfe"]

_publish(__name__, map(globals().get, __all__))
