"""Refuse environments that cannot fit, before they are built. Only what they are sure to need is counted."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from .errors import EnvError

T = TypeVar("T")
CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
ALWAYS_FITS = 2**25
STATISTICS_BYTES = 57  # of each environment's episodes
WORKER_BYTES, WORKER_FILES = 2**22, 3
MEASURABLE_GROWTH = 2**21


class TooLarge(EnvError, MemoryError):
    """A script or a command adds the flags to lower, which it knows."""


def require_memory(num_envs: int, bytes_each: float, device: torch.device | str = "cpu") -> None:
    if (needed := num_envs * bytes_each) > ALWAYS_FITS and needed > (most := most_bytes(torch.device(device))):
        what = "One environment needs" if num_envs == 1 else f"{num_envs:,} environments need"
        raise TooLarge(f"{what} at least {needed / 1e9:,.1f} GB, and there is {most / 1e9:,.1f} GB on {device}.")


def require_workers(count: int) -> None:
    """Each is a process, with a shell that guards it and pipes to both."""
    most = {"memory": machine_bytes() // WORKER_BYTES}
    if psutil.LINUX:
        for name, kind, each in (("-n", psutil.RLIMIT_NOFILE, WORKER_FILES), ("-u", psutil.RLIMIT_NPROC, 2)):
            limit, process = psutil.Process().rlimit(kind)[0], psutil.Process()
            if limit >= 0 and (name == "-n" or process.uids().real):  # root has no limit on processes
                most[f"ulimit {name}"] = limit // each
    if count > most[scarce := min(most, key=most.__getitem__)]:
        raise TooLarge(
            f"{count:,} worker processes cannot start: {scarce} allows {most[scarce]:,} at most. "
            "With a smaller worker_processes, several copies share each."
        )


def build_copies(build: Callable[[int], T], count: int) -> list[T]:
    """`build(index)` for each index, unless the first copies show that the rest cannot fit."""
    copies: list[T] = []
    process, rate = psutil.Process(), 0.0
    while len(copies) < count:
        before, more = process.memory_info().rss, min(max(len(copies), 2), count - len(copies))
        copies += map(build, range(len(copies), len(copies) + more))
        # One stretch may have paid for imports or caches, so it takes two in a row, and counts half of the lesser.
        growth = process.memory_info().rss - before
        earlier, rate = rate, growth / more if growth > MEASURABLE_GROWTH else 0.0
        if len(copies) < count:
            require_memory(count, min(earlier, rate) / 2)
    return copies


def most_bytes(device: torch.device) -> float:
    """What this process could hold in all, were it to drop what it has now."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type != "cpu":
        return math.inf
    limits = [machine_bytes()]
    if psutil.LINUX:  # ulimit -v and -d; no limit reads as -1
        used = (own := psutil.Process()).memory_info()
        caps = {psutil.RLIMIT_AS: used.vms - used.data, psutil.RLIMIT_DATA: 0}
        limits += [cap - code for kind, code in caps.items() if (cap := own.rlimit(kind)[0]) >= 0]
    return min(limits)


def machine_bytes() -> int:
    """For this process and its workers, within the limits of Slurm or a container."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        name, folder = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller), Path(group.lstrip("/"))
        files = [CGROUP_ROOT / controller / parent / name for parent in (folder, *folder.parents) if name]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)
