"""Runs a sweep's jobs as a Slurm array, through submitit."""

import math
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .job import STOPPED, Job

ARRAY_SIZE = 1000  # Slurm's default limit
MOST_TIMEOUTS = 100
WARNING_SECONDS = 120
SAVING_SECONDS = 90  # leaves time to requeue


class Task:
    """What a node runs. Before Slurm takes the node away, submitit calls `checkpoint` and requeues what it returns."""

    def __init__(self, job: Job, threads: int) -> None:
        self.job, self.threads = job, threads
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        # The warning is for this process. An ignored signal stays ignored in the child, should Slurm send it there too.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self.process = self.job.start(self.threads)
        signal.signal(signal.SIGUSR2, handler)
        if self.process:
            # In a thread, because `checkpoint` runs in a signal handler and could not take the lock that `wait` holds.
            threading.Thread(target=self.process.wait, daemon=True).start()
            if self.wait() in STOPPED:
                time.sleep(WARNING_SECONDS)  # the job is ending: it is for Slurm or submitit to requeue it
                return
            self.job.note_exit(self.process.returncode)
        if self.job.failure.exists():
            raise RuntimeError(self.job.failure.read_text("utf-8"))

    def wait(self, seconds: float = math.inf) -> int | None:
        deadline = time.monotonic() + seconds
        while self.process and self.process.returncode is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.process.returncode if self.process else None

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self.process:
            self.process.terminate()  # the script saves and exits
            if self.wait(SAVING_SECONDS) is None:
                self.process.kill()  # the checkpoint before this one stands
        return DelayedSubmission(Task(self.job, self.threads))


def not_in_queue(jobs: Sequence[Job]) -> list[Job]:
    """The jobs that no earlier call has left waiting or running on the cluster."""
    notes = [job.folder.with_suffix(".job") for job in jobs]
    if not any(note.exists() for note in notes) or not shutil.which("squeue"):
        return list(jobs)
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={os.getuid()}"]
    queued = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    return [job for job, note in zip(jobs, notes, strict=True) if not note.exists() or note.read_text() not in queued]


def submit(
    jobs: Sequence[Job], logs: Path, options: Mapping[str, Any], workers: int | None, name: str, queued: Sequence[Job]
) -> list[str]:
    """Returns the arrays' ids. Slurm limits `workers` in each array, so an array waits for those before it."""
    import submitit

    own = {"minutes": 60, "cpus": 1, "gpus": 0, **options}
    cpus = own.pop("cpus")
    arrays: list[str] = []
    executor = submitit.SlurmExecutor(logs, max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(
        job_name=name,
        time=own.pop("minutes"),
        cpus_per_task=cpus,
        gpus_per_node=own.pop("gpus") or None,
        array_parallelism=workers or ARRAY_SIZE,
        signal_delay_s=WARNING_SECONDS,
        additional_parameters={"requeue": True},
        **own,
    )
    earlier = sorted({job.folder.with_suffix(".job").read_text().partition("_")[0] for job in queued})
    for start in range(0, len(jobs), ARRAY_SIZE):
        part = jobs[start : start + ARRAY_SIZE]
        if workers and (before := [*earlier, *arrays]):
            executor.update_parameters(dependency=":".join(["afterany", *before]))
        for job in part:
            job.folder.parent.mkdir(parents=True, exist_ok=True)
            job.failure.unlink(missing_ok=True)
        submitted = executor.submit_array([Task(job, cpus) for job in part])
        for job, handle in zip(part, submitted, strict=True):
            job.folder.with_suffix(".job").write_text(handle.job_id)
        arrays.append(submitted[0].job_id.partition("_")[0])
    return arrays
