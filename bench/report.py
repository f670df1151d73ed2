"""The table, the machine's description and the plot."""

import datetime
import importlib.metadata
import os
import platform
import re
import statistics
from pathlib import Path

from bench.harness import BARE, FLOOR, OURS
from downslope._runtime import config

PEERS = "scipy torch jax optax deepspeed pot casadi scikit-learn snapml vowpalwabbit"


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "CPU": model[1] if model else platform.processor(),
        "CPUs": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        **config(),
        **{name: installed.get(name, "missing") for name in PEERS.split()},
    }


def duration(seconds):
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def timing(result, name):
    """The median, and half the interquartile range of the rounds."""
    low, median, high = statistics.quantiles(result["samples"][name], method="inclusive")
    return f"{duration(median)} ±{(high - low) / 2 / median:.0%}"


def line(cells):
    return f"| {' | '.join(cells)} |"


def rows(result):
    if "rows" in result:
        heading, *body = result["rows"]
        yield from map(line, [heading, ["---"] * len(heading), *body])
        return
    for bar in result["bars"]:
        cells = [result["name"], timing(result, OURS), "no peer", "", "", ""]
        if rival := bar["rival"]:
            cells[2:5] = rival, timing(result, rival), f"{bar['ratio']:.2f}×"
            if bar["bar"]:
                cells[5] = f"{bar['bar']:.3g}× {'met' if bar['ratio'] >= bar['bar'] else 'MISSED'}"
        yield line(cells)


def table(results):
    lines = ["| workload | downslope | against | its time | ratio | bar |", "| --- " * 6 + "|"]
    timed = [result for result in results if "rows" not in result]
    lines += [row for result in timed for row in rows(result)]
    for result in timed:
        for name, facts in result["facts"].items():
            if listed := ", ".join(f"{fact} {value}" for fact, value in facts.items()):
                lines.append(f"\n{result['name']}, {name}: {timing(result, name)}, {listed}")
        for name, why in result["missing"].items():
            lines.append(f"\n{result['name']}, {name}: not timed ({why})")
    for result in results:
        if "rows" in result:
            lines += [f"\n{result['name']}\n", *rows(result)]
    return "\n".join(lines) + "\n"


def new_figure(**keywords):
    from matplotlib.figure import Figure

    return Figure(layout="constrained", dpi=120, **keywords)


def plot_throughput(results, path):
    curves = {}
    for result in results:
        for name, seconds in result["seconds"].items():
            curve = curves.setdefault("memory floor" if name.startswith(FLOOR) else name, {})
            curve[result["size"]] = max(
                curve.get(result["size"], 0), result["size"] / seconds / 1e9
            )
    figure = new_figure(figsize=(7, 4))
    axes = figure.subplots()
    for name, curve in curves.items():
        dashes = {"memory floor": "--", BARE: ":"}.get(name)
        style = {"color": "gray", "linestyle": dashes} if dashes else {"marker": "o"}
        axes.plot(list(curve), list(curve.values()), label=name, **style)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="parameters", ylabel="billion parameters a second", ylim=0)
    axes.set_title(f"One Adam step, float32, {config()['threads']} threads")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def plot_curves(results, path):
    figure = new_figure(figsize=(11, 3.3 * -(-(len(results) + 1) // 3)))
    names = list(dict.fromkeys(name for result in results for name in result["curves"]))
    *panels, legend = figure.subplots(-(-(len(results) + 1) // 3), 3).flat
    lines = {}
    for axes, result in zip(panels, results, strict=False):
        for name, curve in result["curves"].items():
            seconds, excess = zip(*curve, strict=True)
            style = {"color": f"C{names.index(name)}", "linewidth": 2.5 if name == OURS else 1}
            (lines[name],) = axes.loglog(seconds, [max(e, 1e-4) for e in excess], ".-", **style)
        axes.axhline(0.01, color="gray", linestyle="--")
        axes.set(title=result["name"], xlabel="seconds in fit", ylabel="objective / optimum - 1")
        axes.set_ylim(top=min(axes.get_ylim()[1], 10))
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    for axes in (*panels[len(results) :], legend):
        axes.axis("off")
    legend.legend(lines.values(), lines, loc="center")
    figure.savefig(path)
