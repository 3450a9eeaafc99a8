"""`data:LOG`, which stands where a simulator would, and has only the spaces of a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.factory import Factory, parameters_of
from ..adapters.host.observations import Observations
from ..errors import EnvError, require_count, warn_once
from ..interface import Env, OwnSpaces, Start, Step
from ..interface.reading import Reading
from ..interface.spaces.action_layout import ActionLayout
from .episodes import episodes_in
from .table import Table
from .transitions import observations_in, read_table

MOST_GUESSED_CHOICES = 32


def logged_factory(env_id: str, source: str) -> Factory:
    def build(num_envs: int, device: Any, low: Any = None, high: Any = None, choices: int | None = None) -> Env:
        return Logged(read_table(source), num_envs, device, low, high, choices)

    return Factory(env_id, build, parameters_of(build), is_batched=True)


def guessed_spaces(table: Table, low: Any, high: Any, choices: int | None) -> tuple[Any, Any]:
    """Named columns make a Dict. Actions span what the log has, and a few whole numbers are choices."""
    seen = [(table.spelled(name), spaces.Box(-np.inf, np.inf, x.shape[1:])) for name, x in table.entries("obs").items()]
    taken = table.entries("action")
    actions = np.concatenate(list(taken.values()), 1).astype(np.float64)
    is_whole = actions.shape[1] == 1 and (actions == actions.round()).all() and np.ptp(actions) < MOST_GUESSED_CHOICES
    each: list[Any]
    if choices is not None:
        require_count("choices", choices)
        each = [spaces.Discrete(choices)]
    elif is_whole and low is None and high is None:
        each = [spaces.Discrete(int(np.ptp(actions)) + 1, start=int(actions.min()))]
    else:
        edges = np.cumsum([x.shape[1] for x in taken.values()])[:-1]
        try:
            given = (actions.min(0) if low is None else low, actions.max(0) if high is None else high)
            lows, highs = (np.split(np.broadcast_to(np.float32(x), actions.shape[1:]), edges) for x in given)
            each = list(map(spaces.Box, lows, highs))
        except ValueError as error:
            raise EnvError(
                f"low and high are one number, or one for each of {actions.shape[1]} actions: {error}"
            ) from None
    if len(each) != len(taken):
        raise table.error("choices= is for a log with one column of actions.")
    done = each[0] if list(taken) == [""] else spaces.Dict(list(zip(map(table.spelled, taken), each, strict=True)))
    warn_once(f"From {table.source}, actions are {done}. --env-kwargs low=, high= or choices= say otherwise.")
    return seen[0][1] if [name for name, _ in seen] == [""] else spaces.Dict(seen), done


class Logged(Env):
    simulates = False

    def __init__(self, table: Table, num_envs: int, device: Any, low: Any, high: Any, choices: int | None) -> None:
        declared = table.spaces if (low, high, choices) == (None, None, None) else ()
        own = OwnSpaces(None, *declared or guessed_spaces(table, low, high, choices))
        seen, actions = Observations(own.observations, Reading(privileged_keys=None)), ActionLayout(own.actions)
        _, terminated, last = episodes_in(table, None)
        longest = int(np.diff(np.flatnonzero(last), prepend=-1).max())
        super().__init__(num_envs, device, seen.space, actions.space, None if terminated[last].all() else longest)
        self.own_spaces, self.observation_parts, self.action_parts = (own,), seen.parts, actions.changed_parts
        rows = observations_in(table, "obs", self)[np.arange(num_envs) % len(table.rows)]
        self.source, self.obs = table.source, torch.from_numpy(rows.astype(seen.space.dtype)).to(self.device)
        masks = table.entries("action_mask").get("")
        self.info = (
            {} if masks is None else {"action_mask": self.obs.new_ones(num_envs, masks.shape[1], dtype=torch.bool)}
        )

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        self._note_info(self.info)
        return self.obs.clone(), dict(self.info)

    def step(self, action: Tensor) -> Step:
        raise EnvError(f"{self.source} is a log, in which no policy can act. Name a simulator with --env-id.")

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """It has no episodes to go on with."""
