"""Why a problem is hard: its conditioning, its curvature, and the noise or faults in its gradient.

Wherever a function takes `hessian`, that is a symmetric matrix (dense, sparse or a SciPy
LinearOperator), or a function `hessp(x, v)` together with the point `x`. No Hessian is formed
from products beyond 200 variables.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from downslope import _core
from downslope._engine.checks import Array, integer, number
from downslope._engine.pickling import Stored
from downslope.optimizers import Rows
from downslope.solve import (
    BatchFunction,
    Differences,
    Domain,
    Function,
    Objective,
    Product,
    flat_like,
    flat_start,
    leaves,
    loss_and_gradients,
    matrix_product,
)

__all__ = [
    "Curvature",
    "GradientNoise",
    "check_gradient",
    "classify_point",
    "condition_number",
    "curvature",
    "extreme_eigenvalues",
    "gradient_noise",
]

_DENSE_SIZE = 200
_MOST_PRODUCTS = 4096


def _is_function(hessian: Any) -> bool:
    return callable(hessian) and not hasattr(hessian, "matvec")


def _is_dense(hessian: Any) -> bool:
    return not (callable(hessian) or hasattr(hessian, "tocsr"))


def _product(hessian: Any, x: ArrayLike | None) -> tuple[Product, int]:
    """v ↦ Hv on flat vectors, and their length."""
    if not _is_function(hessian):
        shape = np.shape(hessian)
        if len(shape) != 2 or shape[0] == 0:
            raise ValueError(f"hessian must be a square matrix, but has shape {shape}")
        return matrix_product("hessian", hessian, shape[0]), shape[0]
    if x is None:
        raise TypeError("a function hessp(x, v) needs the point too: pass x=")
    flat, shape = flat_start("x", x)
    point = flat.reshape(shape)
    return lambda v: flat_like(
        "hessp(x, v)", hessian(point, v.reshape(shape).copy()), shape
    ), flat.size


def _finite(name: str, value: object) -> Array:
    flat, shape = flat_start(name, value)
    return flat.reshape(shape)


def _spectrum(hessian: Any, x: ArrayLike | None, tol: float, floor: float) -> Array:
    """Sorted eigenvalues: all of them, or else the two extreme ones."""
    product, size = _product(hessian, x)
    if not _is_dense(hessian) and size > _DENSE_SIZE:
        return _lanczos(product, size, number("tol", tol, above=0), floor)
    matrix = _finite("hessian", hessian if _is_dense(hessian) else [*map(product, np.eye(size))])
    if np.abs(matrix - matrix.T).max() > 1e-3 * np.abs(matrix).max():
        raise ValueError("hessian is not symmetric")
    return np.linalg.eigvalsh(matrix / 2 + matrix.T / 2)


def _lanczos(product: Product, size: int, tol: float, floor: float) -> Array:
    """Keeps three vectors, and ends when twice the products move neither end by more than `tol`.

    Lost orthogonality only repeats eigenvalues that have converged, which leaves the ends alone.
    `floor`, times the largest magnitude, is an absolute tolerance.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    v = np.random.default_rng(0).standard_normal(size)
    v, previous, beta = v / _core.distance(v), v, 0.0
    beside: list[float] = []
    diagonal, ends = [], np.full(2, math.nan)
    for count in range(1, _MOST_PRODUCTS + 1):
        image = _core.combine(1, product(v), -beta, previous)
        diagonal.append(alpha := _core.dot(image, v))
        image = _core.combine(1, image, -alpha, v)
        exhausted = (new_beta := _core.distance(image)) <= 1e-14 * (abs(alpha) + beta)
        if not math.isfinite(new_beta):
            raise ValueError("a product with hessian has NaN or infinite entries")
        if exhausted or (count >= 16 and count.bit_count() == 1):
            before, ends = (
                ends,
                eigvalsh_tridiagonal(diagonal, beside)[[0, -1]] if beside else np.full(2, alpha),
            )
            if exhausted or np.all(abs(ends - before) <= tol * abs(ends) + floor * abs(ends).max()):
                return ends
        beside.append(beta := new_beta)
        previous, v = v, _core.combine(1 / beta, image, 0, image)
    warnings.warn(
        f"the eigenvalues were still moving after {_MOST_PRODUCTS} products; "
        "the true ones lie further apart",
        RuntimeWarning,
        stacklevel=4,
    )
    return ends


def extreme_eigenvalues(
    hessian: Any, x: ArrayLike | None = None, *, tol: float = 1e-2
) -> tuple[float, float]:
    """The smallest and the largest eigenvalue of a Hessian.

    Args:
        hessian: A symmetric matrix, dense, sparse or a LinearOperator, or a function `hessp(x, v)`.
        x: The point, if `hessian` is a function.
        tol: The relative accuracy, when the eigenvalues come from products.

    Examples:
        >>> ds.diagnostics.extreme_eigenvalues(np.diag([1, 4]))
        (1.0, 4.0)
    """
    values = _spectrum(hessian, x, tol, 1e-12)
    return float(values[0]), float(values[-1])


def condition_number(hessian: Any, x: ArrayLike | None = None, *, tol: float = 1e-2) -> float:
    """The largest singular value over the smallest. A dense matrix may have any shape.

    Gradient descent needs about this many steps for each digit, and momentum about its root.

    Args:
        hessian: A symmetric matrix, dense, sparse or a LinearOperator, or a function `hessp(x, v)`.
        x: The point, if `hessian` is a function.
        tol: The relative accuracy, when the eigenvalues come from products.

    Examples:
        >>> ds.diagnostics.condition_number(np.diag([1, 4]))
        4.0
    """
    if _is_dense(hessian):
        matrix = _finite("the matrix", hessian)
        if matrix.ndim != 2:
            raise ValueError(f"the matrix must have two axes, but has shape {matrix.shape}")
        sizes = np.linalg.svd(matrix, compute_uv=False)
    elif not _is_function(hessian) and _needs_gram(hessian):
        tall = hessian if hessian.shape[0] >= hessian.shape[1] else hessian.T
        origin = np.zeros(tall.shape[1])
        sizes = np.sqrt(abs(_spectrum(lambda _, v: tall.T @ (tall @ v), origin, tol, 1e-15)))
    else:
        values = _spectrum(hessian, x, tol, 1e-15)
        sizes = abs(values)
        product, size = _product(hessian, x)
        if len(values) < size and values[0] < 0 < values[-1]:  # The least magnitude lies inside.
            sizes = np.sqrt(abs(_lanczos(lambda v: product(product(v)), size, tol, 1e-15)))
    return float(sizes.max() / sizes.min()) if sizes.min() > 0 else math.inf


def _needs_gram(matrix: Any) -> bool:
    """Whether a sparse matrix or an operator is not known to be symmetric."""
    if matrix.shape[0] != matrix.shape[1]:
        return True
    return hasattr(matrix, "tocsr") and (matrix.tocsr() != matrix.T.tocsr()).nnz > 0


def classify_point(
    gradient: ArrayLike, hessian: Any, x: ArrayLike | None = None, *, tol: float = 1e-6
) -> str:
    """One of "minimum", "maximum", "saddle", "flat" and "not stationary".

    With λ the largest magnitude of an eigenvalue, a point is stationary if ‖gradient‖₂ ≤ tol·λ,
    and an eigenvalue within tol·λ counts as zero. "flat" means that this leaves the kind open.

    Args:
        gradient: The gradient at the point.
        hessian: A symmetric matrix, dense, sparse or a LinearOperator, or a function `hessp(x, v)`.
        x: The point, if `hessian` is a function.
        tol: The share of λ that counts as zero.

    Examples:
        >>> ds.diagnostics.classify_point([0, 0], np.diag([1, -1]))
        'saddle'
    """
    tol, slope = number("tol", tol, above=0), flat_start("gradient", gradient)[0]
    flat_like("gradient", slope, (_product(hessian, x)[1],))
    lowest, highest = _spectrum(hessian, x, 0.25, tol / 4)[[0, -1]]
    zero = tol * max(-lowest, highest)
    if _core.distance(slope) > (zero or tol):
        return "not stationary"
    if lowest < -zero and highest > zero:
        return "saddle"
    return "minimum" if lowest > zero else "maximum" if highest < -zero else "flat"


class Curvature(NamedTuple):
    """To second order, a step of length t changes the objective by -t·gg + ½t²·gHg.

    Args:
        gg: The squared norm of the gradient.
        gHg: The gradient's product with the Hessian and itself.
        max_step: The length beyond which a gradient step raises the objective.

    Examples:
        >>> ds.diagnostics.curvature([1, 0], np.diag([4, 1])).max_step
        0.5
    """

    gg: float
    gHg: float
    max_step: float


def curvature(gradient: ArrayLike, hessian: Any, x: ArrayLike | None = None) -> Curvature:
    """The curvature along the gradient, from one product.

    Args:
        gradient: The gradient at the point.
        hessian: A symmetric matrix, dense, sparse or a LinearOperator, or a function `hessp(x, v)`.
        x: The point, if `hessian` is a function.

    Examples:
        >>> ds.diagnostics.curvature([1, 0], np.diag([4, 1]))
        Curvature(gg=1.0, gHg=4.0, max_step=0.5)
    """
    product, size = _product(hessian, x)
    g = flat_like("gradient", flat_start("gradient", gradient)[0], (size,))
    squares, bend = _core.dot(g, g), _core.dot(g, product(g))
    return Curvature(squares, bend, math.inf if bend <= 0 else 2 * squares / bend)


@dataclass(frozen=True)
class GradientNoise(Stored):
    """What `gradient_noise` has measured.

    Attributes:
        gradient_norm: ‖g‖₂ of the mean gradient.
        sigma: The root mean square of ‖gᵢ - g‖₂ over single examples.
        standard_error: σ/√m for each batch size m. Well below `gradient_norm`, a larger m gains
            little.

    Examples:
        >>> targets = np.array([0.0, 2.0] * 50)
        >>> def batch_fn(rows):
        ...     return 0.0, -targets[rows].mean(keepdims=True)
        >>> noise = ds.diagnostics.gradient_noise(batch_fn, 100)
        >>> round(noise.standard_error[4], 1)
        0.5
    """

    gradient_norm: float
    sigma: float
    standard_error: dict[int, float]


def gradient_noise(
    batch_fn: BatchFunction,
    n_samples: int,
    batch_sizes: Iterable[int] = (1, 4, 16, 64, 256, 1024),
    *,
    probes: int = 1024,
    seed: int | np.random.Generator | None = 0,
) -> GradientNoise:
    """The noise of minibatch gradients, from `train`'s `batch_fn` on up to `probes` examples.

    Args:
        batch_fn: A function of the examples' indices that returns their mean loss and gradients.
        n_samples: The number of examples.
        batch_sizes: The sizes for which to give the standard error.
        probes: The most examples to evaluate.
        seed: The seed that chooses them.

    Examples:
        >>> targets = np.array([0.0, 2.0] * 50)
        >>> def batch_fn(rows):
        ...     return 0.0, -targets[rows].mean(keepdims=True)
        >>> noise = ds.diagnostics.gradient_noise(batch_fn, 100)
        >>> round(noise.gradient_norm, 1), round(noise.sigma, 1)
        (1.0, 1.0)

    References:
        McCandlish et al., An empirical model of large-batch training, 2018.
    """
    n_samples = integer("n_samples", n_samples, at_least=2)
    sizes = [integer("each batch size", size, at_least=1) for size in batch_sizes]
    count = min(n_samples, integer("probes", probes, at_least=2))
    mean, squares = None, 0.0
    for seen, index in enumerate(np.random.default_rng(seed).choice(n_samples, count, False), 1):
        grads = loss_and_gradients(batch_fn, np.array([index]))[1]
        if isinstance(grads, Rows):
            raise TypeError("gradient_noise needs dense gradients, not ds.Rows")
        g = np.concatenate([a.ravel() for a in leaves("a gradient", grads)], dtype=np.float64)
        mean = g if mean is None else mean
        squares += _core.distance(g, mean) ** 2 * (seen - 1) / seen  # Welford's update.
        mean = _core.combine(1 - 1 / seen, mean, 1 / seen, g)
    assert mean is not None
    variance = squares / (count - 1) * (n_samples - 1) / n_samples
    # The norm of a sample's mean is too large by that mean's own error.
    excess = variance / count * (n_samples - count) / (n_samples - 1)
    norm = math.sqrt(max(_core.dot(mean, mean) - excess, 0))
    return GradientNoise(norm, math.sqrt(variance), {m: math.sqrt(variance / m) for m in sizes})


def check_gradient(fun: Function, jac: Function | bool, x: ArrayLike, args: object = ()) -> float:
    """The relative error of `jac` at x: ‖jac - differences‖₂ over the larger of their norms.

    A right gradient gives about 1e-8 in float64, away from a minimum. `jac` may be True, as in
    `minimize`. Beyond 200 variables the two are compared along 16 random directions.

    Args:
        fun: The function, which is called as fun(x, *args).
        jac: Its gradient as a function, or True if fun returns (value, gradient).
        x: The point at which to compare.
        args: Further arguments for fun and jac.

    Examples:
        >>> round(ds.diagnostics.check_gradient(lambda x: x @ x, lambda x: x, [1, 2]), 3)
        0.5
    """
    flat, shape = flat_start("x", x)
    objective = Objective(Domain(shape, None, 0), fun, args, jac)
    if not objective.gradient_is_given:
        raise TypeError("jac must be a function, or True if fun returns (value, gradient)")
    point = objective.at(flat)
    if not point.is_finite:
        raise ValueError("fun or its gradient is not finite at x")
    claimed = point.gradient
    if flat.size <= _DENSE_SIZE:
        differences = Differences(lambda z: objective.at(z).value, objective.domain.size)
        measured = differences(flat, point.value, objective.eps)
    else:
        rng, step, pairs = np.random.default_rng(0), objective.eps ** (1 / 3), []
        for _ in range(16):
            v = rng.choice([-step, step], flat.size) * np.maximum(abs(flat), 1)
            change = objective.at(flat + v).value - objective.at(flat - v).value
            pairs.append((_core.dot(claimed, v), change / 2))
        claimed, measured = np.array(pairs).T.copy()
    scale = max(_core.distance(claimed), _core.distance(measured))
    return _core.distance(claimed, measured) / (scale or 1)
