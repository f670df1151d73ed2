"""Steps under wild gradients, beside other threads, and among objects that refer to each other."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import downslope as ds
from downslope._engine.storage import Encoded
from support import build, everything, posix, rules_with, run_python

BOUNDED_SETS = [ds.sets.Simplex(), ds.sets.L1Ball(), ds.sets.L2Ball(), ds.sets.Box(0, 0.5)]


@pytest.mark.parametrize("region", BOUNDED_SETS, ids=repr)
def test_a_huge_gradient_entry_leaves_the_weights_in_the_set(region, dtype):
    w = np.full(4, 0.25, dtype)
    ds.Adam(w, project=region).step([1e18, 0, 0, 1])
    assert region.contains(w)


@pytest.mark.parametrize("region", BOUNDED_SETS, ids=repr)
def test_no_gradient_takes_a_step_out_of_its_set(region, dtype, rng):
    widest = 18 if dtype is np.float32 else 150
    for rule in rules_with("set") * 6:
        size = rng.choice([2, 4, 9, 100])
        w = region.project(rng.random(size).astype(dtype))
        opt = build(rule, w, lr=10 ** rng.uniform(-3, 1), project=region)
        for _ in range(4):
            gradient = rng.standard_normal(size) * 10 ** rng.uniform(-widest, widest, size)
            gradient[rng.random(size) < 0.3] = 0
            if rng.random() < 0.3:
                gradient[rng.integers(size)] = rng.choice([np.nan, np.inf])
                with pytest.raises(FloatingPointError, match="NaN or infinite"):
                    opt.step(gradient)
            else:
                opt.step(gradient)
            assert region.contains(w), (rule, gradient, w)


def test_an_optimizer_in_a_cycle_is_collected():
    class Model:
        def __init__(self):
            self.w = np.ones(3)
            self.opt = ds.Adam(self.w, lr=self.rate, project=self)

        def rate(self, t):
            return 0.1

        def project(self, x):
            return x

    model = Model()
    model.opt.step(np.ones(3))
    weights = weakref.ref(model.w)
    del model
    gc.collect()
    assert weights() is None


def test_an_optimizer_needs_no_collector():
    gc.disable()
    try:
        opt = ds.Adam([np.ones(3)], average=ds.EMA(), project=ds.sets.L2Ball())
        opt.step([[1, 2, 3]])
        weights = weakref.ref(opt.params[0])
        del opt
        assert weights() is None
    finally:
        gc.enable()


def test_ctrl_c_in_the_middle_of_loading_waits_for_the_last_array(tmp_path, monkeypatch):
    opt = ds.Adam([np.ones(3) for _ in range(5)])
    opt.step([np.ones(3)] * 5)
    opt.save(tmp_path / "saved")
    saved, assign, calls = everything(opt), Encoded.assign, []
    opt.step([np.ones(3)] * 5)

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 9:
            raise KeyboardInterrupt
        assign(*arguments)

    monkeypatch.setattr(Encoded, "assign", interrupted)
    with pytest.raises(KeyboardInterrupt):
        opt.load(tmp_path / "saved")
    assert everything(opt) == saved


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copy_made_while_another_thread_steps_is_of_one_moment(duplicate):
    opt, done = ds.SGD([np.zeros(300_000) for _ in range(3)], 1), threading.Event()

    def keep_stepping():
        gradients = [np.ones(300_000)] * 3
        while not done.wait(1e-4):
            opt.step(gradients)

    thread = threading.Thread(target=keep_stepping)
    thread.start()
    try:
        seen = set()
        while len(seen) < 20:
            twin = duplicate(opt)
            assert_array_equal(twin.params, -twin.steps)
            seen.add(twin.steps)
    finally:
        done.set()
        thread.join()


@posix
def test_a_fork_while_another_thread_steps_gives_a_whole_optimizer():
    code = """
        import os, signal, threading, time
        g = np.ones(1 << 20)
        opt = ds.SGD(np.zeros(1 << 20), 1)
        def keep_stepping():
            while not done:
                opt.step(g)
                time.sleep(1e-4)
        done, thread = False, threading.Thread(target=keep_stepping)
        thread.start()
        for _ in range(20):
            time.sleep(0.002)
            if os.fork() == 0:
                signal.alarm(20)
                opt.step(g)
                os._exit(int(np.any(opt.params != -opt.steps)))
            print(os.wait()[1], end="")
        done = True
    """
    assert run_python(code) == "0" * 20
