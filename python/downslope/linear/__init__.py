"""Linear models as scikit-learn estimators, whose passes over the data run in C++."""

from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("sklearn"):
    from downslope.linear._estimators.classifiers import LinearSVC, LogisticRegression
    from downslope.linear._estimators.cross_validated import (
        ElasticNetCV,
        LassoCV,
        LogisticRegressionCV,
    )
    from downslope.linear._estimators.general import LinearClassifier, LinearRegressor
    from downslope.linear._estimators.path_functions import enet_path, lasso_path
    from downslope.linear._estimators.regressors import (
        ElasticNet,
        GammaRegressor,
        Lasso,
        LinearRegression,
        PoissonRegressor,
        QuantileRegressor,
        Ridge,
        TweedieRegressor,
    )

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LinearClassifier",
    "LinearRegression",
    "LinearRegressor",
    "LinearSVC",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "TweedieRegressor",
    "enet_path",
    "lasso_path",
]

_publish(__name__, (globals()[name] for name in __all__))
