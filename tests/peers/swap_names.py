"""A pytest plugin that runs a peer's own tests on our names. `make test-peers` loads it.

A test that never reaches our code is reported as skipped. One in known_differences.toml must fail
for the reason given there, or pass. Any other failure fails the run.
"""

import functools
import re
import tomllib
import types
from pathlib import Path

import pytest

KNOWN = tomllib.loads(Path(__file__).with_name("known_differences.toml").read_text("utf-8"))
CALLS = []


def counted(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        CALLS.append(function)
        return function(*arguments, **keywords)

    return call


def swap_scikit_learn():
    from sklearn import linear_model, svm

    from downslope import linear
    from downslope.linear._estimators import inputs

    inputs.checked_containers = counted(inputs.checked_containers)
    for module in (linear_model, svm):
        for name in set(module.__all__) & set(linear.__all__):
            setattr(module, name, getattr(linear, name))


def swap_scipy():
    from scipy import optimize

    import downslope.optimize as ours
    from downslope.optimize import _minimize
    from downslope.solve import _driver

    # What we hand back to SciPy must still reach SciPy.
    _minimize.optimize = types.SimpleNamespace(**vars(optimize))
    _driver.solve = counted(_driver.solve)
    optimize.minimize = ours.minimize
    optimize.least_squares, optimize.curve_fit = map(counted, (ours.least_squares, ours.curve_fit))


def pytest_configure(config):
    swap_scikit_learn()
    swap_scipy()


def pytest_runtest_setup(item):
    CALLS.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.passed and call.when == "call" and not CALLS:
        report.outcome, report.longrepr = (
            "skipped",
            (str(item.path), 0, "It does not reach our code"),
        )
    for entry in KNOWN["difference"] if report.failed else ():
        is_named = any(re.fullmatch(rf"{test}(\[.*)?", item.name, re.S) for test in entry["tests"])
        if is_named and re.search(entry.get("error", ""), str(report.longrepr)):
            report.outcome, report.wasxfail = "skipped", entry["reason"]
    return report
