"""Functions of a tensor, as the functions of an array that `ds.minimize` takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from downslope._engine.checks import Array, real_array


def _tensor(name: str, array: ArrayLike, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, not {dtype}")
    return torch.from_numpy(np.array(real_array(name, array), np.float64)).to(dtype)


def _value(f: Callable[..., Any], x: torch.Tensor, args: tuple[Any, ...]) -> torch.Tensor:
    value = f(x.requires_grad_(), *args)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise TypeError(f"the function must return a tensor with one element, not {value!r}")
    if not value.requires_grad:
        raise ValueError("the function's value has no gradient by x; is something detached?")
    return value.reshape(())


def _gradient(y: torch.Tensor, x: torch.Tensor, *, create_graph: bool = False) -> torch.Tensor:
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, create_graph=create_graph, materialize_grads=True)[0]


def value_and_grad(
    f: Callable[..., Any], *, dtype: torch.dtype = torch.float64
) -> Callable[..., tuple[float, Array]]:
    """Make a function for `ds.minimize(..., jac=True)`, whose gradient comes from autograd.

    Args:
        f: A function of a tensor that returns a scalar tensor.
        dtype: The dtype in which f gets x.

    Examples:
        >>> dt.value_and_grad(lambda x: x @ x)(np.array([1.0, 2.0]))
        (5.0, array([2., 4.]))
    """

    def fun(x: ArrayLike, *args: Any) -> tuple[float, Array]:
        with torch.enable_grad():
            point = _tensor("x", x, dtype)
            value = _value(f, point, args)
            return value.item(), _gradient(value, point).numpy()

    return fun


def hessp(f: Callable[..., Any], *, dtype: torch.dtype = torch.float64) -> Callable[..., Array]:
    """(x, v) ↦ the Hessian of f at x times v, for `hessp=` and for `ds.diagnostics`.

    Args:
        f: A function of a tensor that returns a scalar tensor.
        dtype: The dtype in which f gets x.

    Examples:
        >>> dt.hessp(lambda x: x @ x)(np.zeros(2), np.array([1.0, 2.0]))
        array([2., 4.])

    References:
        Pearlmutter, Fast exact multiplication by the Hessian, 1994.
    """

    def product(x: ArrayLike, v: ArrayLike, *args: Any) -> Array:
        with torch.enable_grad():
            point = _tensor("x", x, dtype)
            gradient = _gradient(_value(f, point, args), point, create_graph=True)
            along = _tensor("v", v, dtype).reshape(point.shape)
            return _gradient((gradient * along).sum(), point).numpy()

    return product
