"""The structure in which parameters are given: one array, a list, a tuple or a dict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_SEQUENCES = (list, tuple)


class Tree:
    def __init__(self, params: object) -> None:
        self.keys: list[Any]
        self.kind: type | None
        if isinstance(params, Mapping):
            self.kind, self.keys = dict, list(params)
        elif isinstance(params, list | tuple):
            self.kind = list if isinstance(params, list) else tuple
            self.keys = [*range(len(params))]
        else:
            self.kind, self.keys = None, [0]
        if not self.keys:
            raise ValueError("params is empty: there is nothing to optimize")

    def name(self, index: int) -> str:
        return "the parameter" if self.kind is None else f"parameter {self.keys[index]!r}"

    def leaves(self, tree: Any) -> Sequence[Any]:
        """The values of a structure like this one, in the order of `keys`."""
        if self.kind is None:
            return (tree,)
        if self.kind is dict:
            if type(tree) is dict and len(tree) == len(self.keys):
                try:
                    return [tree[key] for key in self.keys]
                except KeyError:
                    pass
            return self._checked_values(tree)
        if not isinstance(tree, _SEQUENCES):
            raise TypeError(
                f"gradients must be a list or tuple, as params is, not {type(tree).__name__}"
            )
        if len(tree) != len(self.keys):
            raise ValueError(f"got {len(tree)} gradients for {len(self.keys)} parameters")
        return tree

    def _checked_values(self, tree: object) -> list[Any]:
        if not isinstance(tree, Mapping):
            raise TypeError(f"gradients must be a dict, as params is, not {type(tree).__name__}")
        if missing := [key for key in self.keys if key not in tree]:
            raise ValueError(f"gradients are missing for {missing}; None skips a parameter")
        if len(tree) != len(self.keys):
            known = set(self.keys)
            raise ValueError(f"there are no parameters {[key for key in tree if key not in known]}")
        return [tree[key] for key in self.keys]

    def build(self, leaves: Iterable[Any]) -> Any:
        if self.kind is None:
            return next(iter(leaves))
        if self.kind is dict:
            return dict(zip(self.keys, leaves, strict=True))
        return self.kind(leaves)
