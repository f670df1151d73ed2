"""Train a small NumPy network on handwritten digits, with each optimizer in turn."""

import time
from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import downslope as ds

EPOCHS, BATCH_SIZE, HIDDEN = 30, 64, 128

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split((images / 16).astype(np.float32), labels, random_state=0)
cross_entropy = ds.losses.CrossEntropy()


def forward(params, inputs):
    hidden = np.maximum(inputs @ params["W1"] + params["b1"], 0)
    return hidden, hidden @ params["W2"] + params["b2"]


def loss_and_gradients(params, batch):
    hidden, logits = forward(params, X[batch])
    loss, d_logits = cross_entropy.value_and_gradient(y[batch], logits)
    d_hidden = (d_logits @ params["W2"].T) * (hidden > 0)
    return loss, {
        "W1": X[batch].T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "W2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }


def fit(optimizer, lr, **keywords):
    """Return the held-out accuracy, and the seconds that a training step took."""
    rng = np.random.default_rng(0)
    params = {
        "W1": ds.init.he_normal((64, HIDDEN), rng),
        "b1": np.zeros(HIDDEN, np.float32),
        "W2": ds.init.glorot_uniform((HIDDEN, 10), rng),
        "b2": np.zeros(10, np.float32),
    }
    steps = EPOCHS * -(-len(X) // BATCH_SIZE)
    opt = optimizer(params, lr=ds.schedules.Cosine(lr, steps), **keywords)

    start = time.perf_counter()
    ds.train(opt, partial(loss_and_gradients, params), len(X), batch_size=BATCH_SIZE, epochs=EPOCHS)
    seconds = (time.perf_counter() - start) / steps

    return np.mean(forward(params, X_test)[1].argmax(axis=1) == y_test), seconds


RUNS = {
    "SGD": (ds.SGD, 0.5, {}),
    "SGD, Nesterov": (ds.SGD, 0.1, {"momentum": 0.9, "nesterov": True}),
    "AdaGrad": (ds.AdaGrad, 0.1, {}),
    "RMSProp": (ds.RMSProp, 0.005, {}),
    "Adam": (ds.Adam, 0.01, {}),
    "AdamW": (ds.AdamW, 0.01, {"clip_norm": 1.0}),
}

if __name__ == "__main__":
    ds.show_config()
    print(f"\n{'optimizer':<16}held-out accuracy   time per step, with backpropagation")
    for name, (optimizer, lr, keywords) in RUNS.items():
        accuracy, seconds = fit(optimizer, lr, **keywords)
        print(f"{name:<16}{accuracy:<20.1%}{seconds * 1e6:.0f} µs")
