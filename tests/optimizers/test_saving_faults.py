"""Saving at an awkward moment, and loading in other surroundings."""

import pickle
import shutil
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import downslope as ds
from support import everything, torch


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "own set"])
def test_a_save_at_any_line_of_a_step_is_whole_or_refused(name, tmp_path):
    """A signal handler may run between any two lines, as this tracer does."""
    if name == "own set":
        opt = ds.Adam(
            np.ones(3), 0.1, project=types.SimpleNamespace(project=lambda x: x.clip(0.85))
        )
    else:
        (opt := ds.ScheduleFreeAdamW(np.ones(3), 0.1)).train()
    seen, refused, whole = [], [], [everything(opt)]

    def trace(frame, event, _):
        try:
            seen.append(everything(opt))
        except RuntimeError as error:
            refused.append(str(error))
        return trace

    actions = [lambda: opt.step(np.ones(3))] * 2 + [getattr(opt, "eval", list)]
    for action in actions:
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(before)
        whole.append(everything(opt))
    assert all(state in whole for state in seen)
    assert refused
    assert all("in the middle of a step" in message for message in refused)


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_master_weights_arrive_in_a_wide_copy(wide, rng):
    narrow = rng.standard_normal(70).astype(np.float16)
    exact, gradient = np.float32(narrow), rng.standard_normal(70, np.float32)
    lean, reference = ds.Adam(narrow, 1e-4, master_weights=True), ds.Adam(exact, 1e-4)
    lean.step(gradient), reference.step(gradient)
    state = lean.state_dict()
    arrays = state["parameters"][0]["arrays"]
    arrays.update({name: arrays[name].astype(wide) for name in ("exp_avg", "exp_avg_sq")})
    ds.Adam(copy := narrow.astype(wide)).load_state_dict(state)
    assert_array_equal(copy, exact)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_pickle_opens_where_its_state_dir_cannot_be_made(library, tmp_path):
    def step(opt):
        if library == "numpy":
            opt.step(np.ones(3))
            return opt.params.tolist()
        (w,) = opt.param_groups[0]["params"]
        w.grad = torch.ones(3)
        opt.step()
        return w.tolist()

    kind, params = (ds.Adam, np.ones(3)) if library == "numpy" else (None, [torch.ones(3)])
    step(opt := (kind or ds.torch.Adam)(params, state_dir=tmp_path / "disk/state"))
    data, expected = pickle.dumps(opt), step(opt)
    del opt
    shutil.rmtree(tmp_path / "disk")
    (tmp_path / "disk").touch()
    with pytest.warns(RuntimeWarning, match="state is in memory"):
        assert step(pickle.loads(data)) == expected
