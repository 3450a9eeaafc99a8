"""What the command and our own workers need to know about the machine."""

import os
import sys


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(device: str) -> str:
    """The models of the GPU, if `device` is one, and of the processor. Exits if there is no such device."""
    from gpu_buffers.run.messages.errors import RunError
    from gpu_buffers.run.startup.hardware import choose_device, describe_hardware

    try:
        hardware = describe_hardware(choose_device(device))
    except RunError as error:
        raise SystemExit(f"gatherrl speed: {error}") from None
    return "; ".join(hardware[part] for part in ("gpu", "cpu") if hardware[part])


def select(device: str, execution: str) -> None:
    """Make `device` current. Exits where `execution` would fall back to another mode and be timed under this name."""
    from gpu_buffers.jit import Compiler
    from gpu_buffers.run.startup.hardware import choose_device, missing_compiler

    chosen = choose_device(device)
    if execution in ("auto", "graph") and chosen.type == "cpu":
        Compiler(sys.exit).build([])
    elif execution in ("auto", "graph", "compile") and (missing := missing_compiler(chosen)):
        raise SystemExit(f"found no {missing}")
