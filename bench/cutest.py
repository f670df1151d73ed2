"""The small problems of CUTEst, from the S2MPJ translation that the optiprofiler package ships."""

import csv
import functools
import importlib
import importlib.util
import sys
import zlib
from pathlib import Path

import numpy as np
from scipy import optimize

from bench.harness import Missing

MOST_VARIABLES, MOST_CONSTRAINTS = 30, 50
MOST_TERMS = 500  # S2MPJ evaluates term by term in Python, so larger fits would take hours.
FEASIBLE = 1e-6
NO_LIMIT = 1e20  # CUTEst's way of writing infinity.
KINDS = {"u": "unconstrained", "b": "bounds", "l": "constraints", "n": "constraints"}


def _folder():
    if (package := importlib.util.find_spec("optiprofiler")) is None:
        raise Missing("optiprofiler is not installed")
    return Path(package.origin).parent / "problem_libs" / "s2mpj"


def rows():
    with (_folder() / "probinfo_python.csv").open() as file:
        return list(csv.DictReader(file))


def native_problem(name, *arguments):
    for folder in (_folder() / "src", _folder() / "src" / "python_problems"):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    return getattr(importlib.import_module(name), name)(*arguments)


def catalogue():
    """The kind of each problem that is small enough, and has an objective."""
    return {
        row["problem_name"]: KINDS[row["ptype"]]
        for row in rows()
        if int(row["dim"]) <= MOST_VARIABLES
        and int(row["mcon"]) <= MOST_CONSTRAINTS
        and row["isfeasibility"] == "0"
    }


def limits(values):
    values = np.array(values, float).ravel()
    return np.where(np.abs(values) >= NO_LIMIT, np.copysign(np.inf, values), values)


class _Dense(np.ndarray):
    """Stands in for S2MPJ's sparse matrices, whose indexing takes most of an evaluation's time."""

    @classmethod
    def make(cls, given):
        return (np.zeros(given) if isinstance(given, tuple) else np.array(given)).view(cls)

    def __getitem__(self, key):
        row, columns = key
        return super().__getitem__((slice(row, row + 1), columns))

    def toarray(self):
        return np.asarray(self)


@functools.cache
def _compiled(source):
    return compile(source, "S2MPJ", "eval")


def _evaluate(source):
    """S2MPJ calls its elements through `eval`, which would compile the call each time."""
    caller = sys._getframe(1)
    return eval(_compiled(source), caller.f_globals, caller.f_locals)


class Problem:
    """It counts the calls, and remembers each point that it has evaluated."""

    def __init__(self, name):
        self._native = native = native_problem(name)
        vars(sys.modules["s2mpjlib"]).update(lil_matrix=_Dense.make, eval=_evaluate)
        if hasattr(native, "A"):
            native.A = _Dense.make(native.A.toarray())
        self.terms = len(getattr(native, "objgrps", ())) + len(getattr(native, "elftype", ()))
        self.lower, self.upper = limits(native.xlower), limits(native.xupper)
        self.start = np.clip(native.x0.ravel(), self.lower, self.upper)
        self.limits = (
            (limits(native.clower), limits(native.cupper)) if getattr(native, "m", 0) else None
        )
        self._known = {}
        self.values = self.gradients = 0

    def _at(self, x):
        """f, its gradient, c and its Jacobian."""
        key = x.tobytes()
        if key not in self._known:
            value, gradient = self._native.fgx(x.copy())
            values, jacobian = self._native.cJx(x.copy()) if self.limits else (None, None)
            rest = (values.ravel(), jacobian.toarray()) if self.limits else ()
            self._known[key] = np.ravel(value).item(), gradient.ravel(), *rest
        return self._known[key]

    def _fun(self, x):
        self.values += 1
        return self._at(x)[0]

    def _jac(self, x):
        self.gradients += 1
        return self._at(x)[1].copy()

    def solve(self, minimize, **keywords):
        """The same call for either library."""
        self.values = self.gradients = 0
        if np.isfinite([self.lower, self.upper]).any():
            keywords["bounds"] = optimize.Bounds(self.lower, self.upper)
        if self.limits:
            keywords["constraints"] = optimize.NonlinearConstraint(
                lambda x: self._at(x)[2].copy(), *self.limits, lambda x: self._at(x)[3].copy()
            )
        return minimize(self._fun, self.start, jac=self._jac, **keywords)

    def solve_rescaled(self, minimize, start, units, **keywords):
        """Without derivatives, in the variables x / units. Returns the result, and its x."""
        self.values = self.gradients = 0

        def fun(z):
            self.values += 1
            return np.ravel(self._native.fx(z * units)).item()

        if np.isfinite([self.lower, self.upper]).any():
            keywords["bounds"] = optimize.Bounds(self.lower / units, self.upper / units)
        if self.limits:
            keywords["constraints"] = optimize.NonlinearConstraint(
                lambda z: self._native.cx(z * units).ravel(), *self.limits
            )
        result = minimize(fun, start / units, **keywords)
        return result, np.clip(result.x * units, self.lower, self.upper)

    def perturbation(self, name):
        """A start that is off by about a tenth, and units from 1e-3 to 1e3."""
        rng, size = np.random.default_rng(zlib.crc32(name.encode())), self.start.size
        start = self.start + 0.1 * rng.standard_normal(size) * np.where(self.start, self.start, 1)
        return np.clip(start, self.lower, self.upper), 10 ** rng.uniform(-3, 3, size)

    def judge(self, x):
        """f, the largest violation, and the relative gradient under the best multipliers."""
        value, gradient, *constraints = self._at(x)
        values, rows, lower, upper = x, np.eye(x.size), self.lower, self.upper
        if constraints:
            values, rows = np.r_[x, constraints[0]], np.r_[rows, constraints[1]]
            lower, upper = np.r_[lower, self.limits[0]], np.r_[upper, self.limits[1]]
        violation = np.max([lower - values, values - upper], initial=0)
        sizes = np.maximum(np.abs(x), 1)
        rows, residual = rows * sizes, gradient * sizes
        if not (np.isfinite(rows).all() and np.isfinite(residual).all()):
            return value, violation, np.inf
        near = FEASIBLE * np.maximum(np.abs(rows).sum(axis=1), 1)
        active = np.r_[rows[upper - values <= near], -rows[values - lower <= near]]
        if (active := active[active.any(axis=1)]).size:
            active /= np.abs(active).max(axis=1, keepdims=True)
            residual += optimize.nnls(active.T, -residual, maxiter=10_000)[0] @ active
        return value, violation, np.abs(residual).max() / max(abs(value), 1)
