"""The tensor side of every adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...errors import EnvError, close_all
from ...interface import Agents, Env, Goals, OwnSpaces, Part, Start, Step
from ...interface.env import NOT_RESET, as_step
from ...interface.on_host import on_host
from ...interface.reading import UNLISTED_SUCCESS
from ...interface.spaces.parts import Space
from ...randomness import any_seeds, draw_seeds, seed_globals
from ..isolation.context import Context
from .upload import upload

Arrays = dict[str, np.ndarray]
WITH_FINAL_TWIN = ("obs", "state", "alive", "action_mask", "player")
NEVER = np.iinfo(np.int64).max
ONE = np.ones((), np.int64)  # NumPy would convert a plain 1 in every step


@dataclass(frozen=True)
class Description:
    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    """The simulator's own time limit, where it tells it."""
    agents: Agents | None = None
    can_cut: bool = True
    """Whether one episode can be ended from outside while the others go on."""
    observation_parts: tuple[Part, ...] = ()
    action_parts: tuple[Part, ...] = ()
    own_spaces: tuple[OwnSpaces, ...] = ()
    can_wait: bool = False
    """Whether `step` has a third argument, `waiting`, which marks the simulators that take no step."""
    players: tuple[str, ...] = ()

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return (len(sides),) if (sides := self.agents or self.players) else ()


class Simulators(ABC):
    """A group of simulators. Every array that it returns is new, and has one row for each of them."""

    description: Description
    goals: Goals | None = None
    context: AbstractContextManager[None] = nullcontext()
    """To be entered around every call. It is a `Context` if they run another author's Python in this process."""

    @abstractmethod
    def reset(self, seeds: Sequence[int] | None) -> Arrays:
        """What the agents see: `obs`, and perhaps `state`, `alive` and `action_mask`."""

    @abstractmethod
    def step(self, actions: np.ndarray, cut: np.ndarray) -> Arrays:
        """`reward`, `terminated`, `truncated`, what is seen after any reset, and its `final_` twins from before.

        Episodes marked in `cut` are truncated by this step.
        """

    @abstractmethod
    def close(self) -> None: ...

    def try_out(self) -> None:  # noqa: B027 (most have nothing to find out)
        """Play a little, to learn how they must be read and run. The first reset does it if nobody has."""

    def each(self, verb: str, name: str, *given: Any) -> list[Any]:
        """As `attributes.apply` on every simulator."""
        raise EnvError("This kind of simulator has no set_attr() or call(): its arguments are fixed when it is made.")

    def originals(self) -> list[Any]:
        raise EnvError("This needs a plain Gymnasium or PettingZoo environment, without worker processes.")


class HostEnv(Env):
    """Outside simulators as one batched environment. `time_limit` is imposed on top of any that they have."""

    takes_groups = True
    is_closed = False

    def __init__(
        self,
        simulators: Simulators,
        num_envs: int,
        device: torch.device | str,
        time_limit: int | None = None,
        masks: bool = True,
    ) -> None:
        self.simulators, about = simulators, simulators.description
        if time_limit and not about.can_cut:
            raise EnvError("This vector environment resets itself, so it must apply max_episode_steps itself too.")
        limit = min(filter(None, (time_limit, about.max_episode_steps)), default=None)
        super().__init__(
            num_envs, device, about.observation_space, about.action_space, limit, about.agents, about.players
        )
        self.goals, self._time_limit = simulators.goals, time_limit or NEVER
        self.observation_parts, self.action_parts = about.observation_parts, about.action_parts
        self.own_spaces = about.own_spaces
        self._left_out = (UNLISTED_SUCCESS, *(() if masks else ("action_mask", "final_action_mask")))
        self._steps_left: np.ndarray | None = None
        self._random, self._on_cpu = np.random.default_rng(), self.device.type == "cpu"
        self._success: np.ndarray | None = None  # most simulators give one array of NaN in every step
        self._start: tuple[Sequence[int] | None, np.ndarray] | None = None  # the last reset's seeds and observations

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger, group_size = self._wants_stagger(options), self._group_size(options)
        if seed is not None:
            seed_globals(seed)
            self._random = np.random.default_rng(seed)
        seeds = draw_seeds(self._random, self.num_envs, group_size) if seed is not None or group_size > 1 else None
        obs, info = self.begin(self._next_seeds or seeds, stagger)
        if group_size > 1 and not torch.equal(obs, obs[::group_size].repeat_interleave(group_size, dim=0)):
            raise EnvError("One seed gave different first observations, so no group can share a task: use the seed.")
        return obs, info

    def begin(self, seeds: Sequence[int] | None, stagger: bool) -> Start:
        """A reset, with each simulator's own seed."""
        stagger = stagger and self.simulators.description.can_cut
        self._steps_left = np.full(self.num_envs, self._time_limit)
        if stagger:
            self._steps_left = 1 + self._random.integers(self.max_episode_steps or 1, size=self.num_envs)
        self._statistics.reset(count_first_episodes=not stagger)
        if isinstance(context := self.simulators.context, Context):
            if seeds is None and self._start is None:  # or it would go on from the fixed seeds of a trial
                seeds = any_seeds(self.num_envs)
            if seeds:
                context.seed(seeds[0])
        with context:
            arrays = self.simulators.reset(seeds)
        self._start = seeds, arrays["obs"]
        # A script keeps these, and writes to them. So each has memory of its own.
        seen = {name: value.clone() for name, value in self._tensors(arrays).items()}
        info = seen | {f"final_{name}": value.clone() for name, value in seen.items() if name in WITH_FINAL_TWIN}
        obs = info.pop("obs")
        self._note_info(info)
        return obs, info

    def move_to(self, simulators: Simulators) -> None:
        """Before any step: go on with others of the same kind. If they start otherwise, that episode is dropped."""
        with self.simulators.context:
            close_all([self.simulators])
        self.simulators = simulators
        if self._start and self._steps_left is not None:
            seeds, obs = self._start
            if not np.array_equal(simulators.reset(seeds)["obs"], obs):
                self._steps_left[:] = 1
                self._statistics.counted.fill_(False)

    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        obs, reward, terminated, truncated, info = as_step(self._simulate(action))
        if "restarted" in info:  # like one cut short by staggering, a lost episode would bias the mean
            self._statistics.counted.logical_and_(~info["restarted"][:, None])
        self._statistics.record(reward, terminated | truncated)
        return obs, reward, terminated, truncated, info

    def _step_unless(self, action: Tensor, waiting: Tensor) -> Step:
        """The rows that are `waiting` stay as they are, and their results mean nothing. No statistics are kept."""
        return as_step(self._simulate_unless(action, waiting))

    @on_host
    def _simulate_unless(self, action: Tensor, waiting: Tensor) -> dict[str, Tensor]:
        if self._steps_left is None:
            raise EnvError(NOT_RESET)
        moving, step = ~waiting.cpu().numpy(), cast(Any, self.simulators.step)
        self._steps_left -= moving
        actions = action.numpy(force=True)
        with self.simulators.context:
            arrays = step(actions, self._steps_left == 0, ~moving)
        self._steps_left[(arrays["terminated"] | arrays["truncated"]) & moving] = self._time_limit
        return upload({name: x for name, x in arrays.items() if name not in self._left_out[1:]}, self.device)

    def _stagger_in_multiples(self, steps: int) -> None:
        assert self._steps_left is not None
        self._steps_left += -self._steps_left % steps

    @on_host
    def _simulate(self, action: Tensor) -> dict[str, Tensor]:
        if self._steps_left is None:
            raise EnvError(NOT_RESET)
        self._steps_left -= ONE
        actions = action.numpy(force=action.requires_grad or not action.is_cpu)
        with self.simulators.context:
            arrays = self.simulators.step(actions, np.logical_not(self._steps_left))
        info, terminated, truncated = self._tensors(arrays), arrays["terminated"], arrays["truncated"]
        if 1 in terminated.tobytes() or 1 in truncated.tobytes():  # several times faster than any()
            self._steps_left[ended := terminated | truncated] = self._time_limit
            if not all(np.isnan(arrays[name][ended]).all() for name in self._statistics.score_names):
                scores = {name: value.to(self.device) for name, value in self._scores_in(info).items()}
                self._statistics.record_scores(info["terminated"] | info["truncated"], scores)
        return info

    def render(self) -> np.ndarray:
        with self.simulators.context:
            try:
                frame = (original := self.simulators.originals()[0]).render()
            except NotImplementedError:
                raise EnvError("The simulator has no render(), so it cannot be drawn.") from None
        self.render_fps = getattr(original, "metadata", {}).get("render_fps") or self.render_fps
        if not isinstance(frame, np.ndarray):
            raise EnvError("The simulator drew no image: it needs render_mode=rgb_array.")
        return frame

    def close(self) -> None:
        self.is_closed = True
        with self.simulators.context:
            self.simulators.close()

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        with self.simulators.context:
            return self.simulators.each(verb, name, *given)

    def _end_next_step(self, row: int) -> None:
        if self._steps_left is not None and self.simulators.description.can_cut:
            self._steps_left[row] = 1

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        if (success := arrays.get(UNLISTED_SUCCESS)) is not self._success and success is not None:
            self._success, self._unlisted = success, {UNLISTED_SUCCESS: torch.from_numpy(success)}
        left_out = self._left_out
        if self._on_cpu:
            return {name: torch.from_numpy(array) for name, array in arrays.items() if name not in left_out}
        return upload({name: array for name, array in arrays.items() if name not in left_out}, self.device)
