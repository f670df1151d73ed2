"""The penalty that the arguments of `LinearClassifier` and `LinearRegressor` describe."""

from typing import Any

import numpy as np

from downslope._engine.checks import Array, number
from downslope._engine.sets import built_in, check_set
from downslope.linear._estimators.inputs import finite_values
from downslope.linear._problem.block_penalties import GroupLasso, Groups
from downslope.linear._problem.concave_penalty import MinimaxConcave
from downslope.linear._problem.penalty import ElasticNet, Penalty


def read_penalty(estimator: Any, shape: tuple[int, int]) -> Penalty:
    project, factors = estimator.project, _read_factors(estimator.penalty_factor, shape[1])
    alpha = number("alpha", estimator.alpha, at_least=0)
    l1_ratio = number("l1_ratio", estimator.l1_ratio, at_least=0, at_most=1)
    kind: Penalty = ElasticNet(shape, factors=factors, project=project)
    if project is not None:
        check_set(project)
    if estimator.groups is not None:
        for name in ("mcp", "project"):
            if getattr(estimator, name) is not None:
                raise ValueError(f"groups cannot be combined with {name}")
        groups = _read_groups(estimator.groups, shape[1], factors)
        kind = GroupLasso(shape, factors=factors, groups=groups)
    elif estimator.mcp is not None:
        gamma = number("mcp", estimator.mcp, above=0)
        kind = MinimaxConcave(shape, factors=factors, project=project, gamma=gamma)
        if not kind.is_separable:
            raise ValueError("mcp cannot be combined with a set other than a box")
    if not (kind.is_polyhedral or l1_ratio):
        raise ValueError(
            f"{kind.name} changes the L1 part of the penalty, but l1_ratio is 0; set l1_ratio=1"
        )
    penalty = kind.at_strength(alpha, l1_ratio)
    if project is not None and penalty.threshold and not built_in(project):
        raise ValueError("an L1 penalty cannot be combined with a set of your own")
    if factors is not None and not penalty.is_separable:
        raise ValueError("penalty_factor cannot be combined with a set other than a box")
    return penalty


def _read_factors(given: Any, features: int) -> Array | None:
    if given is None:
        return None
    factors = finite_values("penalty_factor", given)
    if factors.shape != (features,):
        raise ValueError(f"penalty_factor has shape {factors.shape}, but X has {features} features")
    if (factors < 0).any():
        raise ValueError("penalty_factor may not be negative")
    return factors


def _read_groups(given: Any, features: int, factors: Array | None) -> Groups:
    labels = given if isinstance(given, np.ndarray) else np.asarray(given, object)
    if labels.shape != (features,):
        raise ValueError(
            f"groups must have one label for each of the {features} features, "
            f"but has shape {labels.shape}"
        )
    try:
        if labels.dtype == object and any(np.ndim(label) for label in set(labels.tolist())):
            raise TypeError("it holds sequences")
        names, numbers = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError(
            f"groups must have one label for each feature, all numbers or all strings: {error}"
        ) from error
    if any(name is None or name != name for name in names.tolist()):
        raise ValueError("groups has a missing label; give such a feature a group of its own")
    groups = Groups(numbers)
    if factors is not None and (differs := factors != factors[groups.firsts][numbers]).any():
        name = names.tolist()[numbers[differs.argmax()]]
        raise ValueError(f"penalty_factor must be the same within a group, and is not in {name!r}")
    return groups
