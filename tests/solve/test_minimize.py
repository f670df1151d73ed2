"""`minimize` finds the answers that others have published or computed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from scipy.optimize import rosen, rosen_der, rosen_hess, rosen_hess_prod
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import Lasso

import downslope as ds
from classical_problems import UNCONSTRAINED
from downslope import _core
from set_references import SETS, every_set, solve_with_scipy
from support import LOCAL_METHODS, run_python

_rng = np.random.default_rng(3)
A = _rng.standard_normal((40, 8)) * np.linspace(0.5, 1.5, 8)
B = A @ [2, -1.5, 0, 0, 1, 0, -0.05, 0.6] + 0.1 * _rng.standard_normal(40)
HESSIAN, BEST = A.T @ A / 40, np.linalg.lstsq(A, B, rcond=None)[0]


def least_squares(x):
    residual = A @ x - B
    return residual @ residual / 80, A.T @ residual / 40


@pytest.mark.parametrize("name", UNCONSTRAINED)
@pytest.mark.parametrize("method", ["auto", "newton"])
def test_published_optima(name, method):
    result = UNCONSTRAINED[name].solve(method=method)
    assert result.success, result.message
    assert UNCONSTRAINED[name].is_solved_by(result.x)


@pytest.mark.parametrize("name", [name for name in UNCONSTRAINED if name != "Watson, 9"])
def test_published_optima_with_no_other_argument(name):
    problem = UNCONSTRAINED[name]
    result = ds.minimize(problem.fun, problem.start)
    assert result.success, result.message
    assert problem.is_solved_by(result.x)


@pytest.mark.parametrize("method", LOCAL_METHODS)
def test_every_method_converges_with_its_defaults(method, isa):
    result = ds.minimize(least_squares, np.zeros(8), jac=True, method=method)
    assert result.success, result.message
    assert_allclose(result.x, BEST, atol=1e-4)
    assert result.fun == least_squares(result.x)[0]
    assert_array_equal(result.jac, least_squares(result.x)[1])


@pytest.mark.parametrize("method", ["gd", "cg", "lbfgs", "newton"])
@pytest.mark.parametrize("search", ["armijo", "goldstein", "wolfe", "exact"])
def test_every_direction_works_with_every_search(method, search):
    result = ds.minimize(least_squares, np.zeros(8), jac=True, method=method, line_search=search)
    assert result.success
    assert_allclose(result.x, BEST, atol=1e-4)


@every_set
@pytest.mark.parametrize("l1", [0, 0.2])
@pytest.mark.parametrize("method", ["auto", "gd", "nesterov", "momentum", "adam", "adagrad"])
def test_projected_and_proximal_forms(name, l1, method):
    region, seen = SETS[name](8), []

    def fun(x):
        seen.append(region.contains(x, 1e-9))
        return least_squares(x)

    result = ds.minimize(fun, np.zeros(8), jac=True, method=method, project=region, l1=l1)
    assert result.success, result.message
    assert all(seen)
    assert_allclose(result.x, solve_with_scipy(region, BEST, HESSIAN, l1), atol=1e-4)


@pytest.mark.parametrize("method", [m for m in LOCAL_METHODS if m != "cg"])
def test_lasso_with_exact_zeros(method, isa):
    expected = Lasso(0.2, fit_intercept=False, tol=1e-14).fit(A, B).coef_
    result = ds.minimize(least_squares, np.ones(8), jac=True, method=method, l1=0.2)
    assert_allclose(result.x, expected, atol=1e-4)
    assert_array_equal(result.x == 0, expected == 0)
    assert result.fun == pytest.approx(least_squares(expected)[0] + 0.2 * abs(expected).sum())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("method", ["lbfgs", "newton"])
def test_bounded_least_squares_agrees_with_an_active_set_solver(seed, method):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 60))
    matrix = rng.standard_normal((n + 5, n)) * 10 ** rng.uniform(-1, 1, n)
    target, lower = 3 * rng.standard_normal(n + 5), rng.choice([-np.inf, -1, 0], n)
    upper = rng.choice([np.inf, 0.5], n)
    exact = optimize.lsq_linear(matrix, target, (lower, upper), method="bvls", tol=1e-14)
    result = ds.minimize(
        lambda x: (np.sum((matrix @ x - target) ** 2) / 2, matrix.T @ (matrix @ x - target)),
        rng.standard_normal(n),
        jac=True,
        method=method,
        project=ds.sets.Box(lower, upper),
    )
    assert result.success
    assert_allclose(result.x, exact.x, atol=1e-5)


def test_acceleration_pays():
    scales = np.geomspace(1e-3, 1, 30)
    steps = {
        method: ds.minimize(
            lambda x: (scales @ (x - 1) ** 2, 2 * scales * (x - 1)),
            np.zeros(30),
            jac=True,
            method=method,
            project=ds.sets.L2Ball(100),
        ).nit
        for method in ("gd", "nesterov")
    }
    assert steps["nesterov"] < steps["gd"] / 5


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        ("gd", ds.SGD, {}),
        ("momentum", ds.SGD, {"momentum": 0.5}),
        ("adam", ds.Adam, {"betas": (0.5, 0.9)}),
        ("rmsprop", ds.RMSProp, {"clip_norm": 0.1}),
    ],
)
def test_a_given_rate_takes_the_optimizers_own_steps(method, kind, options):
    lr, w = ds.schedules.InverseSqrt(0.1), np.zeros(8)
    result = ds.minimize(
        least_squares, w, jac=True, method=method, lr=lr, max_iter=7, options=options
    )
    opt = kind(w, lr, **options)
    for _ in range(7):
        opt.step(least_squares(w)[1])
    assert_array_equal(result.x, w)
    assert (result.status, result.nit, result.nfev) == (ds.Status.MAX_ITER, 7, 8)


@pytest.mark.parametrize("lr", [None, ds.schedules.InverseSqrt(0.3)])
def test_the_subgradient_method_returns_its_best_iterate(lr):
    identity = np.eye(40)
    program = optimize.linprog(
        [0] * 8 + [1 / 40] * 40,
        np.block([[A, -identity], [-A, -identity]]),
        np.concatenate([B, -B]),
        bounds=(None, None),
    )
    result = ds.minimize(
        lambda x: (np.mean(abs(A @ x - B)), A.T @ np.sign(A @ x - B) / 40),
        np.zeros(8),
        jac=True,
        method="subgradient",
        lr=lr,
        max_iter=5000,
    )
    assert result.fun == result.history["fun"].min() == np.mean(abs(A @ result.x - B))
    assert result.fun == pytest.approx(program.fun, rel=2e-2 if lr else 1e-4)


@pytest.mark.parametrize("start", [[0, 0], [1, 0], [1, 1e-9]])
@pytest.mark.parametrize("stop", [None, ds.stop.GradientNorm(1e-7)])
def test_newton_leaves_a_saddle(start, stop):
    result = ds.minimize(
        lambda v: v[0] ** 2 - v[1] ** 2 + v[1] ** 4 / 4,
        start,
        method="newton",
        jac=lambda v: [2 * v[0], v[1] ** 3 - 2 * v[1]],
        stop=stop,
    )
    assert result.success
    assert result.fun == pytest.approx(-1)


@pytest.mark.parametrize(
    "second",
    [
        {"hess": rosen_hess},
        {"hess": lambda x: sparse.csr_array(rosen_hess(x))},
        {"hess": lambda x: aslinearoperator(rosen_hess(x))},
        {"hessp": rosen_hess_prod},
    ],
)
def test_each_form_of_the_hessian(second):
    result = ds.minimize(rosen, [1.3, 0.7, 0.8, 1.9, 1.2], jac=rosen_der, **second)
    assert_allclose(result.x, 1, atol=1e-7)
    assert result.njev < 2 * result.nit


def test_a_million_variables_need_no_hessian():
    code = """
        scales = np.linspace(1, 10, 10**6)
        fun = lambda x: (np.sum(scales * (np.exp(x) - x)), scales * np.expm1(x))
        hessp = lambda x, v: scales * np.exp(x) * v
        for method in ("lbfgs", "newton"):
            result = ds.minimize(fun, np.ones(10**6), (), method, True, hessp=hessp)
            assert result.success and abs(result.x).max() < 1e-6
        assert abs(ds.diagnostics.condition_number(hessp, result.x) - 10) < 0.1
        assert ds.diagnostics.classify_point(result.jac, hessp, result.x, tol=1e-5) == "minimum"
        assert ds.diagnostics.check_gradient(fun, True, np.ones(10**6)) < 1e-6
        print(len(result.history["fun"]) - result.nit)
    """
    assert run_python(code) == "1"


def test_annealing_leaves_local_minima():
    def rastrigin(x):
        return np.sum(x * x + 10 - 10 * np.cos(2 * np.pi * x))

    assert ds.minimize(rastrigin, [3.02, -4.0]).fun > 5
    first, again = (ds.minimize(rastrigin, [3.02, -4.0], method="anneal") for _ in range(2))
    assert first.success
    assert first.fun < 1e-9
    assert_array_equal(first.x, again.x)
    assert np.all(np.diff(first.history["fun"]) <= 0)
    bounded = ds.minimize(
        rastrigin,
        [3.02, 4.0],
        method="anneal",
        project=ds.sets.Box(0.6, 5),
        constraints=ds.Inequality(lambda x: 1.6 - x[0]),
        max_iter=40,
    )
    assert_allclose(bounded.x, [2, 1], atol=0.02)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
@pytest.mark.parametrize("given", [False, True])
def test_units_do_not_matter(scale, unit, given):
    jac = (lambda x: scale / unit * rosen_der(x / unit)) if given else None
    result = ds.minimize(lambda x: scale * rosen(x / unit), [-1.2 * unit, unit], jac=jac)
    assert result.success, result.message
    assert_allclose(result.x / unit, 1, atol=1e-4)


def test_an_offset_float32_or_a_start_at_the_answer():
    assert_allclose(ds.minimize(lambda x: 1e9 + rosen(x), [0, 0], jac=rosen_der).x, 1, atol=1e-5)
    single = ds.minimize(
        lambda x: tuple(map(np.float32, least_squares(np.float32(x)))), np.zeros(8), jac=True
    )
    assert single.success
    assert_allclose(single.x, BEST, atol=1e-4)
    for method in set(LOCAL_METHODS) - {"subgradient"}:
        assert ds.minimize(least_squares, BEST, jac=True, method=method).success, method


@pytest.mark.parametrize(
    "x0",
    [
        2,
        [[1, 2, 3], [4, 5, 6]],
        np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
        pd.DataFrame({"a": [1, 2], "b": [0.5, 3.0]}),
    ],
)
@pytest.mark.parametrize("method", ["auto", "adam", "newton"])
def test_x0_may_have_any_shape_and_is_not_changed(x0, method):
    before, target = np.array(x0), np.arange(np.size(x0)).reshape(np.shape(x0))

    def fun(x, weight):
        x -= target  # Its own copy.
        return weight * np.sum(x * x), np.asarray(2 * weight * x, order="F")

    result = ds.minimize(fun, x0, 3.0, method, jac=True)
    assert result.x.shape == result.jac.shape == before.shape
    assert_allclose(result.x, target, atol=1e-5)
    assert_array_equal(x0, before)


@pytest.mark.parametrize("method", ["lbfgs", "cg", "newton", "nesterov"])
def test_a_reused_gradient_buffer(method):
    buffer = np.empty(2)

    def jac(x):
        buffer[:] = rosen_der(x)
        return buffer

    fresh, reused = (
        ds.minimize(rosen, [-1, 1], (), method, j, max_iter=30) for j in (rosen_der, jac)
    )
    assert_array_equal(fresh.x, reused.x)


def test_differences_stay_within_bounds():
    def fun(x):
        assert np.all((x >= 0) & (x <= [1, 1, 0]))
        return (x[0] + 1) ** 2 + (x[1] - 2) ** 2 + x[2]

    assert_array_equal(ds.minimize(fun, [0.5] * 3, project=ds.sets.Box(0, [1, 1, 0])).x, [0, 1, 0])


def test_sets_by_row_and_of_ones_own():
    class Sphere:
        def project(self, x):
            return x / np.linalg.norm(x)

    least = ds.minimize(
        lambda x: (x @ HESSIAN @ x, 2 * HESSIAN @ x), B[:8], jac=True, project=Sphere()
    )
    assert least.fun == pytest.approx(np.linalg.eigvalsh(HESSIAN)[0])
    rows = ds.sets.Simplex(axis=1)
    result = ds.minimize(lambda x: np.sum((x - A[:3]) ** 2), np.ones((3, 8)), project=rows)
    assert_allclose(result.x, rows.project(A[:3]), atol=1e-7)


@pytest.mark.parametrize("n", [1, 7, 64, 20_003])
@pytest.mark.parametrize(("masked", "scaled"), [(False, False), (True, False), (True, True)])
def test_the_lbfgs_kernel_applies_the_bfgs_formula(n, masked, scaled, dtype, isa, rng):
    steps, g = rng.standard_normal((4, n), dtype), rng.standard_normal(n)
    changes = (steps * rng.uniform(0.5, 2, n)).astype(dtype)
    steps, changes, zero = 4 * np.float64(steps), 8 * np.float64(changes), np.zeros(n)
    memory = _core.LbfgsMemory(4, n, dtype == np.float64)
    for step, change in [(g, g), *zip(steps, changes, strict=True), (g, -g)]:
        memory.learn(step, zero, change, zero, 4, 8)  # The first is dropped, and the last refused.
    free = np.float64((rng.random(n) < 0.7) | (np.arange(n) == 0)) if masked else None
    keep, diagonal = free if masked else 1, rng.uniform(0.5, 2, n) if scaled else np.ones(n)

    def inverse(k, v):
        s, y = keep * steps[k % 4], keep * changes[k % 4]
        if k < 0:
            return diagonal * v * (s @ y) / (y @ (diagonal * y))
        inner = inverse(k - 1, v - y * (s @ v) / (s @ y))
        return inner + s * (s @ v - y @ inner) / (s @ y)

    results = []
    for threads in (1, 3):
        ds.set_num_threads(threads)
        results.append(memory.direction(g, free, diagonal if scaled else None))
    assert_array_equal(*results)
    assert_allclose(results[0], -inverse(3, keep * g), atol=1e-12)
