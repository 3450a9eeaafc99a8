"""Replay that draws transitions in proportion to their errors (Schaul et al., 2016)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .replay import ReplayBuffer

BRANCHES = 32
SMALLEST_ERROR = 1e-6


class PriorityTree:
    """Priorities in groups of 32, those groups' sums in groups of 32, and so on: four levels for a million.

    A whole batch descends a level at once. Sums are float64 and are always added up afresh, so they cannot drift.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.sums: list[Tensor] = []
        while not self.sums or size > 1:
            size = math.ceil(size / BRANCHES)
            self.sums.append(torch.zeros(size * BRANCHES, dtype=torch.float64, device=device))
        # The least priority above 0 under each node of the levels above the first.
        self.minima = [torch.full_like(level, math.inf) for level in self.sums[1:]]

    def set(self, index: Tensor, priority: Tensor) -> None:
        self.sums[0].index_copy_(0, index, priority)
        for level in range(len(self.minima)):
            index = index // BRANCHES
            group = self.sums[level].view(-1, BRANCHES).index_select(0, index)
            self.sums[level + 1].index_copy_(0, index, group.sum(1))
            least = self.minima[level - 1].view(-1, BRANCHES).index_select(0, index) if level else nonzero(group)
            self.minima[level].index_copy_(0, index, least.amin(1))

    def least(self) -> Tensor:
        return (self.minima[-1] if self.minima else nonzero(self.sums[0])).amin()

    def draw(self, count: int) -> Tensor:
        # A new number for each level, above 0 and at most 1: no rounding can then pick a child whose sum is 0.
        shares = 1 - torch.rand(len(self.sums), count, 1, dtype=torch.float64, device=self.sums[0].device)
        index = torch.zeros(count, dtype=torch.int64, device=shares.device)
        for level, share in zip(reversed(self.sums), shares, strict=True):
            running = level.view(-1, BRANCHES).index_select(0, index).cumsum(1)
            index = BRANCHES * index + (running < share * running[:, -1:]).sum(1)
        return index


def nonzero(priorities: Tensor) -> Tensor:
    return torch.where(priorities > 0, priorities, math.inf)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws a transition in proportion to |error| ** alpha. A new one counts as having the largest error so far.

    Batches also hold `index`, for `update_priorities`, and `weight`: (least priority / its priority) ** beta.
    `beta` is a tensor: change it in place, and a captured graph sees the change.
    """

    _own_row_bytes = 9

    def __init__(
        self,
        capacity: int,
        example: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise ValueError(f"alpha and beta must be from 0 to 1, not {alpha} and {beta}.")
        if taken := example.keys() & {"index", "weight"}:
            raise ValueError(f"Prioritised batches have their own {min(taken)!r}: give that field another name.")
        super().__init__(capacity, example, device, storage_device, storage_dtypes=storage_dtypes)
        self.alpha, self.beta = alpha, torch.tensor(beta, dtype=torch.float64, device=self.storage_device)
        self._tree = PriorityTree(capacity, self.storage_device)
        self._largest = self.beta.new_ones(1)  # with an axis, or plain torch.compile on a CPU loses its updates

    def add(self, **fields: Tensor) -> None:
        super().add(**fields)
        count = len(next(iter(fields.values())))
        index = (self._added - count + torch.arange(count, device=self.storage_device)) % self.capacity
        self._tree.set(index, self._largest.expand(count))

    def update_priorities(self, index: Tensor, error: Tensor) -> None:
        """Give a batch's transitions their new errors. Those overwritten since they were drawn are left alone."""
        if index.dim() != 1 or error.shape != index.shape:
            raise ValueError(f"Each index needs one error, but the shapes are {list(index.shape), list(error.shape)}.")
        index, error = index.to(self.storage_device), error.detach().to(self.storage_device, torch.float64)
        priority, slot = (error.abs() + SMALLEST_ERROR) ** self.alpha, index % self.capacity
        priority = torch.where(index >= self._oldest, priority, self._tree.sums[0].index_select(0, slot))
        self._largest.clamp_(min=priority.amax())
        self._tree.set(slot, priority)

    def sample_sequences(self, batch_size: int, length: int) -> dict[str, Tensor]:
        raise ValueError("Priorities belong to single transitions: draw sequences from a ReplayBuffer.")

    def state_dict(self) -> dict[str, Any]:
        priorities = self._tree.sums[0][: len(self)]
        return {**super().state_dict(), "priorities": priorities, "largest": self._largest, "beta": self.beta}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._largest.copy_(state["largest"])
        self.beta.copy_(state["beta"])
        leaves = self._tree.sums[0].zero_()
        leaves[: len(self)] = state["priorities"]
        first_of_each_group = torch.arange(0, len(leaves), BRANCHES, device=self.storage_device)
        self._tree.set(first_of_each_group, leaves[first_of_each_group])

    def _draw(self, count: int, end: Tensor) -> Tensor:
        self._require_transitions()
        return self._oldest + (self._tree.draw(count) - self._oldest) % self.capacity

    def _annotate(self, numbers: Tensor) -> dict[str, Tensor]:
        weight = (self._tree.least() / self._tree.sums[0].index_select(0, numbers % self.capacity)) ** self.beta
        return {"index": numbers.to(self.device), "weight": weight.to(self.device, torch.float32)}
