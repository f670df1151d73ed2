"""One optimizer step, as each library does it best."""

import functools
import logging
from dataclasses import dataclass

import numpy as np

import downslope as ds
from bench.harness import Contender, Missing

LR, MOMENTUM, DECAY, CLIP, EMA = 1e-2, 0.9, 1e-2, 1.0, 0.999
# The rule "recipe" is gradient clipping, AdamW and an EMA of the weights.


@dataclass
class Problem:
    rule: str
    weights: list[np.ndarray]
    gradients: list[np.ndarray]

    @classmethod
    def random(cls, rule, shapes):
        rng = np.random.default_rng(0)
        weights = [rng.random(shape, np.float32) - 0.5 for shape in shapes]
        return cls(rule, weights, [rng.standard_normal(shape, np.float32) for shape in shapes])

    def change(self, new_weights):
        """What the contenders must agree on."""
        pairs = zip(new_weights, self.weights, strict=True)
        return np.concatenate([(np.asarray(new) - old).ravel() for new, old in pairs])


def downslope(problem):
    weights = [array.copy() for array in problem.weights]
    build = {
        "sgd": ds.SGD,
        "momentum": functools.partial(ds.SGD, momentum=MOMENTUM),
        "adagrad": ds.AdaGrad,
        "rmsprop": ds.RMSProp,
        "adam": ds.Adam,
        "adamw": functools.partial(ds.AdamW, weight_decay=DECAY),
        "lion": functools.partial(ds.Lion, weight_decay=DECAY),
        "lamb": ds.LAMB,
        "recipe": functools.partial(
            ds.AdamW, weight_decay=DECAY, clip_norm=CLIP, average=ds.EMA(EMA)
        ),
    }[problem.rule]
    optimizer = build(weights, lr=LR)
    run = functools.partial(optimizer.step, problem.gradients)
    return Contender(run, lambda: problem.change(weights))


def on_tensors(problem, build, add_recipe=True):
    """Any optimizer with PyTorch's interface."""
    import torch

    params = [torch.tensor(array, requires_grad=True) for array in problem.weights]
    for param, gradient in zip(params, problem.gradients, strict=True):
        param.grad = torch.tensor(gradient)
    optimizer = build(params)
    run = optimizer.step
    if problem.rule == "recipe" and add_recipe:
        weights = [param.detach() for param in params]
        means = [weight.clone() for weight in weights]

        def run():
            torch.nn.utils.clip_grad_norm_(params, CLIP, foreach=True)
            optimizer.step()
            torch._foreach_lerp_(means, weights, 1 - EMA)

    return Contender(run, lambda: problem.change([param.detach().numpy() for param in params]))


def pytorch(problem):
    from torch import optim

    build = {
        "sgd": functools.partial(optim.SGD, fused=True),
        "momentum": functools.partial(optim.SGD, momentum=MOMENTUM, fused=True),
        "adagrad": functools.partial(optim.Adagrad, fused=True),
        "rmsprop": functools.partial(optim.RMSprop, foreach=True),
        "adam": functools.partial(optim.Adam, fused=True),
        "adamw": functools.partial(optim.AdamW, weight_decay=DECAY, fused=True),
        "recipe": functools.partial(optim.AdamW, weight_decay=DECAY, fused=True),
    }[problem.rule]
    return on_tensors(problem, functools.partial(build, lr=LR))


def deepspeed(problem):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    decay = DECAY if problem.rule in ("adamw", "recipe") else 0
    try:
        return on_tensors(problem, functools.partial(DeepSpeedCPUAdam, lr=LR, weight_decay=decay))
    except RuntimeError as error:
        raise Missing(f"its kernel did not compile: {error}") from error


def optax(problem):
    import jax
    import optax

    transform = {
        "sgd": optax.sgd(LR),
        "momentum": optax.sgd(LR, MOMENTUM),
        "adagrad": optax.adagrad(LR, initial_accumulator_value=0, eps=1e-20),
        "rmsprop": optax.rmsprop(LR, decay=0.99, eps_in_sqrt=False),
        "adam": optax.adam(LR),
        "adamw": optax.adamw(LR, weight_decay=DECAY),
        "lion": optax.lion(LR, weight_decay=DECAY),
        "lamb": optax.lamb(LR),
        "recipe": optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(LR, weight_decay=DECAY)),
    }[problem.rule]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carried, gradients):
        weights, state, means = carried
        updates, state = transform.update(gradients, state, weights)
        weights = optax.apply_updates(weights, updates)
        return weights, state, means and optax.incremental_update(weights, means, 1 - EMA)

    def device(arrays):
        return [jax.numpy.array(array) for array in arrays]

    weights, gradients = device(problem.weights), device(problem.gradients)
    means = device(problem.weights) if problem.rule == "recipe" else None
    carried = weights, transform.init(weights), means

    def run():
        nonlocal carried
        carried = step(carried, gradients)

    return Contender(
        run, lambda: problem.change(carried[0]), lambda: jax.block_until_ready(carried)
    )
