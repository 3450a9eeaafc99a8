"""Run a script as a user would, under an observer that lets a check look in."""

import secrets
from pathlib import Path
from typing import Any, TypeVar

import gpu_envs
from gpu_buffers.run.dry_run import Closure
from gpu_buffers.run.startup.process import tune_process

from ..observing import Counting, run_under
from .worker import Failed, Job

WatcherT = TypeVar("WatcherT", bound="Watcher")


class Watcher(Counting):
    """Shows that the check is alive."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        if self.calls[name] == 1:  # which may compile
            self.job.show_life()
        return wrapped()

    def finish(self) -> None:
        raise Failed("The run ended before each of its closures was replayed.")


def watch(watcher: WatcherT, script: str, flags: str, repeatable: bool = False) -> WatcherT:
    """Until it has had enough, or the run is finished. A `repeatable` one depends on no process's timing."""

    def prefer_built_in(args: Any) -> None:
        built_in = args.env_id.removeprefix("gym:")
        if repeatable and "--env-id" not in flags and built_in in gpu_envs.registry.BUILT_IN:
            args.env_id = built_in

    tune_process()
    job = watcher.job
    own = [f"--device={job.device}", f"--run-dir={job.folder / secrets.token_hex(4)}", "--checkpoint-seconds=0"]
    return run_under(watcher, Path(script), [*own, "--no-progress", *flags.split()], prefer_built_in)
