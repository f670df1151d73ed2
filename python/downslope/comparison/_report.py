"""What `compare` returns: plain rows, a table and a plot."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from downslope._engine.extras import needs_extra
from downslope._engine.pickling import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = (
    "rate",
    "loss",
    "loss_spread",
    "steps",
    "steps_rate",
    "seconds",
    "seconds_spread",
    "speedup",
    "error",
)


def empty_row(name: str) -> dict[str, Any]:
    return {"name": name, **dict.fromkeys(_COLUMNS)}


@dataclass(frozen=True, repr=False)
class Comparison(Stored):
    """The report of `compare`. Print it for a table. What is not known is None.

    Args:
        rows: A dict for each candidate. `name`, `rate` and `loss` give its best rate and its mean
            loss after the full number of steps. `steps` and `seconds` are what it needs for the
            first candidate's loss, at `steps_rate`, and `speedup` is the first one's time over
            that. `loss_spread` and `seconds_spread` are standard deviations. `error` says why it
            has no loss.
        runs: A dict for each run: `name`, `rate`, `steps`, `seed`, `loss`, `seconds` and `error`.
        steps: The full number of steps.
        interrupted: Whether a Ctrl-C ended the comparison.

    Examples:
        >>> def run(make, steps, seed):
        ...     make(w := np.ones(1)).step(w.copy())
        ...     return w[0] ** 2
        >>> report = ds.compare(run, {"SGD": ds.SGD}, 1, rates=[0.25, 0.5], progress=False)
        >>> report.rows[0]["rate"], [run["loss"] for run in report.runs]
        (0.5, [0.5625, 0.25])
    """

    rows: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    steps: int
    interrupted: bool = False

    def __repr__(self) -> str:
        first = self.rows[0]["name"]
        heading = "", "best rate", f"loss after {self.steps:,} steps", f"steps to {first}'s loss"
        table = [(*heading, "seconds", "speed-up"), *map(self._cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in table
        ]
        for row in self.rows:
            own = [run for run in self.runs if run["name"] == row["name"]]
            if errors := [run["error"] for run in own if run["error"]]:
                lines.append(
                    f"{row['name']}: {len(errors)} of {len(own)} runs failed; {errors[-1]}"
                )
        return "\n".join([*lines, *["It was interrupted."] * self.interrupted])

    def _cells(self, row: dict[str, Any]) -> tuple[str, ...]:
        def cell(name: str, form: str) -> str:
            spread = row.get(f"{name}_spread")
            text = "" if row[name] is None else form.format(row[name])
            return text if spread is None else f"{text} ± {spread:.2g}"

        is_settled = None not in (row["loss"], self.rows[0]["loss"]) and not self.interrupted
        steps = cell("steps", "{:,}") or "not reached" * is_settled
        if row["steps_rate"] not in (None, row["rate"]):
            steps += f" at a rate of {row['steps_rate']:g}"
        tuned = cell("rate", "{:g}"), cell("loss", "{:.4g}")
        return row["name"], *tuned, steps, cell("seconds", "{:.3g}"), cell("speedup", "{:.2f}×")

    def plot(self) -> "Figure":
        """Draw the loss against the rate and against the time, and return the matplotlib figure.

        Each point is a whole run. The dashed line is the first candidate's loss.
        """
        with needs_extra("plot"):
            from matplotlib import pyplot

        figure, (by_rate, by_time) = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
        lines = []
        for index, row in enumerate(self.rows):
            own = [run for run in self.runs if run["name"] == row["name"] and not run["error"]]
            style: dict[str, Any] = {"marker": "o", "markersize": 4, "color": f"C{index}"}
            full = [run for run in own if run["steps"] == self.steps]
            lines += by_rate.plot(*_means(full, "rate", "rate"), **style)
            timed = [run for run in own if run["rate"] == (row["steps_rate"] or row["rate"])]
            by_time.plot(*_means(timed, "steps", "seconds"), **style)
        for axes in (by_rate, by_time):
            if (target := self.rows[0]["loss"]) is not None:
                axes.axhline(target, color="gray", linestyle="--", linewidth=1)
            axes.grid(alpha=0.3)
        by_rate.set(xlabel="rate", ylabel="held-out loss", title=f"After {self.steps:,} steps")
        if any(not run["error"] for run in self.runs):
            by_rate.set_xscale("log")
        by_time.set(xlabel="seconds", title="At the best rate", xlim=(0, None))
        for text in by_time.legend(lines, [f" {row['name']}" for row in self.rows]).get_texts():
            text.set(text=text.get_text()[1:], parse_math=False)  # Names such as "_a" and "$b$".
        return figure


def _means(runs: list[dict[str, Any]], key: str, x: str) -> tuple[list[float], list[float]]:
    """The mean of `x` and of the loss, for each value of `key`."""
    groups = [
        [run for run in runs if run[key] == value] for value in sorted({r[key] for r in runs})
    ]
    xs, losses = ([statistics.fmean(run[n] for run in own) for own in groups] for n in (x, "loss"))
    return xs, losses
