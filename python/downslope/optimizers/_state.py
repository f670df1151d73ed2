"""An optimizer's state as plain data. docs/checkpoints.md describes the format."""

import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from downslope import _core
from downslope._engine import saved_state, storage
from downslope._engine.atomic import run_to_the_end
from downslope._engine.checks import FLOATS, Array, integer, number
from downslope._engine.parameter import FIRST_SCALAR, Parameter
from downslope._engine.rule_parts import Rule
from downslope._engine.settings import LearningRate
from downslope._engine.storage import Encoded
from downslope.optimizers._tree import Tree
from downslope.schedules import Plateau, Warmup

FORMAT = 3
_NARROW = storage.BFLOAT16, storage.SIGNED_CODE, storage.UNSIGNED_CODE


class _Stateful(Protocol):
    """The parts of an `Optimizer` that hold its state."""

    _rule: ClassVar[Rule]
    _keywords: dict[str, Any]
    _tree: Tree
    _parameters: list[Parameter]
    _plan: _core.Plan

    def _apply_rates(self) -> None: ...
    def _progress(self) -> Any: ...
    def _progress_restorer(self, saved: Any) -> Callable[[], None]: ...


def snapshot(optimizer: _Stateful, *, copy: bool, with_weights: bool = False) -> dict[str, Any]:
    keywords, records = optimizer._keywords, {}
    for key, parameter in zip(optimizer._tree.keys, optimizer._parameters, strict=True):
        average = parameter.settings.average
        arrays = {"weights": np.asarray(parameter.weights)} if with_weights else {}
        arrays |= parameter.state
        records[key] = {
            "step": int(parameter.clock[0]),
            "carry": float(parameter.clock[1]),
            "lr": _rate_progress(keywords["overrides"].get(key, {}).get("lr")),
            "averaging": average
            and {"kind": type(average).__name__, **dataclasses.asdict(average)},  # type: ignore[call-overload]
            "arrays": {name: a.copy("K") if copy else a for name, a in arrays.items()},
        }
        if names := [scalar.name for scalar in parameter.kernel.scalars]:
            values = parameter.clock[FIRST_SCALAR:].tolist()
            records[key]["scalars"] = dict(zip(names, values, strict=False))
    progress = optimizer._progress()
    held = {name for parameter in optimizer._parameters for name in parameter.state}
    has_codes = any(name.endswith(storage.CODES) for name in held)
    return {
        "format": max(
            optimizer._rule.format, 3 if has_codes else 1 + bool(held & storage.MASTER_NAMES)
        ),
        "optimizer": optimizer._rule.name,
        "steps": optimizer._plan.steps,
        "lr": _rate_progress(keywords["lr"]),
        "parameters": records,
        **({} if progress is None else {"progress": progress}),
    }


def restore(optimizer: _Stateful, saved: Mapping[str, Any], *, with_weights: bool) -> None:
    """Check all of `saved`, and only then copy it in. Ctrl-C waits for the last array."""
    expected = snapshot(optimizer, copy=False, with_weights=with_weights)
    keywords = optimizer._keywords
    with _malformed_as_value_error():
        check_compatible(saved, expected)
        steps = integer("the saved step count", saved["steps"])
        rates = [_rate_restorer(keywords, saved["lr"])]
        set_progress = optimizer._progress_restorer(saved.get("progress"))
        writes: list[Callable[[], None]] = []
        for key, parameter in zip(optimizer._tree.keys, optimizer._parameters, strict=True):
            record = saved["parameters"][key]
            clock = (
                integer("a saved step", record["step"]),
                number("a saved carry", record["carry"]),
                *(
                    number(f"a saved {s.name}", record["scalars"][s.name])
                    for s in parameter.kernel.scalars
                ),
            )
            writes.append(functools.partial(np.copyto, parameter.clock[: len(clock)], clock))
            sources = _by_state(record["arrays"])
            for name, target in _by_state(expected["parameters"][key]["arrays"]).items():
                writes.append(functools.partial(_copy, target, sources.get(name)))
            master = None if with_weights else storage.find_master(record["arrays"])
            if master is not None and parameter.weights.dtype in FLOATS:
                writes.append(_widening(parameter, master))
            if "lr" in (changes := keywords["overrides"].get(key, {})):
                rates.append(_rate_restorer(changes, record["lr"]))

    set_steps = functools.partial(setattr, optimizer._plan, "steps", steps)
    forget = optimizer._plan.forget_missed_steps
    run_to_the_end([forget, *writes, *rates, set_steps, set_progress, optimizer._apply_rates])


def _by_state(arrays: Mapping[str, Any]) -> dict[str, Encoded]:
    """Codes and their scales come together, under the name of the state that they hold."""
    names = (name.removesuffix(storage.CODES).removesuffix(storage.SCALES) for name in arrays)
    return {name: Encoded.find(arrays, name) or Encoded(None) for name in names}


def _copy(target: Encoded, source: Encoded | None) -> None:
    if source is None:
        target.values[...] = 0  # Master weights then start from the weights.
    elif hasattr(source.values, "copy_to"):  # A member of a file.
        source.values.copy_to(target, source.scales)
    elif source.values.dtype == target.values.dtype:
        target.assign(source)
    else:
        target.fill(source.slab)


@contextlib.contextmanager
def _malformed_as_value_error() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the saved state is damaged, or not downslope's: {error!r}") from error


def check_format(saved: Mapping[str, Any]) -> None:
    version = integer("the format version", saved["format"], at_least=1)
    if version > FORMAT:
        raise ValueError(
            f"the state was saved in format version {version}, which is newer than this release "
            f"reads ({FORMAT}); upgrade downslope"
        )


def check_compatible(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Of each entry of "arrays", this reads only the `shape` and the `dtype`."""
    check_format(saved)
    if saved["optimizer"] != expected["optimizer"]:
        raise ValueError(
            f"the state was saved by {saved['optimizer']}, "
            f"but this optimizer is {expected['optimizer']}"
        )
    if saved["parameters"].keys() != expected["parameters"].keys():
        raise ValueError(
            f"the state is for the parameters {reprlib.repr(list(saved['parameters']))}, "
            f"but this optimizer has {reprlib.repr(list(expected['parameters']))}"
        )
    for key, ours in expected["parameters"].items():
        theirs = saved["parameters"][key]
        if theirs["averaging"] != ours["averaging"]:
            raise ValueError(
                f"parameter {key!r} was saved with the average {theirs['averaging']}, "
                f"but this optimizer keeps {ours['averaging']}"
            )
        sources, targets = _by_state(theirs["arrays"]), _by_state(ours["arrays"])
        owner, needed = f"parameter {key!r}", targets.keys() - storage.MASTER_NAMES
        if (sources.keys() - storage.MASTER_NAMES) != needed:
            raise ValueError(
                f"{owner} was saved with the arrays {list(theirs['arrays'])}, but this "
                f"optimizer keeps {list(ours['arrays'])}; build it with the same options"
            )
        described = {
            name: saved_state.Described(a.shape, a.dtype.name)
            for name, a in theirs["arrays"].items()
        }
        saved_state.check_fits(owner, described, {n: t.values.shape for n, t in targets.items()})
        for name in filter(sources.__contains__, targets):
            _check_dtype(name, owner, sources[name], targets[name].values.dtype)


def _check_dtype(name: str, owner: str, source: Encoded, target: np.dtype[Any]) -> None:
    """Only a change of `state_dtype` is converted."""
    dtype = source.values.dtype.newbyteorder("=")
    converts = name not in ("weights", "average", *storage.MASTER_NAMES) and (
        dtype == storage.BFLOAT16
        or source.scales is not None
        or (dtype in FLOATS and target in _NARROW)
    )
    if not (converts or dtype == target) or (dtype.itemsize == 1 and source.scales is None):
        raise ValueError(
            f"{name} of {owner} was saved with dtype {dtype}, but this optimizer has {target}"
        )


def _widening(parameter: Parameter, master: Array) -> Callable[[], None]:
    """The action that completes a wide copy of 16-bit weights with their saved master."""
    kinds = [dtype for _, dtype in storage.MASTERS.values()]
    if master.shape != parameter.shape or master.dtype not in kinds:
        raise ValueError(f"the saved master weights do not fit {parameter.name}")
    values = saved_state.completed_by(master, np.asarray(parameter.weights))
    return lambda: None if values is None else parameter.assign(values)


def _plateau_in(lr: object) -> Plateau | None:
    while isinstance(lr, Warmup):
        lr = lr.schedule
    return lr if isinstance(lr, Plateau) else None


def _rate_progress(lr: LearningRate | None) -> float | dict[str, Any] | None:
    """A constant rate, the progress of a Plateau, or None for a plain function of t."""
    if plateau := _plateau_in(lr):
        return {
            "lr": plateau.lr,
            "best": plateau._best,
            "failures": plateau._failures,
            "resting": plateau._resting,
        }
    return None if callable(lr) else lr


def _rate_restorer(keywords: dict[str, Any], saved: Any) -> Callable[[], None]:
    """Check what `_rate_progress` saved, and return the function that applies it."""
    plateau = _plateau_in(keywords["lr"])
    if isinstance(saved, Mapping) and plateau:
        progress = {
            "lr": number("the saved lr", saved["lr"], at_least=0),
            "_best": None if saved["best"] is None else number("the saved best", saved["best"]),
            "_failures": integer("the saved failures", saved["failures"]),
            "_resting": integer("the saved cooldown", saved["resting"]),
        }
        return lambda: vars(plateau).update(progress)
    if saved is None or isinstance(saved, Mapping):
        return lambda: None
    rate = number("the saved lr", saved, at_least=0)
    return lambda: keywords.update(lr=rate)
