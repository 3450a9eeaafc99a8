"""Hold a compiled simulator's kernel for the device to the CPU's, and its replay to its eager steps."""

import importlib.util
from typing import Any

import torch

import gpu_envs
from gpu_buffers.run import accelerate
from gpu_envs.checking.checks import random_actions

from ..capture import identical
from ..scripts import TEMPLATES
from .worker import Failed, Job, Skipped

COPIES, STEPS, TOLERANCE = 200, 120, 1e-4


def largest_difference(env: Any, on_cpu: Any, steps: int) -> float:
    """In observations and rewards. Each step starts from the CPU's state. A near tie may end only one of two."""
    largest, actions = 0.0, random_actions(on_cpu, 0)
    on_cpu.reset(seed=1, options={"stagger": True})
    for _ in range(steps):
        env.load_state_dict(on_cpu.state_dict())
        ours, theirs = env.step((action := next(actions)).to(env.device)), on_cpu.step(action)
        if (alike := ours[2].cpu() == theirs[2]).float().mean() < 0.99:
            raise Failed("Its episodes end at other steps than on the CPU.")
        gaps = [(x.cpu() - y)[alike].abs().max() for x, y in zip(ours[:2], theirs[:2], strict=True)]
        largest = max(largest, float(torch.stack(gaps).nan_to_num(torch.inf).max()))
    return largest


def match_compiled(job: Job) -> dict[str, Any]:
    if missing := [x for x in ["numba", *["numba_cuda"] * (job.device != "cpu")] if not importlib.util.find_spec(x)]:
        raise Skipped(f"{missing[0].replace('_', '-')} is not installed.")
    env, on_cpu = (gpu_envs.make(f"{TEMPLATES['compiled']}:MySim", COPIES, place) for place in (job.device, "cpu"))
    if not (difference := largest_difference(env, on_cpu, STEPS)) < TOLERANCE:
        raise Failed(f"Its steps differ from the CPU's by {difference:.2g}.")
    job.show_life()
    action, results = next(random_actions(env, 0)), []
    for execution in ("eager", "capture", "graph"):
        env.reset(seed=1, options={"stagger": True})
        results.append(accelerate(lambda: env.step(action), execution, env.device, STEPS)())
        if not identical(results[0], results[-1]):
            raise Failed(f"With --execution {execution} it gives other results than eager steps do.")
    return {"difference": difference}
