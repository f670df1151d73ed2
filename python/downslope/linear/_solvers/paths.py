"""Fits along a path of penalties, and on the folds of a cross-validation."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._problem.data import Data, as_slice
from downslope.linear._problem.gram import GRAM_ROUNDING, Gram
from downslope.linear._problem.problem import Problem
from downslope.linear._solvers import costs
from downslope.linear._solvers.base import Start
from downslope.linear._solvers.choice import choose, paths_use_gram
from downslope.linear._solvers.driver import Run
from downslope.linear._solvers.least_squares import errors_on_gram, negligible_gain
from downslope.linear._solvers.runs import Runs

_T = TypeVar("_T")

# Folds run side by side if a pass costs this many times the Python around it, for which the threads
# would queue. From the second number on, they run in turn: one pass is then work for every thread,
# and only one fold holds memory.
_THREADED_FOLDS_FROM, _THREADED_PASSES_FROM = 8, 500
_ALPHAS_AT_ONCE = 2**16  # Times the features. They are judged together, on a Gram matrix.
_ERROR_ACCURACY = 1e-9  # Of a held-out error that comes from a Gram matrix.
_ENTRIES_AT_ONCE = 2**19  # Of the held-out rows, which are copied to be scored.


class Fold(NamedTuple):
    train: Array
    test: Array
    alphas: Array
    l1_ratio: float
    training_grams: Sequence[Gram] = ()
    test_gram: Gram | None = None


class Fit(NamedTuple):
    """What a path keeps of a run."""

    model: Array
    gap: float
    iterations: int


def largest_alpha(problem: Problem) -> float:
    """The least L1 penalty at which all coefficients of a regression are zero."""
    slopes = problem.losses_at(problem.scores(problem.first_model()))[1]
    return float(problem.penalty.entry_points(problem.correlations(slopes)).max())


class Paths(Runs):
    """Follows any number of paths."""

    def follow(
        self, problem: Problem, alphas: Array, l1_ratio: float, start: Start
    ) -> Iterator[Fit]:
        """Each run starts from the one before, and takes over what that has measured and copied."""
        if not (l1_ratio and (problem.gram or paths_use_gram(problem, len(alphas)))):
            for alpha in alphas:
                if self._is_over:
                    return
                run = self._run(problem, alpha, l1_ratio, start, len(alphas))
                yield Fit(run.model, run.gap, run.iterations)
                problem, start = run.problem, Start(run.model, run.duals, run.first)
            return
        w = np.zeros(problem.data.columns) if start.model is None else start.model[:-1].copy()
        size = 1 + _ALPHAS_AT_ONCE // len(w)
        for first in range(0, len(alphas), size):
            yield from self._follow_on_gram(problem, alphas[first : first + size], l1_ratio, w)

    def _run(self, problem: Problem, alpha: float, l1_ratio: float, start: Start, fits: int) -> Run:
        _, aim, _, seed = self._effort
        problem = problem.with_penalty(problem.penalty.at_strength(float(alpha), l1_ratio))
        return self.finish(Run(problem, start, aim, seed, choose("auto", problem, None, aim, fits)))

    def _follow_on_gram(
        self, problem: Problem, alphas: Array, l1_ratio: float, w: Array
    ) -> Iterator[Fit]:
        """One call of the kernel is enough for nearly every alpha, and the rest get a run."""
        gram, aim = Gram.of(problem), self._effort.aim
        terms = problem.penalty.at_strength(1, l1_ratio).terms(0, np.arange(len(w)))
        terms = np.repeat(terms[None], len(alphas), axis=0)
        terms[:, :2] *= alphas[:, None, None]
        models, gradients = np.zeros((len(alphas), len(w) + 1)), np.zeros((len(alphas), len(w)))
        gradient = gram.gradients(w[None], gram.mixed)[0]
        negligible = negligible_gain(gram, float(alphas.min()) * l1_ratio, aim)
        for k, own in enumerate(terms):
            if self._is_over:
                return
            _core.descend_on_matrix(
                gram.matrix, gradient, _core.PenaltyTerms(own), 0, negligible, w
            )
            models[k, :-1], gradients[k] = w, gradient
        models[:, -1] = gram.intercepts(models[:, :-1])
        with np.errstate(all="ignore"):
            _, gaps, errors = errors_on_gram(problem, models[:, :-1], gradients, terms, aim)
        for model, alpha, gap, error in zip(models, alphas, gaps, errors, strict=True):
            if error <= max(aim, self._effort.tol**2):
                with self._lock:
                    self._advance_bar()
                yield Fit(model, gap, 1)
            else:
                run = self._run(problem, alpha, l1_ratio, Start(model), len(alphas))
                yield Fit(run.model, run.gap, run.iterations)

    def cross_validate(
        self,
        problem: Problem,
        folds: Sequence[Fold],
        judge: Callable[[Fold, Iterator[Fit]], _T],
        threads: int | None,
        *,
        of_sum: bool = False,
    ) -> list[_T]:
        """What `judge` makes of each fold's fits. Held-out rows get no weight, and stay in place.

        With `of_sum`, the alphas stand beside the weighted sum of the losses and not their mean.
        """

        def on_fold(fold: Fold) -> _T:
            training = problem.on_rows(np.bincount(fold.train, minlength=problem.data.rows))
            if not (training.weighted_rows and problem.weights[fold.test].any()):
                raise ValueError("cv gives a fold whose training or held-out rows have no weight")
            training.gram = Gram.joined(fold.training_grams) if fold.training_grams else None
            alphas = fold.alphas / (training.weight_sum if of_sum else 1)
            return judge(fold, self.follow(training, alphas, fold.l1_ratio, Start()))

        at_once, calls = _core.thread_count(), costs.one_pass(problem) / costs.CALL
        if calls < _THREADED_FOLDS_FROM or (
            calls > _THREADED_PASSES_FROM * at_once and not problem.loss.is_quadratic
        ):
            at_once = 1
        return self.side_by_side(on_fold, folds, min(at_once, threads or at_once))


def with_grams(problem: Problem, folds: list[Fold]) -> list[Fold]:
    """If the held-out rows divide the data, their Gram matrices serve all folds, and the problem.

    Folds that share a split must share its arrays.
    """
    splits = list({id(fold.test): fold for fold in folds}.values())
    entries = len(splits) * problem.data.columns**2
    if not (paths_use_gram(problem, len(folds[0].alphas)) and costs.can_hold(problem, entries)):
        return folds

    def divide_the_rows(*parts: Array) -> bool:
        counts = np.bincount(np.concatenate(parts), minlength=problem.data.rows)
        return bool(np.all(counts == 1))

    tests = [fold.test[problem.weights[fold.test] > 0] for fold in splits]
    if not (
        len(splits) > 1
        and all(map(len, tests))
        and divide_the_rows(*(fold.test for fold in splits))
        and all(divide_the_rows(fold.train, fold.test) for fold in splits)
    ):
        return folds
    grams = {
        id(fold.test): Gram.of_rows(problem, rows) for fold, rows in zip(splits, tests, strict=True)
    }
    problem.gram = Gram.joined([*grams.values()])
    return [
        fold._replace(
            training_grams=[gram for key, gram in grams.items() if key != id(fold.test)],
            test_gram=grams[id(fold.test)],
        )
        for fold in folds
    ]


def squared_errors(problem: Problem, fold: Fold, fits: Iterator[Fit]) -> Array:
    """The weighted mean squared error of each fit, on the held-out rows."""
    if (gram := fold.test_gram) is not None and (listed := list(fits)):
        models, fits = np.array([fit.model for fit in listed]), iter(listed)
        w = models[:, :-1]
        losses, sizes = gram.losses(w, gram.gradients(w, gram.mixed))
        errors = 2 * losses + (models[:, -1] - gram.intercepts(w)) ** 2
        if np.all(GRAM_ROUNDING * sizes**2 <= _ERROR_ACCURACY * errors):
            return np.asarray(errors)
    supports, values = [], []
    for fit in fits:
        supports.append(np.flatnonzero(fit.model[:-1]))
        values.append(np.append(fit.model[supports[-1]], fit.model[-1]))
    data, errors = problem.data, np.zeros(len(supports))
    used = np.unique(np.concatenate([*supports, [0]]))
    w, b = np.zeros((len(supports), len(used))), np.array([own[-1] for own in values])
    for k, (support, own) in enumerate(zip(supports, values, strict=True)):
        w[k, np.searchsorted(used, support)] = own[:-1]
    rows = fold.test[problem.weights[fold.test] > 0]
    X = data.X[:, used].tocsr() if data.is_sparse else data.X
    width = len(supports) + (0 if data.is_sparse else data.columns)
    for part in np.array_split(rows, 1 + len(rows) * width // _ENTRIES_AT_ONCE) if len(b) else ():
        block = X[as_slice(part)]
        residuals = Data(block if len(used) == X.shape[1] else block[:, used]).scores(w, b)
        residuals -= problem.seen.y[part, None]
        errors += np.einsum("i,ik,ik->k", problem.weights[part], residuals, residuals)
    return np.asarray(errors / problem.weights[rows].sum())
