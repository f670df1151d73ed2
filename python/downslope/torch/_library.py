"""PyTorch's factorizations and bfloat16 products, for the engine's transforms."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from downslope._engine.checks import Array
from downslope._engine.transform_parts import Library
from downslope.torch._peers import pytorch


class TorchLibrary(Library):
    """NumPy's would wake the threads of its BLAS, which then spin beside PyTorch's."""

    def eigenvectors(self, symmetric: Array) -> Array:
        vectors: torch.Tensor = torch.linalg.eigh(torch.from_numpy(symmetric))[1]
        return vectors.numpy()

    def orthonormalized(self, square: Array) -> Array:
        q: torch.Tensor = torch.linalg.qr(torch.from_numpy(square))[0]
        return q.numpy()

    def product(self, left: Array, right: Array) -> Array:
        with torch.autocast("cpu", enabled=False):
            return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()

    def newton_schulz_in_bfloat16(self) -> Callable[[SimpleNamespace, float, Array], None] | None:
        """As PyTorch's Muon does, but only where the CPU has it. Emulating it is far slower."""
        return _newton_schulz if pytorch.multiplies_bfloat16() else None


def _newton_schulz(settings: SimpleNamespace, factor: float, direction: Array) -> None:
    """X ← (a + bR + cR²) X with R = XXᵀ. bfloat16 is too coarse for steps on R alone."""
    tensor, (a, b, c) = torch.from_numpy(direction), settings.ns_coefficients
    wide = tensor.T if tensor.shape[0] > tensor.shape[1] else tensor
    with torch.autocast("cpu", enabled=False):
        x = wide.bfloat16()
        x /= max(torch.linalg.vector_norm(x).item(), settings.eps) or 1
        for _ in range(settings.ns_steps):
            r = x @ x.T
            x = torch.addmm(x, torch.addmm(r, r, r, beta=b, alpha=c), x, beta=a)
        wide.copy_(x).mul_(factor)
