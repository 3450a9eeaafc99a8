"""Run a script as a user would, under a `Run` that lets a check look in."""

import secrets
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_buffers.run.startup.process import tune_process

from ..instrumented import Closure, CountedRun, RunT, run_under
from .worker import Failed, Job


class WatchedRun(CountedRun):
    """Shows that the check is alive."""

    job: Job

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        if self.calls[name] == 1:  # which may compile
            self.job.show_life()
        return wrapped()

    def finish(self, evaluate: Closure) -> dict[str, Any]:
        raise Failed("The run ended before each of its closures was replayed.")


def watch(job: Job, script: str, flags: str, kind: type[RunT], repeatable: bool = False, **attributes: Any) -> RunT:
    """Returns the run, once it has had enough or is finished. A `repeatable` one depends on no process's timing."""

    def prefer_built_in(args: Any) -> None:
        if (
            repeatable
            and "--env-id" not in flags
            and (built_in := args.env_id.removeprefix("gym:")) in gpu_envs.registry.BUILT_IN
        ):
            args.env_id = built_in

    tune_process()
    own = [f"--device={job.device}", f"--run-dir={job.folder / secrets.token_hex(4)}", "--checkpoint-seconds=0"]
    words = [*own, "--no-progress", *flags.split()]
    return run_under(kind, Path(script), words, prefer_built_in, job=job, **attributes)
