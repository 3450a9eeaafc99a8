"""envpool's simulators, written in C++ and stepped by its threads."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import EnvError, import_extra, suggest
from .conversion import Observations, action_space_for
from .host import Arrays, Description, Simulators

REFUSED = {
    "seed": "reset(seed=) and --seed set the seeds",
    "env_seed": "reset(seed=) and --seed set the seeds",
    "batch_size": "every step waits for all environments",
    "reward_clip": "scores would be clipped too. ppo_pixels_gpu has --clip-reward",
    "episodic_life": "scores would be those of one life. ppo_pixels_gpu has --life-ends-episode",
}
UNLIMITED = 2**31 - 1


def pool_arguments(task: str) -> tuple[str, ...]:
    envpool = import_extra("envpool", "envpool", f"envpool:{task}")
    if task not in (tasks := envpool.list_all_envs()):
        raise EnvError(f"envpool has no environment {task!r}. {suggest(task, tasks)}")
    return envpool.make_spec(task).config._fields


def own_cores() -> int:
    """The run's share of the machine. Left to itself, envpool starts a thread for every core of the node."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"))
    return min([allowed, *(int(limit) for limit in limits if limit.isdecimal() and int(limit))])


class Pool(Simulators):
    def __init__(self, task: str, count: int, kwargs: Mapping[str, Any]) -> None:
        known = pool_arguments(task)
        import envpool

        self.envpool = envpool
        for name in kwargs:
            if name in REFUSED:
                raise EnvError(f"envpool:{task} does not support {name}: {REFUSED[name]}.")
            if name not in known:
                raise EnvError(f"envpool:{task} has no argument {name!r}. {suggest(name, set(known) - set(REFUSED))}")
        try:
            spec = self.envpool.make_spec(task, **kwargs)
        except TypeError:
            raise EnvError(f"envpool:{task} needs other types of values than {dict(kwargs)}.") from None
        if spec.config.max_num_players != 1:
            raise EnvError(f"envpool:{task} has several players, which this adapter does not support.")
        self.task, self.count, self.kwargs = task, count, {"num_threads": min(count, own_cores()), **kwargs}
        self.observations = Observations(spec.gymnasium_observation_space)
        limit = spec.config.max_episode_steps
        action_space = action_space_for(spec.gymnasium_action_space)
        self.description = Description(self.observations.space, action_space, limit if limit < UNLIMITED else None)
        self.pool: Any = None

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        if seeds or self.pool is None:  # a pool takes seeds only when it is made
            self.close()
            seeds = seeds or np.random.default_rng().integers(UNLIMITED, size=self.count).tolist()
            self.pool = self.envpool.make_gymnasium(self.task, num_envs=self.count, env_seed=seeds, **self.kwargs)
        obs, info = self.pool.reset()
        self.lives = info["lives"].copy() if "lives" in info else None
        lost = {} if self.lives is None else {"life_lost": np.zeros(self.count, dtype=bool)}
        return {"obs": self.observations.many(obs, self.count), **lost}

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        obs, reward, terminated, truncated, info = self.pool.step(actions)
        lost = {} if self.lives is None else {"life_lost": info["lives"] < self.lives}
        self.lives = info["lives"].copy() if lost else None
        final_obs = self.observations.many(obs, self.count)
        obs, truncated = final_obs.copy(), truncated | cut
        # Left to itself, envpool would spend the next step on the reset.
        if len(ended := np.flatnonzero(terminated | truncated)):
            fresh, info = self.pool.reset(ended.astype(np.int32))
            obs[info["env_id"]] = self.observations.many(fresh, len(ended))
            if self.lives is not None:
                self.lives[info["env_id"]] = info["lives"]
        ends = {"terminated": terminated.copy(), "truncated": truncated}
        return {"obs": obs, "final_obs": final_obs, "reward": reward.astype(np.float32), **ends, **lost}

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.close()
