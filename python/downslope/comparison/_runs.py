"""Running the user's training, once for each candidate, rate, length and seed, with a log."""

import functools
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

Run: TypeAlias = dict[str, Any]
_KEY = "name", "rate", "steps", "seed"
_FIELDS = {
    "name": str,
    "rate": float | int,
    "steps": int,
    "seed": int,
    "loss": float | int | None,
    "seconds": float | int,
    "error": str | None,
}


class Runs:
    """`done` has each run that has been asked for, in that order."""

    def __init__(
        self,
        train: Callable[..., Any],
        candidates: Mapping[str, Callable[..., Any]],
        log: str | os.PathLike[str] | None,
        bar: Any,
    ) -> None:
        self._train, self._candidates, self._bar = train, candidates, bar
        self._log = None if log is None else Path(log)
        self._logged = {} if self._log is None else _read(self._log)
        self.done: dict[tuple[Any, ...], Run] = {}

    def get(self, name: str, rate: float, steps: int, seed: int) -> Run:
        key = name, rate, steps, seed
        if key not in self.done:
            self._bar.set_description(f"{name}, lr={rate:g}, {steps:,} steps")
            self.done[key] = self._logged.get(key) or self._take(*key)
            self._bar.update()
        return self.done[key]

    def loss(self, name: str, rate: float, steps: int, seed: int = 0) -> float:
        """Infinite for a run that failed."""
        loss = self.get(name, rate, steps, seed)["loss"]
        return math.inf if loss is None else float(loss)

    def _take(self, name: str, rate: float, steps: int, seed: int) -> Run:
        make = functools.partial(self._candidates[name], lr=rate)
        loss, error, start = None, None, time.perf_counter()
        try:
            result = self._train(make, steps, seed)
        except Exception as raised:
            result, error = math.nan, f"{type(raised).__name__}: {raised}"
        seconds = time.perf_counter() - start
        if math.isfinite(value := _as_loss(result)):
            loss = value
        elif error is None:
            error = f"it diverged, to a loss of {value}"
        run = dict(zip(_FIELDS, (name, rate, steps, seed, loss, seconds, error), strict=True))
        if self._log is not None:
            with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(json.dumps(run, ensure_ascii=False) + "\n")
        return run


def _as_loss(result: Any) -> float:
    try:
        return float(result.item() if hasattr(result, "item") else result)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"run must return the loss as one number, not {result!r}") from None


def _read(log: Path) -> dict[tuple[Any, ...], Run]:
    """The runs to resume from. It also shows that the log can be written, before any training."""
    with log.open("a+b") as file:
        file.seek(0)
        *lines, torn = file.read().split(b"\n")
        if torn and not torn.startswith(b'{"name": '[: len(torn)]):
            lines.append(torn)  # Which is then refused.
        runs = [_parse(log, number, line) for number, line in enumerate(lines, 1) if line.strip()]
        file.truncate(file.tell() - len(torn))  # A killed process left half a line.
    # If all of a candidate's runs failed, the fault was probably the program's, and may be mended.
    working = {run["name"] for run in runs if run["loss"] is not None}
    return {tuple(map(run.get, _KEY)): run for run in runs if run["name"] in working}


def _parse(log: Path, number: int, line: bytes) -> Run:
    try:
        run: Run = json.loads(line)
        if all(isinstance(run[name], kind) for name, kind in _FIELDS.items()):
            return run
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"line {number} of {log} is no run that compare wrote; give it another log")
