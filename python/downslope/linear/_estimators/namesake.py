"""What the classes with scikit-learn's names share.

Each is a subclass of its namesake, so it has the arguments, defaults, checks and predictions of the
installed scikit-learn. It replaces `fit`, and says in `_recipe` what its arguments mean.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn import get_config
from sklearn.base import ClassifierMixin

from downslope._engine.checks import Array
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.fitted import Estimator
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._problem.losses import Loss, alone
from downslope.linear._problem.penalty import ElasticNet, Penalty
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import choose
from downslope.linear._solvers.driver import Run
from downslope.linear._solvers.runs import Effort
from downslope.sets import NonNegative
from downslope.solve import progress_bar

# scikit-learn's `tol` often bounds a gradient, and then leaves the objective nearer its optimum
# than `tol` says. So a fit aims at this share of it, down to the second number.
_SHARE_OF_TOL, _TIGHT_AIM = 1e-2, 1e-8
_SHARE_IF_STOCHASTIC = 0.1
# Where a pass costs at most this many times the Python around it, more digits take no time to speak
# of, and it aims at the second number.
_CHEAP_PASS, _CHEAP_AIM = 3, 1e-12
DEFAULT_MAX_ITER = 1000  # For a class that has no limit of its own.
# What `penalty` means for `l1_ratio`.
L1_RATIOS = {"l1": 1.0, "l2": 0.0}

_PLAIN_TYPES = {type(None), bool, int, float, str}
# For each class, the names of its arguments, and the last plain values that have passed the check.
_ARGUMENTS: WeakKeyDictionary[type, tuple[str, ...]] = WeakKeyDictionary()
_LAST_CHECKED: WeakKeyDictionary[type, object] = WeakKeyDictionary()


class Recipe(NamedTuple):
    """An estimator's arguments in the terms of `LinearClassifier` and `LinearRegressor`."""

    loss: Loss
    alpha: float
    l1_ratio: float = 0.0
    # Whether alpha stands beside the weighted sum of the losses, and not their mean.
    of_sum: bool = False


def plain_penalty(shape: tuple[int, int], positive: bool) -> Penalty:
    """Of no strength as yet."""
    return ElasticNet(shape, project=NonNegative() if positive else None)


def penalized(problem: Problem, recipe: Recipe) -> Problem:
    alpha = float(recipe.alpha) / (problem.weight_sum if recipe.of_sum else 1)
    return problem.with_penalty(problem.penalty.at_strength(alpha, float(recipe.l1_ratio)))


def effort_for(
    problem: Problem,
    tol: float,
    max_iter: int | None,
    random_state: Any,
    *,
    is_stochastic: bool = False,
) -> Effort:
    """A namesake that `is_stochastic` ends further from its optimum than the others."""
    share = _SHARE_IF_STOCHASTIC if is_stochastic else _SHARE_OF_TOL
    aim = max(share * tol, min(tol, _TIGHT_AIM))
    if costs.one_pass(problem) <= _CHEAP_PASS * costs.CALL:
        aim = min(aim, _CHEAP_AIM)
    # Without a seed the result still repeats, as that of scikit-learn's default solvers does.
    seed = 0 if random_state is None else reading.seed_from(random_state)
    return Effort(tol, aim, DEFAULT_MAX_ITER if max_iter is None else max(max_iter, 1), seed)


class Namesake(Estimator):
    _takes_several_targets = False
    # What the subclass's namesake provides.
    _validate_params: Any
    get_params: Any
    fit_intercept: bool
    classes_: Array
    n_iter_: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, and return it. If that fails, the estimator stays as it was.

        Args:
            X: The features, of shape (rows, features), dense or sparse.
            y: The targets or labels.
            sample_weight: A weight for each row, or None.
        """
        draft = self._draft()
        draft._check_arguments()
        draft._learn_classes((inputs := draft._read(X, y, sample_weight, None)).y)
        draft._fit_inputs(inputs)
        if self.fit_intercept and inputs.y.ndim == 2:
            draft.intercept_ = np.atleast_1d(draft.intercept_)
        self._adopt(draft)
        return self

    def _check_arguments(self) -> None:
        """scikit-learn's check takes as long as a small fit, so it is not repeated."""
        if (kind := type(self)) not in _ARGUMENTS:
            _ARGUMENTS[kind] = tuple(self.get_params(False))
        values = [getattr(self, name) for name in _ARGUMENTS[kind]]
        kinds = tuple(map(type, values))
        key = (kinds, values) if _PLAIN_TYPES.issuperset(kinds) else None
        if key is None or key != _LAST_CHECKED.get(kind):
            self._validate_params()
            if not get_config()["skip_parameter_validation"]:
                _LAST_CHECKED[kind] = key

    def _recipe(self) -> Recipe:
        raise NotImplementedError

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Inputs:
        if offset is not None:
            raise ValueError(f"{type(self).__name__} takes no offset")
        options["y_numeric"] = not isinstance(self, ClassifierMixin)
        options["multi_output"] = self._takes_several_targets
        return reading.read(self, X, y, sample_weight, **options)

    def _learn_classes(self, labels: Array) -> None:
        if isinstance(self, ClassifierMixin):
            self.classes_ = reading.find_classes(labels)

    def _fit_inputs(self, inputs: Inputs) -> None:
        (problem,) = self._problems(inputs)
        self._store_run(self._solve(problem))

    def _problems(self, inputs: Inputs) -> list[Problem]:
        recipe = self._recipe()
        return [penalized(self._problem(inputs, recipe.loss), recipe)]

    def _encode(self, inputs: Inputs, loss: Loss) -> tuple[Inputs, int]:
        """With the kernels' targets and the classes' weights; and the number of outputs."""
        if not isinstance(self, ClassifierMixin):
            y, outputs = reading.read_targets(inputs.y, loss)
            return inputs._replace(y=y), outputs
        encoded, outputs = reading.encode_classes(inputs, self.classes_, self.class_weight)
        if loss.is_shift_invariant:  # A regression's loss reads no class numbers.
            encoded = encoded._replace(y=reading.read_signs(inputs.y, self.classes_))
        return encoded, outputs

    def _penalty(self, shape: tuple[int, int]) -> Penalty:
        return plain_penalty(shape, getattr(self, "positive", False))

    def _problem(
        self, inputs: Inputs, loss: Loss, total: Callable[[Any], Any] = alone, **options: bool
    ) -> Problem:
        """Its penalty has no strength as yet."""
        inputs, outputs = self._encode(inputs, loss)
        penalty = self._penalty((outputs, inputs.data.columns))
        return reading.make_problem(inputs, loss, penalty, self.fit_intercept, total, **options)

    def _effort(self, problem: Problem) -> Effort:
        arguments = vars(self)
        return effort_for(
            problem, arguments["tol"], arguments.get("max_iter"), arguments.get("random_state")
        )

    def _warm_start(self, problem: Problem) -> Array | None:
        return reading.last_model(self, problem) if getattr(self, "warm_start", False) else None

    def _solve(self, problem: Problem, start: Array | None = None) -> Run:
        start = self._warm_start(problem) if start is None else start
        tol, aim, max_iter, seed = self._effort(problem)
        run = Run(problem, Start(start), aim, seed, choose("auto", problem, None, aim))
        run.enough = tol if aim > _CHEAP_AIM else 0
        with progress_bar(bool(getattr(self, "verbose", False)), None, "it") as advance_bar:
            run.iterate(max_iter, lambda run: advance_bar(objective=run.objective, gap=run.gap))
        run.warn_unless_within(tol)
        return run

    def _store_run(self, run: Run) -> None:
        data = run.problem.data
        self._store_model(*data.unpack(run.model), data.X.dtype)
        self.n_iter_ = run.iterations

    def _store_model(self, w: Array, b: Array, dtype: Any) -> None:
        self.coef_, self.intercept_ = np.ascontiguousarray(w, dtype), b.astype(dtype)
        if not isinstance(self, ClassifierMixin):
            self.intercept_ = (
                (self.intercept_[0] if len(b) == 1 else self.intercept_)
                if self.fit_intercept
                else 0.0
            )
            self.coef_ = self.coef_[0] if len(b) == 1 else self.coef_

    def _namesake(self) -> Any:
        return next(kind for kind in type(self).__mro__ if kind.__module__.startswith("sklearn."))

    def _plain(self) -> Any:
        kind = self._namesake()
        return kind(**{name: getattr(self, name) for name in inspect.signature(kind).parameters})
