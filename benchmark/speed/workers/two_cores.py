"""Workers that train in several single-thread processes on the CPU, whatever --threads and --device say."""

import os
import socket

from .script import run_script
from .timing import Trial, from_progress

UNIT_STEPS = 10_000


def train(script: str, flags: str, interval: int, repeats: int, cores: int, ranks: int = 1) -> Trial:
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(os.getppid()))  # the command's, as this worker is pinned to fewer
        os.sched_setaffinity(0, allowed[-cores:])
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    flags += f" --total-timesteps {interval * (repeats + 1)} --log-interval {interval} --eval-interval 0"
    flags += " --eval-episodes 2 --device cpu --execution eager"
    rows, result = run_script(script, flags.split(), launcher.split() if ranks > 1 else [])
    progress = [(row["step"] / UNIT_STEPS, row["wall_seconds"]) for row in rows]
    return from_progress(progress, repeats, result["startup_seconds"])
