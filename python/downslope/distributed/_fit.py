"""A linear model of the rows of all ranks."""

import math
from typing import Any

import numpy as np

from downslope.distributed import _collectives

_LOCAL_SETTINGS = ("random_state", "verbose", "lr")  # Newton's result does not depend on them.
_WARM_START = ("coef_", "intercept_")


def fit(
    estimator: Any,
    X: Any,
    y: Any,
    comm: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
) -> Any:
    """Fit a linear model to the rows of all ranks, and return it. Each rank gets the same model.

    Args:
        estimator: A `LinearClassifier` or `LinearRegressor`. Whatever its `solver`, it is fitted by
            Newton-CG, whose passes over the rows add up across ranks. With `warm_start`, all start
            from rank 0's model.
        X, y, sample_weight, offset: This rank's shard. Shards may differ in size, lack a class, or
            be empty.
        comm: The communicator, or None for MPI.COMM_WORLD.

    Examples:
        >>> model = ds.linear.LinearRegressor(alpha=0)
        >>> ds.distributed.fit(model, [[0], [1], [2]], [1, 3, 5]).coef_.round(3)
        array([2.])
    """
    from downslope.linear import LinearClassifier, LinearRegressor

    comm = _collectives.communicator(comm)
    with _collectives.together(comm):
        if not isinstance(estimator, LinearClassifier | LinearRegressor):
            raise TypeError(
                f"estimator must be a LinearClassifier or LinearRegressor, not {estimator!r}"
            )
        draft = estimator._draft()
        draft._check_local_settings()
        inputs = draft._read(X, y, sample_weight, offset, ensure_min_samples=0)
        labels = np.unique(inputs.y) if hasattr(draft, "class_weight") else None
        settings = {
            f"estimator's {name}": _collectives.describe(value)
            for name, value in draft.get_params(False).items()
            if name not in _LOCAL_SETTINGS
        }
    inputs = _in_the_common_form(comm, draft, inputs)
    data = inputs.data
    facts = {
        "number of features": data.columns,
        "number of targets": math.prod(inputs.y.shape[1:]),
        "names of the features": list(getattr(draft, "feature_names_in_", ())),
        "form of X": f"{'sparse' if data.is_sparse else 'dense'} {data.X.dtype}",
        "estimator": type(draft).__name__,
    }
    _collectives.require_same(comm, facts | settings)
    if draft.warm_start:
        _take_the_first_model(comm, draft)

    def total(part: Any) -> Any:
        summed = np.array(part, order="C")
        _collectives.add_up(comm, summed.reshape(-1))
        return summed[()]

    if labels is not None:
        draft._learn_classes(np.concatenate([*filter(len, comm.allgather(labels))] or [labels]))
        inputs = inputs if data.rows else inputs._replace(y=draft.classes_[:0])
    with _collectives.together(comm):  # Class weights need the other ranks, so try without.
        draft._problem(inputs, np.ones_like)
    problem = draft._problem(inputs, total)
    if not problem.penalty.is_separable:
        raise ValueError("across ranks, project must be a box")
    return estimator._solve(problem, draft, "newton")


def _in_the_common_form(comm: Any, draft: Any, inputs: Any) -> Any:
    """An empty shard takes the others' dtype, sparsity, names and number of targets."""
    data = inputs.data
    own = (
        data.is_sparse,
        data.X.dtype,
        getattr(draft, "feature_names_in_", None),
        inputs.y.shape[1:],
    )
    common = next(filter(None, comm.allgather(own if data.rows else None)), own)
    if data.rows:
        return inputs
    is_sparse, dtype, names, targets = common
    vars(draft).pop("feature_names_in_", None)
    if names is not None:
        draft.feature_names_in_ = names
    return inputs._replace(
        data=data.without_rows(is_sparse, dtype), y=np.empty((0, *targets)), offsets=None
    )


def _take_the_first_model(comm: Any, draft: Any) -> None:
    if hasattr(draft, "coef_"):  # A wide stream writes it now.
        vars(draft).pop("_wide", None)
    own = {name: vars(draft).pop(name) for name in _WARM_START if name in vars(draft)}
    first = comm.bcast(own)
    vars(draft).update(first)
    if not all(np.array_equal(own.get(name, ()), first.get(name, ())) for name in _WARM_START):
        draft._duals = None  # They belong to the model that this rank had.
