"""The cores and the models of this machine."""

import os

from gpu_buffers.run import RunError
from gpu_buffers.run.startup.hardware import choose_device, describe_hardware


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: str) -> str:
    """The models of the GPU, if `device` is one, and of the processor. Exits if there is no such device."""
    try:
        hardware = describe_hardware(choose_device(device))
    except RunError as error:
        raise SystemExit(f"gatherrl speed: {error}") from None
    return "; ".join(hardware[part] for part in ("gpu", "cpu") if hardware[part])
