"""Workloads for the optimizer step, in float32 with the default checks on."""

import itertools
import time
from functools import partial

import numpy as np

import downslope as ds
from bench import floor, step_peers
from bench.harness import BARE, FLOOR, OURS, Bar, Contender, Workload
from bench.step_peers import LR, Problem

LARGE = 2**26
NEAR_FLOOR, NEAR_BARE = Bar(0.9, FLOOR), Bar(0.9, BARE)


def step_workload(name, rule, shapes, bars=(), *, plotted=False):
    size = sum(np.prod(shape) for shape in shapes).item()

    def contenders():
        problem = Problem.random(rule, shapes)
        found = {
            OURS: partial(step_peers.downslope, problem),
            "PyTorch": partial(step_peers.pytorch, problem),
            "Optax": partial(step_peers.optax, problem),
        }
        if rule in ("adam", "adamw", "recipe"):
            found["DeepSpeed"] = partial(step_peers.deepspeed, problem)
        if NEAR_FLOOR in bars or (plotted and size >= 2**16):
            found |= floor.memory_floor(problem)
        if plotted:
            found |= floor.bare_loop(problem)
        return found

    return Workload(name, contenders, list(bars), size if plotted else None, slow=size > 2**22)


def against_the_bare_loop(rule, power, threads):
    def contenders():
        problem = Problem.random(rule, [2**power])
        return {OURS: partial(step_peers.downslope, problem), **floor.bare_loop(problem)}

    return Workload(f"bare-{rule}-2^{power}-on-{threads}", contenders, [NEAR_BARE], threads=threads)


def with_options(size=2**18):
    """What each option adds to a step of Adam in cache."""
    problem = Problem.random("adam", [size])
    options = {
        "no option": {},
        "weight_decay": {"weight_decay": 0.01},
        "clip_value": {"clip_value": 1},
        "average": {"average": ds.EMA(0.999)},
        "clip_norm": {"clip_norm": 1},
        "l1 and a box": {"l1": 1e-3, "project": ds.sets.Box(-1, 1)},
    }

    def build(keywords):
        optimizer = ds.Adam(problem.weights[0].copy(), LR, **keywords)
        return Contender(partial(optimizer.step, problem.gradients[0]))

    built = {f"{OURS}, {name}": partial(build, keywords) for name, keywords in options.items()}
    return {OURS: built.pop(f"{OURS}, no option"), **built}


def after_zero_gradients():
    """The first moments pass through the subnormal range some 850 steps after the last gradient."""
    size = 2**18
    gradient, zero = np.ones(size, np.float32), np.zeros(size, np.float32)

    def build(first, last):
        def run():
            optimizer = ds.Adam(np.ones(size, np.float32))
            optimizer.step(gradient)
            for _ in range(first):
                optimizer.step(zero)
            start = time.perf_counter()
            for _ in range(first, last):
                optimizer.step(zero)
            return (time.perf_counter() - start) / (last - first)

        return Contender(run, self_timed=True)

    return {OURS: partial(build, 800, 1200), f"{OURS}, first steps": partial(build, 10, 410)}


def sparse_rows(table_rows=10**6, width=64, touched=4096):
    """Each step touches other rows, as training does, so that they come from memory."""
    rng = np.random.default_rng(0)
    table = rng.random((table_rows, width), np.float32)
    batches = rng.integers(table_rows, size=(256, touched))
    values = rng.standard_normal((touched, width), np.float32)

    def ours():
        weights = table.copy()
        optimizer, rows = ds.Adam(weights, LR), itertools.cycle(batches)
        return Contender(
            lambda: optimizer.step(ds.Rows(next(rows), values)), lambda: weights - table
        )

    def pytorch():
        import torch

        weights = torch.tensor(table, requires_grad=True)
        optimizer = torch.optim.SparseAdam([weights], LR)
        shared = {"values": torch.tensor(values), "size": table.shape, "check_invariants": False}
        gradients = itertools.cycle(
            [torch.sparse_coo_tensor(torch.tensor(batch[None]), **shared) for batch in batches]
        )

        def run():
            weights.grad = next(gradients)
            optimizer.step()

        return Contender(run, lambda: weights.detach().numpy() - table)

    return {OURS: ours, "PyTorch SparseAdam": pytorch}


ADAM_BARS = {10: [Bar(15)], 16: [Bar(3)], 20: [Bar(1.7)], 26: [Bar(1.1), NEAR_FLOOR]}

WORKLOADS = [
    *(
        step_workload(f"adam-2^{power}", "adam", [2**power], ADAM_BARS.get(power, ()), plotted=True)
        for power in (10, 13, 16, 18, 20, 22, 24, 26)
    ),
    *(step_workload(f"adamw-2^{power}", "adamw", [2**power], [Bar(1.8)]) for power in (18, 20)),
    *(
        against_the_bare_loop(*case)
        for case in itertools.product(("adamw", "momentum", "rmsprop"), (16, 18, 20), (1, 2))
    ),
    Workload(
        "adam-options",
        with_options,
        [Bar(0, f"{OURS}, {name}") for name in ("weight_", "clip_v", "average", "clip_n", "l1")],
        tolerance=None,
        threads=1,
    ),
    step_workload("adam-300x4096", "adam", [4096] * 300, [Bar(8)]),
    step_workload("sgd-2^26", "sgd", [LARGE], [Bar(1), NEAR_FLOOR]),
    step_workload("momentum-2^26", "momentum", [LARGE], [Bar(1), NEAR_FLOOR]),
    step_workload("adagrad-2^26", "adagrad", [LARGE], [Bar(1), NEAR_FLOOR]),
    step_workload("rmsprop-2^26", "rmsprop", [LARGE], [Bar(1), Bar(5, "PyTorch"), NEAR_FLOOR]),
    step_workload("clip-adamw-ema-2^20", "recipe", [2**20], [Bar(3)]),
    step_workload("clip-adamw-ema-2^26", "recipe", [LARGE], [Bar(1.6)]),
    Workload("adam-zero-gradients", after_zero_gradients, [Bar(1 / 1.1, OURS)], tolerance=None),
    Workload("adam-rows", sparse_rows, [Bar(6)], slow=True),
]
