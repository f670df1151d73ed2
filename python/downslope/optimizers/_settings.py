"""The hyperparameters that apply to a group of arrays, checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

from downslope import _core
from downslope._checks import choice, flag, number
from downslope.averaging import _Average
from downslope.sets import _check_set, _is_built_in, _Projects

LearningRate: TypeAlias = float | Callable[[int], float]


class SharedKeywords(TypedDict, total=False):
    """The keywords that every optimizer takes. `Optimizer` describes them."""

    maximize: bool
    clip_norm: float | None
    clip_value: float | None
    weight_decay: float
    l1: float
    project: _Projects | None
    average: _Average | None
    track: bool
    state_dtype: Literal["bfloat16"] | None
    on_nonfinite: Literal["raise", "skip", "propagate"]
    overrides: Mapping[Any, Mapping[str, Any]] | None


PER_ARRAY_DEFAULTS: Mapping[str, Any] = {
    "maximize": False,
    "clip_value": None,
    "weight_decay": 0.0,
    "l1": 0.0,
    "project": None,
    "average": None,
    "state_dtype": None,
}
WHOLE_STEP_DEFAULTS: Mapping[str, Any] = {
    "clip_norm": None,
    "track": False,
    "on_nonfinite": "raise",
    "overrides": None,
}


@dataclass(frozen=True)
class Rule:
    """A functor of cpp/kernels/rules.h, and what it needs."""

    kernel: str
    settings: tuple[float, ...] = ()
    states: Mapping[str, float] = field(default_factory=dict)  # Names, in order, and first values.
    decoupled_decay: bool = False


def _limit(name: str, value: object) -> float:
    return math.inf if value is None else number(name, value, above=0, finite=False)


class Settings:
    """A rule with the per-array keywords. `group` is the kernels' copy."""

    def __init__(self, rule: Rule, keywords: Mapping[str, Any]) -> None:
        self.rule = rule
        self.group = _core.Group(rule.kernel)
        self.project: _Projects | None = keywords["project"]
        self.average: _Average | None = keywords["average"]
        self.narrow_state = bool(choice("state_dtype", keywords["state_dtype"], (None, "bfloat16")))
        if self.project is not None:
            _check_set(self.project)
        if self.average is not None and not isinstance(self.average, _Average):
            raise TypeError(
                f"average must be ds.Polyak(...), ds.SWA(...) or ds.EMA(...), not {self.average!r}"
            )
        self.retune(rule, keywords)

    def retune(self, rule: Rule, keywords: Mapping[str, Any]) -> None:
        """Take the numbers that may change between steps. The rule's kernel stays."""
        group = self.group
        group.configure(rule.settings)
        group.maximize = flag("maximize", keywords["maximize"])
        group.clip_value = _limit("clip_value", keywords["clip_value"])
        decay = number("weight_decay", keywords["weight_decay"], at_least=0)
        group.weight_decay = 0.0 if rule.decoupled_decay else decay
        group.decoupled_decay = decay if rule.decoupled_decay else 0.0
        group.l1 = number("l1", keywords["l1"], at_least=0)
        if group.l1 and self.project is not None and not _is_built_in(self.project):
            raise ValueError(
                "l1 cannot be combined with a set of your own: the joint step needs more than "
                "its projection. Use a set from ds.sets, or add the penalty to the gradient"
            )

    def begin_step(self, t: int, lr: LearningRate) -> None:
        """Set the rate and the averaging weight for the step that follows t others."""
        self.group.lr = number(f"lr({t})", lr(t), at_least=0) if callable(lr) else lr
        if self.average is not None:
            self.group.average_weight = self.average._weight(t + 1)


def check_lr(lr: LearningRate) -> LearningRate:
    if isinstance(lr, type):
        raise TypeError(f"lr is the class {lr.__name__}; give an instance of it")
    return lr if callable(lr) else number("lr", lr, at_least=0)


def whole_step_options(keywords: Mapping[str, Any]) -> tuple[_core.OnNonfinite, float, bool]:
    """The last arguments of a Plan."""
    mode = choice("on_nonfinite", keywords["on_nonfinite"], ("raise", "skip", "propagate"))
    return (
        _core.OnNonfinite[mode.upper()],
        _limit("clip_norm", keywords["clip_norm"]),
        flag("track", keywords["track"]),
    )
