"""All that outlives one descent: the count, the history, and the point to return."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from downslope.solve._problem.objective import Objective
from downslope.solve._problem.point import Point
from downslope.solve._tracking.monitor import Monitor
from downslope.solve._tracking.result import Status, Verdict
from downslope.solve._tracking.watch import Iterate, call_back

Watcher: TypeAlias = Callable[[Point, Iterate], object]
_BATCH_COLUMNS = ("fun", "grad_norm", "step_norm", "nfev", "time", "violation")


@dataclass
class Run:
    objective: Objective
    monitor: Monitor
    max_iter: int
    callback: Watcher | None = None
    advance_bar: Callable[..., None] | None = None
    nit: int = 0
    point: Point | None = field(default=None, repr=False)

    def observe(self, point: Point) -> Verdict | None:
        return self.report(point, point.figures(), point.is_feasible)

    def observe_start(self, point: Point) -> Verdict | None:
        """A further start has made no step, so no rule on the size of a step may judge it."""
        return self.report(point, point.figures(), point.is_feasible and self.point is None)

    def report(self, point: Point, row: dict[str, float], is_feasible: bool) -> Verdict | None:
        """Record an iterate. Returns a verdict if a rule or the callback ends the run."""
        before, self.point = self.point, point
        if before is not None:
            self.nit += 1
            row["step_norm"] = point.distance_from(before)
            if self.advance_bar:
                self.advance_bar(fun=row["fun"], grad_norm=row["grad_norm"])
        x = self.objective.shaped(point.x) if self.monitor._early else None
        row["nfev"] = nfev = self.objective.nfev
        verdict = self.monitor._record(row, x, admissible=is_feasible)
        if self.callback and before is not None:
            x = self.objective.shaped(point.x)
            iterate = Iterate(x, row["fun"], self.nit, nfev, row["grad_norm"])
            verdict = call_back(functools.partial(self.callback, point), iterate) or verdict
        return verdict

    def take_rows(self, rows: list[list[float]], last: Point, has_violations: bool) -> None:
        """Record the iterates of a batch, which has judged them."""
        names, history = _BATCH_COLUMNS[: None if has_violations else -1], self.monitor.history
        for row in rows:
            history._append(dict(zip(names, row, strict=False)))
        self.monitor._row, self.point = {"fun": rows[-1][0]}, last
        self.nit += len(rows)

    @contextlib.contextmanager
    def limited_to(self, max_iter: int) -> Iterator[None]:
        whole, self.max_iter = self.max_iter, min(self.max_iter, max_iter)
        try:
            yield
        finally:
            self.max_iter = whole

    def exhausted(self) -> Verdict | None:
        if self.nit < self.max_iter:
            return None
        return Verdict(
            Status.MAX_ITER,
            f"The run reached max_iter={self.max_iter} without converging. Raise it, or continue "
            "from x; ds.diagnostics.condition_number shows whether rescaling would help.",
        )
