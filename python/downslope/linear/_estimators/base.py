"""What the classifier and the regressor share."""

import functools
import inspect
import math
import zlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from downslope._engine.averages import Average
from downslope._engine.checks import Array, choice, flag, integer, number
from downslope._engine.lazy import lazy
from downslope._engine.pickling import Stored
from downslope._engine.rules import PRESETS
from downslope._engine.sets import built_in, check_set
from downslope._engine.settings import check_lr
from downslope.averaging import Polyak
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._problem.losses import Loss, alone
from downslope.linear._problem.penalty import Penalty
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import NEEDS_ALL_ROWS, SOLVERS, choose
from downslope.linear._solvers.driver import Run
from downslope.linear._solvers.stream import Stream
from downslope.linear._solvers.trainer import MinibatchSettings
from downslope.linear._solvers.wide_stream import WideStream, suits
from downslope.solve import History, Monitor, progress_bar
from downslope.stop import EarlyStopping

_DEFAULT_BATCH_SIZE = 32


def _streams(estimator: Any) -> bool:
    if estimator.solver in NEEDS_ALL_ROWS:
        raise AttributeError(f"solver={estimator.solver!r} needs all the rows at once")
    return True


if_streams = available_if(_streams)


class Drafted(Stored):
    """An estimator that is fitted as a copy, so that a call that fails leaves it as it was."""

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


class LinearModel(Drafted, BaseEstimator):  # type: ignore[misc]
    _wide: WideStream | None = None  # If set, it holds `_stream`, some of whose columns wait.

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Unchecked, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _read(self, X: Any, y: Any, sample_weight: Any, offset: Any, **options: Any) -> Inputs:
        return reading.read(self, X, y, sample_weight, offset, **options)

    def _encode(self, inputs: Inputs, total: Callable[[Any], Any]) -> tuple[Inputs, int]:
        """With the kernels' targets and the classes' weights; and the number of outputs."""
        raise NotImplementedError

    def _store(self, coefficients: Array, intercepts: Array) -> None:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self) or self._wide is not None

    @lazy
    def coef_(self) -> Any:
        """A wide stream writes its coefficients only when they are asked for."""
        if (wide := self._wide) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        own = self._draft()
        own._store(wide.coefficients(), wide.intercepts)
        wide.stream.checksum = own._checksum()
        return own.coef_

    def _to_data(self) -> dict[str, Any]:
        data = dict(vars(self))
        if (wide := data.pop("_wide", None)) is not None:
            data |= {"coef_": self.coef_, "_stream": wide.settled()}
        stream, duals = data.pop("_stream", None), data.pop("_duals", None)
        return {"attributes": data, "stream": stream and stream.to_data(), "duals": duals}

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        super()._from_data({}, version)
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

    def _penalty(self, shape: tuple[int, int]) -> Penalty:
        factors = None
        if self.penalty_factor is not None:
            factors = reading.finite_values("penalty_factor", self.penalty_factor)
            if factors.shape != shape[1:]:
                raise ValueError(
                    f"penalty_factor has shape {factors.shape}, but X has {shape[1]} features"
                )
            if (factors < 0).any():
                raise ValueError("penalty_factor may not be negative")
        penalty = Penalty(shape, 0, 0, factors, self.project).at_strength(
            number("alpha", self.alpha, at_least=0),
            number("l1_ratio", self.l1_ratio, at_least=0, at_most=1),
        )
        if self.project is not None:
            check_set(self.project)
            if penalty.l1 and not built_in(self.project):
                raise ValueError("an L1 penalty cannot be combined with a set of your own")
            if factors is not None and not penalty.is_separable:
                raise ValueError("penalty_factor cannot be combined with a set other than a box")
        return penalty

    def _problem(
        self, inputs: Inputs, total: Callable[[Any], Any] = alone, *, may_be_empty: bool = False
    ) -> Problem:
        inputs, outputs = self._encode(inputs, total)
        penalty, fit_intercept = (
            self._penalty((outputs, inputs.data.columns)),
            flag("fit_intercept", self.fit_intercept),
        )
        return reading.make_problem(
            inputs, self._loss(), penalty, fit_intercept, total, may_be_empty=may_be_empty
        )

    def _minibatch_settings(self, rule: str) -> MinibatchSettings:
        average = self.average
        if not isinstance(average, Average):
            counts = not isinstance(average, bool | np.bool_)
            average = Polyak(integer("average", average)) if counts and average else bool(average)
        automatic = isinstance(self.lr, str) and choice("lr", self.lr, ("auto",))
        size = (
            _DEFAULT_BATCH_SIZE
            if self.batch_size is None
            else integer("batch_size", self.batch_size, at_least=1)
        )
        return MinibatchSettings(rule, None if automatic else check_lr(self.lr), size, average)

    def _check_local_settings(self) -> None:
        """Those that the ranks of `distributed.fit` need not share."""
        self._minibatch_settings("sgd")
        if not isinstance(self.random_state, np.random.Generator):
            check_random_state(self.random_state)

    def _solver_name(self, problem: Problem) -> str:
        name: str = choice("solver", self.solver, SOLVERS)
        settings = self._minibatch_settings("sgd")
        if name != "auto":
            return name
        if settings.lr is not None or settings.average is not False or self.batch_size is not None:
            return "sgd"
        return name if problem.penalty.is_separable else "adam"

    def _hold_out(self, problem: Problem, seed: int) -> tuple[Problem, Monitor]:
        """Give the validation rows no weight in training, which copies no data."""
        if not flag("early_stopping", self.early_stopping):
            return problem, Monitor()
        share = number("validation_fraction", self.validation_fraction, above=0, below=1)
        patience = integer("n_iter_no_change", self.n_iter_no_change, at_least=1)
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(problem.weights))
        if hasattr(self, "class_weight"):
            rows = rows[np.argsort(problem.seen.y[rows], kind="stable")]
        held = np.zeros(problem.data.rows)
        held[rows] = np.diff(np.floor(np.arange(len(rows) + 1) * share))  # Evenly over the classes.
        training, validation = problem.on_rows(1 - held), problem.on_rows(held)
        if not (training.weighted_rows and validation.weighted_rows):
            raise ValueError(f"there are too few rows to hold out {share:.0%} for early stopping")
        rule = EarlyStopping(
            lambda model: sum(validation.losses_at(validation.scores(model))[0]), patience
        )
        return training, Monitor(rule)

    def _solve(self, problem: Problem, draft: Self, name: str | None = None) -> Self:
        """Fit `draft`, which has read the data, and then take its place."""
        max_iter = integer("max_iter", self.max_iter, at_least=1)
        tol = 0.0 if self.tol is None else number("tol", self.tol, at_least=0)
        name, seed = name or self._solver_name(problem), reading.seed_from(self.random_state)
        problem, monitor = self._hold_out(problem, seed)
        with np.errstate(all="ignore"):
            stages = choose(
                name, problem, self._minibatch_settings(name) if name in PRESETS else None, tol
            )
        start = Start()
        if flag("warm_start", self.warm_start):
            duals = getattr(draft, "_duals", None)
            fits = getattr(duals, "shape", None) == (problem.data.rows * problem.outputs,)
            start = Start(reading.last_model(draft, problem), duals if fits else None)

        run = Run(problem, start, tol, seed, stages)
        with progress_bar(bool(self.verbose), None, "it") as advance_bar:

            def watch(run: Run) -> object:
                advance_bar(objective=run.objective, gap=run.gap)
                return monitor._record({"fun": run.objective, "gap": run.gap}, run.model)

            try:
                run.iterate(max_iter, watch)
            except KeyboardInterrupt:
                self._finish(draft, run, monitor)
                raise
        self._finish(draft, run, monitor)
        if not monitor.success:
            run.warn_unless_within(tol, stacklevel=3)
        self._review(run)
        return self

    def _review(self, run: Run) -> None:
        """Warn of a model that is optimal, but unlikely to be the one that was meant."""

    def _finish(self, draft: Self, run: Run, monitor: Monitor) -> None:
        model, gap = run.model, run.gap
        if monitor._best_x is not None:
            model, gap = monitor._best_x[0], gap + monitor._best_fun - run.objective
        draft._store(*run.problem.data.unpack(model))
        draft.history_, draft.n_iter_ = monitor.history, monitor.history._rows
        draft.gap_, draft.solver_ = gap, run.name
        draft._duals = run.duals if self.warm_start else None
        draft.__dict__.pop("_wide", None)
        draft._stream = Stream.after_fit(run.problem, draft._checksum())
        self._adopt(draft)

    def _learn_chunk(self, draft: Self, inputs: Inputs) -> Self:
        """One epoch over a chunk, going on from `coef_` wherever that came from."""
        if flag("early_stopping", self.early_stopping):
            raise ValueError("early_stopping needs all the rows at once; set it to False to stream")
        problem, name = (
            draft._problem(inputs, may_be_empty=True),
            choice("solver", self.solver, SOLVERS),
        )
        settings = self._minibatch_settings("adagrad" if name == "auto" else name)
        stream, seed = (
            getattr(self, "_stream", None) or Stream(),
            reading.seed_from(self.random_state),
        )
        if not stream.has_begun:
            draft.history_ = History()
        with np.errstate(all="ignore"):
            assigned = self._is_assigned(stream)
            objective = None if assigned else draft._learn_few_columns(problem, settings, seed)
            if objective is None:
                last = reading.last_model(self, problem)
                if (wide := draft.__dict__.pop("_wide", None)) is not None:
                    stream = wide.settled()
                model, objective = stream.learn(problem, settings, last, assigned, seed)
                draft._store(*problem.data.unpack(model))
                draft._stream, stream.checksum = stream, draft._checksum()
        draft.history_._append({"fun": objective, "gap": math.nan})
        draft.n_iter_, draft.gap_, draft.solver_ = draft.history_._rows, math.nan, settings.rule
        draft._duals = None
        self._adopt(draft)
        return self

    def _is_assigned(self, stream: Stream) -> bool:
        """Whether the model is not the one that the stream has left."""
        if "coef_" in vars(self):
            return self._checksum() != stream.checksum
        wide = self._wide
        return wide is not None and not np.array_equal(np.ravel(self.intercept_), wide.intercepts)

    def _learn_few_columns(
        self, problem: Problem, settings: MinibatchSettings, seed: int
    ) -> float | None:
        """Returns the objective, or None if the chunk has to reach every column."""
        stream, wide = getattr(self, "_stream", None), self._wide
        if (
            stream is None
            or not suits(stream, problem, settings)
            or (wide and wide.penalty != problem.penalty)
        ):
            return None
        wide = wide or WideStream(stream, problem.penalty)
        if (objective := wide.learn(problem, settings, seed)) is not None:
            self._store(np.empty((problem.outputs, 0)), wide.intercepts)
            self._wide, stream.checksum = wide, None
            del self.coef_
        return objective

    def _scores(self, X: Any, offset: Any) -> Array:
        check_is_fitted(self)
        data = reading.read_features(self, X)
        if (
            "coef_" not in vars(self)
            and self._wide
            and data.is_sparse
            and data.stored < data.columns
        ):
            data, columns = data.compressed()
            coefficients = self._wide.coefficients(columns)
        else:
            coefficients = np.atleast_2d(self.coef_)
        if coefficients.shape[1] != data.columns:
            raise ValueError(
                f"X has {data.columns} features, but coef_ has {coefficients.shape[1]}"
            )
        offsets = reading.offsets_for(reading.read_offsets(offset, data.rows), len(coefficients))
        scores = data.scores(coefficients, np.broadcast_to(self.intercept_, len(coefficients)))
        return scores if offsets is None else scores + offsets
