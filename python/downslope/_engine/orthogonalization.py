"""The two iterations that bring the singular values of Muon's directions near 1."""

import functools
import math
from collections.abc import Sequence

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.parameter import Parameter
from downslope._engine.transform_parts import Library, Transform, as_matrix

# Each is the odd quintic that is nearest to 1 on the range that the last one left, starting from
# this one (Amsel et al., 2025). tests/optimizers/test_preconditioned.py derives them again.
POLAR_EXPRESS_RANGE = 0.005, 1.0
_POLAR_EXPRESS = (
    (8.2186, -23.72, 17.2185),
    (3.8835, -2.8413, 0.5331),
    (3.1681, -2.3329, 0.4775),
    (2.1952, -1.553, 0.3953),
)
_LEAST_NORM = 1e-30  # Any larger direction is scaled up in full, and its inverse fits a float32.
_ADAMW_RMS = 0.2  # About that of AdamW's steps (Liu et al., 2025).


def rate_factor(shape: tuple[int, ...], adjust_lr_fn: str | None) -> float:
    """PyTorch's `adjust_lr_fn`, for all but the first axis as the columns."""
    rows, columns = shape[0], math.prod(shape[1:])
    if adjust_lr_fn == "match_rms_adamw":
        return _ADAMW_RMS * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / max(columns, 1)))


def _matrix_in_c_order(direction: Array) -> Array:
    """Orthogonalizing commutes with transposing."""
    return as_matrix(direction) if direction.flags.c_contiguous else direction.T


def _orthogonalize_one(iteration: _core.Iteration, direction: Array) -> None:
    _core.orthogonalize([(_matrix_in_c_order(direction), iteration)])


class _Orthogonalization(Transform):
    def iteration(self, parameter: Parameter) -> _core.Iteration:
        raise NotImplementedError

    def before(self, parameters: Sequence[Parameter], library: Library) -> None:
        whole = [p for p in parameters if p.gather is None]
        _core.orthogonalize([(_matrix_in_c_order(p.direction), self.iteration(p)) for p in whole])
        for p in parameters:
            if p.gather is not None:  # One at a time, so that only one is ever whole.
                p.gather(p.direction, functools.partial(_orthogonalize_one, self.iteration(p)))


class NewtonSchulz(_Orthogonalization):
    """With the settings and the results of PyTorch's Muon."""

    def iteration(self, parameter: Parameter) -> _core.Iteration:
        s = parameter.settings.kernel.values
        factor = rate_factor(parameter.whole_shape, s.adjust_lr_fn)
        return _core.Iteration([s.ns_coefficients] * s.ns_steps, s.eps, False, factor)

    def before(self, parameters: Sequence[Parameter], library: Library) -> None:
        if (narrow := library.newton_schulz_in_bfloat16()) is None:
            return super().before(parameters, library)
        for p in parameters:
            s = p.settings.kernel.values
            change = functools.partial(narrow, s, rate_factor(p.whole_shape, s.adjust_lr_fn))
            change(p.direction) if p.gather is None else p.gather(p.direction, change)


class PolarExpress(_Orthogonalization):
    """With better coefficients, and so in fewer steps. The result has the size of AdamW's."""

    def iteration(self, parameter: Parameter) -> _core.Iteration:
        return _polar_express(parameter.whole_shape)


@functools.lru_cache(maxsize=1024)
def _polar_express(shape: tuple[int, ...]) -> _core.Iteration:
    return _core.Iteration(_POLAR_EXPRESS, _LEAST_NORM, True, rate_factor(shape, "match_rms_adamw"))
