"""Small models on real data, each as the `run` that `ds.compare` takes."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import downslope as ds
from bench import datasets

WARMUP_SHARE, CLIP, CONTEXT = 0.05, 1.0, 64
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Task:
    model: Callable[[], nn.Module]
    data: Callable[[], tuple]  # Inputs and labels to train on, and then those that are held out.
    batch_size: int
    steps: int  # Of AdamW's run.
    seeds: int = 3

    def __call__(self, make, steps, seed):
        """With clipping, a warm-up and a linear decay. `make` is given the model."""
        X, y, *held_out = self.data()
        torch.manual_seed(seed)
        optimizer = make(model := self.model())
        if hasattr(optimizer, "train"):
            optimizer.train()
        warmup = max(1, round(WARMUP_SHARE * steps))
        schedule = ds.schedules.Warmup(ds.schedules.Linear(1.0, max(1, steps - warmup)), warmup)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        clips_itself = optimizer.defaults.get("clip_norm")
        whole = len(X) // self.batch_size * self.batch_size
        epochs = (torch.randperm(len(X))[:whole].split(self.batch_size) for _ in itertools.count())
        for rows in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            loss_of(model, X[rows], y[rows]).backward()
            if not clips_itself:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        with torch.no_grad():
            parts = zip(*(part.split(250) for part in held_out), strict=True)
            return torch.stack([loss_of(model.eval(), *part) for part in parts]).mean().item()


def loss_of(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


@functools.cache
def pictures():
    """The last 10,000 training pictures are held out."""
    X, y = map(torch.from_numpy, datasets.fashion())
    return X[:50_000], y[:50_000], X[50_000:], y[50_000:]


@functools.cache
def gloss_bytes():
    text = bytearray("\n".join(datasets.glosses()[0]).encode())
    rows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[500:, :-1], rows[500:, 1:], rows[:500, :-1], rows[:500, 1:]


@functools.cache
def gloss_topics():
    """The first 32 tokens of 5,000 glosses, and which of WordNet's 45 files each comes from."""
    from transformers import AutoTokenizer

    texts, files = datasets.glosses()
    rows = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))[:5000]
    X = AutoTokenizer.from_pretrained(MINILM)(
        [texts[row] for row in rows], max_length=32, truncation=True, padding="max_length"
    )
    X, y = torch.tensor(X["input_ids"]), torch.from_numpy(files)[rows]
    return X[500:], y[500:], X[:500], y[:500]


class Topics(nn.Module):
    """The pretrained MiniLM, with a new layer on the mean of its tokens."""

    def __init__(self):
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
        self.head = nn.Linear(self.encoder.config.hidden_size, 45)

    def forward(self, tokens):
        is_text = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=is_text).last_hidden_state
        return self.head((states * is_text[..., None]).sum(1) / is_text.sum(1, keepdim=True))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads, self.norm = width // 32, nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        parts = self.attend(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self, width, layers=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.places.weight))


def convolutions():
    sizes = (1, 16, 1), (16, 32, 2), (32, 32, 2), (32, 64, 2)
    layers = [part for i, o, stride in sizes for part in (nn.Conv2d(i, o, 3, stride, 1), nn.ReLU())]
    return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *layers, nn.Flatten(), nn.Linear(1024, 10))


def dense():
    hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, 10))


TASKS = {
    "transformer": Task(functools.partial(Transformer, 128), gloss_bytes, 16, 1200),
    "convolutions": Task(convolutions, pictures, 128, 2000),
    "dense": Task(dense, pictures, 128, 4000),
    # These two are a check on the defaults, so never tune those on them.
    "wide-transformer": Task(functools.partial(Transformer, 384), gloss_bytes, 16, 200, seeds=1),
    "fine-tune": Task(Topics, gloss_topics, 8, 150, seeds=1),
}
