"""Two real processes on loopback. The checks themselves are in ranks/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_python

TESTS, TOOLS = Path(__file__).parent, Path(sys.executable).parent
MPIEXEC = (TOOLS / "mpiexec", "-n", "2")


def launch(*command):
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    paths = str(TESTS.parent), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def on_two_ranks(script, folder):
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    return launch(TOOLS / "torchrun", *options, TESTS / "ranks" / script, folder)


@pytest.mark.parametrize("script", ["on_gloo.py", "lean_on_gloo.py"])
def test_ddp_zero_and_fsdp2_give_the_result_of_one_process(script, tmp_path):
    assert on_two_ranks(script, tmp_path).count("agrees") == 2


def test_mpi_gives_the_result_of_one_process():
    output = launch(*MPIEXEC, sys.executable, "-Werror", TESTS / "ranks/on_mpi.py")
    assert output.count("agrees") == 2


def test_a_crash_on_one_rank_ends_them_all():
    code = """
        from mpi4py import MPI
        opt = ds.distributed.DataParallel(ds.SGD(np.ones(3)))
        if MPI.COMM_WORLD.rank == 1:
            raise OSError("the shard is gone")
        opt.step(np.ones(3))
    """
    done = run_python(code, launcher=MPIEXEC, check=False)
    assert done.returncode != 0
    assert "the shard is gone" in done.stderr
