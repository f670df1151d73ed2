"""The estimators with scikit-learn's names that run ridge regression."""

import functools
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config, linear_model
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.fitted import primed
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import Recipe, effort_for, penalized
from downslope.linear._estimators.scoring import check_routing, prediction_scorer
from downslope.linear._estimators.separate_outputs import SeparateOutputs
from downslope.linear._problem.losses import SQUARED, Loss
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.in_turn import Outcome
from downslope.linear._solvers.least_norm import least_norm_solution
from downslope.linear._solvers.leave_one_out import leave_one_out
from downslope.linear._solvers.runs import Effort

_CUTOFF = 1e-12  # Without a penalty. A singular value below this share is rounding error.
_DEFAULT_TOL = 1e-4  # `Ridge`'s, for the classes that have none.


class _Ridge(SeparateOutputs):
    _takes_several_targets = True

    def _alphas(self) -> Any:
        return vars(self)["alpha"]

    def _effort(self, problem: Problem) -> Effort:
        # `tol` bounds a residual, and the objective's error is its square.
        given = vars(self).get
        tol = given("tol", _DEFAULT_TOL) ** 2
        return effort_for(problem, tol, given("max_iter"), given("random_state"))

    def _problems(self, inputs: Inputs) -> list[Problem]:
        return self._penalized(self._problem(inputs, SQUARED))

    def _penalized(self, problem: Problem) -> list[Problem]:
        alphas = reading.finite_values("alpha", self._alphas()).ravel()
        if len(alphas) not in (1, problem.outputs):
            raise ValueError(
                f"alpha must be one number or {problem.outputs}, for the targets, not {len(alphas)}"
            )
        if (alphas < 0).any():
            raise ValueError("alpha may not be negative")
        parts = zip([problem] if len(alphas) == 1 else problem.binary_parts, alphas, strict=True)
        return [penalized(part, Recipe(SQUARED, alpha, of_sum=True)) for part, alpha in parts]

    def _fit_inputs(self, inputs: Inputs) -> None:
        iterations, name = self._fit_problems(self._problems(inputs))
        self.solver_, self.n_iter_ = name, np.full(len(np.atleast_2d(self.coef_)), iterations)

    def _effort_in_turn(self, problems: list[Problem]) -> Effort | None:
        has_ridge = all(problem.penalty.has_ridge for problem in problems)
        return super()._effort_in_turn(problems) if has_ridge else None

    def _solve_part(self, problem: Problem, start: Array | None) -> tuple[Array, Outcome]:
        """Without a penalty, the model is the shortest."""
        if problem.penalty.is_smooth and not problem.penalty.has_ridge:
            start, *_, is_solved = least_norm_solution(problem, _CUTOFF)
            if is_solved:
                return start, (1, "direct")
        return super()._solve_part(problem, start)


class _OnSigns(_Ridge):
    """Regression on a target of ±1 for each class, or for each label of a multilabel y."""

    class_weight: Any
    decision_function: Any
    _is_multilabel = False

    @functools.cached_property
    def classes_(self) -> Array:  # type: ignore[override]
        """The labels. `fit` stores them, which the property of scikit-learn 1.6 does not allow."""
        raise AttributeError(f"this {type(self).__name__} has no classes_ until it is fitted")

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Inputs:
        y = y.toarray() if sparse.issparse(y) else y
        inputs = super()._read(X, y, sample_weight, offset, **options)
        if inputs.y.shape[1:] == (1,):
            return inputs._replace(y=column_or_1d(inputs.y, warn=True))
        if inputs.y.ndim == 2 and (kind := type_of_target(inputs.y)) != "multilabel-indicator":
            raise ValueError(f"y is {kind}, but must be labels or a matrix of 0 and 1")
        return inputs

    def _learn_classes(self, labels: Array) -> None:
        self._is_multilabel = labels.ndim == 2
        self.classes_ = (
            np.arange(labels.shape[1]) if labels.ndim == 2 else reading.find_classes(labels, 1)
        )

    def _weights(self, inputs: Inputs) -> Array:
        if not self.class_weight:
            return inputs.weights
        return np.asarray(inputs.weights * compute_sample_weight(self.class_weight, inputs.y))

    def _encode(self, inputs: Inputs, loss: Loss) -> tuple[Inputs, int]:
        signs = reading.read_signs(inputs.y, self.classes_)
        return inputs._replace(y=signs, weights=self._weights(inputs)), signs[0].size

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        self.coef_ = np.ascontiguousarray(w[0] if len(w) == 1 else w, dtype)
        self.intercept_ = b.astype(dtype) if self.fit_intercept else 0.0

    def predict(self, X: Any) -> Array:
        """The class with the highest score, for each row of X; or each label's 0 or 1."""
        scores = self.decision_function(X)
        if self._is_multilabel:
            return np.asarray(scores > 0, int)
        return reading.likeliest(self.classes_, scores * (len(self.classes_) > 1))

    def _plain(self) -> Any:
        y = np.eye(len(self.classes_), dtype=int) if self._is_multilabel else self.classes_
        plain = super()._plain()
        return primed(type(plain)(), y).set_params(**plain.get_params(False))


class _LeavesOneOut(_Ridge):
    alphas: Any
    cv: Any
    scoring: Any
    store_cv_results: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose alpha, fit the model to all rows, and return it.

        Args:
            X, y, sample_weight: As for `Ridge.fit`.
            params: For the splitter and the scorer, if scikit-learn's metadata routing is enabled.
        """
        draft = self._draft()
        draft._check_arguments()
        check_routing(params)
        inputs = draft._read(X, y, sample_weight, None)
        draft._learn_classes(inputs.y)
        problem, alphas = draft._problem(inputs, SQUARED), draft._grid()
        if sample_weight is not None or getattr(self, "class_weight", None):
            params["sample_weight"] = problem.weights * problem.weight_sum
        if self.cv is None:
            draft._select_by_rows(problem, alphas, params)
            if self.store_cv_results and inputs.y.ndim == 1 and not is_classifier(self):
                draft.cv_results_ = draft.cv_results_[:, 0]
        else:
            draft._select_by_folds(inputs, alphas, params)
        draft._fit_problems(draft._penalized(problem))
        if self.fit_intercept and inputs.y.ndim == 2:
            draft.intercept_ = np.atleast_1d(draft.intercept_)
        self._adopt(draft)
        return self

    def _alphas(self) -> Any:
        return self.alpha_

    def _grid(self) -> Array:
        alphas = reading.finite_values("alphas", self.alphas).ravel()
        if not alphas.size:
            raise ValueError("alphas is empty")
        if len(wrong := np.flatnonzero(alphas <= 0 if self.cv is None else alphas < 0)):
            limit = "> 0.0" if self.cv is None else ">= 0.0"
            raise ValueError(f"alphas[{wrong[0]}] == {alphas[wrong[0]]}, must be {limit}.")
        return alphas

    def _select_by_rows(self, problem: Problem, alphas: Array, params: dict[str, Any]) -> None:
        if get_config()["enable_metadata_routing"]:
            params = process_routing(self, "fit", **params).scorer.score
        y, weights = problem.seen.y, problem.weights * problem.weight_sum
        targets, scores, kept = y.reshape(len(y), -1), [], []
        is_apart = getattr(self, "alpha_per_target", False) and problem.outputs > 1
        scorer = self.scoring and prediction_scorer(self.scoring, is_classifier(self), params)
        for errors in leave_one_out(problem, alphas / problem.weight_sum):
            values = targets - errors if scorer else weights[:, None] * errors**2
            if not scorer:
                scores.append(-values.mean(axis=0 if is_apart else None))
            elif is_apart:
                scores.append([*map(scorer, values.T, targets.T)])
            else:
                scores.append(scorer(values.reshape(y.shape), y))
            if self.store_cv_results:
                kept.append(values.astype(problem.data.X.dtype))
        best = np.argmax(np.where(np.isnan(scores), -np.inf, scores), axis=0)
        self.alpha_: Any = alphas[best] if is_apart else float(alphas[best])
        self.best_score_ = np.nanmax(scores, axis=0)
        if kept:
            self.cv_results_ = np.stack(kept, axis=-1)

    def _select_by_folds(self, inputs: Inputs, alphas: Array, params: dict[str, Any]) -> None:
        for name in ("store_cv_results", "alpha_per_target"):
            if getattr(self, name, False):
                raise ValueError(f"cv!=None and {name}=True are incompatible")
        model = (RidgeClassifier if is_classifier(self) else Ridge)(
            fit_intercept=self.fit_intercept
        )
        if get_config()["enable_metadata_routing"]:
            model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(
            model, {"alpha": alphas}, cv=self.cv, scoring=self.scoring, refit=False
        )
        search.fit(inputs.data.X, inputs.y, **params)
        self.alpha_, self.best_score_ = search.best_params_["alpha"], search.best_score_


class Ridge(_Ridge, linear_model.Ridge):  # type: ignore[misc]
    """Minimizes Σr² + alpha·‖w‖² (Hoerl and Kennard, 1970).

    The arguments and attributes are those of `sklearn.linear_model.Ridge`. `solver` and `copy_X`
    change nothing, and `solver_` has one of `LinearRegressor`'s names.

    Examples:
        >>> ds.linear.Ridge(alpha=2).fit([[0], [1], [2]], [0, 1, 2]).coef_.round(3)
        array([0.5])
    """


class RidgeClassifier(_OnSigns, linear_model.RidgeClassifier):  # type: ignore[misc]
    """`Ridge` on a target of ±1 for each class (Rifkin, Yeo and Poggio, 2003).

    The arguments and attributes are those of `sklearn.linear_model.RidgeClassifier`.

    Examples:
        >>> ds.linear.RidgeClassifier().fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[5]])
        array([1])
    """


class RidgeCV(_LeavesOneOut, linear_model.RidgeCV):  # type: ignore[misc]
    """`Ridge` at the alpha with the best leave-one-out score (Golub, Heath and Wahba, 1979).

    The arguments and attributes are those of `sklearn.linear_model.RidgeCV`. Without `cv`, it holds
    a few matrices of features² or rows², whichever is less. `gcv_mode` changes nothing.

    Examples:
        >>> ds.linear.RidgeCV().fit([[0], [1], [2], [3]], [0, 1, 2, 3]).alpha_
        0.1
    """


class RidgeClassifierCV(_LeavesOneOut, _OnSigns, linear_model.RidgeClassifierCV):  # type: ignore[misc]
    """`RidgeClassifier` at the alpha that `RidgeCV` would choose (Rifkin and Lippert, 2007).

    The arguments and attributes are those of `sklearn.linear_model.RidgeClassifierCV`.

    Examples:
        >>> ds.linear.RidgeClassifierCV().fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[5]])
        array([1])
    """
