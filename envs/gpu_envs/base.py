"""The interface of every environment, and the base class of those written in torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from .errors import EnvError, require_count
from .interface import outline_actions, pack_space
from .statistics import EpisodeStatistics

State = dict[str, Tensor]
Step = tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]


def in_words(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


@dataclass(frozen=True)
class Agents:
    """Who is on the agent axis. Observations and actions are padded with zeros past each agent's real size."""

    names: tuple[str, ...]
    teams: tuple[str, ...]
    obs_sizes: tuple[int, ...]
    action_sizes: tuple[int, ...]
    """Entries of a continuous action, or choices of a discrete one."""

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Goals:
    """Where a flat observation holds the goal that it has achieved and the one desired, for hindsight replay."""

    achieved: slice
    desired: slice
    judge: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """From batches of achieved and desired goals, the reward and `terminated` of the steps that led there."""


class Env(ABC):
    """Gymnasium's vector interface with tensors. An episode that ends is reset in the same step."""

    capturable = False
    """Whether `step` is pure tensor code that can be compiled and replayed as a CUDA graph."""
    goals: Goals | None = None
    """Set by a task whose reward depends only on a goal in its observations."""
    takes_groups = False
    """Whether `reset` has the option `group_size`."""
    evaluating = False
    """True in evaluations and videos, where an environment leaves out what only helps training."""
    render_fps = 30
    """The frames a second at which `render`'s pictures play."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        max_episode_steps: int | None = None,
        agents: Agents | None = None,
    ) -> None:
        require_count("num_envs", num_envs)
        if max_episode_steps is not None:
            require_count("max_episode_steps", max_episode_steps)
        self.num_envs = num_envs
        self.device = torch.device(device)
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.max_episode_steps = max_episode_steps
        self.agents = agents
        self.kwargs: dict[str, Any] = {}
        """The full arguments, defaults included. `make` fills this in."""
        self.source_file: str | None = None
        """The file of a user's simulator, which `make` fills in, or else of its data. A run records its hash."""
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        """The shape of one environment's row of each entry of `info`. `reset` fills this in."""
        self._statistics = EpisodeStatistics(num_envs, agents.teams if agents else None, self.device)
        self._action_shape = (num_envs, *(action_space.shape or ()))

    @abstractmethod
    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Start new episodes everywhere.

        The option `stagger` gives each first episode a random time limit. `training_rewards` asks for those entries
        of `info`, from an environment that has them. With `group_size`, each run of that many environments starts
        from the same task.
        """

    @abstractmethod
    def step(self, action: Tensor) -> Step:
        """Returns observation, reward, terminated, truncated, info. `info["final_obs"]` is from before any reset."""

    def render(self) -> np.ndarray:
        """A picture of the first environment: RGB bytes, [height, width, 3]."""
        raise EnvError(f"{type(self).__name__} cannot be drawn: give it a render() that returns an RGB array.")

    def close(self) -> None:  # noqa: B027 (tensors need no closing)
        """Release what an outside simulator holds."""

    def pop_episode_statistics(self) -> dict[str, float]:
        """Mean return and length of the episodes that ended since the last call. It reads from the device."""
        return self.pop_episode_statistics_by_group(1)[0]

    def pop_episode_statistics_by_group(self, groups: int) -> list[dict[str, float]]:
        """The same for each of that many equal stretches of the environments."""
        return self._statistics.pop(groups)

    def count_finished_episodes(self) -> int:
        """How many episodes the next of those calls will cover."""
        return int(self._statistics.finished[:, -1].sum())

    def interface(self) -> dict[str, Any]:
        """The spaces and agents as plain data, for a checkpoint."""
        return {
            "observation_space": pack_space(self.single_observation_space),
            "action_space": pack_space(self.single_action_space),
            "max_episode_steps": self.max_episode_steps,
            "info_shapes": self.info_shapes,
            "agents": asdict(self.agents) if self.agents else None,
        }

    def outline(self) -> dict[str, str]:
        """What another environment must share with this one for a policy to fit both."""
        sizes = self.agents.action_sizes if self.agents else None
        actions = outline_actions(self.single_action_space, sizes)
        return {"observations": f"shape {self.single_observation_space.shape}", "actions": actions}

    def _end_next_step(self, row: int) -> None:  # noqa: B027
        """For the checker: truncate one environment's episode, where that can be done."""

    def _note_info(self, info: Mapping[str, Tensor]) -> None:
        self.info_shapes = {name: tuple(value.shape[1:]) for name, value in info.items()}

    def _check_action(self, action: Tensor, rows: int | None = None) -> None:
        shape = self._action_shape if rows is None else (rows, *self._action_shape[1:])
        if tuple(action.shape) != shape:
            raise EnvError(f"Actions must have shape {shape}, not {tuple(action.shape)}.")
        if action.is_floating_point() and not isinstance(self.single_action_space, spaces.Box):
            raise EnvError(f"Actions for {self.single_action_space} must be integers, not {action.dtype}.")

    def _wants_stagger(self, options: Mapping[str, Any] | None) -> bool:
        known = ["stagger", "training_rewards", *["group_size"] * self.takes_groups]
        if unknown := set(options or {}) - set(known):
            raise EnvError(f"The reset options are {', '.join(map(repr, known))}, not {sorted(unknown)}.")
        return bool(options and options.get("stagger")) and self.max_episode_steps is not None

    def _group_size(self, options: Mapping[str, Any] | None) -> int:
        require_count("group_size", size := (options or {}).get("group_size", 1))
        if self.num_envs % size:
            raise EnvError(f"{self.num_envs} environments do not split into groups of {size}.")
        return size


class BatchedEnv(Env):
    """Write `initial_state`, `transition` and `observe` as pure functions of all environments at once.

    This class owns the state, the time limit, resets and episode statistics. A state is a dict of tensors whose
    first axis is the environments.
    """

    capturable = takes_groups = True
    _state: State | None = None

    @abstractmethod
    def initial_state(self) -> State:
        """A fresh state for every environment, drawn from torch's default generator."""

    @abstractmethod
    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """The next state, the reward ([envs] or [envs, agents]) and `terminated` ([envs], bool)."""

    @abstractmethod
    def observe(self, state: State) -> Tensor:
        """The observation of every environment."""

    def info(self, state: State) -> dict[str, Tensor]:
        """Optional entries of `info`: `state`, `alive`, `action_mask`. Each also gets its `final_` twin."""
        return {}

    def training_rewards(self, state: State) -> dict[str, Tensor]:
        """Optional entries of `info`, each [envs, agents], for reaching this state. They count in no score.

        `difference_reward` is what the team would lose without each agent. `shaped_reward` is whatever trains best.
        """
        return {}

    def scores(self, state: State) -> dict[str, Tensor]:
        """Optional figures of an episode that ends in this state, each [envs], such as `success`.

        They appear in `info` as `score_success`, and evaluation reports their means.
        """
        return {}

    def state_from(self, original: Any) -> dict[str, Any]:
        """Optional, for `gatherrl check-env --against`: one row of the state, read from the original simulator."""
        raise NotImplementedError

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        stagger, size = self._wants_stagger(options), self._group_size(options)
        if seed is not None:
            torch.manual_seed(seed)
        state = self.initial_state()
        if self._state is None:
            for name, value in state.items():
                if not isinstance(value, Tensor) or value.shape[:1] != (self.num_envs,):
                    raise EnvError(
                        f"initial_state() must give tensors with a row for each of the {self.num_envs} environments, "
                        f"but state[{name!r}] is {in_words(value)}. Keep constants on self."
                    )
            # Later resets write into these tensors, which a captured graph may hold.
            self._state = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
            self._elapsed = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        state = {name: value[::size].repeat_interleave(size, dim=0) for name, value in state.items()}
        for name, value in state.items():
            self._state[name].copy_(value)
        self._elapsed.zero_()
        if stagger:
            self._elapsed.random_(self.max_episode_steps or 1)
        self._statistics.reset(count_first_episodes=not stagger)
        self._with_training_rewards = bool(options and options.get("training_rewards"))
        obs = self.observe(state).clone()
        info = {name: value.clone() for name, value in {**self._outcome(state), **self.info(state)}.items()}
        self._note_info(info)
        return obs, info

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        # Copies, so that an observation or reward that is a view of its input outlives the writes below.
        state, reward, terminated = self.transition({name: value.clone() for name, value in self.state.items()}, action)
        self._check_transition(state, reward, terminated)
        outcome = self._outcome(state)

        elapsed = self._elapsed + 1
        truncated = elapsed >= self.max_episode_steps if self.max_episode_steps else torch.zeros_like(terminated)
        done = terminated | truncated
        self._statistics.record(reward, done)
        self._elapsed.copy_(elapsed.masked_fill(done, 0))

        # where() rather than a product with the mask: a NaN in a finished episode must not reach the next one.
        state = {
            name: torch.where(done.view(-1, *[1] * (fresh.dim() - 1)), fresh, state[name])
            for name, fresh in self.initial_state().items()
        }
        for name, value in state.items():
            self.state[name].copy_(value)
        return self.observe(state), reward, terminated, truncated, {**outcome, **self.info(state)}

    def _outcome(self, state: State) -> dict[str, Tensor]:
        """The entries of `info` that come from before any reset."""
        info = {f"final_{name}": value for name, value in {"obs": self.observe(state), **self.info(state)}.items()}
        info |= {f"score_{name}": value for name, value in self.scores(state).items()}
        return {**info, **self.training_rewards(state)} if self._with_training_rewards else info

    def _end_next_step(self, row: int) -> None:
        self._elapsed[row] = self.max_episode_steps or 0

    def _check_transition(self, state: State, reward: Tensor, terminated: Tensor) -> None:
        """A wrong shape would broadcast, and a wrong dtype would round, without a word."""
        reward_shape = (self.num_envs, len(self.agents)) if self.agents else (self.num_envs,)
        if not isinstance(reward, Tensor) or reward.shape != reward_shape:
            raise EnvError(f"transition() must return a reward of shape {reward_shape}, not {in_words(reward)}.")
        if not isinstance(terminated, Tensor) or (terminated.shape, terminated.dtype) != ((self.num_envs,), torch.bool):
            raise EnvError(
                f"transition() must give `terminated` as bool of shape {(self.num_envs,)}, not {in_words(terminated)}."
            )
        if state.keys() != self.state.keys():
            raise EnvError(f"transition() must return a state with the keys {list(self.state)}, not {list(state)}.")
        for name, own in self.state.items():
            if state[name].shape != own.shape or state[name].dtype != own.dtype:
                raise EnvError(
                    f"transition() made state[{name!r}] {in_words(state[name])}, "
                    f"but initial_state() makes it {in_words(own)}: the two must agree."
                )

    @property
    def state(self) -> State:
        """The live state. Steps overwrite it in place."""
        if self._state is None:
            raise EnvError("Call reset() before using the environment.")
        return self._state

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that decide what happens next, apart from torch's random state."""
        state = {f"state.{name}": value for name, value in self.state.items()}
        statistics = {f"statistics.{name}": value for name, value in self._statistics.tensors().items()}
        return {**state, **statistics, "elapsed": self._elapsed}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        if self._state is None:
            with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                self.reset()
        own = self.state_dict()
        shapes = [{name: tuple(value.shape) for name, value in tensors.items()} for tensors in (saved, own)]
        if shapes[0] != shapes[1]:
            raise EnvError(f"The saved state has shapes {shapes[0]}, but this environment's has {shapes[1]}.")
        for name, value in own.items():
            value.copy_(saved[name])
