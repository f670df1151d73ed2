"""What `distributed.fit` and the estimators know of each other."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable


class Ranks(Protocol):
    """The processes that share a problem's rows. All must make the same calls, in one order."""

    def together(self) -> AbstractContextManager[None]:
        """For local work, with no other call inside. An error on one rank is raised on all."""

    def describe(self, setting: object) -> str:
        """Text that is the same on two ranks if the setting is. This call is local."""

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raises a ValueError that names the first fact on which they differ."""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""

    def first(self, value: Any) -> Any:
        """Rank 0's value."""

    def total(self, part: Any) -> Any:
        """The sum of a number or an array."""


@runtime_checkable
class FitsOnRanks(Protocol):
    def _fit_on_ranks(self, ranks: Ranks, X: Any, y: Any, sample_weight: Any, offset: Any) -> Any:
        """As `fit`, on the rows of all ranks."""
