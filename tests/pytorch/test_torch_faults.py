"""What real PyTorch programs do to an optimizer, beyond calling `step`."""

import copy
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from downslope.torch import _binding
from support import run_python, through_a_file


def ones(*shape, dtype=torch.float32):
    param = torch.ones(*shape, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


@pytest.fixture
def bindings(monkeypatch):
    """The name of each tensor that is bound."""
    names, bind = [], _binding.BoundTensor
    monkeypatch.setattr(
        _binding, "BoundTensor", lambda name, *rest: names.append(name) or bind(name, *rest)
    )
    return names


def test_a_first_gradient_binds_that_tensor_alone(bindings):
    results = []
    for library in (dt, torch.optim):
        params = [torch.ones(3, requires_grad=True) for _ in range(20)]
        opt = library.Adam(params, 0.1)
        for param in params:
            param.grad = torch.ones(3)
            opt.step()
        results.append(params)
    assert_close(*results)
    assert len(bindings) == 20


def test_a_new_group_binds_its_own_tensors_alone(bindings):
    opt = dt.Adam([ones(3) for _ in range(5)])
    opt.step()
    opt.add_param_group({"params": ones(3)})
    opt.step()
    assert len(bindings) == 6


def test_replaced_data_is_followed_without_binding_or_leaking(bindings):
    def run(opt, params, steps):
        for _ in range(steps):
            opt.step()
            for param in params:
                param.data = param.data.clamp(0.5, 1)
        return params

    ours, theirs = [ones(3) for _ in range(10)], [ones(3) for _ in range(10)]
    opt = dt.Adam(ours, 0.01)
    assert_close(run(opt, ours, 20), run(torch.optim.Adam(theirs, 0.01), theirs, 20))
    assert len(bindings) == 10
    tracemalloc.start()
    try:
        run(opt, ours, 20)
        early = tracemalloc.get_traced_memory()[0]
        run(opt, ours, 500)
        assert tracemalloc.get_traced_memory()[0] - early < 5000  # A byte a tensor and step.
    finally:
        tracemalloc.stop()


def test_a_lazily_negated_gradient():
    a, b = (torch.tensor(1.0, requires_grad=True) for _ in range(2))
    (torch.complex(a, b).conj() - (2 + 3j)).abs().square().backward()
    assert b.grad.is_neg()
    dt.SGD([a, b], 0.1).step()
    assert (a.item(), b.item()) == pytest.approx((1.2, 0.2))


def test_lazily_negated_weights_and_state():
    results = []
    for library in (dt, torch.optim):
        w = torch.ones(3)._neg_view().requires_grad_()
        w.grad, opt = torch.ones(3), library.SGD([w], 0.1, momentum=0.5)
        opt.state[w]["momentum_buffer"] = torch.ones(3)._neg_view()
        opt.step()
        results.append([w.resolve_neg(), opt.state[w]["momentum_buffer"].resolve_neg()])
    assert_close(*results)


@pytest.mark.parametrize("layout", [torch.Tensor.clone, lambda g: g.t().contiguous().t()])
@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs PyTorch 2.10")
def test_a_float32_gradient_of_bfloat16_weights_keeps_its_digits(layout):
    w = ones(2, 3, dtype=torch.bfloat16)
    w.grad_dtype = None
    w.grad = layout(torch.full((2, 3), 1.003))
    opt = dt.Adam([w], betas=(0, 0))
    opt.step()
    assert_close(opt.state[w]["exp_avg"], w.grad, rtol=0, atol=0)


def test_a_scheduler_may_take_the_rate_below_zero():
    results = []
    for library in (dt, torch.optim):
        opt = library.Adam([w := ones(2)], 0.1)
        schedule = lr_scheduler.LinearLR(opt, 0.9, 0.0, 30)
        for _ in range(35):
            opt.step()
            schedule.step()
        schedule = lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10, anneal_strategy="linear")
        for _ in range(10):
            opt.step()
            schedule.step()
        assert opt.param_groups[0]["lr"] < 0
        opt.load_state_dict(opt.state_dict())
        opt.step()
        results.append(w)
    assert_close(*results)


@pytest.mark.parametrize(("name", "key"), [("Adam", "alpha"), ("SGD", "betas"), ("SGD", "eps")])
def test_other_peoples_keys_are_kept_and_ignored(name, key):
    w, twin = ones(2), ones(2)
    opt = getattr(dt, name)([{"params": w, key: "theirs", "mask": np.ones(3)}])
    reference = getattr(torch.optim, name)([twin])
    for _ in range(3):
        opt.step()
        reference.step()
        opt.state["n"] = 3
        opt.state[w]["history"] = np.arange(4)
        opt.load_state_dict(opt.state_dict())
    opt = copy.deepcopy(opt)
    (group,) = opt.param_groups
    assert_close(group["params"], [twin])
    assert (group[key], group["mask"].tolist(), opt.state["n"]) == ("theirs", [1, 1, 1], 3)
    assert opt.state[group["params"][0]]["history"].tolist() == [0, 1, 2, 3]


def test_a_model_is_freed_without_the_collector():
    def train():
        net = nn.Linear(2, 2)
        opt = dt.Adam(net.parameters(), average=ds.EMA())
        net(torch.ones(2)).sum().backward()
        opt.step()
        opt.load_state_dict(opt.state_dict())
        return weakref.ref(net.weight)

    train()  # PyTorch's first use imports modules, whose frames linger.
    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()


def test_a_model_that_holds_its_optimizer_and_a_hook_is_collected():
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.opt = dt.Adam(self.parameters())
            self.weight.register_hook(self.hook)

        def hook(self, gradient):
            return gradient

    net = Net()
    net(torch.ones(2)).sum().backward()
    net.opt.step()
    gone = weakref.ref(net)
    del net
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize(
    ("name", "share", "expected"),
    [
        ("Adam", "opt.step(); [t.zero_().share_memory_() for t in opt.state[p].values()]", -1),
        ("Adagrad", "opt.share_memory()", -0.1 * sum(t**-0.5 for t in range(1, 11))),
    ],
)
def test_processes_share_the_state(name, share, expected):
    code = f"""
        p = torch.zeros(3, requires_grad=True).share_memory_()
        p.grad, opt = torch.ones(3), dt.{name}([p], 0.1)
        {share}
        p.data.zero_()
        for _ in range(2):
            if os.fork() == 0:
                for _ in range(5):
                    opt.step()
                os._exit(0)
            os.wait()
        print(p[0].item(), opt.state[p]["step"].item())
    """
    printed = run_python(code, imports="import os, torch, downslope.torch as dt")
    assert [*map(float, printed.split())] == pytest.approx([expected, 10])


def test_an_average_resumes_when_parameters_take_turns():
    def run(pause):
        params = [ones(2), ones(2)]
        opt = dt.SGD(params, 0.1, average=ds.Polyak(1))
        for step in range(9):
            params[step % 2].grad, params[1 - step % 2].grad = torch.ones(2), None
            opt.step()
            if step == pause:
                saved, opt = through_a_file(opt.state_dict()), dt.SGD(params, average=ds.Polyak(1))
                opt.load_state_dict(saved)
        return opt.averaged

    assert_close(run(4), run(None), rtol=0, atol=0)
