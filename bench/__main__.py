"""Times downslope beside its peers, and writes a table, JSON and plots."""

import argparse
import gc
import json
from pathlib import Path

from tqdm import tqdm

import downslope as ds
from bench import (
    convergence,
    cutest_large,
    kernels,
    large_sparse,
    lean,
    linear,
    linear_choice,
    linear_grid,
    linear_scaling,
    loops,
    penalties,
    ranks,
    regression,
    report,
    rough,
    rules,
    small_calls,
    solvers,
    steps,
    time_to_loss,
    training,
)
from bench.harness import Missing, measure

WORKLOADS = [
    w
    for part in (
        loops,
        steps,
        rules,
        kernels,
        solvers,
        rough,
        small_calls,
        large_sparse,
        cutest_large,
        linear,
        regression,
        penalties,
        linear_grid,
        linear_choice,
        linear_scaling,
        training,
        convergence,
        time_to_loss,
        lean,
        ranks,
    )
    for w in part.WORKLOADS
]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help="run the workloads whose names hold any of these")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and no slow workloads")
    parser.add_argument("--rounds", type=int, help="9 by default; give more on a noisy machine")
    parser.add_argument("--list", action="store_true", help="print the workloads' names")
    parser.add_argument("--out", type=Path, default=Path("bench/results"), help="the output folder")
    arguments = parser.parse_args()

    chosen = [
        workload
        for workload in WORKLOADS
        if any(name in workload.name for name in arguments.names or [""])
        and not (arguments.quick and workload.slow)
    ]
    if not chosen:
        parser.error("no workload matches; --list prints them, and --quick omits the slow ones")
    if arguments.rounds is not None and arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.list:
        print(*(workload.name for workload in chosen), sep="\n")
        return

    arguments.out.mkdir(parents=True, exist_ok=True)
    rounds, seconds = (3, 0.03) if arguments.quick else (9, 0.1)
    results, machine = [], report.machine()
    for workload in (progress := tqdm(chosen, unit="workload", disable=None)):
        progress.set_description(workload.name)
        try:
            results.append(measure(workload, arguments.rounds or rounds, seconds))
        except (ImportError, Missing) as error:
            tqdm.write(f"{workload.name} was not run: {error}")
            continue
        if str(ds.get_num_threads()) != machine["threads"]:
            raise RuntimeError(f"{workload.name} changed the thread count, so its times are void")
        tqdm.write("\n".join(report.rows(results[-1])))
        # Written after each workload, so that an interrupted run keeps what it has.
        record = {"machine": machine, "results": results}
        (arguments.out / "results.json").write_text(json.dumps(record, indent=1))
        (arguments.out / "results.md").write_text(report.table(results), encoding="utf-8")
        gc.collect()

    if plotted := [result for result in results if result.get("size")]:
        report.plot_throughput(plotted, arguments.out / "throughput.png")
    if plotted := [result for result in results if result.get("curves")]:
        report.plot_curves(plotted, arguments.out / "linear.png")
    print(f"\n{report.table(results)}\nWritten to {arguments.out}")


if __name__ == "__main__":
    main()
