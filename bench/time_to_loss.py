"""The rules that take fewer steps: their time to AdamW's loss, and the cost of one step."""

import importlib
from functools import partial
from pathlib import Path

import downslope as ds
from bench.harness import OURS, Bar, Contender, Table, Workload
from bench.report import duration
from bench.step_peers import Problem, on_tensors

SEEDS = 3
LOGS = Path("bench/results/time-to-loss")  # A run resumes from these, unless you delete them.
MATRICES = [(384, 128), (128, 128), (512, 128), (128, 512)] * 2  # Those of the small transformer.


def candidates():
    import torch

    from bench.tasks import CLIP

    def adamw(model, lr=3e-3):
        return torch.optim.AdamW(model.parameters(), lr, fused=True)

    def muon_adamw(model, lr=1e-2):
        return ds.torch.MuonAdamW(model, lr, clip_norm=CLIP)

    def soap(model, lr=1e-2):
        return ds.torch.SOAP(model.parameters(), lr, clip_norm=CLIP)

    return {"torch.optim.AdamW": adamw, "MuonAdamW": muon_adamw, "SOAP": soap}


def compared(name, **keywords):
    from bench.tasks import TASKS

    LOGS.mkdir(parents=True, exist_ok=True)
    task, rules = TASKS[name], candidates()
    for make in rules.values():
        task(make, 2, 0)  # Loads the data and the code.
    log = LOGS / f"{name}.jsonl"
    return ds.compare(task, rules, task.steps, **{"seeds": SEEDS, "log": log} | keywords)


def rows(name):
    report = compared(name, progress=False)
    report.plot().savefig(LOGS / f"{name}.png", dpi=120)
    yield (
        "rule",
        "best rate",
        f"loss after {report.steps:,} steps",
        "steps to AdamW's loss",
        "time",
        "speed-up",
    )
    for row in report.rows:
        loss = f"{row['loss']:.3f} ± {row['loss_spread']:.3f}"
        arrival = "not reached", "", ""
        if row["steps"]:
            arrival = f"{row['steps']:,}", duration(row["seconds"]), f"{row['speedup']:.2f}×"
        yield row["name"], f"{row['rate']:g}", loss, *arrival


def muon_step():
    import torch

    problem = Problem.random("muon", MATRICES)

    def pytorch():
        contender = on_tensors(problem, torch.optim.Muon)
        if ds.torch._peers.pytorch.multiplies_bfloat16():
            return contender

        def in_float32():  # Its bfloat16 products would be emulated.
            to, torch.Tensor.bfloat16 = torch.Tensor.to, torch.Tensor.clone
            torch.Tensor.to = lambda self, **keywords: to(self, **keywords | {"dtype": self.dtype})
            try:
                contender.run()
            finally:
                del torch.Tensor.to, torch.Tensor.bfloat16

        return Contender(in_float32)

    return {OURS: partial(on_tensors, problem, ds.torch.MuonAdamW), "PyTorch Muon": pytorch}


def soap_steps(period=20):
    """One period of steps, with its refresh, once the first ones are past."""
    problem = Problem.random("soap", MATRICES)

    def contender(module):
        import torch

        params = [torch.tensor(array, requires_grad=True) for array in problem.weights]
        gradients = [torch.tensor(array) for array in problem.gradients]
        optimizer = importlib.import_module(module).SOAP(params, precondition_frequency=period)

        def run():
            for _ in range(period):
                for param, gradient in zip(params, gradients, strict=True):
                    param.grad = gradient.clone()  # heavyball overwrites it, and then drops it.
                optimizer.step()

        run()
        return Contender(run)

    return {
        OURS: partial(contender, "downslope.torch"),
        "pytorch-optimizer": partial(contender, "pytorch_optimizer"),
        "heavyball": partial(contender, "heavyball"),
    }


def prodigy_step():
    from prodigyopt import Prodigy

    problem = Problem.random("prodigy", MATRICES)
    # The gradient never changes, so d would grow without end.
    kinds = {OURS: ds.torch.Prodigy, "prodigyopt": Prodigy}
    build = {
        name: partial(kind, d0=1e-3, growth_rate=1.0, d_coef=1e-9) for name, kind in kinds.items()
    }
    return {name: partial(on_tensors, problem, kind) for name, kind in build.items()}


WORKLOADS = [
    Workload("fewer-steps-muon-adamw", muon_step, [Bar(2)], tolerance=None),
    Workload("fewer-steps-soap", soap_steps, [Bar(2)], tolerance=None),
    Workload("fewer-steps-prodigy", prodigy_step, [Bar(4)]),
    *(
        Table(f"time-to-loss-{name}", partial(rows, name))
        for name in ("transformer", "convolutions", "dense", "wide-transformer")
    ),
]
