"""A simulator's observations and info as arrays: what the actor sees, the critic's state, masks and scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import EnvError, warn
from ...interface import OwnSpaces
from ...interface.reading import MASK_NAMES, SUCCESS_NAMES, UNLISTED_SUCCESS, Reading, look_up, mask_in, unique
from ...interface.spaces.action_layout import ActionLayout
from ...interface.spaces.parts import Space
from .env import Arrays, Description
from .observations import Observations, row


def numbers_in(value: Any) -> np.ndarray | None:
    """One row of them, from an array or a dict of arrays."""
    if isinstance(value, Mapping):
        found = [numbers_in(value[key]) for key in sorted(value, key=str)]
        return np.concatenate(found) if found and all(each is not None for each in found) else None  # type: ignore[arg-type]
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    return array.astype(np.float32).ravel() if array.dtype.kind in "biuf" and array.size else None


class Reader:
    """For one agent, in all copies of a simulator.

    Until `settle` it learns which masks and privileged readings there are. From then on it gives the same keys always.
    """

    def __init__(self, observation_space: Space, actions: ActionLayout, reading: Reading) -> None:
        self.observations, self.actions, self.reading = Observations(observation_space, reading), actions, reading
        self.settled = self.masked = self._warned = False
        self.info_sizes: dict[str, int] = {}
        self._known = [part.name for part in self.observations.parts]

    @property
    def has_state(self) -> bool:
        return bool(self.observations.privileged or self.info_sizes)

    @property
    def state_size(self) -> int:
        return sum(part.columns.stop - part.columns.start for part in self.observations.privileged) + sum(
            self.info_sizes.values()
        )

    def describe(self, limit: int | None, can_cut: bool = True) -> Description:
        parts = self.observations.parts, self.actions.changed_parts
        own = (OwnSpaces(None, self.observations.original, self.actions.original),)
        return Description(self.observations.space, self.actions.space, limit, None, can_cut, *parts, own)

    def notice(self, info: Any, mask: Any) -> None:
        self.masked |= mask is not None
        self._known += list(info) if isinstance(info, Mapping) else []
        for name in self.reading.state_names:
            if (values := numbers_in(look_up(info, name))) is not None:
                self.info_sizes.setdefault(name, values.size)

    def settle(self, team: Sequence["Reader"] = ()) -> None:
        """In a team, a name that the user gave may be of any agent's entry."""
        readers = team or [self]
        parts = [part for reader in readers for part in reader.observations.privileged]
        in_info = [name for reader in readers for name in reader.info_sizes]
        self.reading.require_found(parts, in_info, self._known)
        self.masked = any(reader.masked for reader in readers)
        self.info_sizes, self.settled = dict(sorted(self.info_sizes.items())), True

    def one(self, obs: Any, info: Any, ended: bool = False, method: Callable[[], Any] | None = None) -> Arrays:
        """`method` gives the mask where neither the observation nor `info` has one."""
        mask = mask_in(obs, info) if self.reading.action_masks and (info or type(obs) is not np.ndarray) else None
        if mask is None and method:
            mask = method()
        if not self.settled:
            self.notice(info, mask)
        seen = {"obs": self.observations.one(obs)}
        if self.info_sizes or self.observations.privileged:
            seen["state"] = self.state(obs, info)
        if self.masked or mask is not None:
            seen["action_mask"] = self.mask(mask, ended)
        return seen

    def many(
        self, obs: Any, infos: Sequence[Any], ended: np.ndarray, method: Callable[[], Any] | None = None
    ) -> Arrays:
        """The same for a vector environment."""
        count, masks = len(ended), self._masks_in(obs, infos, method)
        for info, mask in () if self.settled else zip(infos, masks or [None] * count, strict=True):
            self.notice(info, mask)
        seen = {"obs": self.observations.many(obs, count)}
        if self.has_state:
            seen["state"] = self.observations.state(obs, (count,))
        if self.info_sizes:
            seen["state"] = np.hstack([seen["state"], [self._info_state(info) for info in infos]])
        if self.masked or masks:
            seen["action_mask"] = np.array(list(map(self.mask, masks or [None] * count, ended)))
        return seen

    def _masks_in(self, obs: Any, infos: Sequence[Any], method: Callable[[], Any] | None) -> list[Any]:
        """One for each row, or none at all."""
        if not self.reading.action_masks:
            return []
        if isinstance(obs, Mapping) and (name := next(filter(obs.__contains__, MASK_NAMES), None)):
            space: Any = self.observations.original
            return [row(space.spaces.get(name), obs[name], index) for index in range(len(infos))]
        masks = [mask_in(None, info) for info in infos] if any(infos) else []
        return masks if any(mask is not None for mask in masks) else list(method() if method else ())

    def state(self, obs: Any, info: Any) -> np.ndarray:
        return np.concatenate([self.observations.state(obs), self._info_state(info)])

    def mask(self, given: Any, ended: bool) -> np.ndarray:
        """Without a mask, everything is allowed."""
        if not self.masked:
            raise EnvError(
                "The simulator gave an action mask, but none in reset() or in its first step, where masks are looked "
                "for. Give one in reset() too, even if it allows everything."
            )
        mask = self.actions.mask(given)
        if not (ended or mask.any(-1).all()):
            raise EnvError(f"Every action_mask must allow an action, unlike {given}: allow one that does nothing.")
        return mask

    def _info_state(self, info: Any) -> np.ndarray:
        """Zeros stand for an entry that is missing, as many are in the info of reset()."""
        rows = [np.zeros(0, np.float32)]
        for name, size in self.info_sizes.items():
            values = numbers_in(given := look_up(info, name))
            if not (fits := values is not None and values.size == size) and given is not None and not self._warned:
                message = "info[%r] had %d numbers at first. Where it has not, the critic sees zeros in their place."
                warn(message, name, size)
                self._warned = True
            rows.append(values if fits and values is not None else np.zeros(size, np.float32))
        return np.concatenate(rows)


class InfoRows:
    """Each environment's own info, with the entries that are read, from a vector environment's batch of them."""

    def __init__(self, reading: Reading) -> None:
        names = (*MASK_NAMES, *reading.state_names, *reading.score_names)
        self.names = {*names, *(name.partition("/")[0] for name in names)}

    def __call__(self, info: Any, count: int) -> list[Any]:
        if not isinstance(info, Mapping):  # a list of them already
            return [each or {} for each in info]
        if not (names := self.names & info.keys()):
            return [{}] * count
        return [self._row(info, names, index) for index in range(count)]

    def _row(self, info: Mapping[Any, Any], names: Any, index: int) -> dict[Any, Any]:
        """Gymnasium marks the rows that have an entry `x` in the entry `_x`."""
        present = [name for name in names if f"_{name}" not in info or info[f"_{name}"][index]]
        return {name: self._value(info[name], index) for name in present}

    def _value(self, batch: Any, index: int) -> Any:
        if isinstance(batch, Mapping):
            return self._row(batch, [name for name in batch if not str(name).startswith("_")], index)
        return batch[index] if isinstance(batch, list | tuple) or np.ndim(batch) else batch


class Scores:
    """The latest value of each of the simulators' own figures in their running episodes, and NaN before the first."""

    def __init__(self, reading: Reading, count: int) -> None:
        unasked = {name: UNLISTED_SUCCESS for name in SUCCESS_NAMES if {*SUCCESS_NAMES}.isdisjoint(reading.info_scores)}
        keys = reading.score_names | unasked
        self.keys, self.named = unique(*keys.values()), reading.info_scores
        self.places = {name: self.keys.index(key) for name, key in keys.items()}
        self.outer = {*self.places, *(name.partition("/")[0] for name in self.places)}
        self.latest = np.full((len(self.keys), count), np.nan)
        # Most simulators give no score, and need not pay for one in every step.
        self.nothing: Arrays | None = None if self.named else self.start()

    def start(self) -> Arrays:
        """The entries of a reset's info."""
        self.latest[:] = np.nan
        return dict(zip(self.keys, self.latest.copy(), strict=True))

    def note_rows(self, infos: Sequence[Any]) -> None:
        """From single agents, one in each environment."""
        for index, info in enumerate(infos) if any(infos) else ():
            self.note(index, [info])

    def note(self, index: int, infos: Sequence[Any]) -> None:
        """`infos` has one for each agent, and a score is the mean of those that give it."""
        if all(self.outer.isdisjoint(info) for info in infos):
            return
        self.nothing = None
        for name, place in self.places.items():
            if given := [value for info in infos if (value := look_up(info, name)) is not None]:
                try:
                    self.latest[place, index] = np.mean(np.asarray(given, dtype=np.float64))
                except (TypeError, ValueError):
                    if name in self.named:
                        raise EnvError(
                            f"info_scores names {name!r}, which must be a number, not {given[0]!r}."
                        ) from None

    def take(self, ended: np.ndarray) -> Arrays:
        """The entries of a step's info. The episodes that have ended start afresh."""
        if self.nothing:
            return self.nothing
        scores = dict(zip(self.keys, self.latest.copy(), strict=True))
        self.latest[:, ended] = np.nan
        return scores
