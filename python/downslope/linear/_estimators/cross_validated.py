"""The estimators with scikit-learn's names that choose their penalty by cross-validation."""

import functools
import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn import config_context, get_config, linear_model
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import process_routing

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.logistic import Logistic, LogisticRegression
from downslope.linear._estimators.namesake import L1_RATIOS, Namesake, Recipe, penalized
from downslope.linear._estimators.path_functions import alpha_grids, enet_path, lasso_path
from downslope.linear._estimators.scoring import accuracy, check_routing, fold_scorer
from downslope.linear._problem.losses import SQUARED, log_loss
from downslope.linear._solvers.paths import Fit, Fold, Paths, squared_errors, with_grams

_DECADES = 4  # scikit-learn's grid of C reaches this many powers of ten to either side of 1.


class _CrossValidated(Namesake):
    cv: Any
    n_jobs: int | None
    verbose: int

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose the penalty, fit the model to all rows, and return it.

        Args:
            X, y, sample_weight: As for `Ridge.fit`.
            params: For the splitter and the scorer, such as `groups`, if scikit-learn's metadata
                routing is enabled.
        """
        draft, routed = self._draft(), {}
        draft._check_arguments()
        check_routing(params)
        draft._learn_classes((inputs := draft._read(X, y, sample_weight, None)).y)
        scoring = {} if sample_weight is None else {"sample_weight": inputs.weights}
        has_scorer = getattr(self, "scoring", None) not in (None, "warn")
        if get_config()["enable_metadata_routing"] and (params or has_scorer):
            found = process_routing(self, "fit", **scoring, **params)
            routed, scoring = found.splitter.split, found.scorer.score if has_scorer else scoring
        splitter, rows = (
            check_cv(self.cv, inputs.y, classifier=is_classifier(self)),
            np.arange(inputs.data.rows),
        )
        splits = [
            (rows[train], rows[test])
            for train, test in splitter.split(inputs.data.X, inputs.y, **routed)
        ]
        if not splits:
            raise ValueError("cv gives no folds")
        draft._select(inputs, splits, scoring)
        self._adopt(draft)
        return self

    def _select(
        self, inputs: Inputs, splits: list[tuple[Array, Array]], scoring: dict[str, Any]
    ) -> None:
        """`scoring` holds the keywords for the scorer."""
        raise NotImplementedError

    @property
    def _threads(self) -> int | None:
        return self.n_jobs if self.n_jobs and self.n_jobs > 0 else None


def _for_rows(value: Any, rows: Array, count: int) -> Any:
    """The scorer's keyword on a fold, if it has an entry for each of `count` rows."""
    return np.asarray(value)[rows] if np.shape(value)[:1] == (count,) else value


def _ratios(name: str, given: Any) -> Array:
    ratios = reading.finite_values(name, given).ravel()
    if not ratios.size or ratios.min() < 0 or ratios.max() > 1:
        raise ValueError(f"{name} must hold numbers from 0 to 1, not {given!r}")
    return ratios


class _LeastSquaresCV(_CrossValidated):
    alphas: Any
    eps: float

    def _recipe(self) -> Recipe:
        return Recipe(SQUARED, float(self.alpha_), getattr(self, "l1_ratio_", 1))

    def _select(
        self, inputs: Inputs, splits: list[tuple[Array, Array]], scoring: dict[str, Any]
    ) -> None:
        problem, ratios = (
            self._problem(inputs, SQUARED),
            _ratios("l1_ratio", getattr(self, "l1_ratio", 1)),
        )
        grids = alpha_grids(problem, self.alphas, getattr(self, "n_alphas", None), self.eps, ratios)
        folds = [
            Fold(*split, grid, ratio)
            for ratio, grid in zip(ratios, grids, strict=True)
            for split in splits
        ]
        with Paths(self._effort(problem), grids.size * len(splits), self.verbose) as paths:
            found = paths.cross_validate(
                problem,
                with_grams(problem, folds),
                functools.partial(squared_errors, problem),
                self._threads,
            )
        errors = np.reshape(found, (len(ratios), len(splits), -1))
        best = np.unravel_index(errors.mean(axis=1).argmin(), grids.shape)
        self.mse_path_, self.alpha_ = np.squeeze(errors.swapaxes(1, 2)), grids[best]
        self.alphas_ = grids[0] if len(ratios) == 1 or np.ndim(self.alphas) else grids
        if hasattr(self, "l1_ratio"):
            self.l1_ratio_ = ratios[best[0]]
        self._store_run(run := self._solve(penalized(problem, self._recipe())))
        self.dual_gap_ = run.gap


class ElasticNetCV(_LeastSquaresCV, linear_model.ElasticNetCV):  # type: ignore[misc]
    """`ElasticNet` at the alpha and l1_ratio with the least cross-validated squared error.

    The arguments and attributes are those of `sklearn.linear_model.ElasticNetCV`. The folds run on
    all threads, or on at most `n_jobs`. `verbose` shows a progress bar.

    Examples:
        >>> X = np.arange(20.0)[:, None]
        >>> float(ds.linear.ElasticNetCV(l1_ratio=[0.5, 1], alphas=[1, 0.1]).fit(X, X[:, 0]).alpha_)
        0.1
    """

    path = staticmethod(enet_path)


class LassoCV(_LeastSquaresCV, linear_model.LassoCV):  # type: ignore[misc]
    """`Lasso` at the alpha with the least cross-validated squared error.

    The arguments and attributes are those of `sklearn.linear_model.LassoCV`. The folds run on all
    threads, or on at most `n_jobs`. `verbose` shows a progress bar.

    Examples:
        >>> X = np.arange(20.0)[:, None]
        >>> ds.linear.LassoCV().fit(X, 3 * X[:, 0]).coef_.round(2)
        array([3.])
    """

    path = staticmethod(lasso_path)


class LogisticRegressionCV(_CrossValidated, Logistic, linear_model.LogisticRegressionCV):  # type: ignore[misc]
    """`LogisticRegression` at the C and l1_ratio with the best cross-validated score.

    The arguments and attributes are those of `sklearn.linear_model.LogisticRegressionCV`. The folds
    run on all threads, or on at most `n_jobs`. With a `scoring`, each copies its held-out rows.

    Examples:
        >>> X = np.arange(20.0)[:, None]
        >>> ds.linear.LogisticRegressionCV().fit(X, X[:, 0] > 9).predict([[2], [17]])
        array([False,  True])
    """

    def _recipe(self) -> Recipe:
        chosen = vars(self).get("alpha_")
        alpha = 1 / np.mean(self.C_) if chosen is None else np.mean(chosen)
        l1_ratio = np.ravel(self.l1_ratio_)[0] or 0
        return Recipe(log_loss(len(self.classes_)), alpha, l1_ratio, of_sum=True)

    def _grid(self) -> tuple[Array, Array | None]:
        """The values of 1 / C, and those of l1_ratio if any are given."""
        name = "alphas" if isinstance(getattr(self, "Cs", "deprecated"), str) else "Cs"
        if isinstance(given := getattr(self, name), numbers.Integral):
            alphas = 1 / np.logspace(-_DECADES, _DECADES, int(given))
        else:
            values = np.asarray(given, float)
            if (
                values.ndim != 1
                or not values.size
                or not (values > 0 if name == "Cs" else values >= 0).all()
            ):
                raise ValueError(f"{name} must be their number, or a list of positive values")
            alphas = values if name == "alphas" else 1 / values
        if self.l1_ratios is not None and not isinstance(self.l1_ratios, str):
            return alphas, _ratios("l1_ratios", self.l1_ratios)
        if getattr(self, "penalty", None) == "elasticnet":
            raise ValueError("l1_ratios must be given when penalty is elasticnet")
        return alphas, None

    def _select(
        self, inputs: Inputs, splits: list[tuple[Array, Array]], scoring: dict[str, Any]
    ) -> None:
        loss, (alphas, given_ratios) = log_loss(len(self.classes_)), self._grid()
        problem, data = self._problem(inputs, loss), inputs.data
        ratios = np.zeros(1) if given_ratios is None else given_ratios
        ratios = np.broadcast_to(L1_RATIOS.get(getattr(self, "penalty", ""), ratios), ratios.shape)
        scorer = fold_scorer(self.scoring, self.classes_)
        config = get_config()  # Each thread has its own.
        labels = reading.read_labels(inputs.y, self.classes_)

        def judge(fold: Fold, fits: Iterator[Fit]) -> list[tuple[Array, float, int]]:
            model, found = LogisticRegression(), []
            model.classes_, X = self.classes_, None if scorer is None else data.X[fold.test]
            options = {
                name: _for_rows(value, fold.test, data.rows) for name, value in scoring.items()
            }
            for fit in fits:
                model._store_model(*data.unpack(fit.model), np.float64)
                if scorer is None:
                    score = accuracy(
                        data, fit.model, fold.test, labels, options.get("sample_weight")
                    )
                else:
                    with config_context(**config):
                        score = scorer(model, X, inputs.y[fold.test], **options)
                found.append(
                    (np.column_stack([model.coef_, model.intercept_]), score, fit.iterations)
                )
            return found

        folds = [Fold(*split, alphas, ratio) for split in splits for ratio in ratios]
        with Paths(self._effort(problem), len(folds) * len(alphas), self.verbose) as paths:
            found = paths.cross_validate(problem, folds, judge, self._threads, of_sum=True)
        shape = len(splits), len(ratios), len(alphas)
        models, scores, iterations = (
            np.reshape(part, shape + np.shape(part[0]))
            for part in zip(*(item for fold in found for item in fold), strict=True)
        )
        # Of equal scores, the first C wins, and then the first ratio.
        totals = scores.swapaxes(1, 2).reshape(len(splits), -1)
        best = (
            np.full(len(splits), totals.sum(axis=0).argmax())
            if self.refit
            else totals.argmax(axis=1)
        )
        by_alpha, by_ratio = np.divmod(best, len(ratios))
        mean = models[np.arange(len(splits)), by_ratio, by_alpha].mean(axis=0)
        if self.refit:
            by_alpha, by_ratio = by_alpha[:1], by_ratio[:1]
            recipe = Recipe(loss, alphas[by_alpha[0]], ratios[by_ratio[0]], of_sum=True)
            start = data.pack(mean[:, :-1], mean[:, -1])
            self._store_run(self._solve(penalized(problem, recipe), start))
        else:
            self._store_model(mean[:, :-1], mean[:, -1], np.float64)
        self.coefs_paths_: Any = models if self.fit_intercept else models[..., :-1]
        self.scores_: Any = scores
        self.n_iter_, self.l1_ratios_ = (
            iterations,
            np.array([None]) if given_ratios is None else given_ratios,
        )
        self._describe(
            alphas, alphas[by_alpha], float(ratios[by_ratio].mean()), given_ratios is not None
        )

    def _describe(self, alphas: Array, chosen: Array, l1_ratio: float, has_ratios: bool) -> None:
        """Gives the attributes their names and shapes in the installed scikit-learn."""
        with np.errstate(divide="ignore"):
            Cs, C = 1 / alphas, float(np.mean(1 / chosen))
        best: dict[str, Any] = {"C_": C, "l1_ratio_": l1_ratio}
        if hasattr(self, "alphas"):  # From 1.10, `C_` and `Cs_` are properties that read these.
            self.__dict__.update(alphas_=alphas, _Cs_=Cs)
            best |= {
                "alpha_": float(chosen.mean()) if isinstance(self.Cs, str) else 1 / C,
                "_C_": C,
            }
        if getattr(self, "use_legacy_attributes", True) in (True, "warn"):
            classes = self.classes_[-len(self.coef_) :]
            best = {name: np.full(len(classes), value) for name, value in best.items()}
            own = slice(None) if has_ratios else 0
            paths, scores, iterations = (
                part[:, own].swapaxes(1, 1 + has_ratios)
                for part in (self.coefs_paths_, self.scores_, self.n_iter_)
            )
            self.coefs_paths_ = dict(zip(classes, np.moveaxis(paths, -2, 0), strict=True))
            self.scores_, self.n_iter_ = dict.fromkeys(classes, scores), iterations[None]
        self.__dict__.update(best, Cs_=Cs)
