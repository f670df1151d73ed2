"""`SGDClassifier` and `SGDRegressor`: their namesakes' objectives, on our solvers and streams."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.base import is_classifier

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import (
    DEFAULT_MAX_ITER,
    L1_RATIOS,
    Recipe,
    effort_for,
    penalized,
)
from downslope.linear._estimators.separate_outputs import SeparateOutputs
from downslope.linear._estimators.streaming import DEFAULT_BATCH_SIZE, Streaming
from downslope.linear._problem import losses
from downslope.linear._problem.losses import Loss
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.runs import Effort
from downslope.linear._solvers.stream import Stream
from downslope.linear._solvers.trainer import MinibatchSettings

_DEFAULT_TOL = 1e-3  # scikit-learn's. It also stands in for None.
_MARGIN_LOSSES = {
    "hinge": losses.HINGE,
    "squared_hinge": losses.SQUARED_HINGE,
    "log_loss": losses.LOGISTIC,
    "modified_huber": losses.MODIFIED_HUBER,
}
_LOSSES_WITH_EPSILON = {
    "huber": losses.huber,
    "epsilon_insensitive": losses.epsilon_insensitive,
    "squared_epsilon_insensitive": losses.squared_epsilon_insensitive,
}


class _Stochastic(Streaming, SeparateOutputs):
    alpha: float
    early_stopping: bool
    epsilon: float
    l1_ratio: float | None
    learning_rate: str
    loss: str
    max_iter: int
    penalty: str | None
    t_: float
    tol: float | None
    warm_start: bool
    _streamed_dtype: str

    @property
    def _has_no_objective(self) -> bool:
        """These are rules for steps. The perceptron's loss is least for a model of zeros."""
        return self.loss == "perceptron" or self.learning_rate in ("pa1", "pa2")

    def _as_the_namesake(self, method: str, *arguments: Any) -> Self:
        if hasattr(self, "coef_"):  # A wide stream writes it now.
            vars(self).pop("_wide", None)
        return getattr(self._namesake(), method)(self, *arguments)  # type: ignore[no-any-return]

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the model, and return it.

        Args:
            X, y, sample_weight: As for `Ridge.fit`.
            coef_init, intercept_init: Where the fit starts.
        """
        if self._has_no_objective:
            return self._as_the_namesake("fit", X, y, coef_init, intercept_init, sample_weight)
        draft = self._draft()
        draft._check_arguments()
        inputs = draft._read(X, y, sample_weight, None)
        draft._learn_classes(inputs.y)
        problems = draft._problems(inputs)
        first, start = problems[0], draft._start(problems, coef_init, intercept_init)
        vars(draft).pop("_wide", None)
        draft.n_iter_, _ = draft._fit_problems(problems, start)
        draft._stream = Stream.after_fit(first, draft._checksum())
        draft.t_ = 1.0 + draft.n_iter_ * first.data.rows
        self._adopt(draft)
        return self

    def _start(self, problems: list[Problem], w: Any, b: Any) -> Array | None:
        if self.warm_start and hasattr(self, "coef_"):
            w, b = self.coef_ if w is None else w, self.intercept_ if b is None else b
        data, outputs = problems[0].data, sum(problem.outputs for problem in problems)
        if w is None and b is None:
            return None
        parts = []
        for name, given, shape in (
            ("coef_init", w, (outputs, data.columns)),
            ("intercept_init", b, (outputs,)),
        ):
            values = np.zeros(shape) if given is None else reading.finite_values(name, given)
            if values.size != np.prod(shape) or (outputs > 1 and values.shape != shape):
                raise ValueError(f"Provided {name} does not match dataset, which needs {shape}")
            parts.append(values.reshape(shape))
        return data.pack(parts[0], parts[1] * self.fit_intercept)

    def _warm_start(self, problem: Problem) -> None:
        """`_start` has seen to that."""

    def _recipe(self) -> Recipe:
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("l1_ratio must be set when penalty is 'elasticnet'")
        loss = _MARGIN_LOSSES.get(self.loss, losses.SQUARED)
        if self.loss in _LOSSES_WITH_EPSILON:
            loss = _LOSSES_WITH_EPSILON[self.loss](self.epsilon)
        ratio = L1_RATIOS.get(self.penalty or "l2", self.l1_ratio or 0)
        return Recipe(loss, 0 if self.penalty is None else self.alpha, ratio)

    def _problems(self, inputs: Inputs) -> list[Problem]:
        """The weighted losses are divided by the number of rows, and not by the weights' sum."""
        recipe = self._recipe()
        recipe = recipe._replace(alpha=recipe.alpha * inputs.data.rows, of_sum=True)
        return [penalized(part, recipe) for part in self._against_the_rest(inputs, recipe.loss)]

    def _effort(self, problem: Problem) -> Effort:
        """An epoch of the namesake's and an iteration of ours have nothing in common."""
        tol, most = self.tol or _DEFAULT_TOL, max(self.max_iter, DEFAULT_MAX_ITER)
        return effort_for(problem, tol, most, self.random_state, is_stochastic=True)

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        self.coef_ = np.ascontiguousarray(w if is_classifier(self) else w[0], dtype)
        self.intercept_ = b.copy()

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        self._store_model(coefficients, intercepts, self._streamed_dtype)

    def _learn(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        draft = self._draft()
        draft._check_arguments()
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit")
        inputs = draft._read(X, y, sample_weight, None, reset=not hasattr(self, "n_features_in_"))
        recipe, draft._streamed_dtype = draft._recipe(), inputs.data.X.dtype.str
        if is_classifier(self):
            draft._check_streamed_classes(classes)
            recipe = recipe._replace(loss=Loss(*dataclasses.astuple(recipe.loss)))  # On labels.
        problem = penalized(draft._problem(inputs, recipe.loss, may_be_empty=True), recipe)
        draft._learn_chunk(problem, MinibatchSettings("adagrad", None, DEFAULT_BATCH_SIZE, False))
        draft.n_iter_, draft.t_ = 1, getattr(self, "t_", 1.0) + inputs.data.rows
        self._adopt(draft)
        return self


class SGDClassifier(_Stochastic, linear_model.SGDClassifier):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·penalty, for each class against the rest (Zhang, 2004).

    The arguments and attributes are those of `sklearn.linear_model.SGDClassifier`. `fit` goes to
    the optimum, within a share `tol` of its objective. So the settings of the steps change nothing:
    `learning_rate`, `eta0`, `power_t`, `shuffle`, `average`, `early_stopping`, and a `max_iter`
    below 1,000. The perceptron and the passive-aggressive rates run scikit-learn's own code.

    Examples:
        >>> ds.linear.SGDClassifier().fit([[0], [1], [3], [4]], [0, 0, 1, 1]).coef_.round(3)
        array([[1.]])
    """

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """As `LinearClassifier.partial_fit`, with X, y, `classes` and `sample_weight`."""
        if self._has_no_objective:
            return self._as_the_namesake("partial_fit", X, y, classes, sample_weight)
        return self._learn(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> Array:
        """Each class's score for the rows of X; for two classes, the second's alone."""
        if "coef_" in vars(self):
            return np.asarray(super().decision_function(X))
        scores = self._scores(X, None)
        return scores[:, 0] if scores.shape[1] == 1 else scores


class SGDRegressor(_Stochastic, linear_model.SGDRegressor):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·penalty (Zhang, 2004).

    The arguments and attributes are those of `sklearn.linear_model.SGDRegressor`. As for
    `SGDClassifier`, `fit` goes to the optimum, and the settings of the steps change nothing.

    Examples:
        >>> ds.linear.SGDRegressor().fit([[0], [100], [200]], [1, 201, 401]).coef_.round(3)
        array([2.])
    """

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """As `LinearRegressor.partial_fit`, with X, y and `sample_weight`."""
        if self._has_no_objective:
            return self._as_the_namesake("partial_fit", X, y, sample_weight)
        return self._learn(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """The target's estimate for each row of X."""
        if "coef_" in vars(self):
            return np.asarray(super().predict(X))
        return self._scores(X, None)[:, 0]
