"""Sums, broadcasts, and errors that every rank must raise together."""

import contextlib
import itertools
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI, run

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.pickling import Stored

_MOST_VALUES = 2**30  # In one collective, whose count is a C int.
_SHARED_ERRORS = (ValueError, TypeError, IndexError, FloatingPointError, KeyboardInterrupt)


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


def communicator(comm: Any) -> Any:
    if not isinstance(comm, MPI.Intracomm | None):
        raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
    _end_all_ranks_on_a_crash()
    return MPI.COMM_WORLD if comm is None else comm


def gather_or_raise(comm: Any, value: Any, error: BaseException | None) -> list[Any]:
    """Every rank's value. Or each rank raises its own error, or else one that repeats the first."""
    kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
    report = None if error is None else (kind, f"rank {comm.rank}: {type(error).__name__}: {error}")
    values, reports = zip(*comm.allgather((value, report)), strict=True)
    if error is not None:
        raise error
    for kind, message in filter(None, reports):
        raise kind(message)
    return list(values)


@contextlib.contextmanager
def together(comm: Any) -> Iterator[None]:
    """For local work, with no collective inside."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    gather_or_raise(comm, None, error)


def describe(setting: object) -> str:
    """Text that is the same on two ranks if, as far as can be told, the setting is."""
    if isinstance(setting, Stored):
        return f"{type(setting).__name__}({describe(setting._to_data())})"
    if isinstance(setting, Mapping):
        return ", ".join(sorted(f"{describe(k)}={describe(v)}" for k, v in setting.items()))
    if isinstance(setting, list | tuple):
        return f"({', '.join(map(describe, setting))})"
    if hasattr(setting, "__array__") and np.ndim(setting):  # Its `repr` may leave entries out.
        return describe(np.asarray(setting).tolist())
    if isinstance(setting, bytes):
        return f"<checksum {zlib.crc32(setting):08x}>"
    if isinstance(setting, int | float | np.integer | np.floating):
        return repr(float(setting))
    return re.sub(r" at 0x\w+", "", repr(setting))


def check_same(by_rank: list[Mapping[str, Any]]) -> None:
    first, *others = by_rank
    for (rank, other), name in itertools.product(enumerate(others, start=1), first):
        if other.get(name) != first[name]:
            raise ValueError(
                f"the ranks disagree on the {name}: "
                f"rank 0 has {first[name]}, and rank {rank} has {other.get(name)}"
            )


def require_same(comm: Any, facts: Mapping[str, Any]) -> None:
    isa = {"instruction set (see DOWNSLOPE_ISA)": _core.active_isa().name}
    check_same(comm.allgather({**facts, **isa}))


def add_up(comm: Any, flat: Array) -> None:
    for start in range(0, flat.size, _MOST_VALUES):
        comm.Allreduce(MPI.IN_PLACE, flat[start : start + _MOST_VALUES])


def broadcast(comm: Any, array: Array) -> None:
    """Overwrite a contiguous array with rank 0's. As bytes, it need not be aligned."""
    flat = np.asarray(array).reshape(-1, order="A").view(np.uint8)
    for start in range(0, flat.size, _MOST_VALUES):
        comm.Bcast(flat[start : start + _MOST_VALUES])
