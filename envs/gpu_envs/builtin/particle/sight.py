"""What each agent sees of the landmarks or of the other agents: all, the nearest, or those within a radius."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import EnvError, require_count, require_number
from .world import PAIR_BYTES, ParticleEnv, squared_distances

MOST_BY_MINIMA = 8


class Seen(NamedTuple):
    """Which entity fills each slot, and whether it is visible (None: all are). Both [envs or 1, agents, slots]."""

    index: Tensor  # type: ignore[assignment]
    visible: Tensor | None


class Sight:
    """mpe2's partial observability over one kind of entity.

    Compact slots are nearest first. Masked slots keep the order of full sight. Empty slots hold zeros.
    """

    def __init__(self, candidates: Tensor, neighbors: int | None, radius: float | None, knn_mode: str) -> None:
        """`candidates` is [agents, n]: the entities that each agent could see."""
        self.candidates = candidates[None]
        self.radius = radius
        self.full = neighbors is None and radius is None
        self.compact = knn_mode == "compact" and not self.full
        count = candidates.shape[1]
        self.nearest = min(neighbors or count, count)
        self.slots = (neighbors or count) if self.compact else count

    def look(self, position: Tensor, entities: Tensor, eligible: Tensor | None = None) -> Seen:
        """`eligible` [envs, agents, entities] rules some out, before the nearest are chosen."""
        candidates = self.candidates.expand(len(position), -1, -1)
        if self.full:
            return Seen(self.candidates, None if eligible is None else eligible.gather(2, candidates))
        distance = squared_distances(entities, position)
        if eligible is not None:
            distance = distance.masked_fill(~eligible.mT, torch.inf)
        if self.compact and 0 < self.nearest <= MOST_BY_MINIMA:
            allowed = torch.zeros_like(distance[0], dtype=torch.bool).scatter(0, self.candidates[0].T, True)
            distance, index = smallest(distance, self.nearest, allowed)
        else:
            distance, order = distance.mT.gather(2, candidates).topk(self.nearest, largest=False)
            index = candidates.gather(2, order)
        visible = distance < torch.inf if self.radius is None else distance <= self.radius**2
        if not self.compact:
            return Seen(self.candidates, torch.zeros_like(candidates, dtype=torch.bool).scatter(2, order, visible))
        padding = (0, self.slots - self.nearest)
        pad = torch.nn.functional.pad
        return Seen(pad(index, padding), pad(visible, padding))

    def positions(self, position: Tensor, entities: Tensor) -> Tensor:
        """Positions relative to each agent, [envs, agents, 2 · slots]."""
        return read(self.look(position, entities), entities, origin=position)


def smallest(distance: Tensor, count: int, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`topk` along the middle axis of [envs, entities, agents], as [envs, agents, count], at a fraction of its time.

    Distances sort as their bits do. With an entity's index in the last few bits, each minimum also says whose it is.
    """
    whole = torch.int64 if distance.dtype == torch.float64 else torch.int32
    last_bits, never = 2 ** (distance.shape[1] - 1).bit_length() - 1, torch.iinfo(whole).max
    entity = torch.arange(distance.shape[1], dtype=whole, device=distance.device)[:, None]
    keys = distance.view(whole) & ~last_bits | entity
    keys = keys if allowed is None else torch.where(allowed, keys, never)
    found = [keys.amin(1, keepdim=True)]
    for _ in range(count - 1):
        found.append(torch.where(keys > found[-1], keys, never).amin(1, keepdim=True))
    index = (torch.cat(found, dim=1) & last_bits).long()
    return distance.gather(1, index).mT, index.mT


def read(seen: Seen, vectors: Tensor, origin: Tensor | None = None) -> Tensor:
    """The seen entities' `vectors` [envs, entities, 2], less each agent's `origin`, as [envs, agents, 2 · slots]."""
    _, agents, slots = seen.index.shape
    index = seen.index.flatten(1).expand(len(vectors), -1)
    axes = []
    for axis in (0, 1):
        values = vectors[..., axis].gather(1, index).view(len(vectors), agents, slots)
        if origin is not None:
            values = values - origin[..., axis, None]
        axes.append(values if seen.visible is None else torch.where(seen.visible, values, 0.0))
    return torch.stack(axes, dim=3).flatten(2)


def look_up(seen: Seen, table: Tensor) -> Tensor:
    """The seen entities' rows of a constant `table` [entities, n], as [envs or 1, agents, n · slots]."""
    rows = table[seen.index]
    return (rows if seen.visible is None else rows * seen.visible[..., None]).flatten(2)


class GoodSlots:
    """Narrows the sight of other agents to the good ones, who come after the adversaries.

    Compact sight keeps a slot for every neighbour. Otherwise only good agents have one, so they see one fewer.
    """

    def __init__(self, sight: Sight, num_adversaries: int, num_good: int) -> None:
        self.compact, self.num_adversaries, count = sight.compact, num_adversaries, num_adversaries + num_good
        self.counts = (
            [sight.slots] * count if sight.compact else [num_good] * num_adversaries + [num_good - 1] * num_good
        )
        device = sight.candidates.device
        first = num_adversaries - (torch.arange(count, device=device) < num_adversaries).long()
        slots = first[None, :, None] + torch.arange(num_good, device=device)
        self.slots, self.real = slots.clamp(max=count - 2), slots < count - 1

    def __call__(self, others: Seen) -> Seen:
        visible = others.index >= self.num_adversaries
        if others.visible is not None:
            visible = visible & others.visible
        if self.compact:
            return Seen(others.index, visible)
        visible = visible.gather(2, self.slots.expand(len(visible), -1, -1)) & self.real
        return Seen(others.index.gather(2, self.slots), visible)


@dataclass(eq=False, kw_only=True)
class SightedEnv(ParticleEnv):
    """A scenario with mpe2's four arguments for partial observability."""

    num_agent_neighbors: int | None = None
    num_landmark_neighbors: int | None = None
    radius: float | None = None
    knn_mode: str = "compact"

    def set_up_sight(self, num_agents: int, num_landmarks: int) -> None:
        self._require_memory(self.num_envs, PAIR_BYTES * num_agents * max(num_agents, num_landmarks), self.device)
        if self.num_agent_neighbors is not None:
            require_count("num_agent_neighbors", self.num_agent_neighbors)
        if self.num_landmark_neighbors is not None:
            require_count("num_landmark_neighbors", self.num_landmark_neighbors)
        if self.radius is not None:
            require_number("radius", self.radius, low=1e-12)
        if self.knn_mode not in ("compact", "masked"):
            raise EnvError(f"knn_mode must be 'compact' or 'masked', not {self.knn_mode!r}.")
        landmarks = torch.arange(num_landmarks, device=self.device).repeat(num_agents, 1)
        slot = torch.arange(num_agents - 1, device=self.device)
        others = slot + (slot >= torch.arange(num_agents, device=self.device)[:, None])
        self.landmark_sight = Sight(landmarks, self.num_landmark_neighbors, self.radius, self.knn_mode)
        self.agent_sight = Sight(others, self.num_agent_neighbors, self.radius, self.knn_mode)
