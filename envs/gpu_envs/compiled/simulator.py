"""The class that a user derives from, and what a kernel does with one copy of it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

FAILED, IDLE, STEP, RESET, LOOK = range(-1, 4)
FILLERS = ("observe", "action_mask", "alive")


class CompiledEnv(ABC):
    """One copy of a simulator, in plain Python. `make` compiles it with Numba, and steps all copies in one kernel.

    The constructor is ordinary Python, and sets the spaces. Attributes that the other methods change are each copy's
    state, and are numbers or NumPy arrays of a fixed shape. All others are constants.
    """

    observation_space: spaces.Box
    """Of one agent."""
    action_space: spaces.Space[Any]
    """Of one agent: a Box or a Discrete, or for a single agent a MultiDiscrete."""
    max_episode_steps: int | None = None
    """The time limit."""
    agents: Sequence[str] = ()
    """Names, if there are several. `hunter_0` and `hunter_1` are a team. Arrays then have a first axis of agents."""
    scores: Sequence[str] = ()
    """Attributes whose values at an episode's end are reported, such as `success`."""
    settable: Sequence[str] = ()
    """Constants that `set_attr` may change."""

    @functools.cached_property
    def np_random(self) -> np.random.Generator:
        """In compiled methods, this and every other generator draw from the copy's own stream, which the run seeds."""
        return np.random.default_rng(0)

    @abstractmethod
    def reset(self) -> None:
        """Set the state at the start of an episode."""

    @abstractmethod
    def step(self, action: Any) -> tuple[Any, bool]:
        """Change the state. Returns the reward, which may be one for all agents, and whether the task has ended."""

    @abstractmethod
    def observe(self, obs: np.ndarray) -> None:
        """Fill in `obs`, which starts as zeros."""

    def action_mask(self, allowed: np.ndarray) -> None:  # noqa: B027
        """Optional: set the choices that are not allowed to False."""

    def alive(self, alive: np.ndarray) -> None:  # noqa: B027
        """Optional: set the agents that are out to False."""


def overrides(simulator: CompiledEnv, name: str) -> bool:
    return getattr(type(simulator), name) is not getattr(CompiledEnv, name)


def work(self: Any) -> None:
    """It is rewritten as the user's methods are. The attributes with a prefix are the copy's input and output."""
    if self._gpu_task == STEP:
        self._gpu_reward, terminated = self.step(self._gpu_action)
        self._gpu_terminated = bool(terminated)
    elif self._gpu_task == RESET:
        self.reset()
    self._gpu_obs[:] = 0
    self.observe(self._gpu_obs)
    if self._gpu_has_action_mask:
        self._gpu_action_mask[:] = True
        self.action_mask(self._gpu_action_mask)
    if self._gpu_has_alive:
        self._gpu_alive[:] = True
        self.alive(self._gpu_alive)
