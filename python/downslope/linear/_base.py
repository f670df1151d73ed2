"""What the classifier and the regressor share."""

import dataclasses
import functools
import math
import numbers
import warnings
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from downslope import _core
from downslope._engine.averages import Average
from downslope._engine.checks import Array, choice, flag, integer, number
from downslope._engine.pickling import Stored
from downslope._engine.sets import built_in, check_set
from downslope._engine.settings import check_lr
from downslope.averaging import Polyak
from downslope.linear import _fit
from downslope.linear._data import Data, check_structure
from downslope.linear._stream import Stream
from downslope.linear._task import Loss, Solver, Task, _alone
from downslope.linear._trainer import Plan
from downslope.solve import History, Monitor
from downslope.stop import EarlyStopping

# The kernels look for NaN themselves, in a pass that they make anyway.
_ACCEPTED = {"accept_sparse": "csr", "dtype": [np.float64, np.float32], "ensure_all_finite": False}


def _streams(estimator: Any) -> bool:
    if estimator.solver in ("dual", "newton"):
        raise AttributeError(f"solver={estimator.solver!r} needs all the rows at once")
    return True


if_streams = available_if(_streams)


class LinearModel(Stored, BaseEstimator):  # type: ignore[misc]
    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Unchecked, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _encode(
        self, y: Array, weights: Array, total: Callable[[Any], Any]
    ) -> tuple[Array, Array, int]:
        """The kernels' targets, the weights times the classes', and the number of outputs."""
        raise NotImplementedError

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _draft(self) -> Self:
        """A shallow copy to work on, so that a call that fails leaves this model as it was."""
        draft = object.__new__(type(self))
        draft.__dict__.update(vars(self))
        return draft

    def _adopt(self, draft: Self) -> None:
        self.__dict__ = draft.__dict__

    def _to_data(self) -> dict[str, Any]:
        data = dict(vars(self))
        stream, duals = data.pop("_stream", None), data.pop("_duals", None)
        return {"attributes": data, "stream": stream and stream.to_data(), "duals": duals}

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        if version == 1:
            trainer, tuned_at = data.pop("_trainer", None), data.pop("_tuned_at", 0)
            self.__dict__.update(data)
            self._stream = trainer and Stream.from_format_1(trainer, tuned_at, self._checksum())
            return
        self.__dict__.update(data["attributes"])
        self._stream, self._duals = (
            data["stream"] and Stream.from_data(data["stream"]),
            data["duals"],
        )

    @property
    def penalty(self) -> str | None:
        """scikit-learn's name for the penalty. `SelectFromModel` reads it to choose a threshold."""
        return {0: "l2", 1: "l1"}.get(self.l1_ratio, "elasticnet") if self.alpha else None

    def _checksum(self) -> int:
        """Tells whether the caller has assigned or edited the model since we stored it."""
        parts = (
            np.ascontiguousarray(part, "<f8")
            for part in (self.coef_, getattr(self, "intercept_", 0))
        )
        return functools.reduce(lambda value, part: zlib.crc32(part.data, value), parts, 0)

    def _read(
        self, X: Any, y: Any, sample_weight: Any, *, reset: bool, least_rows: int = 1
    ) -> tuple[Data, Array, Array]:
        check_structure(X)
        numeric = not hasattr(self, "class_weight")
        X, y = validate_data(
            self, X, y, reset=reset, y_numeric=numeric, ensure_min_samples=least_rows, **_ACCEPTED
        )
        weights = np.ones(len(y))
        if isinstance(sample_weight, numbers.Real):
            weights *= number("sample_weight", sample_weight, at_least=0)
        elif sample_weight is not None:
            weights = check_array(
                sample_weight,
                ensure_2d=False,
                dtype=np.float64,
                ensure_min_samples=0,
                input_name="sample_weight",
            )
            if weights.shape != y.shape:
                raise ValueError(f"sample_weight has shape {weights.shape}, but y has {y.shape}")
            if (weights < 0).any():
                raise ValueError("Negative values in sample_weight are not allowed")
        return Data(X), y, weights

    def _task(
        self,
        data: Data,
        y: Array,
        weights: Array,
        total: Callable[[Any], Any] = _alone,
        *,
        may_be_empty: bool = False,
    ) -> Task:
        alpha = number("alpha", self.alpha, at_least=0)
        l1_ratio = number("l1_ratio", self.l1_ratio, at_least=0, at_most=1)
        if self.project is not None:
            check_set(self.project)
            if alpha * l1_ratio and not built_in(self.project):
                raise ValueError("an L1 penalty cannot be combined with a set of your own")
        targets, weights, outputs = self._encode(y, weights, total)
        mass, count = total(np.array([weights.sum(), np.count_nonzero(weights)])).tolist()
        if not (0 < mass < math.inf or (mass == 0 and may_be_empty)):
            raise ValueError(
                "the weights must have a positive, finite sum; they may not all be zero"
            )
        return Task(
            data,
            self._loss(),
            targets,
            weights / (mass or 1),
            outputs,
            is_regression=not hasattr(self, "class_weight"),
            l1=alpha * l1_ratio,
            l2=alpha * (1 - l1_ratio),
            fit_intercept=flag("fit_intercept", self.fit_intercept),
            project=self.project,
            mass=mass,
            weighted_rows=int(count),
            total=total,
        )

    def _plan(self, rule: str) -> Plan:
        average = self.average
        if not isinstance(average, Average):
            counts = not isinstance(average, bool | np.bool_)
            average = Polyak(integer("average", average)) if counts and average else bool(average)
        automatic = isinstance(self.lr, str) and choice("lr", self.lr, ("auto",))
        size = 32 if self.batch_size is None else integer("batch_size", self.batch_size, at_least=1)
        return Plan(rule, None if automatic else check_lr(self.lr), size, average)

    def _check_local_settings(self) -> None:
        """Those that the ranks of `distributed.fit` need not share."""
        self._plan("sgd")
        if not isinstance(self.random_state, np.random.Generator):
            check_random_state(self.random_state)

    def _seed(self) -> int:
        if isinstance(self.random_state, np.random.Generator):
            return int(self.random_state.integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _last_model(self, task: Task) -> Array | None:
        if not hasattr(self, "coef_"):
            return None
        coefficients = np.atleast_2d(check_array(self.coef_, ensure_2d=False, input_name="coef_"))
        if coefficients.shape != (task.outputs, task.data.columns):
            raise ValueError(
                f"cannot continue from coef_ of shape {np.shape(self.coef_)}: these data need "
                f"{task.outputs} × {task.data.columns} coefficients"
            )
        intercepts = np.ravel(getattr(self, "intercept_", 0)) * task.fit_intercept
        return task.data.pack(coefficients, np.broadcast_to(intercepts, task.outputs))

    def _hold_out(self, task: Task, seed: int) -> tuple[Task, Monitor]:
        """Give the validation rows no weight in training, which copies no data."""
        if not flag("early_stopping", self.early_stopping):
            return task, Monitor()
        share = number("validation_fraction", self.validation_fraction, above=0, below=1)
        patience = integer("n_iter_no_change", self.n_iter_no_change, at_least=1)
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(task.weights))
        if not task.is_regression:
            rows = rows[np.argsort(task.y[rows], kind="stable")]
        held = np.zeros(task.data.rows)
        held[rows] = np.diff(np.floor(np.arange(len(rows) + 1) * share))  # Evenly over the classes.
        parts = [task.weights * (1 - held), task.weights * held]
        masses = [task.total(part.sum()) for part in parts]
        if min(masses) == 0:
            raise ValueError(f"there are too few rows to hold out {share:.0%} for early stopping")
        validation = task.weighted(parts[1] / masses[1])
        rule = EarlyStopping(
            lambda model: task.total(validation.run(_core.Link.loss, model)), patience
        )
        return dataclasses.replace(task, weights=parts[0] / masses[0]), Monitor(rule)

    def _solve(self, task: Task, draft: Self, name: str | None = None) -> Self:
        """Fit `draft`, which has read the data, and then take its place."""
        max_iter = integer("max_iter", self.max_iter, at_least=1)
        tol = 0.0 if self.tol is None else number("tol", self.tol, at_least=0)
        plan, seed = self._plan("sgd"), self._seed()
        wants = plan.lr is not None or plan.average is not False or self.batch_size is not None
        task, monitor = self._hold_out(task, seed)
        name = name or _fit.choose_solver(choice("solver", self.solver, _fit.SOLVERS), task, wants)
        start = _fit.Start()
        if flag("warm_start", self.warm_start):
            start.model, duals = draft._last_model(task), getattr(draft, "_duals", None)
            start.duals = (
                duals if getattr(duals, "shape", None) == (task.data.rows * task.outputs,) else None
            )

        with np.errstate(all="ignore"):
            solver = _fit.build_solver(
                name, task, start, dataclasses.replace(plan, rule=name), tol, seed
            )
            try:
                _fit.iterate(solver, monitor, max_iter, bool(self.verbose))
            except KeyboardInterrupt:
                self._finish(draft, task, solver, monitor, name)
                raise
        self._finish(draft, task, solver, monitor, name)
        if not (solver.converged or monitor.success or tol == 0):
            gap = f", and the duality gap is {self.gap_:.3g}" if math.isfinite(self.gap_) else ""
            advice = "Raise max_iter or tol" if not solver.done else "Raise tol, or lower lr"
            warnings.warn(
                f"solver={name!r} did not converge to tol={tol:g} in {self.n_iter_} iterations: "
                f"the objective is {solver.objective:.6g}{gap}. {advice}.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _finish(self, draft: Self, task: Task, solver: Solver, monitor: Monitor, name: str) -> None:
        model, gap = solver.model, solver.gap
        if monitor._best_x is not None:
            model, gap = monitor._best_x[0], gap + monitor._best_fun - solver.objective
        draft._store(*task.data.unpack(model))
        draft.history_, draft.n_iter_ = monitor.history, monitor.history._rows
        draft.gap_, draft.solver_ = gap, name
        draft._duals = solver.duals if self.warm_start else None
        draft._stream = Stream.after_fit(task, draft._checksum())
        self._adopt(draft)

    def _learn_chunk(self, draft: Self, data: Data, y: Array, weights: Array) -> Self:
        """One epoch over a chunk, going on from `coef_` wherever that came from."""
        if flag("early_stopping", self.early_stopping):
            raise ValueError("early_stopping needs all the rows at once; set it to False to stream")
        task, name = draft._task(data, y, weights, may_be_empty=True), self.solver
        plan = self._plan("adagrad" if choice("solver", name, _fit.SOLVERS) == "auto" else name)
        last, stream = self._last_model(task), getattr(self, "_stream", None) or Stream()
        if not stream.has_begun:
            draft.history_ = History()
        with np.errstate(all="ignore"):
            assigned = last is not None and self._checksum() != stream.checksum
            model, objective = stream.learn(task, plan, last, assigned, self._seed())
        draft._store(*task.data.unpack(model))
        stream.checksum = draft._checksum()
        draft.history_._append({"fun": objective, "gap": math.nan})
        draft.n_iter_, draft.gap_, draft.solver_ = draft.history_._rows, math.nan, plan.rule
        draft._stream, draft._duals = stream, None
        self._adopt(draft)
        return self

    def _scores(self, X: Any) -> Array:
        check_is_fitted(self)
        check_structure(X)
        data = Data(validate_data(self, X, reset=False, **_ACCEPTED))
        coefficients = np.atleast_2d(self.coef_)
        if coefficients.shape[1] != data.columns:
            raise ValueError(
                f"X has {data.columns} features, but coef_ has {coefficients.shape[1]}"
            )
        return data.scores(coefficients, np.broadcast_to(self.intercept_, len(coefficients)))
