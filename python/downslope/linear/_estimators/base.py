"""What the classifier and the regressor share."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from downslope._engine.averages import Average
from downslope._engine.checks import choice, flag, integer, number
from downslope._engine.ranks import Ranks
from downslope._engine.rules import PRESETS
from downslope._engine.settings import check_lr
from downslope.averaging import Polyak
from downslope.linear._estimators import inputs as reading
from downslope.linear._estimators.inputs import Inputs
from downslope.linear._estimators.penalties import read_penalty
from downslope.linear._estimators.shards import read_shard
from downslope.linear._estimators.streaming import DEFAULT_BATCH_SIZE, Streaming
from downslope.linear._problem.losses import Loss, alone
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import NEEDS_ALL_ROWS, SOLVERS, choose
from downslope.linear._solvers.driver import Run
from downslope.linear._solvers.stream import Stream
from downslope.linear._solvers.trainer import MinibatchSettings
from downslope.solve import History, Monitor, progress_bar
from downslope.stop import EarlyStopping


def _streams(estimator: Any) -> bool:
    if estimator.solver in NEEDS_ALL_ROWS:
        raise AttributeError(f"solver={estimator.solver!r} needs all the rows at once")
    return True


if_streams = available_if(_streams)


class LinearModel(Streaming, BaseEstimator):  # type: ignore[misc]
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def penalty(self) -> str | None:
        """scikit-learn's name for the penalty. `SelectFromModel` reads it to choose a threshold."""
        return {0: "l2", 1: "l1"}.get(self.l1_ratio, "elasticnet") if self.alpha else None

    def _problems(self, inputs: Inputs) -> list[Problem]:
        return [self._problem(inputs)]

    def _problem(
        self, inputs: Inputs, total: Callable[[Any], Any] = alone, *, may_be_empty: bool = False
    ) -> Problem:
        inputs, outputs = self._encode(inputs, total)
        penalty, fit_intercept = (
            read_penalty(self, (outputs, inputs.data.columns)),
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
            DEFAULT_BATCH_SIZE
            if self.batch_size is None
            else integer("batch_size", self.batch_size, at_least=1)
        )
        return MinibatchSettings(rule, None if automatic else check_lr(self.lr), size, average)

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
            run.warn_unless_within(tol)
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

    def _stream_chunk(self, draft: Self, inputs: Inputs) -> Self:
        """`draft` has read the chunk, and takes this estimator's place."""
        if flag("early_stopping", self.early_stopping):
            raise ValueError("early_stopping needs all the rows at once; set it to False to stream")
        problem = draft._problem(inputs, may_be_empty=True)
        if not problem.penalty.is_polyhedral:
            raise ValueError(f"partial_fit cannot take {problem.penalty.name}; use fit")
        name = choice("solver", self.solver, SOLVERS)
        settings = self._minibatch_settings("adagrad" if name == "auto" else name)
        if not (self._stream and self._stream.has_begun):
            draft.history_ = History()
        draft.history_._append({"fun": draft._learn_chunk(problem, settings), "gap": math.nan})
        draft.n_iter_, draft.gap_, draft.solver_ = draft.history_._rows, math.nan, settings.rule
        draft._duals = None
        self._adopt(draft)
        return self

    def _fit_on_ranks(self, ranks: Ranks, X: Any, y: Any, sample_weight: Any, offset: Any) -> Self:
        draft, labels = self._draft(), list[Any]()

        def read() -> Inputs:
            draft._minibatch_settings("sgd")  # The ranks need not share these, so each checks.
            if not isinstance(draft.random_state, np.random.Generator):
                check_random_state(draft.random_state)
            inputs = draft._read(X, y, sample_weight, offset, ensure_min_samples=0)
            labels.append(np.unique(inputs.y) if is_classifier(self) else None)
            return inputs

        inputs = read_shard(ranks, draft, read)
        if is_classifier(self):
            found = [*filter(len, ranks.gather(labels[0]))] or labels
            draft.classes_ = reading.find_classes(np.concatenate(found))
            inputs = inputs if inputs.data.rows else inputs._replace(y=draft.classes_[:0])
        with ranks.together():  # Class weights need the other ranks, so try without.
            draft._problem(inputs, np.ones_like)
        problem = draft._problem(inputs, ranks.total)
        if not problem.penalty.is_separable:
            raise ValueError("across ranks, project must be a box")
        return self._solve(problem, draft, "auto")

    def _exported(self) -> dict[str, Any]:
        own = ("history_", "gap_", "solver_")
        return {name: value for name, value in super()._exported().items() if name not in own}
