"""What the engine needs to know of a running average. `downslope.averaging` has the kinds."""

from downslope._engine.pickling import Stored


class Average(Stored):
    # A plain mean adds ever smaller corrections, which float32 would round away in a long run.
    _needs_float64 = True
    _counts_steps = True  # Whether its weights change after the first step.

    def _first_step(self) -> int:
        """The first step, counted from 1, whose iterate enters the average."""
        raise NotImplementedError

    def _weight(self, step: int) -> float:
        """The share of this step's iterate in the new average."""
        raise NotImplementedError
