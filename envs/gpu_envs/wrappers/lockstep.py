"""A pool's interface on an environment in this process, whose copies can only move together."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..errors import EnvError
from ..interface import Env, Start
from ..interface.asynchronous import AsyncEnv, record_dtype, write_reset, write_step


class LockstepEnv(AsyncEnv):
    in_step = True

    def __init__(self, env: Env) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, env.max_episode_steps, env.agents, env.turn_players)
        self.env, self.kwargs, self.source_file = env, env.kwargs, env.source_file
        self.observation_parts, self.action_parts = env.observation_parts, env.action_parts
        self.own_spaces, self.policy_seats = env.own_spaces, env.policy_seats
        self.critics_see_state, self.action_chunk = env.critics_see_state, env.action_chunk
        if hasattr(env, "state_dict") and hasattr(env, "load_state_dict"):  # a checkpoint saves what has them
            self.state_dict, self.load_state_dict = env.state_dict, env.load_state_dict
        self._finished: list[int] = []

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        self.env.evaluating = self.evaluating
        obs, info = self.env.reset(seed=seed, options=options)
        info |= self.env._unlisted
        self._records = np.zeros(self.num_envs, record_dtype(obs, info, self.env))
        write_reset(self._records, slice(None), obs, info, restarted=False)
        self._owed[:], self._arrived, self._finished = True, {}, list(range(self.num_envs))
        return self._started(self._take(self.num_envs, 0, 0))

    def pop_episode_statistics_by_group(self, groups: int) -> list[dict[str, float]]:
        return self.env.pop_episode_statistics_by_group(groups)

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return self.env._each(verb, name, *given)

    def close(self) -> None:
        self.env.close()

    def _submit_reset(self, seeds: list[int], stagger: bool) -> None:
        raise AssertionError("reset() does it at once")

    def _submit(self, ids: np.ndarray) -> None:
        if len(ids) < self.num_envs:
            self._owed[ids] = False
            raise EnvError("These environments are stepped as one batch, so send all their actions at once.")
        began, step = time.perf_counter(), self.env.step(torch.from_numpy(self._records["action"].copy()))
        step[4].update(self.env._unlisted)
        write_step(self._records, slice(None), step, time.perf_counter() - began)
        self._finished = list(range(self.num_envs))

    def _poll(self, seconds: float) -> list[int]:
        finished, self._finished = self._finished, []
        return finished
