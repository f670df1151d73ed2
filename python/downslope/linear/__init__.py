"""Linear models as scikit-learn estimators, whose passes over the data run in C++."""

from typing import Any as _Any

from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("sklearn"):
    from sklearn import linear_model as _linear_model

    from downslope.linear._estimators.cross_validated import (
        ElasticNetCV,
        LassoCV,
        LogisticRegressionCV,
    )
    from downslope.linear._estimators.elastic_nets import (
        ElasticNet,
        Lasso,
        MultiTaskElasticNet,
        MultiTaskLasso,
    )
    from downslope.linear._estimators.general import LinearClassifier, LinearRegressor
    from downslope.linear._estimators.logistic import LogisticRegression
    from downslope.linear._estimators.path_functions import enet_path, lasso_path
    from downslope.linear._estimators.regressors import (
        GammaRegressor,
        LinearRegression,
        PoissonRegressor,
        QuantileRegressor,
        TweedieRegressor,
    )
    from downslope.linear._estimators.ridge import (
        Ridge,
        RidgeClassifier,
        RidgeClassifierCV,
        RidgeCV,
    )
    from downslope.linear._estimators.sgd import SGDClassifier, SGDRegressor
    from downslope.linear._estimators.support_vectors import LinearSVC, LinearSVR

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
    "LinearSVR",
    "LogisticRegression",
    "LogisticRegressionCV",
    "MultiTaskElasticNet",
    "MultiTaskLasso",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "SGDClassifier",
    "SGDRegressor",
    "TweedieRegressor",
    "enet_path",
    "lasso_path",
]

_publish(__name__, (globals()[name] for name in __all__))
__all__ += [name for name in _linear_model.__all__ if name not in __all__]


def __getattr__(name: str) -> _Any:
    """The other names of `sklearn.linear_model` are its own objects."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_linear_model, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
