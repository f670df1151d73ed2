"""The registry of update rules. Every front end reads it, and none knows a rule by itself.

A rule's entry names its settings, each with a default and a check, and turns their values into a
`Kernel`: a functor of cpp/kernels/rules.h, with its constants and its state arrays.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

from downslope._engine.checks import flag, number


class Setting(Protocol):
    @property
    def default(self) -> Any: ...

    def read(self, name: str, value: Any, strict: bool) -> Any:
        """The clean value. Its type is always checked, and its range if `strict`."""


class Number:
    def __init__(self, default: float, **limits: Any) -> None:
        self.default, self._limits = default, limits

    def read(self, name: str, value: Any, strict: bool) -> float:
        if not strict and math.prod(getattr(value, "shape", (0,))) == 1:
            value = value.item()
        return number(name, value, **self._limits if strict else {"finite": False})


@dataclass(frozen=True)
class Switch:
    default: bool = False

    def read(self, name: str, value: Any, strict: bool) -> bool:
        return flag(name, value) if strict else bool(value)


class Numbers:
    """A pair or a triple."""

    def __init__(self, *parts: Setting) -> None:
        self._parts, self.default = parts, tuple(part.default for part in parts)

    def read(self, name: str, value: Any, strict: bool) -> tuple[Any, ...]:
        try:
            pairs = list(zip(self._parts, value, strict=True))
        except (TypeError, ValueError):
            kind = "a pair" if len(self._parts) == 2 else f"{len(self._parts)} numbers"
            raise TypeError(f"{name} must be {kind}, not {value!r}") from None
        return tuple(p.read(f"{name}[{k}]", item, strict) for k, (p, item) in enumerate(pairs))


@dataclass(frozen=True)
class State:
    """One of a rule's arrays."""

    name: str
    degree: int  # It scales as this power of the gradients.
    initial: float = 0.0
    shape: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple  # From its parameter's shape.


@dataclass(frozen=True)
class Kernel:
    name: str
    constants: tuple[float, ...] = ()
    states: tuple[State, ...] = ()
    decoupled_decay: bool = False
    # What the momentum buffer would hold after so many steps, had every gradient been 1.
    carry: Callable[[float], float] = field(default=lambda steps: 0.0, compare=False)

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that a bound parameter depends on. The constants may change between steps."""
        return self.name, [state.name for state in self.states]


@dataclass(frozen=True)
class Rule:
    name: str  # Of its NumPy class, and in checkpoints.
    settings: Mapping[str, Setting]
    choose_kernel: Callable[[SimpleNamespace], Kernel]
    weight_decay: float = 0.0  # Its default for that shared keyword.
    check: Callable[[SimpleNamespace], None] = lambda values: None  # Of the settings together.

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: setting.default for name, setting in self.settings.items()}

    def kernel(self, keywords: Mapping[str, Any], strict: bool = True) -> Kernel:
        """Settings that `keywords` lacks take their defaults, and other keys are ignored."""
        values = SimpleNamespace()
        for name, setting in self.settings.items():
            setattr(values, name, setting.read(name, keywords.get(name, setting.default), strict))
        if strict:
            self.check(values)
        return self.choose_kernel(values)


def _fraction(default: float) -> Number:
    return Number(default, at_least=0, at_most=1)


def _decay_rate(default: float) -> Number:
    return Number(default, at_least=0, below=1)


def _betas(first: float, second: float) -> Numbers:
    return Numbers(_decay_rate(first), _decay_rate(second))


def _epsilon(default: float) -> dict[str, Setting]:
    return {"eps": Number(default, at_least=0), "eps_inside_sqrt": Switch()}


def _momentum_carry(momentum: float, dampening: float = 0.0) -> Callable[[float], float]:
    def carry(steps: float) -> float:
        older, mu = max(steps - 1, 0), min(abs(momentum), 1)
        later = older if mu == 1 else (1 - mu**older) / (1 - mu)
        return float(mu**older + (1 - dampening) * later) if steps else 0.0  # The first is whole.

    return carry


def _sgd(s: SimpleNamespace) -> Kernel:
    if s.momentum == 0:
        return Kernel("sgd")
    return Kernel(
        "nesterov" if s.nesterov else "momentum",
        (s.momentum, s.dampening, s.lr_in_velocity),
        (State("velocity" if s.lr_in_velocity else "momentum_buffer", 1),),
        carry=_momentum_carry(s.momentum, s.dampening),
    )


def _check_sgd(s: SimpleNamespace) -> None:
    if s.nesterov and (s.momentum == 0 or s.dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")


def _adagrad(s: SimpleNamespace) -> Kernel:
    total = State("sum", 2, s.initial_accumulator_value)
    return Kernel("adagrad", (s.lr_decay, s.eps, s.eps_inside_sqrt), (total,))


def _rmsprop(s: SimpleNamespace) -> Kernel:
    name, states = "rmsprop", [State("square_avg", 2)]
    if s.centered:
        name, states = f"{name}_centered", [*states, State("grad_avg", 1)]
    if s.momentum > 0:
        name, states = f"{name}_momentum", [*states, State("momentum_buffer", 0)]
    constants = s.alpha, s.eps, s.eps_inside_sqrt, max(s.momentum, 0)
    return Kernel(name, constants, tuple(states), carry=_momentum_carry(constants[-1]))


_MOMENTS = State("exp_avg", 1), State("exp_avg_sq", 2)


def _adam(s: SimpleNamespace, decoupled_decay: bool = False) -> Kernel:
    name, more = ("amsgrad", [State("max_exp_avg_sq", 2)]) if s.amsgrad else ("adam", [])
    return Kernel(name, (*s.betas, s.eps, s.eps_inside_sqrt), (*_MOMENTS, *more), decoupled_decay)


_ADAM_SETTINGS: dict[str, Setting] = {
    "betas": _betas(0.9, 0.999),
    "amsgrad": Switch(),
    **_epsilon(1e-8),
}

_ENTRIES = (
    Rule(
        "SGD",
        {
            "momentum": _fraction(0.0),
            "dampening": _fraction(0.0),
            "nesterov": Switch(),
            "lr_in_velocity": Switch(),
        },
        _sgd,
        check=_check_sgd,
    ),
    Rule(
        "AdaGrad",
        {
            "lr_decay": Number(0.0, at_least=0),
            "initial_accumulator_value": Number(0.0, at_least=0),
            **_epsilon(1e-10),
        },
        _adagrad,
    ),
    Rule(
        "RMSProp",
        {
            "alpha": _decay_rate(0.99),
            "momentum": _fraction(0.0),
            "centered": Switch(),
            **_epsilon(1e-8),
        },
        _rmsprop,
    ),
    Rule("Adam", _ADAM_SETTINGS, _adam),
    Rule("AdamW", _ADAM_SETTINGS, lambda s: _adam(s, decoupled_decay=True), weight_decay=1e-2),
)
RULES: Mapping[str, Rule] = {rule.name: rule for rule in _ENTRIES}


@dataclass(frozen=True)
class Preset:
    """A rule with some settings fixed, which `minimize` and the linear models offer by name."""

    rule: Rule
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kernel(self) -> Kernel:
        return self.rule.kernel(self.settings)


PRESETS: Mapping[str, Preset] = {
    "sgd": Preset(RULES["SGD"]),
    "momentum": Preset(RULES["SGD"], {"momentum": 0.9}),
    "nesterov": Preset(RULES["SGD"], {"momentum": 0.9, "nesterov": True}),
    "adagrad": Preset(RULES["AdaGrad"]),
    "rmsprop": Preset(RULES["RMSProp"]),
    "adam": Preset(RULES["Adam"]),
}
