"""The observations and info of a simulator that is batched in torch: what the actor sees, the state, masks, scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..errors import EnvError, suggest
from .reading import Reading, look_up
from .spaces.action_layout import choices_of
from .spaces.parts import Part, Space, children, flat_space, lay_out, require_fixed_size


def in_words(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


class TensorObservations:
    """A Dict or Tuple becomes one vector, of bytes if all its entries are, and else of float32.

    With several `agents`, each entry that they see is a Box whose first axis is theirs, and each gets a vector.
    """

    def __init__(self, original: Space, reading: Reading, device: torch.device, agents: int = 0) -> None:
        self.original = self.space = original
        self.agents, self.nested = agents, bool(children(original))
        self.parts: tuple[Part, ...] = ()
        self.privileged: tuple[Part, ...] = ()
        if not self.nested:
            return
        require_fixed_size(original)
        shown, self.privileged = reading.split(original)
        self.parts, box = lay_out(shown), flat_space(shown)
        low, high = box.low, box.high
        if agents:
            if not all(isinstance(x, spaces.Box) and x.shape[:1] == (agents,) for x in shown.values()):
                raise EnvError(f"Each entry of {original} must be a Box with a row for each of the {agents} agents.")
            low, high = (np.hstack([x[part.columns].reshape(agents, -1) for part in self.parts]) for x in (low, high))
        kind: Any = np.uint8 if box.dtype == np.uint8 else np.float32
        self.space = spaces.Box(low.astype(kind), high.astype(kind), dtype=kind)
        self._dtype = torch.uint8 if kind is np.uint8 else torch.float32
        self._one_hot = {
            part.path: [torch.tensor(x, device=device) for x in one_hot_columns(part.space)]
            for part in (*self.parts, *self.privileged)
            if isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete)
        }

    def __call__(self, given: Any) -> Tensor:
        if not self.nested:
            return given
        rows = [self._rows(part, given).to(self._dtype) for part in self.parts]
        return torch.cat([row.unflatten(1, (self.agents, -1)) for row in rows] if self.agents else rows, -1)

    def state(self, given: Any) -> list[Tensor]:
        return [self._rows(part, given) for part in self.privileged]

    def check(self, given: Any, count: int, declared: Space) -> None:
        """A wrong shape would be read in the wrong order, and a wrong dtype rounded, without a word."""
        for part in (*self.parts, *self.privileged) or [Part((), declared, slice(0))]:
            value, shape = part.pick(given), (count, *(part.space.shape or ()))
            place = f" in {part.name!r}" if self.nested else ""
            if not isinstance(value, Tensor) or (
                tuple(value.shape) != shape and (place or isinstance(declared, spaces.Box))
            ):
                raise EnvError(
                    f"observe() gave {in_words(value)}{place}, where the observation space and {count} environments "
                    f"call for a tensor of shape {shape}: correct observe() or the space."
                )
            if self.nested and value.is_floating_point() and np.dtype(part.space.dtype).kind != "f":
                raise EnvError(f"observe() gave {in_words(value)}{place}, which {part.space} cannot hold: correct one.")

    def _rows(self, part: Part, given: Any) -> Tensor:
        rows = (value := part.pick(given)).reshape(len(value), -1)
        if part.path not in self._one_hot:
            return rows
        entries, values = self._one_hot[part.path]
        return rows.index_select(1, entries) == values


def one_hot_columns(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the entry that it belongs to and the value that lights it."""
    counts, starts = map(np.ravel, choices_of(space) or ())
    values = [np.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
    return np.arange(len(counts)).repeat(counts), np.concatenate(values)


def privileged_in(info: Mapping[str, Any], reading: Reading) -> dict[str, Tensor]:
    found = {name: look_up(info, name) for name in reading.state_names}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def joined(readings: list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(len(each), -1).float() for each in readings], 1)


def scores_in(infos: list[Mapping[str, Any]], reading: Reading) -> dict[str, Tensor]:
    """From each agent's info, the mean over the agents that give the score."""
    scores = {}
    for name, key in reading.score_names.items():
        found = [look_up(info, name) for info in infos]
        if given := [value for value in found if isinstance(value, Tensor)]:
            scores[key] = joined(given).mean(1)
    return scores


def require_scores(infos: list[Mapping[str, Any]], reading: Reading) -> None:
    for name in reading.info_scores:
        if not any(isinstance(look_up(info, name), Tensor) for info in infos):
            known = [str(key) for info in infos for key in info]
            raise EnvError(f"info_scores names {name!r}, which is no tensor in the info. {suggest(name, known)}")


def space_of(batch: Any) -> Space:
    """For a simulator that declares none."""
    if isinstance(batch, Mapping):
        return spaces.Dict({key: space_of(batch[key]) for key in sorted(batch)})
    return spaces.Box(-math.inf, math.inf, tuple(batch.shape[1:]))


def where_rows(chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The `chosen` rows of the first, and the others of the second."""
    return torch.where(chosen.view(-1, *[1] * (first.dim() - 1)), first, second)
