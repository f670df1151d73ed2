"""A few numbers for each iteration of a run."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from downslope._engine.checks import Array
from downslope._engine.extras import needs_extra
from downslope._engine.pickling import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_PLOTTED = ("time", "nfev")
_MOST_WAITING = 256  # Rows are moved into the arrays in batches, which is several times faster.
_LOG_RANGE = 30  # Values that span this factor are unreadable on a linear axis.

# Copying a column of up to this many rows takes a microsecond or two. Longer ones are copied only
# so often, since reading the last entry in every step would take quadratic time.
_SHORT_COLUMN, _MOST_LONG_COPIES = 4096, 100


class History(Stored, Mapping[str, Array]):
    """Arrays of one length, by name: `history["fun"]`, or `history.fun`. NaN marks a gap.

    Each is a copy. Once a history of more than 4,096 rows has been read 100 times, it gives
    read-only views instead, so that reading it in every step stays cheap.

    Examples:
        >>> monitor = ds.Monitor()
        >>> _ = monitor.update(2.0), monitor.update(1.0, accuracy=0.9)
        >>> monitor.history.fun, monitor.history["accuracy"]
        (array([2., 1.]), array([nan, 0.9]))
    """

    def __init__(self) -> None:
        self._stored: dict[str, Array] = {}  # With room for later rows.
        self._waiting: list[Mapping[str, float]] = []
        self._stored_rows = self._long_copies = 0

    @property
    def _rows(self) -> int:
        return self._stored_rows + len(self._waiting)

    def _append(self, row: Mapping[str, float]) -> None:
        self._waiting.append(row)
        if len(self._waiting) >= _MOST_WAITING:
            self._store()

    def _store(self) -> None:
        rows, columns, at = self._waiting, self._stored, self._stored_rows
        end = at + len(rows)
        for name in {name: None for row in rows for name in row if name not in columns}:
            columns[name] = np.full(at, math.nan)
        for name, column in columns.items():
            if len(column) < end:
                column = columns[name] = np.concatenate([column[:at], np.empty(end)])
            column[at:end] = [row.get(name, math.nan) for row in rows]
        self._stored_rows, self._waiting = end, []  # Last, so that Ctrl-C loses nothing.

    @property
    def _columns(self) -> dict[str, Array]:
        if self._waiting:
            self._store()
        return self._stored

    def _to_data(self) -> dict[str, Any]:
        return {"columns": {name: column[: self._rows] for name, column in self._columns.items()}}

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        History.__init__(self)
        columns, rows = (
            (data["_columns"], data["_rows"]) if version == 1 else (data["columns"], None)
        )
        self._stored = {name: np.array(column[:rows]) for name, column in columns.items()}
        self._stored_rows = max(map(len, self._stored.values()), default=0)

    def __getitem__(self, name: str) -> Array:
        column = self._columns[name][: self._rows]
        self._long_copies += self._rows > _SHORT_COLUMN
        if self._long_copies <= _MOST_LONG_COPIES:
            return column.copy()
        column.flags.writeable = False
        return column

    def __getattr__(self, name: str) -> Array:
        if "_stored" not in vars(self) or name not in self._columns:
            raise AttributeError(f"the history has no {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"History({self._rows} rows of {', '.join(self)})"

    def plot(self, *names: str, against: str | None = None) -> "Figure":
        """Draw one panel for each column, and return the matplotlib figure.

        Args:
            *names: The columns to draw. By default, all but "time" and "nfev".
            against: The column for the horizontal axis, or None for the row number.
        """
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
            if (
                positive.size
                and not (values < 0).any()
                and positive.max() > _LOG_RANGE * positive.min()
            ):
                axes.set_yscale("log", nonpositive="mask")
            axes.set_ylabel(name, parse_math=False)
            axes.grid(alpha=0.3)
        panels[-1, 0].set_xlabel(against or "iteration", parse_math=False)
        figure.tight_layout()
        return figure
