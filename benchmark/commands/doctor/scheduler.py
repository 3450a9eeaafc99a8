"""Runs checks in processes of their own: side by side, but alone while they are timed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..processes import THREAD_COUNTS, kill_session
from . import worker
from .checks import Check

POLL_SECONDS = 0.1
LOG_CHARACTERS = 8000
Result = dict[str, Any]


@dataclass(frozen=True)
class Limits:
    processes: int
    gigabytes: float
    deadline: float
    """On the clock of `time.monotonic`."""
    silence: float
    """Seconds without a sign of life, after which a check has hung."""


class Process:
    def __init__(self, check: Check, device: str) -> None:
        self.check, self.folder = check, Path(tempfile.mkdtemp(prefix="gatherrl-doctor-"))
        self.began, self.released = time.monotonic(), False
        request = {"worker": check.worker, "arguments": check.arguments, "device": device}
        (self.folder / worker.REQUEST).write_text(json.dumps(request))
        (self.folder / worker.ALIVE).touch()
        # A core each, and empty caches, so that start-up is what it is after an edit.
        variables = dict.fromkeys((*THREAD_COUNTS, "TORCHINDUCTOR_COMPILE_THREADS"), "1")
        variables |= dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(self.folder))
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, self.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )

    @property
    def waiting(self) -> bool:
        return not self.released and (self.folder / worker.READY).exists()

    def release(self) -> None:
        assert self.process.stdin
        self.released = True
        (self.folder / worker.ALIVE).touch()
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"\n")

    def outcome(self, silence: float) -> Result | None:
        """None while it is at work."""
        status = self.process.poll()
        if (self.folder / worker.RESULT).exists():
            return json.loads((self.folder / worker.RESULT).read_text())
        if status is not None:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            return {"status": "failed", "reason": f"Its process {how}."}
        if self.waiting or time.time() - (self.folder / worker.ALIVE).stat().st_mtime < silence:
            return None
        self.process.send_signal(signal.SIGUSR2)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return {"status": "failed", "reason": f"It hung: no sign of life for {silence:g} s."}

    def close(self, result: Result) -> Result:
        """Ends whatever it started, and completes the result."""
        kill_session(self.process)
        log = (self.folder / "log").read_text(errors="replace")[-LOG_CHARACTERS:]
        shutil.rmtree(self.folder, ignore_errors=True)
        return result | {"seconds": round(time.monotonic() - self.began, 1), "code": self.check.code, "output": log}


def run_checks(checks: Sequence[Check], device: str, limits: Limits) -> Iterator[tuple[Check, Result]]:
    """Yields each result as it comes. What the deadline interrupts is "cut off"."""
    pending, running = list(checks), list[Process]()

    def has_room_for(check: Check) -> bool:
        in_use = sum(each.check.gigabytes for each in running)
        return len(running) < limits.processes and (not running or in_use + check.gigabytes <= limits.gigabytes)

    try:
        timing = False  # from the first timing until all that got ready together are timed
        while (pending or running) and time.monotonic() < limits.deadline:
            timing = timing and bool(running)
            while pending and not timing and has_room_for(pending[0]):
                if running and running[-1].check.timed and not pending[0].timed:
                    break  # the timed ones would have to wait for it
                running.append(Process(pending.pop(0), device))
            if running and all(each.waiting for each in running):
                timing = True
                running[0].release()
            time.sleep(POLL_SECONDS)
            for each in list(running):
                if result := each.outcome(limits.silence):
                    running.remove(each)
                    yield each.check, each.close(result)
        while running:
            each = running.pop()
            yield each.check, each.close({"status": "cut off"})
    finally:
        for each in running:
            each.close({})
