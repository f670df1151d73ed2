"""The classes with scikit-learn's names give the results of their namesakes."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model, svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, ShuffleSplit
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import has_fit_parameter

import downslope as ds
from downslope import linear
from downslope.linear._estimators import namesake

DIABETES, PROGRESSION = datasets.load_diabetes(return_X_y=True)
DIABETES = DIABETES * 20 + 0.3
CANCER, BENIGN = datasets.load_breast_cancer(return_X_y=True)
WINE, CULTIVARS = datasets.load_wine(return_X_y=True)
CANCER, WINE = scale(CANCER[:, :12]), scale(WINE) + 0.5
TWO_TARGETS = np.column_stack([PROGRESSION, np.sqrt(PROGRESSION) / 1000])
CLASSES = [
    name
    for name in linear.__all__
    if name[0].isupper()
    and name not in ("LinearClassifier", "LinearRegressor")
    and getattr(linear, name).__module__ == "downslope.linear"
]


def theirs(name, *data, **keywords):
    """scikit-learn's fit, run as far as it goes."""
    kind = getattr(svm if "SV" in name else linear_model, name)
    tight = {"tol": 1e-11, "max_iter": 10**5, "random_state": 0}
    tight = {
        key: value
        for key, value in tight.items()
        if key in kind().get_params() and name != "LinearRegression"
    }
    if len(data) == 3 and not has_fit_parameter(kind, "sample_weight"):
        if data[2] is not None:
            pytest.skip(f"this scikit-learn's {name} takes no weights")
        data = data[:2]
    with warnings.catch_warnings(action="ignore"):
        return kind(**(tight | keywords)).fit(*data)


def assert_same_attributes(ours, expected, tolerance):
    for name, value in vars(expected).items():
        if name.startswith("_") or not name.endswith("_") or name == "solver_":
            continue
        mine = getattr(ours, name)
        if isinstance(value, dict):
            assert list(mine) == list(value)
            mine, value = list(mine.values()), list(value.values())
        if name != "n_iter_" or not isinstance(ours, linear.Ridge | linear.RidgeClassifier):
            assert np.shape(mine) == np.shape(value), name
        if name not in ("n_iter_", "dual_gap_", "eps_") and np.asarray(value).dtype != object:
            assert_allclose(mine, value, atol=tolerance * np.max(np.abs(value)), err_msg=name)


def quick(name):
    fewer = {"alphas": 3, "n_alphas": 3, "Cs": 3, "cv": 2} if name.endswith("CV") else {}
    fewer = {} if name.startswith("Ridge") else fewer
    model = getattr(linear, name)()
    known = {
        k: v
        for k, v in model.get_params().items()
        if k in fewer and v not in ("deprecated", "warn")
    }
    return model.set_params(**{k: fewer[k] for k, v in known.items() if v is not None or k == "cv"})


def unmet_checks(estimator):
    reason = "As in scikit-learn, its weighted losses are divided by the number of rows"
    names = (f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse"))
    return dict.fromkeys(names, reason) if isinstance(estimator, linear.SGDRegressor) else {}


@pytest.mark.filterwarnings("ignore:The least populated class")  # One check splits five rows.
@parametrize_with_checks([quick(name) for name in CLASSES], expected_failed_checks=unmet_checks)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


CASES = [
    ("Lasso", DIABETES, PROGRESSION, {}),
    ("Lasso", DIABETES, PROGRESSION, {"alpha": 0.1, "positive": True, "selection": "random"}),
    ("Lasso", DIABETES[:8], PROGRESSION[:8], {"fit_intercept": False}),
    ("ElasticNet", DIABETES, PROGRESSION, {"alpha": 0.3, "l1_ratio": 0.8}),
    ("ElasticNet", DIABETES, TWO_TARGETS, {"alpha": 1e-4}),
    ("Ridge", DIABETES, PROGRESSION, {"alpha": 30}),
    ("Ridge", DIABETES[:8], PROGRESSION[:8], {}),
    ("Ridge", DIABETES, TWO_TARGETS, {"alpha": np.array([1, 100])}),
    ("Ridge", DIABETES, PROGRESSION[:, None], {"positive": True}),
    ("LinearRegression", DIABETES, TWO_TARGETS, {}),
    ("LinearRegression", DIABETES[:8], PROGRESSION[:8, None], {}),
    ("LinearRegression", np.hstack([DIABETES, 3 * DIABETES[:, :2]]), PROGRESSION, {}),
    ("PoissonRegressor", DIABETES, PROGRESSION, {"solver": "newton-cholesky"}),
    ("GammaRegressor", DIABETES, PROGRESSION, {"alpha": 0.01, "fit_intercept": False}),
    ("TweedieRegressor", DIABETES, PROGRESSION, {}),
    ("TweedieRegressor", DIABETES, PROGRESSION * (PROGRESSION > 80), {"power": 1.3, "alpha": 0}),
    ("TweedieRegressor", DIABETES, PROGRESSION, {"power": 3, "alpha": 1e-5}),
    ("TweedieRegressor", DIABETES, PROGRESSION - 40, {"link": "log"}),
    ("QuantileRegressor", DIABETES, PROGRESSION, {"alpha": 0.01, "quantile": 0.7}),
    ("LogisticRegression", CANCER, BENIGN, {}),
    ("LogisticRegression", CANCER, BENIGN, {"C": 0.1, "l1_ratio": 1, "solver": "saga"}),
    ("LogisticRegression", WINE, CULTIVARS, {"class_weight": "balanced"}),
    ("LinearSVC", CANCER, BENIGN, {"intercept_scaling": 3, "class_weight": {0: 2}}),
    ("LinearSVC", CANCER, BENIGN, {"loss": "hinge", "C": 0.1}),
    ("LinearSVC", WINE, CULTIVARS, {"penalty": "l1", "C": 0.1}),
    ("LinearSVC", WINE, CULTIVARS, {"class_weight": {1: 3}, "fit_intercept": False}),
    ("LinearSVR", DIABETES, PROGRESSION, {"epsilon": 5, "intercept_scaling": 2}),
    ("LinearSVR", DIABETES, PROGRESSION, {"loss": "squared_epsilon_insensitive", "epsilon": 30}),
    ("MultiTaskLasso", DIABETES, TWO_TARGETS * [1, 5000], {"alpha": 3}),
    ("MultiTaskElasticNet", DIABETES, TWO_TARGETS, {"fit_intercept": False}),
    ("RidgeClassifier", CANCER, BENIGN, {"class_weight": {0: 3}}),
    ("RidgeClassifier", WINE, CULTIVARS, {"alpha": 20, "fit_intercept": False}),
    ("RidgeCV", DIABETES, PROGRESSION, {"store_cv_results": True}),
    ("RidgeCV", DIABETES[:8], PROGRESSION[:8, None], {"store_cv_results": True}),
    ("RidgeCV", DIABETES, TWO_TARGETS, {"alphas": [1, 5, 9, 30], "alpha_per_target": True}),
    ("RidgeCV", DIABETES, TWO_TARGETS, {"scoring": "r2", "alpha_per_target": True}),
    ("RidgeCV", DIABETES, PROGRESSION, {"cv": 3, "scoring": "neg_mean_absolute_error"}),
    ("RidgeClassifierCV", CANCER, BENIGN, {"store_cv_results": True}),
    ("RidgeClassifierCV", WINE, CULTIVARS, {"scoring": "accuracy", "class_weight": "balanced"}),
    ("RidgeClassifierCV", WINE, CULTIVARS, {"cv": 3, "alphas": [1, 1000]}),
    ("LassoCV", DIABETES, PROGRESSION, {"eps": 0.01}),
    (
        "ElasticNetCV",
        DIABETES,
        PROGRESSION,
        {"l1_ratio": [0.3, 1], "alphas": [0.1, 3, 1], "cv": ShuffleSplit(2, random_state=0)},
    ),
    ("LogisticRegressionCV", CANCER, BENIGN, {"Cs": [0.01, 1], "scoring": "neg_log_loss"}),
    ("LogisticRegressionCV", WINE, CULTIVARS, {"Cs": [0.1, 0.01], "refit": False, "cv": 3}),
    (
        "LogisticRegressionCV",
        WINE,
        CULTIVARS,
        {"Cs": [0.1, 0.01], "use_legacy_attributes": False, "l1_ratios": [0]},
    ),
    (
        "LogisticRegressionCV",
        CANCER,
        BENIGN,
        {"Cs": [0.1, 0.01], "l1_ratios": [0.2, 1], "solver": "saga", "cv": 2},
    ),
]


@pytest.mark.parametrize(("name", "X", "y", "keywords"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_results_of_the_namesake(name, X, y, keywords, weighted, rng):
    known = getattr(linear, name)().get_params()
    is_old = known.get("penalty") == "l2"  # Such releases read these three in other ways.
    differs = {"l1_ratio", "l1_ratios", "class_weight"} if is_old and "Logistic" in name else set()
    if keywords.keys() - (known.keys() - differs):
        pytest.skip("this release of scikit-learn has other arguments")
    weights = rng.uniform(0.2, 3, len(y)) if weighted else None
    expected = theirs(name, X, y, weights, **keywords)
    ours = getattr(linear, name)(**keywords).fit(X, y, weights)
    assert isinstance(ours, type(expected))
    assert_same_attributes(ours, expected, 1e-4)
    assert ours.score(X, y, sample_weight=weights) == pytest.approx(
        expected.score(X, y, sample_weight=weights), abs=1e-4
    )
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), ours.predict(X))
    for form in (sparse.csr_array, sparse.csc_matrix, np.asfortranarray):
        other = getattr(linear, name)(**keywords).fit(form(X), y, weights)
        assert_allclose(other.coef_, ours.coef_, atol=1e-3 * np.abs(ours.coef_).max())


@pytest.mark.parametrize(("name", "X", "y", "keywords"), CASES, ids=[case[0] for case in CASES])
def test_the_results_at_the_aim_of_large_problems(name, X, y, keywords, monkeypatch):
    """An objective within 1e-6 of its optimum leaves about three digits of the predictions."""
    if keywords.keys() - getattr(linear, name)().get_params().keys():
        pytest.skip("this release of scikit-learn has other arguments")
    exact = getattr(linear, name)(**keywords).fit(X, y)
    monkeypatch.setattr(namesake, "_CHEAP_PASS", 0)
    ours = getattr(linear, name)(**keywords).fit(X, y)
    found, expected = (X @ np.transpose(m.coef_) + m.intercept_ for m in (ours, exact))
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(40, 300), (2000, 30)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(
    ("name", "keywords"), [("lasso_path", {}), ("enet_path", {"l1_ratio": 0.7, "positive": True})]
)
def test_paths(shape, form, name, keywords, rng):
    X = rng.standard_normal(shape) + 0.5 * rng.standard_normal((shape[0], 1))
    y = X[:, :4] @ [3, -2, 1, 1] + rng.standard_normal(len(X))
    alphas, coefs, gaps, iterations = getattr(linear, name)(
        form(X), y, eps=0.01, return_n_iter=True, **keywords
    )
    expected = getattr(linear_model, name)(X, y, eps=0.01, tol=1e-12, max_iter=10**5, **keywords)
    assert_allclose(alphas, expected[0])
    assert_allclose(coefs, expected[1], atol=1e-6)
    assert_array_equal(coefs[:, 1:] == 0, expected[1][:, 1:] == 0)
    assert gaps.max() < 1e-10
    assert len(iterations) == 100


def test_folds_in_threads_give_the_same_result_and_copy_no_data(rng):
    X = rng.standard_normal((60_000, 100))
    y, found = X[:, 0] + rng.standard_normal(len(X)), []
    for threads in (1, 3):
        ds.set_num_threads(threads)
        tracemalloc.start()
        found.append(linear.LassoCV(alphas=[0.1, 0.01]).fit(X, y).mse_path_)
        assert tracemalloc.get_traced_memory()[1] < X.nbytes * 0.7
        tracemalloc.stop()
    assert_allclose(*found, rtol=1e-9)


def test_a_path_on_working_sets(rng):
    X = rng.standard_normal((40, 5000))
    y = X[:, :4] @ [3, -2, 1, 1] + rng.standard_normal(40)
    found = linear.lasso_path(X, y, alphas=[1, 0.3, 0.1], tol=1e-10)[1]
    expected = linear_model.lasso_path(X, y, alphas=[1, 0.3, 0.1], tol=1e-12, max_iter=10**5)[1]
    assert_allclose(found, expected, atol=1e-6)


def test_groups_reach_the_splitter():
    groups, model = np.arange(442) % 7, linear.LassoCV(cv=GroupKFold(3), alphas=[1, 0.1])
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        model.fit(DIABETES, PROGRESSION, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        model.fit(DIABETES, PROGRESSION, groups=groups)
    folds = list(GroupKFold(3).split(DIABETES, groups=groups))
    expected = theirs("LassoCV", DIABETES, PROGRESSION, cv=folds, alphas=[1, 0.1])
    assert_allclose(model.mse_path_, expected.mse_path_, rtol=1e-7)


def test_a_progress_bar_and_one_warning_for_a_whole_path(capsys, rng):
    X = rng.standard_normal((60, 400))
    with pytest.warns(ConvergenceWarning, match="duality gap") as caught:
        linear.LassoCV(alphas=[1e-3, 1e-4], cv=3, max_iter=1, verbose=True).fit(X, X.sum(axis=1))
    assert [warning.filename for warning in caught] == [
        __file__
    ] * 2  # The folds, and the last fit.
    assert "6/6" in capsys.readouterr().err


def test_a_warm_start_and_float32():
    model = linear.LogisticRegression(warm_start=True).fit(CANCER.astype(np.float32), BENIGN)
    assert model.coef_.dtype == np.float32
    cold = model.n_iter_[0]
    assert model.fit(CANCER, BENIGN).n_iter_[0] < cold


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("LinearSVC", {"multi_class": "crammer_singer"}, "multi_class='crammer_singer'"),
        ("QuantileRegressor", {"solver_options": {"maxiter": 3}}, "solver_options"),
        ("TweedieRegressor", {"power": 1, "link": "identity"}, "link='identity'"),
        ("GammaRegressor", {}, "y contains 0, .* gamma loss"),
        ("Lasso", {"alpha": -1}, "'alpha' parameter"),
        ("Ridge", {"alpha": np.ones(3)}, "alpha must be one number"),
        ("LassoCV", {"alphas": [1, -1]}, "alphas must be"),
        ("LassoCV", {"cv": []}, "no folds"),
        ("ElasticNetCV", {"l1_ratio": 0}, "give the alphas"),
        ("LogisticRegressionCV", {"Cs": [0]}, "Cs must be"),
    ],
)
def test_what_cannot_be_honoured_is_named(name, keywords, message):
    model = getattr(linear, name)(**keywords)
    with pytest.raises(ValueError, match=message):
        model.fit(WINE, CULTIVARS)
    assert not hasattr(model, "n_features_in_")


def test_a_fold_that_holds_all_of_a_features_variance(rng):
    """Its Gram matrix cannot be had as a difference."""
    X = rng.standard_normal((200, 4))
    X[3, 0], X[40:, 1] = 1e9, 0
    y = X[:, 1:].sum(axis=1) + rng.standard_normal(200)
    ours = linear.LassoCV(alphas=[0.1, 0.01]).fit(X, y)
    assert_allclose(
        ours.mse_path_,
        theirs("LassoCV", X, y, alphas=[0.1, 0.01], precompute=False).mse_path_,
        rtol=1e-5,
    )
