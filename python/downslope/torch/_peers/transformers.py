"""The private methods of Hugging Face's `Trainer` that ours replaces, and finding a running one."""

from typing import Any

from downslope.torch._peers.lookup import required, running_instance


def running_trainer() -> Any:
    return running_instance("transformers", "Trainer")


class PrivateOverrides:
    """It comes before `transformers.Trainer` among the bases, and calls methods of our own names.

    An override whose original has been renamed would never run, and nothing would say so.
    """

    def _check_overrides(self) -> None:
        bases = type(self).__mro__
        theirs = next(base for base in bases if base.__module__.startswith("transformers."))
        for name in _OVERRIDDEN:
            required("transformers", theirs, name)

    def _optimizer_measures_norm(self) -> bool:
        raise NotImplementedError

    def _after_saving_optimizer(self, folder: str) -> None:
        raise NotImplementedError

    def _after_loading_optimizer(self, folder: str) -> None:
        raise NotImplementedError

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        if self._optimizer_measures_norm():
            return None
        return super()._clip_grad_norm(*args, **kwargs)  # type: ignore[misc]

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        if self._optimizer_measures_norm():
            return None
        return super()._get_grad_norm(*args, **kwargs)  # type: ignore[misc]

    # The public `on_save` would come after the checkpoint counts as complete.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        self._after_saving_optimizer(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint is not None:
            self._after_loading_optimizer(checkpoint)


_OVERRIDDEN = (
    "_clip_grad_norm",
    "_get_grad_norm",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
