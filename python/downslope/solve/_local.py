"""Chooses the methods for a request, and solves from any start."""

import functools
from collections.abc import Callable
from typing import Any

from downslope._engine.checks import Array, integer, number
from downslope._engine.warning import warn_the_caller
from downslope.solve._constraints.stacked import Constraints
from downslope.solve._loops.augmented_lagrangian import solve_by_rounds
from downslope.solve._loops.constrained import (
    Solver,
    better_feasible_point,
    solve_constrained,
    with_handover,
    with_second_try,
    without_multipliers,
)
from downslope.solve._loops.descend import solve_unconstrained
from downslope.solve._loops.interior import inside_bounds, solve_by_barrier
from downslope.solve._loops.sqp import solve_by_sqp
from downslope.solve._methods import choice as methods
from downslope.solve._methods.base import Method
from downslope.solve._problem.objective import Objective
from downslope.solve._problem.point import Point
from downslope.solve._problem.sparsity import check_dense_size
from downslope.solve._request import Request
from downslope.solve._tracking.result import Verdict
from downslope.solve._tracking.run import Run

_FEASIBILITY_TOL = 1e-8
# An iteration of SQP costs about n²·(n + m) operations, which is some milliseconds at these sizes.
_MOST_SQP_VARIABLES, _MOST_SQP_ROWS = 300, 2000
_BARRIER_MEMORY = 10  # Each of L-BFGS's pairs costs the interior-point method two solves a step.
# The augmented Lagrangian's iterations after the interior-point method has failed. They take
# about as long as a hundred of that method's.
_SECOND_TRY = 1000
# Without a Hessian, the interior-point method needs some dozens of iterations if the objective is
# about separable, and otherwise hundreds. After so many, the augmented Lagrangian is the faster,
# if the rows are few enough for its L-BFGS to learn their penalty.
_BARRIERS_TURN, _FEW_ROWS = 60, 20
_OWN_LOOPS = ("sqp", "interior-point")


def warn_of_unknown_options(method: str, names: set[str], known: set[str]) -> None:
    from scipy.optimize import OptimizeWarning

    takes = f" Besides SciPy's, it takes {', '.join(sorted(known))}." if known else ""
    listed = ", ".join(sorted(map(str, names)))
    message = f"Unknown solver options: {listed}. Method {method!r} ignores them.{takes}"
    warn_the_caller(message, OptimizeWarning)


class LocalSolver:
    def __init__(self, objective: Objective, request: Request, name: str, options: dict[str, Any]):
        self._objective, self._stated = objective, request.constraints
        self._tolerances = request.tolerances
        domain, lr, line_search = objective.domain, request.lr, request.line_search
        tolerance = options.pop("feasibility_tol", _FEASIBILITY_TOL)
        self._tolerance = number("feasibility_tol", tolerance, above=0)
        is_plain = domain.separable and not domain.l1 and lr is None and line_search is None
        if name in _OWN_LOOPS and not is_plain:
            raise ValueError(
                f"method {name!r} takes no lr, line_search, l1 or set other than a box; "
                "use method='auto'"
            )
        if self._stated and name == "subgradient":
            raise ValueError(
                "multipliers need a method that converges on a smooth problem; use method='auto', "
                "or give the constraints as project="
            )
        # The option of L-BFGS asks for a method that has it, and so not for SQP.
        wants_lbfgs = bool(self._stated) and "memory" in options
        self._chooses_loop = name == "auto" and is_plain
        self._may_choose_sqp = self._chooses_loop and not wants_lbfgs
        if name == "auto":
            fixed_rate = lr if line_search is None else None
            leads = not self._stated or not (wants_lbfgs or is_plain)
            name = methods.automatic(domain, objective.has_hessian and leads, fixed_rate)
        known = methods.known_options(name, line_search is not None)
        if unknown := options.keys() - known:
            warn_of_unknown_options(name, unknown, known)
        options = {key: value for key, value in options.items() if key in known}
        inner = "lbfgs" if name in _OWN_LOOPS else name
        self._new_method = methods.choose(inner, domain, lr, line_search, options)
        self._memory = min(integer("memory", options.get("memory", _BARRIER_MEMORY)), domain.size)
        self.name, self.method = name, self._new_method()
        self._constraints: Constraints | None = None
        self._run: Run | None = None

    def __call__(self, x: Array, run: Run) -> tuple[Point, Verdict]:
        self._run, self.method = run, self._new_method()
        if not (self._stated or self.name in _OWN_LOOPS):
            return solve_unconstrained(
                self._objective.start_at(x), self.method, run, self._tolerances
            )
        constraints = self._begin(x)
        is_small = x.size <= _MOST_SQP_VARIABLES and constraints.lower.size <= _MOST_SQP_ROWS
        if self.name == "sqp" or (self._may_choose_sqp and is_small):
            return solve_constrained(constraints, self._sqp_solvers(constraints), run)
        if self.name == "interior-point" or (self._chooses_loop and not is_small):
            return self._solve_by_barrier(constraints, run)
        return solve_constrained(constraints, [_rounds(self._new_method)], run)

    def _begin(self, x: Array) -> Constraints:
        self._constraints = Constraints(self._objective, self._stated, x, self._tolerance)
        return self._constraints

    def _sqp_solvers(self, constraints: Constraints) -> list[Solver]:
        size, remedy = constraints.start.x.size, "use method='interior-point' with a sparse jac"
        check_dense_size("SQP's model", max(size, constraints.lower.size), size, remedy)
        by_sqp = functools.partial(solve_by_sqp, self._tolerances)
        return [by_sqp] if self.name == "sqp" else [by_sqp, _rounds(self._new_method)]

    def _solve_by_barrier(self, constraints: Constraints, run: Run) -> tuple[Point, Verdict]:
        start = constraints.start
        if not (start.is_finite and start.has_sparse_derivatives()):
            # The method needs no derivative on a bound, where a root or a logarithm has none.
            constraints = self._begin(inside_bounds(constraints, start.x))
            constraints.start.sparse_pieces  # noqa: B018
        solver = functools.partial(solve_by_barrier, self._memory, self._tolerances)
        if self._chooses_loop:
            rounds = _rounds(self._new_method)
            if constraints.lower.size <= _FEW_ROWS and not self._objective.has_hessian:
                solver = functools.partial(with_handover, solver, rounds, _BARRIERS_TURN)
            solver = functools.partial(with_second_try, solver, rounds, _SECOND_TRY)
        return solve_constrained(constraints, [solver], run)

    def latest(self) -> Point | None:
        """The last iterate, or the start if the run was cut short before its first gradient."""
        if self._run is not None and self._run.point is not None:
            return self._run.point
        if self._constraints is not None:
            return without_multipliers(self._constraints.start)
        return self._objective.incumbent

    def best(self, point: Point) -> Point:
        """What to return in place of this point, from a run that has failed."""
        if self._constraints is not None:
            seen = better_feasible_point(self._constraints, point)
            return point if seen is None else without_multipliers(seen)
        return point if self.method.lr_is_given else self._objective.lowest(point)


def _rounds(new_method: Callable[[], Method]) -> Solver:
    return functools.partial(solve_by_rounds, new_method)
