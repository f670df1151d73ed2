"""`scipy.optimize`, with our `minimize`, `least_squares` and `curve_fit`.

These three have SciPy's signatures, results and status numbers. Every other name is SciPy's own.
"""

from typing import Any as _Any

from scipy import optimize as _optimize

from downslope._engine.pickling import publish as _publish
from downslope.optimize._curve_fit import curve_fit
from downslope.optimize._least_squares import least_squares
from downslope.optimize._minimize import minimize

__all__ = ["curve_fit", "least_squares", "minimize"]

_publish(__name__, (curve_fit, least_squares, minimize))
__all__ += [name for name in _optimize.__all__ if name not in __all__]


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_optimize, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_optimize, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
