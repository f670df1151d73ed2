"""`covariance` against statsmodels, and `to_sklearn` through ONNX."""

import pickle
import warnings
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

import downslope as ds
from downslope import linear
from downslope.linear import LinearClassifier, LinearRegressor
from test_linear_namesakes import CLASSES, quick

sm = pytest.importorskip("statsmodels.api")
FAMILIES, LOG = sm.families, sm.families.links.Log()
RNG = np.random.default_rng(0)
X = RNG.standard_normal((300, 3)) * [1, 30, 0.1] + [0, 200, 0]
SCORES = X[:, 0] / 2 + X[:, 2]
AMOUNTS, COUNTS = RNG.gamma(3, np.exp(SCORES)), RNG.poisson(np.exp(SCORES))
LABELS = np.digitize(SCORES + RNG.logistic(size=300), [-0.7, 0.7])
WEIGHTS, OFFSET = RNG.integers(4, size=300), RNG.random(300)
EXACT = {"alpha": 0, "tol": 1e-14}


def assert_same_covariance(ours, theirs, tolerance=1e-6):
    units = np.sqrt(np.outer(theirs.diagonal(), theirs.diagonal()))
    assert_allclose(ours / units, theirs / units, atol=tolerance)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csc_array])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("model", "y", "family"),
    [
        (LinearRegressor(**EXACT), AMOUNTS, FAMILIES.Gaussian()),
        (LinearRegressor("poisson", **EXACT), COUNTS, FAMILIES.Poisson()),
        (LinearRegressor("gamma", **EXACT), AMOUNTS, FAMILIES.Gamma(LOG)),
        (LinearRegressor("tweedie", **EXACT), COUNTS, FAMILIES.Tweedie(LOG, 1.5)),
        (LinearClassifier(**EXACT), LABELS > 0, FAMILIES.Binomial()),
        (LinearClassifier(fit_intercept=False, **EXACT), LABELS > 0, FAMILIES.Binomial()),
        (linear.LinearRegression(), AMOUNTS, FAMILIES.Gaussian()),
        (linear.PoissonRegressor(alpha=0), COUNTS, FAMILIES.Poisson()),
        (linear.LogisticRegression(C=1e12), LABELS > 1, FAMILIES.Binomial()),
    ],
)
def test_the_covariance_is_that_of_statsmodels(model, y, family, is_weighted, form, robust):
    offset = {"offset": OFFSET} if hasattr(model, "project") else {}
    weights = WEIGHTS if is_weighted else None
    model = clone(model).fit(form(X), y, weights, **offset)
    rows = np.repeat(np.arange(300), WEIGHTS if is_weighted else 1)
    design = np.column_stack([X, np.ones(300)])[rows, : 3 + model.fit_intercept]
    reference = sm.GLM(1.0 * y[rows], design, family, OFFSET[rows] if offset else None)
    theirs = reference.fit(tol=1e-13, cov_type="HC0" if robust else "nonrobust").cov_params()
    assert_same_covariance(model.covariance(form(X), y, weights, robust, **offset), theirs)


@pytest.mark.parametrize("robust", [False, True])
def test_differences_between_classes_have_the_covariance_of_statsmodels(robust):
    ours = LinearClassifier(**EXACT).fit(X, LABELS).covariance(X, LABELS, robust=robust)
    reference = sm.MNLogit(LABELS, sm.add_constant(X, prepend=False))
    theirs = reference.fit(disp=0, cov_type="HC0" if robust else "nonrobust").cov_params()
    contrasts = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(4))
    assert_same_covariance(contrasts @ ours @ contrasts.T, theirs)


def test_a_ridge_adds_to_the_hessian_and_each_target_has_its_own_matrix():
    Y, alphas, Z = np.column_stack([AMOUNTS, COUNTS]), [5, 50], np.column_stack([X, np.ones(300)])
    model = linear.Ridge(np.array(alphas)).fit(X, Y)
    residuals = (Y - model.predict(X)).T
    found = zip(model.covariance(X, Y), model.covariance(X, Y, robust=True), strict=True)
    for (plain, robust), alpha, own in zip(found, alphas, residuals, strict=True):
        inverse = np.linalg.inv(Z.T @ Z + np.diag([alpha] * 3 + [0]))
        assert_same_covariance(plain, inverse * (own @ own) / 296)
        assert_same_covariance(robust, inverse @ (Z.T * own**2) @ Z @ inverse)


def test_a_margin_gets_the_sandwich_and_its_intercept_in_the_given_units():
    y, Z = np.where(LABELS > 0, 1, -1), np.column_stack([X, np.full(300, 10)])
    model = linear.LinearSVC(intercept_scaling=10).fit(X, y)
    gaps = np.maximum(1 - y * model.decision_function(X), 0)
    inverse = np.diag([1, 1, 1, 10]) @ np.linalg.inv(2 * (Z.T * (gaps > 0)) @ Z + np.eye(4))
    assert_same_covariance(model.covariance(X, y), inverse @ (Z.T * 4 * gaps**2) @ Z @ inverse.T)


def test_hubers_covariance_is_the_spread_of_repeated_fits(rng):
    model, Y = LinearRegressor("huber", epsilon=1, alpha=0), rng.standard_t(3, (300, 300))
    spread = np.column_stack([model.fit(X, Y).coef_, model.intercept_]).var(axis=0)
    assert_allclose(model.covariance(X, Y).mean(axis=0).diagonal(), spread, rtol=0.25)


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        (linear.QuantileRegressor(alpha=0), X, "kinks"),
        (linear.SGDClassifier(), X, "kinks"),
        (linear.Lasso(), X, "L1"),
        (linear.LassoCV(), X, "L1"),
        (LinearRegressor(l1_ratio=1, groups=[0, 0, 1]), X, "groups"),
        (LinearRegressor(project=ds.sets.NonNegative()), X, "project"),
        (LinearRegressor(), X[:, [0, 1, 1]], "singular"),
        (linear.LinearRegression(), np.eye(3)[LABELS], "singular"),
        (linear.LogisticRegression(), np.column_stack([X, np.full(300, 0.1)]), "singular"),
        (linear.Ridge(), X[:4], "more rows than the 4 coefficients"),
        (linear.Ridge(), sparse.eye(300, 8192, format="csr"), "up to 8,192"),
    ],
)
def test_a_covariance_is_refused_with_its_reason(model, features, message):
    y = LABELS[: features.shape[0]]
    with pytest.raises(ValueError, match=message):
        clone(model).fit(features, y).covariance(features, y)


def test_other_data_and_no_fit_are_refused():
    for call in (linear.Ridge().to_sklearn, lambda: linear.Ridge().covariance(X, AMOUNTS)):
        with pytest.raises(NotFittedError):
            call()
    model = linear.Ridge().fit(X, AMOUNTS)
    with pytest.raises(ValueError, match="X has 2 features"):
        model.covariance(X[:, :2], AMOUNTS)
    with pytest.raises(ValueError, match="y has 3 targets"):
        model.covariance(X, X)


MODELS = [
    *map(quick, CLASSES),
    *(LinearClassifier(loss) for loss in ("log_loss", "hinge")),
    *(LinearRegressor(loss) for loss in ("squared_error", "quantile", "poisson", "tweedie")),
]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_the_plain_estimator_predicts_the_same_and_exports_to_onnx(model, classes):
    features, model = (X - X.mean(axis=0)) / X.std(axis=0), clone(model)
    # Labels that a hinge can learn. Otherwise all its scores tie, and float32 decides.
    labels = np.array(list("xyz"))[features[:, :classes].argmax(axis=1)]
    y = labels if is_classifier(model) else AMOUNTS
    y = np.column_stack([y] * classes) if "MultiTask" in repr(model) else y
    plain = model.fit(features, y).to_sklearn()
    assert type(plain).__module__.startswith("sklearn.")
    assert b"downslope" not in pickle.dumps(plain)
    assert not np.shares_memory(plain.coef_, model.coef_)
    same = assert_array_equal if is_classifier(model) else partial(assert_allclose, atol=1e-4)
    same(plain.predict(features), model.predict(features))
    if hasattr(model, "predict_proba"):
        # scikit-learn takes one class's probability as 1 less the other's.
        assert_allclose(plain.predict_proba(features), model.predict_proba(features), atol=1e-15)
    with warnings.catch_warnings(action="ignore"):
        convert, runtime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
        graph = convert.to_onnx(plain, features[:1].astype("f4")).SerializeToString()
    exported = runtime.InferenceSession(graph).run(None, {"X": features.astype("f4")})[0]
    same(np.reshape(exported, y.shape), model.predict(features))


def test_the_plain_estimator_keeps_arguments_names_and_labels():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abc"))
    labels = np.column_stack([LABELS > 0, COUNTS > 0, AMOUNTS > 3])
    model = linear.RidgeClassifier(3, class_weight="balanced").fit(frame, labels)
    plain = model.to_sklearn()
    assert plain.get_params() == model.get_params()
    assert_array_equal(plain.feature_names_in_, list("abc"))
    assert_array_equal(plain.predict(frame), model.predict(frame))
