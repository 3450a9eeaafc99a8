"""Clocks for the workers. Like every module that a worker loads, it needs only the standard library to import."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

REPEAT_SECONDS = 0.3


@dataclass(frozen=True)
class Trial:
    """A contender that is set up and warm."""

    repeat: Callable[[], float]
    """Measures once, and returns the seconds that one unit of work takes."""
    startup_seconds: float | None = None
    """None stands for all the time since the worker's process started."""
    peak_bytes: int | None = None


def seconds_of(work: Callable[[], object], calls: int = 1, wait: Callable[[], object] = lambda: None) -> float:
    """Mean seconds of a call. `wait` blocks until the work that was queued on a device is done."""
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def repeated(work: Callable[[], object], wait: Callable[[], object] = lambda: None, multiple: int = 1) -> Trial:
    """Warm `work` up, then time it in repeats of about `REPEAT_SECONDS`, each a multiple of `multiple` calls."""
    seconds_of(work, 10, wait)
    calls = multiple * math.ceil(REPEAT_SECONDS / seconds_of(work, 5, wait) / multiple)
    return Trial(lambda: seconds_of(work, calls, wait))


def from_progress(
    progress: Sequence[tuple[float, float]], repeats: int, startup_seconds: float, peak_bytes: int | None = None
) -> Trial:
    """The last `repeats` intervals of a finished run, from its readings of (units of work done, clock)."""
    if len(progress) <= repeats:
        raise ValueError(f"{repeats} repeats need {repeats + 1} readings of the clock, and the run has {len(progress)}")
    intervals = pairwise(progress[-repeats - 1 :])
    seconds = ((end - start) / (after - before) for (before, start), (after, end) in intervals)
    return Trial(lambda: next(seconds), startup_seconds, peak_bytes)


def torch_wait(device: str) -> Callable[[], object]:
    """The `wait` for work on a torch device."""
    import torch

    return (lambda: torch.cuda.synchronize(device)) if device.startswith("cuda") else lambda: None
