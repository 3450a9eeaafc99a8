"""The base class of environments written in torch."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import EnvError
from ..randomness import separate_randomness
from .env import Env, Start, Step

State = dict[str, Tensor]


def in_words(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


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

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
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
            with separate_randomness():
                self.reset()
        own = self.state_dict()
        shapes = [{name: tuple(value.shape) for name, value in tensors.items()} for tensors in (saved, own)]
        if shapes[0] != shapes[1]:
            raise EnvError(f"The saved state has shapes {shapes[0]}, but this environment's has {shapes[1]}.")
        for name, value in own.items():
            value.copy_(saved[name])
