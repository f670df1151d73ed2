"""Chooses the instruction set and the default number of threads, at import."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from downslope import _checks, _core

_CPUS = os.cpu_count() or 1
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


def set_num_threads(n: int | None) -> None:
    """Set how many threads downslope uses. `None` returns to the default.

    Other libraries keep their own counts. A forked child always runs on one thread.
    """
    # OpenMP ends the process when it cannot start a thread, so absurd counts are refused here.
    most = max(64, 4 * _CPUS)
    _core.set_thread_count(0 if n is None else _checks.integer("n", n, at_least=1, at_most=most))


def get_num_threads() -> int:
    """Return how many threads a large step would use now."""
    return _core.thread_count()


def show_config() -> None:
    """Print the version, instruction set, threads and compiler."""
    for name, value in config().items():
        print(f"{name}: {value}")


def config() -> dict[str, str]:
    from downslope import __version__

    return {
        "downslope": __version__,
        "ISA": _core.active_isa().name,
        "ISAs on this CPU": ", ".join(supported_isas()),
        "threads": str(get_num_threads()),
        "OpenMP": "yes" if _core.has_openmp else "no (this build is serial)",
        "compiler": _core.compiler,
        "NumPy": np.__version__,
    }


def supported_isas() -> list[str]:
    """From the narrowest to the widest."""
    return [isa.name for isa in _core.Isa if _core.cpu_supports(isa)]


def _choose_isa() -> None:
    supported = supported_isas()
    name = os.environ.get("DOWNSLOPE_ISA") or supported[-1]
    if name not in supported:
        raise ImportError(f"DOWNSLOPE_ISA is {name!r}, but this CPU runs {', '.join(supported)}")
    _core.activate(_core.Isa[name])


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield the CPUs allowed by each control group, v1 or v2, that holds this process."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        inside = Path(group.lstrip("/"))
        for level in (inside, *inside.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quota = [word for name in names for word in _words(folder / name)]
            if len(quota) == 2 and quota[0].isdigit():
                yield math.ceil(int(quota[0]) / int(quota[1]))


def _set_up_threads() -> None:
    if not os.environ.get("OMP_NUM_THREADS"):
        _core.limit_default_thread_count(min(cpu_quotas(), default=_CPUS))
    os.register_at_fork(after_in_child=_core.mark_forked)
    # The fork may have come before this import, with PyTorch's OpenMP threads already running.
    # The flags are the seventh field after the process's name, which ends with the last ")".
    fields = " ".join(_words(Path("/proc/self/stat"))).rpartition(")")[2].split()
    if fields and int(fields[6]) & _FORKED_WITHOUT_EXEC:
        _core.mark_forked()


_choose_isa()
_set_up_threads()
