"""`downslope.torch`: its step, whole training loops, and its threads beside PyTorch's."""

import resource
import time
from functools import partial

import numpy as np

import downslope as ds
from bench import datasets, step_peers
from bench.harness import OURS, Bar, Table, Workload
from bench.processes import idle_memory, in_a_new_process, memory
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

    peers = {"PyTorch": step_peers.pytorch, "DeepSpeed": step_peers.deepspeed}
    return {OURS: ours, **{name: partial(peer, problem) for name, peer in peers.items()}}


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
    idle_memory()  # Forgets the peak of loading the data.
    start = time.perf_counter()
    losses = epoch(model, optimizer, batches)
    return time.perf_counter() - start, memory("VmHWM"), np.mean(losses[-50:])


def loops(rounds=3):
    datasets.fashion(), datasets.glosses()  # Raise here if they are missing.
    peers = [(name, "torch") for name in ("torch.optim, default", "torch.optim, fused")]
    runs = [(model, *peer) for model in ("MLP", "embedding") for peer in (*peers, (OURS, "torch"))]
    runs.insert(3, ("MLP", OURS, "downslope"))
    runs.append(("embedding, sparse", OURS, "torch"))
    rounds = [
        [in_a_new_process(loop, *run[:2], first=run[2]) for run in runs] for _ in range(rounds)
    ]
    figures = np.median(rounds, axis=0)
    yield "model", "Adam from", "imported first", "one epoch", "peak memory", "final loss"
    for run, (seconds, peak, loss) in zip(runs, figures, strict=True):
        yield *run, duration(seconds), f"{peak / 1e6:.0f} MB", f"{loss:.3f}"


PRETRAINED = {
    "DistilGPT-2": ("AutoModelForCausalLM", "distilbert/distilgpt2", (2, 64)),
    "MiniLM": (
        "AutoModelForSequenceClassification",
        "sentence-transformers/all-MiniLM-L6-v2",
        (8, 32),
    ),
}


def whole_step(model_name, ours, keep_memory, steps=10):
    """Forward, backward, clipping and AdamW. Returns the time, the page faults and the peak."""
    import torch
    import transformers

    kind, name, batch = PRETRAINED[model_name]
    kind, idle = getattr(transformers, kind), idle_memory()
    if keep_memory:
        ds.keep_freed_memory()
    torch.manual_seed(0)
    model, times = kind.from_pretrained(name).train(), []
    tokens = torch.randint(1000, 20000, batch)
    labels = tokens if model.can_generate() else tokens[:, 0] % 2
    if ours:
        optimizer = ds.torch.AdamW(model.parameters(), 1e-5, clip_norm=CLIP)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for _ in range(3 + steps):
        start = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model(tokens, labels=labels).loss.backward()
        if not ours:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        end = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        times.append(np.subtract(end, start))
    return *np.median(times[3:], axis=0), memory("VmHWM") - idle


def whole_steps(rounds=3):
    runs = [(ours, keep) for ours in (False, True) for keep in (False, True)]
    yield (
        "model",
        "AdamW from",
        "keep_freed_memory",
        "a step",
        "ratio",
        "page faults",
        "peak memory",
    )
    for model in PRETRAINED:
        measured = [
            [in_a_new_process(whole_step, model, *run) for run in runs] for _ in range(rounds)
        ]
        figures = np.median(measured, axis=0)
        for (ours, keep), (seconds, faults, peak) in zip(runs, figures, strict=True):
            source, ratio = (
                OURS if ours else "torch.optim, fused",
                f"{figures[0, 0] / seconds:.2f}×",
            )
            yield (
                model,
                source,
                keep,
                duration(seconds),
                ratio,
                f"{faults:,.0f}",
                f"{peak / 1e6:.0f} MB",
            )


WORKLOADS = [
    Workload("torch-adamw-4-tiny", partial(step, "adamw", [(16, 8), 16, (1, 16), 1]), [Bar(4)]),
    *(
        Workload(f"torch-adamw-2^{power}", partial(step, "adamw", [2**power]), [Bar(1.8)])
        for power in (18, 20)
    ),
    Workload("torch-adamw-300-small", partial(step, "adamw", SMALL_TENSORS), [Bar(4)]),
    Workload("torch-adamw-distilgpt2", partial(step, "adamw", DISTILGPT2), [Bar(1.1)], slow=True),
    Workload("torch-recipe-distilgpt2", partial(step, "recipe", DISTILGPT2), [Bar(1.5)], slow=True),
    Table("torch-training-loops", loops),
    Table("torch-whole-steps", whole_steps),
]
