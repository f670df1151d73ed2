"""Which rule and rate suit a problem, on this machine."""

from downslope.comparison._compare import compare
from downslope.comparison._report import Comparison

__all__ = ["Comparison", "compare"]
