"""All constraints as one: lower ≤ c(x) ≤ upper. SQP and the augmented Lagrangian share it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.solve._constraints.block import Block
from downslope.solve._constraints.stated import _Constraint
from downslope.solve._problem.arrays import dense
from downslope.solve._problem.objective import NOISE_DEVIATIONS, Objective
from downslope.solve._problem.point import Point
from downslope.solve._problem.scales import estimate_scales, weighted_maxima

# A constraint cannot be met more exactly than this many units of rounding of its terms.
_ROUNDING_UNITS = 16
# Where a constraint's gradient vanishes, its magnitude is this share of the distance to its limit,
# or of the magnitude that it had at the start.
_SHARE_OF_DISTANCE, _SHARE_OF_FIRST = 1e-2, 1e-4
# Up to this many entries, the first Jacobian is kept as a dense matrix, since it is read often.
_LARGEST_DENSE_JACOBIAN = 10**6


class Evaluation:
    """The objective's own point, with the constraints' values there."""

    def __init__(self, constraints: "Constraints", own: Point, values: Array) -> None:
        self.constraints, self.own, self.x, self.values = constraints, own, own.x, values
        self.violations = constraints.violations(values)

    @property
    def is_feasible(self) -> bool:
        return bool((self.violations <= self.constraints.allowed).all())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.own.value) and bool(np.isfinite(self.values).all())

    @lazy
    def jacobian(self) -> Array:
        """As one dense matrix. Large problems use `pieces`, which keeps a sparse one sparse."""
        matrices = [dense(matrix) for _, matrix in self.pieces()]
        return np.concatenate([np.zeros((0, self.x.size)), *matrices])

    def pieces(self, wanted: Array | None = None) -> Iterator[tuple[slice, Any]]:
        """The rows and the Jacobian of each constraint, or of each that has a wanted entry."""
        if "jacobian" in self.__dict__:
            yield from [(slice(None), self.jacobian)] if self.values.size else []
            return
        for rows, block in self.constraints.blocks:
            if rows.stop > rows.start and (wanted is None or wanted[rows].any()):
                yield rows, block.jacobian(self.x, self.values[rows])


class Constraints:
    def __init__(
        self, objective: Objective, stated: Sequence[_Constraint], x: Array, tolerance: float
    ) -> None:
        blocks = [Block(index, one, objective, x) for index, one in enumerate(stated)]
        ends = itertools.accumulate((block.lower.size for block in blocks), initial=0)
        rows = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.blocks = list(zip(rows, blocks, strict=True))
        self.objective, self._tolerance = objective, tolerance
        self.lower = _stack([block.lower for block in blocks])
        self.upper = _stack([block.upper for block in blocks])
        self.has_hessians = objective.has_hessian and all(block.hess for block in blocks)
        # For each row: how much it changes when a variable changes by its size; the error that
        # rounding or noise causes in it; and the violation that counts as none.
        self.magnitudes, self.noise = np.ones(self.lower.size), np.zeros(self.lower.size)
        self.allowed = self._measured = self._least_magnitudes = np.zeros(self.lower.size)
        self.rates = self.magnitudes  # As those, for a change by a variable's scale, not its size.
        self.incumbent: Evaluation | None = None  # The lowest feasible point so far.
        self.start = Evaluation(self, objective.probe(x), _stack([b.first_values for b in blocks]))

    def prepare(self) -> bool:
        """Measure the problem at the start. Returns whether all is finite there."""
        start, objective = self.start, self.objective
        if not (start.is_finite and start.own.is_finite):
            return False
        if (
            start.values.size * start.x.size <= _LARGEST_DENSE_JACOBIAN
            and not np.isfinite(start.jacobian).all()
        ):
            return False
        if not objective.scales_are_known:
            own = np.array([start.own.value]), start.own.gradient[None]
            others = ((start.violations[rows], matrix) for rows, matrix in start.pieces())
            objective.set_scales(estimate_scales(start.x, itertools.chain([own], others)))
            for _, block in self.blocks:
                block.differences.scales = objective.scales
            start.own.measure()
        self.measure(start)
        self._least_magnitudes = _SHARE_OF_FIRST * self._measured
        return True

    def violations(self, values: Array) -> Array:
        return np.asarray(np.maximum(np.maximum(self.lower - values, values - self.upper), 0))

    def probe(self, x: Array) -> Evaluation:
        values = _stack([block.values(x) for _, block in self.blocks])
        return Evaluation(self, self.objective.probe(x), values)

    def at(self, x: Array) -> Evaluation:
        return self._consider(self.probe(x))

    def _consider(self, new: Evaluation) -> Evaluation:
        lowest = math.inf if self.incumbent is None else self.incumbent.own.value
        if -math.inf < new.own.value < lowest and new.is_feasible:
            self.incumbent = new
        return new

    def measure(self, here: Evaluation, with_rates: bool = True) -> None:
        """Set the magnitudes and the tolerances from the Jacobian at this point.

        Each variable counts with its own size, so a huge one loosens only the rows that it is in.
        """
        sizes, scales = here.own.sizes, self.objective.scales
        slopes, terms, scaled = np.zeros((3, here.values.size))
        for rows, matrix in here.pieces():
            entries = abs(matrix)
            terms[rows] = entries @ np.abs(here.x)
            slopes[rows] = weighted_maxima(entries, sizes, 1)
            if with_rates:
                scaled[rows] = weighted_maxima(
                    entries, np.ones(sizes.size) if scales is None else scales, 1
                )
        distances = np.minimum(np.abs(here.values - self.lower), np.abs(here.values - self.upper))
        floor = np.where(distances < np.inf, _SHARE_OF_DISTANCE * distances, 0)
        self._measured = magnitudes = np.fmax(slopes, np.maximum(floor, self._least_magnitudes))
        self.magnitudes = np.where((magnitudes > 0) & (magnitudes < np.inf), magnitudes, 1.0)
        if with_rates:
            self.rates = np.fmax(
                scaled, self.magnitudes / np.max(sizes if scales is None else sizes / scales)
            )
        rounding = _ROUNDING_UNITS * self.objective.eps * np.where(terms < np.inf, terms, 0)
        self.allowed = self._tolerance * np.minimum(self.magnitudes, 1) + rounding
        self.noise = rounding
        for rows, block in self.blocks:
            self.noise[rows] += NOISE_DEVIATIONS * block.differences.noise(math.inf)
        self._consider(here)

    def calibrate(self, here: Evaluation) -> Evaluation:
        """As `Problem.calibrate`."""
        self.objective.calibrate(here.own)
        for rows, block in self.blocks:
            block.differences.measure_noise(here.x, here.values[rows], self.objective.eps)
        return self.renew(here)

    def renew(self, here: Evaluation) -> Evaluation:
        own = self.objective.renew(here.own)
        if own is here.own and all(block.jacobian_is_exact for _, block in self.blocks):
            return here
        return Evaluation(self, own, here.values)


def _stack(parts: list[Array]) -> Array:
    return np.concatenate([np.zeros(0), *parts])
