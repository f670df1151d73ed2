"""Constraints, as all the methods for them share them."""

from downslope.solve._constraints.stated import Equality, Inequality

__all__ = ["Equality", "Inequality"]  # Pickles of format 1 look for them here.
