"""The process of a script or a command: its settings, its age, its memory, and refusals without a traceback."""

import contextlib
import gc
import logging
import re
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from ...jit.heap import keep_freed_memory
from ..stopping.simulator_faults import refusal_of_exit

_started: float | None = None


@contextlib.contextmanager
def refusals_as_messages() -> Iterator[None]:
    """End with the message of a refusal. Any other error is a bug, and keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except SystemExit as error:
        if refusal := refusal_of_exit(error):
            raise SystemExit(f"Error: {refusal}") from None
        raise
    except Exception as error:
        if getattr(error, "is_refusal", False):
            raise SystemExit(f"Error: {error}") from None
        raise


def prepare_signals() -> None:
    """Until a run takes them over, Ctrl-C unwinds as usual, and SIGUSR1 finds nothing to save."""
    if threading.current_thread() is threading.main_thread():
        for name, handler in (("SIGINT", signal.default_int_handler), ("SIGUSR1", signal.SIG_IGN)):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                signal.signal(getattr(signal, name), handler)


def note_start() -> None:
    global _started
    _started = time.perf_counter() - process_age()


def start_time() -> float:
    """When this run began, on `perf_counter`'s clock: with Python if it was launched, else now."""
    return time.perf_counter() if _started is None else _started


def process_age() -> float:
    """Since Python started. The process may be far older, as a shell that did other work before its `exec`.

    `logging` notes when it is loaded, which is among the first things that importing torch does.
    """
    return max(time.thread_time(), logging.makeLogRecord({}).relativeCreated / 1000)


def peak_bytes(pid: int | str = "self") -> int | None:
    """A process's most main memory so far, on Linux. getrusage would count the memory of its parent too."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def tune_process() -> None:
    # Adam's moments for dead units decay into subnormal numbers, which CPUs handle many times more slowly.
    torch.set_flush_denormal(True)
    # The objects of the imports never die, so the garbage collector need not walk them again and again.
    gc.freeze()
    keep_freed_memory()
