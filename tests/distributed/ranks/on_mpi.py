"""Run by mpiexec. The ranks together must give the result of one process."""

from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import downslope as ds
from downslope.distributed import DataParallel, fit
from downslope.linear._solvers import working_set
from linear_references import CLASSES, CLASSIFIERS, REGRESSORS, TARGETS, X, estimator, targets
from support import shifted


class Counting(MPI.Intracomm):
    calls = 0

    def Allreduce(self, *arguments):
        self.calls += 1
        return super().Allreduce(*arguments)


comm, rank = Counting(MPI.COMM_WORLD), MPI.COMM_WORLD.rank
mine = slice(0, 100) if rank == 0 else slice(100, None)


def parameters(fill=0.0):
    return {"w": np.full(12, fill), "table": np.ones((5, 2), np.float32), "idle": np.ones((2, 3)).T}


def loss_and_gradients(params, rows):
    residual = X[rows] @ params["w"] - TARGETS[rows]
    table = ds.Rows(CLASSES[rows], np.ones((len(residual), 2)) / len(residual))
    grads = {"w": X[rows].T @ residual / len(residual), "table": table, "idle": None}
    return np.mean(residual**2) / 2, grads


alone = ds.Adam(parameters(), 0.1, clip_norm=1)
shared = DataParallel(ds.Adam(parameters(float(rank)), clip_norm=1), comm)
shared.lr = 0.1
for _ in range(10):
    alone.step(loss_and_gradients(alone.params, slice(None))[1])
    shared.step(loss_and_gradients(shared.params, mine)[1], weight=len(X[mine]))
assert comm.calls == shared.steps == 10
for name, array in alone.params.items():
    assert_allclose(shared.params[name], array, atol=1e-6)

grads = loss_and_gradients(shared.params, mine)[1]
with pytest.raises(ValueError, match=r"gradient of parameter 'w' has shape \(3,\)"):
    shared.step({**grads, "w": np.ones(3)} if rank else grads)
with pytest.raises(FloatingPointError, match="NaN or infinite"):
    shared.step({**grads, "w": np.full(12, np.nan)} if rank else grads)
assert shared.steps == 10
with pytest.raises(ValueError, match="disagree on the parameters"):
    DataParallel(ds.SGD(np.ones(2 + rank)), comm)

rows = np.arange(300)[mine]
result = ds.train(
    shared,
    lambda indices: loss_and_gradients(shared.params, rows[indices]),
    len(rows),
    stop=ds.stop.TimeLimit(1e3),
    callback=lambda epoch: rank == 1 and epoch.nit == 3,
)
assert (result.status, shared.steps) == (ds.Status.CALLBACK, 10 + 3 * 7)
assert_array_equal(*comm.allgather([result.fun, *shared.params["w"]]))

problems = [(loss, targets(loss), {"l1_ratio": 0.3}) for loss in CLASSIFIERS + REGRESSORS]
problems += [(loss, CLASSES, {"class_weight": "balanced"}) for loss in CLASSIFIERS]
for (loss, y, keywords), form in zip(problems, [np.asarray, sparse.csr_array] * 6, strict=False):
    order = np.argsort(y, kind="stable")  # So that each shard lacks a class.
    whole = estimator(loss, alpha=0.02, tol=1e-9, **keywords).fit(X, y)
    split = estimator(loss, alpha=0.02, tol=1e-9, **keywords)
    fit(split, form(X[order[mine]]), y[order[mine]], comm)
    assert_allclose(split.coef_, whole.coef_, atol=1e-3)
    assert_array_equal(*comm.allgather(split.coef_))

counts, exposure = np.floor(np.exp(TARGETS / 4)), np.sin(np.arange(300.0)) / 4
for loss, y in [
    ("poisson", counts),
    ("gamma", counts + 1),
    ("tweedie", counts),
    ("quantile", TARGETS),
]:
    keywords = {"alpha": 0.02, "l1_ratio": 0.5, "tol": 1e-9, "penalty_factor": np.arange(12) % 3}
    for several in (y, np.column_stack([y, y[::-1]])):
        whole = estimator(loss, **keywords).fit(X, several, offset=exposure)
        split = fit(
            estimator(loss, **keywords), X[mine], several[mine], comm, offset=exposure[mine]
        )
        assert_allclose(split.coef_, whole.coef_, atol=1e-3)
        assert_array_equal(*comm.allgather(split.coef_))
lonely = fit(
    estimator(loss, **keywords),
    X[: 300 * rank],
    several if rank else [],
    comm,
    offset=exposure if rank else None,
)
assert_allclose(lonely.coef_, whole.coef_, atol=1e-3)
with pytest.raises(ValueError, match="Poisson loss"):
    fit(estimator("poisson"), X, counts - rank, comm)
with pytest.raises(ValueError, match="disagree on the number of targets"):
    fit(estimator("squared_error"), X, X[:, : 2 + rank], comm)
with pytest.raises(ValueError, match="disagree on the estimator's penalty_factor"):
    fit(estimator("squared_error", penalty_factor=np.full(12, 1 + rank / 1e12)), X, TARGETS, comm)

names = np.array(list("abcd"))[CLASSES]
lonely = fit(estimator("log_loss"), X[: 300 * rank], names[: 300 * rank], comm)
assert_array_equal(lonely.predict(X), estimator("log_loss").fit(X, names).predict(X))
with pytest.raises(ValueError, match="NaN"):
    fit(estimator("hinge"), X * (np.nan if rank else 1), CLASSES, comm)
with pytest.raises(ValueError, match="disagree on the number of features"):
    fit(estimator("hinge"), X[:, rank:], CLASSES, comm)

for empty in (np.empty((0, 12)), np.empty((0, 12), np.float32), sparse.csr_array((0, 12))):
    split = fit(estimator("squared_error"), empty if rank else X, [] if rank else TARGETS, comm)
    assert_allclose(split.coef_, estimator("squared_error").fit(X, TARGETS).coef_, atol=1e-3)

warm = estimator("squared_error", warm_start=True).fit(X, TARGETS * (1 + 100 * rank))
assert_allclose(fit(warm, X[mine], TARGETS[mine], comm).coef_, split.coef_, atol=1e-3)
assert_array_equal(*comm.allgather(warm.coef_))

wide = sparse.hstack([sparse.csr_array(X), sparse.csr_array((300, 10**4))], format="csr")
streamed = estimator("squared_error", warm_start=True)
for _ in range(3):
    streamed.partial_fit(wide[mine], TARGETS[mine])
assert_allclose(fit(streamed, wide[mine], TARGETS[mine], comm).coef_[:12], split.coef_, atol=1e-2)

unfit = estimator("log_loss", fit_intercept=False, alpha=0.1)  # Only one rank's X lies by column.
fit(unfit, (sparse.csc_array if rank else sparse.csr_array)(wide[mine]), CLASSES[mine], comm)
assert_array_equal(*comm.allgather(unfit.coef_))

groups, tasks = np.arange(12) // 3, np.column_stack([TARGETS, X[:, 0], X[:, 0] - X[:, 5]])
selective = {"alpha": 0.05, "l1_ratio": 0.9, "tol": 1e-9}
for model, y in [
    (estimator("squared_error", groups=groups, **selective), tasks),
    (estimator("poisson", groups=groups, **selective), counts),
    (estimator("log_loss", groups=groups, **selective), CLASSES),
    (estimator("hinge", groups=groups, **selective), CLASSES > 1),
    (estimator("squared_error", mcp=5, **selective), TARGETS),
    (estimator("squared_error", groups=groups, alpha=100, l1_ratio=1), TARGETS),
    (ds.linear.MultiTaskLasso(0.2), tasks),
    (ds.linear.MultiTaskElasticNet(0.2), tasks),
    (ds.linear.Lasso(0.2), TARGETS),
]:
    whole = clone(model).fit(X, y)
    for form, own, at_once in (np.asarray, mine, 2048), (sparse.csr_array, slice(300 * rank), 4):
        with mock.patch.object(working_set, "_FEATURES_AT_ONCE", at_once):
            split = fit(clone(model), form(X[own]), y[own], comm)
        assert_allclose(split.coef_, whole.coef_, atol=1e-4)
        assert_array_equal(split.coef_ == 0, whole.coef_ == 0)
        assert_array_equal(*comm.allgather(split.coef_))
        assert not getattr(split, "gap_", getattr(split, "dual_gap_", None)) > 1e-5
with pytest.raises(ValueError, match="disagree on the estimator's groups"):
    fit(estimator("huber", groups=groups // (1 + rank), l1_ratio=1), X, TARGETS, comm)
with pytest.raises(TypeError, match="estimator must be"):
    fit(ds.linear.RidgeCV(), X, TARGETS, comm)

with pytest.raises(ValueError, match="disagree on the setting momentum"):
    DataParallel(ds.SGD(np.ones(2), momentum=0.5 + 0.1 * rank), comm)
for rate in (0.1 + rank, lambda t: 0.1 + rank):
    drifting = DataParallel(ds.SGD(np.ones(2), rate), comm)
    with pytest.raises(ValueError, match="disagree on the lr"):
        drifting.step(np.ones(2))
    assert drifting.params.tolist() == [1, 1]


def fails_on_rank_1(indices):
    if rank == 1 and shared.steps > 35:
        raise OSError("the shard is gone")
    return loss_and_gradients(shared.params, rows[indices])


with pytest.raises(OSError if rank else RuntimeError, match="the shard is gone"):
    ds.train(shared, fails_on_rank_1, len(rows))
assert shared.steps == 36

unaligned = DataParallel(ds.SGD(shifted(np.zeros(3, np.float32), 1), 1), comm)
for weight in (1e5, 1e38, 1e-40):
    unaligned.step(np.full(3, 100 + 100 * rank, np.float16), weight=weight)
assert_allclose(unaligned.params, -450)
print(f"rank {rank} agrees")
