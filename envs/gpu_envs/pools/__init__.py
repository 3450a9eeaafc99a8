"""Environments that are stepped one by one, each as soon as it is ready."""

from typing import Any

from ..errors import EnvError, require_count, require_number
from ..registry import factory_of, make
from .base import AsyncEnv
from .envpool import EnvpoolPool
from .processes import ProcessPool
from .together import SavedTogether, Together


def make_async(
    env_id: str, num_envs: int = 1, *, step_timeout: float = 60.0, max_failures: int = 5, **kwargs: Any
) -> AsyncEnv:
    """`make`, with `send` and `receive` besides. Its tensors are on the CPU.

    By default each outside simulator gets a process. One that crashes, or takes over `step_timeout` seconds, is
    restarted, until it has failed `max_failures` times without 1,000 good steps in between.
    """
    require_count("num_envs", num_envs)
    require_count("max_failures", max_failures)
    require_number("step_timeout", step_timeout, low=1e-3)
    if env_id.startswith("envpool:"):
        return EnvpoolPool(env_id.removeprefix("envpool:"), num_envs, kwargs)
    require_count("worker_processes", processes := kwargs.get("worker_processes", num_envs), minimum=0)
    if env_id.startswith("vmas:") or factory_of(env_id).is_batched or not processes:
        env = make(env_id, num_envs, **kwargs)
        return SavedTogether(env) if hasattr(env, "state_dict") else Together(env)
    if "worker_processes" not in factory_of(env_id).adapter_options:
        raise EnvError(f"{env_id} has its own argument worker_processes, which a pool needs for itself.")
    return ProcessPool(env_id, num_envs, kwargs, min(processes, num_envs), step_timeout, max_failures)


__all__ = ["AsyncEnv", "make_async"]
