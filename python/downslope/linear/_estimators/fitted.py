"""What every linear estimator offers once it is fitted."""

import copy
import inspect
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from downslope._engine.checks import Array, flag
from downslope._engine.pickling import Stored
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._problem.covariance import covariance
from downslope.linear._problem.problem import Problem


class Estimator(Stored):
    """It is fitted as a copy, so that a call that fails leaves it as it was."""

    coef_: Any
    intercept_: Any

    def _draft(self) -> Self:
        draft = object.__new__(type(self))
        draft.__dict__.update(vars(self))
        return draft

    def _adopt(self, draft: Self) -> None:
        self.__dict__ = draft.__dict__

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        """An argument that is newer than the pickle gets its default."""
        arguments = inspect.signature(type(self)).parameters
        vars(self).update({name: argument.default for name, argument in arguments.items()} | data)

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Inputs:
        raise NotImplementedError

    def _problems(self, inputs: Inputs) -> list[Problem]:
        """Those that `fit` solves. Their outputs follow each other in `coef_`."""
        raise NotImplementedError

    def _plain(self) -> Any:
        """scikit-learn's estimator, which needs only the fitted attributes in order to predict."""
        raise NotImplementedError

    def covariance(
        self, X: Any, y: Any, sample_weight: Any = None, robust: bool = False, *, offset: Any = None
    ) -> Array:
        """The covariance of the coefficients, with the intercept last (McCullagh and Nelder, 1989).

        Several targets, or classes against the rest, give one matrix each. A multinomial model
        gives one for all, class after class. A ValueError says why there is none for a loss with
        kinks, an L1 penalty, a set, or a singular design.

        Args:
            X, y, sample_weight, offset: As they were given to `fit`. A weight counts as that many
                copies of its row.
            robust: Whether to take the sandwich estimate (White, 1980), which holds even if the
                variance of y is not the one that the loss assumes.

        Examples:
            >>> X, y = [[0], [1], [2], [3]], [0, 2, 1, 3]
            >>> model = ds.linear.LinearRegression().fit(X, y)
            >>> np.sqrt(model.covariance(X, y).diagonal()).round(3)  # The standard errors.
            array([0.424, 0.794])
        """
        check_is_fitted(self)
        problems = self._problems(self._read(X, y, sample_weight, offset, reset=False))
        parts = [part for problem in problems for _, part in problem.parts]
        w = np.atleast_2d(np.asarray(self.coef_, float))
        b, units = np.broadcast_to(self.intercept_, len(w)), np.ones(w.shape[1] + 1)
        if (outputs := sum(part.outputs for part in parts)) != len(w):
            raise ValueError(f"y has {outputs} targets, but the model was fitted to {len(w)}")
        if has_constant := parts[0].data.columns > w.shape[1]:  # It stands for the intercept.
            units[-1] = parts[0].data.first_row()[-1]
            w, b = np.column_stack([w, b / units[-1]]), 0 * b
        models = zip(parts, np.split(w, len(parts)), np.split(b, len(parts)), strict=True)
        with np.errstate(all="ignore"):
            found = [
                covariance(part, part.data.pack(*model), flag("robust", robust))
                for part, *model in models
            ]
        result = found[0] if len(found) == 1 else np.array(found)
        return result * np.outer(units, units) if has_constant else result

    def to_sklearn(self) -> Any:
        """A fitted estimator of scikit-learn's own class, which makes the same predictions.

        It is a copy that needs no downslope, for tools that know estimators by their exact type.

        Examples:
            >>> plain = ds.linear.Ridge(alpha=2).fit([[0], [1], [2]], [0, 1, 2]).to_sklearn()
            >>> type(plain).__module__.split(".")[0], plain.predict([[3]]).round(3)
            ('sklearn', array([2.]))
        """
        check_is_fitted(self)
        plain = self._plain()
        for name, value in self._exported().items():
            vars(plain)[name] = copy.deepcopy(value)
        return plain

    def _exported(self) -> dict[str, Any]:
        fitted = {name: value for name, value in vars(self).items() if name.endswith("_")}
        return fitted | {"coef_": self.coef_}


def primed(estimator: Any, y: Any) -> Any:
    """After a fit to these targets. That sets the private attributes which predictions read."""
    estimator.fit(np.arange(len(y), dtype=float)[:, None], y)
    for name in [name for name in vars(estimator) if name.endswith("_")]:
        delattr(estimator, name)
    return estimator
