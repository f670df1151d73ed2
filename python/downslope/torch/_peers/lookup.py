"""Finding another library's names, and its objects on the call stack."""

import sys
from collections.abc import Iterator
from typing import Any


def required(package: str, owner: Any, *names: str) -> Any:
    """The attribute of one of the package's objects. Several names are those of its releases."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    version = getattr(sys.modules.get(package), "__version__", "")
    raise RuntimeError(
        f"downslope needs {getattr(owner, '__name__', type(owner).__name__)}.{names[0]} here, "
        f"which {package} {version} does not have; upgrade downslope, or install another release "
        f"of {package}"
    )


def running_in(package: str) -> Iterator[Any]:
    """The `self` of each running method of this package, the innermost first.

    Wrappers and trainers tell an optimizer nothing of themselves, so only the call stack can.
    """
    frame: Any = sys._getframe(1)  # Not this frame, which would then hold itself and its callers.
    while frame:
        module = frame.f_globals.get("__name__")
        is_theirs = isinstance(module, str) and module.partition(".")[0] == package
        if is_theirs and "self" in frame.f_code.co_varnames and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def running_instance(module: str, name: str) -> Any:
    """The innermost instance of the public class `module.name` with a method running, or None."""
    package = module.partition(".")[0]
    if module not in sys.modules:
        return None
    for caller in running_in(package):
        if isinstance(caller, required(package, sys.modules[module], name)):
            return caller
    return None
