"""Schedule-free AdamW, whose parameters hold one point for training and another for evaluation."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from downslope._engine import schedule_free
from downslope._engine.atomic import run_to_the_end
from downslope._engine.checks import Array, flag, number
from downslope._engine.parameter import Parameter
from downslope._engine.rule_parts import own_arguments
from downslope._engine.rules import RULES
from downslope._engine.settings import LearningRate, SharedKeywords
from downslope.optimizers._base import Params
from downslope.optimizers._progress import WithProgress


class ScheduleFreeAdamW(WithProgress):
    """AdamW with an average of its iterates in place of a decaying rate.

    Call `train()` before stepping, and `eval()` before you evaluate or export the weights. Equal to
    `AdamWScheduleFree` of the schedulefree package. Defazio et al., 2024.

    Args:
        params: One array, or any nesting of dicts, lists and tuples of them.
        lr: The rate η, as a number or a schedule.
        betas: Gradients are taken at β₁·average + (1 - β₁)·iterate. β₂ is as for `Adam`.
        eps: As for `Adam`.
        warmup_steps: The rate rises in a line over so many steps.
        r, weight_lr_power: Step t weighs t^r·(the largest rate so far)^weight_lr_power in the
            average.
        **shared: See `Optimizer`. It refuses `l1`, `project` and `average`.

    Examples:
        >>> w = np.ones(1)
        >>> opt = ds.ScheduleFreeAdamW(w, lr=0.1)
        >>> opt.train()
        >>> opt.step([1]), opt.step([1]), opt.eval(), w.round(3)
        (None, None, None, array([0.85]))
    """

    _rule = RULES["ScheduleFreeAdamW"]

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        WithProgress.__init__(self, params, own_arguments(locals()), shared)

    def _bind(self) -> None:
        super()._bind()
        groups = [{name: float(x) for name, x in schedule_free.START.items()} for _ in self._groups]
        self._mode = {"train_mode": False, "groups": groups}

    def _set_rates(self) -> None:
        super()._set_rates()
        pairs = zip(self._groups, self._mode["groups"], strict=True)
        self._next = [schedule_free.begin_step(settings, now) for (settings, _), now in pairs]

    def step(self, grads: Any) -> None:
        """Take one step, as `Optimizer.step` does. It needs a call of `train()` first."""
        with self._lock:
            if not self._mode["train_mode"]:
                raise schedule_free.refuse_step()
            super().step(grads)

    def _next_mode(self) -> dict[str, Any]:
        return {"train_mode": True, "groups": self._next}

    def train(self) -> None:
        """Put the point at which gradients are taken into the parameters."""
        self._switch(train=True)

    def eval(self) -> None:
        """Put the average, which is the result of training, into the parameters."""
        self._switch(train=False)

    def _switch(self, train: bool) -> None:
        with self._lock:
            if self._mode["train_mode"] == train:
                return
            self._swap.refuse("switch between train() and eval()")
            self._plan.check_unchanged()
            begun = [p for p in self._parameters if p.clock[0]]
            writes = [functools.partial(p.assign, self._point(p, train)) for p in begun]
            mode = self._mode | {"train_mode": train}
            run_to_the_end([*writes, functools.partial(setattr, self, "_mode", mode)])

    @staticmethod
    def _point(parameter: Parameter, train: bool) -> Array:
        share = schedule_free.toward_z(parameter.settings.kernel.values.betas[0], train)
        w = parameter.values()
        return np.asarray(w + share * (parameter.state["z"] - w))

    def _average_of(self, parameter: Parameter) -> Array | None:
        is_blend = self._mode["train_mode"] and parameter.clock[0] and not self._swap.is_active
        return self._point(parameter, train=False) if is_blend else None

    def _progress_restorer(self, saved: Any) -> Callable[[], None]:
        if len(saved["groups"]) != len(self._groups):
            raise ValueError("the state was saved with other overrides; build it with the same")
        groups = [
            {name: number(f"the saved {name}", group[name]) for name in schedule_free.START}
            for group in saved["groups"]
        ]
        mode = {"train_mode": flag("the saved mode", saved["train_mode"]), "groups": groups}
        return functools.partial(setattr, self, "_mode", mode)
