"""The interior-point method. test_constraints.py holds it to what the other methods must do."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from scipy.optimize import rosen, rosen_der, rosen_hess
from scipy.sparse.linalg import aslinearoperator
from sklearn.svm import SVC

import downslope as ds
from downslope.solve._methods.saddle_point import DenseSaddlePoint, SparseSaddlePoint
from downslope.solve._problem.sparsity import sparse_rows
from large_problems import FactorPortfolio, MaximumEntropy, VanDerPol

METHOD = "interior-point"


def nearest_to(target):
    identity = sparse.eye_array(target.size)
    return {
        "fun": lambda x: np.sum((x - target) ** 2) / 2,
        "x0": np.zeros(target.size),
        "jac": lambda x: x - target,
        "hess": lambda x: identity,
    }


def peak_memory(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def control():
    """The optimum from SLSQP, over the controls alone."""
    problem = VanDerPol(150)

    def whole(controls):
        x = np.zeros((3, problem.steps), controls.dtype)
        x[1, 0], x[2] = 1, controls
        for k in range(problem.steps - 1):
            a, b, u = x[:, k]
            x[:2, k + 1] = a + problem.h * ((1 - b * b) * a - b + u), b + problem.h * a
        return x.ravel()

    found = optimize.minimize(
        lambda u: problem.h * (whole(u) ** 2).sum(),
        np.zeros(problem.steps),
        method="SLSQP",
        jac="cs",
        bounds=[(-0.75, 1)] * problem.steps,
        options={"ftol": 1e-14, "maxiter": 500},
    )
    assert found.success
    return problem, whole(found.x), found.fun


def variants(call):
    """The same problem, with less and less of its derivatives."""
    (rows,), hess = call["constraints"], call["hess"]
    pattern = rows.jac(np.ones(call["x0"].size) / 2)
    operator = lambda x, v: aslinearoperator(rows.hess(x, v))  # noqa: E731
    return {
        "exact": {},
        "dense": {
            "hess": lambda x: hess(x).toarray(),
            "constraints": ds.Equality(
                rows.fun, lambda x: rows.jac(x).toarray(), lambda x, v: rows.hess(x, v).toarray()
            ),
        },
        "hessp": {"hess": None, "hessp": lambda x, v: hess(x) @ v},
        "operators": {
            "hess": lambda x: aslinearoperator(hess(x)),
            "constraints": ds.Equality(rows.fun, rows.jac, operator),
        },
        "objective's Hessian": {"constraints": ds.Equality(rows.fun, rows.jac)},
        "constraints' Hessian": {"hess": None},
        "no Hessian": {"hess": None, "constraints": ds.Equality(rows.fun, rows.jac)},
        "pattern": {"constraints": ds.Equality(rows.fun, jac_sparsity=pattern)},
        "SciPy's pattern": {
            "constraints": optimize.NonlinearConstraint(
                rows.fun, 0, 0, "cs", finite_diff_jac_sparsity=pattern
            )
        },
        "values alone": {"jac": None, "hess": None, "constraints": ds.Equality(rows.fun)},
        "scales": {"x_scale": np.linspace(0.1, 3, call["x0"].size)},
    }


@pytest.mark.parametrize("variant", variants(VanDerPol(9).call()))
def test_optimal_control_agrees_with_shooting(control, variant):
    problem, x, value = control
    call = problem.call()
    result = ds.minimize(**call | variants(call)[variant], method=METHOD)
    assert result.success, result.message
    assert_allclose([result.fun, result.dual_value], value, rtol=1e-7)
    assert_allclose(result.x, x, atol=1e-4)
    assert max(vars(result.kkt).values()) < 1e-6
    assert result.nit < 60
    assert ("nhev" in result) == (
        variant not in ("constraints' Hessian", "no Hessian", "values alone")
    )
    assert result.get("nhev", result.nit) >= result.nit - 1


@pytest.mark.parametrize("variant", ["exact", "operators", "no Hessian", "pattern"])
def test_ten_times_the_size_takes_as_many_steps_and_little_memory(variant):
    runs = []
    for size in (3000, 30_000):
        call = VanDerPol(size).call()
        call |= variants(call)[variant]
        runs.append(peak_memory(lambda call=call: ds.minimize(**call)))
    (small, _), (large, memory) = runs
    assert small.success
    assert large.success
    assert large.fun == pytest.approx(small.fun, rel=0.01)
    assert large.nit < 2 * small.nit
    assert memory < 30_000 * 2500


@pytest.mark.parametrize("hess", [True, False])
def test_maximum_entropy_agrees_with_its_dual(hess):
    problem = MaximumEntropy(2000)
    rows, moments = problem.matrix[1:], problem.moments[1:]
    dual = optimize.root(
        lambda y: rows @ special.softmax(y @ rows) - moments, 0 * moments, tol=1e-13
    )
    result = ds.minimize(**problem.call() | ({} if hess else {"hess": None}))
    assert result.success
    assert_allclose(result.x, special.softmax(dual.x @ rows), rtol=1e-4)
    assert_allclose(result.multipliers[1:], dual.x, atol=1e-5)


def test_a_portfolio_has_exact_zeros_and_meets_its_optimality_conditions():
    problem = FactorPortfolio(3000)
    result = ds.minimize(**problem.call())
    slopes, is_zero = result.jac - result.multipliers @ problem.matrix, result.x == 0
    assert result.success
    assert is_zero.sum() > 2500
    assert slopes[is_zero].min() > 0
    assert slopes.min() > -1e-7
    assert np.abs(slopes * result.x).max() < 1e-9
    assert_allclose(problem.matrix @ result.x, problem.sides, atol=1e-9)


@pytest.mark.parametrize("given", ["hess", "hessp", None])
def test_a_kernel_machine_has_the_support_vectors_of_libsvm(given, rng):
    X = rng.standard_normal((350, 5))
    y = np.sign(X[:, 0] + X[:, 1] ** 2 - 1 + rng.standard_normal(350) / 2)
    kernel = np.exp(-0.2 * ((X[:, None] - X) ** 2).sum(axis=2))
    matrix, exact = kernel * np.outer(y, y), SVC(kernel="precomputed", tol=1e-9).fit(kernel, y)
    hessians = {"hess": lambda x: matrix, "hessp": lambda x, v: matrix @ v}
    result = ds.minimize(
        lambda x: (x @ matrix @ x / 2 - x.sum(), matrix @ x - 1),
        np.zeros(350),
        jac=True,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(y, 0, 0),
        **({given: hessians[given]} if given else {}),
    )
    assert result.success
    assert_array_equal(np.flatnonzero(result.x), np.sort(exact.support_))
    assert_allclose(result.x[exact.support_], abs(exact.dual_coef_[0]), atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_sparse_linear_program_with_ranges_agrees_with_highs(seed):
    rng = np.random.default_rng(seed)
    matrix = sparse.random_array((300, 500), density=0.01, random_state=rng, format="csr")
    middle, cost = matrix @ rng.random(500), rng.standard_normal(500)
    lower, upper = middle + rng.choice([0, 0.1, np.inf], (2, 300)) * [[-1], [1]]
    bounds, rows = optimize.Bounds(0, 2), optimize.LinearConstraint(matrix, lower, upper)
    result = ds.minimize(
        lambda x: (cost @ x, cost), 0 * cost, jac=True, bounds=bounds, constraints=rows
    )
    assert result.success
    exact = optimize.milp(cost, bounds=bounds, constraints=(matrix.toarray(), lower, upper))
    assert result.fun == pytest.approx(exact.fun, rel=1e-7)


@pytest.mark.parametrize(("size", "rows"), [(300, 2), (301, 2), (20, 2000), (20, 2001)])
def test_auto_gives_one_answer_on_both_sides_of_its_limits(size, rows, rng):
    matrix, target = rng.standard_normal((rows, size)), 3 * rng.standard_normal(size)
    call = nearest_to(target) | {"constraints": optimize.LinearConstraint(matrix, ub=0.1)}
    own, other = ("sqp", METHOD) if size <= 300 and rows <= 2000 else (METHOD, "sqp")
    result = ds.minimize(**call)
    assert_array_equal(result.x, ds.minimize(**call, method=own).x)
    assert_allclose(result.x, ds.minimize(**call, method=other).x, atol=1e-6)


def test_dependent_and_dense_rows(rng):
    size = 20_000
    target = rng.standard_normal(size)
    pairs = sparse.eye_array(size, format="csr")[::2] - sparse.eye_array(size, format="csr")[1::2]
    matrix = sparse.vstack([pairs, 3 * pairs[:50], np.ones((2, size))])
    result = ds.minimize(**nearest_to(target), constraints=optimize.LinearConstraint(matrix, 0, 0))
    assert result.success
    means = target.reshape(-1, 2).mean(axis=1)
    assert_allclose(result.x, np.repeat(means - means.mean(), 2), atol=1e-8)


def circles(size):
    """Each pair of variables lies on the unit circle."""
    first = np.arange(size) // 2
    return ds.Equality(
        lambda x: x[::2] ** 2 + x[1::2] ** 2 - 1,
        lambda x: sparse.coo_array((2 * x, (first, np.arange(size)))),
        lambda x, v: sparse.diags_array(2 * v[first]),
    )


@pytest.mark.parametrize("start", ["random", "at the maximum"])
def test_a_problem_that_is_not_convex(start, rng):
    cost = rng.standard_normal(1000)
    farthest = cost / np.repeat(np.hypot(cost[::2], cost[1::2]), 2)
    x0 = rng.standard_normal(1000) if start == "random" else farthest
    nothing = sparse.csr_array((1000, 1000))
    result = ds.minimize(
        lambda x: cost @ x,
        x0,
        jac=lambda x: cost,
        hess=lambda x: nothing,
        constraints=circles(1000),
    )
    assert result.success
    assert_allclose(result.x, -farthest, atol=1e-6)


def test_auto_tries_the_augmented_lagrangian_before_it_gives_up():
    """Copies of Wächter and Biegler's example, where the 1-norm of the violation has a trap."""
    rows = ds.Equality(lambda x: [x[0] ** 2 - x[1] - 1, x[0] - x[2] - 0.5])
    start, lower = (np.tile(np.c_[each], 101) for each in ([-2, 3, 1], [-np.inf, 0, 0]))
    call = {"fun": lambda x: x[0].sum(), "x0": start, "jac": lambda x: np.c_[[1, 0, 0]] + 0 * x}
    call |= {"bounds": optimize.Bounds(lower, np.inf), "constraints": rows}
    assert ds.minimize(**call, method=METHOD).status is ds.Status.INFEASIBLE
    result = ds.minimize(**call)
    assert result.success
    assert_allclose(result.x, np.tile(np.c_[[1, 0, 0.5]], 101), atol=1e-6)


@pytest.mark.parametrize("fault", ["bounds", "contradiction", "curved"])
def test_a_large_infeasible_problem_is_named(fault):
    ones = np.ones((1, 2000))
    keywords = {
        "bounds": {"bounds": [(0, 1)], "constraints": optimize.LinearConstraint(ones, 2001)},
        "contradiction": {"constraints": [optimize.LinearConstraint(ones, k, k) for k in (1, 2)]},
        "curved": {"constraints": [circles(2000), optimize.LinearConstraint(ones, 1500)]},
    }[fault]
    result = ds.minimize(**nearest_to(np.linspace(-1, 2, 2000)), **keywords)
    assert result.status is ds.Status.INFEASIBLE
    assert result.kkt.feasibility > 0.01
    assert result.nit < 1300


@pytest.mark.parametrize("derivatives", [True, False])
def test_no_function_is_called_outside_the_bounds(derivatives, rng):
    lower, upper = rng.uniform(-1, 0, 12), rng.uniform(0.1, 1, 12)
    lower[:2], upper[:2], calls = [0.3, 1e3], [0.3, 1e3 + 1e-9], []

    def checked(function):
        def call(x, *rest):
            calls.append(np.all((lower <= x) & (x <= upper)))
            return function(x, *rest)

        return call if derivatives or function in (fun, ball) else None

    fun, ball = lambda x: np.sum((x - 2) ** 2), lambda x: x[2:] @ x[2:] - 2
    result = ds.minimize(
        checked(fun),
        np.full(12, 5.0),
        method=METHOD,
        jac=checked(lambda x: 2 * (x - 2)),
        hess=checked(lambda x: 2 * np.eye(12)),
        bounds=optimize.Bounds(lower, upper),
        constraints=ds.Inequality(checked(ball), checked(lambda x: np.r_[0, 0, 2 * x[2:]])),
    )
    assert result.success
    assert all(calls)
    assert result.x[0] == 0.3


def test_a_start_on_a_bound_where_the_function_is_not_defined():
    result = ds.minimize(**MaximumEntropy(400).call() | {"x0": np.zeros(400)})
    assert result.success
    assert result.fun == pytest.approx(ds.minimize(**MaximumEntropy(400).call()).fun)


@pytest.mark.parametrize("bounds", [None, [(-2, 0.5)] * 2])
@pytest.mark.parametrize("hess", [None, rosen_hess])
def test_without_constraints(bounds, hess):
    result = ds.minimize(rosen, [-1.2, 1], (), METHOD, rosen_der, hess, bounds=bounds)
    assert result.success
    assert_allclose(result.x, [0.5, 0.25] if bounds else 1, atol=1e-6)


def test_without_an_objective():
    call = VanDerPol(600).call() | {"fun": lambda x: 0.0, "jac": np.zeros_like, "hess": None}
    result = ds.minimize(**call)
    assert result.success
    assert result.kkt.feasibility < 1e-8


def test_matrices_that_are_reused_or_change_their_pattern(control):
    problem, x, _ = control
    call = problem.call()
    kept = problem.jacobian(problem.start)

    def jacobian(x):
        kept.data[:] = problem.jacobian(x).data
        return kept

    def hessian(x, v):
        matrix = problem.hessian(x, v).toarray()
        return sparse.lil_matrix(np.where(np.abs(matrix) > 1e-3, matrix, 0), dtype=np.float32)

    rows = ds.Equality(call["constraints"][0].fun, jacobian, hessian)
    result = ds.minimize(**call | {"constraints": rows}, method=METHOD)
    assert result.success
    assert_allclose(result.x, x, atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "status"),
    [
        ({"max_iter": 3}, "MAX_ITER"),
        ({"max_evaluations": 4}, "MAX_ITER"),
        ({"callback": lambda iterate: iterate.nit == 3}, "CALLBACK"),
        ({"stop": ds.stop.TimeLimit(0)}, "TIME_LIMIT"),
        ({"stop": ds.stop.TargetValue(10)}, "TARGET_REACHED"),
        ({"stop": ds.stop.ObjectiveChange(1e-3)}, "CONVERGED"),
        ({"tol": 1e-3}, "CONVERGED"),
        ({"tol": 0}, "CONVERGED"),
        ({"options": {"feasibility_tol": 1e-12, "memory": 3}}, "CONVERGED"),
    ],
)
def test_limits_and_rules(control, keywords, status):
    problem, _, value = control
    result = ds.minimize(**problem.call(), method=METHOD, **keywords)
    assert result.status is ds.Status[status]
    assert result.nit == len(result.history.fun) - 1 < (50 if result.success else 4)
    assert result.fun == pytest.approx(value, rel=1e-5) or not result.success


@pytest.mark.parametrize("keywords", [{"l1": 1}, {"lr": 0.1}, {"project": ds.sets.Simplex()}])
def test_what_it_refuses(keywords):
    with pytest.raises(ValueError, match="'interior-point' takes no"):
        ds.minimize(rosen, [0, 0], method=METHOD, **keywords)


def test_scipys_call_takes_it():
    call = VanDerPol(3000).call()
    result = ds.optimize.minimize(**call, method="trust-constr")
    assert (result.status, result.nhev > 0, result.constr_violation < 1e-8) == (1, True, True)
    assert result.fun == pytest.approx(ds.minimize(**call).fun, rel=1e-7)


def test_the_augmented_lagrangian_uses_the_hessians_that_it_is_given():
    disc = ds.Inequality(lambda x: x @ x - 1, lambda x: 2 * x)
    call = nearest_to(np.array([3.0, 0.05, 4.1])) | {"l1": 0.1}
    expected = np.array([2.9, 0, 4]) / np.hypot(2.9, 4)
    for rows in (disc, ds.Inequality(disc.fun, disc.jac, lambda x, v: 2 * v * np.eye(3))):
        result = ds.minimize(**call, constraints=rows)
        assert result.success
        assert result.nhev > 0
        assert_allclose(result.x, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"constraints": ds.Equality(np.diff)}, "jac_sparsity"),
        ({"constraints": optimize.NonlinearConstraint(np.diff, 0, 0)}, "finite_diff_jac_sparsity"),
        ({"constraints": ds.Equality(np.sum, np.ones_like), "method": "sqp"}, "sparse jac"),
    ],
)
def test_a_huge_dense_matrix_is_refused_at_once(keywords, advice):
    with pytest.raises(ValueError, match=f"200,000,000 entries.*{advice}"):
        ds.minimize(np.sum, np.zeros(15_000), max_evaluations=1, **keywords)


def test_a_pattern_that_lacks_entries_is_found_out():
    rows = ds.Equality(lambda x: x[:-1] + x[1:] / 3 - 1, jac_sparsity=sparse.eye_array(399, 400))
    result = ds.minimize(**nearest_to(np.linspace(2, 5, 400)), constraints=rows)
    assert result.status is ds.Status.WRONG_GRADIENT


@pytest.mark.parametrize("kind", [DenseSaddlePoint, SparseSaddlePoint])
@pytest.mark.parametrize(("size", "count"), [(60, 40), (61, 40), (40, 61), (120, 0), (1, 1)])
@pytest.mark.parametrize("hessian", ["none", "diagonal", "definite", "indefinite", "concave"])
def test_saddle_point_matrices_agree_with_numpy(kind, size, count, hessian, rng):
    root, jacobian = rng.standard_normal((size, size)), rng.standard_normal((count, size))
    full = root @ root.T / size - {"indefinite": 1.2, "concave": 50}.get(hessian, 0) * np.eye(size)
    full = {"none": 0 * full, "diagonal": np.diag(np.diag(full))}.get(hessian, full)
    scales = rng.uniform(0.9, 1.1, size + count)
    diagonal = np.repeat([1, -1e-2], [size, count])
    whole = np.block([[full, jacobian.T], [jacobian, np.zeros((count, count))]])
    whole = whole * np.outer(scales, scales) + np.diag(diagonal)
    matrix, vectors = kind(scales, size), rng.standard_normal((3, size + count))
    blocks = {
        first: sparse_rows("J", jacobian[first : first + 30]) for first in range(0, count, 30)
    }
    assert matrix.load(dict.fromkeys("ab", sparse_rows("H", full / 2)), blocks)
    assert matrix.factorize(diagonal) == (np.sum(np.linalg.eigvalsh(whole) > 0) == size)
    assert_allclose(matrix.solve(vectors) @ whole, vectors, atol=1e-7)
    assert_allclose(matrix.solve(vectors[0]) @ whole, vectors[0], atol=1e-7)
    image = matrix.times_off_diagonal(vectors[0]) + matrix.diagonal * vectors[0]
    assert_allclose(image, whole @ vectors[0], atol=1e-10)


def test_a_constant_in_the_objective_changes_nothing():
    rows = optimize.LinearConstraint([[1]], 0)
    result = ds.minimize(
        lambda x: 1e9 + (x[0] - 1) ** 2 / 2, [2.0], (), METHOD, lambda x: x - 1, constraints=rows
    )
    assert (result.success, result.multipliers.tolist()) == (True, [0])
    assert_allclose(result.x, 1, atol=1e-6)


@pytest.mark.parametrize("keywords", [{}, {"tol": 1e-6}, {"options": {"ftol": 1e-9}}], ids=str)
def test_slack_rows_and_held_variables_are_told_apart(keywords):
    target = np.tile([1.0, 7.0, -2.0], 120)
    rows = ds.Inequality(lambda x: x - 5, lambda x: sparse.eye_array(360))
    result = ds.minimize(**nearest_to(target), bounds=[(0, None)], constraints=rows, **keywords)
    assert result.success
    assert_array_equal(result.multipliers[0] != 0, target == 7)
    assert_allclose(result.covariance(), np.diag(target == 1), atol=1e-6)


def test_a_run_that_is_cut_short_gives_no_covariance():
    result = ds.minimize(
        **nearest_to(-np.ones(2)) | {"x0": [5, 5]}, method=METHOD, bounds=[(0, None)], max_iter=3
    )
    with pytest.raises(np.linalg.LinAlgError, match="not settled"):
        result.covariance()


@pytest.mark.parametrize("options", [None, {"ftol": 1e-9}])
def test_a_hessian_that_is_infinite_at_the_start(options):
    cost = np.linspace(-1, 1, 400)
    result = ds.minimize(
        lambda x: np.sum(np.abs(x) ** 1.8 - cost * x),
        np.zeros(400),
        method=METHOD,
        jac=lambda x: 1.8 * np.sign(x) * np.abs(x) ** 0.8 - cost,
        hess=lambda x: sparse.diags_array(1.44 * np.abs(x) ** -0.2),
        constraints=optimize.LinearConstraint(np.ones(400), 0, 0),
        options=options,
    )
    assert result.success
    assert_allclose(result.x, np.sign(cost) * np.abs(cost / 1.8) ** 1.25, atol=1e-5)


def test_a_start_in_a_narrow_well_on_its_bounds_is_kept():
    result = ds.minimize(
        lambda x: np.sum((x - 0.5) ** 2 - np.exp(-1000 * x)),
        np.zeros(400),
        jac=lambda x: 2 * x - 1 + 1000 * np.exp(-1000 * x),
        bounds=[(0, 1)],
        constraints=optimize.LinearConstraint(np.ones(400), ub=400),
    )
    assert (result.success, result.fun) == (True, pytest.approx(-300))


def test_the_start_is_not_pushed_to_where_the_function_is_undefined():
    result = ds.minimize(
        lambda x: (x @ x - np.log(1 - x.sum()), 2 * x + 1 / (1 - x.sum())),
        np.full(400, 1e-3),
        method=METHOD,
        jac=True,
        bounds=[(0, None)],
    )
    assert result.success
    assert_allclose(result.x, 0, atol=1e-9)


@pytest.mark.parametrize("size", [300, 301])
@pytest.mark.parametrize(
    ("minimize", "method"),
    [
        (ds.minimize, "auto"),
        (ds.optimize.minimize, "SLSQP"),
        (ds.optimize.minimize, "trust-constr"),
    ],
)
def test_a_start_at_the_answer_succeeds(minimize, method, size):
    target = (np.arange(size) < 50) / 50
    call = nearest_to(target) | {"x0": target, "hess": None, "bounds": optimize.Bounds(0, 1)}
    budget = optimize.LinearConstraint(np.ones(size), 1, 1)
    result = minimize(**call, method=method, constraints=budget)
    assert result.success
    assert result.fun < 1e-10


@pytest.mark.parametrize("form", [sparse.diags_array, np.diag])
def test_a_fixed_variable_may_curve_infinitely(form, rng):
    prices = rng.uniform(1, 2, 400)
    result = ds.minimize(
        lambda x: np.sum(x**1.5) - prices @ x,
        np.full(400, 0.25),
        jac=lambda x: 1.5 * np.sqrt(x) - prices,
        hess=lambda x: form(0.75 / np.sqrt(x)),
        bounds=optimize.Bounds(0, np.r_[0, np.full(399, np.inf)]),
        constraints=optimize.LinearConstraint(np.ones(400), 100, 100),
    )
    shift = optimize.brentq(lambda s: np.sum(((prices[1:] - s) / 1.5) ** 2) - 100, 0, 1)
    assert (result.success, result.nit < 30) == (True, True)
    assert_allclose(result.x[1:], ((prices[1:] - shift) / 1.5) ** 2, atol=1e-6)


def test_the_memory_of_lbfgs_reaches_the_method_that_auto_takes(rng):
    target = rng.standard_normal(400)
    rising = optimize.LinearConstraint(np.diff(np.eye(400), axis=0), 0, np.inf)
    call = nearest_to(target) | {"hess": None, "constraints": rising, "options": {"memory": 5}}
    assert_array_equal(ds.minimize(**call).x, ds.minimize(**call, method=METHOD).x)


@pytest.fixture(scope="module")
def sharpe_ratio():
    """A call that is far from separable, and its minimum from an equivalent least squares."""
    returns = np.random.default_rng(0).normal(0.001, 0.01, (60, 310))
    means, covariance = returns.mean(axis=0), np.cov(returns.T) + 1e-5 * np.eye(310)

    def fun(x):
        risks = covariance @ x
        deviation = np.sqrt(x @ risks)
        return -means @ x / deviation, (means @ x * risks / deviation**2 - means) / deviation

    root = np.linalg.cholesky(covariance)
    best = optimize.nnls(root.T, np.linalg.solve(root, means), maxiter=10**4)[0]
    budget = optimize.LinearConstraint(np.ones(310), 1, 1)
    call = {"fun": fun, "x0": np.full(310, 1 / 310), "jac": True, "constraints": [budget]}
    return call | {"bounds": optimize.Bounds(0, 1)}, fun(best)[0]


@pytest.mark.parametrize("rows", [1, 20, 21])
def test_few_rows_go_on_to_the_augmented_lagrangian(rows, sharpe_ratio):
    call, least = sharpe_ratio
    slack = [optimize.LinearConstraint(np.eye(rows - 1, 310), -1, 2)] * (rows > 1)
    call = call | {"constraints": call["constraints"] + slack}
    result = ds.minimize(**call, max_iter=500 if rows <= 20 else 70)
    if rows <= 20:
        assert result.success
        assert result.fun == pytest.approx(least, rel=1e-8)
    else:
        assert_array_equal(result.x, ds.minimize(**call, method=METHOD, max_iter=70).x)


@pytest.mark.parametrize("max_iter", [59, 60, 61, 62])
def test_the_limit_holds_across_that_handover(max_iter, sharpe_ratio):
    result = ds.minimize(**sharpe_ratio[0], max_iter=max_iter)
    assert (result.status, result.nit) == (ds.Status.MAX_ITER, max_iter)
    assert f"max_iter={max_iter} " in result.message


@pytest.mark.parametrize("form", [np.diag, sparse.diags_array])
def test_a_hessian_that_stays_nan_warns_once(form, rng):
    call = nearest_to(rng.standard_normal(400)) | {
        "hess": lambda x: form(np.full(400, np.nan)),
        "bounds": [(0, 1)],
        "constraints": optimize.LinearConstraint(np.ones(400), 100, 100),
    }
    with pytest.warns(RuntimeWarning, match="NaN entries.*Check `hess`") as caught:
        ds.minimize(**call, method=METHOD, options={"maxiter": 30})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_nan_in_the_row_and_column_of_a_fixed_variable_does_not_warn(form):
    def hess(x):
        matrix = np.diag(20 * np.abs(x) ** 3)
        matrix[0], matrix[:, 0] = np.nan, np.nan
        return form(matrix)

    result = ds.minimize(
        lambda x: (np.sum(np.abs(x) ** 5), 5 * x * np.abs(x) ** 3),
        np.linspace(0, 300, 21),
        method=METHOD,
        jac=True,
        hess=hess,
        bounds=[(0, 0)] + [(None, None)] * 20,
        constraints=optimize.LinearConstraint(np.ones(21), 20, 20),
    )
    assert (result.success, result.nit > 10) == (True, True)
    assert_allclose(result.x[1:], 1, atol=1e-6)
