"""What all the classes share. Each base of `Fused` has one job, and this file builds one."""

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from downslope._engine.checks import number
from downslope._engine.state_files import StateFiles
from downslope.torch import _backward, _namesakes, _sharding
from downslope.torch._averaging import Averaging
from downslope.torch._backward import SteppingInBackward
from downslope.torch._binding import Placement
from downslope.torch._groups import AVERAGE_STEP, DEFAULTS, BoundGroup
from downslope.torch._loading import Loading
from downslope.torch._peers import pytorch
from downslope.torch._stepping import Internals


class Fused(Loading, Averaging, SteppingInBackward):
    """It comes before a namesake from torch.optim among the bases of a class, and replaces it."""

    _more_keywords: ClassVar[tuple[str, ...]] = ()  # Settings of the rule that PyTorch's lacks.

    def __init__(self, params: Any, own: dict[str, Any], shared: dict[str, Any]) -> None:
        directory, group = shared.pop("state_dir", None), shared.pop("process_group", None)
        for keyword in shared.keys() - DEFAULTS.keys() - {*self._more_keywords}:
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        groups = _sharding.check_process_group(group), _sharding.enclosing_zero_group()
        files = None if directory is None else StateFiles(directory)
        self._internals = Internals(weakref.ref(self), Placement(*groups, files))
        if namesake := _namesakes.namesake_of(type(self)):
            _namesakes.check_arguments(namesake, own)
        number("lr", own["lr"].item() if torch.is_tensor(own["lr"]) else own["lr"], at_least=0)
        BoundGroup(own | shared, self._choose_rule, strict=not namesake)
        torch.optim.Optimizer.__init__(self, params, own | shared)
        pytorch.check_optimizer(self)

    @classmethod
    def _groups_for(
        cls, model: torch.nn.Module, groups: Iterable[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """For a rule that treats the parts of a model differently."""
        return list(groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            BoundGroup(param_group, self._choose_rule)
            if param_group.get("state_dir") and self._internals.placement.files is None:
                raise ValueError("state_dir is for the whole optimizer, and not for one group")
            if reason := _namesakes.obstacle(self, param_group):
                _namesakes.check_can_defer(self, reason)
            if backward := self._internals.backward:
                _backward.check_groups([param_group])
                backward._attach(param_group["params"])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if param_group.get("average") is not None:
            param_group.setdefault(AVERAGE_STEP, 0)

    def _share_memory(self) -> None:
        with self._internals.lock:
            self.catch_up()
            self._internals.abandon_begun_step()
            trained = [index for index, param in enumerate(self._params()) if param.requires_grad]
            binding, self._internals.binding = self._current_binding()[0], None
            binding.bind(trained, self.state, all_=True)
            for tensor in binding.tensors():
                for entry in tensor.state.entries.values():
                    entry.share_memory_()
