"""The base of the optimizers that keep state for the optimizer as a whole."""

import copy
from typing import Any

from downslope._engine.atomic import all_or_nothing
from downslope.optimizers._base import Optimizer


class WithProgress(Optimizer):
    """That state is the plain data `_mode`. It changes with a step that is taken, and only then."""

    _always_varies = True
    _mode: dict[str, Any]

    def step(self, grads: Any) -> None:
        """Take one step, as `Optimizer.step` does."""
        with self._lock:
            self._swap.refuse("step")
            if self._rates_set_for != self.steps:
                self._set_rates()  # It calls the schedules, which may still save.
            self._step_and_count(grads)

    @all_or_nothing
    def _step_and_count(self, grads: Any) -> None:
        before = self.steps
        try:
            super().step(grads)
        finally:
            if self.steps != before:
                self._mode = self._next_mode()

    def _next_mode(self) -> dict[str, Any]:
        raise NotImplementedError

    def _progress(self) -> Any:
        return copy.deepcopy(self._mode)
