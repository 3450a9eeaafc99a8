"""Refuse environments that cannot fit, before they are built. Only what they are sure to need is counted."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from .errors import EnvError
from .randomness import separate_randomness

T = TypeVar("T")
CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
ALWAYS_FITS = 2**25
STATISTICS_BYTES = 57  # of each environment's episodes
WORKER_BYTES, WORKER_FILES = 2**22, 3
MEASURABLE_GROWTH = 2**21
FEWEST_FOR_A_TRIAL, LARGE_COPY_BYTES = 2048, 2**22


class TooLarge(EnvError, MemoryError):
    """A script or a command adds the flags to lower, which it knows."""


def require_memory(num_envs: int, bytes_each: float, device: torch.device | str = "cpu") -> None:
    if (needed := num_envs * bytes_each) > ALWAYS_FITS and needed > (most := most_bytes(torch.device(device))):
        what = "One environment needs" if num_envs == 1 else f"{num_envs:,} environments need"
        raise TooLarge(f"{what} at least {needed / 1e9:,.1f} GB, and there is {most / 1e9:,.1f} GB on {device}.")


def require_workers(count: int, remedy: str = "With a smaller worker_processes, several copies share each.") -> None:
    """Each is a process, with a shell that guards it and pipes to both."""
    most = {"memory": machine_bytes() // WORKER_BYTES}
    if psutil.LINUX:
        if (files := (own := psutil.Process()).rlimit(psutil.RLIMIT_NOFILE)[0]) >= 0:
            most["ulimit -n"] = files // WORKER_FILES
        if (processes := own.rlimit(psutil.RLIMIT_NPROC)[0]) >= 0 and own.uids().real:  # it does not bind root
            most["ulimit -u"] = processes // 2
    if count > most[scarce := min(most, key=most.__getitem__)]:
        raise TooLarge(f"{count:,} worker processes cannot start: {scarce} allows {most[scarce]:,} at most. {remedy}")


def build_copies(build: Callable[[int], T], count: int) -> list[T]:
    """`build(index)` for each index, unless the first copies show that the rest cannot fit."""
    copies: list[T] = []
    for bytes_each in growth_in_stretches(lambda indices: copies.extend(map(build, indices)), count):
        if len(copies) < count:
            require_memory(count, bytes_each)
    return copies


def require_memory_by_trial(build_group: Callable[[int], Any], count: int) -> None:
    """Judge very many copies from a few that are then closed. An ordinary count builds none."""
    if count < FEWEST_FOR_A_TRIAL or count * LARGE_COPY_BYTES < most_bytes(torch.device("cpu")):
        return
    with contextlib.ExitStack() as groups, separate_randomness():
        stretches = growth_in_stretches(lambda indices: groups.callback(build_group(len(indices)).close), count // 16)
        for bytes_each in itertools.islice(filter(None, stretches), 2):  # the first may have reused freed memory
            require_memory(count, bytes_each)


def growth_in_stretches(build: Callable[[range], object], count: int) -> Iterator[float]:
    """Builds `count` copies in stretches that double. After each, the bytes that a copy surely takes, or 0.

    One stretch may have paid for imports or caches, so it takes two in a row, and half of the lesser.
    """
    process, made, rate = psutil.Process(), 0, 0.0
    while made < count:
        before, more = process.memory_info().rss, min(max(made, 2), count - made)
        build(range(made, made := made + more))
        growth = process.memory_info().rss - before
        earlier, rate = rate, growth / more if growth > MEASURABLE_GROWTH else 0.0
        yield min(earlier, rate) / 2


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
