"""Uniform replay in a ring of packed rows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .memory import BufferSizeError, require_memory
from .rows import Batch, RowLayout


class ReplayBuffer:
    """Holds the latest `capacity` transitions, with the fields, shapes and dtypes of `example`.

    The first axis of every field is the environments. Batches arrive on `device`. The rows are kept there too,
    unless `storage_device` names another place; `add` and `sample` then cannot be captured in a CUDA graph.
    """

    def __init__(
        self,
        capacity: int,
        example: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
    ) -> None:
        self.capacity = capacity
        self.device = torch.device(device)
        self.storage_device = torch.device(storage_device or device)
        self._layout = RowLayout(example)
        if not isinstance(capacity, int) or capacity < 1:
            raise BufferSizeError(f"A buffer's capacity must be a positive integer, not {capacity!r}.")
        self._require_room(len(next(iter(example.values()))))
        require_memory(capacity, self._layout.row_bytes, self.storage_device, "lower the capacity (--buffer-size)")
        self._blocks = self._layout.allocate(capacity, self.storage_device)
        # A tensor, because a captured graph would freeze a Python integer.
        self._added = torch.zeros((), dtype=torch.int64, device=self.storage_device)
        self._empty = True

    def __len__(self) -> int:
        """How many transitions are held. It reads from the device, so keep it out of hot paths."""
        return min(int(self._added), self.capacity)

    def add(self, **fields: Tensor) -> None:
        """Copy in one transition per environment, over the oldest ones once the ring is full."""
        blocks = self._layout.pack(fields)
        count = next(iter(blocks.values())).shape[0]
        self._require_room(count)
        index = (self._added + torch.arange(count, device=self.storage_device)) % self.capacity
        for dtype, rows in blocks.items():
            self._blocks[dtype].index_copy_(0, index, rows.to(self.storage_device))
        self._added.add_(count)
        if count:
            self._empty = False

    def sample(self, batch_size: int, out: Batch | None = None) -> Batch:
        """Draw transitions uniformly, with replacement. `out`, an earlier batch, is refilled and returned."""
        if self._empty:
            raise ValueError("The replay buffer is empty: add transitions before sampling.")
        # randint's bound cannot be a tensor. The remainder's bias is below capacity / 2**62.
        index = torch.randint(2**62, (batch_size,), device=self.storage_device) % self._added.clamp(max=self.capacity)
        if out is None:
            blocks = {dtype: block.index_select(0, index).to(self.device) for dtype, block in self._blocks.items()}
            return self._layout.unpack(blocks)
        for dtype, block in self._blocks.items():
            rows = out.blocks[dtype]
            if rows.shape != (batch_size, block.shape[1]):
                raise ValueError(f"`out` must be an earlier batch of {batch_size} from this buffer.")
            if self.device == self.storage_device:
                torch.index_select(block, 0, index, out=rows)
            else:
                rows.copy_(block.index_select(0, index))
        return out

    def state_dict(self) -> dict[str, Any]:
        """The filled rows, as views, and the count of transitions ever added."""
        return {
            "added": int(self._added),
            "capacity": self.capacity,
            "fields": self._describe_fields(),
            "blocks": {str(dtype): block[: len(self)] for dtype, block in self._blocks.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, own = (state["capacity"], state["fields"]), (self.capacity, self._describe_fields())
        if saved != own:
            raise ValueError(f"The saved buffer's capacity and fields are {saved}, but this one's are {own}.")
        self._added.fill_(state["added"])
        self._empty = state["added"] == 0
        for dtype, block in self._blocks.items():
            block[: len(self)] = state["blocks"][str(dtype)]

    def _describe_fields(self) -> list[tuple[str, tuple[int, ...], str]]:
        return [(name, field.shape, str(field.dtype)) for name, field in self._layout.fields.items()]

    def _require_room(self, count: int) -> None:
        if count > self.capacity:
            raise BufferSizeError(
                f"One step of {count:,} environments does not fit in a buffer of {self.capacity:,} transitions: "
                "raise the capacity (--buffer-size)."
            )
