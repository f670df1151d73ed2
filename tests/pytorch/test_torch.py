"""`downslope.torch` behaves as torch.optim does."""

import copy
import inspect

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen_hess
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from support import linux, run_python, through_a_file

CASES = [
    ("SGD", {"lr": 0.05, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "foreach": True}),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    ("RMSprop", {"lr": 1e-3, "centered": True, "momentum": 0.5, "eps": 1e-5}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.01, "maximize": True}),
    (
        "Adam",
        {"lr": torch.tensor(2.0**-7).double(), "weight_decay": 0.1, "decoupled_weight_decay": True},
    ),
    ("AdamW", {"fused": True}),
    ("Adadelta", {"weight_decay": 0.01}),
    ("Adamax", {}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"lr": 0.01}),
    ("ASGD", {"t0": 4, "lambd": 0.01}),
    ("Rprop", {}),
    ("Adafactor", {"weight_decay": 0.1}),
]
NAMESAKES = [
    name for name in torch.optim.__all__ if getattr(dt, name) is not getattr(torch.optim, name)
]
every_case = pytest.mark.parametrize(("name", "keywords"), CASES)


class Net(nn.Module):
    """Channels-last and tied weights, a frozen one, and one that is used now and then."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.first, self.second = (
            nn.Conv2d(3, 4, 2),
            nn.Linear(16, 16),
            nn.Linear(16, 16),
        )
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False
        self.rare = nn.Parameter(torch.tensor(0.5))
        self.to(torch.float64, memory_format=torch.channels_last)

    def loss(self, step):
        x = torch.randn(8, 3, 3, 3, generator=torch.Generator().manual_seed(step)).double()
        y = self.second(self.first(self.conv(x).flatten(1)).tanh())
        return (y * (self.rare if step % 4 == 3 else 1) - 1).square().mean()


def train(net, opt, steps, after=lambda: None):
    for step in steps:
        opt.zero_grad()
        net.loss(step).backward()
        opt.step()
        after()
    return net.state_dict()


def pair(name, keywords):
    for library in (dt, torch.optim):
        net = Net()
        yield net, getattr(library, name)(net.parameters(), **copy.deepcopy(keywords))


@pytest.mark.parametrize("name", NAMESAKES)
def test_signatures_and_defaults(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters.values() for m in (dt, torch.optim)
    )
    assert [(p.name, p.kind, p.default) for p in ours][:-1] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@every_case
@pytest.mark.usefixtures("torch_in_float64")
def test_whole_runs_and_their_state(name, keywords):
    (net, opt), (twin, reference) = pair(name, keywords)
    assert_close(train(net, opt, range(30)), train(twin, reference, range(30)))
    ours, theirs = opt.state_dict(), reference.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    assert_close(
        ours["state"], {key: theirs["state"][key] for key in ours["state"]}, check_dtype=False
    )


@every_case
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.usefixtures("torch_in_float64")
def test_a_run_switches_libraries(name, keywords, first):
    runs, (whole, reference) = list(pair(name, keywords)), list(pair(name, keywords))[1]
    (net, opt), (later, successor) = runs[first], runs[1 - first]
    later.load_state_dict(train(net, opt, range(10)))
    successor.load_state_dict(through_a_file(opt.state_dict()))
    assert_close(train(later, successor, range(10, 20)), train(whole, reference, range(20)))


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "AdamW"])
def test_a_scheduler_that_changes_momentum(name):
    results = []
    for net, opt in pair(name, {}):
        schedule = lr_scheduler.OneCycleLR(opt, 0.01, total_steps=20)
        results.append(train(net, opt, range(19), schedule.step))
    assert_close(*results)


def test_groups_closures_hooks_and_edits():
    results = []
    for library in (dt, torch.optim):
        net, calls = Net(), []
        opt = library.Adam([{"params": net.conv.parameters(), "betas": (0.5, 0.9)}], 0.01)
        opt.register_step_pre_hook(lambda *_, calls=calls: calls.append("before"))
        opt.register_step_post_hook(lambda *_, calls=calls: calls.append("after"))
        train(net, opt, range(3))
        opt.add_param_group({"params": [net.first.weight, net.rare], "lr": 0.1})
        train(net, opt, range(3, 6))
        net.first.weight.data = net.first.weight.data.clone()
        train(net, opt, [6])
        net.first.weight.data = net.first.weight.data.t()
        opt.state[net.conv.bias]["exp_avg"] = torch.ones(4).double()
        train(net, opt, [7])
        opt.state[net.conv.bias]["exp_avg"].data = torch.zeros(4).double()
        train(net, opt, [8])
        opt.state[net.conv.bias]["step"].fill_(100)
        del opt.state[net.conv.weight]
        opt.param_groups[1]["weight_decay"] = 0.5
        with torch.no_grad():
            loss = opt.step(lambda net=net: (value := net.loss(9)).backward() or value)
        results.append((net.state_dict(), loss))
        assert calls == ["before", "after"] * 10
    assert_close(*results)


def test_backward_through_an_old_graph_fails():
    w = torch.ones(3, requires_grad=True)
    loss = (w * w).sum()
    loss.backward(retain_graph=True)
    dt.SGD([w]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "theirs", "keywords"),
    [
        ("SGD", "SGD", {}),
        ("SGD", "SGD", {"momentum": 0.9}),
        ("Adagrad", "Adagrad", {}),
        ("Adam", "SparseAdam", {"eps": 1e-12}),
        ("AdamW", None, {}),
    ],
)
def test_sparse_gradients(name, theirs, keywords):
    tables = []
    for kind in (getattr(dt, name), getattr(torch.optim, theirs or name)):
        torch.manual_seed(0)
        table = nn.Embedding(20, 3, sparse=bool(theirs) or not tables).double()
        opt = kind(table.parameters(), 0.1, **keywords)
        for _ in range(8):
            opt.zero_grad()
            table(torch.randint(20, (2, 4))).square().sum().backward()
            opt.step()
        tables.append(table.weight)
    assert_close(*tables)


@pytest.mark.parametrize(
    "keywords",
    [
        {"clip_norm": 0.1, "track": True, "average": ds.EMA(0.9)},
        {"l1": 0.5, "average": ds.Polyak(2), "state_dtype": "bfloat16"},
        {"project": ds.sets.L2Ball(0.5, axis=1), "clip_value": 0.3},
        {"project": ds.sets.NonNegative(), "eps_inside_sqrt": True},
    ],
)
@pytest.mark.parametrize("layout", ["C", "F", "channels last", "strided"])
def test_shared_keywords_equal_the_numpy_classes(keywords, layout, rng):
    array = rng.standard_normal((4, 3, 2, 2), np.float32)
    tensor = {
        "C": torch.tensor(array),
        "F": torch.from_numpy(array.copy("F")),
        "channels last": torch.tensor(array).contiguous(memory_format=torch.channels_last),
        "strided": torch.tensor(array.repeat(2, axis=0))[::2],
    }[layout].requires_grad_()
    opt, reference = dt.Adam([tensor], 0.1, **keywords), ds.Adam(array, 0.1, **keywords)
    for step in range(8):
        tensor.grad = torch.from_numpy(rng.standard_normal(array.shape, np.float32))
        opt.step()
        reference.step(tensor.grad.numpy())
        if step == 4:
            saved, opt = through_a_file(opt.state_dict()), dt.Adam([tensor], **keywords)
            opt.load_state_dict(saved)
    slack = 0.01 if "state_dtype" in keywords and layout not in ("C", "strided") else 1e-6
    assert_allclose(tensor.detach(), array, atol=slack)
    assert_allclose(opt.averaged[0], reference.averaged, atol=slack)
    assert opt.last_step.step_norm == pytest.approx(reference.last_step.step_norm)
    with opt.use_averaged():
        assert_array_equal(tensor.detach(), opt.averaged[0])
    assert_allclose(tensor.detach(), array, atol=slack)


def test_bfloat16_parameters_keep_small_steps_and_resume_exactly():
    def run(pause):
        w = torch.ones(100, 50, dtype=torch.bfloat16, requires_grad=True)
        opt, w.grad = dt.Adam([w], 1e-4), torch.ones(50, 100, dtype=torch.bfloat16).t()
        for step in range(500):
            opt.step()
            if step == pause:
                saved, opt = through_a_file(opt.state_dict()), dt.Adam([w])
                opt.load_state_dict(saved)
        return w.detach().float()

    assert run(None).mean().item() == pytest.approx(0.95, abs=1e-3)  # Plain rounding stays at 1.
    assert_array_equal(run(None), run(200))


def test_loading_copies_and_a_bad_state_changes_nothing():
    (net, opt), (other, twin) = (next(pair("Adam", {})) for _ in range(2))
    train(net, opt, range(5))
    twin.load_state_dict(opt.state_dict())
    before = copy.deepcopy(twin.state_dict())
    train(net, opt, range(5))
    wrong_shape, foreign = copy.deepcopy(before), torch.optim.SGD(other.parameters()).state_dict()
    wrong_shape["state"][1]["exp_avg"] = torch.ones(2)
    for state, message in ((wrong_shape, "has shape"), (foreign, "not saved by")):
        with pytest.raises(ValueError, match=message):
            twin.load_state_dict(state)
    assert_close(twin.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert twin.state_dict()["param_groups"] == before["param_groups"]
    clone = copy.deepcopy((net, opt))
    assert_close(train(*clone, range(5)), train(net, opt, range(5)), rtol=0, atol=0)


def test_bad_parameters_and_arguments():
    good = torch.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match=r"has dtype torch\.float8_e5m2"):
        dt.Adam([torch.ones(2, dtype=torch.float8_e5m2, requires_grad=True)], l1=1)
    elsewhere = torch.ones(2, device="meta", requires_grad=True)
    good.grad, elsewhere.grad = torch.ones(2), torch.ones(2, device="meta")
    opt = dt.Adam([good, elsewhere], clip_norm=1)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 is on meta.* has no clip_norm"):
        opt.step()
    assert (good.tolist(), len(opt.state)) == ([1, 1], 0)
    with pytest.raises(ValueError, match="all groups must agree"):
        dt.SGD([{"params": good}, {"params": [], "clip_norm": 1}]).step()
    for keywords, message in (
        ({"lr": -1}, "learning rate"),
        ({"betas": (1, 0)}, "beta parameter at index 0"),
        ({"differentiable": True, "track": True}, "differentiable.* has no track"),
    ):
        with pytest.raises(ValueError, match=message):
            dt.Adam([good], **keywords)
    with pytest.raises(TypeError, match="no keyword 'clip'"):
        dt.Adam([good], clip=1)
    good.grad[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        dt.SGD([good], on_nonfinite="raise").step()
    dt.SGD([good]).step()
    assert good.isnan().tolist() == [True, False]


def test_autograd_drives_minimize_and_the_diagnostics():
    def rosenbrock(x, a):
        return (a * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    fun, hessp = dt.value_and_grad(rosenbrock), dt.hessp(rosenbrock)
    result = ds.minimize(fun, np.zeros(5), (100,), jac=True, hessp=hessp)
    assert_allclose(result.x, 1, atol=1e-7)
    condition = ds.diagnostics.condition_number(lambda x, v: hessp(x, v, 100), result.x)
    assert condition == pytest.approx(np.linalg.cond(rosen_hess(result.x)))
    assert_array_equal(dt.hessp(torch.sum)([1, 2], [1, 1]), 0)
    with pytest.raises(ValueError, match="detached"):
        dt.value_and_grad(lambda x: x.detach().sum())([1.0])


@linux
@pytest.mark.parametrize("order", ["torch, downslope.torch", "downslope.torch, torch"])
def test_one_pool_of_threads_in_either_import_order(order):
    code = """
        torch.set_num_threads(1)
        assert downslope.get_num_threads() == 1
        torch.set_num_threads(2)
        w = torch.ones(1 << 20, requires_grad=True)
        opt = downslope.torch.Adam([w])
        (w * w).sum().backward()
        before = set(os.listdir("/proc/self/task"))
        for _ in range(5):
            opt.step()
            (w * w).sum().backward()
        print(before == set(os.listdir("/proc/self/task")))
    """
    assert run_python(code, imports=f"import os, {order}") == "True"
