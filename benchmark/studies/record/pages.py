"""The docs' tables and figures of scores, from the recorded results alone."""

import json
import math
import shlex
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...commands.report.groups import Groups, group_runs
from ...commands.report.runs import TASK_SWEEPS, recorded_runs
from ...commands.report.tables import table
from ...speed.docs import markers, replace_block
from . import baselines, published, tasks
from .provenance import provenance, with_versions
from .scaling_figure import plot_scaling

Runs = list[dict[str, Any]]
FIGURES = {
    "discrete": ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "cartpole_no_velocity"),
    "continuous": ("Pendulum-v1", "reach", "envpool:HalfCheetah-v5", "envpool:Hopper-v5"),
}


def by_setting(path: Path) -> dict[str, Runs]:
    settings: dict[str, Runs] = {}
    for run in json.loads(path.read_text(encoding="utf-8")):
        settings.setdefault(run["setting"], []).append({**run, **run["result"], **run["further"]})
    return settings


def each_seed(runs: Runs, key: str) -> str:
    if key not in runs[0]:
        return ""
    scores = [run[key] for run in runs]
    digits = 2 if max(map(abs, scores)) < 20 else 1 if max(map(abs, scores)) < 1000 else 0
    return f"**{statistics.fmean(scores):.{digits}f}** ({', '.join(f'{score:.{digits}f}' for score in scores)})"


def as_typed(flags: str) -> str:
    words = []
    for flag, _, value in (word.partition("=") for word in shlex.split(flags)):
        pairs = json.loads(value).items() if flag == "--env-kwargs" else None
        words += [flag, *([f"{k}={v}" for k, v in pairs] if pairs else [] if value == "True" else [value])]
    return f"`{' '.join(words)}`" if words else "None"


def lag_table(settings: dict[str, Runs]) -> str:
    """The steps that asynchronous training needs, beside lockstep's."""
    if "slow-lockstep" not in settings:
        return ""
    free, locked = ([run["steps_to_475"] or math.inf for run in settings[name]] for name in ("slow", "slow-lockstep"))
    ratio = statistics.fmean(free) / statistics.fmean(locked)
    cells = [", ".join(f"{steps:,.0f}" if steps < math.inf else "never" for steps in each) for each in (free, locked)]
    return table(["Steps to 475, asynchronous", "In lockstep", "Ratio of the means"], [[*cells, f"{ratio:.2f}"]])


def script_table(path: Path) -> str:
    settings, rows = by_setting(path), []
    for name, runs in settings.items():
        own = [name for name in ("success", "barrier") if f"eval_{name}" in runs[0]]
        success = "".join(f"; {name} {each_seed(runs, f'eval_{name}')}" for name in own)
        success += f"; a random agent's {runs[0]['random_success']:.2f}" if "random_success" in runs[0] else ""
        success += f"; before training {runs[0]['base_success']:.2f}" if "base_success" in runs[0] else ""
        success += f"; scripted {runs[0]['scripted']:.1f}" if "scripted" in runs[0] else ""
        peak = max(run["peak_bytes"] or 0 for run in runs)
        rows.append(
            {
                "Flags": as_typed(runs[0]["flags"]),
                "Return (each seed)": each_seed(runs, "eval_return") + success,
                "In the original": each_seed(runs, "return_in_original"),
                "Longest run": f"{max(run['wall_seconds'] for run in runs):.0f} s",
                "Memory": f"{peak / 1e9:.1f} GB" if peak else "not measured",
            }
        )
    further = (baselines.table(settings), baselines.rules_table(settings), lag_table(settings))
    return "\n\n".join(filter(None, (with_versions(rows, settings), *further, provenance(settings))))


def blocks(results: Path) -> dict[str, str]:
    """Each sweep's tables."""
    found = {path.stem: script_table(path) for path in sorted(results.glob("*_gpu.json"))}
    for path in (results / f"{name}.json" for name in ("published", *TASK_SWEEPS)):
        if path.exists():
            write = published.comparison if path.stem == "published" else tasks.scores
            found[path.stem] = write(by_setting(path), each_seed)
    return found


def with_tables(page: str, results: Path) -> str:
    """The page with the tables that it has markers for."""
    for key, content in blocks(results).items():
        if markers(key)[0] in page:
            page = replace_block(page, key, content)
    return page


def draw(results: Path, docs: Path) -> None:
    import matplotlib

    from ...commands.report import figures
    from ...commands.report.analysis import analyse

    records = [replace(run, recorded=False, setting="") for run in recorded_runs(results)]
    records = [run for run in records if not run.config["env_kwargs"].get("pixels")]
    records = [run for run in records if not run.place.startswith(TASK_SWEEPS)]  # these have other budgets
    for name, environments in FIGURES.items():
        groups: Groups = {}
        for environment in environments:
            # One at a time, so that a script with a preset for each environment keeps one name and colour.
            groups |= group_runs([run for run in records if run.config["args"]["env_id"] == environment])[0]
        groups = {key: {plain(label): runs for label, runs in each.items()} for key, each in groups.items()}
        if groups:
            with matplotlib.rc_context(figures.STYLE):
                figure = figures.curves(analyse(groups, "eval_return", "charts/episodic_return", {}), "steps")
                figure.savefig(docs / f"{name}.png", dpi=140)
    if (swarm := results / "maddpg_swarm_gpu.json").exists():
        sizes = {
            runs[0]["config"]["env_kwargs"]["N"]: runs
            for name, runs in by_setting(swarm).items()
            if name.count("-") == 1
        }
        plot_scaling(sizes, docs / "agents.png")


def plain(label: str) -> str:
    return " ".join(word.removesuffix("=True") for word in label.split() if not word.endswith("=False"))
