"""All constraints as one: lower ≤ c(x) ≤ upper. Every method for constraints shares it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.lazy import lazy
from downslope.solve._constraints.block import Block
from downslope.solve._constraints.stated import _Constraint
from downslope.solve._problem.arrays import dense
from downslope.solve._problem.objective import NOISE_DEVIATIONS, Objective
from downslope.solve._problem.point import Point
from downslope.solve._problem.scales import estimate_scales, row_sizes

# Where a constraint's gradient vanishes, its magnitude is this share of that at the start.
_SHARE_OF_FIRST = 1e-4
# Up to this many entries, the first Jacobian is kept as a dense matrix, since it is read often.
_LARGEST_DENSE_JACOBIAN = 10**6


class Evaluation:
    """The objective's own point, with the constraints' values there."""

    def __init__(self, constraints: "Constraints", own: Point, values: Array) -> None:
        self.constraints, self.own, self.x, self.values = constraints, own, own.x, values
        self.violations = constraints.limits.violations(values)

    @property
    def is_feasible(self) -> bool:
        return _core.is_within(self.violations, self.constraints.allowed)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.own.value) and _are_finite(self.values)

    def has_derivatives(self) -> bool:
        """Whether a run can go on from here, or end as unbounded."""
        if self.own.value == -math.inf:
            return True
        return _are_finite(self.own.gradient) and _are_finite(self.jacobian)

    @lazy
    def jacobian(self) -> Array:
        """As one dense matrix. Large problems use `pieces`, which keeps a sparse one sparse."""
        return self.constraints.jacobian_at(self.x, self.values)

    @lazy
    def sparse_pieces(self) -> list[tuple[slice, _core.SparseRows]]:
        """The rows and the Jacobian of each constraint, for a method that reads them often."""
        return [
            (rows, block.sparse_jacobian(self.x, self.values[rows]))
            for rows, block in self.constraints.blocks
            if rows.stop > rows.start
        ]

    def has_sparse_derivatives(self) -> bool:
        """As `has_derivatives`."""
        are_finite = (matrix.is_finite() for _, matrix in self.sparse_pieces)
        return _are_finite(self.own.gradient) and all(are_finite)

    def transposed_times(self, multipliers: Array) -> Array:
        """Jᵀ·multipliers."""
        if "jacobian" in self.__dict__:
            return np.asarray(multipliers.dot(self.jacobian))
        total = np.zeros(self.x.size)
        for rows, matrix in self.pieces(multipliers):
            is_own = isinstance(matrix, _core.SparseRows)
            total += (
                matrix.transposed_times(multipliers[rows]) if is_own else multipliers[rows] @ matrix
            )
        return total

    def pieces(self, wanted: Array | None = None) -> Iterator[tuple[slice, Any]]:
        """The rows and the Jacobian of each constraint, or of each that has a wanted entry."""
        if "jacobian" in self.__dict__:
            yield from [(slice(None), self.jacobian)] if self.values.size else []
            return
        if "sparse_pieces" in self.__dict__:
            yield from self.sparse_pieces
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
        self.objective, self.tolerance = objective, tolerance
        self.lower = _stack([block.lower for block in blocks])
        self.upper = _stack([block.upper for block in blocks])
        self.limits = _core.Limits(self.lower, self.upper)
        self.gradient_is_given = objective.gradient_is_given or any(
            block.jac or block.differences.pattern for block in blocks
        )
        inexact = [block.differences for block in blocks if not block.jacobian_is_exact]
        self.differences_in_use = objective.differences_in_use() + inexact
        self.has_hessians = objective.has_hessian and all(b.hess or b.is_linear for b in blocks)
        # For each row: how much it changes when a variable changes by its size; the error that
        # rounding or noise causes in it; and the violation that counts as none.
        self.magnitudes, self.noise = np.ones(self.lower.size), np.zeros(self.lower.size)
        self.allowed = self._measured = self.least_magnitudes = np.zeros(self.lower.size)
        self._measured_at: Evaluation | None = None
        self.incumbent: Evaluation | None = None  # The lowest feasible point so far.
        self.start = Evaluation(self, objective.probe(x), _stack([b.first_values for b in blocks]))

    def prepare(self) -> bool:
        """Measure the problem at the start. Returns whether all is finite there."""
        start, objective = self.start, self.objective
        if not (start.is_finite and start.own.is_finite):
            return False
        if "sparse_pieces" in vars(start):
            if not start.has_sparse_derivatives():
                return False
        elif start.values.size * start.x.size <= _LARGEST_DENSE_JACOBIAN and not _are_finite(
            start.jacobian
        ):
            return False
        if not objective.scales_are_known:
            own = np.array([start.own.value]), start.own.gradient[None]
            others = ((start.violations[rows], matrix) for rows, matrix in start.pieces())
            scales = estimate_scales(start.x, itertools.chain([own], others))
            if scales is not None or objective.scales is not None:
                objective.set_scales(scales)
                for _, block in self.blocks:
                    block.differences.set_scales(scales)
                start.own.measure()
        self.measure(start)
        self.least_magnitudes = _SHARE_OF_FIRST * self._measured
        return True

    @property
    def is_plain(self) -> bool:
        """Whether the Jacobians are all that is given, and no noise has been measured."""
        has_rows = self.lower.size > 0 and not (self.differences_in_use or self.has_hessians)
        return has_rows and self.blocks[0][1].differences.deviations is None

    def values_at(self, x: Array) -> Array:
        return _stack([block.values(x) for _, block in self.blocks])

    def jacobian_at(self, x: Array, values: Array) -> Array:
        whole = np.empty((values.size, x.size))
        for rows, block in self.blocks:
            if rows.stop > rows.start:
                matrix = block.jacobian(x, values[rows])
                whole[rows] = matrix if type(matrix) is np.ndarray else dense(matrix)
        return whole

    def probe(self, x: Array) -> Evaluation:
        values = self.values_at(x)
        return Evaluation(self, self.objective.probe(x), values)

    def rebuilt(
        self, x: Array, value: float, gradient: Any, values: Array, jacobian: Any
    ) -> Evaluation:
        """From what a batch has found. The derivatives may be None."""
        evaluation = Evaluation(self, Point(self.objective, x, value, gradient), values)
        if jacobian is not None:
            evaluation.jacobian = jacobian.reshape(values.size, x.size)
        return evaluation

    def at(self, x: Array) -> Evaluation:
        return self._consider(self.probe(x))

    def _consider(self, new: Evaluation) -> Evaluation:
        lowest = math.inf if self.incumbent is None else self.incumbent.own.value
        if -math.inf < new.own.value < lowest and new.is_feasible:
            self.incumbent = new
        return new

    def measure(self, here: Evaluation) -> None:
        """Set the magnitudes and the tolerances from the Jacobian at this point.

        Each variable counts with its own size, so a huge one loosens only the rows that it is in.
        """
        if here is self._measured_at:
            return
        slopes, terms = _row_sizes(here, here.own.sizes)
        self._measured, self.magnitudes, self.allowed, self.noise = self.limits.measure(
            here.values, slopes, terms, self.least_magnitudes, self.objective.eps, self.tolerance
        )
        for rows, block in self.blocks:
            if block.differences.deviations is not None:
                self.noise[rows] += NOISE_DEVIATIONS * block.differences.deviations
        self._measured_at = self._consider(here)

    def rates(self, here: Evaluation) -> Array:
        """As the magnitudes there, for a change by a variable's scale and not its size."""
        self.measure(here)
        scales = np.ones(here.x.size) if self.objective.scales is None else self.objective.scales
        least = self.magnitudes / np.max(here.own.sizes / scales)
        return np.asarray(np.fmax(_row_sizes(here, scales)[0], least))

    def calibrate(self, here: Evaluation) -> Evaluation:
        """As `Problem.calibrate`."""
        self.objective.calibrate(here.own)
        self._measured_at = None
        for rows, block in self.blocks:
            block.differences.measure_noise(here.x, here.values[rows], self.objective.eps)
        return self.renew(here)

    def renew(self, here: Evaluation) -> Evaluation:
        own = self.objective.renew(here.own)
        if own is here.own and all(block.jacobian_is_exact for _, block in self.blocks):
            return here
        return Evaluation(self, own, here.values)


def _stack(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else np.zeros(0)


def _are_finite(values: Array) -> bool:
    return math.isfinite(_core.distance(values))


def _row_sizes(here: Evaluation, sizes: Array) -> tuple[Array, Array]:
    """For each row: max |Jᵢ|·sizeᵢ, and Σ |Jᵢ·xᵢ|."""
    if "jacobian" in vars(here):
        return _core.row_sizes(here.jacobian, here.x, sizes)
    slopes, terms = np.zeros((2, here.values.size))
    for rows, matrix in here.pieces():
        slopes[rows], terms[rows] = row_sizes(matrix, here.x, sizes)
    return slopes, terms
