"""Train a JAX model on handwritten digits. JAX finds the gradients, and downslope steps."""

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import downslope as ds

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split((images / 16).astype(np.float32), labels, random_state=0)


def forward(params, inputs):
    for layer in params["hidden"]:
        inputs = jax.nn.gelu(inputs @ layer["w"] + layer["b"])
    return inputs @ params["head"]["w"] + params["head"]["b"]


@jax.jit
@jax.value_and_grad
def loss_and_gradients(params, inputs, classes):
    log_probabilities = jax.nn.log_softmax(forward(params, inputs))
    return -jax.numpy.take_along_axis(log_probabilities, classes[:, None], axis=1).mean()


def dense(key, inputs, outputs):
    weights = jax.nn.initializers.he_normal()(key, (inputs, outputs))
    return {"w": weights, "b": jax.numpy.zeros(outputs)}


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": [dense(keys[0], 64, 128), dense(keys[1], 128, 128)],
        "head": dense(keys[2], 128, 10),
    }
    # JAX's own arrays cannot change, so the weights live in NumPy. Gradients stay JAX arrays.
    params = jax.tree.map(np.array, params)
    opt = ds.AdamW(params, ds.schedules.Cosine(0.01, 600), overrides={"head": {"weight_decay": 0}})

    rng = np.random.default_rng(0)
    for _ in range(600):
        batch = rng.integers(len(X), size=64)
        loss, gradients = loss_and_gradients(params, X[batch], y[batch])
        opt.step(gradients)

    accuracy = np.mean(forward(params, X_test).argmax(axis=1) == y_test)
    print(f"last loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
