"""The registry of transforms, and the hook through which a plan runs them."""

from collections.abc import Callable, Mapping

from downslope._engine.orthogonalization import NewtonSchulz, PolarExpress
from downslope._engine.parameter import Parameter
from downslope._engine.soap import Soap
from downslope._engine.transform_parts import Library, Transform

_TRANSFORMS: Mapping[str, Transform] = {
    "newton_schulz": NewtonSchulz(),
    "polar_express": PolarExpress(),
    "soap": Soap(),
}


def run_transforms(
    parameter_at: Callable[[int], Parameter],
    library: Library,
    indices: list[int],
    step_inner_rules: Callable[[], None],
) -> None:
    batches: dict[Transform, list[Parameter]] = {}
    for parameter in map(parameter_at, indices):
        batches.setdefault(_TRANSFORMS[parameter.kernel.transform or ""], []).append(parameter)
    for transform, batch in batches.items():
        transform.before(batch, library)
    step_inner_rules()
    for transform, batch in batches.items():
        transform.after(batch, library)
