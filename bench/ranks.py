"""What `DataParallel` adds to a step, with two processes on this machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import downslope as ds
from bench.harness import Missing, Table
from bench.report import duration


def median_seconds(opt, gradient, comm):
    times = []
    for _ in range(15):
        comm.Barrier()
        start = time.perf_counter()
        opt.step(gradient)
        times.append(time.perf_counter() - start)
    return np.median(times)


def on_each_rank():
    from mpi4py.MPI import COMM_WORLD

    for power in (10, 20, 24):
        gradient = np.ones(2**power, np.float32)
        alone = ds.Adam(gradient.copy())
        optimizers = alone, ds.distributed.DataParallel(alone)
        times = [duration(median_seconds(opt, gradient, COMM_WORLD)) for opt in optimizers]
        if COMM_WORLD.rank == 0:
            print(f"2^{power}", *times, sep="|")


def two_ranks():
    if not (mpiexec := Path(sys.executable).with_name("mpiexec")).exists():
        raise Missing("pip install mpi4py mpich")
    command = [mpiexec, "-n", "2", sys.executable, "-m", __name__]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    yield "float32 parameters", "Adam alone, one thread", "with DataParallel, two ranks"
    yield from (line.split("|") for line in output.splitlines())


WORKLOADS = [Table("mpi-two-ranks", two_ranks)]

if __name__ == "__main__":
    on_each_rank()
