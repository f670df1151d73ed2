"""`state_dir`, and saving and loading without a second copy."""

import copy
import errno
import gc
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from support import everything, run_python, through_a_file

MEGABYTE = 2**20


def stepped(opt, steps=2):
    for _ in range(steps):
        for param in opt.param_groups[0]["params"]:
            param.grad = param.detach().cos()
        opt.step()
    return opt


def tensors(count=2):
    return [torch.linspace(k, k + 1, 8000).view(80, 100) for k in range(count)]


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_state_in_files_steps_as_in_memory(state_dtype, tmp_path):
    keywords, results = {"state_dtype": state_dtype, "average": ds.EMA(0.5)}, []
    for folder in (None, tmp_path / "new" / "folder"):
        opt = ds.Adam(np.linspace(0, 1, 9000), state_dir=folder, **keywords)
        opt.step(np.cos(opt.params))
        first, opt = opt, pickle.loads(pickle.dumps(opt))
        opt.step(np.cos(opt.params))
        results.append([everything(first), everything(opt)])
    assert results[0] == results[1]
    assert all(any(path.read_bytes()) for path in folder.iterdir())
    assert len([*folder.iterdir()]) == 2
    del first, opt
    gc.collect()
    assert not [*folder.iterdir()]


def test_tensors_in_files_load_copy_and_need_few_descriptors(tmp_path):
    expected = stepped(dt.Adam(tensors(200)), 5)
    opt = dt.Adam(params := tensors(200), state_dir=tmp_path)
    opt.step_in_backward()
    for param in params:
        param.requires_grad_().sin().sum().backward()
    opt.step()
    assert len([*tmp_path.iterdir()]) < 10
    opt.load_state_dict(through_a_file(opt.state_dict()))
    assert len([*tmp_path.iterdir()]) == 1
    twin = stepped(copy.deepcopy(stepped(opt)))
    assert len([*tmp_path.iterdir()]) == 2
    assert_close(twin.state_dict()["state"], expected.state_dict()["state"])
    assert "state_dir" not in opt.state_dict()["param_groups"][0]


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    opt = stepped(dt.Adam(tensors(), state_dir=tmp_path))
    before, fresh = through_a_file(opt.state_dict()), dt.Adam(tensors(), state_dir=tmp_path)
    monkeypatch.setattr(os, "posix_fallocate", full)
    for action in (
        lambda: ds.Adam(np.ones(9), state_dir=tmp_path),
        lambda: opt.load_state_dict(before),
        lambda: stepped(fresh),
    ):
        with pytest.raises(OSError, match="No space left on device: state_dir cannot hold"):
            action()
    assert_close(opt.state_dict()["state"], before["state"])
    assert_close(fresh.param_groups[0]["params"], tensors())
    monkeypatch.undo()
    assert_close(stepped(opt).state_dict()["state"], stepped(fresh, 4).state_dict()["state"])


def test_a_file_size_limit_and_a_bad_path(tmp_path):
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        ds.Adam(np.ones(10**5), state_dir={str(tmp_path)!r})
    """
    assert "File too large: state_dir cannot hold" in run_python(code, check=False).stderr
    assert not [*tmp_path.iterdir()]
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        ds.Adam(np.ones(1), state_dir=tmp_path / "file")
    with pytest.raises(TypeError, match="state_dir must be the path"):
        ds.Adam(np.ones(1), state_dir=3)


@pytest.mark.parametrize(("saved", "loaded"), [(None, None), (None, "int8"), ("int8", None)])
def test_arrays_are_saved_and_loaded_without_a_second_copy(saved, loaded, tmp_path):
    first, second = (ds.Adam(np.ones(2**24, np.float32), state_dtype=d) for d in (saved, loaded))
    first.step(np.ones(2**24, np.float32))
    state = first.state_dict()
    tracemalloc.start()
    first.save(tmp_path / "run")
    second.load(tmp_path / "run")
    second.load_state_dict(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * MEGABYTE  # Each array has 64. NumPy writes 16 at a time.
    assert np.array_equal(first.params, second.params)


def test_damage_in_the_last_byte_changes_nothing(tmp_path):
    (opt := ds.Adam(np.ones(10**5))).step(np.ones(10**5))
    opt.save(path := tmp_path / "run")
    opt.step(np.ones(10**5))
    content, before = bytearray(path.read_bytes()), everything(opt)
    content[content.index(b"PK\x01\x02", -1000) - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        opt.load(path)
    assert everything(opt) == before


@pytest.mark.memory
def test_tensors_are_loaded_without_a_second_copy():
    code = """
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        params = [torch.ones(2**22) for _ in range(4)]
        for param in params:
            param.grad = param.clone()
        theirs, ours = torch.optim.Adam(params, fused=True), ds.torch.Adam(params)
        theirs.step(), ours.step()
        before = peak()
        for state in (theirs.state_dict, ours.state_dict):
            ours.load_state_dict(state())
        print(peak() - before)
    """
    assert int(run_python(code, imports="import re, torch, downslope as ds")) < 16  # Of 128 MB.


def test_a_run_begun_in_torch_optim_goes_on_lean_and_comes_back():
    expected = stepped(torch.optim.AdamW(tensors()), 8)
    opt = stepped(torch.optim.AdamW(params := tensors()))
    for kind, keywords in (
        (dt.AdamW, {"state_dtype": "int8"}),
        (dt.AdamW, {}),  # It takes the saved one's state_dtype.
        (dt.AdamW, {"state_dtype": None}),
    ):
        saved, opt = through_a_file(opt.state_dict()), kind(params, **keywords)
        opt.load_state_dict(saved)
        is_lean = keywords.get("state_dtype", "int8") == "int8"
        names = {"exp_avg_codes", "exp_avg_scales"} if is_lean else {"exp_avg"}
        assert {name for name in stepped(opt).state[params[0]] if "sq" not in name} == {
            "step",
            *names,
        }
    torch.optim.AdamW(params).load_state_dict(opt.state_dict())
    assert_close(params, expected.param_groups[0]["params"], rtol=0, atol=1e-3)


def test_loading_leaves_an_earlier_state_dict_as_it_was():
    opt = stepped(dt.Adam(tensors(), state_dtype="int8"))
    backup, frozen = opt.state_dict(), through_a_file(opt.state_dict())
    opt.load_state_dict(stepped(dt.Adam(tensors()), 5).state_dict())
    stepped(opt)
    assert_close(backup["state"], frozen["state"], rtol=0, atol=0)


def test_codes_that_were_cast_to_floats_are_refused():
    opt = stepped(dt.Adam(params := tensors(), state_dtype="int8"))
    (theirs := torch.optim.Adam(params)).load_state_dict(opt.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()
    with pytest.raises(ValueError, match="must keep the integer ones"):
        opt.load_state_dict(theirs.state_dict())
