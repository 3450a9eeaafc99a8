"""Runs a sweep's jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

import torch

from .job import Job


def gpu_names() -> list[str]:
    count = torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def run_here(
    jobs: Sequence[Job], workers: int, threads: int, is_pruned: Callable[[Job], bool] = lambda job: False
) -> int | None:
    """Returns the signal that stopped it, if one did. The running jobs have saved by then. A pruned one is killed."""
    waiting, gpus, ended = list(jobs), gpu_names(), 0
    running: dict[int, tuple[Job, subprocess.Popen[bytes] | None]] = {}
    stops: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, lambda number, _: stops.append(number)) for number in numbers}
    passed_on = 0
    try:
        while running or (waiting and not stops):
            for slot in range(workers):
                if slot not in running and waiting and not stops:
                    job, gpu = waiting.pop(0), {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                    running[slot] = job, None if is_pruned(job) else job.start(threads, **gpu)
            time.sleep(0.05)
            if len(stops) > passed_on:
                passed_on = len(stops)
                for live in filter(None, (process for _, process in running.values())):
                    live.kill() if passed_on > 1 else live.terminate()
            for slot, (job, process) in list(running.items()):
                if (pruned := is_pruned(job)) and process:
                    process.kill()
                if process is None or process.poll() is not None:
                    del running[slot]
                    if process and not (stops or pruned):
                        job.note_exit(process.returncode)
                    ended += 1
                    outcome = "Finished" if job.finished else "FAILED" if job.failure.exists() else "Stopped"
                    print(f"[{ended}/{len(jobs)}] {'Pruned' if pruned else outcome}: {job.title}", flush=True)
    finally:
        for live in filter(None, (process for _, process in running.values())):
            live.terminate()
        for number, handler in before.items():
            signal.signal(number, handler)
    return stops[0] if stops else None
