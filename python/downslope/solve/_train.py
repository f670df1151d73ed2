"""The shuffled minibatch loop."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from downslope._engine.checks import Array, integer, scalar
from downslope._engine.settings import Settings
from downslope.optimizers import Optimizer, Rows
from downslope.solve._tracking.monitor import Monitor, Stop, leaves, total_norm
from downslope.solve._tracking.result import INTERRUPTED, Result, Status, Verdict
from downslope.solve._tracking.stop import GradientNorm, ParameterChange, TimeLimit
from downslope.solve._tracking.watch import (
    Callback,
    Iterate,
    call_back,
    check_callback,
    progress_bar,
)

_T = TypeVar("_T")
BatchFunction = Callable[[Array], tuple[float, Any]]

# Minibatch noise does not raise the mean loss by this multiple of the first one.
_DIVERGED_RISE = 100
_DIVERGED = Verdict(
    Status.DIVERGED, "Training diverged. Lower the learning rate, or give the optimizer clip_norm."
)
_NON_FINITE = Verdict(
    Status.NON_FINITE, "The first batch's loss or gradient is NaN or infinite. Check the data."
)


def loss_and_gradients(batch_fn: BatchFunction, indices: Array) -> tuple[float, Any]:
    pair = batch_fn(indices)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("batch_fn must return a pair: (loss, gradients)")
    return scalar("the loss of a batch", pair[0]), pair[1]


class _Alone:
    """What `DataParallel` does across ranks, for one process.

    There, a rank whose own work fails must still meet the others in their next collective. So
    `_attempt` keeps the error and returns the fallback, and that collective raises on all ranks.
    """

    _least_samples = 1

    def _training(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _attempt(self, fallback: _T, work: Callable[..., _T], *args: Any) -> _T:
        return work(*args)

    def _exchange(self, loss: float, samples: float, grads: Any) -> tuple[float, float, Any]:
        return loss, samples, grads

    def _most(self, count: int, same: Mapping[str, Any]) -> int:
        return count

    def _agree(self, verdict: Verdict | None) -> Verdict | None:
        return verdict


def _decays_apart(settings: Settings) -> bool:
    return settings.kernel.decay != "coupled" and settings.kernel.values.weight_decay != 0


class _Epochs:
    def __init__(
        self, opt: Optimizer, team: _Alone, batch_fn: BatchFunction, monitor: Monitor
    ) -> None:
        self._team = team
        self._opt, self._batch_fn, self._monitor = opt, batch_fn, monitor
        self._skips = opt._keywords["on_nonfinite"] == "skip"
        self.calls, self.first_loss = 0, math.nan
        self._sums: list[Array] = []
        if monitor._has(GradientNorm):
            settings = [parameter.settings for parameter in opt._parameters]
            if any(s.project or s.group.l1 or _decays_apart(s) for s in settings):
                raise ValueError(
                    "with project, l1 or a decay as in AdamW, the gradient does not vanish at the "
                    "optimum; stop with ParameterChange or ObjectiveChange"
                )
            self._sums = [np.zeros(parameter.shape) for parameter in opt._parameters]

    def run(
        self, order: Array, size: int, batches: int, advance: Callable[..., None]
    ) -> dict[str, float] | Verdict:
        """One epoch. Returns its row of the history, unless it has to end early."""
        total, count, team = 0.0, 0.0, self._team
        for batch in range(batches):
            indices = order[batch * size : (batch + 1) * size]
            loss, grads = 0.0, None
            if len(indices):
                loss, grads = team._attempt(
                    (0.0, None), loss_and_gradients, self._batch_fn, indices
                )
            loss, samples, grads = team._exchange(loss, len(indices), grads)
            self.calls += 1
            if not team._attempt(math.isfinite(loss), self._step, loss, grads):
                if self._skips:
                    continue
                return _NON_FINITE if self.calls == 1 else _DIVERGED
            self.first_loss = loss if math.isnan(self.first_loss) else self.first_loss
            total, count = total + loss * samples, count + samples
            if self._sums:
                self._add(grads, samples)
            advance(loss=total / count)
            timed = batch + 1 < batches and self._monitor._has(TimeLimit)
            if timed and (late := team._agree(self._monitor._out_of_time())):
                return late
        self._opt.catch_up()
        row = {"fun": total / count if count else math.nan, "nfev": self.calls}
        if self._sums:
            row["grad_norm"] = self._mean_gradient_norm(count)
        return row

    def _step(self, loss: float, grads: Any) -> bool:
        if not math.isfinite(loss):
            return False
        try:
            self._opt.step(grads)
        except FloatingPointError:
            return False
        return not (self._skips and self._opt.last_step.skipped)

    def _add(self, grads: Any, weight: float) -> None:
        for total, gradient in zip(self._sums, self._opt._tree.leaves(grads), strict=True):
            if isinstance(gradient, Rows):
                np.add.at(total, np.asarray(gradient.indices), weight * np.asarray(gradient.values))
            elif gradient is not None:
                total += weight * np.asarray(gradient, np.float64)

    def _mean_gradient_norm(self, count: float) -> float:
        means = []
        for total, parameter in zip(self._sums, self._opt._parameters, strict=True):
            group = parameter.settings.group
            mean = total / max(count, 1) * (-1 if group.maximize else 1)
            means.append(mean + group.weight_decay * parameter.weights)
            total[...] = 0
        return total_norm(means)


def train(
    opt: Optimizer,
    batch_fn: BatchFunction,
    n_samples: int,
    *,
    batch_size: int = 32,
    epochs: int = 10,
    seed: int | np.random.Generator | None = 0,
    stop: Stop = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Step an optimizer through shuffled minibatches. The parameters change in place.

    The rules, the callback and the history work by epoch, on the mean loss and the mean gradient. A
    `TimeLimit` is checked after each batch.

    Args:
        opt: An optimizer, or a `DataParallel` around one.
        batch_fn: A function of the samples' indices that returns their mean loss and its gradients.
        n_samples: The number of samples. Each epoch sees each once, so its last batch may be
            smaller.
        batch_size: The samples in each step.
        epochs: The most passes over the samples.
        seed: The seed of the shuffles. To resume a run exactly, keep one `numpy.random.Generator`.
        stop: Rules from `ds.stop`.
        callback: Called with an `Iterate` after each epoch. It ends the run by returning True.
        progress: Whether to show a progress bar.

    Examples:
        >>> targets, w = np.arange(10.0), np.zeros(1)
        >>> def batch_fn(rows):
        ...     errors = w - targets[rows]
        ...     return np.mean(errors**2) / 2, errors.mean(keepdims=True)
        >>> ds.train(ds.SGD(w, lr=0.5), batch_fn, 10, epochs=20).x.round(3)
        array([4.5])
    """
    team: Any = opt if hasattr(opt, "_exchange") else _Alone()
    if not isinstance(opt := getattr(team, "_opt", opt), Optimizer):
        raise TypeError(f"opt must be an optimizer such as ds.Adam(params), not {opt!r}")
    params, nit, loss, verdict = opt.params, 0, math.nan, None

    def prepare() -> tuple[int, dict[str, Any], Any]:
        if not callable(batch_fn):
            raise TypeError(f"batch_fn must be a function, not {batch_fn!r}")
        rows = integer("n_samples", n_samples, at_least=team._least_samples)
        size, monitor = integer("batch_size", batch_size, at_least=1), Monitor(stop)
        check_callback(callback)
        if monitor._has(ParameterChange):
            monitor._measure_step(params, {})
        same = {"epochs": integer("epochs", epochs), "use of TimeLimit": monitor._has(TimeLimit)}
        loop = _Epochs(opt, team, batch_fn, monitor)
        return -(-rows // size), same, (rows, size, np.random.default_rng(seed), monitor, loop)

    own_batches, same, prepared = team._attempt((0, {}, None), prepare)
    if (batches := team._most(own_batches, same)) == 0:
        raise ValueError("n_samples is 0 on every rank")
    (n_samples, batch_size, rng, monitor, loop), epochs = prepared, same["epochs"]

    def judge(row: dict[str, float]) -> Verdict | None:
        if monitor._has(ParameterChange):
            monitor._measure_step(params, row)
        verdict = monitor._record(row, params)
        iterate = Iterate(params, loss, nit, loop.calls, row.get("grad_norm"))
        return (call_back(callback, iterate) if callback else None) or verdict

    with progress_bar(progress, epochs * batches, "batch") as advance, team._training():
        try:
            while nit < epochs and verdict is None:
                row = loop.run(rng.permutation(n_samples), batch_size, batches, advance)
                if isinstance(row, Verdict):
                    verdict = team._agree(row)
                    break
                nit, loss = nit + 1, row["fun"]
                verdict = team._agree(team._attempt(None, judge, row))
        except KeyboardInterrupt:
            verdict = INTERRUPTED

    opt.catch_up()
    if monitor._best_x is not None:
        monitor.restore_best(params)
        loss = monitor._best_fun
    if verdict is None or verdict.success:
        rise = (loss - loop.first_loss) * (-1 if opt._keywords["maximize"] else 1)
        finite = all(np.isfinite(array).all() for array in leaves("params", params))
        if not finite or rise > _DIVERGED_RISE * max(abs(loop.first_loss), 1):
            verdict = _DIVERGED
    if verdict is None and monitor._has_goal():
        verdict = Verdict(Status.MAX_ITER, f"No rule was met in {epochs} epochs. Train for longer.")
    verdict = verdict or Verdict(Status.COMPLETED, f"All {epochs} epochs ran.")
    outcome = verdict.success, verdict.status, verdict.message
    return Result(params, loss, None, nit, loop.calls, loop.calls, *outcome, monitor.history)
