"""`downslope.torch`: its step, whole training loops, and its threads beside PyTorch's."""

import json
import subprocess
import sys
import time
from functools import partial

import numpy as np

import downslope as ds
from bench import datasets, step_peers
from bench.harness import OURS, Bar, Table, Workload
from bench.report import duration
from bench.step_peers import CLIP, DECAY, EMA, LR, Problem

_BLOCK = [(768, 2304), 2304, (768, 768), (768, 3072), 3072, (3072, 768), *[768] * 6]
DISTILGPT2 = [(50257, 768), (1024, 768), *_BLOCK * 6, 768, 768]
SMALL_TENSORS = np.random.default_rng(0).integers(500, 7000, 300).tolist()


def step(rule, shapes):
    problem = Problem.random(rule, shapes)
    recipe = {"clip_norm": CLIP, "average": ds.EMA(EMA)} if rule == "recipe" else {}

    def ours():
        build = partial(ds.torch.AdamW, lr=LR, weight_decay=DECAY, **recipe)
        return step_peers.on_tensors(problem, build, add_recipe=False)

    return {OURS: ours, "PyTorch": partial(step_peers.pytorch, problem)}


def mlp(torch):
    """One epoch of a 784-1024-1024-10 network on Fashion-MNIST, in batches of 64."""
    X, y = map(torch.from_numpy, datasets.fashion())
    nn = torch.nn
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    batches = (((X[rows],), y[rows]) for rows in torch.randperm(len(X)).split(64))
    return nn.Sequential(*hidden, nn.Linear(1024, 10)), batches, 1e-3


def embedding(torch, sparse=False):
    """One epoch of a bag of 64-wide word vectors that sorts WordNet glosses, in batches of 256."""
    from sklearn.feature_extraction.text import CountVectorizer

    texts, files = datasets.glosses()
    words = CountVectorizer().fit_transform(texts)

    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.EmbeddingBag(words.shape[1], 64, sparse=sparse)
            self.head = torch.nn.Linear(64, 45)

        def forward(self, indices, starts):
            return self.head(self.table(indices, starts))

    parts = [
        (words[rows], files[rows])
        for rows in map(np.asarray, torch.randperm(len(files)).split(256))
    ]
    batches = [
        ((torch.tensor(X.indices), torch.tensor(X.indptr[:-1])), torch.tensor(y)) for X, y in parts
    ]
    return Bag(), batches, 2e-2


MODELS = {"MLP": mlp, "embedding": embedding, "embedding, sparse": partial(embedding, sparse=True)}


def epoch(model, optimizer, batches):
    """Returns each batch's loss."""
    from torch.nn.functional import cross_entropy

    losses = []
    for inputs, labels in batches:
        optimizer.zero_grad()
        loss = cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def loop(model_name, optimizer_name):
    import torch

    torch.manual_seed(0)
    model, batches, lr = MODELS[model_name](torch)
    optimizer = {
        "torch.optim, default": torch.optim.Adam,
        "torch.optim, fused": partial(torch.optim.Adam, fused=True),
        OURS: ds.torch.Adam,
    }[optimizer_name](model.parameters(), lr)
    with open("/proc/self/clear_refs", "w") as file:  # Forget the peak of loading the data.
        file.write("5")
    start = time.perf_counter()
    losses = epoch(model, optimizer, batches)
    with open("/proc/self/status") as file:
        peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))
    print(json.dumps([time.perf_counter() - start, peak * 1024, np.mean(losses[-50:])]))


def in_a_new_process(model_name, optimizer_name, first):
    code = (
        f"import {first}; from bench.training import loop; loop({model_name!r}, {optimizer_name!r})"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def loops(rounds=3):
    datasets.fashion(), datasets.glosses()  # Raise here if they are missing.
    peers = [(name, "torch") for name in ("torch.optim, default", "torch.optim, fused")]
    runs = [(model, *peer) for model in ("MLP", "embedding") for peer in (*peers, (OURS, "torch"))]
    runs.insert(3, ("MLP", OURS, "downslope"))
    runs.append(("embedding, sparse", OURS, "torch"))
    figures = np.median([[in_a_new_process(*run) for run in runs] for _ in range(rounds)], axis=0)
    yield "model", "Adam from", "imported first", "one epoch", "peak memory", "final loss"
    for run, (seconds, peak, loss) in zip(runs, figures, strict=True):
        yield *run, duration(seconds), f"{peak / 1e6:.0f} MB", f"{loss:.3f}"


WORKLOADS = [
    Workload("torch-adamw-4-tiny", partial(step, "adamw", [(16, 8), 16, (1, 16), 1]), [Bar(4)]),
    Workload("torch-adamw-300-small", partial(step, "adamw", SMALL_TENSORS), [Bar(4)]),
    Workload("torch-adamw-distilgpt2", partial(step, "adamw", DISTILGPT2), [Bar(1.1)], slow=True),
    Workload("torch-recipe-distilgpt2", partial(step, "recipe", DISTILGPT2), [Bar(1.5)], slow=True),
    Table("torch-training-loops", loops),
]
