"""The kernels behind the second-order solvers against NumPy, on both sides of each block size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import downslope as ds
from downslope import _core
from downslope.linear._estimators.inputs import Inputs, make_problem
from downslope.linear._problem import losses
from downslope.linear._problem.data import Data
from downslope.linear._problem.penalty import ElasticNet

FORMS = pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array])
THREADS = pytest.mark.parametrize("threads", [1, 3])


def features(rng, rows, columns, density, dtype=float):
    X = rng.standard_normal((rows, columns)) * (rng.random((rows, columns)) < density)
    X[:, 0] = (5 + rng.standard_normal(rows)) * (rng.random(rows) < 0.9)  # It is centred.
    return X.astype(dtype)


@FORMS
@THREADS
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (129, 13, 1), (700, 33, 1), (9000, 40, 0.02), (300, 270, 1), (3000, 400, 0.01)],
)
def test_cross_products(form, threads, shape, dtype, isa, rng):
    ds.set_num_threads(threads)
    X, extra = features(rng, *shape, dtype), rng.standard_normal((shape[0], 2))
    rows, means = np.flatnonzero(np.arange(len(X)) % 7 != 3), 5.0 * (np.arange(shape[1]) == 0)
    weights, given = rng.random(len(rows)), form(X)
    if sparse.issparse(given):  # The columns of a row may come in any order.
        given = given[:, ::-1].tocsr()
        given.indices = shape[1] - 1 - given.indices
    found = _core.cross_products(
        Data(given).in_place, rows, weights, means, np.zeros(1, np.int64), extra
    )
    Z = np.column_stack([X - means, extra, np.ones(len(X))])[rows]
    assert_allclose(found, Z.T * weights @ Z, atol=1e-10)


@THREADS
@pytest.mark.parametrize("n", [1, 5, 64, 65, 128, 150, 333])
def test_a_positive_definite_system(threads, n, isa, rng):
    ds.set_num_threads(threads)
    root, units = rng.standard_normal((n + 9, n)), 10 ** rng.uniform(-9, 9, n)
    root /= np.linalg.norm(root, axis=0)
    plain, right = root.T @ root, rng.standard_normal((3, n))
    least = _core.solve_positive(plain * units * units[:, None], found := right * units)
    assert_allclose(found * units @ plain, right, atol=1e-7)
    assert 1 - 1e-9 < least / np.linalg.eigvalsh(plain)[0] < 10


def test_a_matrix_that_is_not_positive():
    assert _core.solve_positive(np.array([[1.0, 2], [2, 1]]), np.ones((1, 2))) == 0


@FORMS
@THREADS
@pytest.mark.parametrize("outputs", [1, 2, 7, 11])
@pytest.mark.parametrize("shape", [(5, 3, 1), (512, 16, 1), (1031, 37, 1), (900, 6000, 0.005)])
def test_both_products_in_each_layout(form, threads, outputs, shape, isa, rng):
    ds.set_num_threads(threads)
    data = Data(form(X := features(rng, *shape)))
    w, factors = rng.standard_normal((outputs, shape[1])), rng.standard_normal((shape[0], outputs))
    assert_allclose(data.scores(w, np.arange(outputs)), X @ w.T + np.arange(outputs), atol=1e-10)
    assert_allclose(data.correlations(factors), factors.T @ X, atol=1e-10)


def logistic_system(X, weights):
    inputs = Inputs(Data(X), np.ones(X.shape[0]), weights)
    problem = make_problem(inputs, losses.LOGISTIC, ElasticNet((1, X.shape[1]), 0, 1e-6), True)
    return problem, _core.NewtonSystem(problem.term, problem.features)


@FORMS
@pytest.mark.parametrize("columns", [4, 70, 260])
def test_exact_blocks_invert_the_hessian_of_the_free_coefficients(form, columns, isa, rng):
    X, curvatures = features(rng, 600, columns, 0.5), rng.random(600)
    problem, system = logistic_system(form(X), rng.random(600))
    free = np.append(rng.random(columns) < 0.7, True)
    system.measure(curvatures, curvatures, None, 600, 0, 0, True, None)
    system.factorize(0, free * 1.0)
    Z, right = np.column_stack([X, np.ones(600)]), rng.standard_normal(columns + 1)
    hessian = Z.T * (problem.weights * curvatures) @ Z + np.diag([1e-6] * columns + [0])
    found = system.solve(right, False)
    assert_allclose(found[free], np.linalg.solve(hessian[free][:, free], right[free]), rtol=1e-6)
    assert not found[~free].any()


@pytest.mark.parametrize("columns", [32, 33])
def test_a_sampled_block_keeps_rare_features_and_the_total_weight(columns, rng):
    X, ones = rng.standard_normal((50_000, columns)), np.ones(50_000)
    X[:, :10] *= np.arange(50_000)[:, None] // 2 == np.arange(10) * 1000  # Each is in two rows.
    problem, system = logistic_system(X, rng.uniform(0.5, 1, 50_000))
    system.measure(ones, ones, problem.leverage, 2000, 0.5, 0, True, None)
    matrix, _, weight = system.block(0, 0)
    assert not system.is_exact()
    assert weight == pytest.approx(1)
    assert_allclose(matrix.diagonal(), problem.spread + 1e-6, rtol=0.2)
