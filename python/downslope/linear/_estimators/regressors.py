"""Ordinary, quantile and generalized linear regression, with scikit-learn's names."""

import math
from typing import Any

import numpy as np
import sklearn
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score
from sklearn.utils.validation import check_is_fitted

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.fitted import primed
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.namesake import Namesake, Recipe, effort_for
from downslope.linear._problem import losses
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.least_norm import least_norm_solution
from downslope.linear._solvers.runs import Effort

# From this release on, `LinearRegression` drops singular values below `tol` times the largest.
_CUTS_AT_TOL = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 9)
_LSQR_TOL = 1e-6  # scikit-learn's, in the releases in which `LinearRegression` has no `tol`.
# For the classes whose namesakes are exact, and which have no tolerance to take over.
_EXACT_TOL = 1e-6


class LinearRegression(Namesake, linear_model.LinearRegression):  # type: ignore[misc]
    """Minimizes Σr². Of several solutions it takes the one with the shortest coefficients.

    The arguments and attributes are those of `sklearn.linear_model.LinearRegression`. `n_jobs` and
    `copy_X` change nothing.

    Examples:
        >>> ds.linear.LinearRegression().fit([[0, 0], [1, 1], [2, 2]], [1, 3, 5]).coef_.round(3)
        array([1., 1.])
    """

    _takes_several_targets = True

    def _effort(self, problem: Problem) -> Effort:
        return effort_for(problem, _EXACT_TOL**2, None, None)

    def _recipe(self) -> Recipe:
        return Recipe(losses.SQUARED, 0)

    def _fit_inputs(self, inputs: Inputs) -> None:
        problem, data = self._problem(inputs, losses.SQUARED), inputs.data
        if self.positive:
            model = self._solve(problem).model
        else:
            rounding = max(data.X.shape) * float(np.finfo(data.X.dtype).eps)
            cutoff = getattr(self, "tol", _LSQR_TOL) if _CUTS_AT_TOL or data.is_sparse else rounding
            model, values, rank, is_solved = least_norm_solution(problem, cutoff)
            if not is_solved:
                model = self._solve(problem, model).model
            if values is not None:
                self.rank_ = rank
                self.singular_ = (values * math.sqrt(problem.weight_sum)).astype(data.X.dtype)
        self._store_model(*data.unpack(model), data.X.dtype)
        if inputs.y.ndim == 2:
            self.coef_ = np.atleast_2d(self.coef_)


class QuantileRegressor(Namesake, linear_model.QuantileRegressor):  # type: ignore[misc]
    """Minimizes the mean pinball loss + alpha·‖w‖₁ (Koenker and Bassett, 1978).

    The arguments and attributes are those of `sklearn.linear_model.QuantileRegressor`. `solver`
    changes nothing, and `solver_options` are refused, since no linear program is solved.

    Examples:
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 9, 3, 4]
        >>> model = ds.linear.QuantileRegressor(alpha=0).fit(X, y)
        >>> model.coef_.round(3)
        array([1.])
    """

    def _recipe(self) -> Recipe:
        if self.solver_options:
            raise ValueError(
                "solver_options are for SciPy's linprog, which is not used; leave them out"
            )
        return Recipe(losses.quantile(self.quantile), self.alpha, 1)

    def _effort(self, problem: Problem) -> Effort:
        return effort_for(problem, _EXACT_TOL, None, None)

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        super()._store_model(w, b, np.float64)


def _mean_loss(loss: losses.Loss, y: Array, scores: Array, weights: Array) -> float:
    y = reading.read_targets(y, loss)[0]
    targets = _core.Targets(loss.kernel, loss.parameter, 1, y, weights / weights.sum(), None)
    return targets.evaluate(scores, *np.empty((2, len(y))))


class _Tweedie(Namesake):
    """scikit-learn's own predictions rest on a private attribute that its `fit` sets."""

    alpha: float

    def _power_and_link(self) -> tuple[float, str]:
        raise NotImplementedError

    def _recipe(self) -> Recipe:
        power, link = self._power_and_link()
        if link == "identity" and power != 0:
            raise ValueError(
                f"link='identity' is offered for power=0 alone, not {power}; use link='log'"
            )
        loss = losses.SQUARED if link == "identity" else losses.TweedieLoss.of_power(power)
        return Recipe(loss, self.alpha, getattr(self, "l1_ratio", 0))

    def _plain(self) -> Any:
        return primed(super()._plain(), [1, 1])

    def predict(self, X: Any) -> Array:
        """The mean of the distribution for each row of X."""
        check_is_fitted(self)
        data = reading.read_features(self, X)
        scores = data.scores(np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_))[:, 0]
        return (
            self._recipe().loss.prediction(scores).astype(np.result_type(data.X.dtype, self.coef_))
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D², the share of y's deviance that the model explains from X."""
        power = self._power_and_link()[0]
        if not 0 < power < 1:
            return float(
                d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=power)
            )
        # No distribution has these powers. scikit-learn's fit takes them, but its metric does not.
        means, y = self.predict(X), np.asarray(y, float)
        weights = reading.read_weights(sample_weight, len(y))
        deviances = (
            _mean_loss(self._recipe().loss, y, np.log(own, dtype=float), weights)
            for own in (means, np.full(len(y), np.average(y, weights=weights)))
        )
        return 1 - next(deviances) / next(deviances)


class PoissonRegressor(_Tweedie, linear_model.PoissonRegressor):  # type: ignore[misc]
    """Minimizes half the mean Poisson deviance + ½·alpha·‖w‖² (Nelder and Wedderburn, 1972).

    The arguments and attributes are those of `sklearn.linear_model.PoissonRegressor`. `tol` bounds
    the objective's relative error, and `solver` changes nothing.

    Examples:
        >>> ds.linear.PoissonRegressor(alpha=0).fit([[0], [1]], [2, 6]).predict([[2]]).round(3)
        array([18.])
    """

    def _power_and_link(self) -> tuple[float, str]:
        return 1, "log"


class GammaRegressor(_Tweedie, linear_model.GammaRegressor):  # type: ignore[misc]
    """Minimizes half the mean gamma deviance + ½·alpha·‖w‖² (Nelder and Wedderburn, 1972).

    The arguments and attributes are those of `sklearn.linear_model.GammaRegressor`. `tol` bounds
    the objective's relative error, and `solver` changes nothing.

    Examples:
        >>> ds.linear.GammaRegressor(alpha=0).fit([[0], [1]], [2, 6]).predict([[2]]).round(3)
        array([18.])
    """

    def _power_and_link(self) -> tuple[float, str]:
        return 2, "log"


class TweedieRegressor(_Tweedie, linear_model.TweedieRegressor):  # type: ignore[misc]
    """Minimizes half the mean Tweedie deviance + ½·alpha·‖w‖² (Jørgensen, 1987).

    The arguments and attributes are those of `sklearn.linear_model.TweedieRegressor`. `tol` bounds
    the objective's relative error, and `solver` changes nothing. The identity link is refused
    unless `power` is 0.

    Examples:
        >>> model = ds.linear.TweedieRegressor(power=1.5, alpha=0).fit([[0], [0], [1]], [0, 4, 6])
        >>> model.predict([[0], [1]]).round(3)
        array([2., 6.])
    """

    def _power_and_link(self) -> tuple[float, str]:
        automatic = "identity" if self.power <= 0 else "log"
        return self.power, automatic if self.link == "auto" else self.link
