"""PyTorch's wrappers around `step`, which cost more than a small step and are seldom needed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler
from torch.optim import optimizer as _global

_Step = TypeVar("_Step", bound=Callable[..., Any])


def wrapped_when_needed(step: _Step) -> _Step:
    """Run hooks, tell the profiler and hide from torch.compile, but only if there are any."""
    hidden = torch._compile._disable_dynamo(step)
    with_hooks = torch.optim.Optimizer.profile_hook_step(hidden)

    @functools.wraps(step)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global._global_optimizer_pre_hooks
            or _global._global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        ) and type(self).step is dispatch:  # PyTorch has wrapped a subclass's own step.
            return with_hooks(self, *args, **kwargs)
        return (hidden if torch.compiler.is_compiling() else step)(self, *args, **kwargs)

    dispatch.hooked = True  # type: ignore[attr-defined]
    return cast(_Step, dispatch)
