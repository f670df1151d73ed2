"""The estimators. Pickles of format 1 name these two classes in this module."""

from downslope.linear._estimators.general import LinearClassifier, LinearRegressor

__all__ = ["LinearClassifier", "LinearRegressor"]
