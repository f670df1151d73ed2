"""`minimize`, `train`, and the parts that they are made of.

Users reach the public names through `downslope`, `downslope.stop` and `downslope.line_search`. The
others here are what this package offers to the rest of the library, and may change at any time.
"""

from downslope.solve._constraints import Equality, Inequality
from downslope.solve._differences import Differences
from downslope.solve._directions import Direction, conjugate_gradients
from downslope.solve._domain import Domain
from downslope.solve._history import History
from downslope.solve._line_search import Armijo, Exact, Goldstein, Step, Wolfe
from downslope.solve._methods import Descent
from downslope.solve._minimize import minimize
from downslope.solve._monitor import Monitor, leaves
from downslope.solve._objective import (
    Function,
    Objective,
    Point,
    Problem,
    Product,
    flat_like,
    flat_start,
    matrix_product,
)
from downslope.solve._result import KKT, Result, Status, Verdict
from downslope.solve._scipy import scipy_method
from downslope.solve._stop import (
    EarlyStopping,
    GradientNorm,
    ObjectiveChange,
    ParameterChange,
    StoppingRule,
    TargetValue,
    TimeLimit,
)
from downslope.solve._train import BatchFunction, loss_and_gradients, train
from downslope.solve._watch import Iterate, progress_bar

__all__ = [
    "KKT",
    "Armijo",
    "BatchFunction",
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
    "Monitor",
    "Objective",
    "ObjectiveChange",
    "ParameterChange",
    "Point",
    "Problem",
    "Product",
    "Result",
    "Status",
    "Step",
    "StoppingRule",
    "TargetValue",
    "TimeLimit",
    "Verdict",
    "Wolfe",
    "conjugate_gradients",
    "flat_like",
    "flat_start",
    "leaves",
    "loss_and_gradients",
    "matrix_product",
    "minimize",
    "progress_bar",
    "scipy_method",
    "train",
]
