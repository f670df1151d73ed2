"""Run by torchrun: int8 state, master weights, `state_dir` and `step_in_backward` on two ranks."""

import itertools
import pickle
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import downslope.torch as dt
from support import leave_gloo, through_a_file

dist.init_process_group("gloo")
rank, mesh, folder = dist.get_rank(), init_device_mesh("cpu", (2,)), Path(sys.argv[1])
torch.manual_seed(0)
X, EXACT, numbers = torch.randn(6, 8, 100), {"rtol": 0, "atol": 0}, itertools.count()
INT8, MASTER = {"state_dtype": "int8"}, {"master_weights": True}


def model(dtype=torch.float32):
    """Its rows split unevenly, and the last layer leaves one rank with none."""
    torch.manual_seed(1)
    layers = nn.Linear(100, 71), nn.Tanh(), nn.Linear(71, 4100), nn.Tanh(), nn.Linear(4100, 1)
    return nn.Sequential(*layers).to(dtype)


def train(net, opt, steps=range(6), rows=slice(rank, None, 2), closes=lambda: None):
    for step in steps:
        batch = X[step, rows].to(next(net.parameters()).dtype)
        (net(batch) - batch[:, :1]).square().mean().backward()
        closes()
        opt.step()
        opt.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in net.parameters()]


def moved(params):
    pairs = zip(params, model(params[0].dtype).parameters(), strict=True)
    return torch.cat([(new.float() - old).flatten() for new, old in pairs])


def sharded(dtype, keywords, in_backward=False):
    net = model(dtype)
    for part in (net[0], net[2], net):
        fully_shard(part, mesh=mesh)
    opt = dt.AdamW(net.parameters(), **keywords)
    if in_backward:
        opt.step_in_backward()
    return net, opt


def through_a_checkpoint(source, target):
    path = folder / f"checkpoint-{next(numbers)}"
    checkpoint.save(dict(zip("mo", get_state_dict(*source), strict=True)), checkpoint_id=path)
    state = dict(zip("mo", get_state_dict(*target), strict=True))
    checkpoint.load(state, checkpoint_id=path)
    set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"])
    return target


def assert_freed(net):
    assert all(param.grad is None for param in net.parameters())


for dtype, keywords in (
    (torch.float32, INT8 | {"state_dir": str(folder / "state")}),
    (torch.bfloat16, INT8 | MASTER),
    (torch.float16, MASTER | {"eps": 1e-4}),
):
    whole = train(plain := model(dtype), dt.AdamW(plain.parameters(), **keywords), rows=slice(None))
    expected = train(*sharded(dtype, keywords))
    assert (moved(expected) - moved(whole)).norm() < 0.15 * moved(whole).norm()

    train(
        *(first := sharded(dtype, keywords, True)), range(3), closes=lambda: assert_freed(first[0])
    )
    resumed = through_a_checkpoint(first, sharded(dtype, keywords, True))
    assert_close(train(*resumed, range(3, 6)), expected, **EXACT)

    net = DistributedDataParallel(model(dtype))
    expected = train(net, ZeroRedundancyOptimizer(net.parameters(), dt.AdamW, **keywords))
    assert (moved(expected) - moved(whole)).norm() < 0.15 * moved(whole).norm()
    net = DistributedDataParallel(model(dtype))
    train(net, zero := ZeroRedundancyOptimizer(net.parameters(), dt.AdamW, **keywords), range(3))
    zero.consolidate_state_dict()
    saved = [through_a_file(zero.state_dict()) if rank == 0 else None]
    dist.broadcast_object_list(saved)
    (zero := ZeroRedundancyOptimizer(net.parameters(), dt.AdamW, **keywords)).load_state_dict(
        saved[0]
    )
    assert_close(train(net, zero, range(3, 6)), expected, **EXACT)

# Blocks lie within rows, so the codes of two ranks are those of one process.
net, opt = sharded(torch.float32, INT8)
net[2].bias.requires_grad_(False)
train(net, opt, range(3))
(plain := model())[2].bias.requires_grad_(False)
_, alone = through_a_checkpoint((net, opt), (plain, dt.AdamW(plain.parameters(), **INT8)))
for optimizer, source in ((opt, net), (alone, plain)):
    floats = dt.AdamW(source.parameters(), state_dtype=None)
    floats.load_state_dict(optimizer.state_dict())
    optimizer.mean = floats.state[source[0].weight]["exp_avg"]
assert opt.state[net[0].weight]["exp_avg_codes"].dtype == torch.int8
assert_close(opt.mean.full_tensor(), alone.mean, **EXACT)

with pytest.raises(ValueError, match="before they are reduced"):
    dt.AdamW(DistributedDataParallel(model()).parameters()).step_in_backward()

# Each rank holds one of two weights by hand, and so half of the gradient (3, 4).
w = torch.zeros(1)
w.grad, make = torch.tensor([3.0 + rank]), partial(dt.SGD, [w], 1.0, clip_norm=1)
(opt := make(process_group=dist.group.WORLD)).step()
assert (opt.last_step.grad_norm, w.item()) == pytest.approx((5, -(3 + rank) / 5))
assert "process_group" not in through_a_file(opt.state_dict())["param_groups"][0]
with pytest.raises(TypeError, match="cannot be pickled"):
    pickle.dumps(opt)
with pytest.raises(TypeError, match="process_group must be"):
    make(process_group=[0, 1])
leave_gloo(f"rank {rank} agrees")
