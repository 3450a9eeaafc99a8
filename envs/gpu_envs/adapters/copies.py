"""Separate copies of a simulator, stepped one after another."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from ..errors import EnvError
from .conversion import Observations, action_space_for
from .goals import goals_of
from .host import Arrays, Description, Simulators

Outcome = tuple[Arrays, Arrays, Any, bool, bool]
"""What is seen if the episode goes on, what is seen as the step's result, reward, terminated, truncated."""


class Copy(Protocol):
    env: Any
    description: Description

    def reset(self, seed: int | None) -> Arrays: ...

    def step(self, action: np.ndarray) -> Outcome: ...


class Copies(Simulators):
    def __init__(self, copies: Sequence[Copy]) -> None:
        if len({id(copy.env.unwrapped) for copy in copies}) < len(copies):
            raise EnvError("The factory gave the same simulator twice: make a new one in each call.")
        self.copies, self.description = copies, copies[0].description
        self.goals = goals_of(copies[0].env) if isinstance(copies[0], GymnasiumCopy) else None

    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        return stack([copy.reset(seeds[index] if seeds else None) for index, copy in enumerate(self.copies)])

    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        seen, final, rewards, ends = [], [], [], []
        for index, (copy, cut_here) in enumerate(zip(self.copies, cut.tolist(), strict=True)):
            following, result, reward, terminated, truncated = copy.step(actions[index, ...])
            truncated = truncated or cut_here
            seen.append(copy.reset(None) if terminated or truncated else following)
            final.append(result)
            rewards.append(reward)
            ends.append((terminated, truncated))
        flags = np.array(ends, dtype=bool).T.copy()
        outcome = {"reward": np.array(rewards, dtype=np.float32), "terminated": flags[0], "truncated": flags[1]}
        return {**outcome, **stack(seen), **stack(final, prefix="final_")}

    def close(self) -> None:
        for copy in self.copies:
            copy.env.close()

    def originals(self) -> list[Any]:
        return [copy.env.unwrapped for copy in self.copies]


def stack(rows: Sequence[Arrays], prefix: str = "") -> Arrays:
    return {prefix + name: np.array([row[name] for row in rows]) for name in rows[0]}


def unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise EnvError(f"The simulator's {method}() must return ({names}), as in Gymnasium 1.0 and PettingZoo 1.24.")
    return result


def one_number(reward: Any) -> float:
    if isinstance(reward, float | int):
        return reward
    if reward is None or np.size(reward) != 1:
        raise EnvError(f"A reward must be one number, not {reward!r}.")
    return float(np.asarray(reward).item())


class GymnasiumCopy:
    def __init__(self, env: Any) -> None:
        self.env, self.observations = env, Observations(env.observation_space)
        limit = getattr(env.spec, "max_episode_steps", None) or getattr(env, "_max_episode_steps", None)
        self.description = Description(self.observations.space, action_space_for(env.action_space), limit)
        self.action_dtype = env.action_space.dtype
        self.discrete = isinstance(env.action_space, spaces.Discrete)
        self.masked: bool | None = None

    def reset(self, seed: int | None) -> Arrays:
        obs, info = unpack(self.env.reset(seed=seed), "reset", "observation, info")
        if self.masked is None:
            self.masked = self.discrete and mask_in(obs, info) is not None
        return self._see(obs, info)

    def step(self, action: np.ndarray) -> Outcome:
        result = self.env.step(int(action) if self.discrete else action.astype(self.action_dtype))
        obs, reward, terminated, truncated, info = unpack(
            result, "step", "observation, reward, terminated, truncated, info"
        )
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
