"""Turns the `method`, `lr`, `line_search` and `options` of `minimize` into a Method."""

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from downslope import optimizers
from downslope._engine.checks import choice, integer, number
from downslope._engine.rules import PRESETS
from downslope._engine.settings import LearningRate
from downslope.solve._methods.base import LOOSE_TOLERANCE, TIGHT_TOLERANCE, Method
from downslope.solve._methods.descent import Descent
from downslope.solve._methods.directions import (
    ConjugateGradient,
    Direction,
    LimitedMemoryBfgs,
    Newton,
)
from downslope.solve._methods.line_search import Armijo, Exact, Goldstein, Wolfe, _Search
from downslope.solve._methods.proximal import ProximalGradient
from downslope.solve._methods.rule_steps import RuleSteps, TunedRuleSteps
from downslope.solve._problem.domain import Domain

_RULES = {"gd": PRESETS["sgd"], "subgradient": PRESETS["sgd"], **PRESETS}
del _RULES["sgd"]
# Without `lr`, an adaptive rule first moves each entry by this share of the size of x. RMSProp's
# first steps are ten times its rate, and AdaGrad's soon fall far below it.
_FIRST_STEP = {"adagrad": 1.0, "rmsprop": 0.01, "adam": 0.1}
METHODS = ("auto", *_RULES, "cg", "newton", "lbfgs", "sqp", "interior-point", "anneal")
_SEARCHES = {"armijo": Armijo, "goldstein": Goldstein, "wolfe": Wolfe, "exact": Exact}
_RULE_OPTIONS = {"clip_norm", "clip_value"}
# L-BFGS keeps more pairs while they cost less than the loop around them does.
_FEW_VARIABLES, _MEMORY_IF_FEW, _MEMORY = 1000, 40, 10
# Rounding makes conjugate gradients take several times n products. The cap bounds one iteration.
_PRODUCTS_PER_VARIABLE, _SPARE_PRODUCTS, _MOST_PRODUCTS = 4, 10, 1000
# Conjugate directions need a more exact search than the others (Nocedal and Wright, section 3.1).
_CURVATURE, _CURVATURE_FOR_CG = 0.9, 0.1


def automatic(domain: Domain, has_hessian: bool, lr: object) -> str:
    if not domain.separable:
        return "nesterov" if lr is None else "gd"
    return "gd" if lr is not None else "newton" if has_hessian else "lbfgs"


# The first is a method of its own. The others need not settle on the minimum.
_NO_OPTIONS = {"nesterov", "cautious", "clip_update"}


def known_options(name: str, has_line_search: bool = False) -> set[str]:
    if name not in _RULES or (has_line_search and name in ("gd", "nesterov")):
        known = {"lbfgs": {"memory"}, "interior-point": {"memory"}, "newton": {"max_cg"}}
        return known.get(name, set())
    preset = _RULES[name]
    return _RULE_OPTIONS | (
        preset.rule.settings.keys() - _NO_OPTIONS if preset.kernel.states else set()
    )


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
    return lambda: Descent(
        direction(), search, lr, LOOSE_TOLERANCE if name == "gd" else TIGHT_TOLERANCE
    )


def _search(given: str | _Search, method: str, domain: Domain) -> _Search:
    if isinstance(given, _Search):
        return given
    if choice("line_search", given, _SEARCHES) == "wolfe":
        # A path that bends at a bound may have no point at which its slope is small.
        # And at a kink, the search for one would end on the kink, from where no step leads on.
        is_strong = domain.plain and method != "lbfgs"
        return Wolfe(
            curvature=_CURVATURE_FOR_CG if method == "cg" else _CURVATURE, strong=is_strong
        )
    search: _Search = _SEARCHES[given]()
    return search


def _direction(name: str, size: int, options: Mapping[str, Any]) -> Callable[[], Direction]:
    if name == "lbfgs":
        default = _MEMORY_IF_FEW if size <= _FEW_VARIABLES else _MEMORY
        memory = integer("memory", options.get("memory", default), at_least=1)
        return functools.partial(LimitedMemoryBfgs, min(memory, sys.maxsize), size)
    if name == "newton":
        default = min(_PRODUCTS_PER_VARIABLE * size + _SPARE_PRODUCTS, _MOST_PRODUCTS)
        most = integer("max_cg", options.get("max_cg", default), at_least=1)
        return functools.partial(Newton, most)
    return ConjugateGradient if name == "cg" else Direction


def _rule_steps(
    name: str, lr: LearningRate | None, options: Mapping[str, Any]
) -> Callable[[], Method]:
    preset, share = _RULES[name], _FIRST_STEP.get(name)
    build = functools.partial(
        getattr(optimizers, preset.rule.name), **{**preset.settings, **options}
    )
    build(np.zeros(1), 1.0 if lr is None else lr)  # Checks the values before any evaluation.
    smooth = name != "subgradient"
    if lr is None:
        return functools.partial(TunedRuleSteps, build, share, smooth)
    return functools.partial(RuleSteps, build, lr, smooth)
