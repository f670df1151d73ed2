"""Prodigy, which keeps an estimate of its rate for the optimizer as a whole."""

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

from downslope._engine import prodigy
from downslope._engine.checks import integer, number
from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import KeywordsBesidesDecay, LearningRate
from downslope.optimizers._base import Params
from downslope.optimizers._progress import WithProgress


class Prodigy(WithProgress):
    """Adam that finds its own rate, from an estimate d of the distance to the solution.

    Equal to `Prodigy` of the prodigyopt package. Mishchenko and Defazio, Prodigy: An expeditiously
    adaptive parameter-free learner, 2024.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: A factor on d, as a number or a schedule. Leave it at 1, or let it fall from there. In
            `overrides` it can only be 0.
        betas, eps: As for `Adam`.
        beta3: The decay of the sums that estimate d. None stands for √β₂.
        weight_decay, decouple: The decay is taken from the weights, or else joins the gradient.
        use_bias_correction: Use Adam's.
        safeguard_warmup: Keep a rising `lr` from inflating d.
        d0: The first estimate.
        d_coef: A factor on each new estimate. It is the setting to tune, if any.
        growth_rate: The largest factor by which d grows in one step.
        slice_p: Estimate d from every so manyth entry, which saves nearly half of the state.
        **shared: See `Optimizer`. It refuses `l1`, and any set but a box.

    Examples:
        >>> opt = ds.Prodigy(w := np.zeros(2))
        >>> for _ in range(300):
        ...     opt.step(w - [300, -400])
        >>> w.round(1), opt.d > 1
        (array([ 300., -400.]), True)
    """

    _rule = RULES["Prodigy"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        slice_p: int = 1,
        **shared: Unpack[KeywordsBesidesDecay],
    ) -> None:
        WithProgress.__init__(self, params, own_arguments(locals()), shared)

    @property
    def d(self) -> float:
        """The estimate so far. The rate is `lr` times this."""
        return float(self._mode["d"])

    def _bind(self) -> None:
        super()._bind()
        for name in _OF_THE_ESTIMATE:
            if len({getattr(settings.kernel.values, name) for settings, _ in self._groups}) > 1:
                raise ValueError(
                    f"{name} applies to the whole optimizer, so it cannot be overridden"
                )
        self._mode = prodigy.start(self._groups[0][0].kernel.values.d0)

    def _set_rates(self) -> None:
        super()._set_rates()
        self._totals.begin_step([settings for settings, _ in self._groups], self._mode)

    def _next_mode(self) -> dict[str, Any]:
        return self._totals.next  # type: ignore[no-any-return]

    def _progress_restorer(self, saved: Any) -> Callable[[], None]:
        mode = {name: number(f"the saved {name}", saved[name]) for name in prodigy.start(0)}
        return functools.partial(setattr, self, "_mode", mode | {"k": integer("k", saved["k"])})


_OF_THE_ESTIMATE = "betas", "beta3", "use_bias_correction", "d0", "d_coef", "growth_rate"
