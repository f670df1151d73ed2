"""Fits along a path of penalties, and on the folds of a cross-validation."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.data import as_slice
from downslope.linear._problem.gram import Gram
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import choose, paths_use_gram
from downslope.linear._solvers.driver import Run
from downslope.linear._threads import in_threads, serial_blas
from downslope.solve import progress_bar

_T = TypeVar("_T")

# Below this many entries the interpreter takes most of the time, and threads would queue for it.
_THREADED_FOLDS_FROM = 2**16
_ENTRIES_AT_ONCE = 2**19  # Of the held-out rows, which are copied to be scored.


class Effort(NamedTuple):
    """How far to solve each problem. A run that misses `aim` warns only if it misses `tol` too."""

    tol: float
    aim: float
    max_iter: int
    seed: int


class Fold(NamedTuple):
    train: Array
    test: Array
    alphas: Array
    l1_ratio: float


def largest_alpha(problem: Problem) -> float:
    """The least L1 penalty at which all coefficients of a regression are zero."""
    slopes = problem.losses_at(problem.scores(problem.first_model()))[1]
    return float(problem.penalty.entry_points(problem.correlations(slopes)).max())


class Paths:
    """Follows any number of paths under one progress bar, and remembers the worst of their runs."""

    def __init__(self, effort: Effort, count: int, verbose: object) -> None:
        self._effort, self._bar = effort, progress_bar(bool(verbose), count, "fit")
        self._lock, self._is_over = threading.Lock(), False
        self._worst: Run | None = None

    def __enter__(self) -> "Paths":
        self._advance_bar = self._bar.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._bar.__exit__(None, None, None)
        if kind is None and self._worst is not None:
            self._worst.warn_unless_within(self._effort.tol, stacklevel=4)

    def follow(
        self, problem: Problem, alphas: Iterable[float], l1_ratio: float, start: Start
    ) -> Iterator[Run]:
        """Each run starts from the one before, and takes over what that has measured and copied."""
        tol, aim, max_iter, seed = self._effort
        for alpha in alphas:
            problem = problem.with_penalty(problem.penalty.at_strength(float(alpha), l1_ratio))
            run = Run(problem, start, aim, seed, choose("auto", problem, None, on_path=True))
            run.iterate(max_iter, lambda _: self._is_over)
            with self._lock:
                self._advance_bar()
                if not run.has_met(tol if self._worst is None else self._worst.error):
                    self._worst = run
            yield run
            start = Start(run.model, run.duals, run.first)

    def cross_validate(
        self,
        problem: Problem,
        folds: Sequence[Fold],
        judge: Callable[[Fold, Iterator[Run]], _T],
        threads: int | None,
        *,
        of_sum: bool = False,
    ) -> list[_T]:
        """What `judge` makes of each fold's runs. Held-out rows get no weight, and stay in place.

        With `of_sum`, the alphas stand beside the weighted sum of the losses and not their mean.
        """
        gram = Gram.of(problem) if paths_use_gram(problem) else None

        def on_fold(fold: Fold) -> _T:
            training = problem.on_rows(
                shares := np.bincount(fold.train, minlength=problem.data.rows)
            )
            if not (training.weighted_rows and problem.weights[fold.test].any()):
                raise ValueError("cv gives a fold whose training or held-out rows have no weight")
            if gram is not None and shares.max() == 1:
                training.gram = gram.without(problem, np.flatnonzero(shares == 0))
            alphas = fold.alphas / (training.weight_sum if of_sum else 1)
            wanted = (alpha for alpha in alphas if not self._is_over)
            return judge(fold, self.follow(training, wanted, fold.l1_ratio, Start()))

        def abandon() -> None:
            self._is_over = True

        threads = min(threads or _core.thread_count(), _core.thread_count())
        with serial_blas():
            return in_threads(
                on_fold, folds, threads if problem.stored >= _THREADED_FOLDS_FROM else 1, abandon
            )


def squared_errors(problem: Problem, rows: Array, runs: Iterator[Run]) -> Array:
    """The weighted mean squared error on these rows, of each run's model."""
    supports, values = [], []
    for run in runs:
        supports.append(np.append(np.flatnonzero(run.model[:-1]), -1))
        values.append(run.model[supports[-1]])
    data, errors = problem.data, np.zeros(len(supports))
    used = np.unique(np.concatenate(supports))  # The intercept comes first.
    if 2 * len(used) > data.columns:  # Picking the columns would cost more than it saves.
        used = np.arange(-1, data.columns)
    models = np.zeros((len(used), len(supports)))
    for k, (support, own) in enumerate(zip(supports, values, strict=True)):
        models[np.searchsorted(used, support), k] = own
    rows = rows[problem.weights[rows] > 0]
    X = data.X[:, used[1:]].tocsr() if data.is_sparse else data.X
    width = len(supports) + (0 if data.is_sparse else data.columns)
    for part in np.array_split(rows, 1 + len(rows) * width // _ENTRIES_AT_ONCE):
        block = X[as_slice(part)]
        block = block if len(used) > X.shape[1] else block[:, used[1:]]
        residuals = block @ models[1:]
        residuals += models[0]
        residuals -= problem.seen.y[part, None]
        errors += problem.weights[part] @ np.square(residuals, out=residuals)
    return np.asarray(errors / problem.weights[rows].sum())
