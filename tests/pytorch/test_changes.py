"""What a program changes between steps is followed, on the shortcut too, and in a resumed run."""

import copy
import pickle
import threading
import types

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from downslope.torch._peers import lookup, pytorch
from support import linux, run_python, through_a_file

EXACT = {"rtol": 0, "atol": 0}


def swap_data(params, opt):
    params[0].data, params[1].data = params[1].data, params[0].data


CHANGES = {
    "rate": lambda params, opt: opt.param_groups[0].update(lr=0.3),
    "rate as a tensor": lambda params, opt: opt.param_groups[0].update(lr=torch.tensor(0.25)),
    "betas": lambda params, opt: opt.param_groups[0].update(betas=(0.5, 0.6)),
    "decay as the rate": lambda _, opt: (g := opt.param_groups[0]).update(weight_decay=g["lr"]),
    "another group": lambda _, opt: opt.param_groups.append(opt.param_groups.pop() | {"eps": 1.0}),
    "fewer parameters": lambda params, opt: opt.param_groups[0]["params"].pop(),
    "no state": lambda params, opt: opt.state.clear(),
    "state's data": lambda p, opt: [s["exp_avg"].set_(torch.ones(5)) for s in opt.state.values()],
    "count": lambda params, opt: opt.state[params[0]]["step"].fill_(50),
    "weights' data": lambda params, opt: [setattr(p, "data", 2 * p.data) for p in params],
    "swapped data": swap_data,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pause", [1, 40])
def test_a_change_while_a_parameter_is_idle(change, pause):
    """An idle parameter is looked at only now and then."""

    def run(library):
        torch.manual_seed(0)
        params = [torch.randn(5, requires_grad=True) for _ in range(3)]
        opt = library.Adam(params, 0.1)
        for step in range(6 + pause):
            for k, param in enumerate(params):
                param.grad = None if k == 1 and 3 <= step < 3 + pause else torch.randn(5)
            if step == 3:
                CHANGES[change](params, opt)
            opt.step()
        return params

    assert_close(run(dt), run(torch.optim))


def test_the_shortcut_reports_errors_and_marks_the_weights():
    w = torch.ones(2, requires_grad=True)
    opt, w.grad = dt.SGD([w], 0.25, on_nonfinite="raise"), torch.ones(2)
    opt.step(), opt.step()
    loss, w.grad = w.square().sum(), torch.tensor([1, torch.nan])
    with pytest.raises(FloatingPointError):
        opt.step()
    assert w.tolist() == [0.25, 0.5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("how", ["state dict", "pickle", "replaced state"])
@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_l1_resumes_exactly_under_a_changing_momentum(name, how):
    def run(pause):
        torch.manual_seed(0)
        w = torch.randn(50, dtype=torch.float64)
        opt = getattr(dt, name)([w], 0.1, momentum=0.9, l1=0.05)
        schedule = OneCycleLR(opt, 0.02, total_steps=30)
        for step in range(30):
            w.grad = torch.randn_like(w)
            opt.step(), schedule.step()
            if step == pause and how == "state dict":
                opt.load_state_dict(through_a_file(opt.state_dict()))
            elif step == pause and how == "pickle":
                w, opt, progress = pickle.loads(pickle.dumps((w, opt, schedule.state_dict())))
                (schedule := copy.copy(schedule)).load_state_dict(progress)
                schedule.optimizer = opt
            elif step == pause:
                opt.state[w]["momentum_buffer"] = opt.state[w]["momentum_buffer"].clone()
        return w

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "warnings.warn", lambda *_, **__: None
        )  # A copy's step is not the scheduler's.
        assert_close(run(11), run(None), **EXACT)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_first", [True, False])
def test_master_weights_arrive_in_a_float32_copy(half, model_first):
    torch.manual_seed(0)
    narrow = torch.randn(70).to(half)
    exact, narrow.grad = narrow.float(), torch.randn(70).to(half)
    exact.grad = narrow.grad.float()
    lean, reference = dt.Adam([narrow], 1e-4, master_weights=True), dt.Adam([exact], 1e-4)
    for _ in range(3):
        lean.step(), reference.step()
    wide = narrow.float() if model_first else torch.randn(70)
    (opt := dt.Adam([wide])).load_state_dict(through_a_file(lean.state_dict()))
    if model_first:
        assert_close(wide, exact, **EXACT)
    else:
        wide.copy_(narrow)
    wide.grad = exact.grad
    opt.step(), reference.step()
    assert_close(wide, exact, **EXACT)


@pytest.mark.parametrize(
    "cast", [lambda net: net.bfloat16().float(), nn.Module.bfloat16, nn.Module.double]
)
@pytest.mark.parametrize("name", ["AdamW", "ScheduleFreeAdamW"])
def test_the_weights_come_back_after_a_cast_inside_use_averaged(name, cast):
    def run(looks):
        torch.manual_seed(0)
        net, keywords = nn.Linear(4, 4), {"average": ds.EMA(0.5)} if name == "AdamW" else {}
        opt = getattr(dt, name)(net.parameters(), 0.1, **keywords)
        getattr(opt, "train", list)()
        for step in range(5):
            net(torch.ones(4)).square().sum().backward()
            opt.step()
            if looks and step == 2:
                with opt.use_averaged():
                    cast(net)
            opt.zero_grad()
        return net.state_dict(), opt.averaged

    assert_close(run(True), run(False), **EXACT)


def test_a_cast_is_taken_back_before_any_average_has_begun():
    before = copy.deepcopy(net := nn.Linear(4, 4))
    with dt.Adam(net.parameters(), average=ds.Polyak(5)).use_averaged():
        net.bfloat16()
    assert_close(net.state_dict(), before.state_dict(), **EXACT)


def test_a_set_may_not_load_in_the_middle_of_a_step():
    own_set = types.SimpleNamespace(project=lambda x: opt.load_state_dict(saved) or x)
    opt = dt.SGD([w := torch.ones(2)], project=own_set)
    saved, w.grad = opt.state_dict(), torch.ones(2)
    with pytest.raises(RuntimeError, match="cannot load in the middle of a step"):
        opt.step()


class Boxed(torch.Tensor):
    """It has no memory of its own, as a quantized tensor has none."""

    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        unboxed = (arg.inner if isinstance(arg, cls) else arg for arg in args)
        result = function(*unboxed, **kwargs or {})
        return cls(result) if isinstance(result, torch.Tensor) else result

    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("boxed_weights", [False, True])
def test_wrapper_subclasses_step_as_in_pytorch(boxed_weights):
    def run(library):
        w = Boxed(plain := torch.ones(3)) if boxed_weights else (plain := torch.ones(3))
        w.grad, opt = Boxed(torch.arange(3.0)), library.Adam([w], 0.1)
        opt.step(), opt.step()
        return plain

    assert_close(run(dt), run(torch.optim))
    with pytest.raises(TypeError, match=r"is a Boxed.*has no clip_norm"):
        dt.Adam([Boxed(torch.ones(3)).requires_grad_()], clip_norm=1)


@linux
def test_a_new_thread_follows_pytorchs_count():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        (thread := threading.Thread(target=lambda: seen.append(ds.get_num_threads()))).start()
        thread.join()
    finally:
        torch.set_num_threads(before)
    assert seen == [1]


def test_a_missing_private_name_is_an_error_that_names_it():
    code = """
        del sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        import downslope.torch
    """
    error = run_python(code, imports="import sys, torch", check=False).stderr
    assert "needs torch.optim.optimizer._global_optimizer_pre_hooks here, which torch 2." in error
    with pytest.raises(RuntimeError, match=r"needs object\._indices here"):
        pytorch.sparse_parts(object())


def test_a_wrapper_is_known_by_its_public_class_wherever_that_lives(monkeypatch):
    package = type(torch)("peer")
    package.find = lambda: lookup.running_instance("peer", "Trainer")
    names = {"__name__": "peer.moved.again", "package": package}
    exec("class Trainer:\n    def fit(self): return package.find()", names)
    monkeypatch.setitem(lookup.sys.modules, "peer", package)
    trainer = names["Trainer"]()
    with pytest.raises(RuntimeError, match=r"needs peer\.Trainer here"):
        trainer.fit()
    package.Trainer = names["Trainer"]
    assert (trainer.fit(), package.find()) == (trainer, None)


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_with_codes_that_are_now_wider_can_be_converted(tmp_path):
    """Format 2 kept all of AMSGrad's state as codes. Plain Adam's stand in for them here."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import format_utils, state_dict

    net = nn.Linear(64, 64, bias=False)
    net.weight.grad = torch.ones(64, 64)
    (old := dt.Adam(net.parameters(), state_dtype="int8")).step()
    saved = state_dict.get_optimizer_state_dict(net, old)
    entries, saved["param_groups"][0]["amsgrad"] = saved["state"]["weight"], True
    entries |= {f"max_{name}": entries[name].clone() for name in entries if "sq" in name}
    checkpoint.save({"optimizer": saved}, checkpoint_id=tmp_path / "old")

    format_utils.dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    opt = dt.Adam(net.parameters(), amsgrad=True, state_dtype="int8")
    state_dict.set_optimizer_state_dict(net, opt, torch.load(tmp_path / "whole.pt")["optimizer"])
    for name in ("exp_avg_sq", "max_exp_avg_sq"):
        assert_close(
            opt.state[net.weight][name].float(), torch.full((64, 64), 1e-3), rtol=0.04, atol=0
        )
