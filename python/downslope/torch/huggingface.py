"""Hugging Face's `Trainer`, with downslope's optimizer, clipping and averaging."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from downslope._engine.atomic import run_to_the_end
from downslope._engine.checks import flag
from downslope._engine.extras import needs_extra
from downslope.torch import _namesakes, _sharding, _trainer_optimizer
from downslope.torch._averaging import lend
from downslope.torch._base import Fused
from downslope.torch._peers.pytorch import is_dtensor, local
from downslope.torch._peers.transformers import PrivateOverrides
from downslope.torch._schedule_free import ScheduleFreeAdamW

with needs_extra("huggingface"):
    import transformers

__all__ = ["Trainer"]

_TRAINING_WEIGHTS = "training_weights.pt"


class _Events(transformers.TrainerCallback):
    """Passes them on to the trainer, for the length of its `train`."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._configure_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer._end_training()


def _set_norm_keywords(optimizer: Fused, clip_norm: float | None, track: bool) -> None:
    for group in optimizer.param_groups:
        group.update(clip_norm=clip_norm, track=track)


class Trainer(PrivateOverrides, transformers.Trainer):
    """`transformers.Trainer`, with its arguments and two more.

    It builds downslope's optimizer from the `TrainingArguments`, and has it clip to `max_grad_norm`
    in the step. If the optimizer keeps an average, that is what is evaluated and saved.

    Args:
        optimizer_options: Keywords for the optimizer, such as `{"state_dtype": "int8"}`.
        step_in_backward: Free each gradient as soon as it is complete. It needs `max_grad_norm=0`.

    Examples:
        >>> import tempfile, transformers
        >>> from downslope.torch.huggingface import Trainer
        >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
        >>> model = torch.nn.Linear(2, 1)
        >>> trainer = Trainer(model, args, optimizer_options={"state_dtype": "int8"})
        >>> trainer.create_optimizer().defaults["state_dtype"]
        'int8'
    """

    def __init__(
        self,
        *args: Any,
        optimizer_options: Mapping[str, Any] | None = None,
        step_in_backward: bool = False,
        **kwargs: Any,
    ) -> None:
        self._check_overrides()
        super().__init__(*args, **kwargs)
        self._options = dict(optimizer_options or {})
        self._steps_in_backward = flag("step_in_backward", step_in_backward)
        self._holds_best_model = self._measures_norm = False
        self._until_the_end: contextlib.ExitStack | None = None  # Of the training under way.
        if self._options and self.optimizer is not None:
            raise ValueError("optimizer_options cannot change the optimizer given in optimizers")
        if self._steps_in_backward and self.args.max_grad_norm:
            raise ValueError(
                "clipping by norm needs all gradients at once, and step_in_backward never has "
                "them; set max_grad_norm=0. The optimizer's clip_value works here"
            )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Build the optimizer, unless there is one. It has the groups that it would have had."""
        inherited = super().create_optimizer

        def build(changes: Mapping[str, Any], given: Any) -> torch.optim.Optimizer:
            """What the other bases build from these arguments."""
            before = self.args, self.optimizer_cls_and_kwargs
            self.args, self.optimizer_cls_and_kwargs = copy.copy(self.args), given
            vars(self.args).update(changes)
            try:
                inherited(*args, **kwargs)
                return self.optimizer  # type: ignore[return-value]
            finally:
                (self.args, self.optimizer_cls_and_kwargs), self.optimizer = before, None

        if self.optimizer is None:
            given = self.optimizer_cls_and_kwargs
            self.optimizer = _trainer_optimizer.create(
                build, self.model, self.args, given, self._options
            )
        else:
            inherited(*args, **kwargs)
        if self._steps_in_backward and self._ours() is None:
            raise ValueError("step_in_backward needs an optimizer from downslope.torch")
        return self.optimizer

    def _ours(self) -> Fused | None:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
            optimizer = optimizer.optimizer  # type: ignore[union-attr]
        return optimizer if isinstance(optimizer, Fused) else None

    def _has_the_models_norm(self, ours: Fused) -> bool:
        """Whether the optimizer's norm is the one that `Trainer` would take."""
        if self.args.device.type != "cpu" or self.is_deepspeed_enabled:
            return False
        held = [param for param in ours._params() if param.requires_grad]
        trained = (param for param in self.model.parameters() if param.requires_grad)  # type: ignore[union-attr]
        can_measure = not any(_namesakes.obstacle_in(param) for param in held)
        return (
            can_measure
            and {*map(id, held)} == {*map(id, trained)}
            and _sharding.are_split_alike(held)
        )

    def _configure_step(self) -> None:
        """The arguments decide about the norm, whatever a checkpoint has put into the groups."""
        if (ours := self._ours()) is None:
            return
        self._measures_norm = self._has_the_models_norm(ours)
        limits = ours.defaults.get("clip_norm"), self._measures_norm and self.args.max_grad_norm
        limit = min((limit for limit in limits if limit and limit > 0), default=None)
        track = bool(ours.defaults.get("track") or (self._measures_norm and limit is None))
        _set_norm_keywords(ours, limit, track)
        if self._until_the_end is None:
            self._until_the_end = stack = contextlib.ExitStack()
            own = ours.defaults.get("clip_norm"), ours.defaults.get("track", False)
            stack.callback(_set_norm_keywords, ours, *own)
            if self._steps_in_backward:
                stack.enter_context(ours.step_in_backward(self.args.gradient_accumulation_steps))

    def _end_training(self) -> None:
        self._undo_configuration()
        best = self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None
        self._holds_best_model = best
        if best and isinstance(ours := self._ours(), ScheduleFreeAdamW):
            for group in ours.param_groups:
                group["train_mode"] = False  # What was loaded is an average already.

    def _undo_configuration(self) -> None:
        stack, self._until_the_end, self._measures_norm = self._until_the_end, None, False
        if stack is not None:
            stack.close()

    def _optimizer_measures_norm(self) -> bool:
        return self._measures_norm or self._steps_in_backward

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """As `transformers.Trainer.log`. The optimizer knows the norm of the gradient."""
        ours = self._ours() if self._measures_norm and "loss" in logs else None
        if ours is not None and (norm := ours.last_step.grad_norm) is not None:
            logs = {"loss": logs["loss"], "grad_norm": norm, **logs}
        super().log(logs, *args, **kwargs)

    def _averager(self) -> Fused | None:
        ours = self._ours()
        if ours is None or self._holds_best_model:
            return None
        averages = any(group.get("average") is not None for group in ours.param_groups)
        return ours if averages or isinstance(ours, ScheduleFreeAdamW) else None

    @contextlib.contextmanager
    def _with_average(self, *, evaluating: bool) -> Iterator[None]:
        if (ours := self._averager()) is None:
            yield
            return
        casts = evaluating and (self.args.bf16_full_eval or self.args.fp16_full_eval)
        # To evaluate, `Trainer` itself calls `eval()` of an optimizer that has it.
        if evaluating and isinstance(ours, ScheduleFreeAdamW):
            ours.eval()  # Before any cast, which would cost the average its digits.
        # `use_averaged` takes back a cast of its own parameters, so the rest must follow.
        model: Any = self.model
        undo = [lend(param, param).undo for param in model.parameters() if casts]
        buffers = [(m, dict(m.named_buffers(recurse=False))) for m in model.modules() if casts]
        try:
            with ours.use_averaged():
                yield
        finally:
            run_to_the_end(undo)
            for module, own in buffers:
                for name, buffer in own.items():
                    setattr(module, name, buffer)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer.train`. The model keeps its last weights, not the average."""
        self._holds_best_model = False
        # It comes first, since other callbacks may evaluate or save at the end.
        self.callback_handler.callbacks.insert(0, events := _Events(self))
        try:
            return super().train(*args, **kwargs)
        finally:
            self.remove_callback(events)
            self._undo_configuration()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """For `evaluate` and `predict`, which so see the average."""
        with self._with_average(evaluating=True):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Save the model, with the averaged weights if there are any."""
        with self._with_average(evaluating=False):
            super().save_model(*args, **kwargs)

    def _weights(self, folder: str) -> tuple[Path, list[torch.Tensor]]:
        """This rank's, and their file. Training goes on from them, and not from the average."""
        params = [p for group in self.optimizer.param_groups for p in group["params"]]  # type: ignore[union-attr]
        rank = f"rank{self.args.process_index}-" if self._is_sharded(params) else ""
        return Path(folder, rank + _TRAINING_WEIGHTS), [local(p).detach() for p in params]

    def _is_sharded(self, params: list[torch.Tensor]) -> bool:
        return self.is_fsdp_enabled or any(map(is_dtensor, params))

    def _after_saving_optimizer(self, folder: str) -> None:
        if self._averager() is not None:
            path, weights = self._weights(folder)
            if self.args.should_save or path.name != _TRAINING_WEIGHTS:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(weights, path)

    def _after_loading_optimizer(self, folder: str) -> None:
        path, weights = self._weights(folder)
        if path.exists():
            saved = torch.load(path, weights_only=True, mmap=True)
            for weight, values in zip(weights, saved, strict=True):
                weight.copy_(values)
