"""Prodigy, whose estimate of its rate lives in the parameter groups."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine import prodigy
from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope.torch._base import Fused
from downslope.torch._binding import Binding, Gradients


class Prodigy(Fused):
    """`Prodigy` of the prodigyopt package, with its arguments. It loads that package's state dicts.

    `downslope.Prodigy` describes the arguments and gives the source. Each group's `"d"` is the
    estimate. Under ZeRO and FSDP2 the ranks share it by themselves. `fsdp_in_use` is for the first
    FSDP, and stands for `process_group=` all ranks.

    Examples:
        >>> opt = dt.Prodigy([w := torch.zeros(2)])
        >>> for _ in range(300):
        ...     w.grad = w - torch.tensor([300.0, -400.0])
        ...     opt.step()
        >>> w.round(), opt.param_groups[0]["d"] > 1
        (tensor([ 300., -400.]), True)
    """

    _rule, _marks, _has_plain_steps = RULES["Prodigy"], ("d_numerator",), False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **shared: Any,
    ) -> None:
        own = own_arguments(locals())
        if fsdp_in_use and torch.distributed.is_available() and torch.distributed.is_initialized():
            shared.setdefault("process_group", torch.distributed.group.WORLD)
        Fused.__init__(self, params, own | prodigy.start(d0), shared)

    def _begin(self, binding: Binding) -> Callable[[Gradients], None]:
        rest = super()._begin(binding)
        binding.totals.begin_step(
            [bound.settings for bound in binding.groups], self.param_groups[0]
        )
        return binding.with_progress(rest, lambda: [binding.totals.next] * len(binding.groups))

    def _check_saved_state(self) -> None:
        """The package keeps two arrays flat, and leaves out those that hold only zeros."""
        for group in self.param_groups:
            for param in group["params"]:
                entries = self.state.get(param, {})
                if not all(torch.is_tensor(entries.get(name)) for name in ("s", "p0")):
                    continue
                if entries["p0"].ndim == 0 and entries["p0"] == 0:
                    entries["p0"] = torch.zeros_like(entries["s"])
                if group["slice_p"] == 1 and entries["s"].shape == (param.numel(),):
                    entries.update({name: entries[name].view(param.shape) for name in ("s", "p0")})
                if group["betas"][0] == 0 and "exp_avg_sq" in entries:
                    entries.setdefault("exp_avg", torch.zeros_like(entries["exp_avg_sq"]))
        super()._check_saved_state()
