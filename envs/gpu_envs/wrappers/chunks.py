"""Action chunks: one action of the policy is several steps of the environment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.host.env import HostEnv
from ..errors import EnvError, require_count, require_number
from ..interface import Agents, BatchedEnv, Env, Start, Step
from ..interface.env import as_step
from ..interface.tensor_reader import where_rows

MOST_JOINT_CHOICES, LONGEST_CHUNK = 256, 1000
SUMMED = ("difference_reward", "shaped_reward")


def in_chunks(env: Env, env_id: str, action_chunk: int = 1, chunk_gamma: float = 1.0) -> Env:
    require_count("action_chunk", action_chunk)
    require_number("chunk_gamma", chunk_gamma, 0, 1)
    if action_chunk == 1:
        return env
    if action_chunk > LONGEST_CHUNK:
        raise EnvError(f"action_chunk can be {LONGEST_CHUNK:,} at most, not {action_chunk:,}.")
    if env.turn_players:
        raise EnvError(f"The players of {env_id} take turns, so it takes no action_chunk.")
    if not (isinstance(env, BatchedEnv) or (isinstance(env, HostEnv) and env.simulators.description.can_wait)):
        raise EnvError(
            f"{env_id} cannot hold one copy still while the others finish a chunk, so it takes no action_chunk. "
            "Built-in, Gymnasium and PettingZoo environments can."
        )
    # A script discounts by γ to the power of the chunk, which would be too much after a chunk that was cut short.
    if env.max_episode_steps and env.max_episode_steps % action_chunk:
        raise EnvError(
            f"action_chunk={action_chunk} must divide the time limit of {env_id}, which is {env.max_episode_steps}."
        )
    return (SavedChunks if isinstance(env, BatchedEnv) else Chunks)(env, action_chunk, chunk_gamma)


def chunk_space(space: Any, agents: Agents | None, size: int) -> tuple[spaces.Space[Any], Agents | None]:
    """Few choices become one joint choice, which Q-learning can take. A team's padding stays at the end of its rows."""

    def each_step(values: np.ndarray) -> np.ndarray:
        return values.repeat(size, axis=-1) if agents else np.stack([values] * size)

    if isinstance(space, spaces.Box):
        wider = agents and replace(agents, action_sizes=tuple(count * size for count in agents.action_sizes))
        return spaces.Box(each_step(space.low), each_step(space.high), dtype=space.low.dtype.type), wider
    counts = np.array(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    is_joint = counts.ndim == bool(agents) and int(counts.max()) ** size <= MOST_JOINT_CHOICES
    if agents and not is_joint:
        raise EnvError(f"An agent's chunk is one choice of {MOST_JOINT_CHOICES} at most, which {space} does not give.")
    if agents:
        return spaces.MultiDiscrete(counts**size), replace(agents, action_sizes=tuple((counts**size).tolist()))
    if is_joint:
        return spaces.Discrete(int(counts) ** size), None
    return spaces.MultiDiscrete(each_step(counts), start=each_step(np.array(space.start))), None


class Chunks(Env):
    """The reward is the chunk's discounted sum. An episode's end is the chunk's too, and its other actions are unused.

    `info` has the plain sum as `chunk_return` and the steps taken as `chunk_steps`, from which episodes are scored.
    """

    takes_groups = True

    def __init__(self, env: BatchedEnv | HostEnv, size: int, gamma: float) -> None:
        own: Any = env.single_action_space
        space, agents = chunk_space(own, env.agents, size)
        limit = env.max_episode_steps and env.max_episode_steps // size
        super().__init__(env.num_envs, env.device, env.single_observation_space, space, limit, agents)
        self.env, self.action_chunk, self.gamma = env, size, gamma
        for name in ("capturable", "observation_parts", "agents_talk", "least_bytes_each", "max_failures"):
            setattr(self, name, getattr(env, name))
        self.source_file, self.critics_see_state = env.source_file, env.critics_see_state
        self.is_joint = not isinstance(space, spaces.Box) and space.shape == own.shape
        if self.is_joint:
            self.counts = torch.tensor(np.int64(own.nvec if agents else own.n), device=self.device)
            self.start = torch.tensor(np.int64(own.start), device=self.device)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        self.env.evaluating, self.env._next_seeds = self.evaluating, self._next_seeds
        obs, info = self.env.reset(seed=seed, options=options)
        if "action_mask" in info:
            raise EnvError("A mask holds for one step, so an environment with action masks takes no action_chunk.")
        if stagger := self._wants_stagger(options):
            self.env._stagger_in_multiples(self.action_chunk)
        self._statistics.reset(count_first_episodes=not stagger)
        reward = torch.zeros(self.num_envs, *([len(self.agents)] if self.agents else []), device=self.device)
        info |= {"chunk_return": reward, "chunk_steps": torch.zeros(self.num_envs, device=self.device).long()}
        for name, value in self.env._unlisted.items():
            self._unlisted.setdefault(name, torch.empty_like(value, device=self.device)).copy_(value)
        self._note_info(info)
        return obs, info

    def actions_in(self, chunk: Tensor) -> list[Tensor]:
        """A joint choice's first action is its leading digit."""
        if self.is_joint:
            powers = reversed(range(self.action_chunk))
            return [chunk // self.counts**power % self.counts + self.start for power in powers]
        return list(chunk.unflatten(-1, (-1, self.action_chunk)).unbind(-1) if self.agents else chunk.unbind(1))

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        result: dict[str, Tensor] = {}
        ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        for number, each in enumerate(self.actions_in(action)):
            obs, reward, terminated, truncated, new = self.env._step_unless(each.contiguous(), ended)
            new = new | {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
            new |= {"chunk_return": reward, "chunk_steps": torch.full_like(ended, number + 1, dtype=torch.int64)}
            if number:
                weights = {name: self.gamma**number for name in ("reward", *SUMMED) if name in new}
                new |= {name: result[name] + w * new[name] for name, w in (weights | {"chunk_return": 1}).items()}
                new = {name: where_rows(ended, result[name], x) for name, x in new.items()}
            result, ended = new, new["terminated"] | new["truncated"]
        for name, value in self._unlisted.items():
            value.copy_(result.pop(name))
        if "restarted" in result:
            self._statistics.counted.logical_and_(~result["restarted"][:, None])
        self._statistics.record_scores(ended, self._scores_in(result))
        self._statistics.record(result["chunk_return"], ended, result["chunk_steps"])
        return as_step(result)

    def render(self) -> np.ndarray:
        return self.env.render()

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return self.env._each(verb, name, *given)

    def _end_next_step(self, row: int) -> None:
        self.env._end_next_step(row)

    def close(self) -> None:
        self.env.close()


class SavedChunks(Chunks):
    env: BatchedEnv

    def state_dict(self) -> dict[str, Tensor]:
        return self.env.state_dict() | self._statistics.state_dict("chunks")

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        self.env.load_state_dict({name: x for name, x in saved.items() if not name.startswith("chunks.")})
        self._statistics.load_state_dict(saved, "chunks")
