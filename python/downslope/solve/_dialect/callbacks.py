"""One callback argument for SciPy's three signatures and for ours."""

import inspect
from typing import Any

import numpy as np

from downslope.solve._problem.arrays import Function
from downslope.solve._problem.point import Point
from downslope.solve._problem.residuals import ResidualPoint
from downslope.solve._tracking.run import Watcher
from downslope.solve._tracking.watch import Iterate


class _IterateArray(np.ndarray[Any, Any], Iterate):  # type: ignore[misc]
    """x with the fields of an `Iterate`, for a callback that may expect either."""

    def __array_finalize__(self, source: Any) -> None:
        vars(self).update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Iterate, (self.x, self.fun, self.nit, self.nfev, self.grad_norm)

    __setattr__ = np.ndarray.__setattr__


def _as_array(iterate: Iterate) -> _IterateArray:
    array: _IterateArray = iterate.x.view(_IterateArray)
    vars(array).update(vars(iterate))
    return array


def _state(point: Point, iterate: Iterate, is_strict: bool) -> Any:
    from scipy.optimize import OptimizeResult

    state = OptimizeResult(vars(iterate), niter=iterate.nit, optimality=iterate.grad_norm)
    state.update(point.state())
    if is_strict and isinstance(point, ResidualPoint):
        state.update(fun=point.residuals.copy(), nfev=point.problem.trials)
    return state


def adapt_callback(callback: Function, is_scipys: bool, is_strict: bool) -> Watcher:
    """`is_scipys` says that the callback cannot have been written for an `Iterate`."""
    try:
        parameters = inspect.signature(callback).parameters
    except ValueError:  # Some built-in functions have no signature.
        parameters = inspect.signature(lambda x: None).parameters
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if set(parameters) == {"intermediate_result"}:
        return lambda point, iterate: callback(
            intermediate_result=_state(point, iterate, is_strict)
        )
    if len(required) == 2:
        return lambda point, iterate: callback(iterate.x.copy(), _state(point, iterate, is_strict))
    return lambda point, iterate: callback(iterate.x if is_scipys else _as_array(iterate))
