"""The support vector machines with scikit-learn's names."""

import dataclasses
from typing import Any

import numpy as np
from sklearn import svm

from downslope._engine.checks import Array, number
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import L1_RATIOS, Recipe, penalized
from downslope.linear._estimators.separate_outputs import SeparateOutputs
from downslope.linear._problem import losses
from downslope.linear._problem.data import Data
from downslope.linear._problem.problem import Problem


class _Liblinear(SeparateOutputs):
    """As in LIBLINEAR, the intercept is the penalized coefficient of a constant feature."""

    intercept_scaling: float
    _coef_dtype = np.float64

    def _problems(self, inputs: Inputs) -> list[Problem]:
        if self.fit_intercept:
            inputs = inputs._replace(data=inputs.data.with_constant(self.intercept_scaling))
        recipe = self._recipe()
        return [
            penalized(dataclasses.replace(problem, fit_intercept=False), recipe)
            for problem in self._against_the_rest(inputs, recipe.loss)
        ]

    def _unpack(self, data: Data, model: Array) -> tuple[Array, Array]:
        w, b = data.unpack(model)
        return (w[:, :-1], self.intercept_scaling * w[:, -1]) if self.fit_intercept else (w, b)

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        self.coef_, self.intercept_ = w, b if self.fit_intercept else 0.0


class LinearSVC(_Liblinear, svm.LinearSVC):  # type: ignore[misc]
    """Minimizes C·Σ hinge or squared hinge + ½‖w‖², or + ‖w‖₁ (Cortes and Vapnik, 1995).

    The arguments and attributes are those of `sklearn.svm.LinearSVC`. As there, the intercept is
    the penalized coefficient of a constant feature, which costs one copy of X. `tol` bounds the
    objective's relative error, `dual` changes nothing, and multi_class="crammer_singer" is refused.

    Examples:
        >>> ds.linear.LinearSVC().fit([[-2], [-1], [1], [2]], [0, 0, 1, 1]).coef_.round(3)
        array([[0.8]])
    """

    def _recipe(self) -> Recipe:
        if self.multi_class != "ovr":
            raise ValueError(f"multi_class={self.multi_class!r} is not supported; use 'ovr'")
        loss = losses.HINGE if self.loss == "hinge" else losses.SQUARED_HINGE
        return Recipe(loss, 1 / self.C, L1_RATIOS[self.penalty], of_sum=True)


class LinearSVR(_Liblinear, svm.LinearSVR):  # type: ignore[misc]
    """Minimizes C·Σ max(|r| - epsilon, 0), or its square, + ½‖w‖² (Drucker et al., 1997).

    The arguments and attributes are those of `sklearn.svm.LinearSVR`. Its intercept, `tol` and
    `dual` are as for `LinearSVC`.

    Examples:
        >>> ds.linear.LinearSVR(C=10).fit([[0], [1], [2]], [1, 3, 5]).coef_.round(3)
        array([2.])
    """

    def _recipe(self) -> Recipe:
        is_squared = self.loss == "squared_epsilon_insensitive"
        loss = losses.squared_epsilon_insensitive if is_squared else losses.epsilon_insensitive
        return Recipe(loss(number("epsilon", self.epsilon, at_least=0)), 1 / self.C, of_sum=True)

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        super()._store_model(w, b, dtype)
        self.coef_ = self.coef_[0]
