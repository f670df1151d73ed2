"""SOAP's transform: into the eigenbases of Shampoo's factors, where Adam steps, and back.

Both of Adam's moments live in those bases. Vyas et al., 2024.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope._engine.parameter import Parameter
from downslope._engine.rules import SOAP_BASES, SOAP_FACTORS
from downslope._engine.storage import Encoded
from downslope._engine.transform_parts import Library, Transform, as_matrix

# Once the bases have been refreshed at their full period, the factors take in every so manyth
# gradient. They are only read at a refresh, and taking in all would add a third to the products.
_FACTOR_STRIDE = 4
# The first gradient is diagonal in its own bases. Entries below this share of the largest are
# rounding errors, which Adam would blow up to whole steps.
_ROUNDING_SHARE = 1e-3
# This share of a factor's largest entry joins its diagonal. Directions in which no gradient has
# been seen then stay as they are, and keep their moments.
_SHIFT = 1e-6


def _sides(parameter: Parameter, names: tuple[str, str], x: Array | None = None) -> Any:
    return as_matrix(parameter.direction if x is None else x), *map(parameter.state.get, names)


def _step_of(parameter: Parameter) -> int:
    """Counted from 1."""
    return int(parameter.clock[0]) + 1


def _steps_in_factors(parameter: Parameter) -> int:
    """How many steps this gradient stands for in the factors, which may be none."""
    step, period = _step_of(parameter), parameter.settings.kernel.values.precondition_frequency
    stride = 1 if step <= period else min(_FACTOR_STRIDE, period)
    return stride if step % stride == 0 else 0


def _is_refreshed(parameter: Parameter) -> bool:
    """The bases change most at the start, so steps 2, 4, 8 and so on refresh them too."""
    step, period = _step_of(parameter), parameter.settings.kernel.values.precondition_frequency
    return step > 1 and (step % period == 0 or (step < period and step.bit_count() == 1))


class Soap(Transform):
    def before(self, parameters: Sequence[Parameter], library: Library) -> None:
        due = [(p, steps) for p in parameters if (steps := _steps_in_factors(p))]
        keep = [p.settings.kernel.values.betas[1] ** steps for p, steps in due]
        _core.accumulate_factors([_sides(p, SOAP_FACTORS) for p, _ in due], keep)
        new = [p for p in parameters if _step_of(p) == 1]
        for parameter in new:
            _start_bases(parameter, library)
        _core.rotate([_sides(p, SOAP_BASES) for p in parameters], False)
        for parameter in new:
            size = abs(parameter.direction)
            parameter.direction[size < _ROUNDING_SHARE * size.max()] = 0

    def after(self, parameters: Sequence[Parameter], library: Library) -> None:
        _core.rotate([_sides(p, SOAP_BASES) for p in parameters], True)
        for parameter in filter(_is_refreshed, parameters):
            _refresh(parameter, library)


def _usable(factor: Array) -> Array | None:
    """A copy whose largest entry is 1, or None. A factor that has overflowed starts afresh."""
    if not np.isfinite(factor).all():
        factor[...] = 0
    if (largest := factor.diagonal().max()) < np.finfo(factor.dtype).tiny:
        return None
    scaled: Array = factor / largest
    scaled.flat[:: len(scaled) + 1] += _SHIFT
    return scaled


def _start_bases(parameter: Parameter, library: Library) -> None:
    for factor, basis in zip(
        *(_sides(parameter, n)[1:] for n in (SOAP_FACTORS, SOAP_BASES)), strict=True
    ):
        if factor is None:
            continue
        usable = _usable(factor)
        basis[...] = np.eye(len(basis)) if usable is None else library.eigenvectors(usable)[:, ::-1]


def _refresh(parameter: Parameter, library: Library) -> None:
    """One step of orthogonal iteration, from the old basis sorted by its Rayleigh quotients.

    The paper keeps the second moment as it is. But then a large first moment can be turned into an
    entry whose second moment is tiny, and take a huge step. Here that moment is turned too, as the
    variances of independent entries would be.
    """
    bases, factors = _sides(parameter, SOAP_BASES)[1:], _sides(parameter, SOAP_FACTORS)[1:]
    new, turns = list(bases), [None, None]
    for axis, (factor, basis) in enumerate(zip(factors, bases, strict=True)):
        if factor is not None and (usable := _usable(factor)) is not None:
            image = library.product(usable, basis)
            order = np.argsort(-np.einsum("ij,ij->j", basis, image), kind="stable")
            new[axis] = library.orthonormalized(image.take(order, 1))
            turns[axis] = library.product(basis.T, new[axis])  # type: ignore[call-overload]
    stored = [parameter.stored(own) for own in parameter.kernel.states if own.holder == "inner"]
    mean, square = (np.array(moment.floats(), parameter.real) for moment in stored)
    squared: list[Any] = [turn if turn is None else np.square(turn) for turn in turns]
    overflowed = ~np.isfinite(square)  # Such entries start afresh, or all would become NaN.
    mean[overflowed] = square[overflowed] = 0
    _core.rotate(
        [(as_matrix(mean), turns[0], turns[1]), (as_matrix(square), squared[0], squared[1])], False
    )
    for basis, refreshed in zip(bases, new, strict=True):
        if basis is not refreshed:
            basis[...] = refreshed
    for moment, values in zip(stored, (mean, square), strict=True):
        moment.assign(Encoded(values))
