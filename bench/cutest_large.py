"""CUTEst's constrained problems of 100 to 5,000 variables, beside IPOPT.

S2MPJ would take seconds for each Hessian at these sizes. So its elements are run once on CasADi's
symbols, and both methods get the functions and the exact derivatives that CasADi makes of them.
"""

import operator
import pickle
import re
import sys
import warnings
import zlib
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits

import downslope as ds
from bench import cutest, ipopt
from bench.harness import Table
from bench.solvers import SOLVED

SIZES, AIMED_SIZE = (100, 5000), 500  # Of a problem's sizes, that nearest to the aim is taken.
MOST_ITERATIONS, MOST_SECONDS = 3000, 20  # For each method. The first is IPOPT's default.
MOST_ELEMENTS = 20_000  # Tracing and differentiating more of them takes minutes.
# IPOPT widens each limit by 1e-8, which lowers some objectives by more than the first of these.
NEAR = SOLVED, 1e-2
CACHE = Path("build/cutest")


def catalogue():
    """The arguments that give each problem its size."""
    found = {}
    for row in cutest.rows():
        if cutest.KINDS[row["ptype"]] != "constraints" or row["isfeasibility"] != "0":
            continue
        *fixed, varied = re.findall(r"[^{}]+", row["argins"]) or [""]
        sizes = {int(row["dim"]): ()}
        for size, last in zip(row["dims"].split(), varied.split(), strict=False):
            sizes[int(size)] = (*map(float, fixed), float(last))
        if fitting := [size for size in sizes if SIZES[0] <= size <= SIZES[1]]:
            size = min(fitting, key=lambda size: abs(np.log(size / AIMED_SIZE)))
            found[row["problem_name"]] = sizes[size]
    return found


def is_held_out(name):
    """The methods were developed on the other half."""
    return zlib.crc32(name.encode()) % 2 == 1


class _Symbol:
    """One of CasADi's, in a form that NumPy treats as a number."""

    def __init__(self, expression):
        self.expression = expression

    def __getattr__(self, name):
        """NumPy's functions call the methods of their own names."""
        if name.startswith("_"):
            raise AttributeError(name)
        import casadi

        function = getattr(casadi, name)
        return lambda *others: _Symbol(function(self.expression, *map(_plain, others)))

    def __bool__(self):
        raise TypeError("the element branches on a variable")

    def __neg__(self):
        return _Symbol(-self.expression)

    def __abs__(self):
        return self.fabs()


def _plain(value):
    value = value.item() if isinstance(value, np.ndarray) else value
    return value.expression if isinstance(value, _Symbol) else float(value)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _apply = getattr(operator, _name)
    setattr(_Symbol, f"__{_name}__", lambda a, b, f=_apply: _Symbol(f(_plain(a), _plain(b))))
    setattr(_Symbol, f"__r{_name}__", lambda a, b, f=_apply: _Symbol(f(_plain(b), _plain(a))))


def _entry(native, name, index, default=None):
    listed = getattr(native, name, ())
    return default if index >= len(listed) or listed[index] is None else listed[index]


def _traced(native):
    """x, the objective and the constraints, as CasADi's expressions."""
    import casadi

    x = casadi.SX.sym("x", native.n)
    symbols = np.array([[_Symbol(one)] for one in casadi.vertsplit(x)])
    linear = []
    if hasattr(native, "A"):
        matrix = casadi.DM(sparse.csc_matrix(native.A))
        linear = casadi.vertsplit(casadi.densify(matrix @ x[: matrix.shape[1]]))

    def call(name, *arguments):
        return _plain(getattr(native, name)(native, 1, *arguments))

    def group(index):
        total = linear[index] if index < len(linear) else casadi.SX(0)
        total -= _plain(_entry(native, "gconst", index, 0))
        weights = _entry(native, "grelw", index)
        for k, element in enumerate(_entry(native, "grelt", index, ())):
            value = call(native.elftype[element], symbols[list(native.elvar[element])], element)
            total += value if weights is None else _plain(weights[k]) * value
        if (kind := _entry(native, "grftype", index, "TRIVIAL")) != "TRIVIAL":
            total = call(kind, _Symbol(total), index)
        return total / (_plain(_entry(native, "gscale", index, 1)) or 1)

    native.getglobs()
    with (
        mock.patch.object(np, "zeros", lambda shape, *_: np.full(shape, 0.0, object)),
        mock.patch.object(
            sys.modules[type(native).__module__], "to_scalar", lambda v: np.ravel(v)[0]
        ),
    ):
        objective = sum((group(int(k)) for k in getattr(native, "objgrps", ())), casadi.SX(0))
        constraints = casadi.vertcat(*(group(int(k)) for k in native.congrps))
    if hasattr(native, "H"):
        objective += casadi.bilin(casadi.DM(sparse.csc_matrix(native.H)), x, x) / 2
    return x, objective, constraints


class Problem(NamedTuple):
    functions: dict
    start: np.ndarray
    bounds: tuple
    limits: tuple


def _build(name, arguments):
    """None for one whose elements are too many, or branch on a variable."""
    import casadi

    native = cutest.native_problem(name, *arguments)
    if len(getattr(native, "elftype", ())) > MOST_ELEMENTS:
        return None
    try:
        x, objective, constraints = _traced(native)
    except (TypeError, AttributeError):
        return None
    y = casadi.SX.sym("y", constraints.numel())
    outputs = {
        "f": ([x], casadi.densify(objective)),
        "g": ([x], casadi.densify(casadi.gradient(objective, x))),
        "h": ([x], casadi.hessian(objective, x)[0]),
        "c": ([x], casadi.densify(constraints)),
        "j": ([x], casadi.jacobian(constraints, x)),
        "w": ([x, y], casadi.hessian(casadi.dot(y, constraints), x)[0]),
    }
    functions = {key: casadi.Function(key, given, [made]) for key, (given, made) in outputs.items()}
    bounds = cutest.limits(native.xlower), cutest.limits(native.xupper)
    start = np.clip(native.x0.ravel(), *bounds)
    moved = np.clip(start + 0.1 * np.sin(np.arange(start.size)), *bounds)
    for key, own in (("f", native.fx), ("c", native.cx))[not hasattr(native, "objgrps") :]:
        traced, own = np.ravel(functions[key](moved).full()), np.ravel(own(moved))
        np.testing.assert_allclose(traced, own, 1e-7, 1e-9 * np.nanmax(np.abs(own)), err_msg=name)
    return Problem(
        functions, start, bounds, (cutest.limits(native.clower), cutest.limits(native.cupper))
    )


def load(name):
    if not (path := CACHE / f"{name}.pickle").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(_build(name, catalogue()[name])))
    return pickle.loads(path.read_bytes())


def _on_arrays(function, is_matrix):
    buffer, evaluate = function.buffer()
    columns, rows = map(np.array, function.sparsity_out(0).get_ccs())

    def call(*arguments):
        entries, arguments = np.zeros(rows.size), [np.ascontiguousarray(a) for a in arguments]
        for k, argument in enumerate(arguments):
            buffer.set_arg(k, memoryview(argument))
        buffer.set_res(0, memoryview(entries))
        evaluate()
        return (
            sparse.csc_array((entries, rows, columns), function.size_out(0))
            if is_matrix
            else entries
        )

    return call


def by_ours(problem, has_hessians=True, **keywords):
    on = {key: _on_arrays(function, key in "hjw") for key, function in problem.functions.items()}
    hessians = (on["h"], on["w"]) if has_hessians else (None, None)
    result = ds.minimize(
        lambda x: on["f"](x)[0],
        problem.start,
        jac=on["g"],
        hess=hessians[0],
        bounds=optimize.Bounds(*problem.bounds),
        constraints=optimize.NonlinearConstraint(on["c"], *problem.limits, on["j"], hessians[1]),
        **{"method": "interior-point", "stop": ds.stop.TimeLimit(MOST_SECONDS)} | keywords,
        max_iter=MOST_ITERATIONS,
    )
    return result.x, result.success, result.nit


def by_ipopt(problem, has_hessians=True, seconds=MOST_SECONDS):
    import casadi

    x, functions = casadi.SX.sym("x", problem.start.size), problem.functions
    options = {"hessian_approximation": "exact" if has_hessians else "limited-memory"}
    solve = ipopt.solver(x, functions["f"](x), functions["c"](x), max_wall_time=seconds, **options)
    return solve(problem.start, problem.bounds, problem.limits)


def judged(problem, x):
    """f, and the largest violation as a share of the limit where that exceeds 1."""
    value, values = (np.ravel(problem.functions[key](x).full()) for key in "fc")
    nearest = np.r_[np.clip(x, *problem.bounds), np.clip(values, *problem.limits)]
    return value[0], np.max(np.abs(np.r_[x, values] - nearest) / np.maximum(np.abs(nearest), 1))


def outcomes(name):
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        if (problem := load(name)) is None:
            return None
        runs = by_ours(problem), by_ipopt(problem)
        return [(*judged(problem, x), success, iterations) for x, success, iterations in runs]


def counts():
    names = list(catalogue())
    with get_context("spawn").Pool() as pool:
        runs = dict(zip(names, pool.map(outcomes, names, chunksize=1), strict=True))
    nearness = (f"within {share:g} of the best" for share in NEAR)
    yield "problems", "method", "converged", *nearness, "infeasible successes", "iterations"
    for half, is_held in (("held out", True), ("used in development", False)):
        table = np.array(
            [run for name, run in runs.items() if run and is_held_out(name) == is_held]
        )
        value, violation, success, iterations = np.moveaxis(table, 2, 0)
        is_feasible = (violation <= cutest.FEASIBLE) & np.isfinite(value)
        best = np.min(value, axis=1, keepdims=True, initial=np.inf, where=is_feasible)
        near = (is_feasible & (value <= best + share * np.maximum(abs(best), 1)) for share in NEAR)
        columns = is_feasible & (success > 0), *near, ~is_feasible & (success > 0)
        for k, method in enumerate(("downslope", "IPOPT")):
            figures = (column[:, k].sum() for column in columns)
            yield f"{len(table)} {half}", method, *figures, np.median(iterations[:, k])


WORKLOADS = [Table("cutest-large", counts)]
