"""`minimize`, `train`, and the parts that they are made of.

Users reach the public names through `downslope`, `downslope.stop` and `downslope.line_search`. The
others here are what this package offers to the rest of the library, and may change at any time.
"""

from downslope.solve._constraints import Equality, Inequality
from downslope.solve._curve_fits import (
    CALLS_PER_PARAMETER,
    FIT_TOLERANCE,
    OUT_OF_CALLS,
    CurveFits,
    curve_fit_many,
    model_values,
)
from downslope.solve._dialect import LIMIT_FACTOR, WITHOUT_HESSIAN, box_from_sides, run_request
from downslope.solve._least_squares import LeastSquaresResult, least_squares, solve_least_squares
from downslope.solve._loops.verdicts import is_rough
from downslope.solve._methods.conjugate_gradients import conjugate_gradients
from downslope.solve._methods.descent import Descent
from downslope.solve._methods.directions import Direction
from downslope.solve._methods.levenberg_marquardt import Tolerances
from downslope.solve._methods.line_search import Armijo, Exact, Goldstein, Step, Wolfe
from downslope.solve._minimize import minimize
from downslope.solve._problem.arrays import Function, Product, flat_like, flat_start, matrix_product
from downslope.solve._problem.differences import Differences
from downslope.solve._problem.domain import Domain
from downslope.solve._problem.jacobians import dense_jacobian
from downslope.solve._problem.objective import Objective
from downslope.solve._problem.point import Point, Problem
from downslope.solve._request import Request
from downslope.solve._scipy import scipy_method
from downslope.solve._tracking.history import History
from downslope.solve._tracking.monitor import Monitor, leaves
from downslope.solve._tracking.result import KKT, Result, Status, Verdict
from downslope.solve._tracking.stop import (
    EarlyStopping,
    GradientNorm,
    ObjectiveChange,
    ParameterChange,
    StoppingRule,
    TargetValue,
    TimeLimit,
)
from downslope.solve._tracking.watch import Iterate, progress_bar
from downslope.solve._train import BatchFunction, loss_and_gradients, train

__all__ = [
    "CALLS_PER_PARAMETER",
    "FIT_TOLERANCE",
    "KKT",
    "LIMIT_FACTOR",
    "OUT_OF_CALLS",
    "WITHOUT_HESSIAN",
    "Armijo",
    "BatchFunction",
    "CurveFits",
    "Descent",
    "Differences",
    "Direction",
    "Domain",
    "EarlyStopping",
    "Equality",
    "Exact",
    "Function",
    "Goldstein",
    "GradientNorm",
    "History",
    "Inequality",
    "Iterate",
    "LeastSquaresResult",
    "Monitor",
    "Objective",
    "ObjectiveChange",
    "ParameterChange",
    "Point",
    "Problem",
    "Product",
    "Request",
    "Result",
    "Status",
    "Step",
    "StoppingRule",
    "TargetValue",
    "TimeLimit",
    "Tolerances",
    "Verdict",
    "Wolfe",
    "box_from_sides",
    "conjugate_gradients",
    "curve_fit_many",
    "dense_jacobian",
    "flat_like",
    "flat_start",
    "is_rough",
    "least_squares",
    "leaves",
    "loss_and_gradients",
    "matrix_product",
    "minimize",
    "model_values",
    "progress_bar",
    "run_request",
    "scipy_method",
    "solve_least_squares",
    "train",
]
