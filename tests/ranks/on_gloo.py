"""Run by torchrun. Each wrapper must give the weights of one process that sees the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import downslope as ds
import downslope.torch as dt

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
X, Y = torch.randn(6, 8, 5).double(), torch.randn(6, 8, 1).double()


def model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).double()


def train(net, opt, rows=slice(rank, None, 2), steps=range(6)):
    for step in steps:
        opt.zero_grad()
        (net(X[step, rows]) - Y[step, rows]).square().mean().backward()
        opt.step()
    opt.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters()]


for keywords in (
    {},
    {"clip_norm": 0.1, "track": True, "average": ds.EMA(0.5)},
    {"project": ds.sets.Box(-0.2, 0.2), "l1": 0.01},
):
    keywords["lr"] = 0.05
    whole = dt.AdamW((net := model()).parameters(), **keywords)
    expected = train(net, whole, slice(None))

    net = DistributedDataParallel(model())
    torch.testing.assert_close(train(net, dt.AdamW(net.parameters(), **keywords)), expected)

    net = DistributedDataParallel(model())
    zero = ZeroRedundancyOptimizer(net.parameters(), dt.AdamW, **keywords)
    torch.testing.assert_close(train(net, zero), expected)
    assert zero.optim.last_step.step_norm == pytest.approx(whole.last_step.step_norm)
    zero.consolidate_state_dict()

    net = fully_shard(model(), mesh=mesh)
    train(net, opt := dt.AdamW(net.parameters(), **keywords), steps=range(3))
    resumed = dt.AdamW(net.parameters(), **keywords)
    resumed.load_state_dict(opt.state_dict())
    if len(keywords) == 1:
        set_optimizer_state_dict(net, resumed, get_optimizer_state_dict(net, opt))
    torch.testing.assert_close(train(net, resumed, steps=range(3, 6)), expected)
    assert resumed.last_step.grad_norm == pytest.approx(whole.last_step.grad_norm)
    torch.testing.assert_close([mean.full_tensor() for mean in resumed.averaged], whole.averaged)

with pytest.raises(ValueError, match="ties together entries on different ranks"):
    train(net, dt.SGD(net.parameters(), project=ds.sets.L2Ball()))
with pytest.raises(ValueError, match="norm over all parameters"):
    train(net, dt.SGD([*net.parameters(), nn.Parameter(torch.ones(1))], clip_norm=1))
print(f"rank {rank} agrees")
dist.destroy_process_group()
