"""PyTorch's wrappers around `step`, which cost more than a small step and are seldom needed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from downslope.torch._peers import pytorch

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def untraced_caller() -> Callable[..., Any]:
    """caller(function, *args) hides that call from torch.compile.

    Making it imports the compiler, as building any optimizer does, so it waits until then.
    """
    return cast(Callable[..., Any], torch.compiler.disable(_call))  # type: ignore[no-untyped-call]


def wrapped_when_needed(step: _Step) -> _Step:
    """Run hooks, tell the profiler and hide from torch.compile, but only if there are any."""

    @functools.wraps(step)
    def hidden(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._internals.call_untraced(step, self, *args, **kwargs)

    with_hooks = pytorch.with_step_hooks(hidden)

    @functools.wraps(step)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        # PyTorch has wrapped a subclass's own step.
        if pytorch.needs_step_hooks(self) and type(self).step is dispatch:
            return with_hooks(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return self._internals.call_untraced(step, self, *args, **kwargs)
        return step(self, *args, **kwargs)

    pytorch.mark_as_hooked(dispatch)
    return cast(_Step, dispatch)
