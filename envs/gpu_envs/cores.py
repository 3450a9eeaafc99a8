"""The processor cores that this process may use."""

import contextlib
import os


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """The run's share of those, beside other jobs and ranks."""
    allowed = usable_cores()
    threads, task, ranks = map(positive_variable, ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "LOCAL_WORLD_SIZE"))
    if ranks and ranks > 1 and threads == 1:  # torchrun sets that itself, so it says nothing of the user's wish
        threads = None
    share = max(1, min(allowed, task or allowed) // (ranks or 1))
    return min(share, threads or share)


def positive_variable(name: str) -> int | None:
    return int(value) or None if (value := os.environ.get(name, "")).isdecimal() else None


def cores_for(workers: int) -> list[int]:
    """One for each, if they fill the cores. With none idle, Linux often wakes two workers on the same one."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers else []


def keep_to(core: int) -> None:
    """For the calling thread. As a batch job, it does not displace the learner while that wakes the other workers."""
    with contextlib.suppress(OSError):  # a sandbox may forbid either
        os.sched_setaffinity(0, {core})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
