"""Building the C++ plan that takes a step, and reading what it did."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from downslope import _core
from downslope._engine.gradients import convert
from downslope._engine.parameter import Parameter, allocate_state
from downslope._engine.pickling import Stored
from downslope._engine.settings import whole_step_options
from downslope._engine.state_files import StateFiles
from downslope._engine.transform_parts import Library
from downslope._engine.transforms import run_transforms


@dataclass(frozen=True)
class StepInfo(Stored):
    """What an optimizer's `last_step` says. A norm that was not measured is None.

    Args:
        grad_norm: The Euclidean norm of all gradients, before clipping.
        step_norm: That of the change in all weights.
        skipped: Whether `on_nonfinite="skip"` dropped the step.

    Examples:
        >>> opt = ds.SGD(np.zeros(2), lr=0.5, track=True)
        >>> opt.step([3, 4])
        >>> opt.last_step
        StepInfo(grad_norm=5.0, step_norm=2.5, skipped=False)
    """

    grad_norm: float | None
    """Of all gradients as given, before clipping. Needs `track`, `clip_norm` or `"skip"`."""
    step_norm: float | None
    """Of the change in all weights. Needs `track`."""
    skipped: bool
    """Whether the whole step was dropped because a gradient was not finite."""


def step_info(plan: _core.Plan) -> StepInfo:
    return StepInfo(plan.gradient_norm, plan.step_norm, plan.skipped)


def make_plan(
    parameters: Sequence[Parameter], keywords: Mapping[str, Any], totals: Any = None
) -> _core.Plan:
    """A plan with all of these parameters bound. `totals` is what their rule's entry made."""

    def read(index: int, gradient: object) -> Any:
        return convert(parameters[index], gradient, keep_dtype=True)

    plan = _core.Plan(len(parameters), read, *whole_step_options(keywords), None)
    transform = functools.partial(run_transforms, parameters.__getitem__, Library())
    plan.set_hooks(transform, totals and totals.take_totals)
    directory = keywords.get("state_dir")
    allocate_state(parameters, None if directory is None else StateFiles(directory))
    for index, parameter in enumerate(parameters):
        for state in parameter.kernel.states:
            parameter.start(state)
        plan.bind(index, parameter.slot(seed=index))
    plan.check_disjoint()
    return plan
