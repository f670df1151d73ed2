"""Everything that users can store, and how to go on with each.

`python tests/stored_samples.py FILE [NAME ...]` writes the installed release's samples, or those
named. The file maps each name to its pickle, and to the numbers that this release gave when it went
on from there. test_stored.py holds every later release to those numbers.
"""

import gzip
import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy import optimize, sparse

import downslope as ds
from downslope.linear import LinearClassifier, LinearRegressor

X = np.sin(np.arange(240.0) ** 2).reshape(60, 4) * [1, 10, 0.1, 1] + [0, 0, 0, 5]
Y = X @ [2, -0.1, 10, 0] + 0.1 * np.cos(np.arange(60.0) ** 2)
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [-0.7, 0.7])]
POINT = np.array([0.9, -0.4, 0.3])

RULES = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "AdaGrad": {"lr_decay": 0.01},
    "RMSProp": {"centered": True, "momentum": 0.5, "eps": 1e-3},
    "Adam": {"amsgrad": True},
    "AdamW": {"clip_norm": 1.0},
}
LATER_RULES = {
    **{name: {} for name in ("Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "Adafactor")},
    **{name: {} for name in ("Lion", "LAMB")},
    "ASGD": {"t0": 1},
    "Muon": {"ns_steps": 0},  # Its products round differently from one CPU to the next.
    "ScheduleFreeAdamW": {"warmup_steps": 5},
    "AdaGrad": {"rowwise": True},
}
NAMESAKES = ("LogisticRegression", "LinearSVC", "Lasso", "Ridge", "PoissonRegressor", "LassoCV")
LATER_NAMESAKES = ("RidgeCV", "RidgeClassifier", "SGDClassifier", "SGDRegressor", "LinearSVR")
SOLVERS = ("dual", "newton", "sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam")


def step_arrays(opt):
    for _ in range(3):
        opt.step({key: np.sin(w + opt.steps) for key, w in opt.params.items()})
    return [opt.params, opt.averaged, opt.steps, opt.note]


def optimizer(name):
    params = {"W": np.linspace(-1, 1, 6).reshape(2, 3), ("b", 1): np.ones(3, np.float32)}
    own = {"W": {"project": ds.sets.Box(np.full(3, -0.5), 2), "average": ds.SWA(1, 2)}}
    lr = ds.schedules.Warmup(ds.schedules.Plateau(0.1), 2)
    opt = getattr(ds, name)(params, lr, average=ds.EMA(0.9), overrides=own, **RULES[name])
    opt.note = "an attribute of the user's"
    step_arrays(opt)
    return opt


def step_tensors(opt):
    params = [param for group in opt.param_groups for param in group["params"]]
    for _ in range(3):
        for param in params:
            param.grad = param.detach().cos()
        opt.step()
    return [tensor.detach().numpy() for tensor in (*params, *opt.averaged)]


def torch_optimizer(name, steps=True):
    import torch

    first, second = torch.linspace(-1, 1, 6).double(), torch.ones(2, 2)
    groups = [
        {"params": [first.requires_grad_()], "project": ds.sets.L2Ball(1.5)},
        {"params": [second.requires_grad_()], "average": ds.Polyak(1)},
    ]
    kind = getattr(ds.torch, {"AdaGrad": "Adagrad", "RMSProp": "RMSprop"}.get(name, name))
    opt = kind(groups, 0.1, average=ds.EMA(0.9), **RULES[name])
    if steps:
        step_tensors(opt)
    return opt


def load_and_step_tensors(name, state):
    opt = torch_optimizer(name, steps=False)
    opt.load_state_dict(state)
    return step_tensors(opt)


def load_and_step_arrays(name, state):
    opt = optimizer(name)
    step_arrays(opt)
    opt.load_state_dict(state)
    return [step_arrays(opt)[2], opt.state_dict()["lr"]]


def later_optimizer(name, steps=True):
    params = {"layers": [np.linspace(-1, 1, 6).reshape(2, 3), {"W": np.ones((2, 2), np.float32)}]}
    opt = getattr(ds, name)(params, 0.1, **LATER_RULES[name])
    if name == "ScheduleFreeAdamW":
        opt.train()
    if steps:
        step_nested_arrays(opt)
    return opt


def step_nested_arrays(opt):
    first, second = opt.params["layers"]
    for _ in range(3):
        opt.step({"layers": [np.sin(first + opt.steps), {"W": np.cos(second["W"] + first[0, :2])}]})
    return [opt.params, opt.averaged, opt.steps]


def later_checkpoint(name):
    with tempfile.TemporaryDirectory() as folder:
        later_optimizer(name).save(path := Path(folder, "saved"))
        return path.read_bytes()


def load_later_checkpoint(name, content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "saved")).write_bytes(content)
        (opt := later_optimizer(name, steps=False)).load(path)
    return step_nested_arrays(opt)


def lean_optimizer(state_dtype="int8", steps=2):
    """The optimizer of data/format-2.npz."""
    params = {"W": np.ones((41, 100), np.float16), "z": np.ones(3, np.complex64)}
    opt = ds.Adam(params, 1e-4, state_dtype=state_dtype, master_weights=True)
    for _ in range(steps):
        opt.step({"W": np.resize([1, -2, 1e-3], (41, 100)), "z": [1, 1j, -1]})
    return opt


def lean_torch_optimizer(state_dtype="int8", steps=2):
    import torch

    weights = torch.ones(41, 100, dtype=torch.bfloat16)
    weights.grad = torch.from_numpy(np.resize([1, -2, 1e-3], (41, 100))).bfloat16()
    opt = ds.torch.Adam([weights], 1e-4, state_dtype=state_dtype, master_weights=True)
    for _ in range(steps):
        opt.step()
    return opt


def spiked_optimizer(state_dtype="int8", steps=1):
    """The optimizer of data/format-3.npz. Its first two blocks have the two widest levels."""
    opt = ds.Adam(np.zeros(4096, np.float32), state_dtype=state_dtype)
    for _ in range(steps):
        opt.step(spiked_gradient())
    return opt


def spiked_gradient():
    gradient = np.full(4096, 1e-2)
    gradient[[0, 64]] = 1e10, 1e19
    return gradient


def read_spiked_state(state):
    (opt := spiked_optimizer(None, 0)).load_state_dict(state)
    return opt.state_dict()["parameters"][0]["arrays"]


def narrow_optimizer(name, state_dtype="int8", state=None):
    """Format 2 kept more of these rules' state narrow than is kept now."""
    own = {"RMSProp": {"centered": True}, "Adam": {"amsgrad": True}}[name]
    opt = getattr(ds, name)(np.zeros(4096, np.float32), state_dtype=state_dtype, **own)
    opt.load_state_dict(state) if state else opt.step(np.resize([1, -2, 1e-3], 4096))
    return opt


def read_narrow_state(name, opt):
    return narrow_optimizer(name, None, opt.state_dict()).state_dict()["parameters"][0]["arrays"]


FORMAT_3_RULES = {
    "SOAP": ("SOAP", {"precondition_frequency": 2}),
    "MuonAdamW": ("MuonAdamW", {}),
    "Prodigy": ("Prodigy", {"d0": 0.1}),
    "restrained": ("AdamW", {"cautious": True, "clip_update": 0.5}),
}


def format_3_optimizer(label):
    name, own = FORMAT_3_RULES[label]
    opt = getattr(ds, name)(
        {"W": np.sin(np.arange(6.0) ** 2).reshape(2, 3), "b": np.ones(3)}, 0.1, **own
    )
    opt.note = "an attribute of the user's"
    step_arrays(opt)
    return opt


def format_3_torch_optimizer(label, state=None):
    import torch

    name, own = FORMAT_3_RULES[label]
    weights = torch.arange(6.0).double().square().sin().view(2, 3).requires_grad_()
    opt = getattr(ds.torch, name)([weights], 0.1, **own)
    opt.load_state_dict(state) if state else step_tensors(opt)
    return opt


def read_lean_state(state):
    """Without a step, whose stochastic rounding may differ between releases."""
    if "param_groups" in state:
        (opt := lean_torch_optimizer(None, 0)).load_state_dict(state)
        return {name: t.numpy() for name, t in sorted(opt.state_dict()["state"][0].items())}
    (opt := lean_optimizer(None, 0)).load_state_dict(state)
    return [record["arrays"] for record in opt.state_dict()["parameters"].values()]


def later_torch_optimizer(name, state=None):
    import torch

    weights = torch.linspace(-1, 1, 6).double().view(2, 3).requires_grad_()
    opt = getattr(ds.torch, name.replace("Grad", "grad"))([weights], 0.1, **LATER_RULES[name])
    if name == "ScheduleFreeAdamW":
        opt.train()
    opt.load_state_dict(state) if state else step_tensors(opt)
    return opt


def comparison():
    return ds.compare(lambda *_: 1.0, {"SGD": ds.SGD}, 1, rates=[0.5], progress=False)


def read_result(result):
    kkt = result["kkt"] and [result["kkt"].stationarity, result["kkt"]["feasibility"]]
    names = ("x", "fun", "jac", "nit", "nfev", "njev", "success", "message", "multipliers")
    return [[result[name] for name in names], str(result.status), kkt, dict(result.history)]


def constrained():
    return ds.minimize(optimize.rosen, POINT, constraints=ds.Inequality(np.sum))


def through_scipy():
    constraint = {"type": "eq", "fun": np.sum}
    return optimize.minimize(
        optimize.rosen, POINT, method=ds.scipy_method(), constraints=constraint
    )


def fitted_curve():
    return ds.least_squares(lambda p: p[0] * np.exp(p[1] * np.arange(4)) - [1, 2, 3, 5], [1, 1])


def trained():
    w = np.ones(2)
    return ds.train(ds.SGD({"w": w}, 0.1), lambda rows: (w @ w, {"w": 2 * w}), 8, epochs=3)


def iterate():
    seen = []
    ds.minimize(optimize.rosen, POINT, callback=seen.append, max_iter=2)
    return seen[-1]


def monitor(updates):
    rules = [
        ds.stop.EarlyStopping(np.sum, 3),
        ds.stop.ParameterChange(1e-9),
        ds.stop.TimeLimit(np.inf),
    ]
    watcher = ds.Monitor(rules)
    for t in range(updates):
        watcher.update(1 / (t + 1), POINT * (t - 1) ** 2, extra=t)
    return watcher


def update_monitor(watcher):
    before, x = [str(watcher.status), watcher.message], POINT * 30
    ended = [watcher.update(0.1, x), watcher.update(0.05, x := POINT * 40)]
    columns = {name: column for name, column in watcher.history.items() if name != "time"}
    return [before, ended, x, watcher.success, columns]


def fitted(kind, solver):
    y = LABELS if kind is LinearClassifier else Y
    return kind(alpha=0.01, l1_ratio=0.2, solver=solver, warm_start=True, random_state=0).fit(X, y)


def fitted_counts():
    model = LinearRegressor("tweedie", power=1.2, penalty_factor=[0, 1, 1, 2])
    return model.fit(X, np.exp(np.column_stack([Y, -Y])))


def fitted_namesake(name):
    is_classifier = name in NAMESAKES[:2] or "Classifier" in name
    return getattr(ds.linear, name)().fit(X, LABELS if is_classifier else np.exp(Y))


def use_estimator(model):
    facts = [model.coef_, model.intercept_, model.n_iter_, model.gap_, model.solver_]
    return [facts, model.predict(X), dict(model.history_), repr(model)]


def stream(kind, solver, form=np.asarray, **keywords):
    model = kind(solver=solver, random_state=0, **keywords)
    for _ in range(4):
        feed(model, form)
    return model


def feed(model, form=np.asarray):
    """One pass over the rows, in chunks. Returns the score."""
    classifies = isinstance(model, LinearClassifier)
    y, extra = (LABELS, {"classes": np.unique(LABELS)}) if classifies else (Y, {})
    for rows in np.split(np.arange(60), 3):
        model.partial_fit(form(X[rows]), y[rows], **extra)
    return model.score(X, y)


def plateau():
    schedule = ds.schedules.Plateau(1.0, patience=2)
    for metric in (3, 2, 2, 2):
        schedule.step(metric)
    return schedule


def tracked_step():
    opt = ds.SGD(np.zeros(2), 1, track=True)
    opt.step([3, 4])
    return opt.last_step


def sets():
    s = ds.sets
    simple = [
        s.NonNegative(),
        s.Box(-0.1, [0.5, 1, 0.2]),
        s.L1Ball(),
        s.L2Ball(0.5, 0),
        s.Simplex(2),
    ]
    return [*simple, s.Halfspace([1, 2, 3], 0), s.Hyperplane([1, 0, 1], 2)]


def schedules():
    s = ds.schedules
    timed = [s.InverseTime(1), s.InverseSqrt(2), s.Exponential(1, 0.5), s.Piecewise([2], [1, 3])]
    return [*timed, s.Linear(1, 9), s.Warmup(s.Cosine(1, 9, 0.1), 2)]


def searches():
    s = ds.line_search
    return [s.Armijo(shrink=0.3), s.Goldstein(0.1), s.Wolfe(curvature=0.5), s.Exact(1e-8)]


def search(method):
    return method.search(optimize.rosen, POINT, -optimize.rosen_der(POINT), optimize.rosen_der)


def stopping_rules():
    s = ds.stop
    return [s.ObjectiveChange(1e-3), s.GradientNorm(1), s.TargetValue(2), s.ParameterChange(0.1)]


def diagnoses():
    noise = ds.diagnostics.gradient_noise(lambda rows: (0, X[rows].mean(axis=0)), 60, [4, 8])
    return ds.diagnostics.curvature(POINT, np.eye(3)), noise


def each(use):
    return lambda items: [use(item) for item in items]


def samples():
    """Yields each name, the function that makes the sample, and the function that uses it."""
    for name in RULES:
        yield name, partial(optimizer, name), step_arrays
        yield (
            f"{name} state",
            lambda n=name: optimizer(n).state_dict(),
            partial(load_and_step_arrays, name),
        )
        yield f"torch {name}", partial(torch_optimizer, name), step_tensors
        yield (
            f"torch {name} state",
            lambda n=name: torch_optimizer(n).state_dict(),
            partial(load_and_step_tensors, name),
        )
    for name in LATER_RULES:
        yield f"nested {name}", partial(later_optimizer, name), step_nested_arrays
        yield (
            f"nested {name} file",
            partial(later_checkpoint, name),
            partial(load_later_checkpoint, name),
        )
        if name != "Muon":  # On some CPUs it rounds its direction to bfloat16.
            yield f"torch later {name}", partial(later_torch_optimizer, name), step_tensors
            yield (
                f"torch later {name} state",
                lambda n=name: later_torch_optimizer(n).state_dict(),
                lambda state, n=name: step_tensors(later_torch_optimizer(n, state)),
            )
    for prefix, make in (("", lean_optimizer), ("torch ", lean_torch_optimizer)):
        yield f"{prefix}lean", make, lambda opt: read_lean_state(opt.state_dict())
        yield f"{prefix}lean state", lambda make=make: make().state_dict(), read_lean_state
    for label in FORMAT_3_RULES:
        yield f"new {label}", partial(format_3_optimizer, label), step_arrays
        yield f"torch new {label}", partial(format_3_torch_optimizer, label), step_tensors
        yield (
            f"torch new {label} state",
            lambda n=label: format_3_torch_optimizer(n).state_dict(),
            lambda state, n=label: step_tensors(format_3_torch_optimizer(n, state)),
        )
    yield "comparison", comparison, lambda report: [report.rows[0]["rate"], len(report.runs)]
    yield "spiked", spiked_optimizer, lambda opt: read_spiked_state(opt.state_dict())
    for name in ("RMSProp", "Adam"):
        yield f"narrow {name}", partial(narrow_optimizer, name), partial(read_narrow_state, name)
    yield "result", lambda: ds.minimize(optimize.rosen, POINT), read_result
    yield "result with constraints", constrained, read_result
    yield "result of SciPy", through_scipy, read_result
    yield "result of least squares", fitted_curve, lambda fit: [read_result(fit), fit.covariance()]
    yield "result with hess_inv", lambda: ds.minimize(optimize.rosen, POINT), lambda r: r.hess_inv
    yield "curve fits", lambda: ds.curve_fit_many(np.multiply, Y, X.T, [1]), vars
    yield "result of train", trained, read_result
    yield "iterate", iterate, vars
    yield "last step", tracked_step, vars
    yield "running monitor", partial(monitor, 3), update_monitor
    yield "ended monitor", partial(monitor, 5), update_monitor
    for kind in (LinearClassifier, LinearRegressor):
        for solver in SOLVERS:
            yield f"{kind.__name__} {solver}", partial(fitted, kind, solver), use_estimator
        for solver in ("auto", "sgd", "adam"):
            yield (
                f"stream of {kind.__name__} {solver}",
                partial(stream, kind, solver),
                use_estimator,
            )
    wide = {"form": sparse.csr_array, "average": ds.EMA(0.5), "project": ds.sets.Box(-20, 20)}
    yield "stream of sparse rows", partial(stream, LinearClassifier, "auto", **wide), use_estimator
    rate = {"lr": ds.schedules.InverseSqrt(0.01), "batch_size": 4, "average": True}
    yield "stream at a given rate", partial(stream, LinearRegressor, "sgd", **rate), use_estimator
    yield "counts", fitted_counts, lambda model: [model.predict(X, offset=Y), repr(model)]
    for name, keywords in (("groups", {"groups": list("aabb")}), ("mcp", {"mcp": 3})):
        model = LinearRegressor(alpha=0.05, l1_ratio=1, **keywords)
        yield name, partial(model.fit, X, Y), lambda model: [model.predict(X), repr(model)]
    tasks = partial(ds.linear.MultiTaskLasso(0.05).fit, X, np.column_stack([Y, -Y]))
    yield "MultiTaskLasso", tasks, lambda model: model.predict(X)
    for name in (*NAMESAKES, *LATER_NAMESAKES):
        yield name, partial(fitted_namesake, name), lambda model: [model.coef_, model.predict(X)]
    yield "unfitted", lambda: LinearRegressor("huber", project=ds.sets.L1Ball(3)), repr
    yield "plateau", plateau, lambda schedule: [schedule.step(2), schedule(0)]
    yield "schedules", schedules, each(lambda schedule: schedule(3))
    yield "sets", sets, each(lambda region: region.project(POINT))
    yield "averages", lambda: [ds.EMA(0.5), ds.SWA(1, 2), ds.Polyak(3)], repr
    yield "losses", lambda: [getattr(ds.losses, name)() for name in ds.losses.__all__], repr
    yield "line searches", searches, each(lambda method: search(method).length)
    yield "line search step", lambda: search(ds.line_search.Wolfe()), vars
    yield "stopping rules", stopping_rules, repr
    yield (
        "constraints",
        lambda: [ds.Equality(np.sum), ds.Inequality(np.sum, np.ones_like)],
        each(lambda c: [type(c).__name__, c.fun(POINT)]),
    )
    yield "rows", lambda: ds.Rows([1], [[2.0]]), vars
    yield "diagnoses", diagnoses, lambda pair: [list(pair[0]), vars(pair[1])]


if __name__ == "__main__":
    stored = {}
    for name, make, use in samples():
        if name in sys.argv[2:] or not sys.argv[2:]:
            data = pickle.dumps(make())
            stored[name] = data, use(pickle.loads(data))
    with gzip.GzipFile(sys.argv[1], "xb", mtime=0) as file:
        pickle.dump(stored, file)
