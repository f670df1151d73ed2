"""The C++ extension. It is private: use it through the package."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

compiler: str

class Isa(enum.Enum):
    baseline = 0
    avx2 = 1
    avx512 = 2

def share_openmp_of(library: bytes, /) -> bool: ...
def shares_openmp() -> bool: ...
def cpu_supports(isa: Isa, /) -> bool: ...
def active_isa() -> Isa: ...
def activate(isa: Isa, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def most_threads() -> int: ...
def set_default_thread_count(count: int, requested: bool, /) -> None: ...
def set_thread_limit(limit: int, /) -> None: ...
def thread_limit() -> int: ...
def call_in_teams(function: Callable[[int], None], count: int, threads: int, /) -> None: ...
def time_regions(is_on: bool, /) -> float: ...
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
    @property
    def rests(self) -> bool: ...

class Slot:
    def __init__(
        self,
        name: str,
        weights: _Array,
        group: Group,
        rule: str,
        state: Sequence[_Array | tuple[Any, ...]],
        clock: _Array,
        seed: int,
        average: _Array | None,
        project: Region | Callable[[], None] | None,
        proposal: _Array | None,
        metric: _Array | None,
        /,
    ) -> None: ...
    def bind_direction(self, direction: _Array, /) -> None: ...
    def bind_totals(self, first: _Array, second: _Array, stride: int, /) -> None: ...
    def bind_inner_rule(self, rule: str, first: object, second: object, /) -> None: ...
    def bind_master(self, master: _Array, /) -> None: ...
    def limit_gradient(self, least: float, most: float, /) -> None: ...
    def expect_axes(self, axes: Sequence[int], /) -> None: ...
    def mirror_clock(self, index: int, value: _Array, /) -> None: ...

class Plan:
    steps: int
    borrows_openmp: bool
    def __init__(
        self,
        size: int,
        convert: Callable[[int, object], _Array | tuple[_Array, _Array, int]],
        on_nonfinite: OnNonfinite,
        clip_norm: float,
        track: bool,
        reduce: Callable[[list[float]], list[float]] | None,
        /,
    ) -> None: ...
    def set_hooks(
        self,
        transform: Callable[[list[int], Callable[[], None]], None],
        take_totals: Callable[[float, float], None] | None,
        /,
    ) -> None: ...
    def bind(self, index: int, slot: Slot | None, /) -> None: ...
    def move_weights(self, index: int, weights: _Array, /) -> None: ...
    def check_disjoint(self) -> None: ...
    def update(self, index: int, gradient: object, /) -> None: ...
    def has_updated(self, index: int, /) -> bool: ...
    @property
    def is_begun(self) -> bool: ...
    @property
    def is_busy(self) -> bool: ...
    def step(self, gradients: Sequence[object], /) -> None: ...
    def catch_up(self, index: int, rows: _Array | None, /) -> None: ...
    def catch_up_all(self) -> None: ...
    def forget_missed_steps(self) -> None: ...
    def check_unchanged(self) -> None: ...
    @property
    def skipped(self) -> bool: ...
    @property
    def gradient_norm(self) -> float | None: ...
    @property
    def step_norm(self) -> float | None: ...

CODE_BLOCK: int

def address_of(array: _Array, /) -> int: ...
def keep_freed_memory() -> bool: ...
def release_free_memory() -> None: ...
def decode(values: _Array, extra: _Array, /) -> _Array: ...
def encode(floats: _Array, values: _Array, extra: _Array, /) -> None: ...

_Sides: TypeAlias = tuple[_Array, _Array | None, _Array | None]

class Iteration:
    def __init__(
        self,
        coefficients: Sequence[Sequence[float]],
        least_norm: float,
        rescales: bool,
        factor: float,
        /,
    ) -> None: ...

def orthogonalize(batch: Sequence[tuple[_Array, Iteration]], /) -> None: ...
def accumulate_factors(batch: Sequence[_Sides], keep: Sequence[float], /) -> None: ...
def rotate(batch: Sequence[_Sides], back: bool, /) -> None: ...

class Shortcut:
    open: bool
    def __init__(self, plan: Plan, lock: object, params: object, /) -> None: ...
    def step(self, gradients: object, /) -> bool: ...

class Watch:
    def __init__(self, params: list[Any], names: tuple[str, ...], /) -> None: ...
    def record(self, index: int, entries: object, bound: bool, /) -> None: ...
    def lists_same(self, groups: Sequence[Any], sizes: Sequence[int], /) -> bool: ...
    def changes(
        self, state: dict[Any, Any], gradients: list[Any] | None, /
    ) -> tuple[list[int], list[int]] | None: ...
    def is_unchanged(self, index: int, entries: object, /) -> bool: ...
    def gradients(self) -> tuple[list[Any], list[Any]]: ...

class TorchShortcut:
    def __init__(
        self,
        plan: Plan,
        watch: Watch,
        kernel_groups: list[Group],
        sizes: Sequence[int],
        stepped: Callable[[list[Any]], None],
        /,
    ) -> None: ...
    def open(self, groups: Sequence[dict[str, Any]], /) -> None: ...
    def step(self, groups: object, state: object, follow: Callable[[Any], bool], /) -> bool: ...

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
def peak(g: _Array, x: _Array | None = None, scales: _Array | None = None) -> float: ...
def combine(a: float, x: _Array, b: float, y: _Array, /) -> _Array: ...
def multiply(x: _Array, y: _Array, /) -> _Array: ...
def norms(g: _Array, x: _Array, scales: _Array | None, /) -> tuple[float, float, float]: ...
def update_hessian(hessian: _Array, steps: _Array, changes: _Array, /) -> None: ...
def solve_quadratic(
    hessian: _Array,
    gradient: _Array,
    jacobian: _Array,
    lower: _Array,
    upper: _Array,
    caps: _Array,
    tolerances: _Array,
    /,
) -> tuple[_Array, _Array] | None: ...
def evidence_for(scales: _Array, step: _Array, change: _Array, /) -> float: ...
def complement(rows: _Array, least: float, /) -> _Array: ...
def row_sizes(jacobian: _Array, x: _Array, sizes: _Array, /) -> tuple[_Array, _Array]: ...
def is_within(values: _Array, limits: _Array, /) -> bool: ...
def absolute_dot(x: _Array, y: _Array, /) -> float: ...
def is_drowned(change: float, predicted: float, noise: float, /) -> bool: ...
def find_wolfe_step(
    line: object,
    first_slope: float,
    t: float,
    sufficient_decrease: float,
    curvature: float,
    is_strong: bool,
    most_trials: int,
    most_slopes: int,
    /,
) -> tuple[float, bool]: ...

class GradientTest:
    first_gradient: float
    def __init__(
        self, x: _Array, gradient: _Array, scales: _Array | None, stationarity: float, /
    ) -> None: ...
    def note_step(self, x: _Array, gradient: _Array, /) -> None: ...
    def reference(self, value: float, /) -> float: ...
    def allowed(self, value: float, tolerance: float, eps: float, /) -> float: ...
    def has_drifted(self, extent: float, /) -> bool: ...
    def has_run_away(self, value: float, extent: float, /) -> bool: ...

class ScipyTest:
    def __init__(self, gtol: float, ftol: float, is_absolute: bool, wanted: float, /) -> None: ...
    def note(self, objective: float, /) -> None: ...
    def holds(
        self, gradient_size: float, stationarity: float, reference: float, iterations: float, /
    ) -> bool: ...
    def is_overdue(self, iterations: float, /) -> bool: ...

class Progress:
    def __init__(
        self,
        value: float,
        stationarity: float,
        is_exact: bool,
        patience: float,
        real_gain: float,
        /,
    ) -> None: ...
    def note(
        self,
        value: float,
        noise: float,
        stationarity: float,
        violation: float,
        counts: bool,
        calls: float,
        /,
    ) -> None: ...
    def is_idle(self) -> bool: ...
    def wake(self) -> None: ...
    def has_crawled(self, calls: float, /) -> bool: ...

class Batch:
    rows: list[list[float]]
    def __init__(
        self,
        objective: object,
        test: GradientTest,
        scipy_test: ScipyTest | None,
        progress: Progress,
        tolerance: float,
        gradient_norm: float,
        change: float,
        iterations: int,
        most_iterations: int,
        calls: float,
        seconds: float,
        /,
    ) -> None: ...
    def last(self) -> Any: ...
    def next(self) -> Any: ...
    def lowest_below(self, value: float, /) -> Any: ...
    def run_lbfgs(
        self,
        memory: LbfgsMemory,
        x: _Array,
        value: float,
        gradient: _Array,
        lower: _Array | None,
        upper: _Array | None,
        length: float,
        has_curvature: bool,
        sufficient_decrease: float,
        curvature: float,
        is_strong: bool,
        most_trials: int,
        most_slopes: int,
        /,
    ) -> tuple[float, float]: ...

class Limits:
    def __init__(self, lower: _Array, upper: _Array, /) -> None: ...
    def violations(self, values: _Array, /) -> _Array: ...
    def slacks(self, values: _Array, multipliers: _Array, /) -> _Array: ...
    def measure(
        self,
        values: _Array,
        slopes: _Array,
        terms: _Array,
        least: _Array,
        eps: float,
        tolerance: float,
        /,
    ) -> tuple[_Array, _Array, _Array, _Array]: ...

class BlockJacobi:
    def diagonal(self) -> _Array: ...
    def factorize(self, added: _Array, /) -> None: ...
    def solve(self, x: _Array, /) -> _Array: ...

class SparseRows:
    rows: int
    size: int
    @overload
    def __init__(self, dense: _Array, /) -> None: ...
    @overload
    def __init__(self, n: int, indptr: _Array, indices: _Array, data: _Array, /) -> None: ...
    def is_diagonal(self) -> bool: ...
    def add_to(self, dense: _Array, row_scales: _Array, column_scales: _Array, /) -> None: ...
    def is_finite(self) -> bool: ...
    def has_pattern_of(self, other: SparseRows, /) -> bool: ...
    def coordinates(self) -> tuple[_Array, _Array]: ...
    def scatter(self, places: _Array, sums: _Array, /) -> None: ...
    def times(self, x: _Array, /) -> _Array: ...
    def transposed_times(self, y: _Array, /) -> _Array: ...
    def normal_times(self, x: _Array, weights: _Array | None, /) -> _Array: ...
    def normal_blocks(self, weights: _Array | None, /) -> BlockJacobi: ...
    def row_sizes(self, x: _Array, sizes: _Array, /) -> tuple[_Array, _Array]: ...
    def column_peaks(self, weights: _Array, /) -> _Array: ...

class Sparsity:
    colours: _Array
    def __init__(self, m: int, indptr: _Array, indices: _Array, /) -> None: ...

class Differences:
    curvatures: _Array
    was_forward: bool
    suspects_noise: bool
    def __init__(
        self,
        n: int,
        lower: _Array | None,
        upper: _Array | None,
        may_go_forward: bool,
        absolute: _Array | None,
        relative: _Array | None,
        /,
    ) -> None: ...
    def of(
        self, function: object, map: object, x: _Array, values: _Array, eps: float, /
    ) -> _Array: ...
    def of_sparse(
        self,
        function: object,
        map: object,
        x: _Array,
        values: _Array,
        eps: float,
        pattern: Sparsity,
        /,
    ) -> _Array: ...
    def set_scales(self, scales: _Array | None, /) -> None: ...
    def set_noise(self, deviation: float, magnitude: float, eps: float, /) -> None: ...
    def go_central(self) -> None: ...
    def noise(self, magnitude: float, eps: float, /) -> float: ...
    def lengths(self, x: _Array, /) -> _Array: ...
    def central_steps(self, x: _Array, eps: float, /) -> _Array: ...

class Marquardt:
    def __init__(
        self,
        n: int,
        lower: _Array | None,
        upper: _Array | None,
        scales: _Array | None,
        first_share: float,
        /,
    ) -> None: ...
    def linearize(
        self,
        x: _Array,
        cost: float,
        residuals: _Array,
        jacobian: _Array,
        slopes: _Array | None,
        roots: _Array | None,
        accuracy: float,
        /,
    ) -> bool: ...
    def outlook(self) -> tuple[float, _Array, float]: ...
    def is_rank_deficient(self) -> bool: ...
    def step(self, evaluate: object, least_gain: float, /) -> Any: ...
    def restart(self) -> None: ...
    def shorten(self) -> None: ...

class CurveFits:
    def __init__(
        self,
        starts: _Array,
        data: _Array,
        weights: _Array | None,
        lower: _Array | None,
        upper: _Array | None,
        ftol: float,
        xtol: float,
        gtol: float,
        most_calls: int,
        has_jacobian: bool,
        /,
    ) -> None: ...
    def run_one(self, model: object, jacobian: object, check: object, /) -> None: ...
    def requests(self) -> _Array: ...
    def take(self, values: _Array, /) -> None: ...
    def results(self, absolute: bool, /) -> tuple[_Array, _Array, _Array, _Array, _Array]: ...
    def first_residuals(self) -> _Array: ...

class Sqp:
    typical_curvature: float
    def __init__(
        self,
        n: int,
        lower: _Array | None,
        upper: _Array | None,
        row_lower: _Array,
        row_upper: _Array,
        scales: _Array | None,
        are_estimated: bool,
        /,
    ) -> None: ...
    def reset(self, gradient: _Array, extent: float, /) -> None: ...
    def start_from(self, hessian: _Array, /) -> None: ...
    def learn(self, x: _Array, gradient: _Array, jacobian: _Array, /) -> None: ...
    def propose(
        self,
        x: _Array,
        value: float,
        gradient: _Array,
        values: _Array,
        jacobian: _Array,
        magnitudes: _Array,
        allowed: _Array,
        /,
    ) -> tuple[_Array, _Array, bool] | None: ...
    def search(self, evaluate: object, noise: float, row_noise: _Array, /) -> Any: ...
    def run_batch(
        self,
        batch: Batch,
        values: object,
        jacobian: object,
        least_magnitudes: _Array,
        weights: _Array,
        allowed: _Array,
        noise: _Array,
        tolerance: float,
        /,
    ) -> None: ...
    def forget_merits(self) -> None: ...
    def steps(self) -> _Array: ...

class Secant:
    s: _Array
    y: _Array
    units: tuple[float, float]
    products: tuple[float, float]
    def __init__(self, x: _Array, old_x: _Array, g: _Array, old_g: _Array, /) -> None: ...

class LbfgsMemory:
    def __init__(self, capacity: int, size: int, is_double: bool, /) -> None: ...
    def learn(
        self, x: _Array, old_x: _Array, g: _Array, old_g: _Array, s_unit: float, y_unit: float, /
    ) -> Secant: ...
    def direction(
        self, g: _Array, free: _Array | None, diagonal: _Array | None, /
    ) -> _Array | None: ...
    def clear(self) -> None: ...
    def stacked(self) -> tuple[_Array, _Array]: ...
    def pairs(self) -> list[Secant]: ...

class Face:
    def __init__(
        self,
        x: _Array,
        gradient: _Array,
        lower: _Array,
        upper: _Array,
        l1: float,
        factors: _Array | None,
        /,
    ) -> None: ...
    @property
    def slope(self) -> _Array: ...
    def free(self, length: float, scaled_slope: _Array, /) -> _Array: ...
    def restrict_direction(
        self, length: float, scaled_slope: _Array, direction: _Array, /
    ) -> None: ...
    def advance(self, t: float, direction: _Array, /) -> _Array: ...
    def path_slope(self, x: _Array, gradient: _Array, direction: _Array, /) -> float: ...

class Defect(enum.Enum):
    none = 0
    row_starts = 1
    column_index = 2
    not_finite = 3
    repeated_column = 4

class Matrix:
    def __init__(
        self,
        values: _Array,
        indices: _Array | None,
        starts: _Array | None,
        rows: int,
        columns: int,
        /,
    ) -> None: ...
    @property
    def defect(self) -> Defect: ...
    @property
    def squared_norms(self) -> _Array: ...
    def moments(self, weights: _Array, shift: _Array, /) -> _Array: ...
    def add_moments(self, weights: _Array, shift: _Array, sums: _Array, /) -> None: ...
    def row_norms(self, scales: _Array, means: _Array, /) -> _Array: ...
    def transposed(self) -> Matrix: ...

def renumber(indices: _Array, columns: int, /) -> _Array: ...
def multiply_matrix(x: Matrix, model: _Array, scores: _Array, /) -> None: ...
def add_transposed_product(x: Matrix, factors: _Array, total: _Array, /) -> None: ...

class Targets:
    def __init__(
        self,
        loss: str,
        parameter: float,
        outputs: int,
        y: _Array,
        weights: _Array,
        offsets: _Array | None,
        /,
    ) -> None: ...
    def evaluate(
        self,
        scores: _Array,
        slopes: _Array,
        curvatures: _Array,
        smoothing: float = 0.0,
        multipliers: _Array | None = None,
    ) -> float: ...
    def conjugates(self, duals: _Array, /) -> float: ...

class Profile(enum.Enum):
    linear = 0
    minimax_concave = 1

class PenaltyTerms:
    def __init__(
        self,
        terms: _Array,
        profile: Profile = ...,
        parameter: float = 0.0,
        starts: _Array | None = None,
    ) -> None: ...
    @property
    def terms(self) -> _Array: ...

class WorkingSet:
    def extend(self, transposed: Matrix, /) -> None: ...
    def descend(
        self,
        members: _Array,
        slopes: _Array,
        curvatures: _Array,
        penalty: PenaltyTerms,
        fit_intercept: bool,
        reduction: float,
        negligible: float,
        w: _Array,
        change: _Array,
        /,
    ) -> tuple[_Array, float]: ...

class DataTerm:
    def __init__(self, x: Matrix, targets: Targets, /) -> None: ...
    def loss(
        self,
        model: _Array,
        total: _Array | None = None,
        rows: _Array | None = None,
        slopes: _Array | None = None,
        curvatures: _Array | None = None,
        smoothing: float = 0.0,
        multipliers: _Array | None = None,
    ) -> float: ...
    def add_hessian_product(
        self,
        vector: _Array,
        total: _Array,
        rows: _Array | None,
        slopes: _Array,
        curvatures: _Array | None,
        /,
    ) -> None: ...
    def ascend(
        self,
        rows: _Array,
        duals: _Array,
        model: _Array,
        correlations: _Array | None,
        inverse_l2: _Array,
        l1: _Array | None,
        intercept_inverse_l2: float,
        row_norms: _Array,
        means: _Array | None,
        centred: _Array,
        margin: float,
        crowding: _Array | None,
        replicas: _Array | None,
        /,
    ) -> tuple[int, float, float]: ...
    def descend(
        self,
        rows: _Array,
        batch_size: int,
        population: float,
        rates: _Array,
        average_weights: _Array,
        group: Group,
        clock: _Array,
        l1: float,
        l2: float,
        factors: _Array | None,
        cumulative: _Array | None,
        fit_intercept: bool,
        arrays: Sequence[_Array],
        units: _Array,
        means: _Array | None,
        centred: _Array,
        project: Region | Callable[[], None] | None,
        /,
    ) -> float: ...

def quick_shuffle(rows: _Array, seed: int, /) -> None: ...
def shuffle(rows: _Array, seed: int, /) -> None: ...
def feel_penalty(w: _Array, metric: _Array, time: _Array, l1: float, l2: float, /) -> None: ...
def descend_on_matrix(
    matrix: _Array,
    gradient: _Array,
    penalty: PenaltyTerms,
    reduction: float,
    negligible: float,
    w: _Array,
    /,
) -> tuple[bool, float]: ...
def cross_products(
    x: Matrix,
    rows: _Array | None,
    weights: _Array,
    means: _Array | None,
    centred: _Array | tuple[()],
    extra: _Array,
    /,
) -> _Array: ...
def solve_positive(matrix: _Array, rights: _Array, /) -> float: ...

class NewtonSystem:
    def __init__(self, term: DataTerm, features: tuple[Any, ...], /) -> None: ...
    def use_diagonal(
        self, weights: _Array, share: float, damping: float, free: _Array | None, /
    ) -> None: ...
    def measure(
        self,
        slopes: _Array,
        curvatures: _Array | None,
        leverage: _Array | None,
        count: float,
        offset: float,
        damping: float,
        keeps_blocks: bool,
        add_up: Callable[[_Array], _Array] | None,
        /,
    ) -> None: ...
    def factorize(self, damping: float, free: _Array | None, /) -> None: ...
    def solve(self, right: _Array, is_symmetric: bool, /) -> _Array: ...
    def regularize(
        self, v: _Array, damping: float, free: _Array | None, image: _Array, /
    ) -> None: ...
    def is_exact(self) -> bool: ...
    def least_eigenvalue(self) -> float: ...
    def block(self, output: int, damping: float, /) -> tuple[_Array, _Array, float]: ...

class InteriorPoint:
    def __init__(
        self, term: DataTerm, features: tuple[Any, ...], l1: _Array, model: _Array, scale: float, /
    ) -> None: ...
    def advance(self) -> tuple[float, float]: ...
    def finish(self, duals: _Array, /) -> float: ...
