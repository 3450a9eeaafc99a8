"""Observations stored once, although each is one transition's successor and the next one's start."""

import torch
from torch import Tensor

# An episode needs one slot more than it has transitions, so this serves episodes that average 8 steps or more.
SLOTS_PER_TRANSITION = 9 / 8


class SharedValues:
    """A ring of values that transitions point into. A start gets its own slot only if it is not the last successor.

    That is decided by comparing the two, so the observation from before a reset is kept without being told of resets.
    """

    def __init__(self, capacity: int, example: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.num_envs = len(example)
        self.size = int(capacity * SLOTS_PER_TRANSITION) + 4 * self.num_envs
        self.values = torch.empty(self.size, *example.shape[1:], dtype=dtype, device=device)
        # For each slot: transitions numbered from here on do not point to it.
        self.needed_until = torch.zeros(self.size, dtype=torch.int64, device=device)
        self.used = torch.zeros((), dtype=torch.int64, device=device)
        self.latest = torch.zeros(self.num_envs, dtype=torch.int64, device=device)
        self.values[0] = 0

    def add(self, start: Tensor, successor: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        """The slots of both, [envs, 2], and the number of the oldest transition that this write leaves whole."""
        start, successor = (value.detach().to(self.values.device, self.values.dtype) for value in (start, successor))
        new, last = start, self.values.index_select(0, self.latest)
        if last.dtype.itemsize == 2:  # as bits, or compiled code skips the rounding, and finds that every start is new
            new, last = new.view(torch.int16), last.view(torch.int16)
        differs = (new != last).reshape(self.num_envs, -1).any(1) | (added == 0)
        ends = self.used + (1 + differs).cumsum(0)
        second = (ends - 1) % self.size
        first = torch.where(differs, (ends - 2) % self.size, self.latest)

        overwritten = torch.cat([torch.where(differs, first, second), second])
        oldest = self.needed_until.index_select(0, overwritten).max()
        # A successor also serves the next step's transitions.
        self.needed_until.index_copy_(0, overwritten, (added + 2 * self.num_envs).expand(2 * self.num_envs))
        self.values.index_copy_(0, first, start)
        self.values.index_copy_(0, second, successor)
        self.used.copy_(ends[-1])
        self.latest.copy_(second)
        return torch.stack([first, second], dim=1), oldest

    def state_dict(self) -> dict[str, Tensor]:
        filled = min(int(self.used), self.size)
        rings = {"values": self.values[:filled], "needed_until": self.needed_until[:filled]}
        return {"used": self.used, "latest": self.latest, **rings}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.used.copy_(state["used"])
        self.needed_until.zero_()
        for name, own in self.state_dict().items():
            own.copy_(state[name])
