"""The private modules that pickles of format 1 name, and where their classes are now.

Once one of these modules is gone, importing it gives a stand-in with just those classes. So a
module of this table must keep its classes for as long as it keeps its name.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_SHELL = "downslope._legacy.Attributes"
_MOVED = {
    "downslope.optimizers._base": {"StepInfo": "downslope.StepInfo"},
    "downslope.solve._constraints": {
        "Equality": "downslope.Equality",
        "Inequality": "downslope.Inequality",
    },
    "downslope.solve._history": {"History": "downslope.History"},
    "downslope.solve._monitor": {"Monitor": "downslope.Monitor"},
    "downslope.solve._result": {
        "KKT": "downslope.KKT",
        "Result": "downslope.Result",
        "Status": "downslope.Status",
        "Verdict": "downslope.solve.Verdict",
    },
    "downslope.solve._minimize": {"minimize": "downslope.minimize"},
    "downslope.solve._scipy": {"scipy_method": "downslope.scipy_method"},
    "downslope.solve._train": {"train": "downslope.train"},
    "downslope.solve._watch": {"Iterate": "downslope.Iterate"},
    "downslope.linear._estimators": {
        "LinearClassifier": "downslope.linear.LinearClassifier",
        "LinearRegressor": "downslope.linear.LinearRegressor",
    },
    "downslope.linear._minibatch": {"Plan": _SHELL, "Trainer": _SHELL},
    "downslope.torch._rules": {
        name: f"downslope.torch.{name}" for name in ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW")
    },
}


class Attributes:
    """Receives the attributes of a private class that is gone, for its owner to convert."""


class _Finder:
    """It comes last on `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _MOVED[module.__name__].items():
            home, _, current = path.rpartition(".")
            setattr(module, name, getattr(importlib.import_module(home), current))


def install() -> None:
    sys.meta_path.append(_Finder())
