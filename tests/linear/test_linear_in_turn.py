"""The outputs of a large model are solved a few at a time."""

import math
import signal
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import downslope as ds
from downslope import linear
from downslope.linear._estimators import separate_outputs
from downslope.linear._solvers import in_turn, outputs
from downslope.linear._solvers.driver import Run


def documents(rows, columns, classes, seed=0, words=12):
    """Each class has words of its own, and shares the commonest ones."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    own = labels[:, None] + classes * rng.integers(0, 30, (rows, words // 2))
    shared = (columns * rng.random((rows, words // 2)) ** 3).astype(int)
    entries = np.repeat(np.arange(rows), words), np.hstack([own, shared]).ravel()
    X = sparse.csr_matrix((rng.random(rows * words) / 2, entries), (rows, columns))
    return X, labels


@pytest.fixture
def turns(monkeypatch):
    """Has an entry for each call of `solve_in_turn`."""
    calls = []

    def counted(*arguments):
        calls.append(None)
        return in_turn.solve_in_turn(*arguments)

    monkeypatch.setattr(separate_outputs, "solve_in_turn", counted)
    return calls


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize(
    "model",
    [
        linear.LinearSVC(intercept_scaling=3),
        linear.LinearSVC(loss="hinge", fit_intercept=False),
        linear.LinearSVC(class_weight={0: 2, 2: 0.5}),
        linear.SGDClassifier(alpha=1e-3, loss="modified_huber", class_weight={1: 3}),
        linear.SGDClassifier(alpha=1e-3, loss="log_loss", penalty="elasticnet"),
        linear.RidgeClassifier(class_weight={0: 2}),
    ],
    ids=repr,
)
def test_the_model_is_that_of_all_outputs_together(model, form, turns, monkeypatch):
    X, y = documents(5000, 2**16, 4)
    X, weights, model = form(X), 1.0 + y % 2, clone(model).set_params(tol=1e-12)
    found = clone(model).fit(X, y, sample_weight=weights)
    monkeypatch.setattr(in_turn, "_LARGE_MODEL", math.inf)
    expected = clone(model).fit(X, y, sample_weight=weights)
    assert len(turns) == 1
    assert_allclose(found.coef_, expected.coef_, atol=1e-5)
    assert_allclose(found.intercept_, expected.intercept_, atol=1e-5)


@pytest.mark.parametrize("name", ["LinearSVC", "RidgeClassifier", "SGDClassifier"])
def test_attributes_have_the_forms_of_a_small_fit(name, turns):
    X, y = documents(5000, 2**16, 4)
    X = X.astype(np.float32)
    large, small = (vars(getattr(linear, name)().fit(data, y)) for data in (X, X[:, :4000]))
    assert (len(turns), large.keys()) == (1, small.keys())
    for key in ("coef_", "intercept_", "n_iter_"):
        forms = [(np.ndim(fit[key]), np.result_type(fit[key])) for fit in (large, small)]
        assert forms[0] == forms[1]


@pytest.mark.parametrize(
    ("columns", "classes", "calls"),
    [(2**16 - 3, 4, 0), (2**16 - 1, 4, 1), (2**13 - 2, 33, 0), (2**13, 33, 1)],
)
@pytest.mark.parametrize("name", ["LinearSVC", "RidgeClassifier"])
def test_the_namesakes_model_on_both_sides_of_each_size(name, columns, classes, calls, turns):
    X, y = documents(5000, columns, classes)
    found = getattr(linear, name)(tol=1e-9).fit(X, y)
    expected = getattr(svm if "SV" in name else linear_model, name)(tol=1e-10).fit(X, y)
    assert len(turns) == calls
    assert_allclose(found.coef_, expected.coef_, atol=1e-4)
    assert_allclose(found.intercept_, expected.intercept_, atol=1e-4)


def test_an_l1_penalty_reaches_the_namesakes_model(turns):
    X, y = documents(5000, 2**16, 4)
    found, expected = (
        library.LinearSVC(penalty="l1", C=0.05, tol=1e-10, max_iter=10**5).fit(X, y)
        for library in (linear, svm)
    )
    assert (len(turns), found.coef_.any()) == (1, True)
    assert_allclose(found.coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("alpha", [2.0, np.array([0.5, 1, 4, 30])], ids=["one", "each"])
def test_targets_keep_their_own_penalties(alpha, turns, rng):
    X, y = documents(5000, 2**16, 4)[0], rng.standard_normal((5000, 4)) + np.arange(4)
    found = linear.Ridge(alpha, tol=1e-12).fit(X, y)
    expected = linear_model.Ridge(alpha, tol=1e-12).fit(X, y)
    assert len(turns) == 1
    assert_allclose(found.coef_, expected.coef_, atol=1e-5)
    assert_allclose(found.intercept_, expected.intercept_, atol=1e-5)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_targets_that_share_a_factorization_stay_together(alpha, turns, rng):
    X, y = documents(100, 2**13, 4)[0], rng.standard_normal((100, 40))
    found = linear.Ridge(alpha, fit_intercept=False).fit(X, y)
    kernel = (X @ X.T).toarray() + alpha * np.eye(100)
    assert not turns
    assert_allclose(found.coef_.T, X.T @ np.linalg.solve(kernel, y), atol=1e-8)


def test_a_warm_start_reaches_each_output(turns):
    X, y = documents(5000, 2**16, 4)
    model = linear.SGDClassifier(loss="log_loss", tol=1e-6, warm_start=True).fit(X, y)
    cold, coefficients = model.n_iter_, model.coef_.copy()
    assert model.fit(X, y).n_iter_ < cold / 2
    assert_allclose(model.coef_, coefficients, atol=1e-2)
    assert len(turns) == 2


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("kind", [linear.LinearSVC, linear.SGDClassifier])
def test_memory_is_little_more_than_the_model(kind, class_weight):
    X, y = documents(2000, 20_000, 100)
    ds.set_num_threads(2)
    tracemalloc.start()
    model = kind(class_weight=class_weight).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * model.coef_.nbytes


@pytest.mark.parametrize("columns", [2**10, 2**16])
def test_one_warning_at_the_callers_line(columns):
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        linear.LinearSVC(max_iter=1, tol=1e-12).fit(*documents(5000, columns, 4))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_progress_bar_counts_the_outputs(capsys):
    linear.LinearSVC(verbose=1).fit(*documents(5000, 2**16, 4))
    assert "4/4" in capsys.readouterr().err


def test_ctrl_c_ends_the_runs_on_all_threads(monkeypatch):
    advance, once = Run.advance, threading.Lock()

    def endless(run):
        advance(run)
        run.done = False
        if run.iterations == 3 and once.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Run, "advance", endless)
    monkeypatch.setattr(outputs, "_THREADED_FROM", 0)
    ds.set_num_threads(3)
    model = linear.LinearSVC(max_iter=10**9)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(*documents(5000, 2**16, 4))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not hasattr(model, "coef_")
