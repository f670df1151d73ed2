"""How many threads the kernels use. Importing this module sets the default."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import threadpoolctl

from downslope import _core
from downslope._engine.checks import integer
from downslope._engine.forks import at_fork

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.


def set_num_threads(n: int | None) -> None:
    """Set how many threads downslope uses. Other libraries keep their own counts.

    Args:
        n: The count, or None to return to the default.

    Examples:
        >>> ds.set_num_threads(1)
        >>> ds.get_num_threads()
        1
        >>> ds.set_num_threads(None)
    """
    most = _core.most_threads()
    _core.set_thread_count(0 if n is None else integer("n", n, at_least=1, at_most=most))


def get_num_threads() -> int:
    """Return how many threads a large step would use now.

    Examples:
        >>> ds.get_num_threads() >= 1
        True
    """
    return _core.thread_count()


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yield the CPUs allowed by each control group, v1 or v2, that holds this process."""
    for line in _words(root / "proc/self/cgroup"):
        listed, _, group = line.partition(":")[2].partition(":")
        if listed and "cpu" not in listed.split(","):
            continue
        # In v1, the mount point need not name its controllers in the order of this list.
        mounts = {listed, ",".join(sorted(listed.split(","))), "cpu"} if listed else {""}
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if listed else ("cpu.max",)
        inside = Path(group.lstrip("/"))
        for mount in mounts:
            for level in (inside, *inside.parents):
                folder = root / "sys/fs/cgroup" / mount / level
                quota = [word for name in names for word in _words(folder / name)]
                if len(quota) == 2 and quota[0].isdigit():
                    yield math.ceil(int(quota[0]) / int(quota[1]))


def set_default() -> None:
    if requested := re.match(r"\s*0*([1-9]\d*)", os.environ.get("OMP_NUM_THREADS", "")):
        _core.set_default_thread_count(min(int(requested[1]), _core.most_threads()), True)
        return
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    _core.set_default_thread_count(min([cpus or 1, *cpu_quotas()]), False)


def _watch_forks() -> None:
    at_fork(after_in_child=_core.mark_forked)
    # The fork may have come before this import, with PyTorch's OpenMP threads already running.
    # The flags are the seventh field after the process's name, which ends with the last ")".
    fields = " ".join(_words(Path("/proc/self/stat"))).rpartition(")")[2].split()
    if fields and int(fields[6]) & _FORKED_WITHOUT_EXEC:
        _core.mark_forked()


class _Limit(threadpoolctl.LibController):  # type: ignore[misc]
    """Carries `threadpool_limits` to every thread. OpenMP's limit holds in the caller's alone."""

    user_api = internal_api = "downslope"
    filename_prefixes = ("_core.",)
    check_symbols = ("downslope_library",)

    def get_num_threads(self) -> int:
        return _core.thread_limit() or _core.most_threads()

    def set_num_threads(self, num_threads: int) -> None:
        _core.set_thread_limit(min(num_threads, _core.most_threads()))

    def get_version(self) -> None:
        return None


set_default()
_watch_forks()
threadpoolctl.register(_Limit)
