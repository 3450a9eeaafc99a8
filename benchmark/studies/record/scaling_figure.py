"""The swarm script's time, memory and score against the number of agents."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

PANELS = [
    ("wall_seconds", 1, "Time to train (s)"),
    ("peak_bytes", 1e-9, "Peak memory (GB)"),
    ("eval_return", 1, "Return for each agent (higher is better)"),
]


def plot_scaling(runs_by_agents: Mapping[int, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, counts = Figure(figsize=(10, 3.3), layout="constrained"), list(runs_by_agents)
    for axes, (key, scale, title) in zip(figure.subplots(1, 3), PANELS, strict=True):
        values = [[scale * run[key] for run in runs] for runs in runs_by_agents.values()]
        axes.plot(counts, [fmean(each) for each in values], "o-", label="maddpg_swarm_gpu")
        axes.vlines(counts, [min(each) for each in values], [max(each) for each in values])
        if key == "eval_return":
            axes.plot(counts, [runs[0]["scripted"] for runs in runs_by_agents.values()], "s--", label="Scripted")
            axes.legend()
        else:
            axes.set_ylim(bottom=0)
        axes.set(xlabel="Agents", xticks=counts)
        axes.set_title(title, fontsize="medium")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
