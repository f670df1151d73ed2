"""The rules that take fewer steps: their time to AdamW's loss, and the cost of one step."""

import importlib
import json
import statistics
import time
from functools import partial
from pathlib import Path

import downslope as ds
from bench.harness import OURS, Bar, Contender, Table, Workload
from bench.report import duration
from bench.step_peers import Problem, on_tensors

LOGS = Path("bench/results/time-to-loss")  # The searches resume from these, unless you delete them.
MATRICES = [(384, 128), (128, 128), (512, 128), (128, 512)] * 2  # Those of the small transformer.
PEER = "torch.optim.AdamW"
# Where each search starts: AdamW's rate, MuonAdamW's and SOAP's.
FIRST_RATES = {
    "transformer": (1.8e-3, 5.6e-3, 5.6e-3),
    "convolutions": (5.6e-3, 5.6e-3, 5.6e-3),
    "dense": (1.8e-3, 1.8e-3, 1.8e-3),
    "wide-transformer": (1e-3, 5.6e-3, 3.2e-3),
    "fine-tune": (3.2e-4, 1e-3, 1e-3),
}
# The lengths that the searches have found for AdamW and MuonAdamW, each with a rate that suits it.
# Another machine can time these runs in minutes, where a search takes hours.
KNOWN_RUNS = {
    "transformer": ((1200, 1.8e-3), (462, 1e-2)),
    "convolutions": ((2000, 5.6e-3), (751, 1e-2)),
    "dense": ((4000, 1.8e-3), (1000, 3.2e-3)),
    "wide-transformer": ((200, 1e-3), (100, 5.6e-3)),
    "fine-tune": ((150, 3.2e-4), (101, 1e-3)),
}


def candidates(name):
    import torch

    from bench.tasks import CLIP

    first = FIRST_RATES[name]

    def adamw(model, lr=first[0]):
        return torch.optim.AdamW(model.parameters(), lr, fused=True)

    def muon_adamw(model, lr=first[1]):
        return ds.torch.MuonAdamW(model, lr, clip_norm=CLIP)

    def soap(model, lr=first[2]):
        return ds.torch.SOAP(model.parameters(), lr, clip_norm=CLIP)

    return {PEER: adamw, "MuonAdamW": muon_adamw, "SOAP": soap}


def search(name):
    """For each rule's best rate, and the steps that it needs."""
    from bench.tasks import TASKS

    LOGS.mkdir(parents=True, exist_ok=True)
    task, log = TASKS[name], LOGS / f"{name}.jsonl"
    task.data()
    # On the two large models, a run of SOAP takes minutes.
    rates = {"SOAP": FIRST_RATES[name][2:]} if task.seeds == 1 else None
    keywords = {"seeds": task.seeds, "rates": rates, "log": log, "progress": False}
    return ds.compare(task, candidates(name), task.steps, **keywords)


def timed(name, found):
    """{rule: (mean loss, median seconds)} of the runs that the search `found`.

    The rules take turns, since a shared machine's speed drifts over the length of a search.
    """
    from bench.tasks import TASKS

    task, rules, runs = TASKS[name], candidates(name), {row["name"]: [] for row in found}
    for rule in runs:
        task(rules[rule], 1, 0)  # Loads the code.
    for seed in range(task.seeds):
        for row in found:
            start = time.perf_counter()
            loss = task(partial(rules[row["name"]], lr=row["steps_rate"]), row["steps"], seed)
            runs[row["name"]].append((loss, time.perf_counter() - start))
    return {
        rule: (statistics.fmean(loss for loss, _ in own), statistics.median(t for _, t in own))
        for rule, own in runs.items()
    }


def rows(name):
    report = search(name)
    final = timed(name, [row for row in report.rows if row["steps"]])
    (LOGS / f"{name}.json").write_text(json.dumps(final))
    plot_times(LOGS / "time-to-loss.png")
    full = f"loss after {report.steps:,} steps"
    yield (
        "rule",
        "best rate",
        full,
        "steps to AdamW's loss",
        "their rate",
        "their loss",
        "time",
        "speed-up",
    )
    for row in report.rows:
        arrival = "not reached", "", "", "", ""
        if row["steps"]:
            loss, seconds = final[row["name"]]
            speedup = f"{final[PEER][1] / seconds:.2f}×"
            arrival = (
                f"{row['steps']:,}",
                f"{row['steps_rate']:g}",
                f"{loss:.3f}",
                duration(seconds),
                speedup,
            )
        yield row["name"], f"{row['rate']:g}", f"{row['loss']:.3f}", *arrival


def known_runs(name):
    found = [
        {"name": rule, "steps": steps, "steps_rate": rate}
        for rule, (steps, rate) in zip((PEER, "MuonAdamW"), KNOWN_RUNS[name], strict=True)
    ]
    final = timed(name, found)
    yield "rule", "loss", "time", "speed-up"
    for rule, (loss, seconds) in final.items():
        yield rule, f"{loss:.3f}", duration(seconds), f"{final[PEER][1] / seconds:.2f}×"


def plot_times(path):
    """Of all the tasks that have been timed."""
    from matplotlib.figure import Figure

    files = {name: LOGS / f"{name}.json" for name in FIRST_RATES}
    tasks = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots()
    for k, rule in enumerate((PEER, "MuonAdamW", "SOAP")):
        seconds = [final[rule][1] if rule in final else 0 for final in tasks.values()]
        shares = [own / final[PEER][1] for own, final in zip(seconds, tasks.values(), strict=True)]
        bars = axes.bar([at + (k - 1) * 0.28 for at in range(len(tasks))], shares, 0.26, label=rule)
        axes.bar_label(bars, [f"{s:.0f} s" if s else "not\nreached" for s in seconds], fontsize=8)
    axes.set_xticks(range(len(tasks)), tasks)
    axes.set(ylabel="share of AdamW's time")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=3, title="Time to tuned AdamW's held-out loss")
    figure.savefig(path, dpi=110)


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
    *(Table(f"time-to-loss-{name}", partial(rows, name)) for name in FIRST_RATES),
    *(Table(f"known-runs-{name}", partial(known_runs, name)) for name in KNOWN_RUNS),
]
