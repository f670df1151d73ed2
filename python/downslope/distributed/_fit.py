"""A linear model of the rows of all ranks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from downslope._engine.ranks import FitsOnRanks
from downslope.distributed import _collectives


class _Ranks:
    """`Ranks`, over an MPI communicator."""

    def __init__(self, comm: Any) -> None:
        self._comm = _collectives.communicator(comm)

    def together(self) -> AbstractContextManager[None]:
        return _collectives.together(self._comm)

    def describe(self, setting: object) -> str:
        return _collectives.describe(setting)

    def require_same(self, facts: Mapping[str, Any]) -> None:
        _collectives.require_same(self._comm, facts)

    def gather(self, value: Any) -> list[Any]:
        return list(self._comm.allgather(value))

    def first(self, value: Any) -> Any:
        return self._comm.bcast(value)

    def total(self, part: Any) -> Any:
        summed = np.array(part, order="C")
        _collectives.add_up(self._comm, summed.reshape(-1))
        return summed[()]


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
        estimator: A `LinearClassifier`, `LinearRegressor`, `Lasso`, `ElasticNet`, `MultiTaskLasso`
            or `MultiTaskElasticNet`. Whatever its `solver`, it is fitted by a Newton method whose
            sums add up across ranks. With `warm_start`, all start from rank 0's model.
        X, y, sample_weight, offset: This rank's shard. Shards may differ in size, lack a class, or
            be empty.
        comm: The communicator, or None for MPI.COMM_WORLD.

    Examples:
        >>> model = ds.linear.LinearRegressor(alpha=0)
        >>> ds.distributed.fit(model, [[0], [1], [2]], [1, 3, 5]).coef_.round(3)
        array([2.])
    """
    ranks = _Ranks(comm)
    with ranks.together():
        if not isinstance(estimator, FitsOnRanks) or isinstance(estimator, type):
            raise TypeError(
                "estimator must be a LinearClassifier or LinearRegressor, or downslope's Lasso or "
                f"ElasticNet for one task or several, not {estimator!r}"
            )
    return estimator._fit_on_ranks(ranks, X, y, sample_weight, offset)
