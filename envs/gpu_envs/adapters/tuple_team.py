"""A Gymnasium simulator whose Tuple spaces have an entry for each agent, with PettingZoo's parallel interface."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ..interface.reading import MASK_NAMES, mask_in
from ..interface.spaces.action_layout import ActionLayout, random_action
from ..randomness import seed_globals, separate_randomness
from .gymnasium import mask_method, reset_of
from .host.copies import STEP, unpack
from .host.wrapper_stack import time_limit_of


def is_team(env: Any) -> bool:
    """Tuple spaces of one length may also be one agent's. A team says how many agents it has, or pays each."""
    seen, acted = env.observation_space, env.action_space
    if not (isinstance(seen, spaces.Tuple) and isinstance(acted, spaces.Tuple) and len(seen) == len(acted) > 1):
        return False
    if len(acted) in (getattr(env.unwrapped, name, None) for name in ("n_agents", "num_agents")):
        return True
    with separate_randomness():
        seed_globals(0)
        team, actions = TupleTeam(env), ActionLayout(acted)
        obs, infos = team.reset(seed=0)
        masks = tuple(mask_in(obs[name], infos[name]) for name in team.agents)
        given = team.whole_mask if team.whole_mask is not None else masks
        mask = actions.mask(given) if actions.discrete else None
        action = actions.one(random_action(actions.space, mask, np.random.default_rng(0)))
        return np.size(unpack(env.step(action), "step", STEP)[1]) == len(acted)


class TupleTeam:
    """All agents stay until the episode ends for all, since each step needs everyone's action."""

    def __init__(self, env: Any) -> None:
        self.env, self.unwrapped, self.method = env, env.unwrapped, mask_method(env)
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        own_limit = getattr(env.unwrapped, "_max_episode_steps", None)
        self.max_cycles = time_limit_of(env) or own_limit
        self.whole_mask: Any = None

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        obs, info = reset_of(self.env, seed, "observation, info")
        self.agents = list(self.possible_agents)
        return self._each(obs), self._infos(info, over=False)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        obs, reward, terminated, truncated, info = unpack(self.env.step(tuple(actions.values())), "step", STEP)
        over = bool(np.all(np.logical_or(terminated, truncated)))
        self.agents = [] if over else self.agents
        rewards, ends = np.ravel(reward), (np.ravel(terminated) & over, np.ravel(truncated) & over)
        each = [self._each(np.broadcast_to(x, len(self.possible_agents)).tolist()) for x in (rewards, *ends)]
        return self._each(obs), *each, self._infos(info, over)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _each(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: Any, over: bool) -> dict[str, Any]:
        """Masks are shared out. What else the team's info holds goes to the first agent, so that it counts once."""
        if not isinstance(info, Mapping):
            return self._each(info)
        mask = mask_in(None, info)
        self.whole_mask = mask = self.method() if mask is None and self.method and not over else mask
        infos = self._each([{} for _ in self.possible_agents])
        infos[self.possible_agents[0]] |= {name: value for name, value in info.items() if name not in MASK_NAMES}
        if mask is not None and len(mask) != len(infos):  # end to end
            sizes = [ActionLayout(space).mask_size for space in self.env.action_space]
            mask = np.split(np.asarray(mask), np.cumsum(sizes)[:-1])
        for name, own in () if mask is None else self._each(mask).items():
            infos[name]["action_mask"] = own
        return infos
