"""Brings the ranks of `distributed.fit` to agree on one problem."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope._engine.ranks import Ranks
from downslope.linear._estimators.inputs import Inputs

_LOCAL_SETTINGS = ("random_state", "verbose", "lr")  # The result does not depend on them.
_WARM_START = ("coef_", "intercept_")


def read_shard(ranks: Ranks, draft: Any, read: Callable[[], Inputs]) -> Inputs:
    """`read` checks this rank's settings and data. `draft` gets rank 0's model to start from."""
    with ranks.together():
        inputs = read()
        settings = {
            f"estimator's {name}": ranks.describe(value)
            for name, value in draft.get_params(False).items()
            if name not in _LOCAL_SETTINGS
        }
    inputs = _in_the_common_form(ranks, draft, inputs)
    facts = {
        "number of features": inputs.data.columns,
        "number of targets": math.prod(inputs.y.shape[1:]),
        "names of the features": list(getattr(draft, "feature_names_in_", ())),
        "form of X": f"{'sparse' if inputs.data.is_sparse else 'dense'} {inputs.data.X.dtype}",
        "estimator": type(draft).__name__,
    }
    ranks.require_same(facts | settings)
    if draft.warm_start:
        _take_the_first_model(ranks, draft)
    return inputs


def _in_the_common_form(ranks: Ranks, draft: Any, inputs: Inputs) -> Inputs:
    """An empty shard takes the others' dtype, sparsity, names and number of targets."""
    data, names = inputs.data, getattr(draft, "feature_names_in_", None)
    own = data.is_sparse, data.X.dtype, names, inputs.y.shape[1:]
    common = next(filter(None, ranks.gather(own if data.rows else None)), own)
    if data.rows:
        return inputs
    is_sparse, dtype, names, targets = common
    vars(draft).pop("feature_names_in_", None)
    if names is not None:
        draft.feature_names_in_ = names
    return inputs._replace(
        data=data.without_rows(is_sparse, dtype), y=np.empty((0, *targets)), offsets=None
    )


def _take_the_first_model(ranks: Ranks, draft: Any) -> None:
    if hasattr(draft, "coef_"):  # A wide stream writes it now.
        vars(draft).pop("_wide", None)
    own = {name: vars(draft).pop(name) for name in _WARM_START if name in vars(draft)}
    vars(draft).update(first := ranks.first(own))
    if not all(np.array_equal(own.get(name, ()), first.get(name, ())) for name in _WARM_START):
        vars(draft).pop("_duals", None)  # They belong to the model that this rank had.
