"""PettingZoo's parallel environments: dicts by agent become padded arrays."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from .. import sources
from ..errors import EnvError
from ..interface import Agents
from .conversion import Observations, Space, action_space_for
from .copies import Outcome, one_number, unpack
from .factory import Factory, parameters_of
from .host import Arrays, Description

MASK = "action_mask"


def pettingzoo_factory(env_id: str, name: str) -> Factory:
    module = sources.import_module(name)
    if not hasattr(module, "parallel_env"):
        raise EnvError(f"{name} has no parallel_env. Only environments whose agents act at once are supported.")
    parameters = parameters_of(module.parallel_env)
    if list(parameters) == ["kwargs"] and hasattr(module, "raw_env"):
        parameters = parameters_of(module.raw_env)
    return Factory(env_id, module.parallel_env, parameters)


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    table = np.zeros((len(rows), max(row.size for row in rows)), dtype=np.result_type(np.float32, *rows))
    for index, row in enumerate(rows):
        table[index, : row.size] = row.ravel()
    return table


def team_of(name: object) -> str:
    return re.sub(r"[_\- ]?\d+$", "", str(name)) or "agent"


def joint_action_space(each: Sequence[Any]) -> tuple[Space, tuple[int, ...]]:
    """All agents' actions as one array, and each agent's real size."""
    if all(isinstance(space, spaces.Discrete) for space in each):
        sizes = tuple(int(space.n) for space in each)
        return spaces.MultiDiscrete(list(sizes)), sizes
    if all(isinstance(space, spaces.Box) and action_space_for(space) for space in each):
        low, high = padded([space.low for space in each]), padded([space.high for space in each])
        return spaces.Box(low, high, dtype=low.dtype.type), tuple(space.low.size for space in each)
    kinds = " and ".join(dict.fromkeys(type(space).__name__ for space in each))
    raise EnvError(f"Agents' actions must be all Discrete or all Box, not {kinds}: wrap the simulator to make them so.")


class PettingZooCopy:
    """An agent that is out, or not yet in, sees zeros, earns nothing and has its action ignored."""

    def __init__(self, env: Any) -> None:
        self.env, self.names = env, list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise EnvError("The simulator must list every agent that can appear in possible_agents.")
        self.actions = [env.action_space(name) for name in self.names]
        action_space, action_sizes = joint_action_space(self.actions)

        seen = [env.observation_space(name) for name in self.names]
        self.mask_in_obs = [isinstance(space, spaces.Dict) and MASK in space.spaces for space in seen]
        self.observations = [
            Observations(spaces.Dict([item for item in space.items() if item[0] != MASK]) if masked else space)
            for space, masked in zip(seen, self.mask_in_obs, strict=True)
        ]
        self.masked: bool | None = None  # masks in infos show only at the first reset
        state_space = getattr(env, "state_space", None)
        self.has_state = isinstance(state_space, spaces.Box) and len(state_space.shape) == 1  # a vector, not an image
        boxes = [each.space for each in self.observations]
        # Padding and absent agents are zero, so the bounds must admit it.
        low = padded([np.minimum(box.low, 0) for box in boxes])
        high = padded([np.maximum(box.high, 0) for box in boxes])
        self.no_obs = np.zeros_like(low)

        teams = tuple(map(team_of, self.names))
        self.agents = Agents(tuple(map(str, self.names)), teams, tuple(box.low.size for box in boxes), action_sizes)
        limit = getattr(env.unwrapped, "max_cycles", None)
        observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        self.description = Description(observation_space, action_space, limit or None, self.agents)

    def reset(self, seed: int | None) -> Arrays:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", "observations, infos")
        if self.masked is None:
            self.masked = any(self.mask_in_obs) or any(MASK in infos.get(name, ()) for name in self.names)
        return self._see(obs, infos, shown=self.env.agents, alive=self.env.agents)

    def step(self, action: np.ndarray) -> Outcome:
        acting = set(self.env.agents)
        actions = {name: self._own(index, action[index]) for index, name in enumerate(self.names) if name in acting}
        result = unpack(self.env.step(actions), "step", "observations, rewards, terminations, truncations, infos")
        obs, rewards, terminations, truncations, infos = result
        reward = [one_number(rewards.get(name, 0.0)) for name in self.names]

        present = acting | set(self.env.agents)
        # A time limit ends no agent's task, so for bootstrapping a truncated agent is still alive.
        survivors = {name for name in present if name in obs and not terminations.get(name)}
        going_on = {name for name in self.env.agents if name in survivors and not truncations.get(name)}
        final = self._see(obs, infos, shown=present & obs.keys(), alive=survivors)
        following = final if going_on == present else self._see(obs, infos, shown=going_on, alive=going_on)
        terminated = not survivors and any(terminations.values())
        return following, final, reward, terminated, not going_on and not terminated

    def _own(self, index: int, action: np.ndarray) -> Any:
        space = self.actions[index]
        if isinstance(space, spaces.Discrete):
            return int(action) + int(space.start)
        return action[: space.low.size].reshape(space.shape).astype(space.dtype)

    def _see(
        self, obs: Mapping[Any, Any], infos: Mapping[Any, Any], shown: Collection[Any], alive: Collection[Any]
    ) -> Arrays:
        seen = {"obs": self.no_obs.copy(), "alive": np.array([name in alive for name in self.names])}
        if self.has_state:
            seen["state"] = np.array(self.env.state(), dtype=np.float32)
        sizes = self.agents.action_sizes
        if self.masked:
            seen[MASK] = np.arange(max(sizes)) < np.array(sizes)[:, None]
        for index, name in enumerate(self.names):
            if name in shown:
                own = self.observations[index].one(obs[name]).ravel()
                seen["obs"][index, : own.size] = own
                mask = obs[name][MASK] if self.mask_in_obs[index] else infos.get(name, {}).get(MASK)
                if mask is not None and not self.masked:
                    raise EnvError("The simulator gave an action mask in step(), so it must give one in reset() too.")
                if mask is not None and name in alive:
                    seen[MASK][index, : sizes[index]] = mask
        return seen
