"""How the cross-validated estimators score a model on held-out rows."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, make_scorer

from downslope._engine.checks import Array
from downslope.linear._estimators.inputs import likeliest
from downslope.linear._problem.data import Data

# scikit-learn has no public way to take a scorer apart.
_SCORER_PARTS = "_score_func", "_sign", "_response_method", "_kwargs"


def fold_scorer(scoring: Any, classes: Array) -> Any:
    """None stands for the accuracy.

    A metric is told all the classes, since a fold may lack one, and that the last is the positive.
    """
    if scoring is None or (isinstance(scoring, str) and scoring in ("warn", "accuracy")):
        return None
    scorer = get_scorer(scoring)
    if not isinstance(scorer, type(get_scorer("accuracy"))):
        return scorer
    if missing := [name for name in _SCORER_PARTS if not hasattr(scorer, name)]:
        raise RuntimeError(
            f"the scorers of this release of scikit-learn have no {missing[0]}; upgrade downslope, "
            "or give scoring as a function of (estimator, X, y)"
        )
    metric, sign, method, keywords = (getattr(scorer, name) for name in _SCORER_PARTS)
    arguments = inspect.signature(metric).parameters
    if "labels" not in arguments:
        return scorer
    told = {"labels": classes}
    if len(classes) == 2 and "pos_label" in arguments:
        told["pos_label"] = classes[-1]
    return make_scorer(
        metric, greater_is_better=sign == 1, response_method=method, **told | keywords
    )


def accuracy(data: Data, model: Array, rows: Array, labels: Array, weights: Array | None) -> float:
    """On these rows, which are not copied. `labels` are class numbers, and `weights` the rows'."""
    scores = data.scores(*data.unpack(model))[rows]
    chosen = scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0
    return float(np.average(chosen == labels[rows], weights=weights))


def check_routing(params: dict[str, Any]) -> None:
    if params and not get_config()["enable_metadata_routing"]:
        raise ValueError(
            f"Passing {', '.join(params)} to fit is only supported if enable_metadata_routing=True"
        )


class _GivenPredictions(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Lets a scorer, which wants an estimator and its X, judge predictions that are its X."""

    def predict(self, predictions: Array) -> Array:
        return predictions


class _GivenScores(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    def decision_function(self, scores: Array) -> Array:
        return scores

    def predict(self, scores: Array) -> Array:
        return likeliest(self.classes_, scores)


def prediction_scorer(
    scoring: Any, is_classifier: bool, keywords: dict[str, Any]
) -> Callable[[Array, Array], float]:
    """A function of the predictions and the targets. A classifier's are its scores, and ±1."""
    scorer, model = get_scorer(scoring), _GivenScores() if is_classifier else _GivenPredictions()

    def score(predictions: Array, y: Array) -> float:
        if is_classifier:
            model.classes_ = np.arange(max(y[0].size, 2))
            y = model.predict(y)
        return float(scorer(model, predictions, y, **keywords))

    return score
