"""PyTorch's own table of optimizer cases, run on our classes, and what we hand back to PyTorch."""

import copy
import re
import warnings

import pytest
import schedulefree
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from support import skip_if_pytorch_lacks, through_a_file

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal import common_optimizers as cases

INFOS = [info for info in cases.optim_db if info.optim_cls is not torch.optim.LBFGS]
INPUTS = [
    pytest.param(info, case.kwargs, id=f"{info.name} {case.desc}")
    for info in INFOS
    for case in cases._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float64, info)
]
ERRORS = [
    pytest.param(info, case, id=f"{info.name} {case.optimizer_error_input.desc}")
    for info in INFOS
    for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]
# PyTorch refuses these for the sake of its foreach kernels. Our first release took them.
STILL_ACCEPTED = re.compile(
    "not supported for capturable=False and foreach=True|both floats or both"
)


def parameters(info, dtype):
    torch.manual_seed(0)
    shapes = [(5, 3), (2, 70)] + ([] if info.name == "Muon" else [(4,), (2, 3, 2)])
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def train(info, opt, steps, grad_mode=torch.no_grad):
    params = opt.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            grad = torch.randn_like(param) * (torch.rand(param.shape) < 0.8)
            param.grad = grad.to_sparse() if info.only_supports_sparse_grads else grad
        with grad_mode():
            opt.step()
    return params


@pytest.mark.usefixtures("torch_in_float64")
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("info", "keywords"), INPUTS)
def test_inputs(info, keywords):
    """Also with a switch to the other library half-way."""
    if torch.is_tensor(lr := keywords.get("lr")):  # Or SparseAdam rounds its rate to float32.
        keywords = keywords | {"lr": lr.double()}

    def run(*libraries):
        params, saved = parameters(info, torch.float64), None
        if keywords.get("differentiable"):
            params = [param.detach() for param in params]
        start = torch.cat([param.detach().flatten() for param in params])
        for k, library in enumerate(libraries):
            opt = getattr(library, info.name)(params, **copy.deepcopy(keywords))
            if saved:
                opt.load_state_dict(saved)
            train(info, opt, range(4 * k, 4 * k + 4))
            saved = through_a_file(opt.state_dict())
        return torch.cat([param.detach().flatten() for param in params]) - start, saved["state"]

    moved, state = run(torch.optim, torch.optim)
    for libraries in ((dt, dt), (dt, torch.optim), (torch.optim, dt)):
        ours = run(*libraries)
        if info.name == "Muon":  # PyTorch multiplies in bfloat16. test_modern_rules.py is exact.
            assert (ours[0] - moved).norm() < 0.03 * moved.norm()
        else:
            assert_close(ours[0], moved, rtol=0, atol=1e-12)
        assert_close(ours[1], state, check_dtype=False)


@pytest.mark.parametrize(("info", "case"), ERRORS)
def test_error_inputs(info, case):
    given, kind = case.optimizer_error_input, getattr(dt, info.name)
    params = parameters(info, torch.float32) if given.params is None else given.params
    if STILL_ACCEPTED.search(case.error_regex):
        before = params[0].clone()
        assert not torch.equal(train(info, kind(params, **given.kwargs), [0])[0], before)
    elif case.error_on is cases.OptimizerErrorEnum.STEP_ERROR:
        opt = kind(params, **given.kwargs)
        with pytest.raises(case.error_type, match=case.error_regex):
            opt.step()
    else:  # Warnings are errors here.
        with pytest.raises(case.error_type, match=case.error_regex):
            kind(params, **given.kwargs)


def test_every_name_of_torch_optim_exists():
    from downslope.torch.lr_scheduler import StepLR

    assert StepLR is torch.optim.lr_scheduler.StepLR
    for name in torch.optim.__all__:
        ours, theirs = getattr(dt, name), getattr(torch.optim, name)
        assert issubclass(ours, theirs) if name in {i.name for i in INFOS} else ours is theirs


@pytest.mark.parametrize("name", [i.name for i in INFOS if "differentiable" in i.supported_impls])
def test_a_differentiable_step_can_be_differentiated(name):
    results, calls = [], []
    for library in (dt, torch.optim):
        start = torch.tensor([1.0, 2.0], requires_grad=True)
        w = start.clone()
        opt = getattr(library, name)([w], 0.1, differentiable=True)
        opt.register_step_post_hook(lambda *_: calls.append(None))
        w.grad = start**2
        opt.step()
        results.append(torch.autograd.grad(w.sum(), start))
    assert_close(*results, equal_nan=True)
    assert len(calls) == 2


@pytest.mark.usefixtures("torch_in_float64")
@pytest.mark.parametrize(("info", "keywords"), [c for c in INPUTS if c.values[0].supports_complex])
def test_complex_inputs(info, keywords):
    results, keywords = [], {k: v for k, v in keywords.items() if k != "fused"}  # PyTorch refuses.
    for libraries in ((torch.optim, torch.optim), (dt, torch.optim), (torch.optim, dt)):
        params, saved = [param.detach() for param in parameters(info, torch.complex128)], None
        for library in libraries:
            opt = getattr(library, info.name)(params, **copy.deepcopy(keywords))
            if saved:
                opt.load_state_dict(saved)
            train(info, opt, range(3))
            saved = through_a_file(opt.state_dict())
        results.append(params)
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("info", "keywords"),
    [
        pytest.param(info, case.kwargs, id=f"{info.name} {case.desc}")
        for info in INFOS
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float16)
    ],
)
def test_float16_inputs(info, keywords):
    """PyTorch's own float16 arithmetic often gives NaN, so its float32 is the reference."""
    narrow = [param.detach() for param in parameters(info, torch.float16)]
    wide = [param.float() for param in narrow]
    ours = getattr(dt, info.name)(narrow, **copy.deepcopy(keywords))
    theirs = getattr(torch.optim, info.name)(wide, **copy.deepcopy(keywords))
    for step in range(3):
        for half, single in zip(train(info, ours, [step]), wide, strict=True):
            single.grad = half.grad.float()
        theirs.step()
    assert ours._internals.binding is not None
    # Each step may round by one unit in the last place.
    assert_close(narrow, wide, rtol=3 * 2**-10, atol=3 * 2**-10, check_dtype=False)


def test_another_device_goes_to_pytorch_and_the_cpu_comes_back():
    def run(library):
        here, there = torch.ones(2, requires_grad=True), torch.ones(2, device="meta")
        here.grad, opt = torch.ones(2), library.SGD([here, there], 0.1, momentum=0.5)
        opt.step()
        there.grad = torch.ones_like(there)
        opt.step()
        assert opt.state.pop(there)["momentum_buffer"].is_meta
        there.grad = None
        opt.step()
        return here, opt

    (ours, opt), (theirs, _) = run(dt), run(torch.optim)
    assert_close(ours, theirs)
    assert opt._internals.binding is not None
    with pytest.raises(TypeError, match="float8"):
        dt.Lion([torch.ones(1, dtype=torch.float8_e5m2, requires_grad=True)])


def test_hooks_and_the_profiler_see_a_step_once():
    class Subclass(dt.Adam):
        def step(self, closure=None):
            return super().step(closure)

    w, calls = torch.ones(1, requires_grad=True), []
    w.grad = torch.ones(1)
    with register_optimizer_step_pre_hook(lambda *seen: calls.append(seen[2])):
        dt.Adam([w]).step(closure=None)
        Subclass([w]).step()
    assert calls == [{"closure": None}, {}]
    with warnings.catch_warnings(action="ignore"), torch.profiler.profile() as profile:
        dt.Adam([w]).step()
    assert [event.name for event in profile.events()].count("Optimizer.step#Adam.step") == 1


@pytest.mark.filterwarnings("ignore")
def test_a_step_inside_torch_compile_and_under_a_gradient_scaler():
    w = torch.ones(2, requires_grad=True)
    opt, scaler = dt.SGD([w], 0.25, fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(w.sum()).backward()
    scaler.step(opt)
    torch.compile(lambda: opt.step(), backend="eager")()
    assert w.tolist() == [0.5, 0.5]


def test_sparse_adam_refuses_a_dense_gradient_and_averages_every_row():
    w = torch.ones(3, 2, requires_grad=True)
    w.grad, opt = torch.ones(3, 2), dt.SparseAdam([w], 0.5, average=ds.Polyak())
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        opt.step()
    for row in (0, 1):
        w.grad = (torch.arange(3) == row).float()[:, None].expand(3, 2).to_sparse(1)
        opt.step()
    assert_close(opt.averaged[0][:, 0], torch.tensor([0.5, (1 + w[1, 0].item()) / 2, 1]))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("Lion", {}), ("LAMB", {}), ("Adafactor", {}), ("Adagrad", {"rowwise": True}), ("Muon", {})],
)
@pytest.mark.parametrize("layout", ["C", "reversed"])
def test_equal_to_the_numpy_classes_in_any_layout(name, keywords, layout, rng, monkeypatch):
    skip_if_pytorch_lacks(name)
    monkeypatch.setattr(dt._peers.pytorch, "multiplies_bfloat16", lambda: False)
    array = rng.standard_normal((6, 4) if name == "Muon" else (6, 4, 3))
    tensor = torch.from_numpy(array.copy("C" if layout == "C" else "F"))
    keywords = keywords | {"lr": 0.1, "weight_decay": 0.1, "average": ds.EMA(0.5)}
    reference = getattr(ds, name.replace("grad", "Grad"))(array, **keywords)
    opt = getattr(dt, name)([tensor], **keywords)
    for _ in range(3):
        reference.step(gradient := rng.standard_normal(array.shape))
        tensor.grad = torch.from_numpy(gradient)
        opt.step()
        opt.load_state_dict(through_a_file(opt.state_dict()))
    assert_close(opt.averaged[0], torch.from_numpy(reference.averaged))


def test_muon_in_bfloat16_is_as_near_as_pytorchs(monkeypatch):
    skip_if_pytorch_lacks("Muon")
    info = next(info for info in INFOS if info.name == "Muon")

    def moved(library, narrow):
        monkeypatch.setattr(dt._peers.pytorch, "multiplies_bfloat16", lambda: narrow)
        opt = library.Muon([torch.zeros(40, 100, requires_grad=True)], 1.0)
        return train(info, opt, range(3))[0].detach()

    with monkeypatch.context() as patch:  # PyTorch's own formula, without its rounding.
        patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        to = torch.Tensor.to
        patch.setattr(torch.Tensor, "to", lambda self, **k: to(self, **k | {"dtype": self.dtype}))
        exact = moved(torch.optim, False)
    assert_close(moved(dt, False), exact, rtol=0, atol=1e-4)
    assert 0 < (moved(dt, True) - exact).norm() < 1.5 * (moved(torch.optim, True) - exact).norm()


@pytest.mark.parametrize("order", [(0, 0), (0, 1), (1, 0)])
def test_schedule_free_trades_state_with_its_package(order):
    kinds = dt.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree

    def run(order):
        params, saved = [torch.ones(3, dtype=torch.float64) for _ in range(2)], None
        for k in order:
            opt = kinds[k](params, 0.1, weight_decay=0.1, warmup_steps=3)
            if saved:
                opt.load_state_dict(saved)
            opt.train()
            for step in range(4):
                params[0].grad = params[0].sin()
                params[1].grad = params[1].cos() if step % 2 else None
                opt.step()
            opt.eval()
            saved = through_a_file(opt.state_dict())
        return params, saved["param_groups"]

    ours, theirs = run(order), run((1, 1))
    assert_close(ours[0], theirs[0])
    assert ours[1] == theirs[1]
