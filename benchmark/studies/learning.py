"""Train each script as a user would, over fixed seeds, and hold the scores against their targets."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

import gpu_envs
from gpu_buffers.run import folder

from ..evaluate import carried_kwargs
from ..speed import docs, machine
from ..trained import load_program
from . import baselines
from .scaling_figure import plot_scaling


@dataclass(frozen=True)
class Task:
    command: str
    original: str | None
    """Where the exported policy is scored a second time, for `episodes` episodes."""
    target: float | None = None
    seeds: int = 3
    episodes: int = 100


# A child's peak memory starts at its parent's, so a small process stands between this one and the script.
WITH_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
SPREAD = "pettingzoo:mpe2.simple_spread_v4"
SWARM = {6: 100, 12: 50, 24: 20, 48: 10}  # episodes, since mpe2 slows with the square of the agents
TASKS = {
    "spread": Task("maddpg_gpu", SPREAD, -11.0, seeds=5, episodes=500),
    "spread-original": Task("maddpg_gpu --preset original", SPREAD, -11.5, episodes=500),
    "spread-long": Task("maddpg_gpu --preset long", SPREAD, -8.0, episodes=500),
    "tag": Task("maddpg_gpu --env-id simple_tag", "pettingzoo:mpe2.simple_tag_v4"),
    "adversary": Task("maddpg_gpu --env-id simple_adversary", "pettingzoo:mpe2.simple_adversary_v3"),
    "listener": Task("maddpg_gpu --env-id simple_speaker_listener", "pettingzoo:mpe2.simple_speaker_listener_v4"),
    **{
        f"swarm-{n}": Task(f"maddpg_swarm_gpu --env-kwargs N={n} --total-timesteps 256_000", SPREAD, episodes=SWARM[n])
        for n in SWARM
    },
    "swarm-48-long": Task("maddpg_swarm_gpu --env-kwargs N=48", None),
    "mappo": Task("mappo_gpu", SPREAD),
    "tag_continuous": Task("mappo_gpu --preset tag", None),
    "qmix": Task("qmix_gpu", SPREAD),
    "cartpole": Task("ppo_gpu", "gym:CartPole-v1", 475, seeds=5),
    "cartpole-a2c": Task("ppo_gpu --preset a2c", "gym:CartPole-v1"),
    "acrobot": Task("ppo_gpu --preset acrobot", "gym:Acrobot-v1", -85),
    "pendulum": Task("ppo_gpu --preset pendulum", "gym:Pendulum-v1", -180),
    "hopper": Task("ppo_gpu --preset mujoco --env-id envpool:Hopper-v5", "gym:Hopper-v5", 2000, episodes=20),
    "cheetah": Task("ppo_gpu --preset mujoco --env-id envpool:HalfCheetah-v5", "gym:HalfCheetah-v5", 3000, episodes=20),
}


def train(task: Task, seed: int) -> dict[str, Any]:
    """One run with an empty compile cache, timed from outside its process."""
    script, *flags = shlex.split(task.command)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        argv = [sys.executable, "-m", f"gpu_algos.{script}", *flags, "--seed", str(seed), "--run-dir", str(run)]
        variables, began = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": scratch}, time.perf_counter()
        command = [sys.executable, "-S", "-c", WITH_PEAK_MEMORY, *argv, "--no-progress"]
        output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds, (summary, peak) = time.perf_counter() - began, output.splitlines()[-2:]
        print(summary, flush=True)
        config, policy = folder.read_config(run), load_program(run).module()
        own = json.loads((run / folder.RESULT).read_text())["eval_return"]
    there, trained_on = None, (config["args"]["env_id"], config["env_kwargs"])
    if task.original:
        scores = gpu_envs.evaluate(policy, task.original, task.episodes, "cpu", carried_kwargs(config, task.original))
        there = scores.summary()["episodic_return"]
    return {
        "seed": seed,
        "return": own,
        "return_in_original": there,
        "seconds": seconds,
        "peak_bytes": int(peak) * (1 if sys.platform == "darwin" else 1024),
        "threads": config["hardware"]["threads"],
        **baselines.against_baselines(policy, *trained_on, seed, config["args"]["eval_episodes"]),
    }


def each_seed(scores: list[float]) -> str:
    digits = 2 if max(map(abs, scores)) < 20 else 1
    return f"**{statistics.fmean(scores):.{digits}f}** ({', '.join(f'{score:.{digits}f}' for score in scores)})"


def verdict(task: Task, runs: list[dict[str, Any]]) -> str:
    """A fixed target holds for both scores. The scripted one is from the episodes of the runs' own evaluation."""
    own = statistics.fmean(run["return"] for run in runs)
    if task.target is not None:
        met = min(own, statistics.fmean(run["return_in_original"] for run in runs)) >= task.target
        return f"{task.target:g}: {'met' if met else 'missed'}"
    if (scripted := runs[0].get("scripted")) is not None:
        return f"scripted, {scripted:.1f}: {'met' if own > scripted else 'missed'}"
    return ""


def table(record: dict[str, Any], script: str) -> str:
    lines = ["| Flags | Return (each seed) | In the original | Target | Longest run | Memory |", "|---" * 6 + "|"]
    names = [name for name, task in TASKS.items() if name in record and task.command.split()[0] == script]
    for name in names:
        task, runs = TASKS[name], record[name]["runs"]
        flags = task.command.removeprefix(script).strip()
        peaks = [run["peak_bytes"] for run in runs if "peak_bytes" in run]
        cells = [
            f"`{flags}`" if flags else "None",
            each_seed([run["return"] for run in runs]),
            each_seed([run["return_in_original"] for run in runs]) if task.original else "",
            verdict(task, runs),
            f"{max(run['seconds'] for run in runs):.1f} s, {runs[0]['threads']} thread{'s' * (runs[0]['threads'] > 1)}",
            f"{max(peaks) / 1e9:.1f} GB" if peaks else "not measured",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    settings = " ".join(dict.fromkeys(record[name]["setting"] for name in names))
    matches = baselines.table({name: record[name]["runs"] for name in names})
    return "\n\n".join(block for block in ("\n".join(lines), matches, settings) if block)


def main(
    only: tuple[str, ...] = tuple(TASKS),
    page: Path = Path("docs/results.md"),
    record: Path = Path("benchmark/results/learning.json"),
) -> None:
    """Run the tasks from a checkout, and rewrite their results. MuJoCo's originals need gymnasium[mujoco]."""
    if unknown := set(only) - set(TASKS):
        raise SystemExit(f"There is no task {min(unknown)!r}. The tasks are: {' '.join(TASKS)}.")
    setting = f"{machine.describe('cpu')}; torch {torch.__version__}; {time.strftime('%Y-%m-%d')}."
    for name in only:
        runs = [train(TASKS[name], seed) for seed in range(1, TASKS[name].seeds + 1)]
        docs.update_record(record, name, {"command": TASKS[name].command, "setting": setting, "runs": runs})
    results = docs.read_record(record)
    for script in dict.fromkeys(task.command.split()[0] for name, task in TASKS.items() if name in results):
        docs.update_page(page, script, table(results, script))
    if swarms := {n: results[f"swarm-{n}"]["runs"] for n in SWARM if f"swarm-{n}" in results}:
        plot_scaling(swarms, page.with_name("agents.png"))
    print(f"Wrote {page} and {record}")


if __name__ == "__main__":
    tyro.cli(main)
