"""What the commands that start other processes share. It needs only the standard library."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def cause_in(log: Path) -> str:
    """Why a process failed: its log's last line that starts with an error's name, or else its last line."""
    lines = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines if re.match(r"[\w.]*error:", line, re.IGNORECASE)]
    return (errors or lines or ["no output"])[-1].strip()[:300]


def kill_session(process: subprocess.Popen[bytes]) -> None:
    """End a process that has a session of its own, together with any script or compiler that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
