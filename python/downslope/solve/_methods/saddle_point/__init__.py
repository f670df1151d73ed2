"""The matrix [[H, Jᵀ], [J, 0]] plus a diagonal: its factorization, its inertia and its products.

The two kinds have the same methods. Each takes `scales`, by which its rows and columns are
multiplied, and the `size` of H. `load` takes matrices that add up to H, and the blocks of J by
their first rows, and returns whether all is finite. `factorize` returns whether there are as many
positive eigenvalues as H has rows, and as many negative ones as J has. `solve` takes a vector, or
several as rows.
"""

from downslope._engine.checks import Array
from downslope.solve._methods.saddle_point.dense import DenseSaddlePoint
from downslope.solve._methods.saddle_point.sparse import Parts, SparseSaddlePoint

__all__ = ["DenseSaddlePoint", "SaddlePoints", "SparseSaddlePoint"]

# With this share of their entries, blocks are all but full in the factor, and BLAS is far faster.
_DENSE_SHARE = 0.25


class SaddlePoints:
    """One matrix of each kind."""

    def __init__(self, scales: Array, size: int) -> None:
        self._size, self._count = size, scales.size - size
        self._dense, self._sparse = DenseSaddlePoint(scales, size), SparseSaddlePoint(scales, size)

    def suited_to(self, hessians: Parts, jacobians: Parts) -> DenseSaddlePoint | SparseSaddlePoint:
        entries = sum(part.size for parts in (hessians, jacobians) for part in parts.values())
        is_diagonal = all(part.is_diagonal() for part in hessians.values())
        room = self._size * (self._count + (0 if is_diagonal else self._size))
        return self._dense if entries >= _DENSE_SHARE * room else self._sparse
