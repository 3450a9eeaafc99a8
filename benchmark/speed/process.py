"""A worker process as the command sees it: started once, then asked for one repeat at a time."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..commands.processes import THREAD_COUNTS, cause_in, kill_session

WORKER_PACKAGE = "gatherrl_speed"
REPLY_SECONDS = 900
GRACE_SECONDS = 15
OUT_OF_TIME = "did not fit in the time limit"

# glibc returns large blocks to the kernel, so every fresh tensor would pay page faults that a reused one does not.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_MMAP_THRESHOLD_": str(2**35), "MALLOC_TRIM_THRESHOLD_": str(2**35)}
# These force OpenBLAS onto the kernels of another processor, which would slow only the libraries that use it.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class NotMeasured(Exception):
    """A contender gave no figure. The message is the reason that the report shows."""


@dataclass(frozen=True)
class Conditions:
    """What every worker of a run shares, ours and the peers' alike."""

    scratch: Path
    logs: Path
    threads: int
    deadline: float = float("inf")
    """On the clock of `time.monotonic`."""

    def prepare(self) -> None:
        """Make the workers importable from `scratch`, since a peer's environment has no GatherRL."""
        shutil.copytree(Path(__file__).with_name("workers"), self.scratch / WORKER_PACKAGE)
        self.logs.mkdir(parents=True, exist_ok=True)

    def cores(self) -> list[int]:
        """The cores that workers are pinned to; none where the system cannot pin."""
        return sorted(os.sched_getaffinity(0))[-self.threads :] if hasattr(os, "sched_getaffinity") else []

    def variables(self) -> dict[str, str]:
        """The workers' environment variables."""
        inherited = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
        folders = {"TMPDIR": str(self.scratch), "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "inductor")}
        return inherited | MALLOC | dict.fromkeys(THREAD_COUNTS, str(self.threads)) | folders

    def seconds_left(self) -> float:
        """The time until the deadline, which is negative once it has passed."""
        return self.deadline - time.monotonic()


class WorkerProcess:
    """Sends a worker a line of JSON and reads one back. Between requests the process sleeps."""

    def __init__(self, python: Path, name: str, conditions: Conditions) -> None:
        if conditions.seconds_left() <= 0:
            raise NotMeasured(OUT_OF_TIME)
        self.conditions = conditions
        self.log = conditions.logs / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-m", WORKER_PACKAGE, *map(str, conditions.cores())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=conditions.scratch,
                # Every contender starts with nothing compiled.
                env=conditions.variables() | {"XDG_CACHE_HOME": str(conditions.scratch / f"cache-{name}")},
                start_new_session=True,
            )

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The worker's reply; an empty request asks for a repeat. Raises `NotMeasured` if none comes."""
        assert self.process.stdin and self.process.stdout
        # A worker that is ready by the deadline still gives its repeats, so its set-up is not wasted.
        allowed = self.conditions.seconds_left() + (0 if request else GRACE_SECONDS)
        timeout = min(max(allowed, 0), REPLY_SECONDS)
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            raise NotMeasured(OUT_OF_TIME if timeout < REPLY_SECONDS else f"no reply in {REPLY_SECONDS} s")
        reply = self.process.stdout.readline()
        if reply:
            return dict(json.loads(reply))
        self.close()
        raise NotMeasured(f"failed to run: {cause_in(self.log)}")

    def close(self) -> None:
        if self.process.returncode is None:
            kill_session(self.process)
