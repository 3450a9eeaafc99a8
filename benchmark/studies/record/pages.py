"""The manual's tables of scores, from the recorded results alone."""

import json
import shlex
import statistics
from pathlib import Path
from typing import Any

from ...commands.report.runs import RECORDED_SWEEPS
from ...commands.report.tables import table
from ...speed.docs import markers, replace_block

Runs = list[dict[str, Any]]
OWN_SCORES = ("success", "barrier", "food_share")


def each_seed(runs: Runs, key: str) -> str:
    scores = [run[key] for run in runs]
    digits = next(digits for digits, limit in ((3, 0.5), (2, 20), (1, float("inf"))) if max(map(abs, scores)) < limit)
    return ", ".join(f"{score:.{digits}f}" for score in scores)


def as_typed(flags: str) -> str:
    words = []
    for flag, _, value in (word.partition("=") for word in shlex.split(flags)):
        pairs = json.loads(value).items() if flag == "--env-kwargs" else None
        words += [flag, *([f"{k}={v}" for k, v in pairs] if pairs else [] if value == "True" else [value])]
    return " ".join(words)


def row_of(runs: Runs) -> dict[str, str]:
    first = runs[0]
    scores = [f"exploitability {each_seed(runs, 'eval_exploitability')}"] if "eval_exploitability" in first else []
    scores = scores or [each_seed(runs, "eval_return")]
    scores += [f"{name} {each_seed(runs, f'eval_{name}')}" for name in OWN_SCORES if f"eval_{name}" in first]
    means = {key: f"{statistics.fmean(run[key] for run in runs):.1f}" for key in first["further"]}
    return {
        "Run": f"`{Path(first['config']['script']).stem} {as_typed(first['flags'])}`",
        "Return of each seed": "; ".join(scores),
        "In the original": means.get("return_in_original", ""),
        "Scripted": means.get("scripted", ""),
        "Steps": f"{max(run['env_steps'] for run in runs) / 1e6:.2f}M",
        "Seconds": f"{max(run['wall_seconds'] for run in runs):.0f}",
    }


def table_of(path: Path) -> str:
    methods: dict[tuple[str, str], Runs] = {}
    for run in (recorded := json.loads(path.read_text(encoding="utf-8"))):
        methods.setdefault((run["setting"], run["config"]["script"]), []).append(run | run["result"] | run["further"])
    rows = [row_of(runs) for runs in methods.values()]
    head = [title for title in rows[0] if any(row[title] for row in rows)]
    seeds = ", ".join(dict.fromkeys(str(run["config"]["args"]["seed"]) for run in recorded))
    machines = " ".join(dict.fromkeys(f"gatherrl {run['version']}; {run['machine']}." for run in recorded))
    return f"{table(head, [[row[title] for title in head] for row in rows])}\n\nSeeds {seeds}. {machines}"


def with_tables(page: str, results: Path) -> str:
    """The page with the tables that it has markers for."""
    for name in RECORDED_SWEEPS:
        if markers(f"{name}.toml")[0] in page and (path := results / f"{name}.json").exists():
            page = replace_block(page, f"{name}.toml", table_of(path))
    return page
