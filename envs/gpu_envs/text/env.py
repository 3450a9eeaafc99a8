"""The interface of text environments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import EnvError, require_count


@dataclass(frozen=True)
class Turn:
    """What the agent sees after a reset or a step, and what led to it."""

    text: str
    images: tuple[np.ndarray, ...] = field(default=(), compare=False)
    """RGB bytes, each [height, width, 3]."""
    admissible: tuple[str, ...] = ()
    """The actions that make sense now, if the environment lists them."""
    action: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    success: float = math.nan

    @property
    def done(self) -> bool:
        """Whether the episode has ended."""
        return self.terminated or self.truncated

    @property
    def state(self) -> tuple[Any, ...]:
        """Equal for turns that look the same."""
        return self.text, *(image.tobytes() for image in self.images)


class TextEnv(ABC):
    """Plays one episode in each copy. An episode is its list of turns, and only `reset` begins new ones."""

    def __init__(self, num_envs: int, max_episode_steps: int) -> None:
        require_count("num_envs", num_envs)
        require_count("max_episode_steps", max_episode_steps)
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.kwargs: dict[str, Any] = {}
        self.source_file: str | None = None
        self.episodes: list[list[Turn]] = []

    @abstractmethod
    def _begin(self, seeds: Sequence[int]) -> list[Turn]: ...

    @abstractmethod
    def _act(self, actions: Mapping[int, str]) -> list[Turn]:
        """For those copies, in that order."""

    @abstractmethod
    def close(self) -> None:
        """Release the simulators, or the browser."""

    def reset(self, seeds: Sequence[int]) -> list[list[Turn]]:
        """An episode for each seed, of which there are `num_envs` at most. Equal seeds give the same task."""
        if not 0 < len(seeds) <= self.num_envs:
            raise EnvError(f"reset() takes from 1 to {self.num_envs} seeds, not {len(seeds)}.")
        turns, states = self._begin(seeds), dict[int, Any]()
        if any(states.setdefault(seed, turn.text) != turn.text for seed, turn in zip(seeds, turns, strict=True)):
            raise EnvError("One seed gave different first observations, so no group can share a task: use the seed.")
        self.episodes = [[turn] for turn in turns]
        return self.episodes

    def solutions(self) -> list[Sequence[Any]]:
        """For each episode of the last reset, the replies that solve it. None are known by default."""
        return [() for _ in self.episodes]

    @property
    def playing(self) -> list[list[Turn]]:
        """The episodes that have not ended."""
        return [episode for episode in self.episodes if not episode[-1].done]

    def step(self, actions: Sequence[str]) -> None:
        """One action for each episode that is `playing`, which gains a turn."""
        rows = [row for row, episode in enumerate(self.episodes) if not episode[-1].done]
        if len(actions) != len(rows) or not all(isinstance(action, str) for action in actions):
            raise EnvError(f"step() takes a text for each of the {len(rows)} episodes that are playing.")
        for row, action, turn in zip(rows, actions, self._act(dict(zip(rows, actions, strict=True))), strict=True):
            if not math.isfinite(turn.reward):
                raise EnvError(f"The reward for {action!r} is {turn.reward}.")
            at_limit = len(self.episodes[row]) >= self.max_episode_steps
            self.episodes[row].append(replace(turn, action=action, truncated=turn.truncated or at_limit))

    # What a run asks of any environment. Every rollout starts from its own seeds, so there is nothing to save.
    def interface(self) -> dict[str, Any]:
        return {"text": True, "agents": None, "action_space": None, "max_episode_steps": self.max_episode_steps}

    def outline(self) -> dict[str, str]:
        return {"observations": "text", "actions": "text"}

    def pop_episode_statistics_by_group(self, groups: int) -> list[dict[str, float]]:
        return [{}]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.episodes = []
