"""Schedule-free AdamW, whose parameters hold one point for training and another for evaluation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from downslope._engine import schedule_free
from downslope._engine.atomic import run_to_the_end
from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope.torch import _sharding
from downslope.torch._base import Fused
from downslope.torch._binding import Binding, Gradients
from downslope.torch._state import assign, with_master


class ScheduleFreeAdamW(Fused):
    """`AdamWScheduleFree` of the schedulefree package, with its arguments and its state dict.

    Call `train()` before stepping, and `eval()` before you evaluate or export the model.
    `downslope.ScheduleFreeAdamW` describes the arguments and gives the source.

    Examples:
        >>> w = torch.ones(1, requires_grad=True)
        >>> w.grad, opt = torch.ones(1), dt.ScheduleFreeAdamW([w], lr=0.1)
        >>> opt.train()
        >>> opt.step(), opt.step(), opt.eval(), round(w.item(), 3)
        (None, None, None, 0.85)
    """

    _rule, _marks, _has_plain_steps = RULES["ScheduleFreeAdamW"], ("weight_sum",), False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **shared: Any,
    ) -> None:
        Fused.__init__(
            self,
            params,
            own_arguments(locals()) | {**schedule_free.START, "train_mode": False},
            shared,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, in the mode that the others are in."""
        training = any(group["train_mode"] for group in self.param_groups)
        super().add_param_group(param_group)
        param_group["train_mode"] = training

    def _begin(self, binding: Binding) -> Callable[[Gradients], None]:
        if not all(group["train_mode"] for group in self.param_groups):
            raise schedule_free.refuse_step()
        binding.begin_step(0)
        progress = [schedule_free.begin_step(b.settings, b.group) for b in binding.groups]
        return binding.with_progress(functools.partial(binding.step, 0), lambda: progress)

    def train(self) -> None:
        """Put the point at which gradients are taken into the parameters."""
        self._switch(train=True)

    def eval(self) -> None:
        """Put the average, which is the result of training, into the parameters."""
        self._switch(train=False)

    def _points(self, train: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with what it would hold in that mode."""
        for group in self.param_groups:
            share = schedule_free.toward_z(float(group["betas"][0]), train)
            for param in group["params"]:
                entries = self.state.get(param, {})
                if (
                    group["train_mode"] == train
                    or "z" not in entries
                    or entries.get("step", 1) == 0
                ):
                    yield param, param
                else:
                    yield param, with_master(param, entries).lerp(entries["z"], share)

    def _switch(self, train: bool) -> None:
        with self._internals.lock:
            pairs = [(param, point) for param, point in self._points(train) if point is not param]
            if pairs:
                self._internals.swap.refuse("switch between train() and eval()")
            writes = [functools.partial(assign, p, self.state[p], point) for p, point in pairs]
            modes = [
                functools.partial(group.update, train_mode=train) for group in self.param_groups
            ]
            run_to_the_end([_sharding.resharder([param for param, _ in pairs]), *writes, *modes])

    def _averages(self) -> Iterator[tuple[Tensor, Tensor]]:
        swapped = self._internals.swap.is_active
        return ((param, param if swapped else point) for param, point in self._points(train=False))
