"""How well each rule trains one network, at the rate that suits it."""

import itertools
import math

import numpy as np

import downslope as ds
from bench import datasets
from bench.harness import Table

STEPS, BATCH_SIZE, SEEDS = 1173, 128, (1, 2, 3)  # Three epochs.
TRAINING, VALIDATION = slice(50_000), slice(50_000, None)
WARMUP_SHARE = 0.05

# The class, its keywords, and the rate at which the search starts.
RULES = {
    "AdamW": ("AdamW", {}, 3e-3),
    "AdamW, cautious": ("AdamW", {"cautious": True}, 3e-3),
    "SGD": ("SGD", {}, 0.3),
    "SGD, Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, 0.1),
    "ASGD": ("ASGD", {}, 0.3),
    "Rprop": ("Rprop", {}, 1e-3),
    "AdaGrad": ("Adagrad", {}, 0.03),
    "AdaGrad, row-wise": ("Adagrad", {"rowwise": True}, 0.03),
    "Adadelta": ("Adadelta", {}, 3),
    "RMSProp": ("RMSprop", {}, 3e-3),
    "Adam": ("Adam", {}, 3e-3),
    "Adamax": ("Adamax", {}, 0.01),
    "NAdam": ("NAdam", {}, 3e-3),
    "RAdam": ("RAdam", {}, 0.01),
    "Adafactor": ("Adafactor", {}, 0.03),
    "Lion": ("Lion", {}, 3e-4),
    "LAMB": ("LAMB", {}, 0.03),
    "MuonAdamW": ("MuonAdamW", {}, 0.01),
    "SOAP": ("SOAP", {}, 3e-3),
    "Prodigy": ("Prodigy", {}, 1),
    "Schedule-free AdamW": ("ScheduleFreeAdamW", {}, 0.01),
}


def optimizer_of(name, model, lr, steps, **keywords):
    """With its scheduler, or None."""
    from torch.optim.lr_scheduler import LambdaLR

    kind, params, warmup = (
        getattr(ds.torch, name),
        [*model.parameters()],
        max(1, int(WARMUP_SHARE * steps)),
    )
    if name == "ScheduleFreeAdamW":
        (optimizer := kind(params, lr, warmup_steps=warmup, **keywords)).train()
        return optimizer, None
    if name == "Rprop":
        return kind(params, lr, **keywords), None
    optimizer = kind(model if name == "MuonAdamW" else params, lr, **keywords)
    schedule = ds.schedules.Warmup(ds.schedules.Cosine(1.0, max(1, steps - warmup)), warmup)
    return optimizer, LambdaLR(optimizer, schedule)


def train(name, lr, seed, steps=STEPS, **keywords):
    """A 784-256-256-10 network on Fashion-MNIST. Returns it, and its state's bytes a parameter."""
    import torch
    from torch import nn

    from bench.tasks import dense

    torch.manual_seed(seed)
    X, y = (torch.from_numpy(array[TRAINING]) for array in datasets.fashion())
    model = dense()
    epochs = (torch.randperm(len(X)).split(BATCH_SIZE) for _ in itertools.count())
    optimizer, scheduler = optimizer_of(name, model, lr, steps, **keywords)
    for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        model.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    if name == "ScheduleFreeAdamW":
        optimizer.eval()
    state = (t for entries in optimizer.state.values() for t in entries.values())
    return model, sum(t.nbytes for t in state) / sum(p.numel() for p in model.parameters())


def evaluate(model, X, y):
    """The loss and the accuracy."""
    import torch

    with torch.no_grad():
        logits, y = model(torch.from_numpy(X)), torch.from_numpy(y)
        loss = torch.nn.functional.cross_entropy(logits, y).nan_to_num(math.inf)
        return loss.item(), (logits.argmax(1) == y).float().mean().item()


def rows():
    held_out, test = [array[VALIDATION] for array in datasets.fashion()], datasets.fashion("t10k")

    def run(make, steps, seed):
        """`make` gives the arguments of `train`, since some rules need their own schedule."""
        name, lr, keywords = make(None)
        return evaluate(train(name, lr, seed, steps, **keywords)[0], *held_out)[0]

    def candidate(name, keywords, start):
        return lambda params, lr=start: (name, lr, keywords)

    candidates = {label: candidate(*rule) for label, rule in RULES.items()}
    report = ds.compare(run, candidates, STEPS, progress=False)
    yield (
        "rule",
        "best rate",
        "test loss",
        "test accuracy",
        "steps to AdamW's loss",
        "bytes of state a parameter",
    )
    for row, (name, keywords, _) in zip(report.rows, RULES.values(), strict=True):
        runs = [train(name, row["rate"], seed, **keywords) for seed in SEEDS]
        losses, accuracies = np.transpose([evaluate(model, *test) for model, _ in runs])
        loss = f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}"
        arrival = f"{row['steps']:,}" if row["steps"] else "not reached"
        yield (
            row["name"],
            f"{row['rate']:g}",
            loss,
            f"{accuracies.mean():.1%}",
            arrival,
            f"{runs[0][1]:.2g}",
        )


WORKLOADS = [Table("convergence", rows)]
