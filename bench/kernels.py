"""Workloads for projections and losses."""

from functools import partial

import numpy as np

import downslope as ds
from bench.harness import OURS, Bar, Contender, Workload

# How many entries survive a projection decides what a sort-free method costs: here a handful,
# about the square root of n, and about half.
INPUTS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "uniform": lambda rng, n: rng.random(n),
    "dense": lambda rng, n: rng.standard_normal(n) * (2.5 / n),
}


def simplex_by_sorting(x):
    descending = np.sort(x)[::-1]
    levels = (np.cumsum(descending) - 1) / np.arange(1, x.size + 1)
    return np.maximum(x - levels[np.count_nonzero(descending > levels) - 1], 0)


def l1_ball_by_sorting(x):
    return np.copysign(simplex_by_sorting(np.abs(x)), x)


def jitted(function, *arrays):
    import jax

    with jax.enable_x64():
        arrays = [jax.numpy.array(array) for array in arrays]
        compiled = jax.jit(function).lower(*arrays).compile()

    def run():
        return jax.block_until_ready(compiled(*arrays))

    if arrays[0].dtype == np.float64:
        run = jax.enable_x64()(run)
    return Contender(run)


def projection(kind, values, n):
    x = INPUTS[values](np.random.default_rng(0), n)
    ours, by_sorting = {
        "simplex": (ds.sets.Simplex(), simplex_by_sorting),
        "l1_ball": (ds.sets.L1Ball(), l1_ball_by_sorting),
    }[kind]

    def optax():
        import optax

        return jitted(getattr(optax.projections, f"projection_{kind}"), x)

    def pot():
        import ot

        return Contender(partial(ot.utils.proj_simplex, x))

    return {
        OURS: lambda: Contender(partial(ours.project, x)),
        "NumPy": lambda: Contender(partial(by_sorting, x)),
        "Optax": optax,
        **({"POT": pot} if kind == "simplex" else {}),
    }


def hinge(xp, y, pred):
    gap = 1 - y * pred
    return xp.maximum(gap, 0).mean(), (gap > 0) * (y * (-1 / y.size))


def absolute(xp, y, pred):
    residual = pred - y
    return xp.abs(residual).mean(), xp.sign(residual) / y.size


def logistic(xp, y, pred):
    margin = y * pred
    return xp.logaddexp(0, -margin).mean(), y / (1 + xp.exp(margin)) * (-1 / y.size)


def loss(ours, formula, n=2**20):
    rng = np.random.default_rng(0)
    y, pred = rng.choice(np.float32([-1, 1]), n), rng.standard_normal(n, np.float32)

    def jax():
        import jax

        return jitted(partial(formula, jax.numpy), y, pred)

    return {
        OURS: lambda: Contender(partial(ours.value_and_gradient, y, pred)),
        "NumPy": lambda: Contender(partial(formula, np, y, pred)),
        "JAX": jax,
    }


LOSS_BARS = [Bar(5, "NumPy"), Bar(1, "JAX")]

WORKLOADS = [
    *(
        Workload(
            f"{kind}-{values}-{n}", partial(projection, kind, values, n), [Bar(bar)], None, 1e-9
        )
        for kind in ("simplex", "l1_ball")
        for n, bar in ((1000, 10), (10**6, 15))
        for values in INPUTS
    ),
    Workload("hinge-2^20", partial(loss, ds.losses.Hinge(), hinge), LOSS_BARS),
    Workload("absolute-2^20", partial(loss, ds.losses.Absolute(), absolute), LOSS_BARS),
    Workload("logistic-2^20", partial(loss, ds.losses.Logistic(), logistic)),
]
