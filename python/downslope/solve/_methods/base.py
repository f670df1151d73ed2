"""What the loop asks of a method."""

from downslope import _core
from downslope._engine.checks import Array, number
from downslope._engine.settings import LearningRate
from downslope.solve._methods.directions import Pairs, scaled_norm
from downslope.solve._problem.domain import LONGEST_LENGTH
from downslope.solve._problem.point import Point

# Tolerances on the relative gradient. The first is about √eps, at which the values stop changing.
# Methods that converge only linearly would take twice as long to reach it, and get the second.
TIGHT_TOLERANCE, LOOSE_TOLERANCE = 1e-8, 1e-6
# The first trial moves the scaled x by 1, or by this share of its norm if that is more.
_FIRST_SHARE = 0.1


class Method:
    """One run's way of stepping."""

    tolerance = LOOSE_TOLERANCE  # Of the default test of convergence.
    patience: float = 30  # Steps without any progress that count as a stall.
    smooth = True  # Whether it expects the gradient to vanish at the minimum.
    lr_is_given = False
    can_restart = True  # Whether it can go on from a point that it did not make.

    def step(self, point: Point) -> Point | None:
        """The next point, or None if the method can find none."""
        raise NotImplementedError

    def takes_batch(self, point: Point) -> bool:
        return False

    def run_batch(self, batch: _core.Batch, point: Point) -> None:
        """Step on from this point in C++."""
        raise NotImplementedError

    def is_within_tolerances(self, point: Point) -> bool:
        """Those that the caller has given to this method. They hold beside any other test."""
        return False

    def has_converged(self, point: Point) -> bool | None:
        """The method's own test of convergence, or None to use that on the gradient."""
        return None

    def has_nearly_converged(self, point: Point) -> bool:
        """Whether its own model has little left to gain, on a function that is not smooth."""
        return False

    def leave_saddle(self, point: Point) -> Point | None:
        """A lower point near a stationary one, if the method looks for such."""
        return None

    def was_cut_short(self) -> bool:
        """Whether it has given up on the equations for Newton's step, which is then unknown."""
        return False

    def has_lost_rank(self, point: Point) -> bool:
        """Whether f has ceased to depend on some combination of the variables."""
        return False

    def restarted(self, first_share: float) -> "Method | None":
        """The method made ready for a new run, with this share of its usual first step."""
        return None

    def secants(self) -> list[Pairs]:
        return []


def first_extent(scaled_x: Array) -> float:
    return max(1, _FIRST_SHARE * _core.distance(scaled_x))


def first_length(point: Point) -> float:
    """The length of a step along the scaled gradient, with nothing known about the curvature."""
    problem = point.problem
    scaled = point.x if problem.metric is None else point.x / problem.scales
    return min(first_extent(scaled) / (scaled_norm(point) or 1), LONGEST_LENGTH)


def rate(lr: LearningRate, t: int) -> float:
    return number(f"lr({t})", lr(t), above=0) if callable(lr) else lr
