"""Logistic regression with scikit-learn's name."""

from typing import Any

import numpy as np
from sklearn import linear_model

from downslope._engine.checks import Array
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import L1_RATIOS, Namesake, Recipe
from downslope.linear._problem import losses


class Logistic(Namesake):
    def set_callbacks(self, *callbacks: object) -> "Logistic":
        """Refuses any `callbacks`, which are for the iterations of scikit-learn's own solver."""
        if callbacks:
            raise ValueError("callbacks are not supported; verbose=1 shows a fit's progress")
        return self

    def _learn_classes(self, labels: Array) -> None:
        super()._learn_classes(labels)
        # scikit-learn had this argument up to 1.7.
        if getattr(self, "multi_class", None) == "ovr" and len(self.classes_) > 2:
            raise ValueError(
                "multi_class='ovr' is not supported; use sklearn.multiclass.OneVsRestClassifier"
            )

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        # A constant added to all classes changes nothing. scikit-learn's intercepts have none.
        super()._store_model(w, b - b.mean() * (len(b) > 1), dtype)


class LogisticRegression(Logistic, linear_model.LogisticRegression):  # type: ignore[misc]
    """Minimizes C·Σ log loss + l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖² (Cox, 1958).

    The arguments and attributes are those of `sklearn.linear_model.LogisticRegression`. `tol`
    bounds the objective's relative error. `solver`, `dual`, `intercept_scaling` and `n_jobs` change
    nothing, so every penalty works with every `solver`, and the intercept is never penalized.

    Examples:
        >>> model = ds.linear.LogisticRegression().fit([[0], [1], [3], [4]], [0, 0, 1, 1])
        >>> model.predict_proba([[2]]).round(3)
        array([[0.5, 0.5]])
    """

    def _recipe(self) -> Recipe:
        loss, penalty = losses.log_loss(len(self.classes_)), getattr(self, "penalty", "deprecated")
        if penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet")
        C = getattr(self, "C", "deprecated")
        alpha = 0 if penalty is None else self.alpha if isinstance(C, str) else 1 / C
        return Recipe(loss, alpha, L1_RATIOS.get(penalty, self.l1_ratio or 0), of_sum=True)

    def _fit_inputs(self, inputs: Inputs) -> None:
        super()._fit_inputs(inputs)
        self.n_iter_ = np.array([self.n_iter_], np.int32)
