"""Checkpoint files: a state snapshot as an .npz, with a JSON header in place of pickles."""

import contextlib
import errno
import functools
import io
import json
import math
import os
import re
import stat
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from downslope._engine.checks import Array
from downslope._engine.storage import Encoded
from downslope.optimizers._state import check_compatible, check_format

# A header takes a few hundred bytes for each parameter, and its key. The limit stops a compressed
# one from filling the memory.
_HEADER_BYTES_PER_PARAMETER = 1 << 16
# Members up to this size are read in one piece, which is far quicker for many small arrays.
_SMALL_MEMBER = 1 << 16
# Small members stay in memory between their check and their use, up to this many bytes in all.
_KEPT_BYTES = 1 << 24
_READ_BYTES = 1 << 20
_PREAMBLE = 10  # Bytes of an .npy file of version 1.0, the last two being its header's length.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _label(key: object) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def _lasting_part(label: str) -> str:
    """What is the same in every process: no addresses, and no order within a frozenset."""
    label = _ADDRESS.sub("", label)
    return "".join(sorted(label)) if "frozenset(" in label else label


def _keys_for(labels: list[str], keys: list[Any]) -> list[Any]:
    """The key that each saved label stands for: by its text, or else by its position."""
    by_label = {_label(key): key for key in keys}
    if by_label.keys() != set(labels) and all(
        _lasting_part(a) == _lasting_part(b) for a, b in zip(labels, by_label, strict=False)
    ):
        return keys if len(keys) == len(labels) else labels
    return [by_label.get(label, label) for label in labels]


def write(path: str | os.PathLike[str], snapshot: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    records = {}
    for index, (key, record) in enumerate(snapshot["parameters"].items()):
        if (label := _label(key)) in records:
            raise ValueError(
                f"two keys of params are both written {label}, so a file could not tell them "
                "apart; use strings or numbers as keys"
            )
        members = {name: f"{index}/{name}" for name in record["arrays"]}
        arrays |= {members[name]: array for name, array in record["arrays"].items()}
        records[label] = {**record, "arrays": members}
    header = json.dumps({**snapshot, "parameters": records}).encode()
    try:
        with _replacing(Path(path).resolve()) as file:
            np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """Write beside the target and rename, so that a failure leaves the old file whole."""
    old = target.stat() if target.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(old.st_mode) else errno.EINVAL
        raise OSError(code, "Not a regular file, so a checkpoint cannot replace it")
    partial = target.with_name(f".downslope-{os.urandom(8).hex()}.partial")
    mode = 0o666 if old is None else old.st_mode & 0o600
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            _grant_access_like(old, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Some file systems cannot sync a directory.
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _grant_access_like(old: os.stat_result, path: Path) -> None:
    """As far as the file system and our rights allow. Failing leaves it open to its owner alone."""
    if sys.platform == "win32":
        return  # There the new file inherits the access rules of its folder.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        same_group = path.stat().st_gid == old.st_gid
        os.chmod(path, stat.S_IMODE(old.st_mode) & ~(0 if same_group else stat.S_IRWXG))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], expected: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A snapshot whose arrays are still in the file, every byte of which has been checked."""
    with Path(path).open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            _check_sizes(archive.infolist(), os.fstat(file.fileno()).st_size)
            saved = _check_archive(archive, expected)
        except MemoryError:
            raise
        except ValueError as error:
            raise ValueError(f"cannot load the checkpoint {path}: {error}") from error
        except Exception as error:  # Damage surfaces as many types, from zipfile, zlib and NumPy.
            raise ValueError(
                f"cannot load the checkpoint {path}: it is damaged, or not downslope's ({error!r})"
            ) from error
        yield saved


def _check_sizes(members: Iterable[zipfile.ZipInfo], file_size: int) -> None:
    if sum(member.compress_size for member in members) > file_size:
        raise ValueError("it is damaged: its members claim more bytes than the file has")


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


@functools.lru_cache(maxsize=1024)
def _parse_array_header(header: bytes) -> _ArrayHeader:
    """Parsing costs more than reading a small array, and most arrays share a few headers."""
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("it holds an array in an unknown format")
    return _ArrayHeader(*np.lib.format.read_array_header_1_0(stream))


class _Member:
    """An array of the archive, of which only the header is read at once."""

    def __init__(self, archive: zipfile.ZipFile, name: str, room: int = 0) -> None:
        """A small one keeps its values if they take no more than `room` bytes."""
        self._archive, self._info = archive, archive.getinfo(f"{name}.npy")
        with archive.open(self._info) as stream:
            start = stream.read(_SMALL_MEMBER)
        self._offset = _PREAMBLE + int.from_bytes(start[_PREAMBLE - 2 : _PREAMBLE], "little")
        self.shape, self._fortran, self.dtype = _parse_array_header(start[: self._offset])
        if self._offset + math.prod(self.shape) * self.dtype.itemsize != self._info.file_size:
            raise ValueError(f"{name} is damaged: its shape does not match its size")
        self._is_checked = len(start) == self._info.file_size
        self.kept = start if self._is_checked and len(start) <= room else b""

    def check(self) -> None:
        """zipfile compares the checksum on reaching a member's end."""
        if not self._is_checked:
            with self._archive.open(self._info) as stream:
                size = sum(map(len, iter(lambda: stream.read(_READ_BYTES), b"")))
            if size != self._info.file_size:
                raise ValueError(f"{self._info.filename} is damaged: it ends early")

    def content(self) -> bytes:
        """Allocates no more than the file really holds."""
        return (self.kept or self._archive.read(self._info))[self._offset :]

    def array(self) -> Array:
        flat = np.frombuffer(self.content(), self.dtype)
        return flat.reshape(self.shape, order="F" if self._fortran else "C")

    def copy_to(self, target: Encoded, scales: "_Member | None") -> None:
        """It reads a slab at a time, unless codes have to be transposed."""
        all_scales = None if scales is None else scales.array()
        if self.kept or (self._fortran and (target.scales is not None or scales)):
            return target.assign(Encoded(self.array(), all_scales))
        if self._fortran:
            target = Encoded(target.values.T)
        with self._archive.open(self._info) as stream:
            stream.read(self._offset)

            def read(rows: Any) -> Encoded:
                like = Encoded(target.values, all_scales).slab(rows)
                content = stream.read(like.values.size * self.dtype.itemsize)
                values = np.frombuffer(content, self.dtype).reshape(like.values.shape)
                return Encoded(values, like.scales)

            target.fill(read)


def _check_archive(archive: zipfile.ZipFile, expected: Mapping[str, Any]) -> dict[str, Any]:
    keys, header = list(expected["parameters"]), _Member(archive, "header")
    limit = _HEADER_BYTES_PER_PARAMETER * (len(keys) + 16)
    if header.dtype != np.uint8 or len(header.shape) != 1 or header.shape[0] > limit:
        raise ValueError("its header is damaged, or is for a far larger model")
    saved: dict[str, Any] = json.loads(header.content())
    check_format(saved)
    records = saved["parameters"]
    saved["parameters"] = dict(zip(_keys_for(list(records), keys), records.values(), strict=True))
    members, room = [], _KEPT_BYTES
    for record in records.values():
        for name, path in record["arrays"].items():
            record["arrays"][name] = member = _Member(archive, path, room)
            room -= len(member.kept)
            members.append(member)
    check_compatible(saved, expected)
    for member in members:
        member.check()
    return saved
