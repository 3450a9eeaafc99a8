"""`gatherrl speed --find-num-envs`: train for a few seconds at each count, in a process of its own."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from gpu_buffers.jit import MOST_RECORDINGS
from gpu_buffers.memory import free_bytes
from gpu_buffers.run import RunError
from gpu_buffers.run.dry_run import DryRun, Enough
from gpu_buffers.run.execution import RECORDED
from gpu_buffers.run.startup.process import peak_bytes, refusals_as_messages, tune_process
from gpu_envs.sources import allow_imports_from

from ..commands.observing import Counting, run_under
from ..commands.processes import cause_in
from ..commands.scripts import find_script

DOUBLINGS = tuple(2**power for power in range(4, 25))
SECONDS = 2.0
# The doubling ends after this many counts in a row that beat the best before them by less than this factor.
PATIENCE, GAIN = 2, 1.03


def find_num_envs(script: str, flags: Sequence[str], counts: Sequence[int], memory_gb: float | None) -> None:
    path = find_script(script)
    if min(counts, default=1) < 1 or (memory_gb is not None and not memory_gb > 0):
        raise RunError("--counts and --memory-gb must be above 0.")
    limit = 1e9 * memory_gb if memory_gb else 0.9 * free_bytes(torch.device("cpu"))
    speeds: dict[int, float] = {}
    idle = 0
    print(f"{'--num-envs':>12} {'Steps a second':>16} {'Memory':>9}  Execution", flush=True)
    for count in sorted(set(counts)) or DOUBLINGS:
        found = try_count(path, [*flags, f"--num-envs={count}"], limit)
        if isinstance(found, str):
            if not speeds:
                raise RunError(f"With {count:,} environments, the fewest tried: {found}")
            print(f"{count:>12,} {found}")
            break
        speed = found["steps_per_second"]
        print(f"{count:>12,} {speed:>16,.0f} {found['bytes'] / 1e9:>6.1f} GB  {found['execution']}", flush=True)
        idle = 0 if speed > GAIN * max(speeds.values(), default=0) else idle + 1
        speeds[count] = speed
        if idle == PATIENCE and not counts:
            break
    print(f"The fastest that fits: --num-envs {max(speeds, key=speeds.__getitem__)}")


def try_count(script: Path, flags: Sequence[str], limit: float) -> dict[str, Any] | str:
    """The figures, or why there are none. A process that outgrows main memory is ended before the system must."""
    with tempfile.TemporaryDirectory() as temporary, Path(temporary, "log").open("w") as log:
        out = Path(temporary, "figures.json")
        process = subprocess.Popen([sys.executable, "-m", __name__, out, script, *flags], stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    own = psutil.Process(process.pid)
                    if sum(each.memory_info().rss for each in (own, *own.children(recursive=True))) > limit:
                        return f"does not fit in {limit / 1e9:.1f} GB of main memory."
                time.sleep(0.05)
        finally:
            process.kill()
            process.wait()
        if process.returncode < 0:
            return f"ended by signal {-process.returncode}, as when memory runs out."
        return cause_in(Path(log.name)).removeprefix("Error: ") if process.returncode else json.loads(out.read_text())


class Timed(Counting, DryRun):
    """Times iterations once every closure is warm."""

    began: tuple[int, float] | None = None
    figures: dict[str, Any] | None = None

    def restored(self) -> None:
        self.set_flags(total_timesteps=2**62)  # the execution mode has been chosen from the real total

    def end_iteration(self) -> None:
        if self.began and time.perf_counter() - self.began[1] < SECONDS:
            return
        self.pop_logged()  # which also waits for a GPU
        if self.began:
            on_gpu = self.run.device.type == "cuda"
            memory = torch.cuda.max_memory_reserved() if on_gpu else peak_bytes() or psutil.Process().memory_info().rss
            speed = (self.run.step - self.began[0]) / (time.perf_counter() - self.began[1])
            self.figures = {"steps_per_second": speed, "bytes": memory, "execution": self.run.execution}
            raise Enough
        if self.all_called(MOST_RECORDINGS + 1 if self.run.execution in RECORDED else 1):
            self.began = self.run.step, time.perf_counter()


def measure(script: Path, flags: Sequence[str]) -> dict[str, Any]:
    if figures := run_under(Timed(), script, flags).figures:
        return figures
    raise RunError(f"{script} never called run.end_iteration(), so it cannot be timed.")


if __name__ == "__main__":
    tune_process()
    with refusals_as_messages():
        allow_imports_from(Path(sys.argv[2]).parent)
        Path(sys.argv[1]).write_text(json.dumps(measure(Path(sys.argv[2]), sys.argv[3:])))
