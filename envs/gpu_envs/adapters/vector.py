"""Gymnasium's vector environments, in each of their autoreset modes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from ..errors import EnvError
from ..memory import build_copies
from .conversion import Observations, action_space_for
from .copies import Copies, Outcome
from .host import Arrays, Description, Simulators


def open_vector(env: Any, count: int, make: Callable[[int], Any]) -> Simulators:
    """`env` is `make(count)`."""
    if env.num_envs != count:
        env.close()
        raise EnvError(f"The factory was asked for num_envs={count}, and made {env.num_envs} environments.")
    if autoreset_mode(env) != AutoresetMode.NEXT_STEP or isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return Vector(env)
    # It resets a finished episode only by spending a step, which the other episodes would have to take too.
    env.close()
    return Copies(build_copies(lambda index: VectorOfOne(make(1)), count))


def autoreset_mode(env: Any) -> AutoresetMode:
    # Gymnasium's own classes write the mode into metadata that all environments of one class may share.
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return env.unwrapped.autoreset_mode
    if "autoreset_mode" not in env.metadata:
        raise EnvError('The vector environment does not say when it resets: set its metadata["autoreset_mode"].')
    return AutoresetMode(env.metadata["autoreset_mode"])


def describe(env: Any, observations: Observations, can_cut: bool) -> Description:
    inner = env.unwrapped
    specs = inner.get_attr("spec") if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else [env.spec]
    limit = getattr(specs[0], "max_episode_steps", None)
    return Description(observations.space, action_space_for(env.single_action_space), limit, can_cut=can_cut)


class Vector(Simulators):
    """One that resets in the same step, or lets us reset chosen environments before it does."""

    def __init__(self, env: Any) -> None:
        self.env, self.observations = env, Observations(env.single_observation_space)
        self.same_step = autoreset_mode(env) == AutoresetMode.SAME_STEP
        can_cut = not self.same_step or isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.description = describe(env, self.observations, can_cut)

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        takes_a_list = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        obs, _ = self.env.reset(seed=seeds and (list(seeds) if takes_a_list else seeds[0]))
        return {"obs": self.observations.many(obs, self.env.num_envs)}

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        obs, reward, terminated, truncated, info = self.env.step(actions.astype(self.env.single_action_space.dtype))
        obs = self.observations.many(obs, len(cut))
        reward = np.array(reward, dtype=np.float32).reshape(len(cut))
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        final_obs, ended = obs.copy(), terminated | truncated
        if self.same_step and ended.any():
            if "final_obs" not in info:
                raise EnvError('A vector environment that resets in the same step must give info["final_obs"].')
            for index in np.flatnonzero(ended):
                final_obs[index] = self.observations.one(info["final_obs"][index])
        if (waiting := cut & ~ended if self.same_step else cut | ended).any():
            fresh, _ = self.env.reset(options={"reset_mask": waiting.copy()})
            obs[waiting] = self.observations.many(fresh, len(cut))[waiting]
        ends = {"terminated": terminated, "truncated": truncated | cut}
        return {"obs": obs, "final_obs": final_obs, "reward": reward, **ends}

    def close(self) -> None:
        self.env.close()


class VectorOfOne:
    def __init__(self, env: Any) -> None:
        self.env, self.observations = env, Observations(env.single_observation_space)
        self.description = describe(env, self.observations, can_cut=True)

    def reset(self, seed: int | None) -> Arrays:
        return {"obs": self.observations.many(self.env.reset(seed=seed)[0], 1)[0]}

    def step(self, action: np.ndarray) -> Outcome:
        obs, reward, terminated, truncated, _ = self.env.step(action[None].astype(self.env.single_action_space.dtype))
        seen = {"obs": self.observations.many(obs, 1)[0]}
        return seen, seen, float(reward[0]), bool(terminated[0]), bool(truncated[0])
