"""Linear models as scikit-learn estimators, whose epochs run in C++."""

from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("sklearn"):
    from downslope.linear._estimators import LinearClassifier, LinearRegressor

__all__ = ["LinearClassifier", "LinearRegressor"]

_publish(__name__, (LinearClassifier, LinearRegressor))
