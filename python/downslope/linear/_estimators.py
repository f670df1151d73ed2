"""The two estimators: their losses, their targets and their predictions."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from downslope._engine.averages import Average
from downslope._engine.checks import Array, choice, number, packed, real_array
from downslope._engine.sets import ConvexSet
from downslope._engine.settings import LearningRate
from downslope.linear._base import LinearModel, if_streams
from downslope.linear._task import Loss


def _has_probabilities(estimator: Any) -> bool:
    if estimator.loss != "log_loss":
        raise AttributeError(f"loss={estimator.loss!r} gives no probabilities; use 'log_loss'")
    return True


class LinearClassifier(ClassifierMixin, LinearModel):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·(l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖²).

    loss: "log_loss", which is multinomial for many classes; "hinge" or "squared_hinge", which set
        each class against the rest.
    solver: "auto"; "dual"; "newton"; or minibatches with "sgd", "momentum", "nesterov", "adagrad",
        "rmsprop" or "adam".
    project: A set for the coefficients.
    lr, batch_size, average: For minibatches. "auto" scales the features, and chooses and lowers
        the rate; a number or a schedule applies as given. `average` is True, the number of steps
        after which to start a plain mean, or a `ds.Polyak`, `ds.SWA` or `ds.EMA`.
    max_iter: Epochs, or Newton iterations.
    tol: Relative to the objective. It bounds the duality gap where there is one.
    early_stopping: Hold out `validation_fraction` of the rows, stop when their loss has not fallen
        for `n_iter_no_change` iterations, and keep the best model.
    class_weight: None, "balanced" or a dict by label.

    Fitted: `coef_`, `intercept_`, `classes_`, `n_iter_`, `history_`, `solver_`, and `gap_`, which
    bounds the objective's distance from the optimum, or is NaN.
    """

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        solver: str = "auto",
        project: ConvexSet | None = None,
        lr: LearningRate | str = "auto",
        batch_size: int | None = None,
        average: Average | bool | int = False,
        max_iter: int = 1000,
        tol: float | None = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        class_weight: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool | int = False,
    ) -> None:
        self._keep_arguments(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        draft = self._draft()
        data, y, weights = draft._read(X, y, sample_weight, reset=True)
        draft._learn_classes(y)
        return self._solve(draft._task(data, y, weights), draft)

    @if_streams  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One epoch over this chunk of a stream. The first call needs all the `classes`."""
        draft, first = self._draft(), not hasattr(self, "classes_")
        data, y, weights = draft._read(
            X, y, sample_weight, reset=not hasattr(self, "n_features_in_")
        )
        if first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if first:
            draft._learn_classes(np.asarray(classes))
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}")
        if isinstance(self.class_weight, str):
            raise ValueError("class_weight='balanced' needs all the labels; give a dict instead")
        return self._learn_chunk(draft, data, y, weights)

    def _learn_classes(self, labels: Array) -> None:
        self.classes_ = np.unique(labels)
        # Twice, since the check warns of labels that are nearly all distinct.
        check_classification_targets(np.tile(self.classes_, 2))
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_}; at least two are needed")

    def _loss(self) -> Loss:
        losses = {
            "log_loss": Loss("softmax", 0.5) if len(self.classes_) > 2 else Loss("logistic", 0.25),
            "hinge": Loss("hinge", math.inf),
            "squared_hinge": Loss("squared_hinge", 2, steepest=math.inf),
        }
        return losses[choice("loss", self.loss, losses)]

    def _encode(
        self, y: Array, weights: Array, total: Callable[[Any], Any]
    ) -> tuple[Array, Array, int]:
        classes = self.classes_
        numbers = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
        if (unknown := y[classes[numbers] != y]).size:
            raise ValueError(f"y has the label {unknown[0]!r}, which is not in {classes!r}")
        if isinstance(self.class_weight, str):
            choice("class_weight", self.class_weight, ("balanced",))
            masses = total(np.bincount(numbers, weights, len(classes)))
            weights = weights / np.maximum(masses, 1e-300)[numbers] * np.mean(masses)
        elif self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
            weights = (
                weights
                * np.array([number("a class weight", f, at_least=0) for f in factors])[numbers]
            )
        if len(classes) == 2:
            return 2.0 * numbers - 1, weights, 1
        return numbers.astype(np.float64), weights, len(classes)

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(coefficients), intercepts.copy()

    def decision_function(self, X: Any) -> Array:
        """Each class's score; for two classes, the second's alone."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Array:
        scores = self.decision_function(X)
        chosen = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
        return np.asarray(self.classes_[chosen])

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        return np.asarray(np.exp(self.predict_log_proba(X)))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        scores = self._scores(X)
        if scores.shape[1] == 1:
            return np.asarray(special.log_expit(np.hstack([-scores, scores])))
        return np.asarray(special.log_softmax(scores, axis=1))


class LinearRegressor(RegressorMixin, LinearModel):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·(l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖²).

    loss: "squared_error" (½r²), "absolute_error", "huber" (quadratic within `epsilon`),
        "epsilon_insensitive" (zero within `epsilon`) or "quantile".

    `LinearClassifier` describes the other arguments and the fitted attributes.
    """

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        epsilon: float = 0.1,
        quantile: float = 0.5,
        fit_intercept: bool = True,
        solver: str = "auto",
        project: ConvexSet | None = None,
        lr: LearningRate | str = "auto",
        batch_size: int | None = None,
        average: Average | bool | int = False,
        max_iter: int = 1000,
        tol: float | None = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool | int = False,
    ) -> None:
        self._keep_arguments(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        draft = self._draft()
        return self._solve(draft._task(*draft._read(X, y, sample_weight, reset=True)), draft)

    @if_streams  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch over this chunk of a stream."""
        draft = self._draft()
        read = draft._read(X, y, sample_weight, reset=not hasattr(self, "n_features_in_"))
        return self._learn_chunk(draft, *read)

    def _loss(self) -> Loss:
        epsilon = number("epsilon", self.epsilon, at_least=0)
        if self.loss == "huber":
            number("epsilon", epsilon, above=0)
        losses = {
            "squared_error": Loss("squared", 1, steepest=math.inf),
            "absolute_error": Loss("epsilon_insensitive", math.inf),
            "huber": Loss("huber", 1, epsilon, epsilon),
            "epsilon_insensitive": Loss("epsilon_insensitive", math.inf, epsilon),
            "quantile": Loss(
                "quantile", math.inf, number("quantile", self.quantile, above=0, below=1)
            ),
        }
        return losses[choice("loss", self.loss, losses)]

    def _encode(
        self, y: Array, weights: Array, total: Callable[[Any], Any]
    ) -> tuple[Array, Array, int]:
        targets = packed(real_array("y", y), np.float64)
        if not np.abs(targets).max(initial=0) < 1e150:
            raise ValueError("y contains NaN, infinity or a value too large to square")
        return targets, weights, 1

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        self.coef_, self.intercept_ = coefficients[0], np.float64(intercepts[0])

    def predict(self, X: Any) -> Array:
        return self._scores(X)[:, 0]
