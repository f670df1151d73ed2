"""Turns the `method`, `lr`, `line_search` and `options` of `minimize` into a Method."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from downslope import optimizers
from downslope._engine.checks import choice, integer, number
from downslope._engine.rules import PRESETS
from downslope._engine.settings import LearningRate
from downslope.solve._directions import ConjugateGradient, Direction, LimitedMemoryBfgs, Newton
from downslope.solve._domain import Domain
from downslope.solve._line_search import Armijo, Exact, Goldstein, Wolfe, _Search
from downslope.solve._methods import Descent, Method, ProximalGradient, RuleSteps, TunedRuleSteps

_RULES = {"gd": PRESETS["sgd"], "subgradient": PRESETS["sgd"], **PRESETS}
del _RULES["sgd"]
# Without `lr`, an adaptive rule first moves each entry by this share of the size of x. RMSProp's
# first steps are ten times its rate, and AdaGrad's soon fall far below it.
_FIRST_STEP = {"adagrad": 1.0, "rmsprop": 0.01, "adam": 0.1}
METHODS = ("auto", *_RULES, "cg", "newton", "lbfgs", "anneal")
_SEARCHES = {"armijo": Armijo, "goldstein": Goldstein, "wolfe": Wolfe, "exact": Exact}
_RULE_OPTIONS = {"clip_norm", "clip_value"}


def automatic(domain: Domain, has_hessian: bool, lr: object) -> str:
    if not domain.separable:
        return "nesterov" if lr is None else "gd"
    return "gd" if lr is not None else "newton" if has_hessian else "lbfgs"


def refuse_options(method: str, options: Mapping[str, Any], known: set[str]) -> None:
    for name in options.keys() - known:
        hint = "; pass max_iter= instead" if name == "maxiter" else ""
        takes = f"it takes {', '.join(sorted(known))}" if known else "it takes none here"
        raise ValueError(f"method {method!r} has no option {name!r}: {takes}{hint}")


def choose(
    name: str,
    domain: Domain,
    lr: LearningRate | None,
    line_search: str | _Search | None,
    options: Mapping[str, Any],
) -> Callable[[], Method]:
    """Check the combination, and return a function that builds the method afresh."""
    if lr is not None and not callable(lr):
        lr = number("lr", lr, above=0)
    searches = name in ("cg", "newton", "lbfgs") or (
        name in ("gd", "nesterov") and (line_search is not None or (lr is None and not options))
    )
    if not searches:
        if line_search is not None:
            raise ValueError(
                f"method {name!r} does not step downhill, so it takes no line search; "
                "give it lr, or use method='gd', 'cg' or 'lbfgs'"
            )
        return _rule_steps(name, lr, options)

    if name == "nesterov" or (name == "gd" and not domain.plain):
        refuse_options(name, options, set())
        search = _search(line_search or "armijo", name, domain)
        if not isinstance(search, Armijo):
            raise ValueError(
                "projected, proximal and accelerated steps can only backtrack; "
                "use line_search='armijo', or leave it out"
            )
        return functools.partial(ProximalGradient, name == "nesterov", search, lr)

    if not domain.separable or (name == "cg" and not domain.plain):
        better = automatic(domain, False, None)
        raise ValueError(
            f"method {name!r} cannot keep to this set or l1 term; use method={better!r}"
        )
    direction = _direction(name, math.prod(domain.shape), options)
    search = _search(line_search or ("armijo" if name == "gd" else "wolfe"), name, domain)
    return lambda: Descent(direction(), search, lr, 1e-6 if name == "gd" else 1e-8)


def _search(given: str | _Search, method: str, domain: Domain) -> _Search:
    if isinstance(given, _Search):
        return given
    if choice("line_search", given, _SEARCHES) == "wolfe":
        # A path that bends at a bound may have no point at which its slope is small.
        return Wolfe(curvature=0.1 if method == "cg" else 0.9, strong=domain.plain)
    search: _Search = _SEARCHES[given]()
    return search


def _direction(name: str, size: int, options: Mapping[str, Any]) -> Callable[[], Direction]:
    if name == "lbfgs":
        refuse_options(name, options, {"memory"})
        memory = integer("memory", options.get("memory", 40 if size <= 1000 else 10), at_least=1)
        return functools.partial(LimitedMemoryBfgs, memory)
    if name == "newton":
        refuse_options(name, options, {"max_cg"})
        most = integer("max_cg", options.get("max_cg", min(4 * size + 10, 1000)), at_least=1)
        return functools.partial(Newton, most)
    refuse_options(name, options, set())
    return ConjugateGradient if name == "cg" else Direction


def _rule_steps(
    name: str, lr: LearningRate | None, options: Mapping[str, Any]
) -> Callable[[], Method]:
    preset, share = _RULES[name], _FIRST_STEP.get(name)
    own = preset.rule.settings.keys() - {"nesterov"} if preset.kernel.states else set()
    refuse_options(name, options, _RULE_OPTIONS | own)
    build = functools.partial(
        getattr(optimizers, preset.rule.name), **{**preset.settings, **options}
    )
    build(np.zeros(1), 1.0 if lr is None else lr)  # Checks the values before any evaluation.
    smooth = name != "subgradient"
    if lr is None:
        return functools.partial(TunedRuleSteps, build, share, smooth)
    return functools.partial(RuleSteps, build, lr, smooth)
