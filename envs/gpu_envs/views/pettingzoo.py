"""The class behind `to_pettingzoo`, apart so that importing `gpu_envs` needs no PettingZoo."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from ..errors import EnvError
from .unbatched import UnbatchedEnv


def own_part(space: Any, agent: int, size: int) -> spaces.Space[Any]:
    """One agent's share of a joint space, without padding."""
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.Discrete(size)
    return spaces.Box(space.low[agent, :size], space.high[agent, :size], dtype=space.dtype.type)


class AsPettingZoo(ParallelEnv):
    def __init__(self, single: UnbatchedEnv) -> None:
        env, agents = single.env, single.env.agents
        if env.turn_players:
            raise EnvError("This is a turn-based game, and to_pettingzoo gives a parallel environment.")
        if agents is None:
            raise EnvError("This environment has a single agent: use to_gymnasium.")
        self.metadata = {"name": type(env).__name__, "render_modes": ["rgb_array"], "render_fps": env.render_fps}
        self._single, self.render_mode, self._layout = single, single.render_mode, agents
        self._random = np.random.default_rng()
        self.possible_agents = list(agents.names)
        self._index = {name: index for index, name in enumerate(agents.names)}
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
        obs = self._single.reset(self._random)
        self.agents = self._alive()
        return self._seen(obs, self.agents)

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        space = self._single.env.single_action_space
        joint = np.zeros(space.shape or (), dtype=space.dtype)
        for name in self.agents:
            if name not in actions or np.shape(actions[name]) != self.action_spaces[name].shape:
                raise EnvError(f"{name} needs an action in {self.action_spaces[name]}, not {actions.get(name)!r}.")
            index = self._index[name]
            joint[(index, slice(self._layout.action_sizes[index]))[: joint.ndim]] = actions[name]
        obs, reward, terminated, truncated = self._single.step(joint)
        survivors = self._alive()
        names = list(dict.fromkeys([*self.agents, *survivors]))
        self.agents = [] if terminated or truncated else survivors
        observations, infos = self._seen(obs, names)
        rewards = {name: float(reward[self._index[name]]) for name in names}
        terminations = {name: terminated or name not in survivors for name in names}
        return observations, rewards, terminations, dict.fromkeys(names, truncated), infos

    def render(self) -> Any:
        return self._single.render()

    def _alive(self) -> list[str]:
        alive = self._single.info.get("final_alive")
        return [name for name, index in self._index.items() if alive is None or alive[0, index]]

    def _seen(self, obs: np.ndarray, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Observations and infos, with any action mask in the latter."""
        masks, observations, infos = self._single.info.get("final_action_mask"), {}, {}
        for name in names:
            index = self._index[name]
            observations[name], size = obs[index, : self._layout.obs_sizes[index]], self._layout.action_sizes[index]
            infos[name] = {} if masks is None else {"action_mask": masks[0, index, :size].numpy().astype(np.int8)}
        return observations, infos
