"""PettingZoo's parallel environments: dicts by agent become padded arrays."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from .. import sources
from ..errors import EnvError, warn_once
from ..interface import Agents, OwnSpaces
from ..interface.reading import USUAL, Reading
from ..interface.spaces.action_layout import ActionLayout
from ..interface.spaces.parts import Space
from .factory import Factory, parameters_of
from .gymnasium import reset_of
from .host.copies import Outcome, one_number, unpack
from .host.env import Arrays, Description
from .host.reader import Reader

MASK, EVERYONE = "action_mask", "__all__"
MOST_COMBINATIONS = 1024


def pettingzoo_factory(env_id: str, name: str) -> Factory:
    module = sources.import_module(name)
    if not (build := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
        raise EnvError(f"{name} has no function parallel_env or env.")
    parameters = parameters_of(build)
    if list(parameters) == ["kwargs"] and hasattr(module, "raw_env"):
        parameters = parameters_of(module.raw_env)
    return Factory(env_id, build, parameters)


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    table = np.zeros((len(rows), max(row.size for row in rows)), dtype=np.result_type(np.float32, *rows))
    for index, row in enumerate(rows):
        table[index, : row.size] = row.ravel()
    return table


def team_of(name: object) -> str:
    return re.sub(r"[_\- ]?\d+$", "", str(name)) or "agent"


def joint_action_space(each: Sequence[Any]) -> tuple[Space, tuple[int, ...]]:
    """All agents' actions as one array, and each agent's real size."""
    if all(isinstance(space, spaces.Discrete) for space in each):
        sizes = tuple(int(space.n) for space in each)
        return spaces.MultiDiscrete(list(sizes)), sizes
    if all(isinstance(space, spaces.Box) and ActionLayout(space) for space in each):
        low, high = padded([space.low for space in each]), padded([space.high for space in each])
        return spaces.Box(low, high, dtype=low.dtype.type), tuple(space.low.size for space in each)
    kinds = " and ".join(dict.fromkeys(type(space).__name__ for space in each))
    raise EnvError(f"Agents' actions must be all Discrete or all Box, not {kinds}: wrap the simulator to make them so.")


class AgentActions:
    """An agent has one choice, counted from 0, or one vector. Several choices become one among their combinations."""

    def __init__(self, layout: ActionLayout) -> None:
        self.layout, space = layout, layout.space
        self.counts = layout.all_allowed.sum(-1).ravel().tolist() if layout.discrete else []
        self.space = spaces.Discrete(math.prod(self.counts)) if layout.discrete else space

    def original(self, action: np.ndarray) -> Any:
        space = self.layout.space
        if not self.counts:
            return self.layout.one(action[: space.low.size].reshape(space.shape))
        if isinstance(space, spaces.Discrete):
            return self.layout.one(action + space.start)
        return self.layout.one(np.reshape(np.unravel_index(action, self.counts), space.shape) + space.start)

    def combinations(self, mask: np.ndarray) -> np.ndarray:
        """Which are allowed, from the mask of each choice."""
        rows = [row[:count] for row, count in zip(mask.reshape(len(self.counts), -1), self.counts, strict=True)]
        return reduce(np.logical_and.outer, rows).ravel()


def team_actions(originals: Sequence[Space]) -> list[AgentActions]:
    """All agents choose, or else all give numbers, in which a choice has a score for each of its values."""
    layouts = [ActionLayout(space) for space in originals]
    counts = [layout.all_allowed.sum(-1).ravel().tolist() if layout.discrete else None for layout in layouts]
    if not all(each and (len(each) == 1 or math.prod(each) <= MOST_COMBINATIONS) for each in counts):
        layouts = [ActionLayout(space, as_numbers=True) for space in originals]
    return list(map(AgentActions, layouts))


def without_mask(space: Space) -> Space:
    if isinstance(space, spaces.Dict) and space.spaces.keys() & {MASK}:
        return spaces.Dict([(key, entry) for key, entry in space.items() if key != MASK])
    return space


class PettingZooCopy:
    """An agent that is out, or not yet in, sees zeros, earns nothing and has its action ignored.

    One that is in `agents` but got no observation sees zeros too, and is still alive.
    """

    def __init__(self, env: Any, reading: Reading = USUAL, like: "PettingZooCopy | None" = None) -> None:
        """With `like`, it is read as that copy is."""
        self.env, self.names = env, list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise EnvError("The simulator must list every agent that can appear in possible_agents.")
        self.actions: list[AgentActions] = (
            like.actions if like else team_actions([env.action_space(name) for name in self.names])
        )
        self.readers: list[Reader] = (like and like.readers) or [
            Reader(without_mask(env.observation_space(name)), actions.layout, reading)
            for name, actions in zip(self.names, self.actions, strict=True)
        ]
        self.infos: Sequence[Any] = ()
        self.world = WorldState(env, self.readers[0].reading)
        action_space, action_sizes = joint_action_space([actions.space for actions in self.actions])
        boxes = [reader.observations.space for reader in self.readers]
        # Padding and absent agents are zero, so the bounds must admit it.
        low = padded([np.minimum(box.low, 0) for box in boxes])
        high = padded([np.maximum(box.high, 0) for box in boxes])
        self.no_obs, self.no_mask = np.zeros_like(low), np.arange(max(action_sizes)) < np.array(action_sizes)[:, None]

        teams = tuple(map(team_of, self.names))
        self.agents = Agents(tuple(map(str, self.names)), teams, tuple(box.low.size for box in boxes), action_sizes)
        limit = getattr(env.unwrapped, "max_cycles", None) or getattr(env, "max_cycles", None)
        observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        pairs = zip(self.names, self.readers, strict=True)
        own = tuple(OwnSpaces(name, each.observations.original, each.actions.original) for name, each in pairs)
        self.description = Description(observation_space, action_space, limit or None, self.agents, own_spaces=own)

    def reset(self, seed: int | None) -> Arrays:
        obs, infos = reset_of(self.env, seed, "observations, infos")
        self.left: set[Any] = set()  # agents whose episode is over, which some simulators go on listing
        return self._see(obs, infos, self.world.read(), shown=self.env.agents, alive=self.env.agents)

    def step(self, action: np.ndarray) -> Outcome:
        acting = set(self.env.agents)
        actions = {name: self.actions[i].original(action[i]) for i, name in enumerate(self.names) if name in acting}
        result = unpack(self.env.step(actions), "step", "observations, rewards, terminations, truncations, infos")
        obs, rewards, terminations, truncations, infos = result
        reward = [one_number(rewards.get(name, 0.0)) for name in self.names]
        # The figures of a whole team are beside the agents' infos, or under a key such as RLlib's `__common__`.
        self.infos = [info for info in (infos, *infos.values()) if info and isinstance(info, Mapping)]

        present = acting | set(self.env.agents)
        # A time limit ends no agent's task, so for bootstrapping a truncated agent is still alive.
        survivors = {name for name in present if name in obs and not terminations.get(name)}
        survivors = set() if terminations.get(EVERYONE) else survivors
        going_on = {name for name in self.env.agents if name in survivors and not truncations.get(name)}
        going_on = set() if truncations.get(EVERYONE) else going_on
        if unseen := present - obs.keys() - self.left:  # they wait for their turn, unless they were told otherwise
            cut = {name for name in unseen if truncations.get(name) or truncations.get(EVERYONE)}
            is_over = not going_on and (any(terminations.values()) or any(truncations.values()))
            waiting = set() if is_over else unseen.intersection(self.env.agents) - cut
            survivors |= {name for name in cut | waiting if not (terminations.get(name) or terminations.get(EVERYONE))}
            going_on |= waiting & survivors
        self.left = (self.left | present) - going_on
        terminated = not survivors and any(terminations.values())
        world = self.world.read() if going_on else self.world.read_last(needed=not terminated)
        final = self._see(obs, infos, world, shown=present, alive=survivors)
        following = final if going_on == present else self._see(obs, infos, world, shown=going_on, alive=going_on)
        return following, final, reward, terminated, not going_on and not terminated

    def _see(
        self,
        obs: Mapping[Any, Any],
        infos: Mapping[Any, Any],
        world: np.ndarray | None,
        shown: Collection[Any],
        alive: Collection[Any],
    ) -> Arrays:
        seen = {"obs": self.no_obs.copy(), "alive": np.array([name in alive for name in self.names])}
        masks, privileged = self.no_mask.copy(), []
        for index, (name, reader) in enumerate(zip(self.names, self.readers, strict=True)):
            if is_shown := name in shown and name in obs:
                own = reader.one(obs[name], infos.get(name), ended=True)
                seen["obs"][index, : own["obs"].size] = own["obs"].ravel()
                if MASK in own and name in alive:
                    allowed = self.actions[index].combinations(own[MASK])
                    masks[index, : allowed.size] = allowed
            if reader.has_state:
                privileged.append(own["state"] if is_shown else np.zeros(reader.state_size, np.float32))
        if any(reader.masked for reader in self.readers):
            seen[MASK] = masks
        if world is not None or privileged:  # a central critic sees the state in place of the observations
            whole = seen["obs"].ravel() if world is None else world
            seen["state"] = np.concatenate([whole, *privileged], dtype=np.float32)
        return seen


class WorldState:
    """The simulator's `state()`, if it has one that is a vector."""

    def __init__(self, env: Any, reading: Reading) -> None:
        space = getattr(env, "state_space", None)
        self.declared = isinstance(space, spaces.Box) and len(space.shape) == 1
        self.env, self.given = env, self.declared or (space is None and reading.privileged_keys is not None)
        self.latest: np.ndarray | None = None

    def read(self) -> np.ndarray | None:
        if self.given and self.latest is None and not self.declared:
            try:
                self.given = np.array(self.env.state(), dtype=np.float32).ndim == 1
            except (NotImplementedError, AttributeError, TypeError, ValueError):
                self.given = False
        if self.given:
            self.latest = np.array(self.env.state(), dtype=np.float32)
        return self.latest

    def read_last(self, needed: bool) -> np.ndarray | None:
        """Many fail once their agents have left. Only an episode that was cut short needs its last state."""
        try:
            return self.read()
        except Exception as error:
            if needed:
                warn_once(f"state() fails after a time limit ({error!r}), so critics get the state of the step before.")
            return self.latest
