"""A lower bound on the optimum, from any slopes of the loss.

By Fenchel duality it is -Σ weightᵢ·loss*(aᵢ) - penalty*(-Σ weightᵢ·aᵢ·xᵢ). An intercept also
demands Σ weightᵢ·aᵢ = 0, and a pure L1 penalty bounds the sum of the rows, so the slopes are first
moved to meet both.
"""

import numpy as np

from downslope import _core
from downslope._engine.checks import Array
from downslope.linear._task import Task


def has_certificate(task: Task) -> bool:
    return task.is_separable and (task.l2 > 0 or (task.l1 > 0 and task.project is None))


def lower_bound(task: Task, duals: Array, pull: Array | None = None) -> float:
    """`pull` is Σ weightᵢ·aᵢ·xᵢ, laid out as a model, if the caller has it."""
    if task.fit_intercept:
        duals, pull = _balanced(task, duals), None
    if pull is None:
        pull = np.zeros(task.size)
        task.term.run(_core.Link.transpose, total=pull, slopes=duals, serial=task.serial)
        pull = task.total(pull)
    v = pull[: -task.outputs]
    if task.l2 == 0:
        conjugate, duals = 0.0, duals * (task.l1 / max(_core.peak(v), task.l1))
    elif task.l1 == 0 and task.project is None:
        conjugate = _core.dot(v, v) / task.l2 / 2
    else:
        lower, upper = (bound[: v.size] for bound in task.bounds)
        w = np.clip((np.clip(v, -task.l1, task.l1) - v) / task.l2, lower, upper)
        conjugate = -_core.dot(v, w) - task.l1 * _core.l1_norm(w) - task.l2 / 2 * _core.dot(w, w)
    return -float(task.total(task.term.conjugates(duals))) - conjugate


def _balanced(task: Task, duals: Array) -> Array:
    if not task.is_softmax:  # Shrinking the heavier sign keeps each slope within its range.
        up, down = task.mean(np.maximum(duals, 0)), task.mean(np.maximum(-duals, 0))
        least = min(up, down)
        return duals * np.where(duals > 0, least / (up or 1), least / (down or 1))
    # Blend each row's probabilities with one distribution, as little as will do.
    labels, slopes = task.y.astype(np.int64), duals.reshape(-1, task.outputs)
    shares = task.total(np.bincount(labels, task.weights, task.outputs))
    excess = task.total(np.einsum("i,ik->k", task.weights, slopes))
    surplus = np.maximum(excess, 0)
    blend = float(np.max(surplus / np.maximum(shares + surplus, 1e-300)))
    blended = (1 - blend) * (slopes - excess) + blend * shares
    blended[np.arange(len(labels)), labels] -= blend
    return np.asarray(blended.ravel())
