"""SOAP, MuonAdamW, Prodigy and restrained Adam on whole models."""

import copy
import pickle

import pytest
import torch
from prodigyopt import Prodigy
from torch import nn
from torch.testing import assert_close

import downslope as ds
import downslope.torch as dt
from support import through_a_file

EXACT = {"rtol": 0, "atol": 0}
RULES = [
    ("SOAP", {"precondition_frequency": 3}),
    ("MuonAdamW", {}),
    ("Prodigy", {"d0": 1e-3}),
    ("AdamW", {"cautious": True, "clip_update": 1.0}),
    ("Lion", {"cautious": True}),
]
every_rule = pytest.mark.parametrize(("name", "keywords"), RULES)


class Network(nn.Module):
    """Its tensors have every rank from 0 to 4, and one is never used."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.conv = nn.Embedding(11, 48), nn.Conv2d(3, 6, 2)
        self.gain, self.places = (
            nn.Parameter(torch.tensor(1.0)),
            nn.Parameter(torch.zeros(1, 1, 48)),
        )
        self.unused, self.hidden, self.head = nn.Linear(2, 2), nn.Linear(54, 80), nn.Linear(80, 11)
        self.to(dtype)

    def forward(self, step):
        tokens = torch.randint(11, (32,), generator=torch.Generator().manual_seed(step))
        pictures = (self.table(tokens) + self.places[0]).view(-1, 3, 4, 4)
        scores = self.head(self.hidden(self.conv(pictures).flatten(1).tanh()).tanh())
        return nn.functional.cross_entropy(self.gain * scores, (3 * tokens) % 11)


def train(net, opt, steps, scheduler=None):
    for step in steps:
        net(step).backward()
        opt.step(), opt.zero_grad()
        if scheduler:
            scheduler.step()
    return net.state_dict()


@every_rule
def test_a_whole_model_learns_as_under_the_numpy_class(name, keywords):
    net, twin = Network().to(memory_format=torch.channels_last), Network()
    shared = keywords | {"clip_norm": 1, "average": ds.EMA(0.5)}
    shared |= {} if name == "Prodigy" else {"lr": 0.01}
    opt = getattr(dt, name)(net.parameters(), **shared)
    arrays = getattr(ds, name)([p.detach().numpy() for p in twin.parameters()], **shared)
    for step in range(40):
        net(step).backward()
        arrays.step([p.grad if p.grad is None else p.grad.numpy() for p in net.parameters()])
        opt.step(), opt.zero_grad()
    assert net(99) < 0.2 * Network()(99)
    # SOAP's bases are arbitrary where no gradient has been, and the libraries choose differently.
    assert_close(net(99), twin(99), rtol=0.5 if name == "SOAP" else 1e-6, atol=0)


@every_rule
@pytest.mark.parametrize(
    ("dtype", "more"),
    [
        (torch.float64, {"clip_norm": 0.5, "average": ds.Polyak(2)}),
        (torch.float32, {"state_dtype": "int8"}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "bfloat16"}),
    ],
)
@pytest.mark.parametrize("how", ["state dict", "pickle"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name, keywords, dtype, more, how):
    def run(pause):
        net = Network(dtype)
        opt = getattr(dt, name)(net.parameters(), **keywords, **more)
        for step in range(11):
            opt.param_groups[0]["lr"] = opt.defaults["lr"] * min(step / 2, 1)
            train(net, opt, [step])
            if step == pause and how == "pickle":
                net, opt = pickle.loads(pickle.dumps((net, opt)))
            elif step == pause:
                saved = through_a_file(opt.state_dict())
                (opt := getattr(dt, name)(net.parameters(), **keywords, **more)).load_state_dict(
                    saved
                )
        return net.state_dict(), opt.averaged

    assert_close(run(4), run(None), **EXACT)


@every_rule
def test_stepping_in_backward_gives_the_same_bits_or_is_refused(name, keywords):
    net, twin = Network(), Network()
    early, usual = (getattr(dt, name)(n.parameters(), **keywords) for n in (net, twin))
    if name == "Prodigy":
        with pytest.raises(ValueError, match="Prodigy cannot take step_in_backward"):
            early.step_in_backward()
        return
    early.step_in_backward()
    assert_close(train(net, early, range(7)), train(twin, usual, range(7)), **EXACT)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "betas": (0.8, 0.9)},
        {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "beta3": 0.9},
        {"d0": 1e-4, "d_coef": 2.0, "growth_rate": 1.2, "eps": 1e-4},
        {"slice_p": 7},
        {"betas": (0.0, 0.99)},
    ],
)
@pytest.mark.parametrize("switch", [None, 9])
def test_prodigy_agrees_with_its_package(keywords, switch):
    """The rate starts at zero, and one group is frozen."""

    def run(kind, switch=None):
        def build(kind):
            frozen = {
                "params": net.conv.parameters(),
                "lr": 0.0 if "betas" not in keywords else 1.0,
            }
            others = [p for key, p in net.named_parameters() if "conv" not in key]
            opt = kind([{"params": others}, frozen], **keywords)
            return opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda t: min(t / 3, 1))

        net = Network()
        opt, scheduler = build(kind)
        train(net, opt, range(switch or 0), scheduler)
        if switch:
            saved = copy.deepcopy([opt.state_dict(), scheduler.state_dict()])
            opt, scheduler = build(dt.Prodigy)
            opt.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
        return train(net, opt, range(switch or 0, 30), scheduler), opt.param_groups[1]["d"]

    expected = run(Prodigy)
    assert expected[1] > 10 * keywords.get("d0", 1e-6)
    assert_close(run(Prodigy if switch else dt.Prodigy, switch), expected, rtol=1e-6, atol=1e-8)


def test_prodigy_refuses_two_rates_before_any_change():
    net = Network()
    opt = dt.Prodigy([{"params": net.head.weight, "lr": 0.5}, {"params": net.head.bias}])
    with pytest.raises(ValueError, match="each lr must be the same or 0"):
        train(net, opt, [0])
    assert_close(net.state_dict(), Network().state_dict(), **EXACT)


def under_muon(net, opt):
    return {name for name, p in net.named_parameters() if "momentum_buffer" in opt.state.get(p, {})}


def test_a_model_keeps_its_embeddings_and_its_output_layer_from_muon():
    train(net := Network(), opt := dt.MuonAdamW(net), [0])
    assert under_muon(net, opt) == {"conv.weight", "hidden.weight"}
    opt.param_groups[1]["use_muon"] = True
    train(net, opt, [1])
    assert under_muon(net, opt) == {"conv.weight", "hidden.weight", "head.weight", "table.weight"}
    assert "exp_avg" not in opt.state[net.head.weight]


def test_groups_decide_by_hand():
    net = Network()
    groups = [
        {"params": net.hidden.parameters(), "use_muon": False},
        {"params": net.head.parameters()},
    ]
    train(net, opt := dt.MuonAdamW(groups), [0])
    assert under_muon(net, opt) == {"head.weight"}
