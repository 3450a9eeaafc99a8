"""Gymnasium's environments, one copy at a time."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from .. import sources
from ..errors import EnvError
from ..interface.reading import USUAL, Reading
from ..interface.spaces.action_layout import ActionLayout
from .factory import SET_BY_MAKE, Factory, keywords, parameters_of
from .host.copies import OLD_INTERFACE, STEP, Outcome, one_number, unpack
from .host.env import Arrays, Description
from .host.goals import judge_of
from .host.reader import Reader
from .host.wrapper_stack import time_limit_of

MASK_METHOD = "action_masks"


def gymnasium_factory(env_id: str, name: str) -> Factory:
    module, _, name = name.rpartition(":")
    if module:
        sources.import_module(module)
    try:
        spec = gymnasium.spec(name)
        creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
    except (gymnasium.error.Error, ImportError) as error:
        raise EnvError(f"Gymnasium cannot make {name}: {error}") from None
    parameters = {key: p for key, p in parameters_of(creator).items() if key not in SET_BY_MAKE}
    parameters |= keywords({**spec.kwargs, "max_episode_steps": spec.max_episode_steps})
    file = getattr(sys.modules.get(getattr(creator, "__module__", "")), "__file__", None) if module else None
    spec = replace(spec, order_enforce=False)  # the adapter sees to that, and a wrapper costs every step
    return Factory(env_id, partial(gymnasium.make, spec, disable_env_checker=True), parameters, file)


def reset_of(env: Any, seed: int | None, names: str) -> Any:
    try:
        return unpack(env.reset(seed=seed), "reset", names)
    except TypeError as error:
        if not re.search("reset.. got an unexpected keyword argument 'seed'", str(error)):
            raise
    remedy = "Add that argument, as PettingZoo 1.24 has it." if "infos" in names else OLD_INTERFACE
    raise EnvError(f"The simulator's reset() takes no seed. {remedy}")


def mask_method(env: Any) -> Callable[[], Any] | None:
    """`action_masks()`, as Stable-Baselines3's MaskablePPO has it, from the outermost wrapper that has one."""
    if not env.has_wrapper_attr(MASK_METHOD):
        return None
    method = env.get_wrapper_attr(MASK_METHOD)
    return method if callable(method) else partial(env.get_wrapper_attr, MASK_METHOD)


class GymnasiumCopy:
    def __init__(self, env: Any, reading: Reading = USUAL, like: "GymnasiumCopy | None" = None) -> None:
        """With `like`, it is read as that copy is."""
        self.reader: Reader = (
            like.reader if like else Reader(env.observation_space, ActionLayout(env.action_space), reading)
        )
        self.env, self.readers = env, [self.reader]
        self.method = mask_method(env) if self.reader.reading.action_masks else None
        self.infos: Sequence[Any] = ()
        self.takes_int = isinstance(env.action_space, gymnasium.spaces.Discrete) and self.reader.actions.unchanged
        self.description: Description = like.description if like else self.reader.describe(time_limit_of(env))
        self.judge = None if like else judge_of(env, self.reader.observations.parts)

    def reset(self, seed: int | None) -> Arrays:
        obs, info = reset_of(self.env, seed, "observation, info")
        return self.reader.one(obs, info, False, self.method)

    def step(self, action: np.ndarray) -> Outcome:
        result = self.env.step(int(action) if self.takes_int else self.reader.actions.one(action))
        is_usual = type(result) is tuple and len(result) == 5
        obs, reward, terminated, truncated, info = result if is_usual else unpack(result, "step", STEP)
        self.infos, terminated, truncated = (info,) if info else (), bool(terminated), bool(truncated)
        # Nothing acts after the task's end, where the method may fail.
        seen = self.reader.one(obs, info, terminated or truncated, None if terminated else self.method)
        return seen, seen, one_number(reward), terminated, truncated
