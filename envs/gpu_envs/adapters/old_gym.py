"""Simulators written for Gym, Gymnasium's predecessor."""

import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ..errors import EnvError

SPACES = ("observation_space", "action_space")


def space_from_gym(space: Any) -> Any:
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(space_from_gym, space.spaces))
        case "Dict":
            return spaces.Dict([(key, space_from_gym(entry)) for key, entry in space.spaces.items()])
    raise EnvError(f"Gym's {type(space).__name__} spaces are not supported.")


def refuse_lists(simulator: Any) -> None:
    if any(isinstance(getattr(simulator, name, None), list | tuple | dict) for name in SPACES):
        raise EnvError(
            f"{type(simulator).__name__} has a space for each of several agents, in a form that is not supported. "
            "Write a pettingzoo.ParallelEnv around it, whose reset() and step() give a dict by agent."
        )


def spaces_from_gym(simulator: Any) -> list[Any]:
    refuse_lists(simulator)
    if missing := [name for name in SPACES if getattr(simulator, name, None) is None]:
        raise EnvError(f"{type(simulator).__name__} is no simulator of Gym's, as it has no {' or '.join(missing)}.")
    return [space_from_gym(getattr(simulator, name)) for name in SPACES]


class FromGym(gymnasium.Env[Any, Any]):
    """A lone `done` is the task's end, unless `info["TimeLimit.truncated"]` says that time ran out."""

    def __init__(self, simulator: Any) -> None:
        self.observation_space, self.action_space = spaces_from_gym(simulator)
        self.simulator, self.takes_seed = simulator, "seed" in inspect.signature(simulator.reset).parameters
        self._max_episode_steps = getattr(simulator, "_max_episode_steps", None)
        for name in ("action_masks", "compute_reward", "compute_terminated", "render"):
            if hasattr(simulator, name):
                setattr(self, name, getattr(simulator, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self.takes_seed:
            if hasattr(self.simulator, "seed"):
                self.simulator.seed(seed)
            elif isinstance(self.simulator, gymnasium.Env):
                self.simulator.np_random = np.random.default_rng(seed)
        result = self.simulator.reset(seed=seed) if self.takes_seed else self.simulator.reset()
        # From version 0.26 it comes with an info.
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if has_info and not self.observation_space.contains(result) else (result, {})

    def step(self, action: Any) -> Any:
        if len(result := self.simulator.step(action)) != 4:
            return result
        obs, reward, done, info = result
        timed_out = np.logical_and(done, info.get("TimeLimit.truncated", False))
        return obs, reward, np.logical_and(done, ~timed_out), timed_out, info

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()
