"""Sparse gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from support import RULES, build, every_rule_with, everything, state_arrays, taken_by, torch

MOVE_ALL_ROWS = ["asgd", "schedule-free", "adafactor", "lamb", "muon", "muon-adamw", "soap"]
MOVE_ALL_ROWS += ["prodigy", "cautious", "stable", "cautious-lion"]


@every_rule_with(among=[rule for rule in RULES if rule not in MOVE_ALL_ROWS])
@pytest.mark.parametrize("shape", [(300,), (300, 3), (300, 2, 65)])
def test_given_rows_take_the_dense_step_and_others_stand_still(rule, shape, dtype, isa, rng):
    table = rng.standard_normal(shape).astype(dtype)
    rows = rng.permutation(300)[:150]
    others = np.setdiff1d(range(300), rows)
    start, compact = table.copy(), table[rows]
    region = ds.sets.L2Ball(1, axis=-1) if len(shape) > 1 else ds.sets.NonNegative()
    keywords = {"weight_decay": 0, "clip_norm": 5, "track": True, "project": region, "lr": 0.1}
    keywords = taken_by(rule, **keywords)
    sparse, dense = build(rule, table, **keywords), build(rule, compact, **keywords)
    untouched = {name: array[others] for name, array in state_arrays(sparse).items()}
    for _ in range(3):
        picks = np.r_[0:150, rng.integers(150, size=50)]
        values = rng.integers(1, 9, (200, *shape[1:])).astype(dtype)
        summed = np.zeros_like(compact)
        np.add.at(summed, picks, values)
        sparse.step(ds.Rows(rows[picks], values))
        dense.step(summed)
        assert sparse.last_step.grad_norm == pytest.approx(dense.last_step.grad_norm)
        assert sparse.last_step.step_norm == pytest.approx(dense.last_step.step_norm)
    assert_array_equal(table[rows], compact)
    assert_array_equal(table[others], start[others])
    for name, array in state_arrays(sparse).items():
        assert_array_equal(array[others], untouched[name])


@every_rule_with(among=MOVE_ALL_ROWS)
def test_a_rule_that_moves_every_row_takes_the_dense_step(rule, rng):
    sparse, dense = (build(rule, np.ones((6, 4)), weight_decay=0.1) for _ in range(2))
    for _ in range(4):
        rows, values = rng.integers(6, size=3), rng.standard_normal((3, 4))
        np.add.at(gradient := np.zeros((6, 4)), rows, values)
        sparse.step(ds.Rows(rows, values))
        dense.step(gradient)
    with pytest.raises(IndexError, match="row index -1"):
        sparse.step(ds.Rows([-1], np.ones((1, 4))))
    assert everything(sparse) == everything(dense)


def test_agrees_with_sparse_adam(rng):
    table = rng.standard_normal((50, 4))
    tensor = torch.tensor(table)
    opt, reference = ds.Adam(table, eps=1e-30), torch.optim.SparseAdam([tensor], eps=1e-30)
    for _ in range(30):
        rows, values = rng.integers(50, size=20), rng.standard_normal((20, 4))
        opt.step(ds.Rows(rows, values))
        tensor.grad = torch.sparse_coo_tensor(rows[None], values, (50, 4), check_invariants=True)
        reference.step()
    assert_allclose(table, tensor.numpy(), atol=1e-12)


def test_rows_as_users_hold_them():
    table = np.zeros((4, 2), np.float32)
    opt = ds.SGD(table, lr=1, project=ds.sets.Box([[-9], [-9], [-9], [-1]], 9))
    opt.step(ds.Rows([], []))
    opt.step(ds.Rows(np.uint8([[0, 3], [3, 0]]), np.ones((2, 2, 2), int)))
    opt.step(ds.Rows([1, 0], table[:2]))
    assert table.tolist() == [[-2, -2], [2, 2], [0, 0], [-1, -1]]


def test_many_repeats_add_up_without_loss():
    table = np.zeros(2, np.float32)
    ds.SGD(table, lr=1).step(ds.Rows(np.ones(10**6, int), np.full(10**6, 0.1, np.float32)))
    assert table[1] == pytest.approx(-1e5, rel=1e-7)


def test_a_bad_value_keeps_its_entry():
    table = np.zeros((3, 2))
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        ds.SGD(table, lr=1).step(ds.Rows([2], [[np.nan, 1]]))
    assert table.tolist() == [[0, 0], [0, 0], [0, -1]]


@pytest.mark.parametrize(
    ("rows", "keywords", "error", "message"),
    [
        (ds.Rows([0, 4], np.ones((2, 2))), {}, IndexError, "row index 4 .* parameter 1"),
        (ds.Rows([-1], np.ones((1, 2))), {}, IndexError, "row index -1"),
        (ds.Rows([0.0], np.ones((1, 2))), {}, TypeError, "integers"),
        (ds.Rows([True], np.ones((1, 2))), {}, TypeError, "integers"),
        (ds.Rows([0], np.ones((1, 3))), {}, ValueError, "shape"),
        (ds.Rows([0], np.ones((1, 2))), {"weight_decay": 1}, ValueError, "weight_decay=0"),
        (ds.Rows([0], np.ones((1, 2))), {"l1": 1}, ValueError, "l1=0"),
        (ds.Rows([0], np.ones((1, 2))), {"project": ds.sets.L2Ball()}, ValueError, "ties rows"),
        (ds.Rows([0], [[1, 1]]), {"project": ds.sets.Simplex(axis=0)}, ValueError, "ties rows"),
    ],
)
def test_refused_rows_change_nothing(rows, keywords, error, message):
    opt = ds.Adam([np.ones(2), np.ones((4, 2))], **keywords)
    before = everything(opt)
    with pytest.raises(error, match=message):
        opt.step([np.ones(2), rows])
    assert everything(opt) == before


@pytest.mark.parametrize("table", [np.ones((3, 2), order="F"), np.ones(())])
def test_a_parameter_without_contiguous_rows_is_refused(table):
    with pytest.raises(ValueError, match=r"cannot take ds\.Rows"):
        ds.SGD(table).step(ds.Rows([0], [[1, 1]]))
