"""Stopping rules, the history, callbacks, `Monitor` and `train`."""

import pickle

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der

import downslope as ds
from downslope import Status, stop
from support import everything

matplotlib.use("agg")


def halving(rule, **keywords):
    """x = 2⁻ᵗ, f = 4⁻ᵗ and g = 2·2⁻ᵗ."""
    return ds.minimize(
        lambda x: (x * x, 2 * x), 1, method="gd", jac=True, lr=0.25, stop=rule, **keywords
    )


@pytest.mark.parametrize(
    ("rule", "nit", "status"),
    [
        (stop.ObjectiveChange(3 / 64), 3, Status.CONVERGED),
        (stop.ParameterChange(1 / 16), 4, Status.CONVERGED),
        (stop.GradientNorm(2**-59), 60, Status.CONVERGED),
        (stop.TargetValue(1 / 16), 2, Status.TARGET_REACHED),
        (stop.TargetValue(1), 0, Status.TARGET_REACHED),
        (stop.TimeLimit(0), 0, Status.TIME_LIMIT),
        (stop.TimeLimit(1e6), 21, Status.CONVERGED),
        ([stop.GradientNorm(1e-9), stop.TargetValue(0.3)], 1, Status.TARGET_REACHED),
    ],
)
def test_each_rule_fires_when_it_should(rule, nit, status):
    for _ in range(2):  # A rule keeps nothing from the last run.
        result = halving(rule)
        assert (result.nit, result.status, result.x) == (nit, status, 2.0**-nit)
        assert result.success == (status is not Status.TIME_LIMIT)


def test_a_rise_is_not_a_small_change():
    monitor = ds.Monitor(stop.ObjectiveChange(0.1))
    assert [monitor.update(value) for value in (1, 5, 5.05)] == [False, False, True]


def test_the_gradient_norm_is_projected():
    for region in (ds.sets.Box(1, 2), ds.sets.Halfspace([-1], -1)):
        result = ds.minimize(lambda x: x @ x, [2], project=region, stop=stop.GradientNorm(1e-9))
        assert result.success
        assert_allclose([*result.x, *result.jac], [1, 2])


@pytest.mark.parametrize(("max_iter", "status"), [(99, Status.EARLY_STOPPED), (4, Status.MAX_ITER)])
@pytest.mark.parametrize("sign", [1, -1])
def test_early_stopping_restores_the_best_point(max_iter, status, sign):
    rule = stop.EarlyStopping(lambda x: sign * abs(x - 0.26), 3, maximize=sign < 0)
    result = halving(rule, max_iter=max_iter)
    assert (result.status, result.nit) == (status, min(5, max_iter))
    assert (result.x, result.fun, result.jac) == (0.25, 1 / 16, 0.5)
    assert len(result.history["score"]) == result.nit + 1


def test_history_callback_and_progress(capsys):
    seen = []
    result = halving(None, callback=lambda it: seen.append(it) or it.nit == 3, progress=True)
    assert (result.status, result.success, result["nit"]) == (Status.CALLBACK, False, 3)
    assert [(it.x, it.fun, it.grad_norm) for it in seen[:2]] == [
        (0.5, 0.25, 1),
        (0.25, 1 / 16, 0.5),
    ]
    history = pickle.loads(pickle.dumps(result)).history
    assert_array_equal(history.fun, [1, 1 / 4, 1 / 16, 1 / 64])
    assert_array_equal(history["step_norm"], [np.nan, 1 / 2, 1 / 4, 1 / 8])
    assert_array_equal(history["nfev"], [1, 2, 3, 4])
    assert "3it" in capsys.readouterr().err
    assert halving(None, callback=lambda it: next(iter(()))).status is Status.CALLBACK


def test_the_plot_shows_the_history():
    history = ds.minimize(rosen, [-1, 1], jac=rosen_der).history
    figure = history.plot()
    assert [axes.get_ylabel() for axes in figure.axes] == ["fun", "grad_norm", "step_norm"]
    assert_array_equal(figure.axes[0].lines[0].get_ydata(), history["fun"])
    monitor = ds.Monitor()
    monitor.update(1, **{"cost in $ or $^": 2})
    monitor.history.plot(against="time").canvas.draw()
    pyplot.close("all")


def test_a_monitor_in_a_loop_of_ones_own():
    params = {"a": np.ones(2, np.float32), "b": np.ones(2)}
    opt, monitor = ds.SGD(params, 0.5), ds.Monitor([stop.ParameterChange(1 / 8)])
    while not monitor.update(params["b"].sum(), params, params, epoch=opt.steps):
        opt.step(params)
    assert (opt.steps, monitor.status, monitor.success) == (4, Status.CONVERGED, True)
    assert_array_equal(monitor.history["grad_norm"], 2 * 0.5 ** monitor.history["epoch"])
    assert monitor.update(np.nan, params)
    assert (monitor.status, monitor.success) == (Status.DIVERGED, False)

    w, early = np.ones(1), ds.Monitor(stop.EarlyStopping(lambda x: abs(x - 3), 2))
    while not early.update(0, w):
        w += 1
    assert w == 3
    for rule in (stop.GradientNorm(1), stop.ParameterChange(1), stop.EarlyStopping(sum)):
        with pytest.raises(ValueError, match="needs update"):
            ds.Monitor(rule).update(1.0)


_rng = np.random.default_rng(0)
X = _rng.standard_normal((103, 4))
Y = X @ [1, -2, 3, 0.5] + 0.1 * _rng.standard_normal(103)


def regression(lr=0.05, kind=ds.SGD, **keywords):
    w = np.zeros(4)

    def batch_fn(indices):
        residual = X[indices] @ w - Y[indices]
        return np.mean(residual**2) / 2, X[indices].T @ residual / len(indices)

    return kind(w, lr, **keywords), batch_fn, len(X)


def test_train_shuffles_every_sample_into_each_epoch(capsys):
    opt, batch_fn, n = regression(ds.schedules.Cosine(0.1, 40 * 11))
    batches = []
    result = ds.train(
        opt, lambda i: batches.append(i) or batch_fn(i), n, batch_size=10, epochs=40, progress=True
    )
    orders = np.concatenate(batches).reshape(40, n)
    assert np.all(np.sort(orders) == np.arange(n))
    assert len(np.unique(orders, axis=0)) == 40
    assert (result.status, result.success, result.nit, result.nfev) == (
        Status.COMPLETED,
        True,
        40,
        440,
    )
    assert_allclose(result.x, np.linalg.lstsq(X, Y, rcond=None)[0], atol=2e-3)
    assert result.fun == pytest.approx(batch_fn(np.arange(n))[0], rel=1e-3)
    assert "440/440" in capsys.readouterr().err


def test_train_resumes_with_a_generator():
    whole, halves, rng = (
        regression(kind=ds.Adam),
        regression(kind=ds.Adam),
        np.random.default_rng(5),
    )
    ds.train(*whole, epochs=4, seed=5)
    for _ in range(2):
        ds.train(*halves, epochs=2, seed=rng)
    assert everything(whole[0]) == everything(halves[0])


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        (stop.GradientNorm(0.05), Status.CONVERGED),
        (stop.ParameterChange(0.05), Status.CONVERGED),
        (stop.ObjectiveChange(1e-3), Status.CONVERGED),
        (stop.TargetValue(0.1), Status.TARGET_REACHED),
        (stop.TargetValue(0), Status.MAX_ITER),
        (stop.TimeLimit(0), Status.TIME_LIMIT),
    ],
)
def test_train_stops(rule, status):
    result = ds.train(*regression(), epochs=60, stop=rule)
    assert result.status is status
    assert (result.nit == 60) == (status is Status.MAX_ITER)


def test_train_restores_the_best_epoch():
    problem, seen = regression(), []
    rule = stop.EarlyStopping(lambda w: abs(w[2] - 1.5), 2)
    result = ds.train(*problem, epochs=50, stop=rule, callback=lambda it: seen.append(it.x.copy()))
    assert result.status is Status.EARLY_STOPPED
    assert_array_equal(problem[0].params, seen[-3])
    assert result.fun == result.history["fun"][-3]


@pytest.mark.parametrize("epochs", [3, 300])
def test_train_reports_divergence(epochs):
    with np.errstate(all="ignore"):
        result = ds.train(*regression(5.0), epochs=epochs)
    assert (result.status, result.success) == (Status.DIVERGED, False)
    assert np.isfinite(result.x).all()


def test_train_with_bad_batches_and_ctrl_c():
    opt, batch_fn, n = regression(on_nonfinite="skip")
    result = ds.train(opt, lambda i: (np.nan, None) if 0 in i else batch_fn(i), n, epochs=3)
    assert (result.success, opt.steps) == (True, 9)

    def interrupted(indices):
        if opt.steps == 15:
            raise KeyboardInterrupt
        return batch_fn(indices)

    assert (ds.train(opt, interrupted, n).status, opt.steps) == (Status.INTERRUPTED, 15)
    with pytest.raises(TypeError, match="must return a pair"):
        ds.train(opt, lambda i: 1.0, n)
    with pytest.raises(ValueError, match="batch_size"):
        ds.train(opt, batch_fn, n, batch_size=0)


def test_reading_a_long_history_in_every_step_stops_copying_it():
    monitor = ds.Monitor()
    for k in range(5000):
        monitor.update(1 / (k + 1))
        assert monitor.history.fun[-1] == 1 / (k + 1)
    first, second = monitor.history.fun, monitor.history.fun
    assert np.shares_memory(first, second)
    assert not first.flags.writeable


def test_a_stopping_rule_of_ones_own():
    class Budget:
        def check(self, history):
            return Status.MAX_ITER if history.nfev[-1] >= 10 else None

    result = ds.minimize(lambda x: np.sum(x**4), [1.0, 2.0], jac=lambda x: 4 * x**3, stop=Budget())
    assert (result.status, result.message) == (Status.MAX_ITER, "The rule Budget ended the run.")
    assert result.history.nfev[-2] < 10 <= result.nfev
    Budget.check = lambda self, history: True
    with pytest.raises(TypeError, match=r"Budget.check must return a ds.Status or None"):
        ds.minimize(np.square, 1.0, stop=Budget())
