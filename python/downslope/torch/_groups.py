"""A parameter group's dict, followed from step to step."""

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias

import torch

from downslope._engine.checks import flag
from downslope._engine.rule_parts import Number, Rule
from downslope._engine.settings import PER_ARRAY_DEFAULTS, WHOLE_STEP_DEFAULTS, Settings

WHOLE_STEP = ("clip_norm", "track", "on_nonfinite")
DEFAULTS: Mapping[str, Any] = {
    **PER_ARRAY_DEFAULTS,
    **{name: WHOLE_STEP_DEFAULTS[name] for name in WHOLE_STEP},
    "on_nonfinite": "propagate",
    "lazy_rows": False,
}
# With these at their defaults, a group is one that PyTorch's own implementation can step.
_OURS = {
    **DEFAULTS,
    "eps_inside_sqrt": False,
    "rowwise": False,
    "cautious": False,
    "clip_update": None,
}
# They say how an optimizer holds its state, so loading converts the state and keeps these.
STORAGE = ("state_dtype", "master_weights")
# In a group that averages, the optimizer's steps so far. Wrappers such as ZeRO save the groups and
# the parameters' state and nothing else, and no parameter need have taken every step.
AVERAGE_STEP = "average_step"

_STRUCTURAL = ("project", "average", "lazy_rows", *STORAGE, *WHOLE_STEP)
_RATE = Number(0.0)

ChooseRule: TypeAlias = Callable[[Mapping[str, Any]], Rule]


class BoundGroup:
    """Schedulers may change a group's numbers between steps, to values that PyTorch never checks.

    Keys that are not the optimizer's belong to other people, and are never looked at.
    """

    def __init__(self, group: dict[str, Any], choose_rule: ChooseRule, strict: bool = False):
        self.group, self._choose_rule, self.keywords = group, choose_rule, {**DEFAULTS, **group}
        self.lazy_rows = flag("lazy_rows", self.keywords["lazy_rows"])
        rule = choose_rule(self.keywords)
        self.settings = Settings(rule, self.keywords, strict)
        self.settings.group.lr = self.begun_at = self.rate
        self._names = (*DEFAULTS, *rule.settings, "differentiable", "decoupled_weight_decay")
        self._seen: list[Any] | None = None

    def follow(self) -> bool:
        """Take the group's numbers. False if its parameters have to be bound again."""
        values = list(map(self.group.get, self._names))
        if values != self._seen:
            if self.group.get("differentiable"):
                return False
            keywords, settings = {**DEFAULTS, **self.group}, self.settings
            kernel = self._choose_rule(keywords).kernel(keywords, strict=False)
            if kernel.structure != settings.kernel.structure or any(
                keywords.get(name) != self.keywords.get(name) for name in _STRUCTURAL
            ):
                return False
            settings.retune(kernel, keywords)
            self._seen = values if all(map(_is_immutable, values)) else None
        return True

    @property
    def is_settled(self) -> bool:
        """Whether no setting can change while the group holds the same objects."""
        return self._seen is not None

    @property
    def rate(self) -> float:
        lr = self.group["lr"]
        return lr if type(lr) is float else _RATE.read("lr", lr, strict=False)

    def begin_step(self, steps: int) -> None:
        self.begun_at = self.rate
        self.settings.begin_step(steps, self.begun_at)


def our_keywords_in(group: Mapping[str, Any], pytorch_has: Container[str]) -> list[str]:
    """Those that are set, and that PyTorch's class of the same name would ignore."""
    names = (name for name in _OURS if name not in pytorch_has)
    return [name for name in names if group.get(name, _OURS[name]) != _OURS[name]]


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return not isinstance(value, list | torch.Tensor) and not hasattr(value, "__setitem__")
