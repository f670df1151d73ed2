"""Ours as the CPU optimizer of other libraries' offloading. `make test-offload` runs these."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import downslope.torch as dt
from support import through_a_file
from test_ranks import on_two_ranks

pytestmark = [pytest.mark.offload, pytest.mark.filterwarnings("ignore")]


def test_deepspeed(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert on_two_ranks("on_deepspeed.py", tmp_path).count("agrees") == 2


@pytest.fixture
def offload(monkeypatch):
    """torchao's class, with CPU tensors in place of a GPU's, and streams that do nothing."""
    from torchao.optim import cpu_offload

    empty_like = torch.empty_like
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])
    monkeypatch.setattr(torch, "empty_like", lambda t, pin_memory=False, **k: empty_like(t, **k))
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    return cpu_offload.CPUOffloadOptimizer


def train(offload, kind, **keywords):
    torch.manual_seed(0)
    net, X = torch.nn.Linear(100, 100), torch.randn(8, 100)
    opt = offload(net.parameters(), kind, minimal_size=0, **keywords)
    for _ in range(5):
        net(X).square().mean().backward()
        opt.step(), opt.zero_grad()
        opt.load_state_dict(through_a_file(opt.state_dict()))
    return net.state_dict()


def test_torchao(offload):
    expected = train(offload, torch.optim.AdamW)
    assert_close(train(offload, dt.AdamW), expected)
    assert_close(train(offload, dt.AdamW, state_dtype="int8"), expected, rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match="torchao steps a part of the model at a time"):
        train(offload, dt.AdamW, clip_norm=1)
