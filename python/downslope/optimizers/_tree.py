"""The structure in which parameters are given: any nesting of dicts, lists and tuples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_SEQUENCES = (list, tuple)


class Tree:
    """`keys` has a key or index for each array at the top level, and a path for each deeper one."""

    def __init__(self, params: object) -> None:
        self._root = _node(params, (), ())
        self._paths = self._root.paths if self._root else [(0,)]
        self.keys = [_key(path) for path in self._paths]
        self.is_flat = self._root is None or self._root.is_flat
        if not self.keys:
            raise ValueError("params is empty: there is nothing to optimize")
        if len(set(self.keys)) < len(self.keys):
            raise ValueError("a key of params is also the path of a nested array; rename it")

    def name(self, index: int) -> str:
        return f"parameter {self.keys[index]!r}" if self._root else "the parameter"

    def enclosing_keys(self, index: int) -> list[Any]:
        """Those of the containers around an array, from the outside in, and then its own."""
        path = self._paths[index]
        return [_key(path[:depth]) for depth in range(1, len(path) + 1)]

    def leaves(self, tree: Any) -> Sequence[Any]:
        """The values of a structure like this one, in the order of `keys`."""
        return (tree,) if self._root is None else self._root.leaves(tree)

    def build(self, leaves: Iterable[Any], plain: bool = False) -> Any:
        """`plain` turns named tuples into tuples, whose class any pickle can hold."""
        return self._root.build(iter(leaves), plain) if self._root else next(iter(leaves))


def _key(path: tuple[Any, ...]) -> Any:
    return path[0] if len(path) == 1 else path


def _node(value: Any, path: tuple[Any, ...], outer: tuple[int, ...]) -> "_Node | None":
    if id(value) in outer:
        raise ValueError("params contains itself")
    if not isinstance(value, Mapping | list | tuple):
        return None
    if path and isinstance(value, _SEQUENCES) and value and isinstance(value[0], int | float):
        return None  # Numbers in place of an array, which `check_weights` will say.
    return _Node(value, path, (*outer, id(value)))


class _Node:
    def __init__(self, value: Any, path: tuple[Any, ...], outer: tuple[int, ...]) -> None:
        self._is_dict, self._is_list = isinstance(value, Mapping), isinstance(value, list)
        self._make = getattr(type(value), "_make", tuple)
        self._keys = [*value] if self._is_dict else [*range(len(value))]
        self._children = [_node(value[key], (*path, key), outer) for key in self._keys]
        self.is_flat = not any(self._children)
        self._where = f" under {_key(path)!r}" if path else ""
        self.paths: list[tuple[Any, ...]] = []
        for key, child in zip(self._keys, self._children, strict=True):
            self.paths += child.paths if child else [(*path, key)]

    def leaves(self, tree: Any) -> Sequence[Any]:
        if self._is_dict:
            tree = self._values_of(tree)
        elif not isinstance(tree, _SEQUENCES):
            raise TypeError(
                f"gradients{self._where} must be a list or tuple, as params is, "
                f"not {type(tree).__name__}"
            )
        elif len(tree) != len(self._keys):
            raise ValueError(
                f"got {len(tree)} gradients for {len(self._keys)} parameters{self._where}"
            )
        values: Sequence[Any] = tree
        if self.is_flat:
            return values
        flat: list[Any] = []
        for child, value in zip(self._children, values, strict=True):
            if child is None:
                flat.append(value)
            else:
                flat += [None] * len(child.paths) if value is None else child.leaves(value)
        return flat

    def _values_of(self, tree: Any) -> list[Any]:
        keys, where = self._keys, self._where
        if type(tree) is dict and len(tree) == len(keys):
            try:
                return [tree[key] for key in keys]
            except KeyError:
                pass
        if not isinstance(tree, Mapping):
            raise TypeError(
                f"gradients{where} must be a dict, as params is, not {type(tree).__name__}"
            )
        if missing := [key for key in keys if key not in tree]:
            raise ValueError(f"gradients are missing for {missing}{where}; None skips a parameter")
        if len(tree) != len(keys):
            known = set(keys)
            raise ValueError(
                f"there are no parameters {[key for key in tree if key not in known]}{where}"
            )
        return [tree[key] for key in keys]

    def build(self, leaves: Iterator[Any], plain: bool) -> Any:
        values = [child.build(leaves, plain) if child else next(leaves) for child in self._children]
        if self._is_dict:
            return dict(zip(self._keys, values, strict=True))
        return values if self._is_list else tuple(values) if plain else self._make(values)
