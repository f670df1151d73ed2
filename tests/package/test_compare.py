"""`ds.compare`, on losses whose best rates and lengths are known in closed form."""

import json
import math
import pickle

import numpy as np
import pytest

import downslope as ds


class Clock:
    now = 0.0


def candidate(best, speed, cost=1.0):
    """Its loss is (1 + ln²(lr / best)) / (speed · steps), and a step takes `cost` seconds."""
    return lambda params, lr: (1 + math.log(lr / best) ** 2, speed, cost)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: Clock.now)

    def train(make, steps, seed):
        train.calls += 1
        penalty, speed, cost = make(None)
        Clock.now += cost * steps
        return penalty * (1 + seed / 100) / (speed * steps)

    train.calls = 0
    return train


CANDIDATES = {
    "usual": candidate(1e-2, 1),
    "fast": candidate(10, 4, 2),
    "cheap": candidate(1e-6, 0.4, 0.1),
}


def test_it_finds_each_rate_and_the_fewest_steps(run):
    report = ds.compare(run, CANDIDATES | {"hopeless": candidate(1e-3, 0.01)}, 1000, progress=False)
    usual, fast, cheap, hopeless = report.rows
    assert [row["rate"] for row in report.rows] == [1e-2, 10, 1e-6, 1e-3]
    assert (usual["loss"], usual["steps"], usual["seconds"], usual["speedup"]) == (
        1e-3,
        1000,
        1000,
        1,
    )
    assert 250 <= fast["steps"] <= 270
    assert 2500 <= cheap["steps"] <= 2700
    assert fast["speedup"] == pytest.approx(500 / fast["steps"])
    assert (hopeless["steps"], hopeless["speedup"]) == (None, None)
    assert run.calls == len(report.runs) == len({tuple(r.values())[:4] for r in report.runs})
    assert json.loads(json.dumps(report.rows)) == pickle.loads(pickle.dumps(report)).rows
    assert "not reached" in str(report).splitlines()[4]


def test_seeds_give_a_spread_and_their_mean_must_arrive(run):
    def unlucky(make, steps, seed):
        return run(make, steps, seed) * (2 if seed and make(None)[1] > 1 else 1)

    report = ds.compare(
        unlucky, CANDIDATES, 1000, seeds=3, rates={"cheap": [1e-5, 1e-4]}, progress=False
    )
    usual, fast, cheap = report.rows
    assert (usual["loss"], usual["loss_spread"]) == pytest.approx((1.01e-3, 1e-5))
    assert 417 <= fast["steps"] <= 451
    assert {r["rate"] for r in report.runs if r["name"] == "cheap"} == {cheap["rate"], 1e-4}


def test_runs_that_fail_are_recorded_and_the_rest_go_on(run):
    def fragile(params, lr):
        return (math.nan if lr > 2e-6 else 1 + math.log(lr / 1e-6) ** 2), 1, 1

    candidates = {
        "usual": candidate(1e-3, 1),
        "broken": lambda params, lr: 1 / 0,
        "fragile": fragile,
    }
    report = ds.compare(run, candidates, 100, progress=False)
    _, broken, fragile = report.rows
    assert (broken["loss"], broken["error"]) == (None, "ZeroDivisionError: division by zero")
    assert (fragile["rate"], fragile["steps"]) == (1e-6, 100)
    assert "it diverged, to a loss of nan" in str(report)
    report = ds.compare(run, {"broken": candidates["broken"], **CANDIDATES}, 100, progress=False)
    assert [row["steps"] for row in report.rows] == [None] * 4


def test_an_interrupt_gives_what_is_known_and_the_log_resumes(run, tmp_path):
    def interrupted(make, steps, seed):
        if run.calls == 12:
            raise KeyboardInterrupt
        return run(make, steps, seed)

    candidates, log = (
        {"üblich $x$": CANDIDATES["usual"], "_快": CANDIDATES["fast"]},
        tmp_path / "runs",
    )
    with pytest.warns(UserWarning, match="interrupted"):
        part = ds.compare(interrupted, candidates, 1000, log=log, progress=False)
    assert (part.interrupted, part.rows[0]["steps"], part.rows[1]["steps"]) == (True, 1000, None)
    assert "üblich" in log.read_text("utf-8")
    log.write_bytes(log.read_bytes() + b'{"name": "_\xe5')  # As a killed process leaves it.
    whole = ds.compare(run, candidates, 1000, log=log, progress=False)
    assert run.calls == len(whole.runs) == len(log.read_text("utf-8").splitlines())
    assert whole.rows == ds.compare(run, candidates, 1000, progress=False).rows


def test_another_file_is_not_taken_for_a_log(run, tmp_path):
    for content in ("my notes", "a,b\n1,2\n", '{"name": 1}\n'):
        (log := tmp_path / "file").write_text(content)
        with pytest.raises(ValueError, match=r"line 1 of .* is no run"):
            ds.compare(run, CANDIDATES, 10, log=log, progress=False)
        assert log.read_text() == content


def test_the_plot_and_the_progress_bar(run, capsys):
    pytest.importorskip("matplotlib").use("agg")
    report = ds.compare(run, {"$a_$": CANDIDATES["usual"], "_b": CANDIDATES["fast"]}, 100)
    assert "lr=0.001, 100 steps" in capsys.readouterr().err
    figure = report.plot()
    figure.canvas.draw()
    assert [text.get_text() for text in figure.axes[1].get_legend().get_texts()] == ["$a_$", "_b"]
    assert max(figure.axes[1].lines[1].get_xdata()) == 200


def test_real_optimizers_start_from_their_own_default_rates():
    def train(make, steps, seed):
        opt = make(w := np.ones(1))
        for _ in range(steps):
            opt.step(w.copy())
        return np.abs(w)  # An array of one value will do.

    report = ds.compare(train, {"SGD": ds.SGD, "Prodigy": ds.Prodigy}, 3, progress=False)
    assert (report.rows[0]["rate"], report.rows[0]["loss"]) == (1, 0)
    assert next(r["rate"] for r in report.runs if r["name"] == "Prodigy") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run": None}, "run must be a function"),
        ({"run": lambda *_: None}, "run must return the loss"),
        ({"candidates": [ds.SGD]}, "candidates must be a dict"),
        ({"candidates": {"SGD": ds.SGD(np.ones(1))}}, "must be an optimizer's class"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"seeds": []}, "seeds is empty"),
        ({"rates": {"other": [1]}}, "'other', which is no candidate"),
        ({"rates": [0]}, "a rate must be above 0"),
    ],
)
def test_bad_arguments(changes, message, run):
    with pytest.raises((TypeError, ValueError), match=message):
        ds.compare(
            **{"run": run, "candidates": CANDIDATES, "steps": 5, "progress": False} | changes
        )


def test_a_rule_that_overfits_in_the_full_run_is_tuned_on_a_shorter_one():
    def run(make, steps, seed):
        speed, rate, floor = make(None)
        return floor + math.log(speed * steps / 1000) ** 2 + math.log10(rate * steps / 10) ** 2

    candidates = {"slow": lambda _, lr: (1, lr, 1.0), "fast": lambda _, lr: (3, lr, 0.7)}
    fast = ds.compare(run, candidates, 1000, progress=False).rows[1]
    assert fast["loss"] > 1.5
    assert fast["steps_rate"] > fast["rate"]
    assert run(lambda _: (3, fast["steps_rate"], 0.7), fast["steps"], 0) <= 1
    assert fast["steps"] < 500


def test_the_length_follows_the_mean_where_the_first_seed_is_unlucky():
    def run(make, steps, seed):
        return 1.0 if make(None) else (800 if seed == 0 else 200) / steps

    candidates = {"first": lambda _, lr: True, "second": lambda _, lr: False}
    report = ds.compare(run, candidates, 1000, seeds=3, rates=[1], progress=False)
    assert 400 <= report.rows[1]["steps"] <= 400 * 1.09
