"""What several test files share."""

import io
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import downslope as ds

# One row for each kernel and switch: the class, and keywords that its reference shares.
RULES = {
    "sgd": (ds.SGD, {}),
    "momentum": (ds.SGD, {"momentum": 0.9}),
    "dampened": (ds.SGD, {"momentum": 0.8, "dampening": 0.3}),
    "nesterov": (ds.SGD, {"momentum": 0.9, "nesterov": True}),
    "adagrad": (ds.AdaGrad, {}),
    "adagrad-decay": (ds.AdaGrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "rmsprop": (ds.RMSProp, {}),
    "rmsprop-momentum": (ds.RMSProp, {"momentum": 0.5, "alpha": 0.9}),
    "rmsprop-centered": (ds.RMSProp, {"centered": True, "eps": 1e-3}),
    "rmsprop-both": (ds.RMSProp, {"centered": True, "momentum": 0.5, "eps": 1e-3}),
    "adam": (ds.Adam, {}),
    "amsgrad": (ds.Adam, {"amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-4}),
    "adamw": (ds.AdamW, {}),
}
RULES |= {
    "adadelta": (ds.Adadelta, {"rho": 0.8}),
    "adamax": (ds.Adamax, {}),
    "nadam": (ds.NAdam, {"momentum_decay": 0.1}),
    "nadamw": (ds.NAdam, {"decoupled_weight_decay": True}),
    "radam": (ds.RAdam, {}),
    "radamw": (ds.RAdam, {"betas": (0.8, 0.9), "decoupled_weight_decay": True}),
    "asgd": (ds.ASGD, {"t0": 2, "lambd": 1e-6}),
    "rprop": (ds.Rprop, {"step_sizes": (1e-6, 0.05)}),
}
IN_TORCH = list(RULES)
RULES |= {"lion": (ds.Lion, {}), "schedule-free": (ds.ScheduleFreeAdamW, {"warmup_steps": 2})}
ENTRYWISE = list(RULES)
RULES |= {
    "rowwise": (ds.AdaGrad, {"rowwise": True}),
    "adafactor": (ds.Adafactor, {}),
    "lamb": (ds.LAMB, {}),
    "muon": (ds.Muon, {}),
    "muon-adamw": (ds.MuonAdamW, {}),
    "soap": (ds.SOAP, {"precondition_frequency": 3, "max_precond_dim": 100}),
    "prodigy": (ds.Prodigy, {"d0": 1e-3}),
    "cautious": (ds.AdamW, {"cautious": True}),
    "stable": (ds.Adam, {"clip_update": 1, "amsgrad": True}),
    "cautious-lion": (ds.Lion, {"cautious": True}),
}
# The shared keywords that a rule refuses. "set" is any but a box.
REFUSED = {
    "asgd": {"state_dtype"},
    "rprop": {"l1", "set", "schedule"},
    "muon": {"l1", "set", "vector"},
    **{
        rule: {"l1", "set"}
        for rule in ("muon-adamw", "soap", "prodigy", "cautious", "cautious-lion")
    },
    "schedule-free": {"l1", "project", "set", "average"},
}


def rules_with(*needs, among=RULES):
    return [rule for rule in among if not REFUSED.get(rule, set()) & {*needs}]


def every_rule_with(*needs, among=RULES):
    return pytest.mark.parametrize("rule", rules_with(*needs, among=among))


def taken_by(rule, **keywords):
    """These keywords, less those that the rule refuses."""
    refused = REFUSED.get(rule, set())
    if "set" in refused and not isinstance(keywords.get("project"), ds.sets.Box):
        refused = refused | {"project"}
    if "schedule" in refused and callable(keywords.get("lr")):
        refused = refused | {"lr"}
    return {name: value for name, value in keywords.items() if name not in refused}


every_rule = every_rule_with()
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def build(rule, params, **keywords):
    kind, own = RULES[rule]
    opt = kind(params, **{**own, **keywords})
    if kind is ds.ScheduleFreeAdamW:
        opt.train()
    return opt


def shifted(array, offset):
    """A copy that starts `offset` bytes past a cache line."""
    block = np.zeros(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, block, -block.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def everything(opt):
    """The weights and all state, in a form that == compares bit for bit."""

    def freeze(value):
        if isinstance(value, dict):
            return {key: freeze(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [freeze(item) for item in value]
        return value.tobytes() if isinstance(value, np.ndarray) else value

    return freeze([opt.params, opt.state_dict()])


def state_arrays(opt, key=0):
    return opt.state_dict()["parameters"][key]["arrays"]


IMPORTS = "import numpy as np; import downslope as ds"


def run_python(code, *, imports=IMPORTS, launcher=(), check=True, **environment):
    """Run code in a new interpreter. Returns its output, or the whole process if not `check`."""
    source = f"{imports}\n{textwrap.dedent(code)}"
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    done = subprocess.run(
        [*launcher, sys.executable, "-c", source],
        capture_output=True,
        encoding="utf-8",
        timeout=200,
        env={**inherited, "PYTHONUTF8": "1", **environment},
    )
    assert not check or done.returncode == 0, done.stderr
    return done.stdout.strip() if check else done


LOCAL_METHODS = [
    *("gd", "subgradient", "momentum", "nesterov", "adagrad", "rmsprop", "adam"),
    *("cg", "newton", "lbfgs"),
]


class _Torch:
    """PyTorch, if it is installed. The tests that do without it can then run on aarch64."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(pytest.importorskip("torch"), name)


torch = _Torch()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def leave_gloo(message):
    """Ends a rank whose checks have passed, without shutting the interpreter down.

    One of gloo's threads may still be freeing a tensor then, at which PyTorch aborts now and again.
    """
    import torch.distributed

    torch.distributed.barrier()
    print(message, flush=True)
    os._exit(0)


def skip_if_pytorch_lacks(name):
    """For an optimizer that PyTorch's oldest release does not have."""
    if name == "Muon" and not hasattr(torch.optim, name):
        pytest.skip("Muon needs PyTorch 2.9")
