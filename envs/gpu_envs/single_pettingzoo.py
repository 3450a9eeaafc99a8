"""The class behind `to_pettingzoo`, apart so that importing `gpu_envs` needs no PettingZoo."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from .errors import EnvError
from .single import Single


def own_part(space: Any, agent: int, size: int) -> spaces.Space[Any]:
    """One agent's share of a joint space, without padding."""
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.Discrete(size)
    return spaces.Box(space.low[agent, :size], space.high[agent, :size], dtype=space.dtype.type)


class AsPettingZoo(ParallelEnv):
    def __init__(self, single: Single) -> None:
        env, agents = single.env, single.env.agents
        if agents is None:
            raise EnvError("This environment has a single agent: use to_gymnasium.")
        self.metadata = {"name": type(env).__name__, "render_modes": ["rgb_array"], "render_fps": env.render_fps}
        self._single, self.render_mode, self._layout = single, single.render_mode, agents
        self._random = np.random.default_rng()
        self.possible_agents = list(agents.names)
        self.agents: list[str] = []
        self.observation_spaces, self.action_spaces = {}, {}
        for index, name in enumerate(agents.names):
            self.observation_spaces[name] = own_part(env.single_observation_space, index, agents.obs_sizes[index])
            self.action_spaces[name] = own_part(env.single_action_space, index, agents.action_sizes[index])

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return self._by_agent(self._single.reset(self._random)), {name: {} for name in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        names, space = self.agents, self._single.env.single_action_space
        if missing := [name for name in names if name not in actions]:
            raise EnvError(f"Every agent must act, and {missing[0]} has no action.")
        joint = np.zeros(space.shape or (), dtype=space.dtype)
        for index, name in enumerate(names):
            if np.shape(actions[name]) != self.action_spaces[name].shape:
                raise EnvError(f"The action {actions[name]!r} of {name} is not in {self.action_spaces[name]}.")
            joint[(index, slice(self._layout.action_sizes[index]))[: joint.ndim]] = actions[name]
        obs, reward, terminated, truncated = self._single.step(joint)
        self.agents = [] if terminated or truncated else names
        rewards = dict(zip(names, reward.tolist(), strict=True))
        infos: dict[str, Any] = {name: {} for name in names}
        return self._by_agent(obs), rewards, dict.fromkeys(names, terminated), dict.fromkeys(names, truncated), infos

    def render(self) -> Any:
        return self._single.render()

    def _by_agent(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        sizes = self._layout.obs_sizes
        return {name: obs[index, : sizes[index]] for index, name in enumerate(self.possible_agents)}
