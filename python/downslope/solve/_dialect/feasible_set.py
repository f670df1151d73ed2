"""SciPy's bounds and its three forms of constraint."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from downslope._engine.checks import Array, choice, real_array
from downslope.sets import Box
from downslope.solve._constraints.stated import Interval, _Constraint


def box_from_limits(lower: object, upper: object, shape: tuple[int, ...]) -> Box:
    limits = []
    for name, given in (("lower", lower), ("upper", upper)):
        limit = real_array(f"the {name} bound", given)
        if limit.size != 1 and limit.shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                "The number of bounds is not compatible with the length of `x0`: "
                f"the bounds have shape {limit.shape}, but x0 has shape {shape}"
            )
        limits.append(limit.reshape(shape if limit.size > 1 else ()))
    try:
        return Box(*limits)
    except ValueError:
        if not np.any(is_crossed := np.broadcast_to(limits[0] > limits[1], shape)):
            raise
    raise ValueError(f"the lower bound exceeds the upper one for x[{np.argmax(is_crossed)}]")


def box_from_bounds(bounds: Any, shape: tuple[int, ...]) -> Box | None:
    """From a `Bounds`, or a (lower, upper) pair for each variable, where None is no bound."""
    if hasattr(bounds, "lb"):
        return box_from_limits(bounds.lb, bounds.ub, shape)
    try:
        pairs = [(lower, upper) for lower, upper in getattr(bounds, "__array__", lambda: bounds)()]
    except (TypeError, ValueError):
        raise ValueError(
            "bounds must be a scipy.optimize.Bounds, or one (lower, upper) pair for each variable"
        ) from None
    if not pairs:
        return None
    lower = [_bound(limit, -math.inf) for limit, _ in pairs]
    return box_from_limits(lower, [_bound(limit, math.inf) for _, limit in pairs], shape)


def _bound(given: Any, missing: float) -> Any:
    return (
        missing if given is None else given if isinstance(given, int | float) else np.squeeze(given)
    )


def box_from_sides(bounds: Any, shape: tuple[int, ...]) -> Box:
    """From a `Bounds`, or from the one (lower, upper) pair that `least_squares` takes."""
    try:
        lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    except (TypeError, ValueError):
        raise ValueError(
            "bounds must be a scipy.optimize.Bounds, or one pair (lower, upper) of arrays"
        ) from None
    return box_from_limits(lower, upper, shape)


def stated_constraints(given: Any, shape: tuple[int, ...]) -> list[_Constraint]:
    """Ours stay as they are, and SciPy's become `Interval`s."""
    if type(given) is tuple and not given:
        return []
    is_many = isinstance(given, Iterable) and not isinstance(given, Mapping | str)
    listed = [] if given is None else list(given) if is_many else [given]
    listed = [
        one for one in listed if one is not None and not (isinstance(one, Mapping) and not one)
    ]
    return [_stated(index, one, math.prod(shape)) for index, one in enumerate(listed)]


def _stated(index: int, given: Any, size: int) -> _Constraint:
    if isinstance(given, _Constraint):
        return given
    if isinstance(given, Mapping):
        return _from_dict(index, given)
    if not (hasattr(given, "lb") and (hasattr(given, "A") or hasattr(given, "fun"))):
        raise TypeError(
            "each constraint must be a ds.Inequality or ds.Equality, or one of SciPy's dicts, "
            f"LinearConstraint or NonlinearConstraint, not {given!r}"
        )
    lower, upper = _checked_limits(index, given)
    if hasattr(given, "fun"):
        hess = given.hess if callable(given.hess) else None
        pattern = getattr(given, "finite_diff_jac_sparsity", None)
        return Interval(given.fun, given.jac, hess, lower, upper, jac_sparsity=pattern)
    matrix = given.A.tocsr() if hasattr(given.A, "tocsr") else np.asarray(given.A)
    if matrix.shape[1] != size:
        raise ValueError(
            f"constraint {index} has {matrix.shape[1]} columns, but x0 has {size} entries"
        )
    return Interval(lambda x: matrix @ x.ravel(), lambda x: matrix, None, lower, upper, True)


def _checked_limits(index: int, given: Any) -> tuple[Array, Array]:
    name = f"constraint {index}"
    lower, upper = (real_array(f"a limit of {name}", limit) for limit in (given.lb, given.ub))
    if lower.size != upper.size and 1 not in (lower.size, upper.size):
        raise ValueError(f"the limits of {name} have shapes {lower.shape} and {upper.shape}")
    lower, upper = lower.ravel(), upper.ravel()
    if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
        raise ValueError(f"no number lies between the lower and upper limits of {name}")
    if np.any(np.asarray(given.keep_feasible) & (lower < upper)):
        raise ValueError(
            f"{name} sets keep_feasible, but only bounds and project= are kept at every "
            "evaluation; state it as one of those, or drop keep_feasible"
        )
    return lower, upper


def _from_dict(index: int, given: Mapping[str, Any]) -> Interval:
    for key in ("type", "fun"):
        if key not in given:
            raise ValueError(f"constraint {index} has no {key!r}")
    kind, fun, jac = given["type"], given["fun"], given.get("jac")
    kind = choice(
        "a constraint's type", kind.lower() if isinstance(kind, str) else kind, ("eq", "ineq")
    )
    args = tuple(args) if isinstance(args := given.get("args", ()), Iterable) else (args,)
    return Interval(
        (lambda x: fun(x, *args)) if callable(fun) and args else fun,
        (lambda x: jac(x, *args)) if callable(jac) and args else jac,
        upper=0.0 if kind == "eq" else np.inf,
    )


def slsqp_multipliers(constraints: list[_Constraint], multipliers: list[Array]) -> Array:
    """One array in SLSQP's order and signs: L = f - mᵀc, for c = 0 and then for c ≥ 0.

    An inequality has an entry for each finite lower limit, and then for each upper one. Those of a
    constraint that also holds equalities come last.
    """
    equal: list[Array] = []
    unequal: list[Array] = []
    last: list[Array] = []
    for constraint, own in zip(constraints, multipliers, strict=True):
        if type(limit := constraint._limits()[1]) is float:  # A dict says c = 0 or c ≥ 0.
            (unequal if limit else equal).append(0 - own.ravel())
            continue
        lower, upper, flat = np.broadcast_arrays(*constraint._limits(), own.ravel())
        is_equal = lower == upper
        equal.append(-flat[is_equal])
        sides = last if is_equal.any() else unequal
        sides.append(np.maximum(-flat[~is_equal & (lower > -np.inf)], 0))
        sides.append(np.maximum(flat[~is_equal & (upper < np.inf)], 0))
    return np.concatenate([*equal, *unequal, *last])
