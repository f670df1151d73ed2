"""What the five classes share: the step, the state in both directions, and averaging."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch

from downslope.optimizers._base import StepInfo
from downslope.optimizers._settings import Rule
from downslope.torch import _sharding
from downslope.torch._binding import DEFAULTS, Binding, BoundGroup
from downslope.torch._tensors import check_tensor

_OBJECTS = ("project", "average")  # Kept out of state_dict, so that weights_only=True loads it.
_NOT_SHARED = ("overrides", "lr_in_velocity")


class Optimizer(torch.optim.Optimizer):
    _binding: Binding | None = None
    _stepped: Set[torch.Tensor] = frozenset()
    _steps = 0
    _swapped = False
    _zero_group: Any = None

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are a subclass's own, as `locals()` gives them."""
        shared = arguments["shared"]
        for keyword in shared.keys() - (DEFAULTS.keys() - _NOT_SHARED):
            raise TypeError(f"{type(self).__name__} has no keyword {keyword!r}")
        left_out = ("self", "params", "shared", "__class__")
        defaults = {name: value for name, value in arguments.items() if name not in left_out}
        self._zero_group = _sharding.enclosing_zero_group()
        BoundGroup(defaults | shared, self._rule)
        super().__init__(arguments["params"], defaults | shared)

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            BoundGroup(param_group, self._rule)
            for index, param in enumerate(param_group["params"]):
                if param.requires_grad and not param.is_meta:
                    check_tensor(f"parameter {index} of group {len(self.param_groups) - 1}", param)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @torch._compile._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on every parameter that has a gradient."""
        if self._swapped:
            raise RuntimeError("cannot step inside use_averaged(): the parameters hold the average")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        binding = self._binding
        if binding is None or not binding.is_current(self):
            binding = self._bind()
        before = binding.plan.steps
        try:
            binding.step()
        finally:
            self._steps += binding.plan.steps - before
        return loss

    @torch.no_grad()
    def _bind(self, *, copy_state: bool = False) -> Binding:
        self._binding = binding = Binding(self, copy_state=copy_state)
        binding.is_current(self)
        return binding

    @property
    def last_step(self) -> StepInfo:
        """The `grad_norm`, `step_norm` and `skipped` of the last step."""
        if self._binding is None:
            return StepInfo(None, None, False)
        plan = self._binding.plan
        return StepInfo(plan.gradient_norm, plan.step_norm, plan.skipped)

    def _averages(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for group in self.param_groups:
            average = group.get("average")
            begun = average is not None and self._steps >= average._first_step()
            for param in group["params"]:
                yield param, self.state.get(param, {}).get("average", param) if begun else param

    @property
    def averaged(self) -> list[torch.Tensor]:
        """A copy of each parameter's average, in the order of the groups."""
        return [mean.detach().to(param.dtype, copy=True) for param, mean in self._averages()]

    @contextlib.contextmanager
    def use_averaged(self) -> Iterator[None]:
        """Put the averaged weights into the parameters for the length of a `with` block."""
        with contextlib.ExitStack() as restore:
            restore.callback(setattr, self, "_swapped", self._swapped)
            self._swapped = True
            for param, mean in self._averages():
                if mean is not param:
                    restore.callback(param.detach().copy_, param.detach().clone())
                    param.detach().copy_(mean)
            yield

    def state_dict(self) -> dict[str, Any]:
        """As torch.optim's. It leaves out `project` and `average`, which the constructor gives."""
        with self.register_state_dict_post_hook(_as_pytorch_keeps_it, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in this class's state, or its namesake's in torch.optim, after checking it."""
        before = dict(vars(self))
        given: dict[str, Any] = {}

        def finish(_: torch.optim.Optimizer) -> None:
            for old, new in zip(before["param_groups"], self.param_groups, strict=True):
                self._check_saved_group(old, new)
            # PyTorch has cast the state to each parameter's dtype, which may have rounded it.
            saved = (key for group in given["param_groups"] for key in group["params"])
            params = (param for group in self.param_groups for param in group["params"])
            for key, param in zip(saved, params, strict=True):
                if entries := given["state"].get(key):
                    self.state[param] = dict(entries)
            self._check_saved_state()
            self._bind(copy_state=True)

        with (
            self.register_load_state_dict_pre_hook(lambda _, state: given.update(state)),
            self.register_load_state_dict_post_hook(finish, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except BaseException:
                vars(self).update(before)
                raise

    def _check_saved_group(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        for name in ("betas", "alpha", "lr_decay", "dampening"):
            if (name in self.defaults) != (name in new):
                raise ValueError(f"the state was not saved by a {type(self).__name__}")
        for name in old.keys() & (DEFAULTS.keys() | self.defaults.keys()):
            new.setdefault(name, old[name])

    def _check_saved_state(self) -> None:
        for group in self.param_groups:
            needed = self._rule({**DEFAULTS, **group}).states.keys() - {"momentum_buffer"}
            for param in group["params"]:
                if (entries := self.state.get(param)) and (missing := needed - entries.keys()):
                    raise ValueError(f"the saved state lacks {', '.join(sorted(missing))}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._binding, self._stepped = None, frozenset()
        counts = (entries.get("step", 0) for entries in self.state.values())
        self._steps = int(max(map(float, counts), default=0))


def _as_pytorch_keeps_it(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        for name in _OBJECTS:
            group.pop(name, None)
    saved["state"] = {key: dict(entries) for key, entries in saved["state"].items()}
    for entries in saved["state"].values():
        if "step" in entries:
            steps = float(entries["step"])
            entries["step"] = torch.tensor(
                steps, dtype=torch.float32 if steps < 2**24 else torch.float64
            )
