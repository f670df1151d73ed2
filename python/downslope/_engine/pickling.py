"""Pickles hold a public class and versioned plain data, so that the internals are free to move."""

from collections.abc import Iterable, Mapping
from typing import Any

FORMAT = 3
_VERSION_KEY = "downslope pickle format"


def wrap(data: Mapping[str, Any]) -> dict[str, Any]:
    return {**data, _VERSION_KEY: FORMAT}


def unwrap(state: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    """The version and the data. Format 1 had no version, and held an object's attributes."""
    data = dict(state)
    version = data.pop(_VERSION_KEY, 1)
    if version > FORMAT:
        raise ValueError(
            f"this pickle has format {version}, which is newer than this release reads "
            f"({FORMAT}); upgrade downslope"
        )
    return version, data


class Stored:
    """For a class whose attributes are plain data or public objects. Others override both hooks."""

    def _to_data(self) -> dict[str, Any]:
        return dict(vars(self))

    def _from_data(self, data: dict[str, Any], version: int) -> None:
        vars(self).update(data)

    def __getstate__(self) -> dict[str, Any]:
        return wrap(self._to_data())

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        version, data = unwrap(state)
        self._from_data(data, version)


def publish(module: str, objects: Iterable[Any]) -> None:
    """Have pickles name these classes and functions by their public module."""
    for item in objects:
        item.__module__ = module
