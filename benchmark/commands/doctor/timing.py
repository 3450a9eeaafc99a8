"""The checks that are timed. Each gets ready, and then waits until it has the machine to itself."""

import contextlib
import importlib.util
import os
import statistics
import time
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from gpu_buffers.jit import MOST_RECORDINGS
from gpu_buffers.run.dry_run import Closure, Enough
from gpu_buffers.run.startup.process import peak_bytes

from ...speed.peers import REJAX
from ...speed.workers import ppo, sampling
from ...speed.workers.timing import torch_wait
from .op_counter import OpCounter
from .watched import Watcher, watch
from .worker import Job, Skipped

SECONDS, MOST_COUNTED, REPEATS = 2.0, 20, 3


class Lists(TorchFunctionMode):
    """On a CPU `tolist` is no operation, but it is a read that a GPU would wait for."""

    def __init__(self, counter: OpCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counter.waits += func is torch.Tensor.tolist and self.counter.device.type == "cpu"
        return func(*args, **(kwargs or {}))


class Timer(Watcher):
    """Warms up, waits, times some iterations, and then counts what a few more ask of the device."""

    def begin(self) -> None:
        # `auto` has chosen for the script's own budget.
        self.set_flags(total_timesteps=2**50, eval_interval=0)
        self.figures: dict[str, Any] = {}
        self.counter, self.replays = OpCounter(self.run.device), 0
        self.counting = False
        self.stages = self.measure()

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        if not self.counting:
            return super().call_closure(name, wrapped, capturable)
        self.replays += capturable
        with _disable_current_modes() if capturable else contextlib.nullcontext(), torch._C.DisableTorchFunction():
            return wrapped()

    def end_iteration(self) -> None:
        next(self.stages)

    def measure(self) -> Any:
        """Each `yield` lets the script make an iteration."""
        run = self.run
        wait = torch_wait(str(run.device))
        while not self.all_called(MOST_RECORDINGS + 1 if run.device.type == "cuda" else 2):
            self.job.show_life()
            yield
        wait()
        self.job.wait_until_alone()
        yield  # not timed: a script's other threads have worked ahead
        wait()
        began, first_step, iterations = time.perf_counter(), run.step, 0
        while time.perf_counter() - began < SECONDS:
            iterations += 1
            yield
        wait()
        self.figures = {
            "execution": run.execution + ", partly eager" * bool(self.setbacks),
            "steps_per_second": (run.step - first_step) / (time.perf_counter() - began),
            "startup_seconds": self.startup_seconds,
            "peak_bytes": peak_bytes(),
            "peak_gpu_bytes": torch.cuda.max_memory_reserved(run.device) if run.device.type == "cuda" else None,
        }
        self.counting, counted = True, min(iterations, MOST_COUNTED)
        with self.counter, Lists(self.counter):
            for _ in range(counted):
                self.job.show_life()
                yield
        loose = self.counter.operations
        self.figures |= {
            "launches": (self.replays + loose.total()) / counted,
            "loose_operations": loose.total() / counted,
            "host_syncs": self.counter.waits / counted,
            "loose_by_name": {name: count / counted for name, count in loose.most_common()},
        }
        raise Enough


def script_speed(job: Job, script: str, flags: str) -> dict[str, Any]:
    return watch(Timer(job), script, flags).figures


def gather_speed(job: Job, agents: int) -> dict[str, Any]:
    capacity = sampling.full_capacity(agents)
    trials = sampling.ours(agents, capacity, job.device, True), sampling.plain_copy(agents, capacity, job.device)
    job.wait_until_alone()
    repeats = [[trial.repeat() for trial in trials] for _ in range(REPEATS)]
    gigabytes = sampling.BATCH_SIZE * sampling.transition_bytes(agents) / 1e9
    gather, copy = (gigabytes / statistics.median(seconds) for seconds in zip(*repeats, strict=True))
    return {"gather_gigabytes_per_second": gather, "copy_gigabytes_per_second": copy}


def rejax_speed(job: Job, num_envs: int, num_steps: int) -> dict[str, Any]:
    if importlib.util.find_spec("rejax") is None:
        raise Skipped("rejax is not installed.")
    began, device = time.perf_counter(), torch.device(job.device)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    rollouts = max(1, (2**24 if device.type == "cuda" else 2**17) // (num_envs * num_steps))
    try:
        import jax

        jax.config.update("jax_default_device", jax.devices(device.type)[device.index or 0])
        jax.config.update("jax_default_matmul_precision", "highest")  # float32, as ours is
        trial = ppo.rejax(num_envs, num_steps, min(rollouts, 256))
    except Exception as error:  # no fault of this machine's, or of ours
        cause = str(error).partition("\n")[0][:200]
        raise Skipped(f"rejax does not run here ({cause}). It does with {' '.join(REJAX.requirements)}.") from None
    startup = time.perf_counter() - began
    job.wait_until_alone()
    seconds = statistics.median(trial.repeat() for _ in range(REPEATS))
    return {"steps_per_second": ppo.UNIT_STEPS / seconds, "startup_seconds": startup}
