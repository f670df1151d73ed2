"""`compare`: tune each candidate, and time it to the first one's loss."""

import functools
import math
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from downslope._engine.checks import flag, integer, number
from downslope.comparison import _search
from downslope.comparison._report import Comparison, empty_row
from downslope.comparison._runs import Runs

# A candidate that has not reached the loss gets longer runs, until it has taken so many times the
# first one's steps or its time.
_MOST_STEPS, _MOST_TIME = 4, 2


def compare(
    run: Callable[[Callable[..., Any], int, int], Any],
    candidates: Mapping[str, Callable[..., Any]],
    steps: int,
    *,
    seeds: int | Iterable[int] = 1,
    rates: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
    log: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Find each optimizer's best rate, and the time that it needs for the first one's loss.

    Each rate is tuned on runs of `steps`. Then shorter or longer runs find the fewest steps that
    end at the first candidate's loss, to within 8%. Each is a whole run, since a schedule depends
    on its length. A fast rule may overfit in `steps`, so its rate is tuned on half as many too, and
    that rate is taken if it does well enough there. Expect about a dozen runs for each candidate. A
    run that raises or diverges is recorded, and the others go on. Ctrl-C returns what is known.

    Args:
        run: Your training, as run(make, steps, seed). It builds its optimizer by `make(params)`,
            and returns the held-out loss. All of its time counts, so load the data outside it.
        candidates: {name: optimizer}. Each is called as optimizer(params, lr=rate).
        steps: The length of the first candidate's run, whose loss the others must reach.
        seeds: How many seeds the final runs are repeated with, or those seeds. Their mean loss must
            reach the first candidate's. The searches use the first seed alone.
        rates: The rates to try, for all candidates or as {name: rates}. By default, a grid of four
            to a decade grows from the optimizer's own default until the best is inside it.
        log: A JSON Lines file that gets each run as it ends. A second call takes its runs from
            there, so give each problem a file of its own.
        progress: Show a progress bar on the standard error.

    Examples:
        >>> def run(make, steps, seed):
        ...     opt = make(w := np.ones(2))
        ...     for _ in range(steps):
        ...         opt.step([1, 1e-3] * w)
        ...     return w @ ([1, 1e-3] * w)
        >>> report = ds.compare(run, {"SGD": ds.SGD, "Adam": ds.Adam}, 100, progress=False)
        >>> [(row["name"], row["steps"] < 100) for row in report.rows]
        [('SGD', False), ('Adam', True)]
    """
    _check_callables(run, candidates)
    steps, grids = integer("steps", steps, at_least=1), _grids(rates, candidates)
    chosen, rows = _seeds(seeds), [empty_row(name) for name in candidates]
    from tqdm.auto import tqdm  # Here, so that importing downslope loads NumPy alone.

    with tqdm(unit="run", disable=not flag("progress", progress), leave=False) as bar:
        study = _Study(Runs(run, candidates, log, bar), steps, chosen)
        try:
            for row, candidate in zip(rows, candidates.values(), strict=True):
                study.tune(row, _search.first_rate(candidate), grids.get(row["name"]))
                study.time_to(rows[0], row, grids.get(row["name"]))
        except KeyboardInterrupt:
            warnings.warn("compare was interrupted, so its report is incomplete", stacklevel=2)
            return Comparison(rows, list(study.runs.done.values()), steps, interrupted=True)
    return Comparison(rows, list(study.runs.done.values()), steps)


class _Study:
    """Its methods fill in a candidate's row."""

    def __init__(self, runs: Runs, steps: int, seeds: list[int]) -> None:
        self.runs, self._steps, self._seeds = runs, steps, seeds

    def tune(self, row: dict[str, Any], start: float, given: list[float] | None) -> None:
        name, runs = row["name"], self.runs
        loss = functools.partial(runs.loss, name, steps=self._steps, seed=self._seeds[0])
        rate = _search.best_rate(loss, start, given)
        losses = self._losses(name, rate, self._steps) if loss(rate) < math.inf else [math.inf]
        if math.inf in losses:
            failed = (run for run in runs.done.values() if run["name"] == name and run["error"])
            row["error"] = [*failed][-1]["error"]
        else:
            row.update(rate=rate, loss=statistics.fmean(losses), loss_spread=_spread(losses))

    def time_to(
        self, first: Mapping[str, Any], row: dict[str, Any], given: list[float] | None
    ) -> None:
        if row["loss"] is None or first["loss"] is None:
            return
        name = row["name"]
        rate, steps = (
            (row["rate"], self._steps) if row is first else self._arrival(first, row, given)
        )
        if steps is None:
            return
        row["steps_rate"] = rate
        seconds = self._seconds(name, steps)
        row.update(steps=steps, seconds=statistics.median(seconds), seconds_spread=_spread(seconds))
        row["speedup"] = first["seconds"] / row["seconds"] if row["seconds"] else math.inf

    def _arrival(
        self, first: Mapping[str, Any], row: Mapping[str, Any], given: list[float] | None
    ) -> tuple[float, int | None]:
        """The rate and the fewest steps that reach the first candidate's loss."""
        name, seed, half = row["name"], self._seeds[0], max(self._steps // 2, 1)

        def may_grow(steps: int) -> bool:
            slowest = _MOST_TIME * first["seconds"]
            return steps < _MOST_STEPS * self._steps and min(self._seconds(name, steps)) < slowest

        def reaches(steps: int) -> bool:
            return self.runs.loss(name, rate, steps, seed) <= target

        def reaches_on_average(steps: int) -> bool:
            return bool(statistics.fmean(self._losses(name, rate, steps)) <= first["loss"])

        target = self.runs.loss(first["name"], first["rate"], self._steps, seed)
        at_half = functools.partial(self.runs.loss, name, steps=half, seed=seed)
        rate, start = _search.best_rate(at_half, row["rate"], given, is_near=True), half
        if not reaches(half) and at_half(rate) > self.runs.loss(
            name, row["rate"], self._steps, seed
        ):
            rate, start = row["rate"], self._steps
        steps = _search.fewest_steps(reaches, start, may_grow)
        if steps and reaches_on_average(steps):  # The first seed may have been the unlucky one.
            while len(self._seeds) > 1 and steps > 1 and reaches_on_average(_search.shorter(steps)):
                steps = _search.shorter(steps)
        while steps and not reaches_on_average(steps):
            steps = _search.longer(steps) if may_grow(steps) else None
        return rate, steps

    def _losses(self, name: str, rate: float, steps: int) -> list[float]:
        return [self.runs.loss(name, rate, steps, seed) for seed in self._seeds]

    def _seconds(self, name: str, steps: int) -> list[float]:
        """Of its runs of this length, at any rate. The very first run also paid for imports."""
        runs = [r for r in self.runs.done.values() if (r["name"], r["steps"]) == (name, steps)]
        return [run["seconds"] for run in [r for r in runs if not r["error"]] or runs]


def _spread(values: list[float]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _check_callables(run: object, candidates: object) -> None:
    if not callable(run):
        raise TypeError(f"run must be a function run(make, steps, seed), not {run!r}")
    if not isinstance(candidates, Mapping) or not candidates:
        raise TypeError("candidates must be a dict of the form {name: optimizer}, and not empty")
    for name, candidate in candidates.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of candidates must be strings, not {name!r}")
        if not callable(candidate):
            raise TypeError(
                f"candidate {name!r} must be an optimizer's class, or a function of params and lr"
            )


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(integer("seeds", seeds, at_least=1)))
    if not (listed := list(dict.fromkeys(integer("a seed", seed) for seed in seeds))):
        raise ValueError("seeds is empty")
    return listed


def _grids(rates: Any, names: Iterable[str]) -> dict[str, list[float]]:
    def checked(grid: Any) -> list[float]:
        listed = grid if isinstance(grid, Iterable) else [grid]
        if not (clean := [number("a rate", rate, above=0) for rate in listed]):
            raise ValueError("rates has an empty grid")
        return clean

    if rates is None:
        return {}
    if not isinstance(rates, Mapping):
        return dict.fromkeys(names, checked(rates))
    for name in rates.keys() - set(names):
        raise ValueError(f"rates names {name!r}, which is no candidate")
    return {name: checked(grid) for name, grid in rates.items()}
