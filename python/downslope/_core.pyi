"""The C++ extension. It is private: use it through the package."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

compiler: str
has_openmp: bool

class Isa(enum.Enum):
    baseline = 0
    avx2 = 1
    avx512 = 2

def cpu_supports(isa: Isa, /) -> bool: ...
def active_isa() -> Isa: ...
def activate(isa: Isa, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def limit_default_thread_count(limit: int, /) -> None: ...
def mark_forked() -> None: ...

class SetKind(enum.Enum):
    box = 0
    l2_ball = 1
    l1_ball = 2
    simplex = 3
    halfspace = 4
    hyperplane = 5

class Region:
    def __init__(
        self,
        kind: SetKind,
        like: _Array,
        axis: int | None = None,
        size: float = 0.0,
        normal: _Array | None = None,
        lower: _Array | float | None = None,
        upper: _Array | float | None = None,
    ) -> None: ...
    def project(self, x: object, out: object, /) -> _Array | None: ...

class OnNonfinite(enum.Enum):
    RAISE = 0
    SKIP = 1
    PROPAGATE = 2

class Group:
    lr: float
    maximize: bool
    clip_value: float
    weight_decay: float
    decoupled_decay: float
    l1: float
    average_weight: float
    def __init__(self, rule: str, /) -> None: ...
    def configure(self, settings: Sequence[float], /) -> None: ...
    @property
    def adaptive(self) -> bool: ...

class Slot:
    def __init__(
        self,
        name: str,
        weights: _Array,
        group: Group,
        state: Sequence[_Array],
        clock: _Array,
        seed: int,
        average: _Array | None,
        project: Region | Callable[[], None] | None,
        proposal: _Array | None,
        metric: _Array | None,
        /,
    ) -> None: ...

class Plan:
    steps: int
    def __init__(
        self,
        slots: Sequence[Slot],
        convert: Callable[[int, object], _Array | tuple[_Array, _Array]],
        on_nonfinite: OnNonfinite,
        clip_norm: float,
        track: bool,
        /,
    ) -> None: ...
    def step(self, gradients: Sequence[object], /) -> bool: ...
    def check_unchanged(self) -> None: ...
    def nonfinite(self) -> list[int]: ...
    @property
    def skipped(self) -> bool: ...
    @property
    def gradient_norm(self) -> float | None: ...
    @property
    def step_norm(self) -> float | None: ...

class ScalarLoss:
    def __init__(self, name: str, parameter: float, /) -> None: ...
    def evaluate(
        self, y: _Array, pred: _Array, weights: _Array | None, scale: float, out: _Array | None, /
    ) -> float: ...
    def subdifferential(
        self, y: _Array, pred: _Array, weights: _Array | None, lower: _Array, upper: _Array, /
    ) -> None: ...

def cross_entropy(
    y: _Array, logits: _Array, weights: _Array | None, scale: float, out: _Array | None, /
) -> float: ...
def dot(x: _Array, y: _Array, /) -> float: ...
def distance(x: _Array, y: _Array | None = None) -> float: ...
def l1_norm(x: _Array, /) -> float: ...
def peak(g: _Array, x: _Array | None = None) -> float: ...
def combine(a: float, x: _Array, b: float, y: _Array, /) -> _Array: ...
def multiply(x: _Array, y: _Array, /) -> _Array: ...
def secant(
    x: _Array, old_x: _Array, g: _Array, old_g: _Array, s: _Array, y: _Array, /
) -> tuple[float, float]: ...
def lbfgs(
    memory: Sequence[tuple[_Array, _Array, float, float]], g: _Array, free: _Array | None, /
) -> _Array | None: ...

class Face:
    def __init__(
        self, x: _Array, gradient: _Array, lower: _Array, upper: _Array, l1: float, /
    ) -> None: ...
    @property
    def slope(self) -> _Array: ...
    def free(self, reach: float, /) -> _Array: ...
    def bend(self, reach: float, direction: _Array, /) -> None: ...
    def advance(self, t: float, direction: _Array, /) -> _Array: ...
    def path_slope(self, x: _Array, gradient: _Array, direction: _Array, /) -> float: ...
