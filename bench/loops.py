"""Whole loops, in which our kernels take turns with BLAS or with autograd."""

import itertools
import time
from functools import partial

import numpy as np

import downslope as ds
from bench import datasets
from bench.harness import OURS, Bar, Contender, Workload

ONE_THREAD, IN_NUMPY = f"{OURS}, one thread", "Adam in NumPy"
NEVER_SLOWER = Bar(0.95, ONE_THREAD)


class NumpyAdam:
    """As a careful user would write it: in place, with the corrections folded into two numbers."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        self.params, self.lr, self.betas, self.eps, self.t = params, lr, betas, eps, 0
        self.moments = [(np.zeros_like(w), np.zeros_like(w)) for w in params]

    def step(self, grads):
        self.t += 1
        beta1, beta2 = self.betas
        root = (1 - beta2**self.t) ** 0.5
        for w, g, (mean, square) in zip(self.params, grads, self.moments, strict=True):
            mean *= beta1
            mean += (1 - beta1) * g
            square *= beta2
            square += (1 - beta2) * g * g
            w -= self.lr * root / (1 - beta1**self.t) * mean / (np.sqrt(square) + self.eps * root)


def on_one_thread(contender):
    def run():
        ds.set_num_threads(1)
        try:
            return contender.run()
        finally:
            ds.set_num_threads(None)

    return Contender(run, contender.result, self_timed=contender.self_timed)


def network(width, optimizer, iterations=40):
    """A 784-width-width-10 network on Fashion-MNIST, in batches of 64. Timed: one iteration."""
    (X, y), rng, loss = datasets.fashion(), np.random.default_rng(0), ds.losses.CrossEntropy()
    weights = [
        ds.init.he_normal(shape, rng) for shape in itertools.pairwise((784, width, width, 10))
    ]
    biases = [np.zeros(w.shape[1], np.float32) for w in weights]
    opt, losses = optimizer([*weights, *biases]), []
    batches = itertools.cycle(rng.permutation(len(X))[: len(X) // 64 * 64].reshape(-1, 64))

    def iterate(rows):
        layers = [X[rows]]
        for w, b in zip(weights[:-1], biases[:-1], strict=True):
            layers.append(np.maximum(layers[-1] @ w + b, 0))
        value, slope = loss.value_and_gradient(y[rows], layers[-1] @ weights[-1] + biases[-1])
        slopes = [slope]
        for w, layer in zip(weights[:0:-1], layers[:0:-1], strict=True):
            slopes.insert(0, (slopes[0] @ w.T) * (layer > 0))
        products = [layer.T @ slope for layer, slope in zip(layers, slopes, strict=True)]
        opt.step([*products, *(slope.sum(axis=0) for slope in slopes)])
        return value

    def run():
        start, count = time.perf_counter(), iterations * max(1, 512 // width)
        losses.extend(map(iterate, itertools.islice(batches, count)))
        return (time.perf_counter() - start) / count

    return Contender(run, lambda: np.mean(losses), self_timed=True)


def networks(width):
    return {
        OURS: partial(network, width, ds.Adam),
        ONE_THREAD: lambda: on_one_thread(network(width, ds.Adam)),
        IN_NUMPY: partial(network, width, NumpyAdam),
    }


def matrix_objective():
    """Least squares for a 200 × 100 matrix of unknowns, 50 iterations of L-BFGS."""
    rng = np.random.default_rng(0)
    A, B = rng.standard_normal((300, 200)) * np.logspace(0, -2, 200), rng.normal(size=(300, 100))

    def fun(W):
        residual = A @ W - B
        return np.sum(residual * residual) / 2, A.T @ residual

    def ours():
        return Contender(lambda: ds.minimize(fun, np.zeros((200, 100)), jac=True, max_iter=50).fun)

    return {OURS: ours, ONE_THREAD: lambda: on_one_thread(ours())}


def changing_tensors(change, count=400):
    """`count` steps on as many tensors of 64 values, with change(params, step) before each."""
    import torch

    def build(library):
        final = []

        def run():
            params = [torch.full((64,), 0.5, requires_grad=True) for _ in range(count)]
            opt = library.Adam(params)
            for step in range(count):
                change(params, step)
                opt.step()
            final[:] = params

        return Contender(run, lambda: 0.5 - torch.cat(final).detach().numpy())

    return {OURS: partial(build, ds.torch), "torch.optim": partial(build, torch.optim)}


def one_more_gradient(params, step):
    params[step].grad = params[step].detach().clone()


def only_one_gradient(params, step):
    params[step - 1].grad = None
    one_more_gradient(params, step)


def replace_all_data(params, step):
    for param in params:
        if step == 0:
            param.grad = param.detach().clone()
        param.data = param.data.clamp(-1, 1)


WORKLOADS = [
    *(
        Workload(
            f"loop-network-{width}",
            partial(networks, width),
            [NEVER_SLOWER, Bar(1.3, IN_NUMPY)],
            tolerance=0.05,  # Rounding differences grow as the network trains.
            slow=width > 1024,
        )
        for width in (64, 128, 256, 512, 1024, 2048)
    ),
    Workload("loop-minimize-20000", matrix_objective, [NEVER_SLOWER]),
    Workload(
        "loop-torch-one-more-gradient", partial(changing_tensors, one_more_gradient), [Bar(1)]
    ),
    Workload(
        "loop-torch-only-one-gradient", partial(changing_tensors, only_one_gradient), [Bar(1)]
    ),
    Workload("loop-torch-replaced-data", partial(changing_tensors, replace_all_data), slow=True),
]
