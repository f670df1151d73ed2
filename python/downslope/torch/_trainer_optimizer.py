"""The optimizer that Hugging Face's `TrainingArguments` ask for, as one of our classes.

The trainer's other bases build theirs first, since only they know its parameter groups. It has no
state yet, so ours can take its place.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from downslope.torch._adam import AdamW, Lion
from downslope.torch._base import Fused
from downslope.torch._rules import SGD, Adagrad, RMSprop
from downslope.torch._schedule_free import ScheduleFreeAdamW

Recipe: TypeAlias = tuple[Any, dict[str, Any]]  # A class, and its keywords.
# build(changes to the arguments, optimizer_cls_and_kwargs) gives the other bases' optimizer.
Build: TypeAlias = Callable[[Mapping[str, Any], Recipe | None], torch.optim.Optimizer]

_COUNTERPARTS: Mapping[type, type[Fused]] = {
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.RMSprop: RMSprop,
}
# These values of `optim` name our rules, in packages that need not be installed.
_OTHER_ADAMW = (
    "adamw_8bit",
    "adamw_bnb_8bit",
    "adamw_torch_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
)
_LION = "lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit"
_OWN_GROUPS = {"params", "model", "optimizer_dict"}  # Keywords that `Trainer` takes as the groups.


def create(
    build: Build, model: Any, args: Any, given: Recipe | None, options: Mapping[str, Any]
) -> torch.optim.Optimizer:
    """`given` is `optimizer_cls_and_kwargs`, and `options` are `optimizer_options`."""
    # `Trainer` gives its decay to the groups itself, and none to those of biases and norms.
    changes = {name: options[name] for name in options.keys() & {"weight_decay"}}
    if recipe := (given[0], {"lr": args.learning_rate, **given[1]}) if given else _recipe_for(args):
        kind, keywords = recipe[0], {**recipe[1], **options}
        changes["learning_rate"] = keywords["lr"]  # So that a rate of a group's own stands out.
        if (
            not (isinstance(kind, type) and issubclass(kind, Fused))
            or _OWN_GROUPS & keywords.keys()
        ):
            return build(changes, (kind, keywords))
        groups = _groups_of(build(changes | {"optim": "adamw_torch"}, None))
        return kind(kind._groups_for(model, groups), **keywords)
    theirs = build(changes | {"learning_rate": options.get("lr", args.learning_rate)}, None)
    if (ours := _COUNTERPARTS.get(type(theirs))) is not None:
        names = inspect.signature(ours).parameters.keys() & theirs.defaults.keys()
        return ours(
            _groups_of(theirs), **{name: theirs.defaults[name] for name in names} | {**options}
        )
    if options.keys() - changes.keys():
        raise ValueError(
            f"optimizer_options are for downslope's optimizers, and none has the rule of "
            f"{type(theirs).__module__}.{type(theirs).__name__}; choose another optim, or give one "
            "of its classes in optimizer_cls_and_kwargs"
        )
    return theirs


def _recipe_for(args: Any) -> Recipe | None:
    """With the keywords that `Trainer` would give to the other package's class."""
    name = getattr(args.optim, "value", args.optim)
    keywords = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    keywords |= {"state_dtype": "int8"} if name.endswith("_8bit") else {}
    if name in _LION:
        return Lion, keywords
    keywords["eps"] = args.adam_epsilon
    if name == "schedule_free_adamw":
        pairs = (
            pair.split("=") for pair in (args.optim_args or "").replace(" ", "").split(",") if pair
        )
        more = {key: float(value) for key, value in pairs if key in ("r", "weight_lr_power")}
        return ScheduleFreeAdamW, keywords | more | {"warmup_steps": args.warmup_steps}
    return (AdamW, keywords) if name in _OTHER_ADAMW else None


def _groups_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Without what they only took from the defaults, which are then ours to give."""
    inherited = {k: v for k, v in optimizer.defaults.items() if k != "weight_decay"}
    return [
        {k: v for k, v in group.items() if k not in inherited or v != inherited[k]}
        for group in optimizer.param_groups
    ]
