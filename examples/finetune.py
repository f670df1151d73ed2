"""Fine-tune DistilGPT-2 on Python's reference manual, with int8 state. It downloads 350 MB."""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

import downslope as ds
from downslope.torch.huggingface import Trainer  # Was: from transformers import Trainer

MODEL, TOKENS, BATCH_SIZE, HELD_OUT = "distilbert/distilgpt2", 64, 2, 32


def passages(name):
    """Those to train on, and those that are held out. Python ships the text for `help()`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokens = tokenizer(" ".join(" ".join(paragraphs).split()), verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: len(tokens) // TOKENS * TOKENS]).view(-1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return examples[HELD_OUT:], examples[:HELD_OUT]


def make_trainer(kind, folder, steps, name=MODEL, dtype=torch.float32, clip=1.0, **keywords):
    set_seed(0)
    training, held_out = passages(name)
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-4,
        weight_decay=0.01,
        max_grad_norm=clip,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return kind(model, arguments, train_dataset=training, eval_dataset=held_out, **keywords)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a causal model's name or folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--bfloat16", action="store_true", help="for CPUs that multiply in it")
    parser.add_argument("--in-backward", action="store_true", help="free gradients; do not clip")
    parser.add_argument("--save", help="a folder for the result")
    given = parser.parse_args()

    ds.keep_freed_memory()  # Spends a little memory to avoid most page faults.
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(
            Trainer,
            scratch,
            given.steps,
            given.model,
            torch.bfloat16 if given.bfloat16 else torch.float32,
            clip=0 if given.in_backward else 1,
            optimizer_options={"state_dtype": "int8"},
            step_in_backward=given.in_backward,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
        if given.save:
            trainer.save_model(given.save)
