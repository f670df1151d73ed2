"""The optimizers' update rules as methods of `minimize`."""

import math
from collections.abc import Callable
from typing import Any

from downslope import _core
from downslope._engine.settings import LearningRate
from downslope.optimizers import Optimizer
from downslope.solve._methods.base import Method, first_length
from downslope.solve._methods.line_search import Armijo
from downslope.solve._methods.proximal import ProximalGradient
from downslope.solve._problem.point import Point

# The rate is halved after this many steps without a new lowest value, which lets momentum finish
# a swing. After _MOST_HALVINGS the steps are lost in the rounding of x.
_STEPS_BEFORE_HALVING = _MOST_HALVINGS = 50
# The steps have diverged once f has risen by this multiple of its first-order change over x.
_DIVERGED_RISE = 1e3
# A few backtracking steps find 1/L for the Lipschitz constant L. A quarter leaves room for
# momentum.
_PROBING_STEPS, _SHARE_OF_STABLE_RATE = 5, 0.25


class RuleSteps(Method):
    """Steps of one of the optimizers at the caller's rate."""

    patience = math.inf
    lr_is_given = True
    can_restart = False

    def __init__(self, build: Callable[..., Optimizer], lr: LearningRate, smooth: bool) -> None:
        self._build, self._lr, self.smooth = build, lr, smooth
        self._optimizer: Optimizer | None = None

    def step(self, point: Point) -> Point | None:
        domain = point.problem.domain
        if self._optimizer is None:
            weights = point.x.reshape(domain.shape).copy()
            keywords: dict[str, Any] = {"project": domain.project, "l1": domain.l1}
            self._optimizer = self._build(weights, self._lr, on_nonfinite="propagate", **keywords)
        self._optimizer.step(point.gradient.reshape(domain.shape))
        return point.problem.at(self._optimizer.params.flatten())


class TunedRuleSteps(RuleSteps):
    """The same with a rate of our own, which is halved whenever the objective stops falling."""

    lr_is_given = False

    def __init__(self, build: Callable[..., Optimizer], share: float | None, smooth: bool) -> None:
        """An adaptive rule first moves each entry by this `share` of the size of x."""
        super().__init__(build, 0.0, smooth)
        self._share, self._rate, self._halvings = share, 0.0, 0
        self._best: Point | None = None
        self._ceiling, self._failures = math.inf, 0

    def step(self, point: Point) -> Point | None:
        if self._best is None:
            self._best, self._lr = point, lambda t: self._rate * 0.5**self._halvings
            self._rate = self._first_rate(point)
            self._ceiling = (
                point.value + _DIVERGED_RISE * _core.distance(point.x + 1) * point.gradient_norm
            )
        new = super().step(point)
        assert new is not None
        if not (new.is_finite and new.value <= self._ceiling + point.noise):
            self._optimizer, self._halvings, new = None, self._halvings + 2, self._best
        elif new.value < self._best.value:
            self._best, self._failures = new, 0
        elif (failures := self._failures + 1) < _STEPS_BEFORE_HALVING:
            self._failures = failures
        else:
            self._halvings, self._failures = self._halvings + 1, 0
        return new if self._halvings < _MOST_HALVINGS else None

    def _first_rate(self, point: Point) -> float:
        if self._share is not None:
            return self._share * max(1, _core.peak(point.x))
        if not self.smooth:
            return first_length(point)
        probe = ProximalGradient(False, Armijo(), None)
        for _ in range(
            _PROBING_STEPS
        ):  # Its length doubles with each step, as far as the curvature allows.
            point = probe.step(point) or point
        return (probe.length or first_length(point)) * _SHARE_OF_STABLE_RATE
