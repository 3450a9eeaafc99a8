"""Run a script as a user would, under a `Run` that lets a check look in."""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_buffers.run
import gpu_envs
from gpu_buffers.run import Run, parse_args
from gpu_buffers.run.process import tune_process

from ..scripts import import_script
from .worker import Failed, Job


class Enough(Exception):
    """Ends a watched script."""


class WatchedRun(Run):
    """Counts the calls of each closure, and shows that the check is alive."""

    def __init__(self, job: Job, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.job = job
        self.calls: list[int] = []

    def accelerate(self, function: Callable[[], Any], capturable: bool = True, calls: int = 1) -> Callable[[], Any]:
        fast = super().accelerate(function, capturable, calls)
        if self._evaluating:
            return fast
        number = len(self.calls)
        self.calls.append(0)

        def call() -> Any:
            self.calls[number] += 1
            if self.calls[number] == 1:  # which may compile
                self.job.show_life()
            return self.call_closure(fast, capturable)

        return call

    def call_closure(self, fast: Callable[[], Any], capturable: bool) -> Any:
        return fast()

    def all_called(self, times: int) -> bool:
        return min(self.calls, default=times) >= times

    def finish(self, evaluate: Callable[[], Any]) -> dict[str, Any]:
        raise Failed("The run ended before each of its closures was replayed.")


def watch(job: Job, script: str, flags: str, make_run: Callable[..., Run], repeatable: bool = False) -> Any:
    """Returns the run, once it has had enough or is finished. A `repeatable` one depends on no process's timing."""
    runs: list[Run] = []

    def start(*args: Any, **kwargs: Any) -> Run:
        runs.append(make_run(job, *args, **kwargs))
        return runs[0]

    tune_process()
    with mock.patch.object(gpu_buffers.run, "Run", start):
        module = import_script(Path(script))
    own = [f"--device={job.device}", f"--run-dir={job.folder / secrets.token_hex(4)}", "--checkpoint-seconds=0"]
    args = parse_args(module.Args, getattr(module, "PRESETS", None), [*own, "--no-progress", *flags.split()])
    if repeatable and (built_in := args.env_id.removeprefix("gym:")) in gpu_envs.registry.BUILT_IN:
        args.env_id = built_in
    with contextlib.suppress(Enough):
        module.main(args)
    return runs[0]
