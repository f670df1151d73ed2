"""The two estimators: their losses, their targets and their predictions."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn import linear_model
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import column_or_1d

from downslope._engine.averages import Average
from downslope._engine.checks import Array, choice, number
from downslope._engine.sets import ConvexSet
from downslope._engine.settings import LearningRate
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.base import LinearModel, if_streams
from downslope.linear._estimators.fitted import primed
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._problem import losses
from downslope.linear._problem.losses import Loss, TweedieLoss
from downslope.linear._solvers.driver import Run

_DEFAULT_EPSILON = 0.1
# Beside residuals this many times as large, Huber's loss is the absolute one, scaled by epsilon.
_DWARFED_EPSILON = 100


def _has_probabilities(estimator: Any) -> bool:
    if estimator.loss != "log_loss":
        raise AttributeError(f"loss={estimator.loss!r} gives no probabilities; use 'log_loss'")
    return True


class LinearClassifier(ClassifierMixin, LinearModel):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·(l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖²).

    Fitted: `coef_`, `intercept_`, `classes_`, `n_iter_`, `history_`, `solver_`, and `gap_`, which
    bounds the objective's distance from the optimum, or is NaN.

    Args:
        loss: "log_loss", which is multinomial for many classes; "hinge" or "squared_hinge", which
            set each class against the rest.
        penalty_factor: A weight for each feature's penalty. 0 leaves the feature unpenalized.
        groups: A label for each feature. ‖w‖₁ becomes the sum of the groups' norms, each times the
            root of its size, so that a group is kept or dropped as a whole (Yuan and Lin, 2006).
        mcp: The concavity γ of the minimax concave penalty, which takes the place of ‖w‖₁ and does
            not shrink coefficients beyond γ·alpha·l1_ratio (Zhang, 2010). 3 is usual.
        solver: "auto"; "cd"; "dual"; "newton"; or minibatches with "sgd", "momentum", "nesterov",
            "adagrad", "rmsprop" or "adam".
        project: A set for the coefficients.
        lr, batch_size, average: For minibatches. "auto" scales the features, and chooses and lowers
            the rate; a number or a schedule applies as given. `average` is True, the number of
            steps after which to start a plain mean, or a `ds.Polyak`, `ds.SWA` or `ds.EMA`.
        max_iter: Epochs, working sets or Newton iterations.
        tol: Relative to the objective. It bounds the duality gap where there is one.
        early_stopping: Hold out `validation_fraction` of the rows, stop when their loss has not
            fallen for `n_iter_no_change` iterations, and keep the best model.
        class_weight: None, "balanced" or a dict by label.
        alpha: The strength of the penalty.
        l1_ratio: The share of it that is L1, which gives exact zeros.
        fit_intercept: Whether to fit an intercept, which is never penalized.
        warm_start: Whether `fit` starts from the last fit's model.
        random_state: The seed for the order of the rows.
        verbose: Whether to show a progress bar.

    Examples:
        >>> X, y = [[0], [1], [3], [4]], ["no", "no", "yes", "yes"]
        >>> model = ds.linear.LinearClassifier().fit(X, y)
        >>> model.predict([[0.5], [3.5]]).tolist()
        ['no', 'yes']
    """

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        penalty_factor: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        mcp: float | None = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """`offset` is added to the scores. It has an entry for each row, or for each score."""
        draft = self._draft()
        inputs = draft._read(X, y, sample_weight, offset)
        draft.classes_ = reading.find_classes(inputs.y)
        return self._solve(draft._problem(inputs), draft)

    @if_streams  # type: ignore[untyped-decorator]
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, offset: Any = None
    ) -> Self:
        """One epoch over this chunk of a stream. The first call needs all the `classes`."""
        draft = self._draft()
        inputs = draft._read(X, y, sample_weight, offset, reset=not hasattr(self, "n_features_in_"))
        draft._check_streamed_classes(classes)
        return self._stream_chunk(draft, inputs)

    def _plain(self) -> Any:
        if self.loss != "log_loss":
            penalty = {"penalty": self.penalty, "alpha": self.alpha, "l1_ratio": self.l1_ratio}
            return linear_model.SGDClassifier(
                self.loss, fit_intercept=self.fit_intercept, **penalty
            )
        return linear_model.LogisticRegression(fit_intercept=self.fit_intercept)

    def _loss(self) -> Loss:
        offered = {
            "log_loss": losses.log_loss(len(self.classes_)),
            "hinge": losses.HINGE,
            "squared_hinge": losses.SQUARED_HINGE,
        }
        return offered[choice("loss", self.loss, offered)]

    def _encode(self, inputs: Inputs, total: Callable[[Any], Any]) -> tuple[Inputs, int]:
        return reading.encode_classes(inputs, self.classes_, self.class_weight, total)

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(coefficients), intercepts.copy()

    def decision_function(self, X: Any, offset: Any = None) -> Array:
        """Each class's score; for two classes, the second's alone."""
        scores = self._scores(X, offset)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any, offset: Any = None) -> Array:
        """The class with the highest score, for each row of X. `offset` is as for `fit`."""
        scores = self.decision_function(X, offset)
        return reading.likeliest(self.classes_, scores)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        """The probability of each class, for each row of X. `offset` is as for `fit`."""
        return np.asarray(np.exp(self.predict_log_proba(X, offset)))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any, offset: Any = None) -> Array:
        """The logarithms of `predict_proba`."""
        scores = self._scores(X, offset)
        if scores.shape[1] == 1:
            return np.asarray(special.log_expit(np.hstack([-scores, scores])))
        return np.asarray(special.log_softmax(scores, axis=1))


class LinearRegressor(RegressorMixin, LinearModel):  # type: ignore[misc]
    """Minimizes the mean loss + alpha·(l1_ratio·‖w‖₁ + ½(1 - l1_ratio)·‖w‖²).

    `LinearClassifier` describes the other arguments and the fitted attributes. If y has a column
    for each of several targets, `coef_` has a row for each.

    Args:
        loss: "squared_error" (½r²), "absolute_error", "huber" (quadratic within `epsilon`),
            "epsilon_insensitive" (zero within `epsilon`) or "quantile". Or half the deviance of a
            distribution whose mean is the exponential of the score: "poisson", "gamma" or
            "tweedie".
        epsilon: In the units of y.
        quantile: For the loss "quantile", the one to estimate.
        power: For "tweedie", whose variance is the mean to this power. It is not between 0 and 1.
        solver: As for `LinearClassifier`, or "direct" for squares with an L2 penalty.

    Examples:
        >>> model = ds.linear.LinearRegressor("poisson", alpha=0)
        >>> years = np.array([1, 2, 1, 4])
        >>> model = model.fit([[0], [0], [1], [1]], [2, 4, 6, 24], offset=np.log(years))
        >>> model.predict([[0], [1]]).round(2)
        array([2., 6.])
    """

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        penalty_factor: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        mcp: float | None = None,
        epsilon: float = _DEFAULT_EPSILON,
        quantile: float = 0.5,
        power: float = 1.5,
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """`offset` is added to the scores. It has an entry for each row, or the shape of y."""
        draft = self._draft()
        return self._solve(draft._problem(draft._read(X, y, sample_weight, offset)), draft)

    @if_streams  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """One epoch over this chunk of a stream, which has one target."""
        draft = self._draft()
        inputs = draft._read(X, y, sample_weight, offset, reset=not hasattr(self, "n_features_in_"))
        if inputs.y.ndim > 1:
            raise ValueError(
                f"y has shape {inputs.y.shape}, but partial_fit takes one target for each model"
            )
        return self._stream_chunk(draft, inputs)

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Inputs:
        options |= {"y_numeric": True, "multi_output": True}
        inputs = super()._read(X, y, sample_weight, offset, **options)
        return (
            inputs._replace(y=column_or_1d(inputs.y, warn=True))
            if inputs.y.shape[1:] == (1,)
            else inputs
        )

    def _loss(self) -> Loss:
        epsilon, power = number("epsilon", self.epsilon, at_least=0), number("power", self.power)
        if self.loss == "huber":
            number("epsilon", epsilon, above=0)
        if 0 < power < 1:
            raise ValueError(
                f"power is {power}, but there is no Tweedie distribution between 0 and 1"
            )
        offered = {
            "squared_error": losses.SQUARED,
            "absolute_error": losses.epsilon_insensitive(0),
            "huber": losses.huber(epsilon),
            "epsilon_insensitive": losses.epsilon_insensitive(epsilon),
            "quantile": losses.quantile(number("quantile", self.quantile, above=0, below=1)),
            "poisson": TweedieLoss.of_power(1),
            "gamma": TweedieLoss.of_power(2),
            "tweedie": TweedieLoss.of_power(power),
        }
        return offered[choice("loss", self.loss, offered)]

    def _encode(self, inputs: Inputs, total: Callable[[Any], Any]) -> tuple[Inputs, int]:
        y, outputs = reading.read_targets(inputs.y, self._loss())
        return inputs._replace(y=y), outputs

    def _plain(self) -> Any:
        loss, shared = self._loss(), {"alpha": self.alpha, "fit_intercept": self.fit_intercept}
        if not isinstance(loss, TweedieLoss):
            return linear_model.ElasticNet(l1_ratio=self.l1_ratio, **shared)
        if np.ndim(self.coef_) > 1:
            raise ValueError("scikit-learn has no estimator with a log link for several targets")
        kind = {"poisson": linear_model.PoissonRegressor, "gamma": linear_model.GammaRegressor}
        tweedie = partial(linear_model.TweedieRegressor, power=self.power, link="log")
        return primed(kind.get(self.loss, tweedie)(**shared), [1, 1])

    def _review(self, run: Run) -> None:
        if self.loss != "huber" or self.epsilon != _DEFAULT_EPSILON or not self.alpha:
            return
        loss = run.objective - run.problem.penalty.value(np.atleast_2d(self.coef_))
        if (
            residual := loss / run.problem.outputs / self.epsilon
        ) > _DWARFED_EPSILON * self.epsilon:
            warnings.warn(
                f"epsilon={self.epsilon} is in the units of y, but the residuals are about "
                f"{residual:.3g}. Nearly every row counts as an outlier, and the loss is so small "
                "that the penalty may outweigh it. Set epsilon to an ordinary residual's size.",
                stacklevel=4,
            )

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(coefficients), intercepts.copy()
        if len(intercepts) == 1:
            self.coef_, self.intercept_ = self.coef_[0], intercepts[0]

    def predict(self, X: Any, offset: Any = None) -> Array:
        """The targets' estimates. For the three distributions, those are their means."""
        scores = self._scores(X, offset)
        return self._loss().prediction(scores[:, 0] if scores.shape[1] == 1 else scores)
