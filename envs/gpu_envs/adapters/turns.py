"""PettingZoo's AEC games: one observation, that of the player to move, and a reward for each player."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import EnvError
from ..interface.reading import USUAL, Reading
from ..interface.spaces.action_layout import ActionLayout
from .host.copies import Outcome, one_number
from .host.env import Arrays, Description
from .host.reader import Reader
from .pettingzoo import MASK, padded, without_mask


class TurnCopy:
    """Where the players' spaces differ, observations are flat and padded with zeros, and a mask hides spare actions."""

    def __init__(self, env: Any, reading: Reading = USUAL, like: "TurnCopy | None" = None) -> None:
        """With `like`, it is read as that copy is."""
        self.env, self.names = env, list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise EnvError("The game must list every player that can appear in possible_agents.")
        own = [(without_mask(env.observation_space(name)), env.action_space(name)) for name in self.names]
        self.alike = all(each == own[0] for each in own)
        self.readers: list[Reader] = (like and like.readers) or [
            Reader(seen, ActionLayout(actions), reading) for seen, actions in own[: 1 if self.alike else None]
        ]
        self.infos: Sequence[Any] = ()
        about = self.readers[0].describe(None) if self.alike else self._padded_spaces()
        self.description: Description = replace(about, players=tuple(map(str, self.names)))

    def _padded_spaces(self) -> Description:
        actions: list[Any] = [reader.actions.space for reader in self.readers]
        if not all(isinstance(space, spaces.Discrete) and not space.start for space in actions):
            raise EnvError("Players whose spaces differ must all have Discrete actions that count from 0.")
        boxes = [reader.observations.space for reader in self.readers]
        low = padded([np.minimum(box.low, 0) for box in boxes]).min(0)
        high = padded([np.maximum(box.high, 0) for box in boxes]).max(0)
        return Description(spaces.Box(low, high, dtype=low.dtype.type), spaces.Discrete(max(x.n for x in actions)))

    def reset(self, seed: int | None) -> Arrays:
        self.env.reset(seed=seed)
        self.owed, self.totals = dict.fromkeys(self.names, 0.0), dict.fromkeys(self.names, 0.0)
        return self._see(self.env.agent_selection, ended=False)

    def step(self, action: np.ndarray) -> Outcome:
        env, mover = self.env, self.env.agent_selection
        env.step(self._reader(mover).actions.one(action))
        reward = [one_number(env.rewards.get(name, 0.0)) for name in self.names]
        self.owed[mover] = 0.0
        for name, paid in zip(self.names, reward, strict=True):
            self.owed[name] += paid
            self.totals[name] += paid
        self.infos = [info for info in env.infos.values() if info]
        if ended := all(map(self._is_out, env.agents)):
            for name in env.agents:
                self._require_same_reward(name)
            # A game may select those who are out first, and remember whose turn it would have been.
            following = getattr(env.unwrapped, "_skip_agent_selection", None) or env.agent_selection
            env.unwrapped._skip_agent_selection = None  # reset() leaves it
        else:
            self._pass_those_who_are_out()
            self._require_same_reward(following := env.agent_selection)
        truncated = ended and any(env.truncations[name] and not env.terminations[name] for name in env.agents)
        seen = self._see(following if following in self.names else mover, ended)
        return seen, seen, reward, ended and not truncated, truncated

    def _reader(self, name: Any) -> Reader:
        return self.readers[0 if self.alike else self.names.index(name)]

    def _is_out(self, name: Any) -> bool:
        return bool(self.env.terminations[name] or self.env.truncations[name])

    def _pass_those_who_are_out(self) -> None:
        for _ in range(len(self.names) + 1):
            if not self._is_out(self.env.agent_selection):
                return
            self.env.step(None)
        raise EnvError(
            "The game keeps selecting a player who is out: its step() must call self._was_dead_step(action)."
        )

    def _require_same_reward(self, name: Any) -> None:
        """A game has two records of what it pays. Where they disagree, nothing says which one its author meant."""
        shown = one_number(self.env._cumulative_rewards.get(name, 0.0))
        expected = self.owed[name], self.totals[name]
        if math.isfinite(shown) and not any(math.isclose(shown, x, rel_tol=1e-4, abs_tol=1e-6) for x in expected):
            raise EnvError(
                f"The game's last() gives {name} a reward of {shown:g}, but its `rewards` since that player's move add "
                f"up to {self.owed[name]:g}. In each step(), set every player's entry of self.rewards, and then call "
                "self._accumulate_rewards()."
            )

    def _see(self, name: Any, ended: bool) -> Arrays:
        if ended and not self.env.agents:  # it has removed its players, and may have nothing left to show
            return self.latest
        reader = self._reader(name)
        seen = reader.one(self.env.observe(name), self.env.infos.get(name), ended)
        if not self.alike:
            about: Any = self.description
            allowed = seen.get(MASK, reader.actions.all_allowed)
            seen = {
                "obs": padded([seen["obs"], about.observation_space.low])[0],
                MASK: np.pad(allowed, (0, about.action_space.n - len(allowed))),
            }
        self.latest: Arrays = seen | {"player": np.array(self.names.index(name))}
        return self.latest
