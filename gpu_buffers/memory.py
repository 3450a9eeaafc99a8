"""Refuse a buffer that cannot fit, before anything is allocated."""

from pathlib import Path

import psutil
import torch

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class BufferSizeError(ValueError):
    """A buffer of this size cannot be made."""

    is_refusal = True  # scripts print the message without a traceback


def require_memory(rows: int, row_bytes: int, device: torch.device, remedy: str) -> None:
    """Raise unless `rows` transitions fit on the device, with a tenth of its free memory to spare."""
    free = free_bytes(device)
    if rows * row_bytes > 0.9 * free:
        fits = int(0.9 * free / row_bytes)
        fits -= fits % 10 ** max(0, len(str(fits)) - 2)  # free memory moves, so suggest two digits
        raise BufferSizeError(
            f"A buffer of {rows:,} transitions needs {rows * row_bytes / 1e9:,.1f} GB ({row_bytes:,} bytes each), "
            f"but {free / 1e9:,.1f} GB is free on {device}. About {fits:,} would fit: {remedy}."
        )


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "meta":
        return float("inf")
    used = (own := psutil.Process()).memory_info()
    left = [limit - used.rss for limit in cgroup_limits()]
    if psutil.LINUX:  # ulimit -v and -d; no limit reads as -1
        caps = {psutil.RLIMIT_AS: used.vms, psutil.RLIMIT_DATA: used.data}
        left += [cap - taken for kind, taken in caps.items() if (cap := own.rlimit(kind)[0]) >= 0]
    return max(0, min([psutil.virtual_memory().available, *left]))


def cgroup_limits() -> list[int]:
    """The memory limits that Slurm or a container puts on this process. The machine's total does not show them."""
    files = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):  # version 2, version 1
            folder = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controller else "memory.max"
            files += [CGROUP_ROOT / controller / parent / name for parent in (folder, *folder.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]
