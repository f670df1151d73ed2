"""The hyperparameters that apply to a group of arrays, checked."""

import math
import os
from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from downslope import _core
from downslope._engine.averages import Average
from downslope._engine.checks import choice, flag, number
from downslope._engine.rule_parts import COUPLING_SET, Kernel, Rule, Switch
from downslope._engine.sets import ConvexSet, built_in, check_set, is_box
from downslope._engine.storage import STATE_DTYPES


class Schedule(Protocol):
    """What `lr=` takes besides a number: any function or object that can be called like this.

    Examples:
        >>> w = np.zeros(1)
        >>> opt = ds.SGD(w, lr=lambda t: 0.5**t)
        >>> opt.step([1]), opt.step([1]), w
        (None, None, array([-1.5]))
    """

    def __call__(self, t: int, /) -> float:
        """Return the rate, at least 0, for the step that follows t others."""


LearningRate: TypeAlias = float | Schedule


class KeywordsBesidesDecay(TypedDict, total=False):
    """For a class that has `weight_decay` among its own arguments."""

    maximize: bool
    clip_norm: float | None
    clip_value: float | None
    l1: float
    project: ConvexSet | None
    average: Average | None
    track: bool
    state_dtype: Literal["bfloat16", "int8"] | None
    master_weights: bool
    state_dir: str | os.PathLike[str] | None
    on_nonfinite: Literal["raise", "skip", "propagate"]
    overrides: Mapping[Any, Mapping[str, Any]] | None


class SharedKeywords(KeywordsBesidesDecay, total=False):
    """The keywords that every optimizer takes. `Optimizer` describes them."""

    weight_decay: float


PER_ARRAY_DEFAULTS: Mapping[str, Any] = {
    "maximize": False,
    "clip_value": None,
    "weight_decay": 0.0,
    "l1": 0.0,
    "project": None,
    "average": None,
    "state_dtype": None,
    "master_weights": False,
}
WHOLE_STEP_DEFAULTS: Mapping[str, Any] = {
    "clip_norm": None,
    "track": False,
    "on_nonfinite": "raise",
    "state_dir": None,
    "overrides": None,
}


_MAXIMIZE = Switch()


def _limit(name: str, value: object) -> float:
    return math.inf if value is None else number(name, value, above=0, finite=False)


class Settings:
    """A rule with the per-array keywords. `group` is the kernels' copy.

    Without `strict`, the settings that torch.optim also has may take any value, as they may there.
    """

    def __init__(self, rule: Rule, keywords: Mapping[str, Any], strict: bool = True) -> None:
        self.rule, self._strict = rule, strict
        self.kernel = rule.kernel(keywords, strict)
        self.group = _core.Group(self.kernel.name)
        self.project: ConvexSet | None = keywords["project"]
        self.average: Average | None = keywords["average"]
        self.state_dtype: str | None = choice("state_dtype", keywords["state_dtype"], STATE_DTYPES)
        self.master_weights = flag("master_weights", keywords["master_weights"])
        self.layouts: dict[Any, Any] = {}  # Of the state, which parameters of one kind share.
        if self.project is not None:
            check_set(self.project)
        if self.average is not None and not isinstance(self.average, Average):
            raise TypeError(
                f"average must be ds.Polyak(...), ds.SWA(...) or ds.EMA(...), not {self.average!r}"
            )
        self.retune(self.kernel, keywords)

    def retune(self, kernel: Kernel, keywords: Mapping[str, Any]) -> None:
        """Take the numbers that may change between steps. The kernel's structure stays."""
        group, self.kernel = self.group, kernel
        group.configure(kernel.constants)
        group.maximize = _MAXIMIZE.read("maximize", keywords["maximize"], self._strict)
        group.clip_value = _limit("clip_value", keywords["clip_value"])
        decay = kernel.values.weight_decay
        group.weight_decay = decay if kernel.decay == "coupled" else 0.0
        group.decoupled_decay = decay if kernel.decay == "decoupled" else 0.0
        group.l1 = number("l1", keywords["l1"], at_least=0)
        if self.project is not None and not is_box(self.project):
            self.rule.refuse(COUPLING_SET, kernel)
        for keyword in {*self.rule.refuses, *kernel.refuses} & PER_ARRAY_DEFAULTS.keys():
            if keywords[keyword] != PER_ARRAY_DEFAULTS[keyword]:
                self.rule.refuse(keyword, kernel)
        if group.l1 and self.project is not None and not built_in(self.project):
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
    """`on_nonfinite`, `clip_norm` and `track`, as a Plan takes them."""
    mode = choice("on_nonfinite", keywords["on_nonfinite"], ("raise", "skip", "propagate"))
    return (
        _core.OnNonfinite[mode.upper()],
        _limit("clip_norm", keywords["clip_norm"]),
        flag("track", keywords["track"]),
    )
