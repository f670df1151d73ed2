"""An optimizer that averages its gradients over the ranks."""

import contextlib
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from downslope._engine.checks import Array, number
from downslope._engine.gradients import add_rows, convert
from downslope.distributed import _collectives
from downslope.optimizers import Optimizer, Rows
from downslope.solve import Verdict

_T = TypeVar("_T")

# Each rank sends the bits of a checksum of its rates. They agree if every sum is 0 or the size.
_CHECKSUM_BITS = np.arange(32)
# Weights that add up to something beyond this range could take the weighted gradients out of
# float32's. They are then divided by the largest, and sent again.
_LEAST_WEIGHT, _MOST_WEIGHT = 2.0**-20, 2.0**30


class DataParallel:
    """An optimizer whose `step` averages the gradients over the ranks, in one collective.

    It starts by copying rank 0's parameters and state to the others. All else is `opt`'s.

    Args:
        opt: This rank's optimizer. All ranks must build theirs with the same settings.
        comm: The communicator, or None for MPI.COMM_WORLD.

    Examples:
        >>> opt = ds.distributed.DataParallel(ds.SGD(np.zeros(2), lr=0.5))
        >>> opt.step([1, 2])
        >>> opt.params
        array([-0.5, -1. ])
    """

    def __init__(self, opt: Optimizer, comm: Any = None) -> None:
        comm = _collectives.communicator(comm)
        with _collectives.together(comm):
            if not isinstance(opt, Optimizer):
                raise TypeError(f"opt must be an optimizer such as ds.Adam(params), not {opt!r}")
            for parameter in filter(lambda p: p.is_complex, opt._parameters):
                raise TypeError(f"{parameter.name} is complex; give a real view of it")
        opt.catch_up()
        parameters = opt._parameters
        _collectives.require_same(comm, _facts(opt))
        for parameter in parameters:
            for array in (parameter.weights, parameter.clock, *parameter.state.values()):
                _collectives.broadcast(comm, array)

        # The buffer: errors, weight and loss; the checksum; who has a gradient and a dense one; and
        # the gradients.
        sizes = [3, len(_CHECKSUM_BITS), len(parameters), len(parameters)]
        ends = np.cumsum([*sizes, *(p.weights.size for p in parameters)])
        buffer = np.zeros(ends[-1], np.result_type(*{p.real for p in parameters}))
        head, checksum, given, dense, *flats = np.split(buffer, ends[:-1])
        views = [f.reshape(p.shape, order=p.order) for f, p in zip(flats, parameters, strict=True)]
        vars(self).update(
            _opt=opt,
            _comm=comm,
            _buffer=buffer,
            _head=head,
            _checksum=checksum,
            _given=given,
            _dense=dense,
            _gradients=buffer[sum(sizes) :],
            _views=views,
            _errors=[],  # This rank's, until the next collective.
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_opt":
            raise AttributeError(name)
        return getattr(self._opt, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._opt, name, value)

    def __repr__(self) -> str:
        return f"DataParallel({self._opt!r}, <{self._comm.size} ranks>)"

    def step(self, grads: Any, weight: float = 1.0) -> None:
        """Step on the mean of the ranks' gradients. None counts as zero, unless all ranks give it.

        If batches differ in size, give each rank's as its `weight`.
        """
        self._opt.step(self._exchange(0.0, weight, grads)[2])

    def _exchange(self, loss: float, weight: float, grads: Any) -> tuple[float, float, Any]:
        """The weighted mean of the losses, the sum of the weights, and the mean gradients."""
        self._attempt(None, self._pack_rates)
        total, loss_sum = self._add_up(loss, weight, grads)
        if np.any(self._checksum % self._comm.size):
            _collectives.check_same(self._comm.allgather(self._rates()))
        unit = 1.0
        if not _LEAST_WEIGHT <= total <= _MOST_WEIGHT:
            if (unit := max(self._gather(float(weight)))) == 0:
                raise ValueError("the weights of all ranks are zero")
            total, loss_sum = self._add_up(loss, float(weight) / unit, grads)
        self._gradients[...] /= total
        means: list[Array | Rows | None] = []
        for view, given, dense in zip(self._views, self._given, self._dense, strict=True):
            if given and not dense:
                rows = np.flatnonzero(view.any(axis=tuple(range(1, view.ndim))))
                means.append(Rows(rows, view[rows]))
            else:
                means.append(view if given else None)
        return loss_sum / total, total * unit, self._opt._tree.build(means)

    def _add_up(self, loss: float, weight: float, grads: Any) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            self._attempt(None, self._pack, loss, weight, grads)
        self._head[0] = bool(self._errors)
        _collectives.add_up(self._comm, self._buffer)
        errors, total, loss_sum = self._head.tolist()
        if errors:
            self._gather(None)
        return total, loss_sum

    def _rates(self) -> dict[str, Any]:
        rates = [settings.group.lr for settings, _ in self._opt._groups]
        return {"steps": self._opt.steps, "lr": rates[0] if len(rates) == 1 else rates}

    def _pack_rates(self) -> None:
        self._opt._set_rates()
        self._checksum[:] = zlib.crc32(repr(self._rates()).encode()) >> _CHECKSUM_BITS & 1

    def _pack(self, loss: float, weight: float, grads: Any) -> None:
        weight = number("weight", weight, at_least=0)
        self._head[1:] = weight, weight * loss
        leaves = self._opt._tree.leaves(grads) if weight else [None] * len(self._views)
        for k, (parameter, gradient) in enumerate(zip(self._opt._parameters, leaves, strict=True)):
            view, dense = self._views[k], gradient is not None and not isinstance(gradient, Rows)
            self._given[k], self._dense[k] = gradient is not None, dense
            if gradient is None:
                view[...] = 0
            elif isinstance(read := convert(parameter, gradient), tuple):
                view[...] = 0
                add_rows(parameter, view, read[0], weight * read[1])
            else:
                np.multiply(read, weight, out=view, dtype=view.dtype)

    def _gather(self, value: Any) -> list[Any]:
        error = self._errors[0] if self._errors else None
        self._errors.clear()
        return _collectives.gather_or_raise(self._comm, value, error)

    # `ds.train` keeps the ranks in step through the rest, and `_exchange`.

    _least_samples = 0

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """The first Ctrl-C waits for the next collective, which ends the run on all ranks."""
        usual = signal.default_int_handler
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def defer(*_: object) -> None:
            signal.signal(signal.SIGINT, usual)
            self._errors.append(KeyboardInterrupt())

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
            self._errors.clear()

    def _attempt(self, fallback: _T, work: Callable[..., _T], *args: Any) -> _T:
        try:
            return work(*args)
        except (Exception, KeyboardInterrupt) as error:
            self._errors.append(error)
            return fallback

    def _most(self, count: int, same: Mapping[str, Any]) -> int:
        counts, facts = zip(*self._gather((count, same)), strict=True)
        _collectives.check_same(list(facts))
        return int(max(counts))

    def _agree(self, verdict: Verdict | None) -> Verdict | None:
        return next(filter(None, self._gather(verdict)), None)


def _facts(opt: Optimizer) -> dict[str, Any]:
    """All that must be the same on every rank, apart from the rates, which each step compares."""
    facts = {
        "parameters": [(p.name, p.shape, str(p.weights.dtype), p.order) for p in opt._parameters],
        "rule": opt._rule.name,
        "steps": opt.steps,
    }
    overrides = opt._keywords["overrides"].items()
    keywords = opt._keywords | {"overrides": {key: own | {"lr": 0} for key, own in overrides}}
    del keywords["lr"], keywords["track"], keywords["state_dir"]
    return facts | {f"setting {name}": _collectives.describe(v) for name, v in keywords.items()}
