"""state_dict, pickling, save and load."""

import copy
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds
from support import build, every_rule, everything, posix, run_python, taken_by

HERE = Path(__file__).parent
PATHS = [str(HERE), str(HERE.parent)]


def model(rule="adam"):
    """The optimizer that the files in data/ hold, after three steps of `train`."""
    params = {
        "W": np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4).T,
        "b/é": np.ones(70),
        7: np.array(0.5),
    }
    if rule in ("rowwise", "adafactor", "muon", "soap"):
        params = {key: np.array(w, order="C", ndmin=2) for key, w in params.items()}
    plateau = ds.schedules.Plateau(0.1, patience=1)
    overrides = {
        "W": taken_by(rule, project=ds.sets.L2Ball(1, axis=0), average=ds.EMA(0.9)),
        "b/é": taken_by(rule, state_dtype="bfloat16", lr=plateau),
    }
    if rule == "prodigy":  # It has one rate for all.
        del overrides["b/é"]["lr"]
    lr = ds.schedules.Warmup(ds.schedules.Cosine(0.1, 10), 2)
    keywords = taken_by(rule, lr=lr, average=ds.Polyak(1), l1=0.01)
    return build(rule, params, overrides=overrides, **keywords)


def train(opt, steps):
    for _ in range(steps):
        grads = {key: np.sin(w + opt.steps) for key, w in opt.params.items()}
        opt.step({**grads, 7: None if opt.steps == 1 else grads[7]})
        if plateau := opt._keywords["overrides"]["b/é"].get("lr"):
            plateau.step(1.0)
    return opt


def through_file(opt, rule, path):
    opt.save(path)
    resumed = model(rule)
    resumed.load(path)
    return resumed


def through_state_dict(opt, rule, path):
    resumed = model(rule)
    resumed.load_state_dict(opt.state_dict())
    for key, w in opt.params.items():
        resumed.params[key][...] = w
    return resumed


@every_rule
@pytest.mark.parametrize(
    "resume",
    [
        through_file,
        through_state_dict,
        lambda opt, *_: pickle.loads(pickle.dumps(opt)),
        lambda opt, *_: copy.deepcopy(opt),
    ],
)
def test_resuming_is_bit_identical_and_shares_nothing(rule, resume, tmp_path):
    first = train(model(rule), 3)
    resumed = resume(first, rule, tmp_path / "checkpoint")
    before = everything(resumed)
    train(first, 3)
    assert everything(resumed) == before
    assert everything(train(resumed, 3)) == everything(first)


def test_resuming_in_a_new_process(tmp_path):
    path = tmp_path / "run.npz"
    train(model(), 3).save(path)
    run_python(
        f"opt = model(); opt.load({str(path)!r}); train(opt, 3).save({str(path)!r})",
        imports=f"import sys; sys.path += {PATHS}; from test_checkpoints import *",
    )
    resumed = model()
    resumed.load(path)
    assert everything(resumed) == everything(train(model(), 6))


def test_an_assigned_rate_is_restored():
    first, second = ds.SGD(np.zeros(1), lr=1), ds.SGD(np.zeros(1), lr=1)
    first.lr = 0.25
    second.load_state_dict(first.state_dict())
    second.step([1])
    assert second.params[0] == -0.25


@pytest.mark.parametrize("name", ["format-1.npz", "format-1.pickle"])
def test_files_of_format_1_open(name):
    path, fresh = HERE.parent / "data" / name, train(model(), 3)
    if name.endswith("npz"):
        (opt := model()).load(path)
    else:
        opt = pickle.loads(path.read_bytes())
    assert opt.steps == 3
    for run in (opt, fresh):
        train(run, 2)
    for key in fresh.params:
        # The file's 16-bit moments may have been rounded differently on another instruction set.
        tolerance = 1e-3 if key == "b/é" else 1e-6
        assert_allclose(opt.params[key], fresh.params[key], atol=tolerance)
        assert_allclose(opt.averaged[key], fresh.averaged[key], atol=tolerance)


@posix
def test_the_file_is_a_plain_npz_at_the_exact_path(tmp_path):
    opt, path, link = train(model(), 1), tmp_path / "no-suffix", tmp_path / "latest"
    opt.save(path)
    path.chmod(0o640)
    link.symlink_to(path)
    train(opt, 1).save(link)
    assert sorted(tmp_path.iterdir()) == [link, path]
    assert path.stat().st_mode & 0o777 == 0o640
    with np.load(path, allow_pickle=False) as file:
        assert json.loads(file["header"].tobytes())["steps"] == 2
        assert np.array_equal(file["0/weights"], opt.params["W"])


@pytest.mark.parametrize("on_signal", ["SIG_IGN", "SIG_DFL"], ids=["disk full", "killed"])
def test_an_interrupted_save_leaves_the_old_file(on_signal, tmp_path):
    path, w = tmp_path / "run.npz", np.ones(100_000)
    ds.Adam(w).save(path)
    code = f"""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.{on_signal})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        ds.Adam(np.zeros(100_000)).save({str(path)!r})
    """
    assert run_python(code, check=False).returncode != 0
    w[:] = 5
    ds.Adam(w).load(path)
    assert np.all(w == 1)
    assert on_signal == "SIG_DFL" or list(tmp_path.iterdir()) == [path]


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    path, source = tmp_path / "run.npz", train(model(), 3)
    source.save(path)
    whole, opt = path.read_bytes(), model()
    before, refused = everything(opt), 0
    flips = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(0, len(whole), 7)]
    for damaged in flips + [whole[:i] for i in range(0, len(whole), 101)]:
        path.write_bytes(damaged)
        try:
            opt.load(path)
        except ValueError as error:
            refused += "cannot load the checkpoint" in str(error)
            assert everything(opt) == before
        else:  # The zip format has fields, such as dates, that hold none of the content.
            assert everything(opt) == everything(source)
            opt = model()
    assert refused > 0.8 * len(flips)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ds.AdamW([np.ones(3), np.ones(2)]), "saved by AdamW"),
        (ds.Adam([np.ones(3), np.ones(4)]), r"shape \(4,\)"),
        (ds.Adam([np.ones(3), np.ones(2, np.float32)]), "dtype float32"),
        (ds.Adam([np.ones(3)]), "parameters"),
        (ds.Adam([np.ones(3), np.ones(2)], amsgrad=True), "same options"),
        (ds.Adam([np.ones(3), np.ones(2)], average=ds.EMA(0.9)), "average"),
    ],
)
def test_state_of_another_optimizer_is_refused(other, message, tmp_path):
    opt = ds.Adam([np.zeros(3), np.zeros(2)])
    opt.step([np.ones(3), np.ones(2)])
    before = everything(opt)
    other.save(tmp_path / "other")
    with pytest.raises(ValueError, match=message):
        opt.load(tmp_path / "other")
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(other.state_dict())
    assert everything(opt) == before


def test_malformed_or_newer_state_is_refused():
    opt, state = model(), train(model(), 1).state_dict()
    before = everything(opt)
    for change, message in [({"format": 4}, "newer"), ({"steps": -1}, "step"), ({"lr": -1}, "lr")]:
        with pytest.raises(ValueError, match=message):
            opt.load_state_dict(state | change)
    with pytest.raises(ValueError, match="not downslope's"):
        opt.load_state_dict({"state": {}, "param_groups": []})
    assert everything(opt) == before


@pytest.mark.parametrize("member", ["header.npy", "0/exp_avg.npy"])
def test_an_absurd_declared_size_is_refused_unallocated(member, tmp_path):
    opt, claim = ds.Adam(np.ones(3)), io.BytesIO()
    opt.save(tmp_path / "good")
    header = {"descr": "|u1", "fortran_order": False, "shape": (2**60,)}
    np.lib.format.write_array_header_1_0(claim, header)
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, claim.getvalue() if name == member else good.read(name))
    with pytest.raises(ValueError, match=r"shape|header"):
        opt.load(tmp_path / "bad")
