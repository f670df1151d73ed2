"""Run by torchrun: ours as the optimizer of DeepSpeed's ZeRO, on its CPU accelerator."""

import sys

import deepspeed
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt

deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
X = torch.randn(6, 8, 100)


def engine_of(stage, kind, **keywords):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(100, 200), nn.Tanh(), nn.Linear(200, 1))
    groups = [{"params": [*net[0].parameters()]}, {"params": [*net[2].parameters()], "lr": 0.01}]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=net, optimizer=kind(groups, **keywords), config=config)[0]


def train(engine, steps=range(6)):
    """Returns the predictions, since stage 3 holds no whole weights."""
    for step in steps:
        batch = X[step, rank::2]
        engine.backward((engine(batch) - batch[:, :1]).square().mean())
        engine.step()
    with torch.no_grad():
        return engine(X[0])


for stage in (1, 2, 3):
    expected = train(engine_of(stage, torch.optim.AdamW))
    assert_close(train(engine_of(stage, dt.AdamW)), expected)
    lean = train(engine := engine_of(stage, dt.AdamW, state_dtype="int8"))
    assert any("exp_avg_codes" in state for state in engine.basic_optimizer.state.values())
    assert_close(lean, expected, rtol=0, atol=0.03)

    train(engine := engine_of(stage, dt.AdamW, state_dtype="int8"), range(3))
    engine.save_checkpoint(f"{sys.argv[1]}/{stage}")
    (engine := engine_of(stage, dt.AdamW, state_dtype="int8")).load_checkpoint(
        f"{sys.argv[1]}/{stage}"
    )
    assert_close(train(engine, range(3, 6)), lean, rtol=0, atol=0)

for kind, keywords in (
    (dt.AdamW, {"clip_norm": 1}),
    (dt.LAMB, {}),
    (dt.SGD, {"project": ds.sets.L2Ball()}),
):
    with pytest.raises(ValueError, match="deepspeed"):
        train(engine_of(2, kind, **keywords))
print(f"rank {rank} agrees")
