"""The share of training time that logging, divergence checks and checkpoints take.

It times the calls themselves: the difference between two whole runs would be lost in their noise.
"""

import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from gpu_buffers.run import RunArgs
from gpu_buffers.run.dry_run import Observer
from gpu_buffers.run.startup.process import tune_process
from gpu_buffers.run.store import folder

from ..commands.observing import run_under
from ..commands.scripts import find_script
from ..speed.workers.timing import seconds_of


class Stopwatch(Observer):
    seconds = save_seconds = 0.0

    def begin(self) -> None:
        for name in ("watch", "log", "end_iteration"):
            setattr(self.run, name, self.timed(getattr(self.run, name)))

    def timed(self, method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            self.seconds += seconds_of(lambda: method(*args, **kwargs))

        return call

    def finish(self) -> None:
        self.save_seconds = seconds_of(self.save)


def main(script: str = "maddpg_gpu", flags: str = "--preset short") -> None:
    tune_process()
    with tempfile.TemporaryDirectory() as run:
        argv = [*shlex.split(flags), "--run-dir", run, "--eval-interval", "0", "--checkpoint-seconds", "0"]
        stopwatch = run_under(Stopwatch(), find_script(script), argv)
        result, save = folder.read_json(Path(run, folder.RESULT), ()), stopwatch.save_seconds
    training = result["env_steps"] / result["steps_per_second"] - save
    print(f"Logging and divergence checks: {stopwatch.seconds / training:.2%} of {training:.1f} s.")
    print(f"The last checkpoint: {save:.2f} s, or {save / RunArgs.checkpoint_seconds:.2%} at the default interval.")


if __name__ == "__main__":
    tyro.cli(main)
