"""Which rule and rate train a small network on handwritten digits soonest, on this machine?"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import downslope as ds
import downslope.torch as dt

STEPS, BATCH_SIZE, HELD_OUT = 300, 64, 400

pixels, classes = load_digits(return_X_y=True)
order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))
X, y = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8)[order], torch.tensor(classes)[order]


def run(make, steps, seed):
    """One whole training run. It returns the held-out loss."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(256, 10))
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for rows in torch.randint(HELD_OUT, len(y), (steps, BATCH_SIZE)):
        nn.functional.cross_entropy(model(X[rows]), y[rows], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return nn.functional.cross_entropy(model(X[:HELD_OUT]), y[:HELD_OUT], label_smoothing=0.1)


if __name__ == "__main__":
    candidates = {"AdamW": torch.optim.AdamW, "SOAP": dt.SOAP, "MuonAdamW": dt.MuonAdamW}
    report = ds.compare(run, candidates, STEPS)
    print(report)
    report.plot().savefig(sys.argv[1] if sys.argv[1:] else "compare.png")
