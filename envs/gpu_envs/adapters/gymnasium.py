"""Gymnasium's environments, one copy at a time."""

import sys
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from .. import sources
from ..errors import EnvError
from .conversion import Observations, action_space_for
from .copies import Outcome, one_number, unpack
from .factory import SET_BY_MAKE, Factory, keywords, parameters_of
from .goals import goals_of
from .host import Arrays, Description


def gymnasium_factory(env_id: str, name: str) -> Factory:
    module, _, name = name.rpartition(":")
    if module:
        sources.import_module(module)
    try:
        spec = gymnasium.spec(name)
        creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
    except (gymnasium.error.Error, ImportError) as error:
        raise EnvError(f"Gymnasium cannot make {name}: {error}") from None
    parameters = {key: p for key, p in parameters_of(creator).items() if key not in SET_BY_MAKE}
    parameters |= keywords({**spec.kwargs, "max_episode_steps": spec.max_episode_steps})
    file = getattr(sys.modules.get(getattr(creator, "__module__", "")), "__file__", None) if module else None
    return Factory(env_id, partial(gymnasium.make, spec, disable_env_checker=True), parameters, file)


class GymnasiumCopy:
    def __init__(self, env: Any) -> None:
        self.env, self.observations = env, Observations(env.observation_space)
        limit = getattr(env.spec, "max_episode_steps", None) or getattr(env, "_max_episode_steps", None)
        self.description = Description(
            self.observations.space,
            action_space_for(env.action_space),
            limit,
            observation_parts=self.observations.parts,
        )
        self.action_dtype, self.goals = env.action_space.dtype, goals_of(env)
        self.discrete = isinstance(env.action_space, spaces.Discrete)
        self.masked: bool | None = None

    def reset(self, seed: int | None) -> Arrays:
        obs, info = unpack(self.env.reset(seed=seed), "reset", "observation, info")
        if self.masked is None:
            self.masked = self.discrete and mask_in(obs, info) is not None
        return self._see(obs, info)

    def step(self, action: np.ndarray) -> Outcome:
        result = self.env.step(int(action) if self.discrete else action.astype(self.action_dtype))
        names = "observation, reward, terminated, truncated, info"
        obs, reward, terminated, truncated, info = unpack(result, "step", names)
        seen = self._see(obs, info, ended=bool(terminated or truncated))
        return seen, seen, one_number(reward), bool(terminated), bool(truncated)

    def _see(self, obs: Any, info: Any, ended: bool = False) -> Arrays:
        seen = {"obs": self.observations.one(obs)}
        if self.masked:
            mask, choices = mask_in(obs, info), int(self.env.action_space.n)
            if mask is None and ended:
                mask = np.ones(choices)
            if np.shape(mask) != (choices,) or not (ended or np.any(mask)):
                raise EnvError(f"Every action_mask must have {choices} entries and allow an action, unlike {mask}.")
            seen["action_mask"] = np.array(mask, dtype=bool)
        return seen


def mask_in(obs: Any, info: Any) -> Any:
    found = [source["action_mask"] for source in (obs, info) if isinstance(source, dict) and "action_mask" in source]
    return found[0] if found else None
