"""Times one of our scripts as a user runs it, from its own run folder."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .timing import Trial, from_progress

POLL_SECONDS = 0.1  # this process shares the script's core


def select_device(device: str, execution: str) -> None:
    """Make `device` current. Exits where `execution` would fall back to another mode and be timed under this name."""
    from gpu_buffers.jit import Compiler
    from gpu_buffers.run.startup.hardware import choose_device, missing_compiler

    chosen = choose_device(device)
    if execution in ("auto", "graph") and chosen.type == "cpu":
        Compiler(sys.exit).build([])
    elif execution in ("auto", "graph", "compile") and (missing := missing_compiler(chosen)):
        raise SystemExit(f"found no {missing}")


def run_script(
    script: str, flags: list[str], launcher: Sequence[str] = (), variables: dict[str, str] | None = None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Its rows of metrics, and its result."""
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary) / "run"
        process = subprocess.run(
            [sys.executable, *launcher, "-m", f"gpu_algos.{script}", *flags, "--run-dir", str(run)],
            env=os.environ | (variables or {}),
        )
        if process.returncode:
            # The script's own last words stay at the end of the log, where the report looks for the cause.
            raise SystemExit(process.returncode)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        return rows, json.loads((run / "result.json").read_text())


def mode_flags(execution: str) -> str:
    """What a user gets is timed with no flag."""
    return "" if execution == "auto" else f"--execution {execution}"


def timing_flags(interval: int, device: str, execution: str) -> str:
    """A row every `interval` steps, in float32, and no evaluation on the way."""
    quiet = f"--log-interval {interval} --eval-interval 0 --eval-episodes 2"
    return f"{quiet} {mode_flags(execution)} --precision fp32 --device {device}"


def time_script(
    script: str, flags: list[str], unit_steps: float, device: str, execution: str, memory: bool = False
) -> Trial:
    """A repeat is an interval between rows of metrics.jsonl, in seconds for `unit_steps` steps.

    The script runs without end. Between repeats it is stopped, and an interval that spans a stop is not used.
    """
    from gpu_buffers.run.startup.process import peak_bytes

    select_device(device, execution)
    folder = tempfile.TemporaryDirectory()
    metrics = Path(folder.name, "metrics.jsonl")
    flags = [*flags, "--total-timesteps", str(2**40), "--checkpoint-seconds", "0", "--run-dir", folder.name]
    process = subprocess.Popen([sys.executable, "-m", f"gpu_algos.{script}", *flags])

    def rows() -> list[dict[str, Any]]:
        return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

    def next_rows(count: int) -> list[dict[str, Any]]:
        before = len(rows())
        process.send_signal(signal.SIGCONT)
        while len(found := rows()[before:]) < count:
            if process.poll() is not None:
                raise SystemExit(process.returncode)
            time.sleep(POLL_SECONDS)
        process.send_signal(signal.SIGSTOP)
        return found

    def repeat() -> float:
        # A row's losses are read from the device before its time is taken, so on a GPU its work is done by then.
        first, second, *_ = next_rows(2)
        return (second["wall_seconds"] - first["wall_seconds"]) * unit_steps / (second["step"] - first["step"])

    def end() -> None:
        process.kill()
        process.wait()
        folder.cleanup()

    weakref.finalize(repeat, end)
    warm = next_rows(2)[-1]
    ran_as = json.loads(Path(folder.name, "config.json").read_text())["resolved"]["execution"]
    if ran_as != {"auto": "graph"}.get(execution, execution):
        raise SystemExit(f"{script} ran in {ran_as} mode")
    startup = warm["wall_seconds"] - warm["step"] / warm["charts/SPS"]
    return Trial(repeat, startup, peak_bytes(process.pid) if memory else None)


def whole_run(script: str, flags: str, device: str, execution: str) -> Trial:
    """From the start of a process with empty caches to its result. Each repeat is another run."""

    def repeat() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as cache:
            words = f"{flags} --device {device} {mode_flags(execution)}".split()
            result = run_script(script, words, variables={"XDG_CACHE_HOME": cache})[1]
        return result["wall_seconds"], result["startup_seconds"]

    select_device(device, execution)
    seconds, startup = repeat()
    first = [seconds]
    return Trial(lambda: first.pop() if first else repeat()[0], startup)


def on_cores(script: str, flags: str, interval: int, repeats: int, cores: int, ranks: int = 1) -> Trial:
    """Seconds for 10,000 steps, in single-thread processes on the CPU, whatever --threads and --device say."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(os.getppid()))  # the command's, as this worker is pinned to fewer
        os.sched_setaffinity(0, allowed[-cores:])
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    flags += f" --total-timesteps {interval * (repeats + 1)} --log-interval {interval} --eval-interval 0"
    flags += " --eval-episodes 2 --device cpu --execution eager --preset short --no-verdict"
    rows, result = run_script(script, flags.split(), launcher.split() if ranks > 1 else [])
    progress = [(row["step"] / 10_000, row["wall_seconds"]) for row in rows]
    return from_progress(progress, repeats, result["startup_seconds"])
