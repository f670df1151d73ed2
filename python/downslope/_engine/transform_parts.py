"""What a rule's transform is: the step between finding the directions and moving along them."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from downslope._engine.checks import Array
from downslope._engine.parameter import Parameter


class Library:
    """NumPy's factorizations. A front end gives its own, or two pools of threads would compete."""

    def eigenvectors(self, symmetric: Array) -> Array:
        """As columns, by rising eigenvalue."""
        return np.linalg.eigh(symmetric)[1]

    def orthonormalized(self, square: Array) -> Array:
        """The Q of its QR factorization."""
        return np.linalg.qr(square)[0]

    def product(self, left: Array, right: Array) -> Array:
        return left @ right

    def newton_schulz_in_bfloat16(self) -> Callable[[SimpleNamespace, float, Array], None] | None:
        """function(settings, factor, direction), if the library and the CPU have that format."""
        return None


class Transform:
    """It changes each parameter's `direction` in place, and may keep state of any shape.

    It gets all the parameters of a step together. Their inner rules, if any, run between its parts.
    """

    def before(self, parameters: Sequence[Parameter], library: Library) -> None:
        raise NotImplementedError

    def after(self, parameters: Sequence[Parameter], library: Library) -> None:
        return


def as_matrix(array: Array) -> Array:
    """A view of an array in C order, with all but its first axis as the columns."""
    return array.reshape(len(array), math.prod(array.shape[1:]))
