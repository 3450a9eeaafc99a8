"""Our multi-agent scores beside the published ones."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from ...commands.report.tables import table
from .provenance import provenance

Runs = list[dict[str, Any]]
HEAD = ["Task", "Script", "Score (each seed)", "In the original", "In training", "Published", "Steps", "Time"]


class Published(NamedTuple):
    task: str
    score: str
    """The key of ours, in a recorded run."""
    theirs: str = ""


# Papoudakis et al. (2021), arXiv:2006.07869. docs/results.md gives the sources of the others.
SETTINGS = {
    "mappo-8x8-coop": Published("Foraging 8x8-2p-2f-coop", "eval_food_share", "1.00 after 20M"),
    "qmix-8x8-coop": Published("Foraging 8x8-2p-2f-coop", "eval_food_share", "0.96 after 2M"),
    "mappo-10x10": Published("Foraging 10x10-3p-3f", "eval_food_share", "0.99 after 20M"),
    "mappo-15x15": Published("Foraging 15x15-4p-3f", "eval_food_share", "0.96 after 20M"),
    "mappo-15x15-long": Published("Foraging 15x15-4p-3f", "eval_food_share", "0.96 after 20M"),
    "mappo-smax": Published("SMAX 2s3z", "eval_success", "About 0.79 over all maps, after 10M"),
    "mappo-spread": Published("simple_spread", "eval_return", "About −7.5 after 20M"),
    "mappo-spread-preset": Published("simple_spread", "eval_return", "About −7.5 after 20M"),
    "maddpg-listener": Published("simple_speaker_listener, discrete", "eval_return"),
    "maddpg-reference": Published("simple_reference, discrete", "eval_return"),
}


def comparison(settings: Mapping[str, Runs], each_seed: Callable[[Runs, str], str]) -> str:
    lines = []
    for name, runs in settings.items():
        task, score, theirs = SETTINGS[name]
        curve, config = score.replace("eval_return", "episodic_return").removeprefix("eval_"), runs[0]["config"]
        preset = f" --preset {config['args']['preset']}" * bool(config["args"]["preset"])
        exploring = fmean(run["curves"][f"charts/{curve}"][2][-1] for run in runs)
        lines.append(
            [
                task,
                f"`{config['script'].removesuffix('.py')}{preset}`",
                each_seed(runs, score),
                each_seed(runs, "food_in_original" if "food" in score else "return_in_original"),
                f"{exploring:.2f}",
                theirs,
                f"{runs[0]['env_steps'] / 1e6:.1f}M",
                "{:.0f} to {:.0f} s".format(*(end(run["wall_seconds"] for run in runs) for end in (min, max))),
            ]
        )
    return f"{table(HEAD, lines)}\n\n{provenance(settings)}"
