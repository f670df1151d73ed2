"""Saving over other things, and loading what is damaged, huge or from another process."""

import io
import json
import os
import stat
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import downslope as ds
from support import everything, posix, run_python


@pytest.fixture
def opt():
    opt = ds.Adam({"w": np.ones(3)})
    opt.step({"w": np.ones(3)})
    return opt


@posix
def test_a_pipe_is_never_replaced(opt, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for target in (pipe, link):
        with pytest.raises(OSError, match="Not a regular file"):
            opt.save(target)
    assert pipe.is_fifo()
    assert sorted(tmp_path.iterdir()) == [link, pipe]


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_a_file_is_never_more_open_than_its_target(mode, opt, tmp_path, monkeypatch):
    (target := tmp_path / "saved").touch()
    target.chmod(mode)
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_mode) or fsync(fd))
    opt.save(target)
    while_written, directory = synced
    assert stat.S_IMODE(while_written) & ~mode == 0
    assert stat.S_ISDIR(directory)
    assert stat.S_IMODE(target.stat().st_mode) == mode


def test_a_file_system_without_permissions(opt, tmp_path, monkeypatch):
    def unsupported(*_):
        raise PermissionError

    (target := tmp_path / "saved").touch()
    monkeypatch.setattr(os, "chmod", unsupported)
    monkeypatch.setattr(os, "chown", unsupported, raising=False)
    opt.save(target)
    (twin := ds.Adam({"w": np.zeros(3)})).load(target)
    assert everything(twin) == everything(opt)


@pytest.mark.parametrize("archive_agrees", [False, True])
def test_a_small_file_that_claims_a_huge_header(archive_agrees, opt, tmp_path):
    claim = {"descr": "|u1", "fortran_order": False, "shape": (2_500_000_000,)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), claim)
    with zipfile.ZipFile(path := tmp_path / "saved", "w") as archive:
        archive.writestr("header.npy", member.getvalue())
    if archive_agrees:
        content = bytearray(path.read_bytes())
        size_field = content.rindex(b"PK\1\2") + 24
        struct.pack_into("<I", content, size_field, member.tell() + claim["shape"][0])
        path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            opt.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("field", ["lr", "steps"])
def test_a_saved_number_beyond_all_floats(field, opt, tmp_path):
    opt.save(path := tmp_path / "saved.npz")
    with np.load(path) as file:
        members = dict(file)
    header = json.loads(members["header"].tobytes()) | {field: 10**400}
    np.savez(path, **members | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    before = everything(opt)
    with pytest.raises(ValueError, match=r"the saved (lr is too large|step count must be at most)"):
        opt.load(path)
    assert everything(opt) == before


def test_keys_that_are_plain_objects_load_in_another_process(tmp_path):
    build = (
        "opt = ds.SGD({object(): np.zeros(1), frozenset('abcd'): np.zeros(1), len: np.zeros(1)})"
    )
    path = str(tmp_path / "saved")
    step = "opt.lr = 1; opt.step(dict(zip(opt.params, [[1], [2], [3]])))"
    run_python(f"{build}; {step}; opt.save({path!r})", PYTHONHASHSEED="1")
    load = f"others = [object() for _ in range(99)]; {build}; opt.load({path!r})"
    printed = run_python(f"{load}; print(*opt.params.values())", PYTHONHASHSEED="2")
    assert printed == "[-1.] [-2.] [-3.]"


def test_keys_that_print_alike_are_refused(tmp_path):
    class Key:
        def __repr__(self):
            return "key"

    with pytest.raises(ValueError, match="both written key"):
        ds.SGD({Key(): np.ones(1), Key(): np.ones(1)}).save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())
