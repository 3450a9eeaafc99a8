"""The share of training time that logging, divergence checks and checkpoints take.

It times the calls themselves: the difference between two whole runs would be lost in their noise.
"""

import shlex
import tempfile
import time
from typing import Any
from unittest import mock

import tyro

from gpu_buffers.run import Run, parse_args
from gpu_buffers.run.process import tune_process

from ..scripts import find_script, import_script


def main(script: str = "maddpg_gpu", flags: str = "") -> None:
    seconds = dict.fromkeys(("watch", "log", "end_iteration", "_save"), 0.0)

    def timed(name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> None:
            began = time.perf_counter()
            getattr(Run, name)(*args, **kwargs)
            seconds[name] += time.perf_counter() - began

        return method

    tune_process()
    module = import_script(find_script(script))
    timed_run = type("TimedRun", (Run,), {name: timed(name) for name in seconds})
    with tempfile.TemporaryDirectory() as run, mock.patch.object(module, "Run", timed_run):
        argv = [*shlex.split(flags), "--run-dir", run, "--eval-interval", "0", "--checkpoint-seconds", "0"]
        result = module.main(parse_args(module.Args, module.PRESETS, argv))
    save = seconds.pop("_save")
    training = result["env_steps"] / result["steps_per_second"] - save
    print(f"Logging and divergence checks: {sum(seconds.values()) / training:.2%} of {training:.1f} s.")
    print(f"The last checkpoint: {save:.2f} s, or {save / module.Args.checkpoint_seconds:.2%} at the default interval.")


if __name__ == "__main__":
    tyro.cli(main)
