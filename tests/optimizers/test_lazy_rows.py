"""Rows that catch up later end where dense steps with zeros for them would."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import build, everything, torch

AVERAGES = [None, ds.EMA(0.9), ds.Polyak(5), ds.SWA(2, 3)]
PENALTIES = [
    *(
        ("sgd", penalty)
        for penalty in ({}, {"weight_decay": 0.2}, {"weight_decay": 0.2, "l1": 0.1})
    ),
    *((rule, {"l1": 0.1}) for rule in ("sgd", "adagrad", "adagrad-decay", "rowwise")),
    ("sgd", {"weight_decay": 5.0, "l1": 0.01}),  # Some steps decay past zero.
    ("sgd", {"weight_decay": 0.2, "project": ds.sets.L2Ball(5, axis=1)}),
]


def rate(t):
    return 0.15 + 0.1 * np.cos(t)


def as_dense(rows, values, shape):
    np.add.at(dense := np.zeros(shape, values.dtype), rows, values)
    return dense


@pytest.mark.parametrize("average", AVERAGES, ids=repr)
@pytest.mark.parametrize(("rule", "penalty"), PENALTIES)
def test_equal_to_dense_steps(rule, penalty, average, dtype, isa, rng):
    """Each gradient depends on its rows, so they must be up to date when they are read."""
    table = rng.uniform(-0.5, 0.5, (60, 70)).astype(dtype)
    lazy, dense = (
        build(rule, w, lr=rate, average=average, **penalty) for w in (table, table.copy())
    )
    for step in range(150):
        rows = rng.integers(50, size=rng.integers(5))
        targets = 3 * rng.standard_normal((len(rows), 70), dtype)
        lazy.catch_up(rows)
        sparse = ds.Rows(rows, table[rows] - targets)
        full = as_dense(rows, dense.params[rows] - targets, table.shape)
        lazy.step(None if step % 11 == 5 else full if step == 100 else sparse)
        dense.step(None if step % 11 == 5 else full)
    tolerance = 2e-5 if dtype is np.float32 else 1e-12
    assert_allclose(lazy.averaged, dense.averaged, rtol=0, atol=tolerance)
    assert_allclose(table, dense.params, rtol=0, atol=tolerance)


@pytest.mark.parametrize("rule", ["adamw", "nadamw", "lion"])
def test_decoupled_decay_and_the_average_reach_every_row(rule, rng):
    table = rng.standard_normal((30, 4))
    lazy = build(rule, table, lr=0.1, weight_decay=0.5, average=ds.Polyak())
    eager, iterates = build(rule, w := table.copy(), lr=0.1, weight_decay=0), []
    for _ in range(40):
        gradient = ds.Rows(rng.integers(30, size=3), rng.standard_normal((3, 4)))
        lazy.step(gradient)
        w *= 1 - 0.1 * 0.5
        eager.step(gradient)
        iterates.append(w.copy())
    assert_allclose(lazy.params, w, atol=1e-14)
    assert_allclose(lazy.averaged, np.mean(iterates, axis=0), atol=1e-14)


def waiting():
    opt = ds.SGD(table := np.ones((100, 2)), 0.5, weight_decay=1)
    opt.step(ds.Rows([0], [[1, 1]]))
    assert table[:2, 0].tolist() == [0, 1]
    return opt, table


@pytest.mark.parametrize(
    "read",
    [
        lambda opt, _: opt.params,
        lambda opt, _: opt.averaged,
        lambda opt, _: opt.state_dict(),
        lambda opt, _: opt.catch_up(),
        lambda opt, _: copy.deepcopy(opt),
        lambda opt, path: opt.save(path),
        lambda opt, _: ds.train(opt, lambda rows: (0.0, None), 1, epochs=1),
    ],
)
def test_whatever_hands_out_the_weights_catches_up(read, tmp_path):
    opt, table = waiting()
    read(opt, tmp_path / "saved")
    assert_array_equal(table[1:], 0.5)


def test_loading_forgets_the_missed_steps(tmp_path):
    ds.SGD(np.ones((100, 2)), 0.5).save(tmp_path / "saved")
    opt, _ = waiting()
    opt.load(tmp_path / "saved")
    assert_array_equal(opt.params, 1)


def test_refusals_change_nothing():
    opt, table = waiting()
    with pytest.raises(IndexError, match="row index 100"):
        opt.catch_up([1, 100])
    with pytest.raises(TypeError, match="integers"):
        opt.catch_up([1.0])
    assert table[1, 0] == 1
    for region in (ds.sets.Simplex(axis=1), ds.sets.Box(0.1, np.ones(2))):
        before = everything(opt := ds.AdamW(np.full((3, 2), 0.5), project=region))
        with pytest.raises(ValueError, match="a set that lacks zero"):
            opt.step(ds.Rows([0], [[1, 1]]))
        assert everything(opt) == before


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("SGD", {"weight_decay": 0.2, "l1": 0.1}), ("Adagrad", {"l1": 0.1, "rowwise": True})],
)
def test_lazy_rows_in_pytorch(name, keywords):
    def run(lazy):
        torch.manual_seed(0)
        table = torch.nn.Embedding(50, 3, sparse=True).double()
        kind = getattr(ds.torch, name)
        opt = kind(table.parameters(), 0.1, average=ds.EMA(0.9), lazy_rows=lazy, **keywords)
        table.register_forward_pre_hook(lambda _, rows: opt.catch_up(table.weight, rows[0]))
        for step in range(30):
            opt.zero_grad()
            (table(torch.randint(50, (2, 2))) - 1).square().sum().backward()
            opt.step()
            if step == 8:
                opt.add_param_group({"params": torch.ones(1)})
            if step == 15:
                table.weight.data = table.weight.data.clone()
            if step == 20:
                opt.state[table.weight]["average"] = opt.state[table.weight]["average"].detach()
        stale = table.weight.detach().clone()
        result = opt.averaged[0], table.weight
        assert torch.equal(stale, table.weight) != lazy
        return result

    torch.testing.assert_close(run(True), run(False))
