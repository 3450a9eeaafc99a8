"""VMAS's scenarios, which are batched in torch already, so their tensors stay on the device."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..errors import EnvError, import_extra, require_count, suggest
from ..interface import Agents, Env, Start, Step
from ..interface.on_host import on_host
from ..randomness import RandomStream, global_state
from .factory import Factory, keywords, parameters_of
from .pettingzoo import joint_action_space, team_of

SET_HERE = "seed wrapper dict_spaces multidiscrete_actions clamp_actions grad_enabled terminated_truncated"
MAX_STEPS = 100


def vmas_factory(env_id: str, scenario: str) -> Factory:
    def build(num_envs: int, device: torch.device | str, **kwargs: Any) -> Env:
        return Vmas(scenario, num_envs, device, kwargs)

    # A scenario does not list its own arguments.
    parameters = parameters_of(build) | keywords({"continuous_actions": ..., "max_steps": MAX_STEPS})
    refused = dict.fromkeys(SET_HERE.split(), "the adapter sets it")
    return Factory(env_id, build, parameters, is_batched=True, refused=refused)


def flat(obs: Any) -> Tensor:
    return torch.cat([flat(obs[key]) for key in sorted(obs)], dim=1) if isinstance(obs, dict) else obs.flatten(1)


class Vmas(Env):
    """VMAS resets one environment at a time, chosen by the host, so its steps cannot be captured."""

    def __init__(self, scenario: str, num_envs: int, device: torch.device | str, kwargs: Mapping[str, Any]) -> None:
        vmas = import_extra("vmas", "vmas", f"vmas:{scenario}")
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if scenario not in known:
            raise EnvError(f"VMAS has no scenario {scenario!r}. {suggest(scenario, known)}")
        own = dict(kwargs)
        require_count("max_steps", limit := own.pop("max_steps", MAX_STEPS))
        # All of VMAS's environments share one random state, so an evaluation would reseed training.
        shared = vmas.simulator.environment.Environment.vmas_random_state
        self._stream = RandomStream(shared.copy, partial(shared.__setitem__, slice(None)), global_state()[:3])
        with self._stream, warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")  # VMAS only warns of an argument that it does not know
            try:
                self.env = vmas.make_env(scenario, num_envs, device, clamp_actions=True, **own)
            except UserWarning as warning:
                raise EnvError(f"vmas:{scenario}: {str(warning).partition(' This will')[0]}") from None
            obs = self.env.get_from_scenario(True, False, False, False)[0]

        each = [
            spaces.Discrete(space.n) if hasattr(space, "n") else spaces.Box(space.low, space.high)
            for space in self.env.action_space
        ]
        action_space, action_sizes = joint_action_space(each)
        names = tuple(agent.name for agent in self.env.agents)
        agents = Agents(names, tuple(map(team_of, names)), tuple(flat(own).shape[1] for own in obs), action_sizes)
        observation_space = spaces.Box(-np.inf, np.inf, (len(names), max(agents.obs_sizes)))
        super().__init__(num_envs, device, observation_space, action_space, limit, agents)
        self._limit, self._action_sizes = limit, action_sizes
        self._elapsed = torch.zeros(num_envs, dtype=torch.int64, device=self.device)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger = self._wants_stagger(options)
        with self._stream:
            obs = self._padded(self.env.reset(seed=seed))
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._elapsed.copy_(torch.randint(self._limit if stagger else 1, (self.num_envs,), generator=generator))
        self._statistics.reset(count_first_episodes=not stagger)
        return obs, {"final_obs": obs.clone()}

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        obs, reward, terminated, truncated, final_obs = self._simulate(action)
        self._statistics.record(reward, terminated | truncated)
        return obs, reward, terminated, truncated, {"final_obs": final_obs}

    @on_host
    @torch.no_grad()
    def _simulate(self, action: Tensor) -> tuple[Tensor, ...]:
        actions = [
            (own[:, :size] if own.dim() == 2 else own[:, None]).clone()
            for own, size in zip(action.unbind(1), self._action_sizes, strict=True)
        ]
        with self._stream:
            seen, rewards, terminated, _ = self.env.step(actions)
            final_obs, reward = self._padded(seen), torch.stack(rewards, dim=1).reshape(self.num_envs, -1).float()
            truncated = self._elapsed.add_(1) >= self._limit
            done = terminated | truncated
            obs = final_obs.clone()
            if len(ended := done.nonzero()[:, 0].tolist()) == self.num_envs:
                obs = self._padded(self.env.reset())
            elif ended:
                for index in ended:
                    self.env.reset_at(index, return_observations=False)
                obs[done] = self._padded(self.env.get_from_scenario(True, False, False, False)[0])[done]
        self._elapsed.masked_fill_(done, 0)
        return obs, reward, terminated, truncated, final_obs

    def _padded(self, obs: list[Any]) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([flat(own).float().T for own in obs]).permute(2, 1, 0).contiguous()

    def _end_next_step(self, row: int) -> None:
        self._elapsed[row] = self._limit
