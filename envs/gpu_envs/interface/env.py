"""The interface of every environment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..errors import EnvError, require_count
from ..memory import STATISTICS_BYTES, require_memory
from .attributes import apply
from .on_host import on_host_if_needed
from .own_state import require_saved
from .reading import Reading
from .spaces.action_map import has_bounds
from .spaces.parts import Part
from .spaces.plain_data import outline_actions, pack_nested, pack_parts, pack_space, plain_key
from .statistics import EpisodeStatistics

Start = tuple[Tensor, dict[str, Tensor]]
Step = tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]
OUTCOME = ("obs", "reward", "terminated", "truncated")
NOT_RESET = "Call reset() before using the environment."


@dataclass(frozen=True)
class Agents:
    """Who is on the agent axis. Observations and actions are padded with zeros past each agent's real size."""

    names: tuple[str, ...]
    teams: tuple[str, ...]
    obs_sizes: tuple[int, ...]
    action_sizes: tuple[int, ...]
    """Entries of a continuous action, or choices of a discrete one."""
    groups: tuple[str, ...] = ()
    """Who may share weights, if that is not each team."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def kinds(self) -> list[tuple[str, int, int]]:
        """Each one's group and sizes. Agents of one kind can share a network."""
        return list(zip(self.groups or self.teams, self.obs_sizes, self.action_sizes, strict=True))


@dataclass(frozen=True)
class Goals:
    """Where a flat observation holds the goal that it has achieved and the one desired, for hindsight replay."""

    achieved: slice
    desired: slice
    judge: Callable[..., tuple[Tensor, Tensor]]
    """From batches of achieved and desired goals, the reward and `terminated` of the steps that led there.

    If the environment gives `info["goal_info"]`, those steps' rows of it are a third argument.
    """
    review: Callable[..., Tensor] | None = None
    """From real steps' reward and `terminated`, and then the arguments of `judge`: which ends their goals explain.

    It raises if `judge` would have paid otherwise, in a way that depends on the goal.
    """


@dataclass(frozen=True)
class Surroundings:
    """Where every agent's observation lists the x and y of things around it, relative to itself. Zeros fill a gap."""

    neighbors: tuple[int, int]
    """The start and the stop of the other agents' columns."""
    landmarks: tuple[int, int]
    """The same for the places that the agents share out."""
    contact: float
    """The distance at which two agents touch, or else at which they matter most to each other."""


class OwnSpaces(NamedTuple):
    """An agent's spaces as its simulator declares them."""

    agent: Any
    """Its name there, or None for the only one."""
    observations: spaces.Space[Any]
    actions: spaces.Space[Any]


class Env(ABC):
    """Gymnasium's vector interface with tensors. An episode that ends is reset in the same step."""

    capturable = False
    """Whether `step` is pure tensor code that can be recorded with the closure around it."""
    goals: Goals | None = None
    """Set by a task whose reward depends only on a goal in its observations."""
    surroundings: Surroundings | None = None
    """Set by a task whose agents move in a plane, for a policy that makes use of that."""
    agents_talk = False
    """Whether some agents' actions are messages to others."""
    takes_groups = False
    """Whether `reset` has the option `group_size`."""
    evaluating = False
    """True in evaluations and videos, where an environment leaves out what only helps training."""
    observation_parts: tuple[Part, ...] = ()
    """Where the flat observation holds each entry of a Dict or Tuple. Empty if the simulator's is a single Box."""
    action_parts: tuple[Part, ...] = ()
    """The same for a flat action. Empty if scripts see the simulator's own action space."""
    own_spaces: tuple[OwnSpaces, ...] = ()
    """For each agent, what its flat observations and actions are made from. Empty if there is nothing else."""
    simulates = True
    """False for a log, which has spaces and no steps."""
    critics_see_state = True
    """False with `privileged_keys=None`, which makes `state_size(env)` 0."""
    stacks_frames = False
    """Whether observations are known to be stacks of frames, oldest first, and an episode's first repeats one."""
    least_bytes_each = 0
    """Memory that each copy is sure to take in a step, from which a run tells whether its evaluations can fit."""
    max_failures = 5
    """How many times an evaluation's episode may be lost with its worker before that is an error."""
    action_chunk = 1
    """The steps that one action stands for."""
    render_fps = 30
    """The frames a second at which `render`'s pictures play."""
    hidden_information = True
    """False for a turn-based game whose mover sees all of the state, so that a best policy need not be random."""
    longest_wait: int | None = None
    """In a turn-based game, the most moves that others make between two of a player's, from one game to the next too.

    With it, an opponent's moves are compiled with the learner's.
    """
    usual_opponent = "random"
    """The one of its `scripted_policies` that evaluations play against, unless the user names another."""
    policy_seats: tuple[str, ...] = ()
    """The agents or players that a policy plays, where an opponent plays the others."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A step that is not safe to replay is then called from Python, and the closure around it stays fast."""
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = on_host_if_needed(cls.step)  # type: ignore[method-assign]

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        max_episode_steps: int | None = None,
        agents: Agents | None = None,
        players: Sequence[str] = (),
    ) -> None:
        require_count("num_envs", num_envs)
        if agents and players:
            raise EnvError("Give `agents`, who act at once, or `players`, who take turns, but not both.")
        if max_episode_steps is not None:
            require_count("max_episode_steps", max_episode_steps)
        self._require_observations(num_envs, math.prod(observation_space.shape or ()), device, observation_space.dtype)
        self.num_envs = num_envs
        self.device = torch.device(device)
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.max_episode_steps = max_episode_steps
        self.agents = agents
        self.turn_players = tuple(players)
        """Of a turn-based game. The observation, mask and action are those of `info["player"]`, the one to move."""
        self.kwargs: dict[str, Any] = {}
        """The full arguments, defaults included. `make` fills this in."""
        self.source_file: str | None = None
        """The file of a user's simulator, which `make` fills in, or else of its data. A run records its hash."""
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        """The shape of one environment's row of each entry of `info`. `reset` fills this in."""
        self._statistics = EpisodeStatistics(num_envs, self.reward_teams or None, self.device)
        self._unlisted: dict[str, Tensor] = {}  # scores that `info` leaves out
        self._next_seeds: list[int] | None = None  # an evaluation's, for each outside simulator
        self._action_shape = (num_envs, *(action_space.shape or ()))

    @abstractmethod
    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        """Start new episodes everywhere.

        The option `stagger` gives each first episode a random time limit. `training_rewards` asks for those entries
        of `info`, from an environment that has them. With `group_size`, each run of that many environments starts
        from the same task.
        """

    @abstractmethod
    def step(self, action: Tensor) -> Step:
        """Returns observation, reward, terminated, truncated, info. `info["final_obs"]` is from before any reset."""

    @property
    def reward_teams(self) -> tuple[str, ...]:
        """The side of each column of a reward. A player is a side alone, and a single agent's reward has no columns."""
        return self.agents.teams if self.agents else self.turn_players

    def scripted_policies(self) -> dict[str, Callable[[], Any]]:
        """By name, functions that make the scripted policies which come with it. Those take and give tensors."""
        return {}

    @property
    def actions_are_bounded(self) -> bool:
        """False if an entry of a Box lacks a bound, or has one so large that it stands for none."""
        space = self.single_action_space
        return not isinstance(space, spaces.Box) or bool(has_bounds(space).all())

    def render(self) -> np.ndarray:
        """A picture of the first environment: RGB bytes, [height, width, 3]."""
        raise EnvError(f"{type(self).__name__} cannot be drawn: give it a render() that returns an RGB array.")

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute that the simulator has, in every copy. Call it between a script's closures."""
        self._each("set", name, value)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """The results of a method of each simulator, or an attribute's values. A batched one counts as one."""
        return self._each("call", name, args, kwargs)

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return [apply(self, verb, name, *given)]

    def _require_saved(self) -> None:
        """Refuse a simulator that has changed something which its `state_dict` cannot hold."""
        require_saved(self.state_dict() if hasattr(self, "state_dict") else {}, type(self).__name__)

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
            "observation_parts": pack_parts(self.observation_parts),
            "action_parts": [(part.name, part.columns.start, part.columns.stop) for part in self.action_parts],
            "own_spaces": [(plain_key(agent), *map(pack_nested, both)) for agent, *both in self.own_spaces],
            "critics_see_state": self.critics_see_state,
            "max_episode_steps": self.max_episode_steps,
            "info_shapes": self.info_shapes,
            "agents": asdict(self.agents) if self.agents else None,
            "agents_talk": self.agents_talk,
            "turn_players": self.turn_players,
            "hidden_information": self.hidden_information,
            "policy_seats": self.policy_seats,
            "surroundings": asdict(self.surroundings) if self.surroundings else None,
        }

    def outline(self) -> dict[str, str]:
        """What another environment must share with this one for a policy to fit both."""
        sizes = self.agents.action_sizes if self.agents else None
        actions = outline_actions(self.single_action_space, sizes)
        return {"observations": f"shape {self.single_observation_space.shape}", "actions": actions}

    def _require_memory(self, num_envs: int, bytes_each: int, device: torch.device | str) -> None:
        """A constructor may call this before it makes anything large."""
        self.least_bytes_each = max(self.least_bytes_each, bytes_each + STATISTICS_BYTES)
        require_memory(num_envs, self.least_bytes_each, device)

    def _require_observations(self, num_envs: int, size: int, device: torch.device | str, dtype: Any = None) -> None:
        """Each comes with its `final_obs`, and those of the step before are still held."""
        self._require_memory(num_envs, 3 * size * min(np.dtype(dtype).itemsize, 4), device)

    def _end_next_step(self, row: int) -> None:  # noqa: B027
        """For the checker: truncate one environment's episode, where that can be done."""

    def _note_info(self, info: Mapping[str, Tensor]) -> None:
        self.info_shapes = {name: tuple(value.shape[1:]) for name, value in info.items()}
        self._statistics.follow(list(self._scores_in(info)))

    def _scores_in(self, info: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the latest reset or step, which gave this info."""
        return {name: value for name, value in info.items() if name.startswith("score_")} | self._unlisted

    def _read(self, reading: Reading, env_id: str) -> None:
        """`make` passes on what the user has asked of an environment that has no adapter around it."""
        reading.refuse_names(env_id)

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


def state_size(env: Env) -> int:
    """The numbers in a row of `info["state"]`, which a critic takes besides observations. Ask after a reset."""
    return math.prod(env.info_shapes.get("state", [0])) if env.critics_see_state else 0


def as_step(results: dict[str, Tensor]) -> Step:
    """Takes the `OUTCOME` out of the dict, which is then the step's info."""
    return results.pop("obs"), results.pop("reward"), results.pop("terminated"), results.pop("truncated"), results


def final_twins(seen: Mapping[str, Any]) -> dict[str, Any]:
    return {f"final_{name}": value for name, value in seen.items()}


def require_same_shapes(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    shapes = [{name: tuple(value.shape) for name, value in tensors.items()} for tensors in (saved, own)]
    if shapes[0] != shapes[1]:
        raise EnvError(f"The saved state has shapes {shapes[0]}, but this environment's has {shapes[1]}.")
