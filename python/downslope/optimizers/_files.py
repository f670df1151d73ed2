"""Checkpoint files: a state snapshot as an .npz, with a JSON header in place of pickles."""

import json
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from downslope._checks import Array
from downslope.optimizers._state import check_compatible, check_format

_HEADER_BYTES_PER_PARAMETER = 1 << 16


def _label(key: object) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def write(path: str | os.PathLike[str], snapshot: Mapping[str, Any]) -> None:
    """Write beside the target and rename, so that a failure leaves the old file whole."""
    arrays: dict[str, Any] = {}
    records = {}
    for index, (key, record) in enumerate(snapshot["parameters"].items()):
        members = {name: f"{index}/{name}" for name in record["arrays"]}
        arrays |= {members[name]: array for name, array in record["arrays"].items()}
        records[_label(key)] = {**record, "arrays": members}
    header = json.dumps({**snapshot, "parameters": records}).encode()

    target = Path(path).resolve()
    partial = target.with_name(f".downslope-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Read a snapshot. No array is allocated until its declared shape has been checked."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, expected)
        except MemoryError:
            raise
        except ValueError as error:
            raise ValueError(f"cannot load the checkpoint {path}: {error}") from error
        except Exception as error:  # Damage surfaces as many types, from zipfile, zlib and NumPy.
            raise ValueError(
                f"cannot load the checkpoint {path}: it is damaged, or not downslope's ({error!r})"
            ) from error


def _read_archive(archive: zipfile.ZipFile, expected: Mapping[str, Any]) -> dict[str, Any]:
    def describe(member: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        with archive.open(f"{member}.npy") as stream:
            if np.lib.format.read_magic(stream) != (1, 0):
                raise ValueError(f"{member} has an unknown array format")
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            return shape, dtype

    def load(member: str) -> Array:
        with archive.open(f"{member}.npy") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(1):  # zipfile compares the checksum on reaching the end.
                raise ValueError(f"{member} is damaged")
            return array

    keys = {_label(key): key for key in expected["parameters"]}
    shape, dtype = describe("header")
    limit = _HEADER_BYTES_PER_PARAMETER * (len(keys) + 16)
    if dtype != np.uint8 or len(shape) != 1 or shape[0] > limit:
        raise ValueError("its header is damaged, or is for a far larger model")
    saved: dict[str, Any] = json.loads(load("header").tobytes())
    check_format(saved)
    records = {keys.get(label, label): record for label, record in saved["parameters"].items()}
    saved["parameters"] = records
    check_compatible(saved, expected, describe)
    for record in records.values():
        record["arrays"] = {name: load(member) for name, member in record["arrays"].items()}
    return saved
