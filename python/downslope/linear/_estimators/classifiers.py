"""The classifiers with scikit-learn's names."""

import dataclasses
from typing import Any

import numpy as np
from sklearn import linear_model, svm

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import Namesake, Recipe, plain_penalty
from downslope.linear._problem import losses
from downslope.linear._problem.losses import Loss

# What `penalty` means for `l1_ratio`, in the releases of scikit-learn that have the argument.
L1_RATIOS = {"l1": 1.0, "l2": 0.0}


class Logistic(Namesake):
    classes_: Array

    def set_callbacks(self, *callbacks: object) -> "Logistic":
        """Refuses any `callbacks`, which are for the iterations of scikit-learn's own solver."""
        if callbacks:
            raise ValueError("callbacks are not supported; verbose=1 shows a fit's progress")
        return self

    def _learn_classes(self, inputs: Inputs) -> Loss:
        self.classes_ = reading.find_classes(inputs.y)
        # scikit-learn had this argument up to 1.7.
        if getattr(self, "multi_class", None) == "ovr" and len(self.classes_) > 2:
            raise ValueError(
                "multi_class='ovr' is not supported; use sklearn.multiclass.OneVsRestClassifier"
            )
        return losses.log_loss(len(self.classes_))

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

    def _fit(self, inputs: Inputs) -> None:
        loss, penalty = self._learn_classes(inputs), getattr(self, "penalty", "deprecated")
        if penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be specified when penalty is elasticnet")
        C = getattr(self, "C", "deprecated")
        alpha = 0 if penalty is None else self.alpha if isinstance(C, str) else 1 / C
        recipe = Recipe(loss, alpha, L1_RATIOS.get(penalty, self.l1_ratio or 0), of_sum=True)
        self._store([self._solve(self._problem(inputs, loss), recipe)])
        self.n_iter_ = np.array([self.n_iter_], np.int32)


class LinearSVC(Namesake, svm.LinearSVC):  # type: ignore[misc]
    """Minimizes C·Σ hinge or squared hinge + ½‖w‖², or + ‖w‖₁ (Cortes and Vapnik, 1995).

    The arguments and attributes are those of `sklearn.svm.LinearSVC`. As there, the intercept is
    the penalized coefficient of a constant feature, which costs one copy of X. `tol` bounds the
    objective's relative error, `dual` changes nothing, and multi_class="crammer_singer" is refused.

    Examples:
        >>> ds.linear.LinearSVC().fit([[-2], [-1], [1], [2]], [0, 0, 1, 1]).coef_.round(3)
        array([[0.8]])
    """

    def _fit(self, inputs: Inputs) -> None:
        if self.multi_class != "ovr":
            raise ValueError(f"multi_class={self.multi_class!r} is not supported; use 'ovr'")
        self.classes_ = reading.find_classes(inputs.y)
        loss = losses.HINGE if self.loss == "hinge" else losses.SQUARED_HINGE
        if self.fit_intercept:
            inputs = inputs._replace(data=inputs.data.with_constant(self.intercept_scaling))
        if len(self.classes_) == 2 or self.class_weight is None:
            problems = [self._problem(inputs, loss)]
        else:  # In LIBLINEAR a class has its weight only in its own problem, against the rest.
            labels = reading.read_labels(inputs.y, self.classes_)
            factors = reading.class_factors(
                self.class_weight, self.classes_, labels, inputs.weights
            )
            penalty = plain_penalty((1, inputs.data.columns), positive=False)
            problems = [
                reading.make_problem(
                    inputs._replace(
                        y=np.where(labels == k, 1.0, -1.0),
                        weights=inputs.weights * np.where(labels == k, factor, 1),
                    ),
                    loss,
                    penalty,
                    False,
                )
                for k, factor in enumerate(factors)
            ]
        recipe = Recipe(loss, 1 / self.C, L1_RATIOS[self.penalty], of_sum=True)
        self._store(
            [self._solve(dataclasses.replace(p, fit_intercept=False), recipe) for p in problems]
        )

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        self.coef_ = np.ascontiguousarray(w[:, : self.n_features_in_])
        self.intercept_ = self.intercept_scaling * w[:, -1] if self.fit_intercept else 0.0
