"""The interface of text environments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ..errors import EnvError, require_count
from .chat import Action, Message, as_message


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
    messages: tuple[Message, ...] = ()
    """What a chat shows of it, if that is not the user saying `text`: a file's prompt, or tools' results."""
    calls: tuple[Any, ...] = ()
    """The action's `tool_calls`."""
    system: str = ""
    tools: tuple[Any, ...] = ()
    """The first turn has the episode's system prompt, and the JSON schemas of its tools."""
    scores: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The last turn has the episode's further figures, such as each of several rewards."""

    @classmethod
    def showing(cls, messages: Sequence[Message], **fields: Any) -> Self:
        return cls("\n".join(each["content"] for each in messages), messages=tuple(messages), **fields)

    def shown(self) -> list[Message]:
        """As chat messages."""
        if self.messages or (self.done and not (self.text or self.images)):
            return list(self.messages)
        return [{"role": "user", "content": self.text} | ({"images": self.images} if self.images else {})]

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

    task_count: int | None = None
    """If it is set, that many seeds in a row give each task once."""
    held_out_count = 100
    """The episodes of an evaluation, unless a number is given."""
    reply_tokens = 32
    """Enough for a usual reply."""
    takes_calls, system_prompt = False, ""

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
    def _act(self, actions: Mapping[int, Any]) -> list[Turn]:
        """For those copies, in that order."""

    @abstractmethod
    def close(self) -> None:
        """Release the simulators, or the browser."""

    def draw_tasks(self, seed: int, rollout: int, count: int) -> list[int]:
        """The seeds of that rollout's tasks, for a run with that seed."""
        return np.random.default_rng([seed, rollout]).integers(2**31 - 1, size=1 + count)[1:].tolist()

    def reset(self, seeds: Sequence[int]) -> list[list[Turn]]:
        """An episode for each seed, of which there are `num_envs` at most. Equal seeds give the same task."""
        if not 0 < len(seeds) <= self.num_envs:
            raise EnvError(f"reset() takes from 1 to {self.num_envs} seeds, not {len(seeds)}.")
        turns, states = self._begin(seeds), dict[int, Any]()
        if any(states.setdefault(seed, turn.text) != turn.text for seed, turn in zip(seeds, turns, strict=True)):
            raise EnvError("One seed gave different first observations, so no group can share a task: use the seed.")
        self.episodes = [[replace(turn, system=self.system_prompt)] for turn in turns]
        return self.episodes

    def solutions(self) -> list[Sequence[Action]]:
        """For each episode of the last reset, the replies that solve it. None are known by default."""
        return [() for _ in self.episodes]

    def solving(self) -> list[Action]:
        """For each episode that is `playing`, the next action of its task's solution."""
        actions = []
        for episode, solution in zip(self.episodes, self.solutions(), strict=True):
            if not episode[-1].done and len(episode) > len(solution):
                cause = "ends before its episode does" if solution else "is missing"
                raise EnvError(
                    f"A warm start needs each task's solution, and this one's {cause}: {episode[0].text[-200:]}"
                )
            actions += [] if episode[-1].done else [solution[len(episode) - 1]]
        return actions

    @property
    def playing(self) -> list[list[Turn]]:
        """The episodes that have not ended."""
        return [episode for episode in self.episodes if not episode[-1].done]

    def step(self, actions: Sequence[Action]) -> None:
        """One action for each episode that is `playing`, which gains a turn."""
        rows = [row for row, episode in enumerate(self.episodes) if not episode[-1].done]
        kinds = (str, dict) if self.takes_calls else str
        if len(actions) != len(rows) or not all(isinstance(action, kinds) for action in actions):
            raise EnvError(f"step() takes a text for each of the {len(rows)} episodes that are playing.")
        for row, action, turn in zip(rows, actions, self._act(dict(zip(rows, actions, strict=True))), strict=True):
            if not math.isfinite(turn.reward):
                raise EnvError(f"The reward for {action!r} is {turn.reward}.")
            at_limit = len(self.episodes[row]) >= self.max_episode_steps
            said = as_message(action)
            led_to_it = {"action": said["content"], "calls": tuple(said.get("tool_calls", ()))}
            self.episodes[row].append(replace(turn, **led_to_it, truncated=turn.truncated or at_limit))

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
