"""Gymnasium's environments with Text spaces."""

import math
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ..adapters.gymnasium import reset_of
from ..adapters.host.copies import STEP, one_number, unpack
from ..errors import EnvError, close_all
from ..interface.reading import SUCCESS_NAMES
from ..interface.spaces.parts import leaves
from .env import TextEnv, Turn

USUAL_LIMIT = 32
ADMISSIBLE_NAMES = ("admissible_actions", "admissible_commands")


def require_text(env: Any, env_id: str) -> None:
    if not isinstance(env, gymnasium.Env) or not isinstance(env.action_space, spaces.Text):
        raise EnvError(f"{env_id} is no Gymnasium environment whose actions are Text: use ppo_gpu or its like.")
    for path, space in leaves(env.observation_space):
        is_picture = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)
        if not (is_picture or isinstance(space, spaces.Text)):
            place = f"has {'/'.join(map(str, path))} in its observations, which is" if path else "observes"
            raise EnvError(f"{env_id} {place} {space}. A language model takes Text, and uint8 (height, width, 3).")


class GymnasiumText(TextEnv):
    def __init__(self, copies: Sequence[Any], max_episode_steps: int | None, concurrency: int = 0) -> None:
        own = getattr(copies[0].spec, "max_episode_steps", None) or getattr(copies[0], "_max_episode_steps", None)
        super().__init__(len(copies), max_episode_steps or own or USUAL_LIMIT)
        if len({id(copy.unwrapped) for copy in copies}) < len(copies):
            raise EnvError("The factory gave the same simulator twice: make a new one in each call.")
        self.threads = ThreadPoolExecutor(concurrency) if concurrency else None
        self.copies, self.paths = copies, [path for path, _ in leaves(copies[0].observation_space)]

    def _begin(self, seeds: Sequence[int]) -> list[Turn]:
        turns = []
        for copy, seed in zip(self.copies, seeds, strict=False):
            random.seed(seed)  # many simulators draw from these
            np.random.seed(seed % 2**32)
            turns.append(self._turn(*reset_of(copy, seed, "observation, info")))
        return turns

    def _act(self, actions: Mapping[int, str]) -> list[Turn]:
        def step(row: int) -> Any:
            return unpack(self.copies[row].step(actions[row]), "step", STEP)

        steps = self.threads.map(step, actions) if self.threads else map(step, actions)
        return [
            self._turn(obs, info, reward=one_number(reward), terminated=bool(terminated), truncated=bool(truncated))
            for obs, reward, terminated, truncated, info in steps
        ]

    def _turn(self, obs: Any, info: Mapping[str, Any], **outcome: Any) -> Turn:
        """Several texts each get a line, under their name."""
        texts, images = {}, []
        for path in self.paths:
            value = obs
            for key in path:
                value = value[key]
            if isinstance(value, str):
                texts["/".join(map(str, path))] = value
            elif isinstance(value, np.ndarray) and value.dtype == np.uint8:
                images.append(value.copy())
            else:
                raise EnvError(f"An observation must hold what its space declares, text or uint8, not {value!r:.80}.")
        text = "\n".join(f"{name}: {each}" if len(texts) > 1 else each for name, each in texts.items())
        listed = next((info[name] for name in ADMISSIBLE_NAMES if info.get(name) is not None), ())
        if isinstance(listed, str) or not all(isinstance(action, str) for action in listed):
            raise EnvError(f"admissible_actions must be a list of texts, not {listed!r:.80}.")
        success = next((float(info[name]) for name in SUCCESS_NAMES if info.get(name) is not None), math.nan)
        return Turn(text, tuple(images), tuple(dict.fromkeys(listed)), success=success, **outcome)

    def close(self) -> None:
        if self.threads:
            self.threads.shutdown(wait=False, cancel_futures=True)
        close_all(self.copies)
