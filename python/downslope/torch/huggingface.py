"""Hugging Face's `Trainer`, with downslope's optimizer, clipping and averaging."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from downslope._engine.checks import flag
from downslope._engine.extras import needs_extra
from downslope.torch import _sharding
from downslope.torch._adam import AdamW
from downslope.torch._base import Fused
from downslope.torch._rules import SGD, Adagrad, RMSprop
from downslope.torch._schedule_free import ScheduleFreeAdamW

with needs_extra("huggingface"):
    import transformers

__all__ = ["Trainer"]

_INT8_ADAMW = "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"
_CLASSES: Mapping[str, type[Fused]] = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", *_INT8_ADAMW), AdamW),
    "sgd": SGD,
    "adagrad": Adagrad,
    "rmsprop": RMSprop,
}
_TRAINING_WEIGHTS = "training_weights.pt"


class Trainer(transformers.Trainer):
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
        super().__init__(*args, **kwargs)
        self._options = dict(optimizer_options or {})
        self._steps_in_backward = flag("step_in_backward", step_in_backward)
        self._holds_best_model = False
        if self._options and self.optimizer is not None:
            raise ValueError("optimizer_options cannot change the optimizer given in optimizers")
        if self._steps_in_backward and self.args.max_grad_norm:
            raise ValueError(
                "clipping by norm needs all gradients at once, and step_in_backward never has "
                "them; set max_grad_norm=0. The optimizer's clip_value works here"
            )

    def _class_and_keywords(self) -> tuple[Any, dict[str, Any]]:
        args = self.args
        if self.optimizer_cls_and_kwargs is not None:
            kind, keywords = self.optimizer_cls_and_kwargs
            return kind, {"lr": args.learning_rate, **keywords}
        if (name := getattr(args.optim, "value", args.optim)) not in _CLASSES:
            raise ValueError(
                f"downslope has no counterpart of optim={name!r}; use one of "
                f"{', '.join(_CLASSES)}, or give one of its classes in optimizer_cls_and_kwargs"
            )
        if _CLASSES[name] is not AdamW:
            return _CLASSES[name], self.get_optimizer_cls_and_kwargs(args)[1]
        betas, lean = (args.adam_beta1, args.adam_beta2), {"state_dtype": "int8"}
        keywords = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        return AdamW, keywords | (lean if name in _INT8_ADAMW else {})

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """Build the optimizer, with `Trainer`'s own parameter groups, unless there is one."""
        given = self.optimizer_cls_and_kwargs
        try:
            if self.optimizer is None:
                kind, keywords = self._class_and_keywords()
                self.optimizer_cls_and_kwargs = kind, keywords | self._options
            optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given
        if self._steps_in_backward:
            if (ours := self._ours()) is None:
                raise ValueError("step_in_backward needs an optimizer from downslope.torch")
            ours.step_in_backward(self.args.gradient_accumulation_steps)
        return optimizer

    def _ours(self) -> Fused | None:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
            optimizer = optimizer.optimizer  # type: ignore[union-attr]
        return optimizer if isinstance(optimizer, Fused) else None

    def _clipper(self) -> Fused | None:
        """Elsewhere than on the CPU, and under DeepSpeed or the first FSDP, `Trainer` clips."""
        ours = self._ours()
        if ours is None or self.args.device.type != "cpu" or self.is_deepspeed_enabled:
            return None
        if not hasattr(self, "_clips") or self._clips[0] is not ours:
            params = [param for group in ours.param_groups for param in group["params"]]
            self._clips: tuple[Fused, bool] = ours, _sharding.are_split_alike(params)
        return ours if self._clips[1] else None

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clipper() else super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """It runs before each step. A checkpoint may have brought another limit."""
        if (ours := self._clipper()) is None:
            return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]
        limits = ours.defaults.get("clip_norm"), self.args.max_grad_norm
        limit = min((limit for limit in limits if limit and limit > 0), default=None)
        for group in ours.param_groups:
            group["clip_norm"] = limit
        return None

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        if (ours := self._clipper()) is not None:
            grad_norm = ours.last_step.grad_norm
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)

    def _averager(self) -> Fused | None:
        ours = self._ours()
        if ours is None or self._holds_best_model:
            return None
        averages = any(group.get("average") is not None for group in ours.param_groups)
        return ours if averages or isinstance(ours, ScheduleFreeAdamW) else None

    @contextlib.contextmanager
    def _with_average(self, *, evaluating: bool) -> Iterator[None]:
        ours = self._averager()
        # To evaluate, `Trainer` itself calls `eval()` of an optimizer that has it.
        if ours is None or (evaluating and isinstance(ours, ScheduleFreeAdamW)):
            yield
            return
        with ours.use_averaged():
            yield

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `transformers.Trainer.train`. The model keeps its last weights, not the average."""
        self._holds_best_model = False
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """For `evaluate` and `predict`, which so see the average."""
        with self._with_average(evaluating=True):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Save the model, with the averaged weights if there are any."""
        with self._with_average(evaluating=False):
            super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._holds_best_model = True

    def _weights(self, folder: str) -> tuple[Path, list[torch.Tensor]]:
        """This rank's, and their file. Training goes on from them, and not from the average."""
        params = [p for group in self.optimizer.param_groups for p in group["params"]]  # type: ignore[union-attr]
        rank = f"rank{self.args.process_index}-" if self._is_sharded(params) else ""
        return Path(folder, rank + _TRAINING_WEIGHTS), [_sharding.local(p).detach() for p in params]

    def _is_sharded(self, params: list[torch.Tensor]) -> bool:
        return self.is_fsdp_enabled or any(map(_sharding.is_dtensor, params))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._averager() is not None:
            path, weights = self._weights(output_dir)
            if self.args.should_save or path.name != _TRAINING_WEIGHTS:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(weights, path)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        path, weights = self._weights(checkpoint)
        if path.exists():
            saved = torch.load(path, weights_only=True, mmap=True)
            for weight, values in zip(weights, saved, strict=True):
                weight.copy_(values)
