"""The part of `Fused` that saves and loads: state dicts and pickles."""

import functools
import weakref
from typing import Any, ClassVar

import torch

from downslope._engine import pickling, saved_state, storage
from downslope._engine.atomic import refuse_midway, run_to_the_end
from downslope._engine.state_files import StateFiles, still_usable
from downslope._engine.storage import Encoded
from downslope.torch import _namesakes, _saving
from downslope.torch._binding import Binding, Fills, Placement
from downslope.torch._groups import AVERAGE_STEP
from downslope.torch._state import take_master
from downslope.torch._stepping import Internals, Stepping


class Loading(Stepping):
    _marks: ClassVar[tuple[str, ...]]  # Keys of a group that every state dict of this class has.

    def state_dict(self) -> dict[str, Any]:
        """As torch.optim's. It leaves out `project` and `average`, which the constructor gives."""
        self._refuse_midway("save")
        self.catch_up()
        with self.register_state_dict_post_hook(lambda _, s: self._export(s), prepend=True):
            return super().state_dict()

    def _refuse_midway(self, action: str) -> None:
        with (internals := self._internals).lock:
            plan = internals.binding.plan if internals.binding else None
            refuse_midway(action, plan is not None and (plan.is_busy or plan.is_begun))

    def _unsaved_entries(self) -> dict[torch.Tensor, dict[str, Any]]:
        """Each parameter's state that `self.state` does not show."""
        tensors = binding.tensors() if (binding := self._internals.binding) else ()
        found = ((tensor.param, tensor.unsaved_entries()) for tensor in tensors)
        return {param: entries for param, entries in found if entries and self.state.get(param)}

    def _export(self, saved: dict[str, Any]) -> None:
        _saving.export(saved)
        unsaved = self._unsaved_entries()
        keys = (key for group in saved["param_groups"] for key in group["params"])
        for key, param in zip(keys, self._params(), strict=True):
            if param in unsaved:
                saved["state"][key].update(unsaved[param])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in this class's state, or its namesake's in torch.optim, after checking it.

        The state is converted to this optimizer's `state_dtype` and `master_weights`, if it was
        given any. The old state is let go before the new one takes memory.
        """
        internals = self._internals
        with internals.lock:  # It may abandon a step that a backward pass has begun.
            refuse_midway("load", internals.binding is not None and internals.binding.plan.is_busy)
        before: list[Any] = [self.state, self.param_groups, internals.binding]
        given: dict[Any, Any] = {}

        def withhold_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # PyTorch would copy it, and round it to each parameter's dtype.
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            others = dict(saved["state"])
            given.update({index: others.pop(key, None) for index, key in enumerate(keys)})
            return {**saved, "state": others}

        def finish(_: torch.optim.Optimizer) -> None:
            fills = self._prepare_loaded(before[1], given, _saving.addresses_in(before[0]))
            run_to_the_end([before.clear, internals.abandon_begun_step, *fills])

        with (
            internals.lock,
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except BaseException:
                if before:
                    self.state, self.param_groups, internals.binding = before
                raise

    def _prepare_loaded(
        self, old_groups: list[dict[str, Any]], given: dict[int, Any], own_memory: set[int]
    ) -> Fills:
        """torch.distributed.checkpoint loads into our own tensors, which then need no copy."""
        internals = self._internals
        for old, new in zip(old_groups, self.param_groups, strict=True):
            if not all(name in new for name in self._marks):
                raise ValueError(f"the state was not saved by a {type(self).__name__}")
            _saving.complete_group(old, new, self.defaults)
        params = self._params()
        self.state.update({p: dict(given[k]) for k, p in enumerate(params) if given[k]})
        self._check_saved_state()
        internals.binding = None
        # The model may be loaded before the optimizer, or after it.
        widenings = self._widenings()
        widenings.append(functools.partial(setattr, internals, "after_loading", widenings.copy()))
        if _namesakes.obstacle(self):
            _saving.move_to_parameters(self)
            return widenings
        for group in self.param_groups:
            if AVERAGE_STEP in group:  # A partial load leaves the count of a new optimizer.
                group[AVERAGE_STEP] = max(group[AVERAGE_STEP], self._most_steps_of_a_parameter())
        if internals.placement.files is not None:
            internals.placement.files.start_afresh()
        internals.binding = Binding(self.param_groups, self._choose_rule, internals.placement)
        return widenings + internals.binding.prepare(
            range(len(params)), self.state, own_memory=own_memory
        )

    def _check_saved_state(self) -> None:
        for group in self.param_groups:
            kernel = self._choose_rule(group).kernel(group, strict=False)
            for param in group["params"]:
                own, entries = kernel.for_shape(param.shape), self.state.get(param, {})
                # PyTorch's SGD may lack its buffer, which then starts with the next gradient.
                needed = {state.name for state in (*own.states, *own.scalars)} - {"momentum_buffer"}
                if any(Encoded.find(entries, name) for name in ("step", *needed)):
                    shape = tuple(param.shape)
                    saved_state.check_complete(f"a parameter of shape {shape}", entries, needed)

    def _widenings(self) -> Fills:
        """Move master weights into the parameters that are now wide enough to hold them."""
        fills: Fills = []
        for param in self._params():
            entries = self.state.get(param, {})
            master = storage.find_master(entries)
            if master is not None and param.dtype in (torch.float32, torch.float64):
                for name in storage.MASTER_NAMES:
                    entries.pop(name, None)
                fills.append(take_master(param, master))
        return fills

    def __getstate__(self) -> dict[str, Any]:
        process_group, _, files = self._internals.placement
        if process_group is not None:
            raise TypeError("an optimizer with a process_group cannot be pickled; use state_dict")
        self._refuse_midway("pickle or copy the optimizer")
        self.catch_up()
        attributes = super().__getstate__()
        if unsaved := self._unsaved_entries():
            attributes["state"] = state = attributes["state"].copy()
            state.update({param: state[param] | entries for param, entries in unsaved.items()})
        directory = {} if files is None else {"state_dir": str(files.directory)}
        return pickling.wrap(attributes | directory)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For pickles, and for `load_state_dict`. Both hold PyTorch's own attributes."""
        attributes = pickling.unwrap(state)[1]
        directory = still_usable(attributes.pop("state_dir", None))
        torch.optim.Optimizer.__setstate__(self, attributes)
        if not hasattr(self, "_internals"):
            files = None if directory is None else StateFiles(directory)
            self._internals = Internals(weakref.ref(self), Placement(files=files))
