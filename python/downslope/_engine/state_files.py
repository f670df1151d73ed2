"""Memory for state that lives in files, from which the system pages it in and out."""

import contextlib
import mmap
import os
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np

from downslope._core import address_of
from downslope._engine.checks import Array

_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL
if sys.platform == "win32":  # It cannot delete a file that is still mapped, but can once it is not.
    _NEW_FILE |= os.O_BINARY | os.O_TEMPORARY
_ZEROS_PER_WRITE = 1 << 20


def _reserve(descriptor: int, start: int, size: int) -> None:
    """Take the disk space for a part of a file that is still all zeros."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, start, size)
        return
    os.lseek(descriptor, start, os.SEEK_SET)
    while size > 0:
        size -= os.write(descriptor, bytes(min(size, _ZEROS_PER_WRITE)))


def _remove(descriptor: int, path: str, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:  # A forked child leaves them to its parent.
        with contextlib.suppress(OSError):
            os.unlink(path)


class StateFiles:
    """A file is deleted once no array is left in it.

    Each mapping holds a descriptor. So that a thousand small requests need only a few, a new file
    is as long as all earlier ones together. The part that is not handed out takes no disk space,
    except on Windows.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"state_dir must be the path of a directory, not {directory!r}")
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._files: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Before all state is replaced, so that the old files can go."""
        self._newest, self._descriptor = np.empty(0, np.uint8), -1
        self._used = self._total = 0

    def holds(self, array: Array) -> bool:
        place = address_of(array)
        return any(0 <= place - start < len(file) for start, file in list(self._files.items()))

    def zeros(self, size: int) -> Array:
        """The space is reserved at once, since a full disk would later kill the process."""
        try:
            if self._used + size > len(self._newest):
                self._open(max(size, self._total))
            _reserve(self._descriptor, self._used, size)
        except OSError as error:
            self.start_afresh()
            message = f"{error.strerror}: state_dir cannot hold {size:,} more bytes"
            raise OSError(error.errno, message, str(self.directory)) from None
        self._used, self._total = self._used + size, self._total + size
        return self._newest[self._used - size : self._used]

    def _open(self, size: int) -> None:
        path = str(self.directory / f"downslope-{os.urandom(8).hex()}.state")
        descriptor = os.open(path, _NEW_FILE, 0o600)
        try:
            os.ftruncate(descriptor, size)
            mapping = mmap.mmap(descriptor, size)
        except BaseException:
            _remove(descriptor, path, os.getpid())
            raise
        weakref.finalize(mapping, _remove, descriptor, path, os.getpid())
        self._newest, self._descriptor, self._used = np.frombuffer(mapping, np.uint8), descriptor, 0
        self._files[address_of(self._newest)] = self._newest


def still_usable(directory: str | None) -> str | None:
    """The `state_dir` of a pickle, which may have come from another machine. None if it is not."""
    try:
        if directory is not None:
            StateFiles(directory).zeros(1)
    except OSError as error:
        message = f"the pickled state_dir cannot be used here, so the state is in memory: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None
    return directory
