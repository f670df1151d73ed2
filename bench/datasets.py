"""Real data from Debian's packages dataset-fashion-mnist and wordnet-base."""

import functools
import gzip
from pathlib import Path

import numpy as np

from bench.harness import Missing

FASHION, WORDNET = Path("/usr/share/datasets/fashion-mnist"), Path("/usr/share/wordnet")


@functools.cache
def fashion(part="train"):
    """Zalando's pictures of clothes as pixels / 255, and their classes. "t10k" is the test set."""
    if not FASHION.exists():
        raise Missing("apt-get install dataset-fashion-mnist")

    def read(name, header):
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, -1, header)

    pixels = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return pixels / np.float32(255), read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int64)


def fashion_tops():
    X, classes = fashion()
    return X, np.where(np.isin(classes, [0, 2, 4, 6]), 1, -1)


@functools.cache
def glosses():
    """Princeton's WordNet definitions, and the number of each one's lexicographer file."""
    if not WORDNET.exists():
        raise Missing("apt-get install wordnet-base")
    lines = [
        line
        for path in sorted(WORDNET.glob("data.*"))
        for line in path.read_text(encoding="utf-8").splitlines()
        if not line.startswith(" ")
    ]
    return [line.partition("|")[2] for line in lines], np.array(
        [int(line.split()[1]) for line in lines]
    )


@functools.cache
def wordnet_nouns():
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts, files = glosses()
    X = TfidfVectorizer(ngram_range=(1, 2), dtype=np.float32).fit_transform(texts)
    return X, np.where((files >= 3) & (files <= 28), 1, -1)
