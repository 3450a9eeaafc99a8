"""The table of a sweep that is about its tasks: a row for each setting, beside any published score."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from .provenance import provenance, with_versions

Runs = list[dict[str, Any]]
# CleanRL's training returns after a million steps, and gymnax's PPO after ten million.
PUBLISHED = {
    "breakout": 28,
    **{"hopper-ppo": 2383, "hopper-sac": 2310, "hopper-td3": 3135},
    **{"walker2d-ppo": 2288, "walker2d-sac": 3591, "walker2d-td3": 4058},
    **{"halfcheetah-ppo": 1443, "halfcheetah-sac": 9635, "halfcheetah-td3": 9583},
}


def scores(settings: Mapping[str, Runs], each_seed: Callable[[Runs, str], str]) -> str:
    rows = []
    for name, runs in settings.items():
        curves = [run["curves"].get("charts/episodic_return") for run in runs]  # none if no episode has ended
        success = f"; success {each_seed(runs, 'eval_success')}" if "eval_success" in runs[0] else ""
        rows.append(
            {
                "Setting": f"`{name}`",
                "Return (each seed)": each_seed(runs, "eval_return") + success,
                "In the original": each_seed(runs, "return_in_original"),
                "In training": each_seed([{"x": c[2][-1]} for c in curves], "x").split("**")[1] if all(curves) else "",
                "Published": str(PUBLISHED.get(name, "")),
                "Steps": f"{steps / 1e6:.2f}M" if (steps := runs[0]["env_steps"]) >= 1e5 else f"{steps:,}",
                "Mean time": f"{fmean(run['wall_seconds'] for run in runs):.0f} s",
            }
        )
    return f"{with_versions(rows, settings)}\n\n{provenance(settings)}"
