"""The base class of environments written in torch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import EnvError
from ..randomness import separate_randomness
from .attributes import owner_of
from .batched_checks import (
    check_first_state,
    check_next_state,
    check_outcome,
    check_player,
    check_scores,
    refusing_seeds,
)
from .env import NOT_RESET, Agents, Env, OwnSpaces, Start, Step, final_twins, require_same_shapes
from .own_state import KEPT, LOST, OwnState
from .reading import MASK_NAMES, USUAL, Reading, mask_in, score_key
from .spaces.action_layout import WITHOUT_MASKS, batched_layout
from .spaces.parts import Space
from .tensor_reader import TensorObservations, in_words, joined, privileged_in, require_scores, scores_in, where_rows

State = dict[str, Tensor]
SCORES = "statistics.scores"
# What this class and `make` set after the constructor.
SET_LATER = (
    "_state",
    "_elapsed",
    "_with_training_rewards",
    "_own",
    "_differentiates",
    "evaluating",
    "least_bytes_each",
    "max_failures",
    "critics_see_state",
    "agents",
)


class BatchedEnv(Env):
    """Write `initial_state`, `transition` and `observe` as pure functions of all environments at once.

    This class owns the state, the time limit, resets and episode statistics. A state is a dict of tensors whose
    first axis is the environments.
    """

    capturable = takes_groups = True
    unsaved_attributes: tuple[str, ...] = ()
    """Names on `self` that checkpoints leave out. They hold whatever else changes there."""
    _state: State | None = None
    _differentiates = False
    _original_terminates_at_limit = False  # of a port, which truncates there

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        observation_space: Space,
        action_space: Space,
        max_episode_steps: int | None = None,
        agents: Agents | None = None,
        players: Sequence[str] = (),
    ) -> None:
        """With Dict or Tuple spaces, `observe` gives and `transition` gets tensors in that form."""
        self._reading, place = USUAL, torch.device(device)
        self._observations = TensorObservations(observation_space, USUAL, place, len(agents or ()))
        self._actions = layout = batched_layout(action_space, len(agents or ()), place)
        scripts_see = self._observations.space, layout.space if layout else action_space
        super().__init__(num_envs, device, *scripts_see, max_episode_steps, agents, players)
        self.observation_parts = () if agents else self._observations.parts
        self.action_parts = layout.changed_parts if layout and not agents else ()
        self.own_spaces = () if agents else (OwnSpaces(None, observation_space, action_space),)
        self._assigned: dict[str, Tensor] = {}
        self._mask_layout = None
        if layout and isinstance(layout.space, spaces.MultiDiscrete):
            self._mask_layout = [torch.tensor(x, device=place) for x in (layout.mask_columns, layout.all_allowed)]
        is_ours = type(self).__module__.startswith("gpu_envs.")
        self._own = None if is_ours else OwnState(self, {*vars(self), *SET_LATER, *self.unsaved_attributes})

    @abstractmethod
    def initial_state(self) -> State:
        """A fresh state for every environment, drawn from torch's default generator."""

    @abstractmethod
    def transition(self, state: State, action: Any) -> tuple[State, Tensor, Tensor]:
        """The next state, the reward ([envs], or [envs, agents or players]) and `terminated` ([envs], bool)."""

    @abstractmethod
    def observe(self, state: State) -> Any:
        """The observation of every environment."""

    def next_episode(self, state: State) -> State:
        """Optional: the first state after an episode that ends in this one. It may carry on a level."""
        return self.initial_state()

    def info(self, state: State) -> dict[str, Tensor]:
        """Optional entries of `info`: `state`, `alive`, `action_mask`, `player`. Each also gets its `final_` twin."""
        return {}

    def training_rewards(self, state: State) -> dict[str, Tensor]:
        """Optional entries of `info`, each [envs, agents], for reaching this state. They count in no score.

        `difference_reward` is what the team would lose without each agent. `shaped_reward` is whatever trains best.
        """
        return {}

    def scores(self, state: State) -> dict[str, Tensor]:
        """Optional figures of an episode that ends in this state, each [envs], such as `success`.

        They appear in `info` as `score_success`. Training and evaluation report their means, leaving out NaN.
        """
        return {}

    def all_deals(self) -> State:
        """Optional, for a small turn-based game's exploitability: every first state, each as likely as another.

        The other functions must then take any number of rows, and draw nothing.
        """
        raise NotImplementedError

    def state_from(self, original: Any) -> dict[str, Any]:
        """Optional, for `gatherrl check-env --against`: one row of the state, read from the original simulator."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger, size = self._wants_stagger(options), self._group_size(options)
        if seed is not None:
            torch.manual_seed(seed)
        first = self._state is None
        state = self._first_state(self._own) if first and self._own else self._as_written(self.initial_state)
        if self._state is None:
            check_first_state(state, self.num_envs)
            self._check_readings(state)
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
        seen = self._see(state)
        obs = seen.pop("obs").clone()
        info = {name: value.clone() for name, value in {**self._outcome(state), **seen}.items()}
        self._note_info(info)
        if first and self._own:
            self._own.begin()
        return obs, info

    def _first_state(self, own: OwnState) -> State:
        own.count_reads()
        held = (leaf.value for leaf in own.leaves().values())
        self._differentiates = not any(isinstance(value, Tensor) and value.requires_grad for value in held)
        with refusing_seeds(type(self).__name__):
            return self._as_written(self.initial_state)

    def _as_written(self, method: Callable[..., Any], *args: Any) -> Any:
        """With autograd on, as in plain Python. Not if it holds weights, whose graph could then grow without end."""
        if not self._differentiates:
            return method(*args)
        with torch.enable_grad():
            return tree_map_only(Tensor, lambda x: x.detach() if x.requires_grad else x, method(*args))

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        action = self._as_declared(action)
        state, reward, terminated = self._as_written(
            self.transition, self._to_step(), action.detach() if isinstance(action, Tensor) else action
        )
        check_outcome(reward, terminated, self.num_envs, len(self.reward_teams))
        check_next_state(state, self.state)
        reward = reward if reward.is_floating_point() else reward.float()  # it may be whole in some steps only
        outcome = self._outcome(state)

        elapsed = self._elapsed + 1
        truncated = elapsed >= self.max_episode_steps if self.max_episode_steps else torch.zeros_like(terminated)
        done = terminated | truncated
        self._statistics.record_scores(done, outcome)
        self._statistics.record(reward, done)
        self._elapsed.copy_(elapsed.masked_fill(done, 0))

        seen = self._see(self._restart(state, done))
        return seen.pop("obs"), reward, terminated, truncated, {**outcome, **seen}

    def _to_step(self) -> State:
        """Copies, so that an observation or reward that is a view of its input outlives the step's writes."""
        return {name: value.clone() for name, value in self.state.items()}

    def _restart(self, state: State, done: Tensor) -> State:
        """Make this the live state, but with new episodes where those are `done`."""
        # where() rather than a product with the mask: a NaN in a finished episode must not reach the next one.
        state = {name: where_rows(done, fresh, state[name]) for name, fresh in self._checked_start(state).items()}
        for name, value in state.items():
            self.state[name].copy_(value)
        return state

    def _copy_from(self, originals: list[Any]) -> bool:
        """Give each copy the state of one of these simulators, if there is a way to."""
        if type(self).state_from is BatchedEnv.state_from:
            return False
        for row, original in enumerate(originals):
            if (values := self.state_from(original)).keys() != self.state.keys():
                raise EnvError(f"state_from() must give the keys {list(self.state)}, not {list(values)}.")
            for name, own in self.state.items():
                if (value := np.array(values[name])).size != own[row].numel():
                    raise EnvError(f"state_from() gave {name!r} the shape {value.shape}, not {tuple(own[row].shape)}.")
                own[row] = torch.from_numpy(value).view_as(own[row])
        return True

    def _step_unless(self, action: Tensor, waiting: Tensor) -> Step:
        """The rows that are `waiting` stay as they are, and their results mean nothing."""
        before = [(value, value.clone()) for value in (*self.state.values(), self._elapsed)]
        step = self.step(action)
        for value, kept in before:
            value.copy_(where_rows(waiting, kept, value))
        return step

    def _stagger_in_multiples(self, steps: int) -> None:
        self._elapsed.sub_(self._elapsed % steps)

    def _checked_start(self, state: State) -> State:
        if (fresh := self._as_written(self.next_episode, state)).keys() != state.keys():
            raise EnvError(f"next_episode() must return a state with the keys {list(state)}, not {list(fresh)}.")
        return fresh

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        if verb == "set":
            self.set_attr(name, *given)
        return [None] if verb == "set" else super()._each(verb, name, *given)

    def set_attr(self, name: str, value: Any) -> None:
        """A tensor is overwritten in place, so that the step stays fast. Checkpoints hold what was set."""
        if not isinstance(own := getattr(owner := owner_of(self, name), name), Tensor):
            if self._own and name not in self._own.left_out:
                return setattr(owner, name, value)
            raise EnvError(
                f"{name} is {in_words(own)}, from which other values were derived. Keep it in a tensor, or "
                f"for a classic task give it in --env-kwargs."
            )
        new = torch.as_tensor(value, dtype=torch.float64 if not isinstance(value, Tensor) else None)
        if not own.is_floating_point() and not new.is_meta and not torch.equal(new.to(own.dtype).to(new.dtype), new):
            raise EnvError(f"{name} is {in_words(own)}, which cannot hold {value!r}.")
        try:
            own.copy_(new)
        except RuntimeError:
            raise EnvError(f"{name} is {in_words(own)}, which cannot hold {value!r}.") from None
        self._assigned[name] = own

    def _as_declared(self, action: Tensor) -> Any:
        return self._actions(action) if self._actions and not self._actions.unchanged else action

    def _see(self, state: State) -> dict[str, Tensor]:
        """The observation as `obs`, and the entries of `info` that have a `final_` twin."""
        given, info = self._as_written(self.observe, state), self._as_written(self.info, state)
        if not (info or self._observations.nested):
            return {"obs": given}
        seen = {"obs": self._observations(given), **{name: x for name, x in info.items() if name not in MASK_NAMES}}
        named = privileged_in(info, self._reading)
        if self._observations.privileged or named.keys() - {"state"}:
            # A team's critic sees the state in place of the observations.
            whole = [seen["obs"]] if self.agents and "state" not in named else []
            seen["state"] = joined([*whole, *self._observations.state(given), *named.values()])
        if self._reading.action_masks and (mask := mask_in(given, info)) is not None:
            seen["action_mask"] = self._mask(mask if mask.dtype == torch.bool else mask != 0)
        return seen

    def _mask(self, mask: Tensor) -> Tensor:
        if self._actions and not self._actions.discrete:
            raise EnvError(f"An action mask cannot be honoured for {self._actions.original}. {WITHOUT_MASKS}")
        if self._actions and self._mask_layout and mask.shape[1:] == (self._actions.mask_size,):  # end to end
            columns, exists = self._mask_layout
            return mask[:, columns] & exists
        return mask

    def _outcome(self, state: State) -> dict[str, Tensor]:
        """The entries of `info` that come from before any reset."""
        seen = self._see(state)
        info = final_twins(seen) | scores_in([seen], self._reading)
        info |= {score_key(name): value for name, value in self.scores(state).items()}
        return {**info, **self.training_rewards(state)} if self._with_training_rewards else info

    def _read(self, reading: Reading, env_id: str) -> None:
        if reading != self._reading:
            given = TensorObservations(self._observations.original, reading, self.device, len(self.agents or ()))
            self._reading, self._observations = reading, given
            if given.nested:
                self.single_observation_space, self.observation_parts = given.space, () if self.agents else given.parts

    def _check_readings(self, state: State) -> None:
        with separate_randomness():  # observations may be noisy
            given, info, scores = self.observe(state), self.info(state), self.scores(state)
        self._observations.check(given, self.num_envs, self.single_observation_space)
        known = [*(part.name for part in self._observations.parts), *info]
        self._reading.require_found(self._observations.privileged, privileged_in(info, self._reading), known)
        require_scores([info], self._reading)
        check_scores(scores, self.num_envs)
        if self.turn_players:
            check_player(info.get("player"), self.num_envs)

    def _end_next_step(self, row: int) -> None:
        self._elapsed[row] = self.max_episode_steps or 0

    @property
    def state(self) -> State:
        """The live state. Steps overwrite it in place."""
        if self._state is None:
            raise EnvError(NOT_RESET)
        return self._state

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors that decide what happens next, and as bytes what has changed on `self`."""
        state = {f"state.{name}": value for name, value in self.state.items()}
        assigned = {f"attribute.{name}": value for name, value in self._assigned.items()}
        own = self._own.state_dict(self.device) if self._own else {}
        return {**state, **self._statistics.state_dict(), **assigned, **own, "elapsed": self._elapsed}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        if self._state is None:
            with separate_randomness():
                self.reset()
        if self._own:
            self._own.load_state_dict(saved, self.device)
        saved = {name: value for name, value in saved.items() if not name.startswith((KEPT, LOST))}
        for name in saved:
            if name.startswith("attribute."):
                self.set_attr(name.partition(".")[2], saved[name])
        own = {
            name: value
            for name, value in self.state_dict().items()
            if not name.startswith((KEPT, LOST)) and (name in saved or not name.startswith("attribute."))
        }
        # These only add to the next row of metrics, so a checkpoint with other scores, or none, still loads.
        if (scores := own.pop(SCORES, None)) is not None:
            scores.copy_(saved[SCORES]) if SCORES in saved and saved[SCORES].shape == scores.shape else scores.zero_()
        saved = {name: value for name, value in saved.items() if name != SCORES}
        require_same_shapes(saved, own)
        for name, value in own.items():
            value.copy_(saved[name])
