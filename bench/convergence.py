"""How well each rule trains one network, at the rate that suits it."""

import functools
import math
from functools import partial

import numpy as np

import downslope as ds
from bench import datasets
from bench.harness import Table

EPOCHS, BATCH_SIZE, SEEDS = 3, 128, (1, 2, 3)
TRAINING, VALIDATION = slice(50_000), slice(50_000, None)
WARMUP_SHARE = 0.05

# The class, its keywords, and the rate at which the search starts.
RULES = {
    "SGD": ("SGD", {}, 0.3),
    "SGD, Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, 0.1),
    "ASGD": ("ASGD", {}, 0.3),
    "Rprop": ("Rprop", {}, 1e-3),
    "AdaGrad": ("Adagrad", {}, 0.03),
    "AdaGrad, row-wise": ("Adagrad", {"rowwise": True}, 0.03),
    "Adadelta": ("Adadelta", {}, 3),
    "RMSProp": ("RMSprop", {}, 3e-3),
    "Adam": ("Adam", {}, 3e-3),
    "AdamW": ("AdamW", {}, 3e-3),
    "Adamax": ("Adamax", {}, 0.01),
    "NAdam": ("NAdam", {}, 3e-3),
    "RAdam": ("RAdam", {}, 0.01),
    "Adafactor": ("Adafactor", {}, 0.03),
    "Lion": ("Lion", {}, 3e-4),
    "LAMB": ("LAMB", {}, 0.03),
    "Muon": ("Muon", {}, 0.01),
    "Schedule-free AdamW": ("ScheduleFreeAdamW", {}, 0.01),
}
MUONS_PARTNER_RATE = 3e-3  # AdamW steps the biases and the last layer.


def optimizers(name, model, lr, steps, **keywords):
    """Each with its scheduler, or None."""
    from torch.optim.lr_scheduler import LambdaLR

    kind, params, warmup = getattr(ds.torch, name), [*model.parameters()], int(WARMUP_SHARE * steps)
    if name == "ScheduleFreeAdamW":
        (optimizer := kind(params, lr, warmup_steps=warmup, **keywords)).train()
        return [(optimizer, None)]
    if name == "Rprop":
        return [(kind(params, lr, **keywords), None)]
    built = [kind(params[:-2:2] if name == "Muon" else params, lr, **keywords)]
    if name == "Muon":
        built.append(ds.torch.AdamW([*params[1::2], params[-2]], MUONS_PARTNER_RATE))
    schedule = ds.schedules.Warmup(ds.schedules.Cosine(1.0, steps - warmup), warmup)
    return [(optimizer, LambdaLR(optimizer, schedule)) for optimizer in built]


def train(name, lr, seed, **keywords):
    """A 784-256-256-10 network on Fashion-MNIST. Returns it, and its state's bytes a parameter."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    X, y = (torch.from_numpy(array[TRAINING]) for array in datasets.fashion())
    hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(X)).split(BATCH_SIZE)]
    pairs = optimizers(name, model, lr, len(batches), **keywords)
    for rows in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
        for optimizer, scheduler in pairs:
            optimizer.step()
            if scheduler:
                scheduler.step()
    if name == "ScheduleFreeAdamW":
        pairs[0][0].eval()
    state = (t for o, _ in pairs for entries in o.state.values() for t in entries.values())
    return model, sum(t.nbytes for t in state) / sum(p.numel() for p in model.parameters())


def evaluate(model, X, y):
    """The loss and the accuracy."""
    import torch

    with torch.no_grad():
        logits, y = model(torch.from_numpy(X)), torch.from_numpy(y)
        loss = torch.nn.functional.cross_entropy(logits, y).nan_to_num(math.inf)
        return loss.item(), (logits.argmax(1) == y).float().mean().item()


def best_rate(run, start):
    """Walk along 1, 3, 10, 30, … until both neighbours have a higher validation loss."""
    X, y = (array[VALIDATION] for array in datasets.fashion())

    def rate(k):
        return (1, 3)[k % 2] * 10.0 ** (k // 2)

    loss = functools.cache(lambda k: evaluate(run(rate(k), seed=0)[0], X, y)[0])
    k = round(2 * math.log10(start))
    while (better := min((k, k - 1, k + 1), key=loss)) != k:
        k = better
    return rate(k)


def rows():
    test = datasets.fashion("t10k")
    yield "rule", "best rate", "test loss", "test accuracy", "bytes of state a parameter"
    for label, (name, keywords, start) in RULES.items():
        run = partial(train, name, **keywords)
        lr = best_rate(run, start)
        runs = [run(lr, seed) for seed in SEEDS]
        losses, accuracies = np.transpose([evaluate(model, *test) for model, _ in runs])
        loss = f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f}"
        yield label, f"{lr:.1g}", loss, f"{accuracies.mean():.1%}", f"{runs[0][1]:.2g}"


WORKLOADS = [Table("convergence", rows)]
