"""Turns what a user passes to `fit` into a problem."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from downslope._engine.checks import FLOATS, Array, choice, number, packed, real_array
from downslope.linear._problem.data import LARGEST_VALUE, Data, check_structure
from downslope.linear._problem.losses import Loss, Observations, alone
from downslope.linear._problem.moments import TINY
from downslope.linear._problem.penalty import Penalty
from downslope.linear._problem.problem import Problem

# The kernels look for NaN themselves, in a pass that they make anyway.
ACCEPTED: dict[str, Any] = {
    "accept_sparse": ["csr", "csc"],
    "dtype": [np.float64, np.float32],
    "ensure_all_finite": False,
}
_CLEAN_TYPES = np.ndarray, sparse.csr_array, sparse.csr_matrix, sparse.csc_array, sparse.csc_matrix


class Inputs(NamedTuple):
    data: Data
    y: Array
    weights: Array  # As the caller gave them.
    offsets: Array | None = None


def read(
    estimator: Any, X: Any, y: Any, sample_weight: Any, offset: Any = None, **options: Any
) -> Inputs:
    """Records the features on the estimator. `options` are those of `validate_data`."""
    X = checked_containers(X, y=y, sample_weight=sample_weight, offset=offset)
    if options.get("ensure_min_samples") == 0 and len(y) == 0:
        y, options["multi_output"] = np.zeros(0), False  # Or scikit-learn refuses an empty shard.
    if not (is_clean(X, y) and _note_features(estimator, X, options.get("reset", True))):
        X, y = validate_data(estimator, X, y, **ACCEPTED, **options)
    return Inputs(
        Data(X), y, read_weights(sample_weight, y.shape[0]), read_offsets(offset, y.shape[0])
    )


def read_features(estimator: Any, X: Any) -> Data:
    X = checked_containers(X)
    if not (is_clean(X) and _note_features(estimator, X, reset=False)):
        X = validate_data(estimator, X, reset=False, **ACCEPTED)
    return Data(X)


def checked_containers(X: Any, **others: Any) -> Any:
    """Refuses what scikit-learn's checks would misread. Returns the X to go on with."""
    for name, values in {"X": X, **others}.items():
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError(f"{name} has masked entries; impute or drop them")
    return check_structure(X)


def is_clean(X: Any, *targets: Any) -> bool:
    """Whether scikit-learn's checks, which take as long as a small fit, would change nothing."""
    if not (type(X) in _CLEAN_TYPES and X.ndim == 2 and X.dtype in FLOATS and all(X.shape)):
        return False
    return all(
        type(y) is np.ndarray
        and y.shape == X.shape[:1]
        and (y.dtype.kind in "iub" or (y.dtype.kind == "f" and np.isfinite(y).all()))
        for y in targets
    )


def _note_features(estimator: Any, X: Any, reset: bool) -> bool:
    """For features without names. Returns False if scikit-learn has something to say of them."""
    known = vars(estimator)
    if "feature_names_in_" in known:
        return False
    if reset:
        estimator.n_features_in_ = X.shape[1]
    return bool(known.get("n_features_in_") == X.shape[1])


def read_weights(given: Any, rows: int) -> Array:
    if given is None or isinstance(given, numbers.Real):
        return np.full(rows, 1.0 if given is None else number("sample_weight", given, at_least=0))
    weights = check_array(
        given, ensure_2d=False, dtype=np.float64, ensure_min_samples=0, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {rows} rows")
    if (weights < 0).any():
        raise ValueError("Negative values in sample_weight are not allowed")
    return np.asarray(weights)


def finite_values(name: str, given: Any) -> Array:
    values = packed(real_array(name, given), np.float64)
    if not max(values.max(initial=0), -values.min(initial=0)) < LARGEST_VALUE:
        raise ValueError(f"{name} contains NaN, infinity or a value too large to square")
    return values


def read_offsets(given: Any, rows: int) -> Array | None:
    """With one column, or one for each output."""
    if given is None:
        return None
    offsets = finite_values("offset", given)
    if offsets.ndim > 2 or offsets.shape[:1] not in ((), (rows,)):
        raise ValueError(f"offset has shape {offsets.shape}, but there are {rows} rows")
    return offsets if offsets.ndim == 2 else np.broadcast_to(offsets, rows)[:, None]


def offsets_for(offsets: Array | None, outputs: int) -> Array | None:
    if offsets is None:
        return None
    if offsets.shape[1] not in (1, outputs):
        raise ValueError(
            f"offset has {offsets.shape[1]} columns, but each row has {outputs} scores"
        )
    return packed(np.broadcast_to(offsets, (len(offsets), outputs)), np.float64)


def read_targets(y: Any, loss: Loss) -> tuple[Array, int]:
    """The kernels' targets, and their number."""
    targets = finite_values("y", y)
    loss.check_targets(targets)
    outputs = math.prod(targets.shape[1:])
    return targets.ravel() if outputs == 1 else targets, outputs


def find_classes(labels: Array, fewest: int = 2) -> Array:
    classes = np.unique(labels)
    if classes.dtype.kind not in "iubU":
        # Twice, since the check warns of labels that are nearly all distinct.
        check_classification_targets(np.tile(classes, 2))
    if len(classes) < fewest:
        raise ValueError(f"y has only one class, {classes}; at least two are needed")
    return classes


def read_labels(y: Array, classes: Array) -> Array:
    """Each label's number among the classes."""
    places = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
    if (unknown := y[classes[places] != y]).size:
        raise ValueError(f"y has the label {unknown[0]!r}, which is not in {classes!r}")
    return np.asarray(places)


def read_signs(y: Array, classes: Array) -> Array:
    """A target of ±1 for each class or label. Two classes have one, which is 1 for the second."""
    if y.ndim == 2:
        return np.where(np.ascontiguousarray(y) > 0, 1.0, -1.0)
    labels = read_labels(y, classes)
    if len(classes) <= 2:
        return 2.0 * labels - 1
    return np.where(labels[:, None] == np.arange(len(classes)), 1.0, -1.0)


def likeliest(classes: Array, scores: Array) -> Array:
    chosen = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
    return np.asarray(classes[chosen])


def class_factors(
    class_weight: Any,
    classes: Array,
    labels: Array,
    weights: Array,
    total: Callable[[Any], Any] = alone,
) -> Array:
    """The weight of each class. `labels` are class numbers."""
    if isinstance(class_weight, str):
        choice("class_weight", class_weight, ("balanced",))
        sums = total(np.bincount(labels, weights, len(classes)))
        return np.asarray(np.where(sums > 0, np.mean(sums) / np.maximum(sums, TINY), 0))
    factors = compute_class_weight(class_weight, classes=classes, y=classes)
    return np.array([number("a class weight", factor, at_least=0) for factor in factors])


def encode_classes(
    inputs: Inputs, classes: Array, class_weight: Any, total: Callable[[Any], Any] = alone
) -> tuple[Inputs, int]:
    """With the kernels' labels and the classes' weights. Also returns the number of outputs."""
    labels, weights = read_labels(inputs.y, classes), inputs.weights
    if class_weight is not None:
        weights = weights * class_factors(class_weight, classes, labels, weights, total)[labels]
    y, outputs = (
        (2.0 * labels - 1, 1) if len(classes) == 2 else (labels.astype(np.float64), len(classes))
    )
    return inputs._replace(y=y, weights=weights), outputs


def make_problem(
    inputs: Inputs,
    loss: Loss,
    penalty: Penalty,
    fit_intercept: bool,
    total: Callable[[Any], Any] = alone,
    *,
    may_be_empty: bool = False,
) -> Problem:
    data, y, weights, offsets = inputs
    weight_sum, count = total(np.array([weights.sum(), np.count_nonzero(weights)])).tolist()
    if not (0 < weight_sum < math.inf or (weight_sum == 0 and may_be_empty)):
        raise ValueError("the weights must have a positive, finite sum; they may not all be zero")
    seen = Observations(
        y, weights / (weight_sum or 1), offsets_for(offsets, penalty.shape[0]), total
    )
    return Problem(data, loss, penalty, seen, fit_intercept, weight_sum, int(count))


def last_model(estimator: Any, problem: Problem) -> Array | None:
    if not hasattr(estimator, "coef_"):
        return None
    coefficients = np.atleast_2d(check_array(estimator.coef_, ensure_2d=False, input_name="coef_"))
    if coefficients.shape != problem.penalty.shape:
        raise ValueError(
            f"cannot continue from coef_ of shape {np.shape(estimator.coef_)}: these data need "
            f"{problem.outputs} × {problem.data.columns} coefficients"
        )
    intercepts = np.ravel(getattr(estimator, "intercept_", 0)) * problem.fit_intercept
    return problem.data.pack(coefficients, np.broadcast_to(intercepts, problem.outputs))


def seed_from(random_state: Any) -> int:
    if type(random_state) is int:
        return _seed_from_number(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31 - 1))


@functools.lru_cache
def _seed_from_number(random_state: int) -> int:
    """Seeding a generator takes as long as learning one row of a stream."""
    return seed_from(check_random_state(random_state))
