"""A report's figures, sized for the text width of a paper."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from .analysis import Analysis
from .statistics import AGGREGATES, Estimate
from .tournaments import matrices

NAMES = ("curves_steps", "curves_time", "aggregates", "improvement", "profiles")
WIDTH = 6.75
# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,
    "savefig.dpi": 250,
}


def save_figures(analysis: Analysis, out: Path) -> list[str]:
    """Returns the names of those that there was something to draw in."""
    drawn = []
    with matplotlib.rc_context(STYLE):
        for name, figure in each_figure(analysis):
            figure.savefig(out / f"{name}.png")
            figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})
            drawn.append(name)
    return drawn


def each_figure(analysis: Analysis) -> Iterator[tuple[str, Figure]]:
    for axis in dict.fromkeys(key[0] for key, (_, band) in analysis.curves.items() if len(band.value)):
        yield f"curves_{axis}", curves(analysis, axis)
    if analysis.aggregates:
        yield "aggregates", aggregates(analysis)
        yield "profiles", profiles(analysis)
    if analysis.improvements:
        yield "improvement", improvement(analysis)
    if analysis.evaluations.cells:
        yield "evaluations", evaluations(analysis)
    for number, tournament in enumerate(analysis.tournaments, start=1):
        yield f"cross_play_{number}", matrices(tournament, WIDTH)


def look(analysis: Analysis, method: str) -> dict[str, Any]:
    turn, index = divmod(analysis.methods.index(method), len(COLOURS))
    return {"color": COLOURS[index], "linestyle": DASHES[turn % len(DASHES)]}


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def with_legend(analysis: Analysis, methods: Sequence[str], width: float, height: float) -> Figure:
    labels = []
    for method in methods:
        seeds = sorted({len(each[method]) for each in analysis.groups.values() if method in each})
        count = f"{seeds[0]}–{seeds[-1]}" if len(seeds) > 1 else str(seeds[0])
        labels.append(wrap(f"{method} ({count} seed{'s' * (seeds[-1] > 1)})", int(14 * width)))
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(width / (0.065 * longest + 0.5))))
    lines = math.ceil(len(labels) / columns) * max(len(label.splitlines()) for label in labels)
    figure = Figure(figsize=(width, height + 0.17 * lines + 0.1), layout="constrained")
    handles = [Line2D([], [], **look(analysis, method)) for method in methods]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    return figure


def band(axes: Any, x: np.ndarray, y: Estimate, style: dict[str, Any], stepped: bool = False) -> None:
    axes.plot(x, y.value, marker="o" if len(x) == 1 else "", drawstyle="steps-post" if stepped else "default", **style)
    axes.fill_between(x, y.low, y.high, step="post" if stepped else None, color=style["color"], alpha=0.18, lw=0)


def curves(analysis: Analysis, axis: str) -> Figure:
    count = len(analysis.groups)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = with_legend(analysis, analysis.methods, WIDTH if columns > 1 else 0.6 * WIDTH, 0.2 + 2.0 * rows)
    source, _, name = analysis.column.partition("/")
    quantity = f"{'Training' if source == 'charts' else 'Evaluation'} {name.removeprefix('episodic_')}"
    quantity = analysis.column if analysis.column == analysis.score else quantity
    for index, environment in enumerate(analysis.groups):
        axes = figure.add_subplot(rows, columns, index + 1)
        for method in analysis.methods:
            if curve := analysis.curves.get((axis, environment, method)):
                band(axes, *curve, look(analysis, method))
        for name, score in analysis.evaluations.baselines.get(environment, {}).items():
            axes.axhline(score, color="grey", linestyle="--", linewidth=0.8)
            axes.annotate(
                name, (1, score), xycoords=("axes fraction", "data"), ha="right", va="bottom", color="dimgrey"
            )
        axes.set_title(wrap(environment, 90 // max(2, columns)))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if axis == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if index + columns >= count:
            axes.set_xlabel("Environment steps" if axis == "steps" else "Wall time (s)")
        if index % columns == 0:
            axes.set_ylabel(quantity)
    return figure


def evaluations(analysis: Analysis) -> Figure:
    """A panel for each environment id, with its tasks along the bottom."""
    found = analysis.evaluations
    methods, ids = found.labels(2), found.labels(0)
    figure = Figure(figsize=(WIDTH, 2.4 * len(ids) + 0.17 * len(methods)), layout="constrained")
    styles: dict[str, Any] = {
        method: {
            "color": COLOURS[index % len(COLOURS)],
            "linestyle": "--" if method in found.controllers else "-",
            "marker": "os^v"[index // len(COLOURS) % 4],
            "markersize": 3,
        }
        for index, method in enumerate(methods)
    }
    for axes, env_id in zip(figure.subplots(len(ids), squeeze=False)[:, 0], ids, strict=True):
        tasks = found.labels(1, env_id)
        for method in found.labels(2, env_id):
            value, low, high = np.array([found.cells.get((env_id, task, method), [np.nan] * 3) for task in tasks]).T
            axes.plot(value, **styles[method])
            axes.vlines(range(len(tasks)), low, high, color=styles[method]["color"], alpha=0.4, linewidth=4)
        axes.set_xticks(range(len(tasks)), [wrap(task, 14) for task in tasks], rotation=90 * (len(tasks) > 10))
        axes.set(title=wrap(env_id, 90), ylabel=analysis.score)
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, [wrap(method, 90) for method in methods], loc="outside lower center")
    return figure


def interval_rows(axes: Any, estimates: Sequence[Estimate], colours: Sequence[str], labels: Sequence[str]) -> None:
    for row, (each, colour) in enumerate(zip(estimates, colours, strict=True)):
        if not np.isnan(each.low):
            axes.barh(row, each.high - each.low, 0.6, each.low, color=colour, alpha=0.6)
        axes.vlines(each.value, row - 0.3, row + 0.3, color="black", linewidth=1.2)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)


def rows_figure(labels: Sequence[str], width: float, margin: float) -> Figure:
    lines = max(len(label.splitlines()) for label in labels)
    return Figure(figsize=(width, margin + len(labels) * (0.14 + 0.13 * lines)), layout="constrained")


def aggregates(analysis: Analysis) -> Figure:
    labels = [wrap(method, 28) for method in analysis.aggregates]
    figure = rows_figure(labels, WIDTH, 0.75)
    colours = [look(analysis, method)["color"] for method in analysis.aggregates]
    for axes, name in zip(figure.subplots(1, len(AGGREGATES), sharey=True), AGGREGATES, strict=True):
        interval_rows(axes, [each[name] for each in analysis.aggregates.values()], colours, labels)
        axes.set_title(name)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis="x", useOffset=False)
    figure.supxlabel("Normalised score", fontsize="medium")
    return figure


def improvement(analysis: Analysis) -> Figure:
    labels = [f"{wrap('X: ' + first, 40)}\n{wrap('Y: ' + second, 40)}" for first, second in analysis.improvements]
    figure = rows_figure(labels, 0.75 * WIDTH, 0.55)
    axes = figure.subplots()
    axes.axvline(0.5, color="grey", linestyle="--", linewidth=0.8)
    colours = [look(analysis, first)["color"] for first, _ in analysis.improvements]
    interval_rows(axes, list(analysis.improvements.values()), colours, labels)
    axes.set(xlim=(-0.02, 1.02), xlabel="Probability that a run of X beats a run of Y")
    return figure


def profiles(analysis: Analysis) -> Figure:
    figure = with_legend(analysis, list(analysis.profiles), 0.6 * WIDTH, 2.4)
    axes = figure.subplots()
    for method, curve in analysis.profiles.items():
        band(axes, *curve, look(analysis, method), stepped=True)
    axes.set(xlabel="Normalised score τ", ylabel="Share of runs above τ", ylim=(-0.02, 1.02))
    return figure
