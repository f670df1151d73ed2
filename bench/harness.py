"""Workloads, and the timing that all of them share."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

import downslope as ds

OURS = "downslope"
FLOOR, BARE = "floor", "bare loop"
LIMITS = FLOOR, BARE  # The contenders that are no peers, and whose results are not compared.
LONGEST = 10  # Seconds of rounds, after which a contender gets no more.
PAUSE = 0.15  # Seconds, for the previous contender's idle threads to stop spinning.


class Missing(Exception):
    """A peer or a data set is not available here, or a peer fell short along this `curve`."""

    def __init__(self, reason, curve=()):
        super().__init__(reason)
        self.curve = curve


@dataclass
class Contender:
    run: Callable[[], object]
    result: Callable[[], object] | None = None  # What to compare. Defaults to what `run` returns.
    wait: Callable[[], object] = lambda: None  # Finishes asynchronous work.
    self_timed: bool = False  # `run` returns the seconds that count.
    facts: dict = field(default_factory=dict)  # Reported beside the time.
    curve: list = field(default_factory=list)  # Pairs of seconds and excess objective.


@dataclass
class Bar:
    """Our speed must be `ratio` times that of the fastest contender whose name has this prefix."""

    ratio: float
    against: str = ""  # Every peer, but neither the floor nor a bare loop.


@dataclass
class Workload:
    name: str
    # Maps each contender's name to a function that builds it.
    contenders: Callable[[], dict[str, Callable[[], Contender]]]
    bars: list[Bar] = field(default_factory=list)
    size: int | None = None  # Set to join the plot of throughput against size.
    tolerance: float | None = 1e-3  # None where the contenders check their own results.
    slow: bool = False  # Left out of a quick run.
    most_rounds: int | None = None
    threads: int | None = None  # Ours, where it is not the default.


@dataclass
class Table:
    """A study that yields its own rows, with the heading first."""

    name: str
    rows: Callable[[], Iterable[tuple]]
    slow: bool = True


def measure(workload, rounds, seconds):
    """Check that the contenders agree, then time them in turn, `rounds` times."""
    if isinstance(workload, Table):
        return {"name": workload.name, "rows": [[*map(str, row)] for row in workload.rows()]}
    ds.set_num_threads(workload.threads)
    try:
        return _measure(workload, rounds, seconds)
    finally:
        ds.set_num_threads(None)


def _measure(workload, rounds, seconds):
    contenders, missing, curves = {}, {}, {}
    for name, build in workload.contenders().items():
        try:
            contenders[name] = build()
            curves[name] = contenders[name].curve
        except (ImportError, Missing) as error:
            missing[name], curves[name] = str(error), getattr(error, "curve", ())
    if workload.tolerance is not None:
        check_agreement(workload, contenders)

    calls = dict.fromkeys(contenders, 1)
    samples = {name: [] for name in contenders}
    for name, contender in contenders.items():
        if contender.self_timed:
            continue
        while (elapsed := time_calls(contender, calls[name]) * calls[name]) < seconds / 4:
            calls[name] *= 4
        calls[name] = math.ceil(calls[name] * seconds / elapsed)
    for _ in range(min(rounds, workload.most_rounds or rounds)):
        for name, contender in contenders.items():
            if sum(samples[name]) > LONGEST and len(samples[name]) >= 2:
                continue
            time.sleep(PAUSE)
            if calls[name] > 1:
                time_calls(contender, math.ceil(calls[name] / 4))  # Warms caches and threads.
            samples[name].append(time_calls(contender, calls[name]))

    medians = {name: statistics.median(times) for name, times in samples.items()}
    return {
        "name": workload.name,
        "size": workload.size,
        "seconds": medians,
        "samples": samples,
        "facts": {name: contender.facts for name, contender in contenders.items()},
        "missing": missing,
        "curves": {name: curve for name, curve in curves.items() if curve},
        "bars": [judge(bar, medians) for bar in workload.bars or [Bar(0)]],
    }


def time_calls(contender, calls):
    run = contender.run
    if contender.self_timed:
        return run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    contender.wait()
    return (time.perf_counter() - start) / calls


def check_agreement(workload, contenders):
    def outcome(contender):
        for _ in range(3):
            value = contender.run()
        value = contender.result() if contender.result else value
        parts = value if isinstance(value, tuple) else (value,)
        return [np.asarray(part).ravel() for part in parts]

    ours = outcome(contenders[OURS])
    for name, contender in contenders.items():
        if name == OURS or name.startswith(LIMITS):
            continue
        for mine, theirs in zip(ours, outcome(contender), strict=True):
            error = np.linalg.norm(mine - theirs) / np.linalg.norm(theirs)
            if not error <= workload.tolerance:
                raise AssertionError(f"{workload.name}: {name} differs from us by {error:.1e}")


def judge(bar, medians):
    rivals = [
        name
        for name in medians
        if name != OURS
        and name.startswith(bar.against)
        and (bar.against or not name.startswith((*LIMITS, OURS)))
    ]
    rival = min(rivals, key=medians.get, default=None)
    ratio = medians[rival] / medians[OURS] if rival else None
    return {"bar": bar.ratio, "rival": rival, "ratio": ratio}
