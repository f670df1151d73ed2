"""`least_squares` with a sparse Jacobian, its pattern, or an operator."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import downslope as ds
from downslope import _core
from large_problems import BundleAdjustment, bratu

both_names = pytest.mark.parametrize("least_squares", [ds.least_squares, ds.optimize.least_squares])
all_forms = pytest.mark.parametrize("form", ["matrix", "pattern", "operator"])


def given_as(form, jacobian, x):
    return {
        "matrix": {"jac": jacobian},
        "pattern": {"jac_sparsity": jacobian(x)},
        "operator": {"jac": lambda x: aslinearoperator(jacobian(x))},
    }[form]


def smoothing(size, seed=0):
    """Noisy values of a function of x, one in ten far off, and a penalty on its differences."""
    rng = np.random.default_rng(seed)
    truth = np.sin(np.linspace(0, 9, size))
    seen = np.sinh(truth) + rng.standard_normal(size) * rng.choice([0.05] * 9 + [3], size)
    rises = 3 * (sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size))
    return (
        lambda x: np.concatenate([np.sinh(x) - seen, rises @ x]),
        lambda x: sparse.vstack([sparse.diags_array(np.cosh(x)), rises]),
    )


@both_names
@all_forms
@pytest.mark.parametrize("size", [100, 101])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"bounds": (-0.5, 0.8)},
        {"loss": "soft_l1", "f_scale": 0.3},
        {"loss": "huber", "f_scale": 0.3, "bounds": (-0.5, 0.8), "x_scale": 2},
    ],
    ids=str,
)
def test_it_agrees_with_scipys_dense_fit(least_squares, form, size, keywords):
    (residuals, jacobian), start = smoothing(size), np.zeros(size)
    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-14)
    exact = optimize.least_squares(
        residuals, start, lambda x: jacobian(x).toarray(), **keywords, **tight
    )
    lower, upper = keywords.get("bounds", (-np.inf, np.inf))

    def checked(x):
        assert np.all((lower <= x) & (x <= upper))
        return residuals(x)

    result = least_squares(checked, start, **given_as(form, jacobian, start), **keywords)
    assert result.success, result.message
    assert result.cost == pytest.approx(exact.cost, rel=1e-7)
    assert_allclose(result.x, exact.x, atol=1e-3)
    assert_array_equal(result.active_mask, 1 * (exact.x > upper - 1e-5) - (exact.x < lower + 1e-5))
    assert_allclose(result.jac @ np.eye(size), exact.jac, atol=0.01)
    is_dense = least_squares is ds.least_squares and size <= 100 and form != "pattern"
    kind = np.ndarray if is_dense else LinearOperator if form == "operator" else sparse.csr_array
    assert isinstance(result.jac, kind)


@both_names
@all_forms
def test_a_bundle_adjustment(least_squares, form):
    problem = BundleAdjustment(3000)
    result = least_squares(
        problem.residuals, problem.start, **given_as(form, problem.jacobian, problem.start)
    )
    rough = optimize.least_squares(
        problem.residuals, problem.start, problem.jacobian, x_scale="jac"
    )
    assert result.success, result.message
    assert rough.cost * (1 - 1e-4) < result.cost <= rough.cost * (1 + 1e-8)
    assert result.njev < 12
    assert result.nfev < 200


def test_a_bundle_adjustment_ten_times_as_large_takes_as_many_steps():
    problem = BundleAdjustment(35_000)
    result = ds.least_squares(problem.residuals, problem.start, problem.jacobian, max_iter=10)
    assert result.success, result.message
    # The noise has a deviation of 1e-3, and the fit takes up one residual for each variable.
    assert 2 * result.cost / (result.fun.size - result.x.size) == pytest.approx(1e-6, rel=0.03)


@both_names
@pytest.mark.parametrize("form", ["matrix", "pattern"])
def test_an_ill_conditioned_equation_of_many_variables(least_squares, form):
    problem = bratu(20_001)
    result = least_squares(
        problem.residuals, problem.start, **given_as(form, problem.jacobian, problem.start)
    )
    theta = optimize.brentq(lambda theta: theta - np.sqrt(2) * np.cosh(theta / 4), 0, 3)
    assert result.success, result.message
    assert result.x[10_000] == pytest.approx(2 * np.log(np.cosh(theta / 4)), rel=1e-6)
    assert result.njev < 30


@pytest.mark.parametrize("seed", range(4))
def test_an_ill_conditioned_fit_with_bounds_and_a_dense_row(seed):
    rng, size = np.random.default_rng(seed), 300
    second = sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(size - 2, size))
    matrix = sparse.vstack([1e3 * second, sparse.eye_array(size), np.ones((1, size))]).tocsr()
    wave = np.sin(np.linspace(0, 12, size)) + rng.standard_normal(size)
    sides = np.r_[np.zeros(size - 2), wave, 60]
    result = ds.least_squares(
        lambda x: matrix @ x - sides, np.zeros(size), lambda x: matrix, (0, 0.7)
    )
    assert result.success, result.message
    # The curvature is at least 1, so the excess cost is at most half this gradient's square.
    gradient = matrix.T @ (matrix @ result.x - sides)
    gradient[result.x == np.where(gradient > 0, 0, 0.7)] = 0
    assert gradient @ gradient / 2 < 1e-9 * result.cost


@pytest.mark.parametrize("scheme", ["2-point", "3-point", "cs"])
@pytest.mark.parametrize("seed", range(5))
def test_coloured_differences_give_the_jacobian(scheme, seed):
    rng = np.random.default_rng(seed)
    matrix = sparse.random_array((150, 120), density=0.02, random_state=rng, format="csr")
    start = rng.uniform(0, 1, 120)
    start[:20] = rng.choice([0, 1], 20)
    result = ds.least_squares(
        lambda x: np.exp(matrix @ x), start, scheme, (0, 1), max_iter=0, jac_sparsity=matrix
    )
    expected = np.exp(matrix @ start)[:, None] * matrix.toarray()
    assert_allclose(result.jac.toarray(), expected, atol=1e-7)
    assert result.nfev < 60


@pytest.mark.parametrize("seed", range(10))
def test_variables_of_one_colour_share_no_row(seed):
    matrix = sparse.random_array((60, 90), density=0.01 * (1 + seed), random_state=seed).tocsc()
    colours = _core.Sparsity(60, matrix.indptr, matrix.indices).colours
    is_entry = matrix.toarray() != 0
    assert all(len(set(colours[row])) == row.sum() for row in is_entry)
    assert colours.max() < (is_entry.T @ is_entry).sum(axis=1).max()


@pytest.mark.parametrize("widths", [[1, 1, 1], [3, 1, 6, 2], [16, 2], [17]])
def test_the_preconditioner_inverts_the_blocks_of_variables_that_share_their_rows(widths, rng):
    groups = np.repeat(np.arange(len(widths)), widths)
    matrix = (
        rng.standard_normal((80, groups.size)) * (rng.random((80, len(widths))) < 0.5)[:, groups]
    )
    weights, added, vector = rng.random(80), rng.random(groups.size), rng.random(groups.size)
    blocks = _core.SparseRows(matrix).normal_blocks(weights)
    blocks.factorize(added)
    groups[16:] += 9  # No block is larger.
    expected = matrix.T * weights @ matrix * (groups == groups[:, None])
    assert_allclose(blocks.diagonal(), expected.diagonal())
    assert_allclose(blocks.solve(vector), np.linalg.solve(expected + np.diag(added), vector))


def test_a_band_takes_as_many_colours_as_it_is_wide():
    band = bratu(1000).jacobian(np.zeros(1000)).tocsc()
    assert set(_core.Sparsity(1000, band.indptr, band.indices).colours) == {0, 1, 2}


@pytest.mark.parametrize(
    "convert",
    [
        sparse.lil_matrix,
        sparse.dok_array,
        sparse.coo_array.toarray,
        lambda m: (m.toarray() != 0).tolist(),
    ],
)
def test_a_pattern_in_any_form_and_with_workers(convert):
    (residuals, jacobian), start = smoothing(120), np.zeros(120)
    pattern = jacobian(start).tocoo()
    with ThreadPoolExecutor(2) as pool:
        result = ds.least_squares(residuals, start, jac_sparsity=convert(pattern), workers=pool.map)
    assert_array_equal(result.x, ds.least_squares(residuals, start, jac_sparsity=pattern).x)


@all_forms
def test_covariance_and_pickles(form):
    (residuals, jacobian), start = smoothing(120), np.zeros(120)
    result = ds.least_squares(residuals, start, **given_as(form, jacobian, start))
    exact = jacobian(result.x).toarray()
    expected = np.linalg.inv(exact.T @ exact) * 2 * result.cost / 119
    assert_allclose(pickle.loads(pickle.dumps(result)).covariance(), expected, atol=1e-7)


def test_curve_fit_takes_a_pattern():
    groups, y = np.arange(600) // 4, np.random.default_rng(0).standard_normal(600)
    pattern = sparse.coo_array((np.ones(600), (np.arange(600), groups)))
    means, covariance = ds.optimize.curve_fit(
        lambda k, *p: np.array(p)[groups],
        groups,
        y,
        np.zeros(150),
        None,
        True,
        method="trf",
        jac_sparsity=pattern,
    )
    assert_allclose(means, y.reshape(-1, 4).mean(axis=1), atol=1e-5)
    assert_allclose(covariance, np.eye(150) / 4, atol=1e-6)


@all_forms
@pytest.mark.parametrize("most", [1, 2, 9])
def test_a_large_fit_that_is_cut_short(form, most):
    problem = bratu(100_000)
    given = given_as(form, problem.jacobian, problem.start)
    result = ds.least_squares(
        problem.residuals, problem.start, max_evaluations=most, max_iter=1, **given
    )
    assert result.status is ds.Status.MAX_ITER
    assert result.jac.shape == (100_000, 100_000)


def test_faults_are_named():
    (residuals, jacobian), start = smoothing(120), np.zeros(120)
    with pytest.raises(ValueError, match=r"jac_sparsity has shape \(3, 3\)"):
        ds.least_squares(residuals, start, jac_sparsity=np.eye(3))
    with pytest.raises(TypeError, match="real numbers"):
        ds.least_squares(residuals, start, lambda x: 1j * jacobian(x))
    broken = jacobian(start).tocsr()
    broken.indices[-1] = 120
    with pytest.raises(ValueError, match="out of range"):
        ds.least_squares(residuals, start, lambda x: broken)
    undefined = ds.least_squares(residuals, start, lambda x: np.nan * jacobian(x))
    assert undefined.status is ds.Status.NON_FINITE
    lacking = ds.least_squares(residuals, start, jac_sparsity=sparse.eye_array(239, 120))
    assert lacking.status is ds.Status.WRONG_GRADIENT


@both_names
def test_a_huge_dense_jacobian_is_refused_at_once(least_squares):
    calls = []
    with pytest.raises(ValueError, match=r"15,000 × 15,000.*jac_sparsity"):
        least_squares(lambda x: calls.append(1) or x, np.ones(15_000))
    assert calls == [1]


def test_a_step_that_the_bounds_spoil_is_no_sign_of_convergence():
    matrix = sparse.kron(sparse.eye_array(60), [[10, -10], [1, 1]])
    sides, bounds = np.tile([0, 20], 60), (-np.inf, np.tile([1, 5], 60))
    result = ds.optimize.least_squares(
        lambda x: matrix @ x - sides, np.zeros(120), lambda x: matrix, bounds
    )
    assert_allclose(result.x, np.tile([1, 119 / 101], 60), rtol=1e-6)


def test_a_jacobian_that_is_finite_only_at_the_start():
    result = ds.least_squares(
        lambda x: x - 1, np.zeros(200), lambda x: sparse.eye_array(200) * (np.nan if x.any() else 1)
    )
    assert not result.success


def test_an_operator_without_a_transpose():
    double = LinearOperator((150, 150), lambda v: 2 * v)
    assert_allclose(ds.least_squares(lambda x: 2 * x - 1, np.zeros(150), lambda x: double).x, 0.5)


def test_a_pattern_does_not_survive_correlated_errors():
    y, sigma = np.array([1.0, 2, 4, 6]), np.eye(4) + np.diag([0.4] * 3, 1) + np.diag([0.4] * 3, -1)
    model = lambda t, a, b: np.repeat([a, b], 2)  # noqa: E731
    pattern = np.repeat(np.eye(2), 2, axis=0)
    found = ds.optimize.curve_fit(model, y, y, sigma=sigma, method="trf", jac_sparsity=pattern)
    assert_allclose(found[0], optimize.curve_fit(model, y, y, sigma=sigma)[0], rtol=1e-6)


@both_names
@pytest.mark.parametrize(("weight", "room"), [(1e7, np.inf), (1e8, np.inf), (1e5, 0.1)])
def test_a_row_of_a_large_weight_hides_no_other(least_squares, weight, room, rng):
    """The row holds the sum at zero, so the answer is the data, shifted and clipped."""
    seen = np.sin(np.linspace(0, np.pi, 120)) + rng.normal(0, 0.1, 120)
    matrix = sparse.csr_array(np.r_[np.eye(120), np.full((1, 120), weight)])
    shift = optimize.brentq(lambda s: np.clip(seen - s, -room, room).sum(), -5, 5)
    fit = least_squares(
        lambda x: matrix @ x - np.r_[seen, 0], np.zeros(120), lambda x: matrix, bounds=(-room, room)
    )
    assert fit.success
    assert_allclose(fit.x, np.clip(seen - shift, -room, room), atol=1e-4)


@both_names
@pytest.mark.parametrize("size", [300, 1001])
def test_an_unfinished_solve_with_an_operator_ends_no_run(least_squares, size):
    """A beam's fourth differences. The smaller operator can be factorized as a matrix."""
    second = sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(size, size)).tocsr()
    fourth, shape = aslinearoperator(second @ second), np.sin(np.linspace(0, np.pi, size + 2)[1:-1])
    limit = {
        "max_iter" if least_squares is ds.least_squares else "max_nfev": 50 if size < 1000 else 3
    }
    fit = least_squares(lambda x: fourth @ (x - shape), np.zeros(size), lambda x: fourth, **limit)
    assert fit.success == (size < 1000) == np.allclose(fit.x, shape, atol=1e-6)
