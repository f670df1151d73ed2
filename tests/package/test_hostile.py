"""Seeded hostile input to every public entry point: the right result, or a clear error."""

import contextlib
import copy
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import downslope as ds
from downslope.linear import LinearClassifier, LinearRegressor
from support import LOCAL_METHODS, RULES, build, everything, posix, run_python, shifted

REFUSALS = (TypeError, ValueError, FloatingPointError)
# What an error says when it comes from inside, and not from a check on the caller's input.
INTERNAL = ("a kernel was", "incompatible", "domain error", "broadcast together", "operand type")
DTYPES = ["f4", "f8", "f4", "f8", ">f8", "f2", "g", "i1", "i8", "u2", "u8", "?", "c8", "O", "U3"]
EXTREMES = [np.nan, np.inf, -np.inf, 0, 1e-320, 1e-42, 3e38, -1e308, 2**31, -1]
JUNK = [None, "1", b"", {}, [], [[]], [1, [2]], 1j, -1, 0, 0.5, 2**70, np.nan, True, len, object()]
seeds = pytest.mark.parametrize("seed", range(4))


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_shape(rng):
    return tuple(pick(rng, [0, 1, 1, 2, 3, 7, 65]) for _ in range(pick(rng, [0, 1, 1, 2, 2, 3])))


def hostile(rng, shape, values=None):
    """Mostly an array of this shape, with any dtype and strides, and now and then wild entries."""
    if rng.random() < 0.04:
        return pick(rng, JUNK)
    if values is None or rng.random() < 0.1:
        values = 3 * rng.standard_normal(some_shape(rng) if rng.random() < 0.1 else shape)
    array = np.array(values, np.float64)
    if rng.random() < 0.25:
        array[rng.random(array.shape) < 0.3] = pick(rng, EXTREMES)
    with np.errstate(all="ignore"):
        array = array.astype(pick(rng, DTYPES))
    if array.ndim == 0 or array.dtype == object:
        return array
    layouts = [
        lambda: array,
        lambda: array.copy("F"),
        lambda: array[::-1].copy()[::-1],
        lambda: array.repeat(2, axis=-1)[..., ::2],
        lambda: np.broadcast_to(array[:1], array.shape),
        lambda: shifted(array, 1),
        lambda: np.ma.masked_invalid(array) if array.dtype.kind == "f" else array,
        array.tolist,
    ]
    return pick(rng, layouts)()


def clean(value):
    """The same numbers, as a plain array in the precision that the library computes in."""
    array = np.asarray(value)
    dtype = {"f": np.float32, "F": np.complex64, "D": np.complex128}.get(array.dtype.char, float)
    return np.array(array, dtype, order="C")


@contextlib.contextmanager
def refusing_clearly():
    """A refusal must come from a check on the caller's input, not from inside the kernels."""
    try:
        with np.errstate(all="ignore"):
            yield
    except IndexError as error:
        if not str(error).startswith("row index"):
            raise
    except REFUSALS as error:
        if any(text in str(error) for text in INTERNAL):
            raise


def some_set(rng, shape):
    size, axis = pick(rng, [1, 0, 1e-30, 1e30, 2.5]), pick(rng, [None, None, 0, -1, 2])
    makers = [
        ds.sets.NonNegative,
        lambda: ds.sets.Box(hostile(rng, shape), pick(rng, [np.inf, 20])),
        lambda: pick(rng, [ds.sets.L1Ball, ds.sets.L2Ball, ds.sets.Simplex])(size, axis),
        lambda: pick(rng, [ds.sets.L1Ball, ds.sets.Simplex])(size, axis),
        lambda: pick(rng, [ds.sets.Halfspace, ds.sets.Hyperplane])(hostile(rng, shape), size),
    ]
    return pick(rng, makers)()


@seeds
def test_steps(seed, isa):
    rng, stepped = np.random.default_rng(seed), 0
    for _ in range(400):
        shape, rule = some_shape(rng), pick(rng, list(RULES))
        if rng.random() < 0.1:  # Large enough for int8 state.
            shape = pick(rng, [(4099,), (33, 130), (260, 16), (3, 3, 513)])
        with refusing_clearly():
            options = {
                "clip_norm": 1.0,
                "l1": 0.1,
                "average": ds.Polyak(),
                "track": True,
                "state_dtype": pick(rng, ["bfloat16", "int8", "int8"]),
                "master_weights": True,
                "on_nonfinite": pick(rng, ["skip", "propagate"]),
                "project": some_set(rng, shape) if rng.random() < 0.5 else None,
            }
            keywords = {name: value for name, value in options.items() if rng.random() < 0.3}
            opt = build(rule, [hostile(rng, shape)], **keywords)
            twin, before = copy.deepcopy(opt), everything(opt)
            gradient = hostile(rng, shape)
            if rng.random() < 0.3:
                indices = hostile(rng, (3,), rng.integers(-1, 4, 3))
                gradient = ds.Rows(indices, hostile(rng, (3, *shape[1:])))
            try:
                opt.step([gradient])
            except (TypeError, ValueError, IndexError):
                assert everything(opt) == before
                raise
            if gradient is not None and not isinstance(gradient, ds.Rows):
                twin.step([clean(gradient)])
                assert_array_equal(opt.params[0], twin.params[0])
                stepped += 1
    assert stepped > 10


@seeds
def test_sets_and_losses(seed, isa):
    rng, answered = np.random.default_rng(seed), 0
    losses = [getattr(ds.losses, name)() for name in ds.losses.__all__]
    for _ in range(600):
        shape = some_shape(rng)
        with refusing_clearly():
            region, x = some_set(rng, shape), hostile(rng, shape)
            region.contains(x)
            expected = region.project(clean(x))
            nearest = region.project(x, pick(rng, [None, None, x, hostile(rng, shape)]))
            if nearest.dtype == expected.dtype:
                slack = 1e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
                assert_allclose(nearest, expected, atol=slack)
            answered += 1
        with refusing_clearly():
            loss, pred = pick(rng, losses), hostile(rng, shape)
            labels = pick(rng, [rng.choice([-1, 1], shape), rng.integers(3, size=shape[:1])])
            y, weights = hostile(rng, shape, labels), pick(rng, [None, hostile(rng, shape[:1])])
            value = loss.value(y, pred, sample_weight=weights)
            assert_allclose(value, loss.value(clean(y), clean(pred), sample_weight=weights))
            if hasattr(loss, "gradient"):
                loss.gradient(y, pred, pick(rng, [None, pred, y, hostile(rng, shape)]))
            if hasattr(loss, "subdifferential"):
                loss.subdifferential(y, pred, sample_weight=weights)
            answered += 1
    assert answered > 100


@seeds
def test_minimize(seed):
    rng, ran = np.random.default_rng(seed), 0
    for _ in range(250):
        shape, scale, fault = some_shape(rng)[:2], pick(rng, [1, 1e-200, 1e200, 0]), rng.random()

        def fun(x, scale=scale, fault=fault):
            value, gradient = scale * np.sum((x - 1) ** 2), 2 * scale * (x - 1)
            if rng.random() < fault - 0.7:
                return pick(rng, EXTREMES), gradient
            return value, hostile(rng, x.shape) if rng.random() < fault - 0.9 else gradient

        with refusing_clearly():
            limit = pick(rng, [ds.Inequality, ds.Equality])(lambda x: x.sum() - 1, np.ones_like)
            result = ds.minimize(
                fun,
                hostile(rng, shape),
                jac=True,
                method=pick(rng, [*LOCAL_METHODS, "auto", "auto", "sqp", "interior-point"]),
                project=some_set(rng, shape) if rng.random() < 0.3 else None,
                l1=pick(rng, [0, 0, 0, 0.1]),
                line_search=pick(rng, [None] * 8 + ["armijo", "goldstein", "wolfe", "exact"]),
                constraints=pick(rng, [(), (), limit]),
                max_iter=20,
            )
            ran += 1
            if result.success:
                assert np.isfinite([result.fun, *result.x.flat]).all()
    assert ran > 50


@seeds
@pytest.mark.filterwarnings("ignore")
def test_fits(seed, isa):
    rng, ran = np.random.default_rng(seed), 0
    for _ in range(200):
        points, size = pick(rng, [1, 2, 9, 130]), pick(rng, [1, 2, 5])
        scale, fault = pick(rng, [1, 1, 1e-200, 1e200, 0]), rng.random()
        lower = pick(rng, [-np.inf, -np.inf, -5, 0])
        bounds = lower, pick(rng, [np.inf, np.inf, 5, 0])

        def model(t, *p, scale=scale, fault=fault, bounds=bounds):
            assert all(np.all((bounds[0] <= one) & (one <= bounds[1])) for one in p), p
            values = scale * sum(np.exp(k * one * t) + one for k, one in enumerate(p))
            return hostile(rng, np.shape(values), values) if rng.random() < fault - 0.8 else values

        t, start = np.linspace(0, 1, points), hostile(rng, (size,), np.zeros(size))
        y, loss = hostile(rng, (points,)), pick(rng, ["linear", "linear", "huber", "arctan"])
        with refusing_clearly(), contextlib.suppress(RuntimeError):
            if (kind := rng.integers(3)) == 0:
                x = ds.optimize.curve_fit(model, t, y, start, bounds=bounds, maxfev=60)[0]
            elif kind == 1:
                rows, sigma = hostile(rng, (40, points)), pick(rng, [None, hostile(rng, (points,))])
                fits = ds.curve_fit_many(
                    model, t, rows, start, sigma, bounds=bounds, max_evaluations=60
                )
                x = fits.x[fits.success]
            else:
                keywords = {"bounds": bounds, "loss": loss, "max_evaluations": 100}
                x = ds.least_squares(lambda p, f=model, t=t: f(t, *p.flat), start, **keywords).x
            ran += 1
            assert np.isfinite(x).all()
    assert ran > 40


@seeds
@pytest.mark.filterwarnings("ignore")
def test_sparse_derivatives(seed):
    rng, ran = np.random.default_rng(seed), 0

    def spoiled(matrix):
        matrix = sparse.csr_array(matrix, copy=True)
        if matrix.nnz and (fault := rng.random()) < 0.05:
            matrix.data[-1] = pick(rng, EXTREMES)
        elif matrix.nnz and fault < 0.1:
            pick(rng, [matrix.indices, matrix.indptr])[-1] = pick(rng, [-1, 0, 1, 2**31 - 1])
        elif matrix.nnz and fault < 0.3:
            matrix = pick(rng, [sparse.csc_matrix, sparse.coo_array, sparse.csr_array.toarray])(
                matrix
            )
        return matrix

    for _ in range(60):
        count, size = pick(rng, [1, 3, 130]), pick(rng, [1, 4, 110])
        matrix = sparse.random_array(
            (count, size), density=pick(rng, [0, 0.03, 0.5]), random_state=rng
        )
        matrix, bounds = (
            matrix * pick(rng, [1, 1, 1e-200, 1e200]),
            pick(rng, [(0, 0), (-1, 2), (0, np.inf)]),
        )

        def values(x, matrix=matrix, bounds=bounds):
            assert np.all((bounds[0] <= x) & (x <= bounds[1]))
            return matrix @ x - 0.1

        with refusing_clearly():
            given = pick(
                rng, [{"jac": lambda x, m=matrix: spoiled(m)}, {"jac_sparsity": spoiled(matrix)}]
            )
            if rng.random() < 0.5:
                result = ds.least_squares(values, np.ones(size), bounds=bounds, max_iter=5, **given)
            else:
                result = ds.minimize(
                    lambda x: (x @ x / 2, x),
                    np.ones(size),
                    method="interior-point",
                    jac=True,
                    hess=pick(rng, [None, lambda x: spoiled(sparse.eye_array(x.size))]),
                    bounds=[bounds],
                    constraints=pick(rng, [ds.Inequality, ds.Equality])(values, **given),
                    max_iter=10,
                )
            ran += 1
            assert np.isfinite(result.x).all()
    assert ran > 30


@seeds
def test_minimize_solves_every_problem_whose_only_oddity_is_its_start(seed):
    """The least of ‖x - 1‖² under one linear constraint has a closed form."""
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape = pick(rng, [(), (1,), (3,), (7, 2), (65,)])
        start = np.array(
            3 * rng.random(shape), pick(rng, ["f4", ">f8", "f2", "g", "i1", "u8", "?"])
        )
        start = pick(rng, [start, start.tolist(), np.array(start, order="F")])
        kind, total = pick(rng, [None, ds.Equality, ds.Inequality]), rng.uniform(-3, 3)
        result = ds.minimize(
            lambda x: (np.sum((x - 1) ** 2), 2 * (x - 1)),
            start,
            jac=True,
            method=pick(rng, ["auto", "lbfgs", "cg", "newton", "sqp", "interior-point"]),
            constraints=kind(lambda x, total=total: x.sum() - total, np.ones_like) if kind else (),
        )
        share = total / np.prod(shape)
        expected = {None: 1, ds.Equality: share, ds.Inequality: min(share, 1)}[kind]
        assert result.success
        assert_allclose(result.x, np.full(shape, expected), atol=1e-5)


@seeds
@pytest.mark.filterwarnings("ignore")
def test_linear_models(seed, isa):
    rng, fitted = np.random.default_rng(seed), 0
    for _ in range(150):
        shape = pick(rng, [1, 2, 9, 40]), pick(rng, [1, 3, 17])
        with refusing_clearly():
            model = pick(
                rng,
                [
                    LinearClassifier(pick(rng, ["log_loss", "hinge", "squared_hinge"])),
                    LinearRegressor(pick(rng, ["squared_error", "huber", "quantile", "tweedie"])),
                ],
            ).set_params(
                solver=pick(rng, ["auto", "auto", "cd", "dual", "sgd", "adam"]),
                alpha=pick(rng, [0, 1e-4, 1e-300, 1e30]),
                l1_ratio=pick(rng, [0, 0.5, 1]),
                project=some_set(rng, shape[1:]) if rng.random() < 0.2 else None,
                fit_intercept=rng.random() < 0.7,
                average=rng.random() < 0.2,
                groups=pick(rng, [None] * 6 + [rng.integers(3, size=shape[1]), pick(rng, JUNK)]),
                mcp=pick(rng, [None] * 6 + [3, 1e-3]),
                penalty_factor=pick(rng, [None, None, rng.integers(3, size=shape[1])]),
                max_iter=5,
                random_state=0,
            )
            X = hostile(rng, shape) if rng.random() < 0.6 else rng.integers(2, size=shape) * 1.0
            if rng.random() < 0.4:
                X = pick(rng, [sparse.csr_array, sparse.csc_array])(clean(X).reshape(shape))
                if X.nnz and rng.random() < 0.4:
                    pick(rng, [X.indices, X.indptr])[-1] = pick(rng, [-1, 0, 1, 2**31 - 1])
            y = rng.integers(3, size=shape[0])
            y = pick(rng, [y, y, hostile(rng, shape[:1], y)])
            weights = pick(
                rng, [None, None, rng.integers(2, size=shape[0]), hostile(rng, shape[:1])]
            )
            model.fit(X, y, weights, hostile(rng, shape[:1]) if rng.random() < 0.15 else None)
            assert np.isfinite(model.coef_).all()
            assert len(model.predict(X)) == len(y)
            fitted += 1
    assert fitted > 15


@pytest.mark.parametrize(
    "call",
    [
        *(getattr(ds.schedules, name) for name in ds.schedules.__all__ if name != "Schedule"),
        *(getattr(ds.stop, name) for name in ds.stop.__all__ if name != "StoppingRule"),
        *(getattr(ds.init, name) for name in ds.init.__all__),
        *(getattr(ds.diagnostics, name) for name in ds.diagnostics.__all__ if name.islower()),
        *(ds.line_search.Wolfe, ds.line_search.Exact().search, ds.EMA, ds.SWA, ds.Polyak),
        *(ds.set_num_threads, ds.train, ds.scipy_method, ds.Inequality, ds.Monitor().update),
    ],
    ids=lambda call: call.__name__,
)
def test_junk_arguments(call, rng):
    """Each call has as many arguments as the signature needs, so only their values are refused."""
    parameters = inspect.signature(call).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    least, refused = max(sum(p.default is p.empty for p in positional), 1), 0
    for _ in range(300):
        pool = [*JUNK, hostile(rng, (2, 2)), hostile(rng, (2,)), (2, 3), 1, 3]
        arguments = [pick(rng, pool) for _ in range(rng.integers(least, len(positional) + 1))]
        inspect.signature(call).bind(*arguments)
        with refusing_clearly():
            refused += 1
            call(*arguments)
            refused -= 1
    assert refused > 50


@posix
@pytest.mark.memory
def test_a_million_steps_leave_memory_flat():
    code = """
        import resource
        params = {"a": np.ones(70, np.float32), "b": np.ones((4, 2))}
        simplex = {"a": {"project": ds.sets.Simplex(), "average": ds.EMA()}}
        opt = ds.Adam(params, ds.schedules.InverseSqrt(0.1), clip_norm=1, overrides=simplex)
        for steps in (10**4, 10**6):
            for t in range(steps):
                odd = t % 10 == 0
                rows = ds.Rows([1], [[1, 2]]) if odd else None
                opt.step({"a": np.ones(70, np.float64 if odd else np.float32), "b": rows})
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early, late = map(int, run_python(code).split())
    assert late - early < 1000  # Kilobytes: a byte a step.
