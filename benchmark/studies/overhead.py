"""The share of training time that logging, divergence checks and checkpoints take.

It times the calls themselves: the difference between two whole runs would be lost in their noise.
"""

import shlex
import tempfile
import time
from typing import Any

import tyro

from gpu_buffers.run import Run, RunArgs
from gpu_buffers.run.startup.process import tune_process

from ..commands.instrumented import run_under
from ..commands.scripts import find_script


def main(script: str = "maddpg_gpu", flags: str = "") -> None:
    seconds = dict.fromkeys(("watch", "log", "end_iteration", "_save"), 0.0)

    def timed(name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> None:
            began = time.perf_counter()
            getattr(Run, name)(*args, **kwargs)
            seconds[name] += time.perf_counter() - began

        return method

    tune_process()
    timed_run: Any = type("TimedRun", (Run,), {name: timed(name) for name in seconds})
    with tempfile.TemporaryDirectory() as folder:
        argv = [*shlex.split(flags), "--run-dir", folder, "--eval-interval", "0", "--checkpoint-seconds", "0"]
        result = run_under(timed_run, find_script(script), argv)._result
    save = seconds.pop("_save")
    training = result["env_steps"] / result["steps_per_second"] - save
    print(f"Logging and divergence checks: {sum(seconds.values()) / training:.2%} of {training:.1f} s.")
    print(f"The last checkpoint: {save:.2f} s, or {save / RunArgs.checkpoint_seconds:.2%} at the default interval.")


if __name__ == "__main__":
    tyro.cli(main)
