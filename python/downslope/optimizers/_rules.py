"""The optimizers. Each is a signature and a docstring for an entry of the registry of rules."""

from typing import Unpack

from downslope._engine.rules import RULES
from downslope._engine.settings import LearningRate, SharedKeywords
from downslope.optimizers._base import Optimizer, Params


class SGD(Optimizer):
    """Gradient descent, with optional momentum: b = μb + (1 - dampening)·g, then w -= ηb.

    As in torch.optim.SGD, the first step is not dampened. With `nesterov`, w -= η(g + μb), and the
    array holds the look-ahead point. `lr_in_velocity` gives the textbook form v = μv - ηg, w += v,
    which differs once η varies. See `Optimizer` for the shared keywords.
    """

    _rule = RULES["SGD"]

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


class AdaGrad(Optimizer):
    """r += g², then w -= ηg / (√r + ε), with η = lr / (1 + t·lr_decay). Duchi et al., 2011.

    Equal to torch.optim.Adagrad. `eps_inside_sqrt` divides by √(r + ε) instead, as Optax does. See
    `Optimizer` for the shared keywords.
    """

    _rule = RULES["AdaGrad"]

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


class RMSProp(Optimizer):
    """r = αr + (1 - α)g², then w -= ηg / (√r + ε). Tieleman and Hinton, 2012.

    Equal to torch.optim.RMSprop. `centered` subtracts the squared running mean of g from r.
    `momentum` passes the quotient through a buffer. `eps_inside_sqrt` divides by √(r + ε) instead,
    as Optax does. See `Optimizer` for the shared keywords.
    """

    _rule = RULES["RMSProp"]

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


class Adam(Optimizer):
    """s = β₁s + (1 - β₁)g, r = β₂r + (1 - β₂)g², then w -= ηŝ / (√r̂ + ε). Kingma and Ba, 2015.

    A hat divides by 1 - βᵗ. Equal to torch.optim.Adam. `amsgrad` uses the largest r so far.
    `eps_inside_sqrt` divides by √(r̂ + ε) instead. See `Optimizer` for the shared keywords.
    """

    _rule = RULES["Adam"]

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
        }
        super().__init__(params, own, shared)


class AdamW(Adam):
    """Adam with decoupled decay: w *= 1 - η·weight_decay first. Loshchilov and Hutter, 2019.

    Equal to torch.optim.AdamW; `weight_decay` defaults to 0.01.
    """

    _rule = RULES["AdamW"]
