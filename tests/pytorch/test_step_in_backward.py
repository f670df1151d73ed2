"""`step_in_backward` in plain PyTorch. Other files have it under trainers."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import downslope as ds
import downslope.torch as dt
from support import skip_if_pytorch_lacks, through_a_file

EXACT = {"rtol": 0, "atol": 0}


class Network(nn.Module):
    """It has tied weights, a layer that some batches skip, and one that none uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(70, 64)
        self.sometimes, self.never = nn.Linear(64, 64, False), nn.Linear(64, 64, False)

    def forward(self, batch):
        hidden = self.table(torch.arange(batch, batch + 5))
        hidden = self.sometimes(hidden) if batch % 3 else hidden
        return (hidden @ self.table.weight.T).float().logsumexp(1).mean()


def train(name, keywords, in_backward, accumulate=1, dtype=torch.float32):
    net = Network().to(dtype)
    opt = getattr(dt, name)(net.parameters(), 0.01, track=True, **keywords)
    getattr(opt, "train", list)()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    if in_backward:
        opt.step_in_backward(accumulate)
    for batch in range(11):
        net(batch).backward()
        if batch % accumulate == accumulate - 1:
            assert (net.table.weight.grad is None) == in_backward
        elif batch < 10:
            continue
        opt.step(), scheduler.step(), opt.zero_grad()
    return net.state_dict(), opt.state_dict()["state"], opt.averaged, opt.last_step


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    ("name", "keywords", "dtype"),
    [
        *((name, {}, torch.float32) for name in ("NAdam", "ASGD", "Rprop", "Adagrad", "Muon")),
        *((name, {}, torch.float32) for name in ("Adafactor", "LAMB", "ScheduleFreeAdamW")),
        ("SGD", {"momentum": 0.9, "l1": 0.01, "average": ds.SWA(1, 2)}, torch.float32),
        ("Adam", {"project": ds.sets.L2Ball(axis=1), "clip_value": 0.01}, torch.float64),
        ("AdamW", {"state_dtype": "int8", "average": ds.EMA(0.5)}, torch.bfloat16),
        ("Lion", {"master_weights": True, "on_nonfinite": "raise"}, torch.float16),
    ],
)
def test_the_same_bits_as_the_ordinary_loop(name, keywords, dtype, accumulate):
    skip_if_pytorch_lacks(name)
    *early, early_info = train(name, keywords, True, accumulate, dtype)
    *usual, info = train(name, keywords, False, accumulate, dtype)
    assert_close(early, usual, **EXACT)
    assert vars(early_info) == pytest.approx(vars(info), rel=1e-12)


def test_sparse_gradients_and_weights_with_gaps():
    def run(in_backward):
        torch.manual_seed(0)
        table, gaps = nn.Embedding(9, 4, sparse=True), torch.ones(8)[::2].requires_grad_()
        opt = dt.AdamW([table.weight, gaps], 0.1, lazy_rows=True)
        if in_backward:
            opt.step_in_backward()
        for row in (1, 5, 1):
            (table(torch.tensor(row)) @ gaps).backward()
            opt.step(), opt.zero_grad()
        opt.catch_up()
        return table.weight, gaps

    assert_close(run(True), run(False), **EXACT)


@pytest.fixture
def pair():
    """Two weights, whose gradients are complete in this order, and their optimizer."""
    first, second = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    opt = dt.SGD([first, second], 0.25, on_nonfinite="raise", average=ds.Polyak())
    return first, second, opt, opt.step_in_backward()


def test_removing_it_or_dropping_the_optimizer(pair):
    w, _, opt, handle = pair
    w.sum().backward()
    handle.remove()
    opt.step()
    w.sum().backward()
    assert (w.item(), w.grad.item()) == (0.75, 1)
    dt.SGD([w], 1.0).step_in_backward()
    w.sum().backward()
    assert (w.item(), w.grad.item()) == (0.75, 2)


def test_a_second_pass_without_a_step_is_refused(pair):
    w, _, opt, _ = pair
    w.sum().backward()
    with pytest.raises(RuntimeError, match="give accumulate the number of passes"):
        w.sum().backward()
    with pytest.raises(RuntimeError, match="has taken this step already"):
        opt.step()
    opt.zero_grad(), opt.step()
    w.sum().backward()
    assert w.item() == 0.5


@pytest.mark.parametrize("recovery", ["step", "load"])
def test_after_a_backward_pass_that_raises(pair, recovery):
    first, second, opt, _ = pair
    saved, inner = through_a_file(opt.state_dict()), second * 1
    inner.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (inner * 1 + first).backward()
    assert (first.item(), second.item()) == (0.75, 1)
    opt.zero_grad()
    opt.step() if recovery == "step" else opt.load_state_dict(saved)
    (first + second).backward()
    opt.step()
    assert (first.item(), second.item()) == (0.5, 0.75)
    assert opt.averaged[0].item() == (0.625 if recovery == "step" else 0.5)


def test_a_gradient_that_is_not_finite_is_reported_by_step(pair):
    first, second, opt, _ = pair
    (first + torch.nan * second).backward()
    with pytest.raises(FloatingPointError, match="parameter 1 has NaN"):
        opt.step()
    second.sum().backward(), opt.step()
    assert (first.item(), second.item()) == (0.75, 0.75)


def test_a_rate_that_comes_too_late_is_reported(pair):
    w, _, opt, _ = pair
    w.sum().backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="lr was changed after the backward pass"):
        opt.step()
    w.sum().backward(), opt.step()
    assert w.item() == 0.25


def test_later_groups_closures_and_the_average(pair):
    w, _, opt, _ = pair
    late, frozen = torch.ones(1, requires_grad=True), torch.ones(1)
    opt.add_param_group({"params": [late, frozen]})
    frozen.requires_grad_()
    opt.step(lambda: (w + late + frozen).backward())
    assert (late.item(), late.grad, frozen.item()) == (0.75, None, 0.75)
    with opt.use_averaged(), pytest.raises(RuntimeError, match="inside use_averaged"):
        w.sum().backward()


def test_shared_weights_under_activation_checkpointing(pair):
    w, _, opt, _ = pair

    def loss(**keywords):
        x = torch.ones(1, requires_grad=True)
        return checkpoint(w.mul, checkpoint(w.mul, x, **keywords), **keywords)

    loss(use_reentrant=False).backward(), opt.step()
    assert w.item() == 0.5
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss(use_reentrant=True).backward()


@pytest.mark.parametrize(
    ("keywords", "accumulate", "message"),
    [
        ({"clip_norm": 1}, 1, "need all gradients at once"),
        ({"on_nonfinite": "skip"}, 1, "need all gradients at once"),
        ({"differentiable": True}, 1, "differentiable"),
        ({}, 0, "accumulate must be at least 1"),
    ],
)
def test_what_is_refused(keywords, accumulate, message):
    with pytest.raises(ValueError, match=message):
        dt.SGD([torch.ones(1, requires_grad=True)], **keywords).step_in_backward(accumulate)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", [torch.Tensor.detach, lambda w: w.data, lambda w: w.item(), None])
def test_a_recomputation_may_not_read_a_stepped_weight(pair, reentrant, read):
    later, earlier, opt, _ = pair

    def block(x):
        with torch.no_grad():
            factor = read(later) if read else len(later)
        return (earlier * x * factor).square()

    loss = later * checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    if read:
        with pytest.raises(RuntimeError, match="had already stepped"):
            loss.backward()
    else:  # It reads only the shape.
        loss.backward()
    opt.zero_grad(), opt.step()
    assert (type(later), later.item(), earlier.item()) == (torch.Tensor, 0.75, 1 if read else 0.5)


def test_hooks_and_the_program_may_read_a_stepped_weight():
    net, seen = nn.Linear(1, 1), []
    (opt := dt.SGD(net.parameters(), 0.25)).step_in_backward()
    net.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.item()))
    net(torch.ones(1)).backward()
    assert seen == [copy.deepcopy(net).weight.item()]
    assert type(net(torch.ones(1))) is torch.Tensor
    opt.step()
    assert {type(param) for param in net.parameters()} == {nn.Parameter}


@pytest.mark.parametrize("clear", ["optimizer", "model", "zeros"])
def test_a_window_that_is_dropped_counts_for_nothing(clear):
    def run(in_backward):
        net = Network()
        opt = dt.Adam(net.parameters(), 0.01)
        if in_backward:
            opt.step_in_backward(accumulate=2)
        for _ in range(3):
            (opt if clear == "optimizer" else net).zero_grad(set_to_none=clear != "zeros")
            for batch in (1, 2, 4):
                net(batch).backward()
                if batch == 2:
                    assert (net.table.weight.grad is None) == in_backward
                    opt.step(), opt.zero_grad()
        return net.state_dict()

    assert_close(run(True), run(False), **EXACT)


def test_half_a_step_is_not_saved(pair):
    w, _, opt, _ = pair
    w.sum().backward()
    with pytest.raises(RuntimeError, match="in the middle of a step"):
        opt.state_dict()
    opt.step()
    assert opt.state_dict()["state"][0]["step"] == 1


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_ddp_on_one_rank_is_refused_before_any_step(wrapped_first):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )

    def train():
        wrapped = nn.parallel.DistributedDataParallel(net) if wrapped_first else None
        opt.step_in_backward()
        wrapped = wrapped or nn.parallel.DistributedDataParallel(net)
        wrapped(torch.ones(2)).backward()

    try:
        opt = dt.SGD((net := nn.Linear(2, 1)).parameters(), 0.1)
        before = net.weight.detach().clone()
        with pytest.raises(ValueError, match="even on one rank"):
            train()
        assert_close(net.weight, before, **EXACT)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_traces_none_of_our_code():
    def run(compiled):
        net, graphs = Network(), []
        (opt := dt.Adam(net.parameters(), 0.01)).step_in_backward()

        def step():
            net(1).backward()
            opt.step()

        torch.compiler.reset()
        step = torch.compile(step, backend=lambda g, _: graphs.append(g) or g) if compiled else step
        step(), step()
        return net.state_dict(), len(graphs)

    (actual, graphs), (expected, _) = run(True), run(False)
    assert_close(actual, expected, **EXACT)
    assert graphs == 1
