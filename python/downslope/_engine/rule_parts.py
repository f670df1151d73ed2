"""What an entry of the registry of rules is made of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal, Protocol, TypeAlias

from downslope._engine.checks import choice, flag, integer, number

Shape: TypeAlias = tuple[int, ...]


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
class Count:
    default: int
    at_most: int = 2**53
    at_least: int = 0

    def read(self, name: str, value: Any, strict: bool) -> int:
        return integer(name, value, at_least=self.at_least, at_most=self.at_most)


class Choice:
    """The first is the default."""

    def __init__(self, *choices: str | None) -> None:
        self.default, self._choices = choices[0], choices

    def read(self, name: str, value: Any, strict: bool) -> Any:
        return choice(name, value, self._choices)


@dataclass(frozen=True)
class NoneOr:
    setting: Setting
    default: None = None

    def read(self, name: str, value: Any, strict: bool) -> Any:
        return None if value is None else self.setting.read(name, value, strict)


@dataclass(frozen=True)
class State:
    """One of a rule's arrays, or one of the scalars in its clock."""

    name: str
    degree: int  # It scales as this power of the gradients.
    initial: float | None = 0.0  # None is the learning rate.
    shape: Callable[[Shape], Shape] = tuple  # From its parameter's shape.
    # How far `state_dtype` applies. Copies of the weights need all their digits, and state by row
    # or by column is small anyway.
    narrowest: Literal["int8", "bfloat16"] | None = "int8"
    signed: bool = False
    # Who changes it: the functor, the inner rule of its transform, its totals, or the transform's
    # own code. The last may have any number of arrays, of any shape.
    holder: Literal["functor", "inner", "totals", "transform"] = "functor"


@dataclass(frozen=True)
class Kernel:
    name: str
    constants: tuple[float, ...] = ()
    states: tuple[State, ...] = ()
    # Whether `weight_decay` joins the gradient, shrinks the weights, or is one of the constants.
    decay: Literal["coupled", "decoupled", "own"] = "coupled"
    # What the momentum buffer would hold after so many steps, had every gradient been 1.
    carry: Callable[[float], float] = lambda steps: 0.0
    scalars: tuple[State, ...] = ()
    # What takes its place for a parameter of this shape, with the same constants, or None. A scalar
    # has all the state that this one lacks.
    variant: "Callable[[Shape], Kernel | None]" = lambda shape: None
    layout: tuple[Any, ...] = ()  # The settings that `variant` and the states' shapes depend on.
    needs_c_order: bool = False
    moves_all_rows: bool = False  # A sparse gradient is then made dense.
    moves_all_rows_in_pytorch: bool = False  # There, rows without a gradient keep their momentum.
    # The axes along which it sums over entries, from their number. They cannot be sharded.
    reduced_axes: Callable[[int], range] = lambda ndim: range(0)
    average: str | None = None  # The state that is a running mean of the weights.
    transform: str | None = None  # In the registry of transforms.
    inner_rule: str | None = None  # The functor that steps in the middle of that transform.
    gathers: bool = False  # Whether the transform can take a sharded parameter, by making it whole.
    needs_matrices: bool = False
    stride: int = 1  # Of the entries that enter its totals.
    refuses: Mapping[str, str] = field(default_factory=dict)  # As the rule's, for these settings.
    values: SimpleNamespace = field(default_factory=SimpleNamespace)  # The settings, as read.

    def for_shape(self, shape: Shape) -> "Kernel":
        return self.variant(shape) or self

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that a bound parameter depends on. The constants may change between steps."""
        return self.name, [state.name for state in self.states], self.layout

    @property
    def names(self) -> set[str]:
        """Of all the state that a parameter of any shape may have."""
        own = {state.name for state in (*self.states, *self.scalars)}
        return own | other.names if (other := self.variant(())) else own


@dataclass(frozen=True)
class Rule:
    name: str  # Of its NumPy class, and in checkpoints.
    settings: Mapping[str, Setting]
    choose_kernel: Callable[[SimpleNamespace], Kernel]
    weight_decay: float = 0.0  # Its default for that shared keyword.
    check: Callable[[SimpleNamespace], None] = lambda values: None  # Of the settings together.
    # Shared keywords that have no meaning for it, each with the reason. Besides their names, the
    # keys may be SCHEDULE, COUPLING_SET and IN_BACKWARD.
    refuses: Mapping[str, str] = field(default_factory=dict)
    counts_steps: bool = True  # Whether the state of its namesake in PyTorch has a "step".
    is_sparse_only: bool = False  # It never makes a sparse gradient dense.
    # Makes the object whose `take_totals` gets the sums over all arrays, in each step.
    totals: Callable[[], Any] | None = None
    format: int = 1  # Of checkpoints: the first that had it.

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: setting.default for name, setting in self.settings.items()}

    def kernel(self, keywords: Mapping[str, Any], strict: bool = True) -> Kernel:
        """Settings that `keywords` lacks take their defaults, and other keys are ignored."""
        values = SimpleNamespace()
        decay = Number(self.weight_decay, at_least=0)
        for name, setting in {**self.settings, "weight_decay": decay}.items():
            setattr(values, name, setting.read(name, keywords.get(name, setting.default), strict))
        if strict:
            self.check(values)
        return replace(self.choose_kernel(values), values=values)

    def refuse(self, keyword: str, kernel: Kernel | None = None) -> None:
        """Raise if it cannot take this keyword, which the caller has set."""
        if reason := self.refuses.get(keyword) or (kernel and kernel.refuses.get(keyword)):
            raise ValueError(f"{self.name} cannot take {keyword}: {reason}")


SCHEDULE, COUPLING_SET = "a schedule as lr", "a set other than a box as project"
IN_BACKWARD = "step_in_backward"


def own_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's settings, from the `locals()` of its class's constructor."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "shared")}
