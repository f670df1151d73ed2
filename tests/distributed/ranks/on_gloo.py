"""Run by torchrun. Each wrapper must give the weights of one process that sees the whole batch."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import downslope as ds
import downslope.torch as dt
from support import leave_gloo, through_a_file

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
    whole = dt.AdamW((plain := model()).parameters(), **keywords)
    expected = train(plain, whole, slice(None))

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
    if "average" in keywords:  # A forward pass leaves gathered weights behind.
        net(X[0])
        with resumed.use_averaged(), whole.use_averaged():
            torch.testing.assert_close(net(X[0]), plain(X[0]))
        torch.testing.assert_close(net(X[0]), plain(X[0]))


def heads_take_turns(pause):
    heads = [nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))]
    keywords = {"lr": 0.1, "average": ds.Polyak(1), "project": ds.sets.Box(0, np.ones(3))}
    zero = ZeroRedundancyOptimizer(heads, dt.Adam, **keywords)
    for step in range(9):
        heads[step % 2].grad, heads[1 - step % 2].grad = torch.ones(3), None
        zero.step()
        if step == pause:
            zero.consolidate_state_dict()
            saved = [through_a_file(zero.state_dict()) if rank == 0 else None]
            dist.broadcast_object_list(saved)
            zero = ZeroRedundancyOptimizer(heads, dt.Adam, **keywords)
            zero.load_state_dict(saved[0])
    return heads, zero.optim.averaged


torch.testing.assert_close(heads_take_turns(4), heads_take_turns(None))


def through_a_checkpoint(pause, flatten, keywords, lose_the_count=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    net = fully_shard(model(), mesh=mesh)
    train(net, opt := dt.AdamW(net.parameters(), 0.05, **keywords), steps=range(3))
    if pause:
        folder = Path(sys.argv[1]) / f"{flatten}{lose_the_count}{keywords['average']}"
        saved = get_optimizer_state_dict(net, opt, options=options)
        if lose_the_count:
            del saved["param_groups"][0]["average_step"]
        checkpoint.save(saved, checkpoint_id=folder)
        opt = dt.AdamW(net.parameters(), 0.0, **keywords)
        state = get_optimizer_state_dict(net, opt, options=options)
        planner = checkpoint.DefaultLoadPlanner(allow_partial_load=lose_the_count)
        checkpoint.load(state, checkpoint_id=folder, planner=planner)
        set_optimizer_state_dict(net, opt, state, options=options)
    return train(net, opt, steps=range(3, 6)), [mean.full_tensor() for mean in opt.averaged]


for average in (ds.EMA(0.5), ds.Polyak(1)):
    keywords = {"average": average, "project": ds.sets.Box(-1, 1)}
    expected = through_a_checkpoint(False, False, keywords)
    torch.testing.assert_close(through_a_checkpoint(True, False, keywords), expected)
    torch.testing.assert_close(through_a_checkpoint(True, True, keywords), expected)
    torch.testing.assert_close(through_a_checkpoint(True, False, keywords, True), expected)

for make in (dt.NAdam, dt.ASGD, dt.Rprop, dt.Lion, partial(dt.Adagrad, rowwise=True), dt.Adagrad):
    expected = train(plain := model(), make(plain.parameters()), slice(None))
    train(net := fully_shard(model(), mesh=mesh), opt := make(net.parameters()), steps=range(3))
    set_optimizer_state_dict(
        net, resumed := make(net.parameters()), get_optimizer_state_dict(net, opt)
    )
    torch.testing.assert_close(train(net, resumed, steps=range(3, 6)), expected)


def matrices_under_muon(params):
    return dt.Muon([param for param in params if param.ndim == 2], 0.02)


dt._peers.pytorch.multiplies_bfloat16 = lambda: False
# SOAP rotates only the first matrix's columns, whose basis the first gradient decides.
soap = partial(dt.SOAP, lr=0.02, precondition_frequency=2, max_precond_dim=5)
whole_models = [partial(dt.MuonAdamW, lr=0.02, use_muon=True), partial(dt.Prodigy, d0=0.01)]
for make in (*whole_models, soap, *[matrices_under_muon] * hasattr(torch.optim, "Muon")):
    expected = train(plain := model(), make(plain.parameters()), slice(None))
    net = DistributedDataParallel(model())
    torch.testing.assert_close(train(net, make(net.parameters())), expected)
    if make is not matrices_under_muon:
        net = DistributedDataParallel(model())
        zero = ZeroRedundancyOptimizer(net.parameters(), make.func, **make.keywords)
        torch.testing.assert_close(train(net, zero), expected)
    if make is not soap:
        train(net := fully_shard(model(), mesh=mesh), opt := make(net.parameters()), steps=range(3))
        (resumed := make(net.parameters())).load_state_dict(opt.state_dict())
        torch.testing.assert_close(train(net, resumed, steps=range(3, 6)), expected)
train(net := fully_shard(model(), mesh=mesh), dt.SGD(net.parameters()), steps=[0])
for make in (dt.Adafactor, dt.LAMB, dt.SOAP):
    with pytest.raises(ValueError, match=f"sharded along an axis over which {make.__name__} sums"):
        train(net, make([net[0].weight]))

with pytest.raises(ValueError, match="ties together entries on different ranks"):
    train(net, dt.SGD(net.parameters(), project=ds.sets.L2Ball()))
with pytest.raises(ValueError, match="norm over all parameters"):
    train(net, dt.SGD([*net.parameters(), nn.Parameter(torch.ones(1))], clip_norm=1))
leave_gloo(f"rank {rank} agrees")
