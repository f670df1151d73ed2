"""Lean training: the time, the peak memory and the loss with narrow state and weights."""

import tempfile
import time
from functools import partial

import numpy as np

import downslope as ds
from bench import convergence, datasets, step_peers
from bench.harness import OURS, Bar, Contender, Table, Workload
from bench.processes import idle_memory, in_a_new_process, memory
from bench.report import duration
from bench.step_peers import DECAY, LR, Problem

INT8 = {"state_dtype": "int8"}


def step(half, width, **keywords):
    """On 5·10⁷ values in rows of this width, against fused AdamW in float32."""
    import torch

    problem = Problem.random("adamw", [(50_000_000 // width, width)])

    def ours():
        dtype = torch.bfloat16 if half else torch.float32
        param = torch.tensor(problem.weights[0], dtype=dtype, requires_grad=True)
        param.grad = torch.tensor(problem.gradients[0], dtype=dtype)
        optimizer = ds.torch.AdamW([param], LR, weight_decay=DECAY, **keywords)
        return Contender(optimizer.step, lambda: problem.change([param.detach().float()]))

    return {OURS: ours, "PyTorch": partial(step_peers.pytorch, problem)}


def train_a_stack(dtype, keywords, in_backward):
    """Three steps of 24 linear layers of 2,048 × 2,048, on a batch of 8. Returns the peak."""
    import torch

    def train(width):
        layers = [torch.nn.Linear(width, width, dtype=getattr(torch, dtype)) for _ in range(24)]
        model, batch = torch.nn.Sequential(*layers), torch.randn(8, width).to(layers[0].weight)
        if keywords is None:
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        else:
            optimizer = ds.torch.AdamW(model.parameters(), **keywords)
        if in_backward:
            optimizer.step_in_backward()
        for _ in range(3):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(8)  # Loads all the code.
    idle = idle_memory()
    train(2048)
    return memory("VmHWM") - idle


def peak_memory():
    runs = {
        "torch.optim.AdamW, fused": ("float32", None, False),
        "the same, bfloat16 weights and state": ("bfloat16", None, False),
        "int8 state": ("float32", INT8, False),
        "int8 state, step_in_backward": ("float32", INT8, True),
        "the same, bfloat16 weights": ("bfloat16", INT8, True),
        "the same, with master weights": ("bfloat16", INT8 | {"master_weights": True}, True),
    }
    peaks = [in_a_new_process(train_a_stack, *run) for run in runs.values()]
    yield "optimizer", "peak memory", "bytes a parameter", "times less"
    for name, peak in zip(runs, peaks, strict=True):
        yield name, f"{peak / 1e6:.0f} MB", f"{peak / 24 / 2048**2:.1f}", f"{peaks[0] / peak:.2f}×"


def finetune(steps, dtype, clip, keywords, keep_memory=False):
    """Runs examples/finetune.py. With no `keywords`, under Hugging Face's own Trainer."""
    import torch
    import transformers

    from examples import finetune as example

    kind = transformers.Trainer if keywords is None else example.Trainer
    marks = {"begun": [], "backward": [], "stepped": []}

    class Timed(kind):
        def training_step(self, *arguments):
            marks["begun"].append(time.perf_counter())
            loss = super().training_step(*arguments)
            marks["backward"].append(time.perf_counter())
            return loss

    class Stepped(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            marks["stepped"].append(time.perf_counter())

    example.passages(example.MODEL), transformers.GPT2LMHeadModel  # Loads all the code.
    idle = idle_memory()
    if keep_memory:
        ds.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"dtype": getattr(torch, dtype), "clip": clip, "callbacks": [Stepped()]}
        trainer = example.make_trainer(Timed, folder, steps, **settings, **keywords or {})
        trainer.train()
        peak = memory("VmHWM") - idle
        trainer.model.float()
        begun, backward, stepped = map(np.array, marks.values())
        times = np.median(stepped - begun), np.median(stepped - backward)
        return *times, peak, trainer.evaluate()["eval_loss"]


def finetuning(steps=30):
    lean, early = {"optimizer_options": INT8}, {"step_in_backward": True}
    # Emulated bfloat16 products take most of a minute for each step.
    has_bfloat16 = ds.torch._peers.pytorch.multiplies_bfloat16()
    runs = {
        "transformers.Trainer, fused AdamW": (steps, "float32", 1, None),
        "the same, keep_freed_memory": (steps, "float32", 1, None, True),
        "downslope's Trainer": (steps, "float32", 1, {}),
        "ours, keep_freed_memory": (steps, "float32", 1, {}, True),
        "int8 state": (steps, "float32", 1, lean),
        "int8 state, keep_freed_memory": (steps, "float32", 1, lean, True),
        "int8 state, step_in_backward, no clipping": (steps, "float32", 0, lean | early),
    }
    if has_bfloat16:
        runs["transformers.Trainer, bfloat16 weights"] = steps, "bfloat16", 1, None
        runs["int8 state, bfloat16 weights"] = steps, "bfloat16", 1, lean
    yield (
        "trainer",
        "steps",
        "a whole step",
        "clipping and the update",
        "peak memory",
        "held-out loss",
    )
    for name, run in runs.items():
        whole, update, peak, loss = in_a_new_process(finetune, *run)
        yield name, run[0], duration(whole), duration(update), f"{peak / 1e6:.0f} MB", f"{loss:.3f}"


def train_a_transformer(seed, steps=500, **keywords):
    """A GPT-2 of two layers, from scratch, on the bytes of WordNet's glosses. Returns its loss."""
    import torch
    import transformers

    text = bytearray("\n".join(datasets.glosses()[0]).encode())
    rows = torch.frombuffer(text, dtype=torch.uint8)[: len(text) // 64 * 64].view(-1, 64).long()
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
    plain = dict.fromkeys(
        ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **plain))
    optimizer, scheduler = convergence.optimizer_of("AdamW", model, 3e-3, steps, **keywords)
    for batch in rows[512:][: 16 * steps].split(16):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(rows[:512], labels=rows[:512]).loss.item()


def quality():
    def network(name, lr):
        def run(seed, **keywords):
            model, _ = convergence.train(name, lr, seed, **keywords)
            return convergence.evaluate(model, *datasets.fashion("t10k"))[0]

        return run

    tasks = {
        "Fashion network, AdamW": network("AdamW", 3e-3),
        "Fashion network, RMSProp": network("RMSprop", 3e-3),
        "Fashion network, Lion": network("Lion", 1e-3),
        "Byte transformer, AdamW": partial(train_a_transformer, clip_norm=1),
    }
    yield "task", "float32 state", "int8 state", "difference"
    for name, run in tasks.items():
        losses = [[run(seed, **keywords) for seed in convergence.SEEDS] for keywords in ({}, INT8)]
        cells = [f"{np.mean(row):.4f} ± {np.std(row, ddof=1):.4f}" for row in losses]
        yield name, *cells, f"{np.mean(losses[1]) / np.mean(losses[0]) - 1:+.1%}"


INT8_BARS = {1024: 1.4, 7000: 1.3, 100: 1, 40: 1, 17: 1}  # By the width of a row.
STEPS = {
    "bfloat16-state": (partial(step, False, 1024, state_dtype="bfloat16"), 1.5),
    **{
        f"int8-{weights}-rows-of-{width}": (
            partial(step, weights == "bfloat16", width, **INT8),
            bar,
        )
        for weights in ("float32", "bfloat16")
        for width, bar in INT8_BARS.items()
    },
}

WORKLOADS = [
    # The tolerance is that of an 8-bit moment.
    *(
        Workload(f"lean-step-{name}", contenders, [Bar(bar)], tolerance=0.1, slow=True)
        for name, (contenders, bar) in STEPS.items()
    ),
    Table("lean-peak-memory", peak_memory),
    Table("lean-finetune", finetuning),
    Table("lean-quality", quality),
]
