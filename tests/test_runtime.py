"""Threads, forks, the floating-point mode and the choice of instruction set."""

import os
import platform
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import downslope as ds
from downslope import _runtime
from support import everything, needs_openmp, run_python, state_arrays

BIG_STEP = "ds.Adam(np.ones(1 << 20)).step(np.ones(1 << 20))"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_import_loads_numpy_alone():
    heavy = "{'scipy', 'tqdm', 'sklearn', 'torch', 'matplotlib', 'mpi4py'}"
    assert run_python(f"import sys; print({heavy} & set(sys.modules))") == "set()"


def test_isa_can_be_chosen():
    assert "ISA: baseline" in run_python("ds.show_config()", DOWNSLOPE_ISA="baseline")
    assert "DOWNSLOPE_ISA is 'mmx'" in run_python("", check=False, DOWNSLOPE_ISA="mmx").stderr


@pytest.mark.emulated
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_cpu_without_avx():
    code = """
        ds.show_config()
        w = np.zeros(40_000, np.float32)
        ds.Adam(w, lr=1, clip_norm=1, project=ds.sets.L1Ball(4)).step(np.ones_like(w))
        print(f"{w.sum():.3f} {ds.losses.Logistic().value(np.ones(99), np.zeros(99)):.3f}")
    """
    # An inherited choice of BLAS kernels would make NumPy itself use AVX.
    emulator = ("qemu-x86_64", "-cpu", "Nehalem")
    output = run_python(code, launcher=emulator, OPENBLAS_CORETYPE="Nehalem")
    assert "ISAs on this CPU: baseline\n" in output
    assert output.endswith("-4.000 0.693")


def test_threads_that_share_an_optimizer_take_turns():
    gradient = np.ones(1 << 18, np.float32)
    shared, alone = (ds.Adam(gradient.copy(), ds.schedules.InverseTime(1)) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.step, [gradient] * 40))
    for _ in range(40):
        alone.step(gradient)
    assert everything(shared) == everything(alone)


def test_other_threads_run_during_a_long_step():
    """With no forced switches, the watcher can see a half-finished step only if the GIL is free."""
    w, gradient = np.zeros(1 << 22), np.ones(1 << 22)
    opt, seen, done = ds.SGD(w, lr=1), threading.Event(), threading.Event()

    def watch():
        while not done.wait(1e-4):
            if w[0] != w[-1]:
                seen.set()

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(100)
    watcher.start()
    while not seen.is_set() and opt.steps < 500:
        opt.step(gradient)
    done.set()
    watcher.join()
    sys.setswitchinterval(interval)
    assert seen.is_set()


def test_state_never_becomes_subnormal(dtype, isa):
    """Arithmetic on subnormal numbers is what would slow a step down."""
    opt = ds.Adam(np.ones(20_000, dtype), betas=(0.5, 0.6))
    opt.step(np.ones(20_000))
    zero = np.zeros(20_000, dtype)
    for t in range(1500):
        opt.step(zero)
        if t % 10 == 0:
            for moment in state_arrays(opt).values():
                assert np.all((moment == 0) | (moment >= np.finfo(dtype).tiny))
    assert not any(moment.any() for moment in state_arrays(opt).values())


def test_the_floating_point_mode_does_not_leak():
    code = f"""
        import torch
        tiny = float("1e-308")
        assert tiny / 100 != 0
        {BIG_STEP}
        assert tiny / 100 != 0
        print(np.count_nonzero(torch.full((1 << 20,), tiny, dtype=torch.float64).div(100).numpy()))
    """
    assert int(run_python(code)) == 1 << 20


@linux
@pytest.mark.parametrize(
    "before",
    [
        f"import downslope as ds; {BIG_STEP}",
        "import downslope, torch; torch.ones(1 << 20).sqrt()",
        "import torch; torch.ones(1 << 20).sqrt()",
    ],
)
def test_a_step_after_fork_finishes(before):
    code = f"""
        import os, signal
        {before}
        if os.fork() == 0:
            signal.alarm(30)
            import downslope as ds
            ds.set_num_threads(2)
            {BIG_STEP}
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(code, imports="import numpy as np") == "0"


@linux
@needs_openmp
def test_default_thread_count():
    count = "print(ds.get_num_threads())"
    assert run_python(count, OMP_NUM_THREADS="1") == "1"
    assert run_python(count, OMP_NUM_THREADS="3") == "3"
    one_cpu = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {count}"
    assert run_python(one_cpu) == "1"
    with threadpoolctl.threadpool_limits(1):
        assert ds.get_num_threads() == 1


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "100000 100000"}, [1]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, []),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, [3]),
        (
            {
                "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [1],
        ),
        ({}, []),
    ],
)
def test_cpu_quota_of_a_container(files, quotas, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(_runtime.cpu_quotas(tmp_path)) == quotas


def test_a_quota_limits_the_default():
    code = """
        ds._runtime.cpu_quotas = lambda: [1]
        ds._runtime._set_up_threads()
        print(ds.get_num_threads())
    """
    assert run_python(code) == "1"


@needs_openmp
def test_our_thread_count_is_ours_alone():
    import torch

    before = torch.get_num_threads()
    ds.set_num_threads(before + 1)
    exec(BIG_STEP)
    assert (ds.get_num_threads(), torch.get_num_threads()) == (before + 1, before)
    for absurd in (0, 10**6, 1.5):
        with pytest.raises((TypeError, ValueError), match="n must be"):
            ds.set_num_threads(absurd)
