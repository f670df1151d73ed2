"""What SQP, the interior-point method and the augmented Lagrangian must all do."""

import numpy as np
import portfolio
import pytest
import svm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import rosen, rosen_der, rosen_hess
from sklearn.svm import SVC

import downslope as ds
from classical_problems import CONSTRAINED
from downslope import _core

all_methods = pytest.mark.parametrize("method", ["sqp", "interior-point", "lbfgs"])


@pytest.mark.parametrize("name", CONSTRAINED)
@pytest.mark.parametrize(
    "keywords",
    [
        {"method": "sqp"},
        {"derivatives": False},
        {"method": "lbfgs"},
        {"method": "newton"},
        {"method": "interior-point"},
        {"method": "interior-point", "derivatives": False},
    ],
    ids=str,
)
def test_published_optima(name, keywords):
    result = CONSTRAINED[name].solve(**keywords)
    assert result.success, result.message
    assert CONSTRAINED[name].is_solved_by(result.x)


@pytest.mark.parametrize(
    ("name", "expected"), [("35", [2 / 9]), ("43", [1, 0, 2]), ("37", [144, 0])]
)
@all_methods
def test_known_multipliers(name, expected, method):
    result = CONSTRAINED[name].solve(method=method)
    assert_allclose(result.multipliers[0], expected, rtol=1e-6)
    assert result.dual_value == pytest.approx(CONSTRAINED[name].optima[0], rel=1e-10)
    assert max(vars(result.kkt).values()) < 1e-5


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.coo_matrix])
@all_methods
def test_a_linear_program_and_its_dual(seed, form, method):
    rng = np.random.default_rng(seed)
    inside, cost = rng.random(12), rng.random(12) - 0.3
    upper, equal = rng.random((9, 12)), rng.standard_normal((3, 12))
    limits, targets = upper @ inside + rng.random(9), equal @ inside
    exact = optimize.linprog(cost, upper, limits, equal, targets)
    result = ds.minimize(
        lambda x: (cost @ x, cost),
        np.zeros(12),
        jac=True,
        method=method,
        project=ds.sets.NonNegative(),
        constraints=[
            ds.Inequality(lambda x: upper @ x - limits, lambda x: form(upper)),
            ds.Equality(lambda x: equal @ x - targets, lambda x: form(equal)),
        ],
    )
    assert result.success
    assert_allclose([result.fun, result.dual_value], exact.fun, atol=1e-6)
    assert_allclose(result.multipliers[0], -exact.ineqlin.marginals, atol=1e-5)
    assert_allclose(result.multipliers[1], -exact.eqlin.marginals, atol=1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "newton", "gd", "nesterov", "momentum", "adam"])
def test_each_method_inside(method):
    line = ds.Equality(lambda x: x.sum() - 1)
    result = ds.minimize(lambda x: x @ x, [3, -1], method=method, constraints=line)
    assert result.success, result.message
    assert_allclose([*result.x, *result.multipliers[0]], [0.5, 0.5, -1], atol=1e-4)


@pytest.mark.parametrize("objective", [1e-8, 1, 1e8])
@pytest.mark.parametrize("constraint", [1e-10, 1, 1e8])
@all_methods
def test_units_do_not_matter(objective, constraint, method):
    disc = ds.Inequality(lambda x: constraint * (x @ x - 2))
    result = ds.minimize(lambda x: objective * x.sum(), [0, 0], (), method, constraints=disc)
    assert result.success
    assert_allclose(result.x, -1, atol=1e-6)
    assert_allclose(result.multipliers[0], objective / constraint / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "keywords",
    [
        {"constraints": [ds.Inequality(lambda x: 3 - x), ds.Inequality(lambda x: x - 2)]},
        {"constraints": ds.Inequality(lambda x: 3 - x), "project": ds.sets.Box(0, 2)},
        {"constraints": ds.Inequality(lambda x: 3 - x), "project": ds.sets.L2Ball(2)},
        {"constraints": ds.Equality(lambda x: x * x + 1)},
        {"constraints": ds.Equality(lambda x: [x[0] - 1, x[0] - 1.001])},
        {"constraints": ds.Inequality(lambda x: 1.0)},
    ],
)
@pytest.mark.parametrize("rule", [None, ds.stop.TargetValue(100), ds.stop.ObjectiveChange(1e-3)])
@pytest.mark.parametrize("method", ["auto", "interior-point"])
def test_infeasible(keywords, rule, method):
    method = "auto" if isinstance(keywords.get("project"), ds.sets.L2Ball) else method
    result = ds.minimize(lambda x: x @ x, [0.0], (), method, stop=rule, **keywords)
    assert (result.success, result.status) == (False, ds.Status.INFEASIBLE)
    assert result.kkt.feasibility > 4e-4


@all_methods
def test_other_failures(method):
    line = ds.Equality(lambda x: x[0] - x[1])
    assert ds.minimize(sum, [0, 0], (), method, constraints=line).status is ds.Status.DIVERGED
    undefined = ds.Inequality(lambda x: np.nan)
    assert (
        ds.minimize(rosen, [0, 0], (), method, constraints=undefined).status is ds.Status.NON_FINITE
    )
    wrong = ds.Equality(lambda x: x[0] + 2 * x[1] - 1, lambda x: [1, 1])
    result = ds.minimize(lambda x: (x @ x, 2 * x), [0, 0], (), method, True, constraints=wrong)
    assert result.status is ds.Status.WRONG_GRADIENT


@pytest.mark.parametrize("method", ["auto", "interior-point"])
def test_inactive_empty_and_matrix_valued_constraints(method):
    target = np.array([[1.0, -2], [3, 0.5]])
    constraints = [
        ds.Inequality(lambda x: x - 1.5),
        ds.Inequality(lambda x: x.sum() - 50, np.ones_like),
        ds.Equality(lambda x: []),
    ]
    result = ds.minimize(
        lambda x: np.sum((x - target) ** 2), 0 * target, (), method, constraints=constraints
    )
    assert_allclose(result.x, np.minimum(target, 1.5), atol=1e-7)
    assert_allclose(result.multipliers[0], [[0, 0], [3, 0]], atol=1e-6)
    assert [m.tolist() for m in result.multipliers[1:]] == [[0], []]


def test_the_svm_example_finds_the_support_vectors():
    result, exact = svm.fit(), SVC(kernel="linear", C=1e9, tol=1e-9).fit(svm.X, svm.y)
    assert_array_equal(np.flatnonzero(result.multipliers[0]), np.sort(exact.support_))
    assert_allclose(result.multipliers[0][exact.support_], abs(exact.dual_coef_[0]), rtol=1e-4)
    assert result.dual_value == pytest.approx(result.fun, rel=1e-7)


@pytest.mark.parametrize("target", [None, 0.04, 0.08])
@pytest.mark.filterwarnings("ignore:Equality and inequality")
def test_the_portfolio_example_agrees_with_slsqp(target):
    exact = optimize.minimize(
        lambda w: 1e3 * portfolio.variance(w)[0],
        np.ones(6) / 6,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint([np.ones(6), portfolio.MEAN], [1, target or 0], 1),
        tol=1e-13,
    )
    result = portfolio.least_variance(target)
    assert result.success
    assert_allclose(result.x, exact.x, atol=1e-5)


@all_methods
@pytest.mark.parametrize("jac", [None, np.ones_like])
def test_a_feasible_start_is_not_called_infeasible(method, jac):
    hyperbola, quadrant = ds.Inequality(lambda x: 1 - x[0] * x[1]), ds.sets.NonNegative()
    result = ds.minimize(np.sum, [2, 2], (), method, jac, constraints=hyperbola, project=quadrant)
    assert result.success
    assert_allclose(result.x, 1, atol=1e-6)


@all_methods
def test_a_huge_variable_loosens_no_other_constraint(method):
    result = ds.minimize(
        lambda v: v[0] ** 2 + v[1] ** 2 + (v[2] / 1e14 - 1) ** 2,
        [0, 0, 1e14],
        method=method,
        constraints=ds.Equality(lambda v: v[0] + v[1] - 1),
    )
    assert result.success
    assert_allclose(result.x, [0.5, 0.5, 1e14], rtol=1e-6)


def test_the_least_tin_can_takes_about_as_many_calls_as_slsqp():
    problem = {
        "fun": lambda v: 2 * np.pi * v[0] * (v[0] + v[1]),
        "x0": [1, 1],
        "bounds": [(0, None)] * 2,
        "constraints": {"type": "ineq", "fun": lambda v: np.pi * v[0] ** 2 * v[1] - 330},
    }
    ours, radius = ds.minimize(**problem), (165 / np.pi) ** (1 / 3)
    assert ours.success
    assert_allclose(ours.x, [radius, 2 * radius], rtol=1e-6)
    # SLSQP's own count is no yardstick: rounding alone moves it between 31 and 75.
    assert ours.nfev <= 60


@all_methods
@pytest.mark.parametrize("name", ["43", "100"])
def test_no_run_ends_above_a_feasible_point_that_it_saw(method, name):
    problem = CONSTRAINED[name]
    for max_iter in range(12):
        result = problem.solve(method=method, max_iter=max_iter)
        assert min(problem.at_least_zero(result.x)) >= -1e-7
        feasible = result.history.fun[result.history.violation == 0]
        assert result.fun == problem.fun(result.x) <= feasible.min()


def test_sqp_recovers_from_inconsistent_linearizations():
    # At the start the circle's gradient is tiny, and its tangent lies far outside the bounds.
    circle = ds.Equality(lambda x: x @ x - 4, lambda x: 2 * x)
    result = ds.minimize(np.sum, [-1e-3, -2e-3], (), "sqp", None, None, None, [(-3, 3)] * 2, circle)
    assert result.success
    assert_allclose(result.x, -np.sqrt(2), atol=1e-6)
    apart = [ds.Inequality(lambda x: 3 - x), ds.Inequality(lambda x: x - 2)]
    assert ds.minimize(np.square, 0.0, (), "sqp", constraints=apart).status is ds.Status.INFEASIBLE


def test_sqp_takes_full_steps_along_a_curved_constraint():
    """The example of the Maratos effect, 15.4 of Nocedal and Wright."""
    result = ds.minimize(
        lambda x: 2 * (x @ x - 1) - x[0],
        [np.cos(0.5), np.sin(0.5)],
        method="sqp",
        jac=lambda x: 4 * x - [1, 0],
        hess=lambda x: 4 * np.eye(2),
        constraints=ds.Equality(
            lambda x: x @ x - 1, lambda x: 2 * x, lambda x, v: 2 * v * np.eye(2)
        ),
    )
    assert result.success
    assert result.nit <= 5
    assert_allclose([*result.x, *result.multipliers[0]], [1, 0, -1.5], atol=1e-8)


def test_exact_hessians_save_iterations():
    start, plane = np.tile([-1.2, 1.0], 10), optimize.LinearConstraint(np.ones(20), 19, 19)
    exact, learned = (
        ds.minimize(rosen, start, (), "sqp", rosen_der, hess, constraints=plane)
        for hess in (rosen_hess, None)
    )
    assert exact.success
    assert learned.success
    assert exact.nhev > 0
    assert exact.nit < learned.nit / 2


@pytest.mark.parametrize("method", ["sqp", "interior-point"])
def test_a_constraint_that_is_stated_twice(method):
    twice = [ds.Equality(lambda x: x @ x - 2), ds.Equality(lambda x: 3 * (x @ x) - 6)]
    result = ds.minimize(np.sum, [0.3, -1], method=method, constraints=twice)
    assert result.success
    assert_allclose(result.x, -1, atol=1e-6)
    assert_allclose(result.multipliers[0] + 3 * result.multipliers[1], 0.5, rtol=1e-5)


def test_sqp_leaves_a_saddle_that_symmetry_leads_to():
    line = ds.Equality(lambda x: x.sum() - 2, np.ones_like)
    result = ds.minimize(
        np.prod, [3, 3], jac=lambda x: x[::-1], bounds=[(-1, 3)] * 2, constraints=line
    )
    assert (result.success, result.fun) == (True, pytest.approx(-3))


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
def test_a_large_sparse_problem_stays_sparse(method):
    size = 20_000
    rises = sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size)
    target = np.arange(size) + 2.0 * (-1) ** np.arange(size)
    result = ds.minimize(
        lambda x: (np.sum((x - target) ** 2), 2 * (x - target)),
        target,
        method=method,
        jac=True,
        constraints=optimize.LinearConstraint(rises, 0),
    )
    assert result.success
    assert_allclose(result.x, optimize.isotonic_regression(target).x, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_the_quadratic_subproblem_meets_its_optimality_conditions(seed, isa):
    """They are sufficient, since the problem is convex."""
    rng = np.random.default_rng(seed)
    n, m = rng.integers(1, 40), rng.integers(0, 60)
    root, g, rows = (
        rng.standard_normal((n + 2, n)),
        rng.standard_normal(n),
        rng.standard_normal((m, n)),
    )
    rows[m // 2 :: 7] = rows[:1] if m else 0
    hessian, lower = root.T @ root, rng.standard_normal(m + n) - 0.5
    upper = lower + rng.choice([0, 1, np.inf], m + n, p=[0.1, 0.5, 0.4])
    lower[(rng.random(m + n) < 0.3) & (lower < upper)] = -np.inf
    caps = np.r_[10 ** rng.uniform(-1, 3, m), np.full(n, np.inf)]
    step, multipliers = _core.solve_quadratic(hessian, g, rows, lower, upper, caps, np.zeros(m + n))
    normals = np.r_[rows, np.eye(n)]
    assert_allclose(hessian @ step + g + multipliers @ normals, 0, atol=1e-8)
    assert np.all(np.abs(multipliers) <= caps)
    values = normals @ step
    assert np.all((values <= upper + 1e-9) | (multipliers == caps))
    assert np.all((values >= lower - 1e-9) | (multipliers == -caps))
    assert np.all((multipliers <= 0) | (values >= upper - 1e-9))
    assert np.all((multipliers >= 0) | (values <= lower + 1e-9))
    assert _core.solve_quadratic(-hessian, g, rows, lower, upper, caps, caps) is None


def test_the_hessian_update_is_damped_bfgs(isa, rng):
    steps, changes = rng.standard_normal((2, 9, 21))
    changes[::2] += 2 * steps[::2]
    ours, theirs = np.eye(21), optimize.BFGS("damp_update", init_scale=1)
    theirs.initialize(21, "hess")
    for step, change in zip(steps, changes, strict=True):
        theirs.update(step, change)
    _core.update_hessian(ours, steps, changes)
    assert_allclose(ours, theirs.get_matrix(), atol=1e-10)
