"""The estimators as scikit-learn's users meet them."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import downslope as ds
from downslope.linear import LinearClassifier, LinearRegressor
from linear_references import (
    CLASSES,
    SIGNS,
    TARGETS,
    X,
    estimator,
    logistic_regression,
    objective,
    optimum,
    targets,
)
from support import run_python

three_families = pytest.mark.parametrize("solver", ["newton", "dual", "adam"])


@parametrize_with_checks([LinearClassifier(), LinearRegressor(), LinearClassifier("squared_hinge")])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_pipeline_grid_search_and_pickle():
    data, labels = load_digits(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), LinearClassifier())
    grid = {"linearclassifier__alpha": [1e-2, 100]}
    search = GridSearchCV(pipeline, grid, cv=3, n_jobs=2).fit(data, labels)
    assert search.best_params_ == {"linearclassifier__alpha": 1e-2}
    assert search.best_score_ > 0.9
    assert_array_equal(pickle.loads(pickle.dumps(search)).predict(data), search.predict(data))


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_hinge"])
@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_real_unscaled_data_converge_with_the_defaults(loss, load):
    data, labels = load(return_X_y=True)
    model = LinearClassifier(loss, random_state=0).fit(data, labels)
    assert model.gap_ <= 1e-4 * model.history_["fun"][-1]
    assert model.score(data, labels) > 0.97


def unsorted(matrix):
    matrix = sparse.csr_matrix(matrix[:, ::-1])
    matrix.indices = matrix.shape[1] - 1 - matrix.indices
    for array in (matrix.data, matrix.indices, matrix.indptr):
        array.flags.writeable = False
    return matrix


def with_repeats(matrix):
    half = sparse.csr_array(matrix / 2)
    return sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr))


@three_families
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        lambda a: a.astype(np.int16),
        lambda a: a.astype(">f4"),
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a[::-1].copy()[::-1],
        sparse.coo_array,
        sparse.csc_matrix,
        lambda a: sparse.csr_array(a.astype(np.int64)),
        unsorted,
        with_repeats,
    ],
)
def test_data_as_users_hold_it(solver, form):
    whole, names = np.round(3 * X), pd.Series(SIGNS).map({-1: "no", 1: "yes"})
    given = form(whole)
    before = pickle.dumps(given)
    clean = estimator("log_loss", alpha=0.02, solver=solver).fit(whole, SIGNS)
    model = estimator("log_loss", alpha=0.02, solver=solver).fit(given, names)
    slack = 0.05 if solver == "adam" and sparse.issparse(given) else 1e-6
    assert_allclose(model.predict_proba(given), clean.predict_proba(whole), atol=slack)
    assert set(model.predict(given)) == {"no", "yes"}
    assert pickle.dumps(given) == before


@three_families
@pytest.mark.parametrize("form", ["map", "csr"])
def test_large_data_are_not_copied(solver, form, tmp_path, rng):
    data = rng.standard_normal((30_000, 200), np.float32)
    labels, size = data[:, 0] > 0, data.nbytes
    np.save(tmp_path / "X.npy", data)
    data = np.load(tmp_path / "X.npy", mmap_mode="r") if form == "map" else unsorted(data)
    model = LinearClassifier(solver=solver, max_iter=2, tol=None)
    tracemalloc.start()
    accuracy = model.fit(data, labels).score(data, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 3
    assert accuracy > 0.9


@pytest.mark.parametrize("solver", ["newton", "dual", "sgd"])
@pytest.mark.parametrize("loss", ["log_loss", "squared_hinge"])
def test_a_seed_and_a_thread_count_fix_the_model(solver, loss, rng):
    data, labels = rng.standard_normal((3000, 140)), rng.integers(3, size=3000)
    ds.set_num_threads(3)
    first, second = (
        estimator(loss, solver=solver, max_iter=3, tol=None, batch_size=1500).fit(data, labels)
        for _ in range(2)
    )
    assert_array_equal(first.coef_, second.coef_)


@three_families
@pytest.mark.parametrize("class_weight", ["balanced", {0: 3, 2: 0.5}])
def test_sample_and_class_weights(solver, class_weight, rng):
    counts = rng.integers(4, size=300)
    model = estimator("log_loss", alpha=0.02, solver=solver, class_weight=class_weight)
    data, labels = X.repeat(counts, axis=0), CLASSES.repeat(counts)
    mass = (
        len(labels) if class_weight == "balanced" else sum(class_weight.get(k, 1) for k in labels)
    )
    exact = logistic_regression(1 / (0.02 * mass), class_weight=class_weight, tol=1e-9)
    assert_allclose(model.fit(X, CLASSES, counts).coef_, exact.fit(data, labels).coef_, atol=0.03)


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_error", "absolute_error"])
@pytest.mark.parametrize("solver", ["auto", "sgd", "adam"])
def test_a_stream(loss, solver):
    model, y = estimator(loss, alpha=0.02, solver=solver, average=True), targets(loss)
    classes = {"classes": [-1, 1]} if y is SIGNS else {}
    for call in range(600):
        chunk = slice(call % 6 * 50, call % 6 * 50 + 50)
        form = sparse.csr_array if call % 5 == 0 else np.asarray
        model.partial_fit(form(X[chunk]), y[chunk], **classes)
        model = pickle.loads(pickle.dumps(model)) if call == 100 else model
    assert objective(model, X, y) == pytest.approx(optimum(loss, 0.02, 0, True), rel=0.01)


def test_a_stream_of_single_rows_and_its_errors():
    model = LinearClassifier(random_state=0)
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, CLASSES)
    for i in range(900):
        model.partial_fit(X[[i % 300]], CLASSES[[i % 300]], classes=range(4))
    assert model.score(X, CLASSES) > LinearClassifier().fit(X, CLASSES).score(X, CLASSES) - 0.08
    with pytest.raises(ValueError, match="which is not in"):
        model.partial_fit(X, CLASSES + 1)
    assert not hasattr(LinearClassifier(solver="dual"), "partial_fit")
    assert not hasattr(LinearClassifier("hinge"), "predict_proba")


@pytest.mark.parametrize("loss", ["log_loss", "hinge", "quantile"])
@pytest.mark.parametrize("solver", ["auto", "dual"])
def test_a_warm_start_saves_work_and_stays_right(loss, solver):
    model, y = estimator(loss, alpha=0.02, solver=solver, warm_start=True), targets(loss)
    cold = model.fit(X, y).n_iter_
    assert model.fit(X, y).n_iter_ < cold
    model.fit(X, -y[::-1])
    assert objective(model.fit(X, y), X, y) == pytest.approx(optimum(loss, 0.02, 0, True), rel=1e-4)


@three_families
def test_early_stopping_keeps_the_best_model(solver, rng):
    data, labels = rng.standard_normal((200, 150)), rng.integers(2, size=200)
    keywords = {"solver": solver, "early_stopping": True, "n_iter_no_change": 2, "tol": 1e-12}
    model = estimator("log_loss", **keywords).fit(data, labels)
    assert model.n_iter_ == model.history_["score"].argmin() + 3
    short = estimator("log_loss", max_iter=model.n_iter_ - 2, **{**keywords, "tol": None})
    assert_array_equal(short.fit(data, labels).coef_, model.coef_)


def test_a_short_run_warns_with_the_gap(capsys):
    with pytest.warns(ConvergenceWarning, match="duality gap is"):
        model = estimator("hinge", solver="dual", max_iter=2, verbose=True).fit(X, SIGNS)
    assert model.history_["gap"][-1] == model.gap_ > 0
    assert "gap=" in capsys.readouterr().err
    with pytest.raises(FloatingPointError, match="lr='auto'"):
        LinearRegressor(solver="sgd", lr=100.0).fit(X, TARGETS)


@three_families
def test_ctrl_c_is_prompt_and_keeps_the_model(solver):
    """The signal comes from another thread, in the middle of a fit that would never end."""
    code = f"""
        import signal, threading, time
        from downslope.linear._solvers.driver import Run
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        rng = np.random.default_rng(0)
        X = rng.standard_normal((20_000, 50))
        y = X[:, 0] + rng.logistic(size=len(X)) / 5 > 0
        model = ds.linear.LinearClassifier(solver="{solver}", max_iter=10**9, tol=None)
        started, sent, advance = threading.Event(), [], Run.advance

        def endless(run):
            advance(run)
            run.done = False
            if run.iterations == 3:
                started.set()

        def interrupt():
            started.wait()
            time.sleep(0.05)
            sent.append(time.process_time())
            signal.raise_signal(signal.SIGINT)

        Run.advance = endless
        threading.Thread(target=interrupt).start()
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            print(time.process_time() - sent[0], model.score(X, y))
    """
    delay, accuracy = map(float, run_python(code).split())
    assert delay < 2  # Seconds of the process's own CPU time, which a busy machine leaves alone.
    assert accuracy > 0.8


def damaged(form, name, place, value):
    matrix = form(X)
    getattr(matrix, name)[place] = value
    return matrix


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (np.where(X > 2, np.nan, X), SIGNS, "NaN"),
        (X * 1e200, SIGNS, "too large"),
        (damaged(sparse.csr_array, "data", 5, np.inf), SIGNS, "infinity"),
        (damaged(sparse.csr_array, "indices", 5, 12), SIGNS, "column index"),
        (damaged(sparse.csr_array, "indices", 5, -1), SIGNS, "column index"),
        (damaged(sparse.csr_array, "indptr", 5, 10**9), SIGNS, "indptr"),
        (damaged(sparse.csr_array, "indptr", -1, 10**9), SIGNS, "indptr"),
        (damaged(sparse.csc_array, "indices", 5, 10**9), SIGNS, "ind"),
        (damaged(sparse.coo_array, "row", 5, 10**9), SIGNS, "exceeds"),
        (X, np.ones(300), "one class"),
        (X, SIGNS[1:], "inconsistent numbers"),
        (X, TARGETS, "continuous"),
    ],
)
def test_bad_data_are_named_and_change_nothing(data, labels, message):
    model = LinearClassifier().fit(X[:, :3], CLASSES)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(data, labels)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss": "squared_error"}, "loss must be one of"),
        ({"solver": "dual", "project": ds.sets.L2Ball()}, "cannot keep to this set"),
        ({"alpha": -1}, "alpha"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"lr": "optimal"}, "lr must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"class_weight": "even"}, "class_weight"),
        ({"project": ds.sets.Box([0, 0], 1)}, "broadcast"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        LinearClassifier(**keywords).fit(X, SIGNS)


@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_array]
)
def test_a_model_from_a_read_only_map_predicts(form):
    model = LinearRegressor().fit(X, TARGETS)
    model.coef_.flags.writeable = False
    assert_allclose(model.predict(form(X)), X @ model.coef_ + model.intercept_)


@pytest.mark.parametrize("loss", ["absolute_error", "quantile", "epsilon_insensitive"])
def test_the_reported_solver_can_be_asked_for(loss, rng):
    X, y = rng.standard_normal((60, 3)), rng.standard_normal(60)
    first = LinearRegressor(loss).fit(X, y)
    again = LinearRegressor(loss, solver=first.solver_).fit(X, y)
    assert first.solver_ == again.solver_ == "newton"
    np.testing.assert_array_equal(first.coef_, again.coef_)
