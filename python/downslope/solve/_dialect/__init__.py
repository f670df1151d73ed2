"""SciPy's way of calling, which `minimize`, `scipy_method` and `least_squares` share."""

from downslope.solve._dialect.call import method_name, run_request
from downslope.solve._dialect.callbacks import adapt_callback
from downslope.solve._dialect.feasible_set import box_from_sides
from downslope.solve._dialect.options import LIMIT_FACTOR, WITHOUT_HESSIAN

__all__ = [
    "LIMIT_FACTOR",
    "WITHOUT_HESSIAN",
    "adapt_callback",
    "box_from_sides",
    "method_name",
    "run_request",
]
