"""Training on many machines, over MPI. Start the program with `mpiexec`.

Every rank must make the same calls in the same order. An error in one of them is raised on all
ranks. An exception that nothing catches, on any rank, prints its traceback and ends them all.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from downslope import _core
from downslope._checks import Array, number, real_array
from downslope._extras import needs_extra
from downslope.optimizers import Optimizer, Rows
from downslope.optimizers._gradients import convert
from downslope.solve._result import Verdict

with needs_extra("mpi"):
    from mpi4py import MPI, run

__all__ = ["DataParallel", "fit"]

_MOST_VALUES = 2**30  # In one collective, whose count is a C int.


def _end_all_ranks_on_a_crash() -> None:
    """Or else the others would wait for this one in their next collective."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__ or MPI.COMM_WORLD.size == 1:
        return

    def hook(*error: Any) -> None:
        previous(*error)
        sys.stderr.flush()
        run.set_abort_status(1)

    sys.excepthook = hook


def _communicator(comm: Any) -> Any:
    if not isinstance(comm, MPI.Intracomm | None):
        raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
    _end_all_ranks_on_a_crash()
    return MPI.COMM_WORLD if comm is None else comm


def _raise_together(comm: Any, error: Exception | None) -> None:
    """Raise each rank's own error, and on the other ranks one that repeats the first."""
    known = (ValueError, TypeError, IndexError, RuntimeError)
    kind = next((kind for kind in known if isinstance(error, kind)), RuntimeError)
    reports = comm.allgather(error and (kind, f"rank {comm.rank}: {type(error).__name__}: {error}"))
    if error:
        raise error
    for kind, message in filter(None, reports):
        raise kind(message)


@contextlib.contextmanager
def _together(comm: Any) -> Iterator[None]:
    """For local work, with no collective inside."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    _raise_together(comm, error)


def _require_same(comm: Any, facts: dict[str, Any]) -> None:
    facts = {**facts, "instruction set (see DOWNSLOPE_ISA)": _core.active_isa().name}
    first, *others = comm.allgather(facts)
    for (rank, other), name in itertools.product(enumerate(others, start=1), first):
        if other[name] != first[name]:
            raise ValueError(
                f"the ranks disagree on the {name}: "
                f"rank 0 has {first[name]}, and rank {rank} has {other[name]}"
            )


def _add_up(comm: Any, flat: Array) -> None:
    for start in range(0, flat.size, _MOST_VALUES):
        comm.Allreduce(MPI.IN_PLACE, flat[start : start + _MOST_VALUES])


class DataParallel:
    """An optimizer whose `step` averages the gradients over the ranks, in one collective.

    It starts by copying rank 0's parameters to the others. All else is the wrapped optimizer's.
    """

    def __init__(self, opt: Optimizer, comm: Any = None) -> None:
        comm = _communicator(comm)
        with _together(comm):
            if not isinstance(opt, Optimizer):
                raise TypeError(f"opt must be an optimizer such as ds.Adam(params), not {opt!r}")
        parameters = opt._parameters
        layouts = [(p.name, p.shape, str(p.real), p.order) for p in parameters]
        _require_same(comm, {"parameters": layouts, "rule": opt._algorithm, "steps": opt.steps})
        for parameter in parameters:
            flat = np.asarray(parameter.weights).reshape(-1, order=parameter.order)
            for start in range(0, flat.size, _MOST_VALUES):
                comm.Bcast(flat[start : start + _MOST_VALUES])

        # The buffer: errors, weight and loss; who has a gradient and a dense one; the gradients.
        sizes = [3, len(parameters), len(parameters), *(p.weights.size for p in parameters)]
        buffer = np.zeros(sum(sizes), np.result_type(*(p.real for p in parameters)))
        head, given, dense, *flats = np.split(buffer, np.cumsum(sizes)[:-1])
        views = [f.reshape(p.shape, order=p.order) for f, p in zip(flats, parameters, strict=True)]
        vars(self).update(
            _opt=opt,
            _comm=comm,
            _buffer=buffer,
            _head=head,
            _given=given,
            _dense=dense,
            _views=views,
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
        error = None
        try:
            with np.errstate(all="ignore"):
                self._pack(loss, number("weight", weight, at_least=0), grads)
        except Exception as caught:
            error, self._head[0] = caught, 1
        _add_up(self._comm, self._buffer)
        errors, weight, loss = self._head.tolist()
        if errors:
            _raise_together(self._comm, error)
        if weight == 0:
            raise ValueError("the weights of all ranks are zero")
        self._buffer[3 + 2 * len(self._views) :] /= weight
        means: list[Array | Rows | None] = []
        for view, given, dense in zip(self._views, self._given, self._dense, strict=True):
            if given and not dense:
                rows = np.flatnonzero(view.any(axis=tuple(range(1, view.ndim))))
                means.append(Rows(rows, view[rows]))
            else:
                means.append(view if given else None)
        return loss / weight, weight, self._opt._tree.build(means)

    def _pack(self, loss: float, weight: float, grads: Any) -> None:
        self._head[:] = 0, weight, weight * loss
        leaves = self._opt._tree.leaves(grads) if weight else [None] * len(self._views)
        for k, (parameter, gradient) in enumerate(zip(self._opt._parameters, leaves, strict=True)):
            view, dense = self._views[k], gradient is not None and not isinstance(gradient, Rows)
            self._given[k], self._dense[k] = gradient is not None, dense
            if dense:
                fits = (array := real_array("a gradient", gradient)).shape == view.shape
                np.multiply(array if fits else convert(parameter, array), weight, out=view)
                continue
            view[...] = 0
            if gradient is not None:
                indices, values = convert(parameter, gradient)
                if indices.size and not 0 <= indices.min() <= indices.max() < len(view):
                    raise IndexError(f"a row index is out of range for {parameter.name}")
                np.add.at(view, indices, weight * values.reshape(-1, *view.shape[1:]))

    # `ds.train` keeps the ranks in step through these two and `_exchange`.

    def _most(self, count: int) -> int:
        return int(self._comm.allreduce(count, MPI.MAX))

    def _agree(self, verdict: Verdict | None) -> Verdict | None:
        return next(filter(None, self._comm.allgather(verdict)), None)


def fit(estimator: Any, X: Any, y: Any, comm: Any = None, *, sample_weight: Any = None) -> Any:
    """Fit a linear model to the rows of all ranks. Each rank gets the same model.

    Shards may differ in size, lack a class, or be empty. Whatever its `solver`, the estimator is
    fitted by Newton-CG, whose passes over the rows add up across ranks.
    """
    from downslope.linear._base import LinearModel

    comm = _communicator(comm)
    with _together(comm):
        if not isinstance(estimator, LinearModel):
            raise TypeError(f"estimator must come from downslope.linear, not be {estimator!r}")
        draft = estimator._draft()
        data, y, weights = draft._read(X, y, sample_weight, reset=True, least_rows=0)
        labels = np.unique(y) if hasattr(draft, "class_weight") else None
        local = ("random_state", "verbose", "lr")
        settings = {k: repr(v) for k, v in draft.get_params(False).items() if k not in local}
    facts = {
        "number of features": data.columns,
        "names of the features": list(getattr(draft, "feature_names_in_", ())),
        "form of X": f"{'sparse' if data.is_sparse else 'dense'} {data.X.dtype}",
        "estimator": (type(draft).__name__, settings),
    }
    _require_same(comm, facts)

    def total(part: Any) -> Any:
        summed = np.array(part, order="C")
        _add_up(comm, summed.reshape(-1))
        return summed[()]

    if labels is not None:
        draft._learn_classes(np.concatenate([*filter(len, comm.allgather(labels))] or [labels]))
    with _together(comm):  # Class weights need the other ranks, so try the targets alone first.
        draft._encode(y, weights, np.ones_like)
    task = draft._task(data, y, weights, total)
    if not task.is_separable:
        raise ValueError("across ranks, project must be a box")
    return estimator._solve(task, draft, "newton")
