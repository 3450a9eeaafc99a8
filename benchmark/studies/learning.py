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
from . import particle_scores


@dataclass(frozen=True)
class Task:
    command: str
    original: str
    """Where the exported policy is scored a second time."""
    target: float | None = None
    seeds: int = 3
    episodes: int = 100


SPREAD = "pettingzoo:mpe2.simple_spread_v4"
TASKS = {
    "spread": Task("maddpg_gpu", SPREAD, -11.0, seeds=5, episodes=1000),
    "spread-original": Task("maddpg_gpu --preset original", SPREAD, -11.5, episodes=1000),
    "tag": Task("maddpg_gpu --env-id simple_tag", "pettingzoo:mpe2.simple_tag_v4", episodes=1000),
    "adversary": Task("maddpg_gpu --env-id simple_adversary", "pettingzoo:mpe2.simple_adversary_v3", episodes=1000),
    "listener": Task(
        "maddpg_gpu --env-id simple_speaker_listener", "pettingzoo:mpe2.simple_speaker_listener_v4", episodes=1000
    ),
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
        began = time.perf_counter()
        process = subprocess.Popen([*argv, "--no-progress"], env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": scratch})
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        if status:
            raise SystemExit(f"{shlex.join(argv)} failed.")
        config, policy = folder.read_config(run), load_program(run).module()
        own = json.loads((run / folder.RESULT).read_text())["eval_return"]
    there = gpu_envs.evaluate(policy, task.original, task.episodes, "cpu", carried_kwargs(config, task.original))
    return {
        "seed": seed,
        "return": own,
        "return_in_original": there.summary()["episodic_return"],
        "seconds": seconds,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "threads": config["hardware"]["threads"],
        **particle_scores.against_random(policy, config["args"]["env_id"], config["env_kwargs"], seed),
    }


def table(record: dict[str, Any], script: str) -> str:
    lines = [
        "| Flags | Return | In the original: mean (each seed) | Target | Longest run | Memory |",
        "|---|---|---|---|---|---|",
    ]
    names = [name for name, task in TASKS.items() if name in record and task.command.startswith(script)]
    for name in names:
        task, runs = TASKS[name], record[name]["runs"]
        flags, scores = task.command.removeprefix(script).strip(), [run["return_in_original"] for run in runs]
        own, mean = statistics.fmean(run["return"] for run in runs), statistics.fmean(scores)
        verdict = "" if task.target is None else f"{task.target:g}: {'met' if mean >= task.target else 'missed'}"
        cells = [
            f"`{flags}`" if flags else "None",
            f"{own:.1f}",
            f"**{mean:.1f}** ({', '.join(f'{score:.1f}' for score in scores)})",
            verdict,
            f"{max(run['seconds'] for run in runs):.1f} s, {runs[0]['threads']} thread{'s' * (runs[0]['threads'] > 1)}",
            f"{max(run['peak_bytes'] for run in runs) / 1e9:.1f} GB",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    settings = " ".join(dict.fromkeys(record[name]["setting"] for name in names))
    matches = particle_scores.table({name: record[name]["runs"] for name in names})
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
        script = TASKS[name].command.split()[0]
        docs.update_page(page, script, text := table(docs.read_record(record), script))
        print(text, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
