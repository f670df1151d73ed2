"""SOAP and MuonAdamW against plain float64 references, and the kernels of their products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import downslope as ds
from downslope import _core
from downslope._engine.orthogonalization import _POLAR_EXPRESS, POLAR_EXPRESS_RANGE
from support import everything, state_arrays

# On both sides of a tile, a strip, a band of rows and a panel's depth.
SHAPES = [(1, 1), (5, 7), (12, 32), (13, 33), (64, 16), (193, 130), (40, 520), (300, 257)]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_products_agree_with_numpy_at_any_thread_count(shape, dtype, isa, rng):
    x, left, right = (rng.standard_normal(s, dtype) for s in (shape, shape[:1] * 2, shape[1:] * 2))
    X, L, R = map(np.float64, (x, left, right))
    expected = [L.T @ X @ R, L @ X @ R.T, L.T @ X, X @ R.T]
    expected += [0.75 * (L + L.T) + 0.25 * X @ X.T, 0.75 * (R + R.T) + 0.25 * X.T @ X]
    results = []
    for threads in (1, 3):
        ds.set_num_threads(threads)
        out = [*(x.copy() for _ in range(4)), left + left.T, right + right.T]
        _core.rotate([(out[0], left, right), (out[2], left, None)], False)
        _core.rotate([(out[1], left, right), (out[3], None, right)], True)
        _core.accumulate_factors([(x, *out[4:])], [0.75])
        results.append(out)
    for one, three, exact in zip(*results, expected, strict=True):
        assert_array_equal(one, three)
        assert_allclose(one, exact, atol=20 * np.finfo(dtype).eps * abs(exact).max())


def test_the_coefficients_are_each_the_nearest_to_one():
    low, high = POLAR_EXPRESS_RANGE
    for coefficients in _POLAR_EXPRESS:
        x = np.linspace(low, 1.01 * high, 2001)[:, None]  # With a margin for rounding.
        powers, ones = x ** [1, 3, 5], np.ones_like(x)
        rows, limits = np.block([[powers, -ones], [-powers, -ones]]), np.r_[ones, -ones].ravel()
        best = optimize.linprog([0, 0, 0, 1], rows, limits, bounds=(None, None)).x[:3]
        assert_allclose(coefficients, best, atol=1e-4)
        low, high = (powers @ coefficients).min(), (powers @ coefficients).max()
    assert 0.7 < low < high < 1.3


def adam_direction(state, g, betas):
    state["t"] = t = state.get("t", 0) + 1
    state["s"] = betas[0] * state.get("s", 0) + (1 - betas[0]) * g
    state["r"] = betas[1] * state.get("r", 0) + (1 - betas[1]) * g * g
    return state["s"] / (1 - betas[0] ** t) / (np.sqrt(state["r"] / (1 - betas[1] ** t)) + 1e-8)


def muon_direction(state, g, mu):
    state["b"] = mu * state.get("b", 0) + (1 - mu) * g
    u, values, vt = np.linalg.svd((mu * state["b"] + (1 - mu) * g).reshape(len(g), -1), False)
    values /= np.linalg.norm(values, 4)
    for a, b, c in _POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    return (0.2 * max(len(g), g[0].size) ** 0.5 * (u * values) @ vt).reshape(g.shape)


@pytest.mark.parametrize(
    ("warmup", "shares"), [(0, [1, 1, 1, 1, 1]), (2, [0.75, 0.875, 1, 1, 1])], ids=str
)
def test_muon_adamw_agrees_with_its_formulas(warmup, shares, dtype, isa, rng):
    muon = [(8, 8), (40, 7), (7, 40), (24, 28), (24, 29), (6, 3, 2, 2), (1, 5), (9, 4)]
    shapes = [*muon, (), (5,), (1, 6), (1, 1, 4), (4, 0), (9, 4)]
    weights = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    weights[7] = np.asfortranarray(weights[7])
    expected, states = [np.array(w, np.float64) for w in weights], [{} for _ in shapes]
    overrides = {6: {"use_muon": True}, len(shapes) - 1: {"use_muon": False}}
    opt = ds.MuonAdamW(weights, 0.1, momentum_warmup=warmup, overrides=overrides)
    for share in shares:
        opt.step(gradients := [rng.standard_normal(shape).astype(dtype) for shape in shapes])
        for k, (w, g, state) in enumerate(zip(expected, gradients, states, strict=True)):
            g = np.float64(g)
            step = (
                muon_direction(state, g, 0.95 * share)
                if k < len(muon)
                else adam_direction(state, g, (0.9, 0.95))
            )
            w[...] = (1 - 0.1 * 0.01) * w - 0.1 * step
    for actual, exact in zip(weights, expected, strict=True):
        assert_allclose(actual, exact, atol=2e-4 if dtype == np.float32 else 1e-11)


class PlainSoap:
    """Algorithm 3 of the paper, with the schedule and the turned moments that the manual gives."""

    def __init__(self, period, limit):
        self.period, self.limit, self.adam, self.factors, self.t = period, limit, {}, [0, 0], 0

    def direction(self, g):
        self.t += 1
        t, g = self.t, g.reshape(len(g), -1)
        stride = 1 if t <= self.period else min(4, self.period)
        if t % stride == 0:
            keep, news = 0.95**stride, (g @ g.T, g.T @ g)
            self.factors = [
                keep * f + (1 - keep) * n for f, n in zip(self.factors, news, strict=True)
            ]
        axes = [axis for axis in (0, 1) if g.shape[axis] <= self.limit]
        if t == 1:
            self.bases = [np.eye(n) for n in g.shape]
            for axis in axes:
                self.bases[axis] = np.linalg.eigh(self.factors[axis])[1][:, ::-1]
        left, right = self.bases
        rotated = left.T @ g @ right
        if t == 1:
            rotated[abs(rotated) < 1e-3 * abs(rotated).max()] = 0
        step = left @ adam_direction(self.adam, rotated, (0.95, 0.95)) @ right.T
        if t > 1 and (t % self.period == 0 or (t < self.period and t in (2, 4, 8, 16))):
            for axis in axes:
                factor, basis = self.factors[axis], self.bases[axis]
                image = factor @ basis + 1e-6 * factor.diagonal().max() * basis
                order = np.argsort(-np.diag(basis.T @ image))
                self.bases[axis] = np.linalg.qr(image[:, order])[0]
            rows, columns = left.T @ self.bases[0], right.T @ self.bases[1]
            self.adam["s"] = rows.T @ self.adam["s"] @ columns
            self.adam["r"] = (rows**2).T @ self.adam["r"] @ columns**2
        return step


@pytest.mark.parametrize("period", [1, 3, 10])
@pytest.mark.parametrize(
    ("shape", "limit"),
    [((6, 6), 6), ((5, 6), 6), ((5, 7), 6), ((7, 5), 6), ((4, 2, 2, 1), 9), ((20, 50), 20)],
)
def test_soap_agrees_with_its_formulas(shape, limit, period, dtype, isa, rng):
    """In these shapes the first gradient decides the bases, since it leaves at most one zero."""
    w, plain = rng.standard_normal(shape, dtype), PlainSoap(period, limit)
    opt = ds.SOAP(w, 0.1, precondition_frequency=period, max_precond_dim=limit)
    expected = np.array(w, np.float64)
    for _ in range(25):
        opt.step(g := rng.standard_normal(shape, dtype))
        expected = (1 - 0.1 * 0.01) * expected - 0.1 * plain.direction(np.float64(g)).reshape(shape)
    assert_allclose(w, expected, atol=2e-3 if dtype == np.float32 else 1e-8)


@pytest.mark.parametrize("shape", [(), (9,), (1, 9), (9, 1), (7, 8), (3, 0)])
def test_soap_is_adamw_where_it_rotates_nothing(shape, rng):
    w, expected, state = np.ones(shape), np.ones(shape), {}
    opt = ds.SOAP(w, 0.1, max_precond_dim=6)
    for g in rng.standard_normal((4, *shape)):
        opt.step(g)
        expected = (1 - 0.1 * 0.01) * expected - 0.1 * adam_direction(state, g, (0.95, 0.95))
    assert_allclose(w, expected)
    assert set(state_arrays(opt)) == {"exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("kind", [ds.SOAP, ds.MuonAdamW])
def test_a_rotated_problem_gives_the_rotated_result(kind, rng):
    left, right = stats.ortho_group.rvs(6, 2, random_state=0)
    plain, turned = np.zeros((2, 6, 6))
    pair = kind(plain), kind(turned)
    for g in rng.standard_normal((45, 6, 6)):
        pair[0].step(g), pair[1].step(left @ g @ right)
    assert_allclose(turned, left @ plain @ right, atol=1e-8)


def test_a_vocabulary_is_not_squared():
    opt = ds.SOAP(np.zeros((30_000, 8), np.float32))
    assert sum(a.size for a in state_arrays(opt).values()) == 2 * 30_000 * 8 + 2 * 8**2


AWKWARD = {
    "zero": np.zeros((9, 14)),
    "constant": np.ones((9, 14)),
    "rank one": np.outer(np.arange(9), np.cos(np.arange(14))),
    "one entry": np.eye(9, 14) * np.eye(9, 14)[0],
    "tiny": np.full((9, 14), 1e-30),
    "huge": np.full((9, 14), 1e30),
    "not finite": np.where(np.eye(9, 14), np.nan, np.where(np.eye(9, 14, 1), np.inf, 1)),
}


@pytest.mark.parametrize("kind", [ds.SOAP, ds.MuonAdamW, ds.Muon])
@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("on_nonfinite", ["raise", "skip", "propagate"])
@pytest.mark.parametrize("first", [0, 3])
def test_no_gradient_breaks_a_factorization(kind, name, on_nonfinite, first, dtype, rng):
    opt = kind(w := np.ones((9, 14), dtype), 0.01, on_nonfinite=on_nonfinite)
    for step in range(70):
        before = w.copy()
        try:
            opt.step(AWKWARD[name] if first <= step < 42 else rng.standard_normal(w.shape))
        except FloatingPointError:
            assert (name, on_nonfinite) == ("not finite", "raise")
        if (name, on_nonfinite) == ("not finite", "propagate") and step >= first:
            assert np.isnan(w).any()
        else:
            assert np.sqrt(np.mean((w - before) ** 2)) < 0.02
    for key, basis in state_arrays(opt).items():
        if key.endswith("basis"):
            assert_allclose(basis.T @ basis, np.eye(len(basis)), atol=1e-5)


@pytest.mark.parametrize("kind", [ds.SOAP, ds.MuonAdamW])
def test_a_batch_gives_the_bits_of_single_matrices(kind, rng):
    shapes = [(96, 128)] * 5 + [(300, 200), (30,), (8, 4)]
    gradients = [[rng.standard_normal(s, np.float32) for s in shapes] for _ in range(3)]
    ds.set_num_threads(3)
    together = kind([np.ones(shape, np.float32) for shape in shapes])
    alone = [kind(np.ones(shape, np.float32)) for shape in shapes]
    for step in gradients:
        together.step(step)
        for opt, g in zip(alone, step, strict=True):
            opt.step(g)
    assert everything(together)[0] == [everything(opt)[0] for opt in alone]


@pytest.mark.parametrize(("kind", "gain"), [(ds.SOAP, 100), (ds.MuonAdamW, 10)])
def test_it_beats_adamw_on_a_problem_whose_axes_are_rotated(kind, gain):
    left, right = stats.ortho_group.rvs(16, 2, random_state=0)
    A, B = (q * np.geomspace(0.1, 1, 16) @ q.T for q in (left, right))

    def least_loss(make, lr):
        opt = make(w := np.zeros((16, 16)), ds.schedules.Linear(lr, 300), weight_decay=0)
        for _ in range(300):
            opt.step(A @ A @ (w - np.eye(16)) @ B @ B)
        return np.sum((A @ (w - np.eye(16)) @ B) ** 2)

    ours, adamw = (
        min(least_loss(k, lr) for lr in (0.01, 0.03, 0.1, 0.3)) for k in (kind, ds.AdamW)
    )
    assert gain * ours < adamw


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ds.SOAP(np.ones(2), precondition_frequency=0), ValueError, "precondition_freq"),
        (lambda: ds.SOAP(np.ones((2, 3), order="F")), ValueError, "Fortran order"),
        (lambda: ds.SOAP(np.ones((2, 3), complex)), TypeError, "complex"),
        (lambda: ds.MuonAdamW(np.ones(2), use_muon="yes"), TypeError, "use_muon"),
        (lambda: ds.MuonAdamW(np.ones(2), l1=1), ValueError, "MuonAdamW cannot take l1"),
        (lambda: ds.Muon(np.ones(2)), ValueError, "use MuonAdamW"),
    ],
)
def test_what_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
