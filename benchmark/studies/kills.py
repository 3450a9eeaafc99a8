"""Kill a run with SIGKILL at random times, and compare its end with that of a run left alone."""

import random
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from gpu_buffers.run.logs.metrics import read_rows
from gpu_buffers.run.store.checkpoint import load_checkpoint

from ..commands.capture import identical


@dataclass(frozen=True)
class Outcome:
    kills: int
    during_a_save: int
    same_state: bool
    same_metrics: bool


def timeless_rows(run: Path) -> list[dict[str, Any]]:
    rows = read_rows(run / "metrics.jsonl")
    return [{name: value for name, value in row.items() if name not in ("wall_seconds", "charts/SPS")} for row in rows]


def modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def kill_repeatedly(command: list[str], folder: Path, kills: int, longest_wait: float) -> Outcome:
    """Each kill comes up to `longest_wait` seconds after the process's first checkpoint, so that the run advances."""
    calm, killed = folder / "calm", folder / "killed"
    subprocess.run([*command, "--run-dir", str(calm)], check=True, capture_output=True)
    command = [*command, "--run-dir", str(killed), "--checkpoint-seconds", "0.01"]
    checkpoint, chance, landed, during_a_save = killed / "checkpoint.pt", random.Random(0), 0, 0
    for _ in range(kills):
        before = modified(checkpoint)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while modified(checkpoint) == before and process.poll() is None:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, longest_wait))
            process.kill()
        landed += process.returncode < 0
        during_a_save += (killed / "checkpoint.pt.partial").exists()
        load_checkpoint(checkpoint)
    subprocess.run([*command, "--checkpoint-seconds", "0"], check=True, capture_output=True)
    ends = [load_checkpoint(run / "checkpoint.pt") for run in (calm, killed)]
    same_state = identical(*([end["state"], end["random"]] for end in ends))
    return Outcome(landed, during_a_save, same_state, timeless_rows(calm) == timeless_rows(killed))


def main(script: str = "maddpg_gpu", flags: str = "--total-timesteps 4e5 --buffer-size 2e4", kills: int = 50) -> None:
    command = [sys.executable, "-m", f"gpu_algos.{script}", "--device", "cpu", *shlex.split(flags)]
    with tempfile.TemporaryDirectory() as folder:
        outcome = kill_repeatedly(command, Path(folder), kills, longest_wait=0.3)
    print(outcome)
    if outcome.kills < kills or not (outcome.same_state and outcome.same_metrics):
        raise SystemExit(1)


if __name__ == "__main__":
    tyro.cli(main)
