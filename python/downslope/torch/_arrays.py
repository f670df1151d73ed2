"""Tensors as the NumPy arrays that the engine takes, and back."""

import functools

import numpy as np
import torch

from downslope._engine.checks import Array
from downslope._engine.storage import BFLOAT16
from downslope.torch._peers.pytorch import is_zero_tensor, local

REALS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_COMPLEX = torch.complex64, torch.complex128


def check_tensor(name: str, param: torch.Tensor) -> None:
    if param.dtype not in REALS and (param.dtype not in _COMPLEX or param.is_conj()):
        raise TypeError(
            f"{name} has dtype {param.dtype}, but must be a float of 16, 32 or 64 bits, or a "
            "complex64 or complex128 that is not lazily conjugated"
        )
    if not param.is_cpu:
        raise ValueError(f"{name} is on {param.device}, but downslope runs on the CPU alone")
    if param.layout != torch.strided:
        raise TypeError(f"{name} has layout {param.layout}, but must be dense")
    if _is_wrapper(part := local(param)):
        raise TypeError(f"{name} is a {type(part).__name__}, which keeps its values out of reach")


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that carries out all operations itself."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not show its values, as when a flag negates it."""
    return tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor) or _is_wrapper(tensor)


def as_array(tensor: torch.Tensor) -> Array:
    """A view, unless the tensor `is_lazy`."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if is_lazy(tensor):
        lazy, tensor = tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        tensor.add_(lazy)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: Array) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor


@functools.cache
def torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_plain(tensor: object, *dtypes: torch.dtype) -> bool:
    """Whether it is a tensor whose memory the kernels can write as it is."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype in dtypes
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not is_lazy(tensor)
        and tensor.data_ptr() % tensor.itemsize == 0
    )
