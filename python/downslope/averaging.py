"""Running averages of the weights, for an optimizer's `average=`."""

from dataclasses import dataclass

from downslope._engine.averages import Average
from downslope._engine.checks import integer, number, set_fields

__all__ = ["EMA", "SWA", "Polyak"]


@dataclass(frozen=True)
class Polyak(Average):
    """The mean of the iterates that steps start + 1, start + 2, … produce.

    Args:
        start: The number of steps that the mean leaves out.

    Examples:
        >>> opt = ds.SGD(np.zeros(1), lr=1, average=ds.Polyak())
        >>> for _ in range(4):
        ...     opt.step([-1])
        >>> opt.params, opt.averaged
        (array([4.]), array([2.5]))

    References:
        Polyak and Juditsky, Acceleration of stochastic approximation by averaging, 1992.
    """

    start: int = 0

    def __post_init__(self) -> None:
        set_fields(self, start=integer("start", self.start))

    def _first_step(self) -> int:
        return self.start + 1

    def _weight(self, step: int) -> float:
        return 1 / (step - self.start) if step > self.start else 0.0


@dataclass(frozen=True)
class SWA(Average):
    """The mean of the iterates that steps start + every, start + 2·every, … produce.

    This is stochastic weight averaging: one sample at the end of each cycle of `every` steps.

    Args:
        start: The number of steps before the first cycle.
        every: The length of a cycle.

    Examples:
        >>> opt = ds.SGD(np.zeros(1), lr=1, average=ds.SWA(every=2))
        >>> for _ in range(4):
        ...     opt.step([-1])
        >>> opt.params, opt.averaged
        (array([4.]), array([3.]))

    References:
        Izmailov et al., Averaging weights leads to wider optima and better generalization, 2018.
    """

    start: int = 0
    every: int = 1

    def __post_init__(self) -> None:
        set_fields(
            self, start=integer("start", self.start), every=integer("every", self.every, at_least=1)
        )

    def _first_step(self) -> int:
        return self.start + self.every

    def _weight(self, step: int) -> float:
        samples, into_cycle = divmod(step - self.start, self.every)
        return 1 / samples if samples > 0 and into_cycle == 0 else 0.0


@dataclass(frozen=True)
class EMA(Average):
    """a ← decay · a + (1 - decay) · w after each step, starting from the first step's iterate.

    Args:
        decay: The share of the average that each step keeps.

    Examples:
        >>> opt = ds.SGD(np.zeros(1), lr=1, average=ds.EMA(0.5))
        >>> for _ in range(4):
        ...     opt.step([-1])
        >>> opt.params, opt.averaged
        (array([4.]), array([3.125]))
    """

    decay: float = 0.999
    _counts_steps = False

    def __post_init__(self) -> None:
        set_fields(self, decay=number("decay", self.decay, at_least=0, below=1))

    @property
    def _needs_float64(self) -> bool:  # type: ignore[override]
        return self.decay > 0.9999

    def _first_step(self) -> int:
        return 1

    def _weight(self, step: int) -> float:
        return 1.0 if step == 1 else 1 - self.decay
