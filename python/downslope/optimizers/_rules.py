"""The optimizers. Each checks its own arguments and names its kernel."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

from downslope._checks import flag, number
from downslope.optimizers._base import Optimizer, Params
from downslope.optimizers._settings import LearningRate, Rule, SharedKeywords


def _eps_settings(keywords: Mapping[str, Any]) -> tuple[float, float]:
    return (
        number("eps", keywords["eps"], at_least=0),
        flag("eps_inside_sqrt", keywords["eps_inside_sqrt"]),
    )


class SGD(Optimizer):
    """Gradient descent, with optional momentum: b = μb + (1 - dampening)·g, then w -= ηb.

    As in torch.optim.SGD, the first step is not dampened. With `nesterov`, w -= η(g + μb), and the
    array holds the look-ahead point. `lr_in_velocity` gives the textbook form v = μv - ηg, w += v,
    which differs once η varies. See `Optimizer` for the shared keywords.
    """

    _algorithm = "SGD"

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        lr_in_velocity: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        own = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "nesterov": nesterov,
            "lr_in_velocity": lr_in_velocity,
        }
        super().__init__(params, own, shared)

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        momentum = number("momentum", keywords["momentum"], at_least=0, at_most=1)
        dampening = number("dampening", keywords["dampening"], at_least=0, at_most=1)
        nesterov = flag("nesterov", keywords["nesterov"])
        in_velocity = flag("lr_in_velocity", keywords["lr_in_velocity"])
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if momentum == 0:
            return Rule("sgd")
        return Rule(
            "nesterov" if nesterov else "momentum",
            (momentum, dampening, in_velocity),
            {"velocity" if in_velocity else "momentum_buffer": 0},
        )


class AdaGrad(Optimizer):
    """r += g², then w -= ηg / (√r + ε), with η = lr / (1 + t·lr_decay). Duchi et al., 2011.

    Equal to torch.optim.Adagrad. `eps_inside_sqrt` divides by √(r + ε) instead, as Optax does. See
    `Optimizer` for the shared keywords.
    """

    _algorithm = "AdaGrad"

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        own = {
            "lr": lr,
            "lr_decay": lr_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
        }
        super().__init__(params, own, shared)

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        lr_decay = number("lr_decay", keywords["lr_decay"], at_least=0)
        first = number(
            "initial_accumulator_value", keywords["initial_accumulator_value"], at_least=0
        )
        return Rule("adagrad", (lr_decay, *_eps_settings(keywords)), {"sum": first})


class RMSProp(Optimizer):
    """r = αr + (1 - α)g², then w -= ηg / (√r + ε). Tieleman and Hinton, 2012.

    Equal to torch.optim.RMSprop. `centered` subtracts the squared running mean of g from r.
    `momentum` passes the quotient through a buffer. `eps_inside_sqrt` divides by √(r + ε) instead,
    as Optax does. See `Optimizer` for the shared keywords.
    """

    _algorithm = "RMSProp"

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        own = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "momentum": momentum,
            "centered": centered,
            "eps_inside_sqrt": eps_inside_sqrt,
        }
        super().__init__(params, own, shared)

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        alpha = number("alpha", keywords["alpha"], at_least=0, below=1)
        momentum = number("momentum", keywords["momentum"], at_least=0, at_most=1)
        kernel, states = "rmsprop", {"square_avg": 0}
        if flag("centered", keywords["centered"]):
            kernel, states["grad_avg"] = kernel + "_centered", 0
        if momentum:
            kernel, states["momentum_buffer"] = kernel + "_momentum", 0
        return Rule(kernel, (alpha, *_eps_settings(keywords), momentum), states)


class Adam(Optimizer):
    """s = β₁s + (1 - β₁)g, r = β₂r + (1 - β₂)g², then w -= ηŝ / (√r̂ + ε). Kingma and Ba, 2015.

    A hat divides by 1 - βᵗ. Equal to torch.optim.Adam. `amsgrad` uses the largest r so far.
    `eps_inside_sqrt` divides by √(r̂ + ε) instead. See `Optimizer` for the shared keywords.
    """

    _algorithm = "Adam"

    def __init__(
        self,
        params: Params,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        amsgrad: bool = False,
        eps_inside_sqrt: bool = False,
        **shared: Unpack[SharedKeywords],
    ) -> None:
        own = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "eps_inside_sqrt": eps_inside_sqrt,
            **self._shared_defaults,
        }
        super().__init__(params, own, shared)

    _shared_defaults: Mapping[str, Any] = {}

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        try:
            beta1, beta2 = keywords["betas"]
        except (TypeError, ValueError):
            raise TypeError(f"betas must be a pair, not {keywords['betas']!r}") from None
        settings = (
            number("betas[0]", beta1, at_least=0, below=1),
            number("betas[1]", beta2, at_least=0, below=1),
            *_eps_settings(keywords),
        )
        states = {"exp_avg": 0, "exp_avg_sq": 0}
        if flag("amsgrad", keywords["amsgrad"]):
            return Rule("amsgrad", settings, {**states, "max_exp_avg_sq": 0})
        return Rule("adam", settings, states)


class AdamW(Adam):
    """Adam with decoupled decay: w *= 1 - η·weight_decay first. Loshchilov and Hutter, 2019.

    Equal to torch.optim.AdamW; `weight_decay` defaults to 0.01.
    """

    _algorithm = "AdamW"
    _shared_defaults: Mapping[str, Any] = {"weight_decay": 1e-2}

    @staticmethod
    def _rule(keywords: Mapping[str, Any]) -> Rule:
        return dataclasses.replace(Adam._rule(keywords), decoupled_decay=True)
