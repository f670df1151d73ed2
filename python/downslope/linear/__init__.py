"""Linear models as scikit-learn estimators, whose epochs run in C++."""

from downslope._extras import needs_extra as _needs_extra

with _needs_extra("sklearn"):
    from downslope.linear._estimators import LinearClassifier, LinearRegressor

__all__ = ["LinearClassifier", "LinearRegressor"]
