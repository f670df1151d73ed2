"""Threads, forks, the floating-point mode and the choice of instruction set."""

import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import downslope as ds
from downslope import _threads
from downslope.linear._threads import in_threads
from support import IMPORTS, everything, linux, posix, run_python, state_arrays, torch

BIG_STEP = "ds.Adam(np.ones(1 << 20)).step(np.ones(1 << 20))"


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
    pytest.importorskip("torch")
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
def test_a_forked_child_steps_with_a_helper_of_its_own(before):
    if "torch" in before:
        pytest.importorskip("torch")
    code = f"""
        import os, signal
        {before}
        if os.fork() == 0:
            signal.alarm(30)
            import downslope as ds
            ds.set_num_threads(2)
            alone = len(os.listdir("/proc/self/task"))
            {BIG_STEP}
            os._exit(len(os.listdir("/proc/self/task")) - alone)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, imports="import numpy as np") == "1"


@linux
def test_a_step_does_not_wait_for_helpers_that_get_no_core():
    """A tracer freezes the helper while it sleeps. A barrier would wait for it for ever."""
    code = """
        import ctypes, os, signal, time
        ready, go = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            ds.set_num_threads(2)
            w, before = np.zeros(1 << 20), set(os.listdir("/proc/self/task"))
            opt = ds.SGD(w, lr=1)
            opt.step(np.ones_like(w))
            (helper,) = set(os.listdir("/proc/self/task")) - before
            while open(f"/proc/self/task/{helper}/stat").read().split(") ")[1][0] != "S":
                time.sleep(0.01)
            os.write(ready[1], helper.encode())
            os.read(go[0], 1)
            for _ in range(50):
                opt.step(np.ones_like(w))
            os.write(ready[1], str(np.unique(w)).encode())
            os._exit(0)
        os.close(ready[1])
        helper, seize, interrupt = int(os.read(ready[0], 99)), 0x4206, 0x4207
        trace = ctypes.CDLL(None).ptrace
        frozen = trace(seize, helper, None, None) == 0 == trace(interrupt, helper, None, None)
        os.write(go[1], b"x")
        print(frozen, os.read(ready[0], 99).decode())
    """
    frozen, weights = run_python(code).split()
    if frozen == "False":
        pytest.skip("this system does not let a process trace its child")
    assert weights == "[-51.]"


def test_callers_that_compete_for_the_helpers_get_the_same_bits():
    def run(seed):
        rng = np.random.default_rng(seed)
        params = [rng.standard_normal(rng.integers(1, 200_000)) for _ in range(4)]
        opt = ds.Adam(params, clip_norm=1, track=True)
        for _ in range(100):
            opt.step([*params[:2], None, params[3]])
        return everything(opt), opt.last_step

    ds.set_num_threads(1)
    expected = list(map(run, range(6)))
    ds.set_num_threads(7)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(6))) == expected


def test_helpers_compute_in_the_floating_point_mode_of_the_caller():
    """They were started inside a step, which flushes subnormal numbers."""
    ds.set_num_threads(2)
    exec(BIG_STEP)
    tiny = np.full(1 << 22, 1e-310)
    for _ in range(5):
        assert ds.sets.L2Ball(1e-308).project(tiny).all()


@linux
def test_default_thread_count():
    count = "print(ds.get_num_threads())"
    assert run_python(count, OMP_NUM_THREADS="1") == "1"
    assert run_python(count, OMP_NUM_THREADS="3") == "3"
    assert run_python(count, OMP_NUM_THREADS="100000") == str(max(64, 4 * os.cpu_count()))
    one_cpu = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {IMPORTS}"
    assert run_python(count, imports=one_cpu) == "1"


def test_threadpool_limits_hold_in_every_thread():
    before = ds.get_num_threads()
    with ThreadPoolExecutor(1) as pool:
        with threadpoolctl.threadpool_limits(1):
            assert ds.get_num_threads() == pool.submit(ds.get_num_threads).result() == 1
        assert ds.get_num_threads() == before


@pytest.mark.parametrize(("threads", "each"), [(3, 1), (7, 2)])
def test_the_tasks_of_a_fit_share_its_threads(threads, each):
    ds.set_num_threads(threads)
    assert in_threads(lambda k: (k, ds.get_num_threads()), range(4), 3) == [
        (k, each) for k in range(4)
    ]
    assert ds.get_num_threads() == threads


def test_an_error_in_one_task_ends_the_others():
    def task(k):
        started.append(k)
        return 1 / k

    ds.set_num_threads(2)
    started, abandoned = [], []
    with pytest.raises(ZeroDivisionError):
        in_threads(task, [0] * 2 + [1] * 50, 2, lambda: abandoned.append(True))
    assert abandoned
    assert set(started) == {0}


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
        (
            {
                "proc/self/cgroup": "2:cpuacct,cpu:/",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [2],
        ),
        ({}, []),
    ],
)
def test_cpu_quota_of_a_container(files, quotas, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(_threads.cpu_quotas(tmp_path)) == quotas


def test_a_quota_limits_the_default():
    code = """
        ds._threads.cpu_quotas = lambda: [1]
        ds._threads.set_default()
        print(ds.get_num_threads())
    """
    assert run_python(code) == "1"


def test_our_thread_count_is_ours_alone():
    before = torch.get_num_threads()
    ds.set_num_threads(before + 1)
    exec(BIG_STEP)
    assert (ds.get_num_threads(), torch.get_num_threads()) == (before + 1, before)
    for absurd in (0, 10**6, 1.5):
        with pytest.raises((TypeError, ValueError), match="n must be"):
            ds.set_num_threads(absurd)


def test_a_fit_where_threadpoolctl_sees_no_blas():
    code = """
        threadpoolctl.ThreadpoolController._load_libraries = lambda self: None
        X = np.random.default_rng(0).standard_normal((300, 5))
        print(ds.linear.Ridge(1e-9).fit(X, X @ np.arange(1, 6)).coef_.round(3))
    """
    assert run_python(code, imports=f"import threadpoolctl; {IMPORTS}") == "[1. 2. 3. 4. 5.]"


@posix
@pytest.mark.parametrize(
    "work",
    [
        "opt.step(w)",
        "projecting.step(w)",
        "opt.step(np.ones(2 << 20)[::2])",
        "ds.linear.LinearClassifier().fit(X, X[:, 0] > X[:, 1] ** 2)",
    ],
)
def test_the_process_may_exit_while_a_daemon_thread_works(work):
    code = f"""
        import threading, time, types
        w, X = np.ones(1 << 20), np.random.default_rng(0).standard_normal((20_000, 20))
        opt, begun = ds.Adam(w), threading.Event()
        projecting = ds.SGD(w.copy(), project=types.SimpleNamespace(project=np.abs))

        class Slow:  # Keeps the shutdown going until the thread has asked for the GIL.
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def work():
            while True:
                {work}
                begun.set()

        threading.Thread(target=work, daemon=True).start()
        begun.wait()
        __import__("sys").slow = Slow()
        print("leaving")
    """
    assert run_python(code) == "leaving"


@pytest.mark.memory
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_on_request():
    code = """
        import resource

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            bytearray(64 << 20)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        usual = min(faults() for _ in range(3))
        print(usual >= 32, ds.keep_freed_memory(), min(faults() for _ in range(3)))
    """
    assert run_python(code) == "True True 0"


@linux
@pytest.mark.memory
def test_another_allocator_is_left_alone(tmp_path):
    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    (tmp_path / "own.c").write_text("unsigned long malloc_usable_size(void* p) { return 0; }")
    subprocess.run(
        [compiler, "-shared", "-fPIC", "own.c", "-o", "own.so"], cwd=tmp_path, check=True
    )
    code = "print(ds.keep_freed_memory())"
    assert run_python(code, LD_PRELOAD=str(tmp_path / "own.so")) == "False"
