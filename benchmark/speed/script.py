"""Times one of our scripts as a user runs it, from its own run folder."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import machine
from .timing import Trial, from_progress


def run_script(
    script: str, flags: list[str], launcher: Sequence[str] = ()
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Its rows of metrics, and its result."""
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary) / "run"
        process = subprocess.run(
            [sys.executable, *launcher, "-m", f"gpu_algos.{script}", *flags, "--run-dir", str(run)]
        )
        if process.returncode:
            # The script's own last words stay at the end of the log, where the report looks for the cause.
            raise SystemExit(process.returncode)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        return rows, json.loads((run / "result.json").read_text())


def time_script(script: str, flags: list[str], unit_steps: float, repeats: int, device: str, execution: str) -> Trial:
    """The repeats are the last intervals between rows of metrics.jsonl, in seconds for `unit_steps` steps."""
    machine.select(device, execution)
    rows, result = run_script(script, flags)
    # A row's losses are read from the device before its time is taken, so on a GPU its work is done by then.
    progress = [(row["step"] / unit_steps, row["wall_seconds"]) for row in rows]
    return from_progress(progress, repeats, result["startup_seconds"])


def peak_bytes_of_children() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
