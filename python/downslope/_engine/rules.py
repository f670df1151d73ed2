"""The registry of update rules. Every front end reads it, and none knows a rule by itself.

A rule's entry names its settings, each with a default and a check, and turns their values into a
`Kernel`: a functor of cpp/kernels/rules.h, with its constants and its state arrays.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal

from downslope._engine import prodigy
from downslope._engine.rule_parts import (
    COUPLING_SET,
    IN_BACKWARD,
    SCHEDULE,
    Choice,
    Count,
    Kernel,
    NoneOr,
    Number,
    Numbers,
    Rule,
    Setting,
    Shape,
    State,
    Switch,
)


def _size(default: float) -> Number:
    return Number(default, at_least=0)


def _fraction(default: float) -> Number:
    return Number(default, at_least=0, at_most=1)


def _decay_rate(default: float) -> Number:
    return Number(default, at_least=0, below=1)


def _betas(first: float, second: float) -> Numbers:
    return Numbers(_decay_rate(first), _decay_rate(second))


def _epsilon(default: float) -> dict[str, Setting]:
    return {"eps": Number(default, at_least=0), "eps_inside_sqrt": Switch()}


def _momentum_carry(momentum: float, dampening: float = 0.0) -> Callable[[float], float]:
    def carry(steps: float) -> float:
        older, mu = max(steps - 1, 0), min(abs(momentum), 1)
        later = older if mu == 1 else (1 - mu**older) / (1 - mu)
        return float(mu**older + (1 - dampening) * later) if steps else 0.0  # The first is whole.

    return carry


def _for_vectors(kernel: Kernel) -> Callable[[Shape], Kernel | None]:
    return lambda shape: kernel if len(shape) < 2 else None


def _on_whole_arrays(*arguments: Any, **keywords: Any) -> Kernel:
    return replace(Kernel(*arguments, **keywords), moves_all_rows=True, reduced_axes=range)


def _without_a_metric(reason: str) -> dict[str, str]:
    return dict.fromkeys(("l1", COUPLING_SET), f"{reason}, so it would settle on the wrong point")


_CAUTION = _without_a_metric("with cautious=True, it masks its step by the gradient's signs")


def _sgd(s: SimpleNamespace) -> Kernel:
    if s.momentum == 0:
        return Kernel("sgd")
    return Kernel(
        "nesterov" if s.nesterov else "momentum",
        (s.momentum, s.dampening, s.lr_in_velocity),
        (State("velocity" if s.lr_in_velocity else "momentum_buffer", 1, signed=True),),
        carry=_momentum_carry(s.momentum, s.dampening),
        moves_all_rows_in_pytorch=True,
    )


def _check_sgd(s: SimpleNamespace) -> None:
    if s.nesterov and (s.momentum == 0 or s.dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")


def _adagrad(s: SimpleNamespace) -> Kernel:
    total = State("sum", 2, s.initial_accumulator_value)
    plain = Kernel("adagrad", (s.lr_decay, s.eps, s.eps_inside_sqrt), (total,))
    if not s.rowwise:
        return plain
    return Kernel(
        "rowwise_adagrad",
        plain.constants,
        (replace(total, shape=lambda shape: shape[:1], narrowest=None),),
        variant=_for_vectors(plain),
        needs_c_order=True,
        reduced_axes=lambda ndim: range(1, ndim),
    )


def _rmsprop(s: SimpleNamespace) -> Kernel:
    name, states = "rmsprop", [State("square_avg", 2)]
    if s.centered:
        # The variance is the difference of these two, which even 16 bits would round to zero.
        mean = State("grad_avg", 1, narrowest=None, signed=True)
        name, states = f"{name}_centered", [replace(states[0], narrowest=None), mean]
    if s.momentum > 0:
        name, states = f"{name}_momentum", [*states, State("momentum_buffer", 0, signed=True)]
    constants = s.alpha, s.eps, s.eps_inside_sqrt, max(s.momentum, 0)
    return Kernel(name, constants, tuple(states), carry=_momentum_carry(constants[-1]))


_MOMENTS = State("exp_avg", 1, signed=True), State("exp_avg_sq", 2)


def _adam(s: SimpleNamespace, decay: Literal["coupled", "decoupled"] = "coupled") -> Kernel:
    name, constants, states = "adam", (*s.betas, s.eps, s.eps_inside_sqrt, False), [*_MOMENTS]
    if s.amsgrad:
        # A running maximum keeps every rounding error that goes up, its own and those it reads.
        largest = State("max_exp_avg_sq", 2, narrowest="bfloat16")
        name, states[1:] = "amsgrad", [replace(states[1], narrowest=None), largest]
    if not s.cautious and s.clip_update is None:
        return Kernel(name, constants, tuple(states), decay)
    restraint = s.cautious, s.clip_update or math.inf, s.weight_decay * (decay == "decoupled")
    refuses = _CAUTION if s.cautious else {}
    return _on_whole_arrays(
        f"restrained_{name}", constants + restraint, tuple(states), decay, refuses=refuses
    )


def _adadelta(s: SimpleNamespace) -> Kernel:
    # The mean of its steps feeds on itself and on the other mean, so rounding errors never fade.
    states = (
        State("square_avg", 2, narrowest="bfloat16"),
        State("acc_delta", 0, narrowest="bfloat16"),
    )
    return Kernel("adadelta", (s.rho, s.eps), states)


def _adamax(s: SimpleNamespace) -> Kernel:
    return Kernel("adamax", (*s.betas, s.eps), (_MOMENTS[0], State("exp_inf", 1)))


def _radam(s: SimpleNamespace) -> Kernel:
    constants = *s.betas, s.eps, s.eps_inside_sqrt
    return Kernel(
        "radam", constants, _MOMENTS, "decoupled" if s.decoupled_weight_decay else "coupled"
    )


def _nadam(s: SimpleNamespace) -> Kernel:
    like = _radam(s)
    constants, product = (*like.constants, s.momentum_decay), State("mu_product", 0, 1.0)
    return replace(like, name="nadam", constants=constants, scalars=(product,))


def _asgd(s: SimpleNamespace) -> Kernel:
    return Kernel(
        "asgd",
        (s.lambd, s.alpha, s.t0),
        (State("ax", 0, narrowest=None),),
        scalars=(State("eta", 0, None), State("mu", 0, 1.0)),
        moves_all_rows=True,
        average="ax",
    )


def _rprop(s: SimpleNamespace) -> Kernel:
    states = State("prev", 1, signed=True), State("step_size", 0, None)
    return Kernel("rprop", (*s.etas, *s.step_sizes), states)


def _check_rprop(s: SimpleNamespace) -> None:
    if s.step_sizes[0] > s.step_sizes[1]:
        raise ValueError(f"step_sizes must be the least and then the greatest, not {s.step_sizes}")


def _adafactor(s: SimpleNamespace) -> Kernel:
    constants = s.beta2_decay, -1 if s.eps[0] is None else s.eps[0], s.eps[1], s.d
    rows = State("row_var", 2, shape=lambda shape: (*shape[:-1], 1), narrowest=None)
    columns = State("col_var", 2, shape=lambda shape: (*shape[:-2], 1, shape[-1]), narrowest=None)
    vector = _on_whole_arrays("adafactor_vector", states=(State("variance", 2),))
    return _on_whole_arrays(
        "adafactor",
        constants,
        (rows, columns),
        "decoupled",
        variant=_for_vectors(vector),
        needs_c_order=True,
    )


_MUON_STATES = (State("momentum_buffer", 1, signed=True),)


def _muon(s: SimpleNamespace) -> Kernel:
    kernel = _on_whole_arrays("muon", (s.momentum, s.nesterov), _MUON_STATES, "decoupled")
    return replace(kernel, transform="newton_schulz", gathers=True, needs_matrices=True)


def _sides_of(shape: Shape) -> tuple[int, int]:
    """Its rows and columns. A vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def _muon_adamw(s: SimpleNamespace) -> Kernel:
    constants = *s.betas, s.eps, False, False, s.momentum, s.momentum_warmup
    adamw = Kernel("adam", constants, _MOMENTS, "decoupled")
    muon = _on_whole_arrays("muon_after_adam", constants, _MUON_STATES, "decoupled")
    muon = replace(muon, transform="polar_express", gathers=True)

    def variant(shape: Shape) -> Kernel:
        if len(shape) < 2 or not (min(_sides_of(shape)) > 1 if s.use_muon is None else s.use_muon):
            return adamw
        return replace(muon, needs_c_order=len(shape) > 2)

    return replace(muon, variant=variant, layout=(s.use_muon,))


SOAP_FACTORS, SOAP_BASES = ("row_factor", "column_factor"), ("row_basis", "column_basis")


def _soap(s: SimpleNamespace) -> Kernel:
    constants, limit = (*s.betas, s.eps), s.max_precond_dim

    def square(axis: int) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        return lambda shape: (_sides_of(shape)[axis],) * 2

    def rotating(axes: list[int]) -> Kernel:
        squares = (
            State(names[axis], degree, 0, square(axis), None, holder="transform")
            for axis in axes
            for names, degree in ((SOAP_FACTORS, 2), (SOAP_BASES, 0))
        )
        states = *(replace(moment, holder="inner") for moment in _MOMENTS), *squares
        kernel = _on_whole_arrays("transformed", constants, states, "decoupled", needs_c_order=True)
        return replace(kernel, transform="soap", inner_rule="adam")

    def variant(shape: Shape) -> Kernel:
        sides = _sides_of(shape)
        axes = [axis for axis in (0, 1) if min(sides) > 1 and sides[axis] <= limit]
        return rotating(axes) if axes else Kernel("adam", constants, _MOMENTS, "decoupled")

    return replace(rotating([0, 1]), variant=variant, layout=(limit,))


def _prodigy(s: SimpleNamespace) -> Kernel:
    """Its constants change in each step: see `prodigy.Distance`."""

    def sliced(shape: Shape) -> Shape:
        return shape if s.slice_p == 1 else (-(-math.prod(shape) // s.slice_p),)

    sums = (State(n, d, 0, sliced, None, holder="totals") for n, d in (("s", 1), ("p0", 0)))
    # Noisy steps would feed back into the estimate of the rate.
    moments = (replace(moment, narrowest="bfloat16") for moment in _MOMENTS)
    kernel = Kernel("prodigy", (), (*moments, *sums), "decoupled" if s.decouple else "coupled")
    kernel = replace(kernel, moves_all_rows=True, stride=s.slice_p, layout=(s.slice_p,))
    return kernel if s.slice_p == 1 else replace(kernel, needs_c_order=True, reduced_axes=range)


def _lion(s: SimpleNamespace) -> Kernel:
    if s.cautious:
        return _on_whole_arrays(
            "cautious_lion", s.betas, _MOMENTS[:1], "decoupled", refuses=_CAUTION
        )
    return Kernel("lion", s.betas, _MOMENTS[:1], "decoupled")


def _lamb(s: SimpleNamespace) -> Kernel:
    constants = *s.betas, s.eps, False, False, s.weight_decay
    return _on_whole_arrays("lamb", constants, _MOMENTS, "own")


def _schedule_free(s: SimpleNamespace) -> Kernel:
    """Its last two constants change in each step: see `schedule_free.begin_step`."""
    constants, states = (
        (*s.betas, s.eps, s.weight_decay),
        (State("z", 0, narrowest=None), _MOMENTS[1]),
    )
    return Kernel("schedule_free", constants, states, "own", moves_all_rows=True)


_ADAM_SETTINGS: dict[str, Setting] = {
    "betas": _betas(0.9, 0.999),
    "amsgrad": Switch(),
    **_epsilon(1e-8),
    "cautious": Switch(),
    "clip_update": NoneOr(Number(1.0, above=0, finite=False)),
}
_CHOICE_OF_DECAY: dict[str, Setting] = {
    "betas": _betas(0.9, 0.999),
    "decoupled_weight_decay": Switch(),
    **_epsilon(1e-8),
}

_ENTRIES = (
    Rule(
        "SGD",
        {
            "momentum": _fraction(0.0),
            "dampening": _fraction(0.0),
            "nesterov": Switch(),
            "lr_in_velocity": Switch(),
        },
        _sgd,
        check=_check_sgd,
        counts_steps=False,
    ),
    Rule(
        "AdaGrad",
        {
            "lr_decay": Number(0.0, at_least=0),
            "initial_accumulator_value": Number(0.0, at_least=0),
            **_epsilon(1e-10),
            "rowwise": Switch(),
        },
        _adagrad,
    ),
    Rule(
        "RMSProp",
        {
            "alpha": _decay_rate(0.99),
            "momentum": _fraction(0.0),
            "centered": Switch(),
            **_epsilon(1e-8),
        },
        _rmsprop,
    ),
    Rule("Adam", _ADAM_SETTINGS, _adam),
    Rule("AdamW", _ADAM_SETTINGS, lambda s: _adam(s, "decoupled"), weight_decay=1e-2),
    Rule("Adadelta", {"rho": _fraction(0.9), "eps": _size(1e-6)}, _adadelta),
    Rule("Adamax", {"betas": _betas(0.9, 0.999), "eps": _size(1e-8)}, _adamax),
    Rule("NAdam", {**_CHOICE_OF_DECAY, "momentum_decay": _size(4e-3)}, _nadam),
    Rule("RAdam", _CHOICE_OF_DECAY, _radam),
    Rule(
        "ASGD",
        {"lambd": _size(1e-4), "alpha": _size(0.75), "t0": Number(1e6)},
        _asgd,
        refuses={"state_dtype": "its only state is an average, which needs all its digits"},
    ),
    Rule(
        "Rprop",
        {
            "etas": Numbers(Number(0.5, above=0, below=1), Number(1.2, above=1)),
            "step_sizes": Numbers(_size(1e-6), Number(50, above=0, finite=False)),
        },
        _rprop,
        check=_check_rprop,
        refuses={
            SCHEDULE: "lr is only the size of its first step",
            **_without_a_metric("it steps by the signs of the gradient alone"),
        },
    ),
    Rule(
        "Adafactor",
        {
            "beta2_decay": Number(-0.8, at_most=0),
            "eps": Numbers(NoneOr(_size(0)), _size(1e-3)),
            "d": Number(1.0, at_least=1),
        },
        _adafactor,
    ),
    Rule(
        "Muon",
        {
            "momentum": _fraction(0.95),
            "nesterov": Switch(True),
            "ns_coefficients": Numbers(Number(3.4445), Number(-4.775), Number(2.0315)),
            "eps": _size(1e-7),
            "ns_steps": Count(5, at_most=99),
            "adjust_lr_fn": Choice(None, "original", "match_rms_adamw"),
        },
        _muon,
        weight_decay=0.1,
        refuses=_without_a_metric("it steps along an orthogonalized gradient"),
        counts_steps=False,
    ),
    Rule(
        "MuonAdamW",
        {
            "betas": _betas(0.9, 0.95),
            "momentum": _fraction(0.95),
            "eps": _size(1e-8),
            "momentum_warmup": Count(300),
            "use_muon": NoneOr(Switch()),
        },
        _muon_adamw,
        weight_decay=0.01,
        refuses=_without_a_metric("it steps along an orthogonalized gradient"),
        format=3,
    ),
    Rule(
        "SOAP",
        {
            "betas": _betas(0.95, 0.95),
            "eps": _size(1e-8),
            "precondition_frequency": Count(20, at_least=1),
            "max_precond_dim": Count(1024),
        },
        _soap,
        weight_decay=0.01,
        refuses=_without_a_metric("it scales its steps in a rotated basis"),
        format=3,
    ),
    Rule(
        "Prodigy",
        {
            "betas": _betas(0.9, 0.999),
            "beta3": NoneOr(_fraction(1.0)),
            "eps": Number(1e-8, above=0),
            "decouple": Switch(True),
            "use_bias_correction": Switch(),
            "safeguard_warmup": Switch(),
            "d0": Number(1e-6, above=0),
            "d_coef": Number(1.0, above=0),
            "growth_rate": Number(math.inf, at_least=1, finite=False),
            "slice_p": Count(1, at_least=1),
        },
        _prodigy,
        refuses={
            IN_BACKWARD: "its rate depends on all the gradients of a step",
            **dict.fromkeys(
                ("l1", COUPLING_SET), "its estimate of the rate rests on the gradients alone"
            ),
        },
        totals=prodigy.Distance,
        format=3,
    ),
    Rule("Lion", {"betas": _betas(0.9, 0.99), "cautious": Switch()}, _lion),
    Rule("LAMB", {"betas": _betas(0.9, 0.999), "eps": _size(1e-6)}, _lamb),
    Rule(
        "ScheduleFreeAdamW",
        {
            "betas": Numbers(Number(0.9, above=0, at_most=1), _decay_rate(0.999)),
            "eps": _size(1e-8),
            "warmup_steps": _size(0),
            "r": Number(0.0),
            "weight_lr_power": _size(2.0),
        },
        _schedule_free,
        refuses={
            "average": "it keeps an average of its own, which eval() puts into the parameters",
            **dict.fromkeys(("l1", "project"), "the parameters are a blend of two iterates"),
        },
    ),
)
RULES: Mapping[str, Rule] = {rule.name: rule for rule in _ENTRIES}


# PyTorch alone has it as a class. It differs from Adam in where it adds ε.
SPARSE_ADAM = Rule(
    "SparseAdam",
    {"betas": _betas(0.9, 0.999), "eps": _size(1e-8)},
    lambda s: Kernel("adam", (*s.betas, s.eps, False, True), _MOMENTS, needs_c_order=True),
    refuses=dict.fromkeys(("weight_decay", "l1"), "it would move rows that have no gradient"),
    is_sparse_only=True,
)


@dataclass(frozen=True)
class Preset:
    """A rule with some settings fixed, which `minimize` and the linear models offer by name."""

    rule: Rule
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kernel(self) -> Kernel:
        return self.rule.kernel(self.settings)


PRESETS: Mapping[str, Preset] = {
    "sgd": Preset(RULES["SGD"]),
    "momentum": Preset(RULES["SGD"], {"momentum": 0.9}),
    "nesterov": Preset(RULES["SGD"], {"momentum": 0.9, "nesterov": True}),
    "adagrad": Preset(RULES["AdaGrad"]),
    "rmsprop": Preset(RULES["RMSProp"]),
    "adam": Preset(RULES["Adam"]),
}
