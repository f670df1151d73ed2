"""The scalar part of Prodigy: its estimate d of the distance to the solution.

The names, and the order of the updates, are those of the prodigyopt package.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def start(d0: float) -> dict[str, Any]:
    return {"d": d0, "d_max": d0, "d_numerator": 0.0, "k": 0}


class Distance:
    """Sets the kernels' rates and settings for one step after another, around the totals."""

    def begin_step(self, all_settings: Sequence[Any], progress: Mapping[str, Any]) -> None:
        """Once the groups' rates are set. `next` is then the progress after the step."""
        rates = [settings.group.lr for settings in all_settings]
        if set(rates) - {0, lr := max(rates)}:
            raise ValueError(
                f"Prodigy finds one rate for all parameters, so each lr must be the same or 0, "
                f"and not {sorted(set(rates))}"
            )
        self._values = values = all_settings[0].kernel.values
        (beta1, beta2), k = values.betas, progress["k"] + 1
        correction = math.sqrt(1 - beta2**k) / (1 - beta1**k) if values.use_bias_correction else 1
        self._beta3 = math.sqrt(beta2) if values.beta3 is None else values.beta3
        self._d, self._rate = progress["d"], progress["d"] * lr * correction
        self._groups = list(zip(all_settings, (rate > 0 for rate in rates), strict=True))
        self.next = {name: progress[name] for name in start(0)}
        self._configure(self._rate, self._d)

    def take_totals(self, progress: float, size: float) -> None:
        """Of g (w₀ - w), and of the sizes of the weighted sums of gradients."""
        if size == 0:  # No gradient has been seen, so nothing moves.
            return self._configure(0, self._d)
        values, d, old = self._values, self._d, self.next
        numerator = self._beta3 * old["d_numerator"] + d / values.d0 * self._rate * progress
        estimate = values.d_coef * numerator / size
        d = max(d, estimate) if d == values.d0 else d
        d_max = max(old["d_max"], estimate)
        d = min(d_max, d * values.growth_rate)
        self.next = {"d": d, "d_max": d_max, "d_numerator": numerator, "k": old["k"] + 1}
        self._configure(self._rate, d)

    def _configure(self, rate: float, new_d: float) -> None:
        for settings, learns in self._groups:
            own, d = settings.kernel.values, self._d
            weight = d / own.d0 * (d if own.safeguard_warmup else self._rate)
            betas = (*self._values.betas, self._beta3) if learns else (1, 1, 1)
            # Without momentum, the package steps by the new d times the gradient.
            growth = new_d / d if betas[0] == 0 else 1
            settings.group.lr = rate * growth
            settings.group.decoupled_decay = own.decouple * own.weight_decay / growth
            settings.group.configure(
                (*betas, own.slice_p, d, learns * weight, new_d * own.eps, learns)
            )
