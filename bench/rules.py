"""The rules that PyTorch does not fuse on the CPU."""

import time
from functools import partial

import numpy as np

import downslope as ds
from bench import step_peers, training
from bench.harness import OURS, Bar, Contender, Workload
from bench.step_peers import Problem, on_tensors

# The matrices of a small transformer: 9.4 million values.
MATRICES = [(512, 1536), (512, 512), (512, 2048), (2048, 512)] * 3


def against_pytorch(name, shapes=MATRICES):
    import torch

    problem, theirs = Problem.random(name, shapes), getattr(torch.optim, name)
    variants = (
        {"": {}} if name == "Muon" else {f", foreach={f}": {"foreach": f} for f in (False, True)}
    )
    return {
        OURS: partial(on_tensors, problem, getattr(ds.torch, name)),
        **{
            f"PyTorch{label}": partial(on_tensors, problem, partial(theirs, **keywords))
            for label, keywords in variants.items()
        },
    }


def against_optax(rule):
    problem = Problem.random(rule, MATRICES)
    return {
        OURS: partial(step_peers.downslope, problem),
        "Optax": partial(step_peers.optax, problem),
    }


def against_schedulefree():
    import torch
    from schedulefree import AdamWScheduleFree

    def contender(kind, steps=10, **keywords):
        problem = Problem.random("schedule-free", MATRICES)
        params = [torch.tensor(array) for array in problem.weights]
        optimizer = kind(params, **keywords)
        optimizer.train()

        def timed_step():
            for param, gradient in zip(params, problem.gradients, strict=True):
                param.grad = torch.tensor(gradient)  # The package overwrites its gradients.
            start = time.perf_counter()
            optimizer.step()
            return time.perf_counter() - start

        return Contender(
            lambda: np.median([timed_step() for _ in range(steps)]),
            lambda: problem.change(params),
            self_timed=True,
        )

    return {
        OURS: partial(contender, ds.torch.ScheduleFreeAdamW),
        **{
            f"schedulefree, foreach={foreach}": partial(
                contender, AdamWScheduleFree, foreach=foreach
            )
            for foreach in (False, True)
        },
    }


def embedding_epochs():
    """One epoch after another of the same model, whose table gets sparse gradients."""
    import torch

    def contender(build):
        torch.manual_seed(0)
        model, batches, _ = training.embedding(torch, sparse=True)
        optimizer, losses = build(model.parameters(), lr=0.3), []

        def run():
            with torch.sparse.check_sparse_tensor_invariants(False):
                losses.append(np.mean(training.epoch(model, optimizer, batches)))
            facts["loss in the third epoch"] = f"{losses[:3][-1]:.3f}"

        return Contender(run, facts=(facts := {}))

    return {
        OURS: partial(contender, partial(ds.torch.Adagrad, rowwise=True)),
        "PyTorch Adagrad": partial(contender, torch.optim.Adagrad),
    }


PYTORCH_BARS = {
    "Adadelta": 4,
    "Adafactor": 4,
    "Adamax": 3,
    "ASGD": 1.5,
    "NAdam": 4,
    "RAdam": 4,
    "Rprop": 6,
}

WORKLOADS = [
    *(
        Workload(f"rule-{name.lower()}", partial(against_pytorch, name), [Bar(bar)])
        for name, bar in PYTORCH_BARS.items()
    ),
    # PyTorch's temporaries for this one do not fit in the cache.
    *(
        Workload(f"rule-{name.lower()}-one-matrix", partial(against_pytorch, name, [(3072, 3072)]))
        for name in PYTORCH_BARS
    ),
    # PyTorch multiplies in bfloat16, whatever the CPU, and may take a minute for all the matrices.
    Workload(
        "rule-muon", partial(against_pytorch, "Muon", MATRICES[:2]), tolerance=0.03, slow=True
    ),
    Workload("rule-lion", partial(against_optax, "lion"), [Bar(1.3)]),
    Workload("rule-lamb", partial(against_optax, "lamb"), [Bar(1.3)]),
    Workload("rule-schedule-free", against_schedulefree, [Bar(3)]),
    Workload("rule-rowwise-epoch", embedding_epochs, [Bar(1.5)], tolerance=None, slow=True),
]
