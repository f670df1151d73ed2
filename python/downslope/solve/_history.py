"""A few numbers for each iteration of a run."""

import array
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from downslope._checks import Array
from downslope._extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_PLOTTED = ("time", "nfev")


class History(Mapping[str, Array]):
    """Arrays of one length, by name: `history["fun"]`, or `history.fun`. NaN marks a gap."""

    def __init__(self) -> None:
        self._columns: dict[str, array.array[float]] = {}
        self._rows = 0

    def _append(self, row: Mapping[str, float]) -> None:
        for name in row:
            if name not in self._columns:
                self._columns[name] = array.array("d", [math.nan]) * self._rows
        for name, column in self._columns.items():
            del column[self._rows :]  # What is left of a row that Ctrl-C cut short.
            column.append(row.get(name, math.nan))
        self._rows += 1

    def __getitem__(self, name: str) -> Array:
        return np.array(self._columns[name][: self._rows])

    def __getattr__(self, name: str) -> Array:
        if name not in vars(self).get("_columns", ()):
            raise AttributeError(f"the history has no {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"History({self._rows} rows of {', '.join(self)})"

    def plot(self, *names: str, against: str | None = None) -> "Figure":
        """Draw one panel for each name, against the row number or a column such as "time"."""
        with needs_extra("plot"):
            from matplotlib import pyplot

        names = names or tuple(name for name in self if name not in _NOT_PLOTTED)
        if not names:
            raise ValueError("the history is empty")
        columns = [self[name] for name in names]
        x = self[against] if against else np.arange(self._rows)
        figure, panels = pyplot.subplots(
            len(names), sharex=True, squeeze=False, figsize=(6, 0.8 + 1.6 * len(names))
        )
        for axes, name, values in zip(panels[:, 0], names, columns, strict=True):
            axes.plot(x, values)
            positive = values[values > 0]
            if positive.size and not (values < 0).any() and positive.max() > 30 * positive.min():
                axes.set_yscale("log", nonpositive="mask")
            axes.set_ylabel(name, parse_math=False)
            axes.grid(alpha=0.3)
        panels[-1, 0].set_xlabel(against or "iteration", parse_math=False)
        figure.tight_layout()
        return figure
