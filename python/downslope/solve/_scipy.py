"""Our methods as `method=` of `scipy.optimize.minimize`."""

import functools
from collections.abc import Callable
from typing import Any

from downslope._engine.checks import Array
from downslope.solve._dialect import method_name, run_request
from downslope.solve._problem.arrays import Function
from downslope.solve._request import Request
from downslope.solve._tracking.result import Status

_ARGUMENTS = ("args", "jac", "hess", "hessp", "bounds", "constraints", "tol", "callback")
_KEYWORDS = (
    "lr",
    "line_search",
    "project",
    "l1",
    "stop",
    "max_iter",
    "max_evaluations",
    "x_scale",
    "progress",
    "workers",
)


class _Method:
    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self._name, self._keywords = name, keywords

    def __call__(self, fun: Function, x0: Array, args: object = (), **given: Any) -> Any:
        from scipy.optimize import OptimizeResult

        options = {**self._keywords, **self._keywords.get("options", {}), "args": args}
        options.update({key: value for key, value in given.items() if value is not None})
        options.pop("options", None)
        ours = {key: options.pop(key) for key in (*_ARGUMENTS, *_KEYWORDS) if key in options}
        request = Request(fun, x0, method=self._name, options=options, **ours)
        result = run_request(request, is_from_scipy=True)
        if result.status is Status.INTERRUPTED:
            raise KeyboardInterrupt  # SciPy's callers expect no result.
        fields = {key: value for key, value in result.items() if value is not None}
        return OptimizeResult(fields, status=0 if result.success else int(result.status))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(scipy_method, **self._keywords), (self._name,)


def scipy_method(name: str = "auto", **keywords: Any) -> Callable[..., Any]:
    """Make a `method=` for `scipy.optimize.minimize`, for code that calls SciPy on your behalf.

    Args:
        name: Any `method` of `minimize`.
        **keywords: Keywords of `minimize`, and the method's options. SciPy's `options` may hold
            them too.

    Examples:
        >>> from scipy import optimize
        >>> optimize.minimize(optimize.rosen, [0, 0], method=ds.scipy_method()).x.round(5)
        array([1., 1.])
    """
    method_name(name)
    return _Method(name, keywords)
