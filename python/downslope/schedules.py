"""Learning rates as functions of t, the number of steps already taken.

Any `Schedule`, a callable of t, serves as `lr=`. These are the common ones.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from downslope._engine.checks import choice, integer, number, set_fields
from downslope._engine.pickling import Stored
from downslope._engine.settings import Schedule

__all__ = [
    "Cosine",
    "Exponential",
    "InverseSqrt",
    "InverseTime",
    "Linear",
    "Piecewise",
    "Plateau",
    "Schedule",
    "Warmup",
]


@dataclass(frozen=True)
class _Inverse(Stored):
    c: float

    def __post_init__(self) -> None:
        set_fields(self, c=number("c", self.c, at_least=0))


class InverseTime(_Inverse):
    """c / (1 + t): the classical rate for strongly convex problems.

    Args:
        c: The first rate.

    Examples:
        >>> schedule = ds.schedules.InverseTime(1.0)
        >>> [round(schedule(t), 4) for t in (0, 1, 3)]
        [1.0, 0.5, 0.25]

    References:
        Robbins and Monro, A stochastic approximation method, 1951.
    """

    def __call__(self, t: int) -> float:
        return self.c / (1 + t)


class InverseSqrt(_Inverse):
    """c / √(1 + t): the classical rate for subgradient steps.

    Args:
        c: The first rate.

    Examples:
        >>> schedule = ds.schedules.InverseSqrt(1.0)
        >>> [round(schedule(t), 4) for t in (0, 3, 15)]
        [1.0, 0.5, 0.25]

    References:
        Zinkevich, Online convex programming and generalized infinitesimal gradient ascent, 2003.
    """

    def __call__(self, t: int) -> float:
        return self.c / math.sqrt(1 + t)


@dataclass(frozen=True)
class Piecewise(Stored):
    """`values[0]` while t < `boundaries[0]`, then `values[1]` while t < `boundaries[1]`, etc.

    Args:
        boundaries: The rising steps at which the rate changes.
        values: The rates, of which there is one more than there are boundaries.

    Examples:
        >>> schedule = ds.schedules.Piecewise([10], [0.1, 0.01])
        >>> [round(schedule(t), 4) for t in (0, 9, 10)]
        [0.1, 0.1, 0.01]
    """

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        boundaries = tuple(integer("each boundary", step) for step in self.boundaries)
        values = tuple(number("each value", value, at_least=0) for value in self.values)
        if len(values) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}"
            )
        if any(later < earlier for earlier, later in itertools.pairwise(boundaries)):
            raise ValueError(f"boundaries must be in increasing order, not {boundaries}")
        set_fields(self, boundaries=boundaries, values=values)

    def __call__(self, t: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, t)]


@dataclass(frozen=True)
class Exponential(Stored):
    """lr · gamma^(t / steps): a smooth fall, by the factor `gamma` every `steps` steps.

    Args:
        lr: The first rate.
        gamma: The factor by which it falls.
        steps: The number of steps over which it falls by that factor.

    Examples:
        >>> schedule = ds.schedules.Exponential(1.0, 0.5, steps=10)
        >>> [round(schedule(t), 4) for t in (0, 10, 20)]
        [1.0, 0.5, 0.25]
    """

    lr: float
    gamma: float
    steps: int = 1

    def __post_init__(self) -> None:
        set_fields(
            self,
            lr=number("lr", self.lr, at_least=0),
            gamma=number("gamma", self.gamma, above=0, at_most=1),
            steps=integer("steps", self.steps, at_least=1),
        )

    def __call__(self, t: int) -> float:
        return self.lr * math.pow(self.gamma, t / self.steps)


@dataclass(frozen=True)
class _Anneal(Stored):
    lr: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        set_fields(
            self,
            lr=number("lr", self.lr, at_least=0),
            steps=integer("steps", self.steps),
            final=number("final", self.final, at_least=0),
        )

    def _remaining(self, progress: float) -> float:
        raise NotImplementedError

    def __call__(self, t: int) -> float:
        if t >= self.steps:
            return self.final
        remaining = self._remaining(t / self.steps)
        return remaining * self.lr + (1 - remaining) * self.final


class Linear(_Anneal):
    """A straight line from `lr` at t = 0 to `final` at t = `steps`, and `final` from then on.

    Args:
        lr: The first rate.
        steps: The length of the fall.
        final: The last rate.

    Examples:
        >>> schedule = ds.schedules.Linear(1.0, steps=4)
        >>> [round(schedule(t), 4) for t in (0, 1, 4)]
        [1.0, 0.75, 0.0]
    """

    def _remaining(self, progress: float) -> float:
        return 1 - progress


class Cosine(_Anneal):
    """Half a cosine from `lr` at t = 0 to `final` at t = `steps`, and `final` from then on.

    Args:
        lr: The first rate.
        steps: The length of the fall.
        final: The last rate.

    Examples:
        >>> schedule = ds.schedules.Cosine(1.0, steps=4)
        >>> [round(schedule(t), 4) for t in (0, 1, 4)]
        [1.0, 0.8536, 0.0]

    References:
        Loshchilov and Hutter, SGDR: stochastic gradient descent with warm restarts, 2017.
    """

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Warmup(Stored):
    """Rises in `steps` equal steps to `schedule(0)`, then runs `schedule` from its start.

    The first rate is `schedule(0) / steps`, so no step is wasted. `schedule` may be a number.

    Args:
        schedule: The schedule or the constant rate that follows.
        steps: The length of the rise.

    Examples:
        >>> schedule = ds.schedules.Warmup(0.1, steps=4)
        >>> [round(schedule(t), 4) for t in (0, 1, 3, 9)]
        [0.025, 0.05, 0.1, 0.1]

    References:
        Goyal et al., Accurate, large minibatch SGD, 2017.
    """

    schedule: float | Schedule
    steps: int

    def __post_init__(self) -> None:
        if not callable(self.schedule):
            set_fields(self, schedule=number("schedule", self.schedule, at_least=0))
        set_fields(self, steps=integer("steps", self.steps))

    def __call__(self, t: int) -> float:
        rate = self.schedule(max(t - self.steps, 0)) if callable(self.schedule) else self.schedule
        return rate * ((t + 1) / self.steps) if t < self.steps else rate


@dataclass(eq=False)
class Plateau(Stored):
    """A rate that is multiplied by `factor` when a metric stops improving.

    Call `step(metric)` after each evaluation. The rate falls once more than `patience` of them in a
    row have failed to beat the best by the fraction `threshold`, and then rests for `cooldown`
    evaluations. It never falls below `min_lr`. An optimizer's checkpoints include this progress.

    Args:
        lr: The first rate.
        factor: What the rate is multiplied by when it falls.
        patience: How many evaluations in a row may fail to improve.
        threshold: The share by which a metric must beat the best one.
        min_lr: The least rate.
        mode: "min" if a lower metric is better, and "max" if a higher one is.
        cooldown: How many evaluations are ignored after a fall.

    Examples:
        >>> schedule = ds.schedules.Plateau(1.0, patience=1)
        >>> for loss in (0.5, 0.5, 0.5):
        ...     schedule.step(loss)
        >>> schedule(3)
        0.1
    """

    lr: float
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    min_lr: float = 0.0
    mode: Literal["min", "max"] = "min"
    cooldown: int = 0
    _best: float | None = field(default=None, init=False, repr=False)
    _failures: int = field(default=0, init=False, repr=False)
    _resting: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        self.lr = number("lr", self.lr, at_least=0)
        self.factor = number("factor", self.factor, above=0, below=1)
        self.patience = integer("patience", self.patience)
        self.threshold = number("threshold", self.threshold, at_least=0)
        self.min_lr = number("min_lr", self.min_lr, at_least=0, at_most=self.lr)
        self.cooldown = integer("cooldown", self.cooldown)
        choice("mode", self.mode, ("min", "max"))

    def __call__(self, t: int) -> float:
        return self.lr

    def step(self, metric: float) -> None:
        """Report the latest metric. One that is not finite counts as no improvement."""
        cost = float(metric) if self.mode == "min" else -float(metric)
        best = self._best
        if math.isfinite(cost) and (best is None or cost < best - self.threshold * abs(best)):
            self._best, self._failures = cost, 0
        else:
            self._failures += 1
        if self._resting:
            self._resting, self._failures = self._resting - 1, 0
        if self._failures > self.patience:
            self.lr = max(self.lr * self.factor, self.min_lr)
            self._resting, self._failures = self.cooldown, 0
