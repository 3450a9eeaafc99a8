"""Named fields packed side by side, so that one gather fetches a whole transition."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    stop: int


class Batch(dict[str, Tensor]):
    """Fields by name. They are views of `blocks`, which is what `sample(n, out=batch)` refills."""

    blocks: dict[torch.dtype, Tensor]


class RowLayout:
    """Where each field lies in a row. Fields of one dtype share a block of shape [rows, width]."""

    def __init__(self, example: Mapping[str, Tensor]) -> None:
        if not example:
            raise ValueError("The example holds no field.")
        self.fields: dict[str, Field] = {}
        self.widths: dict[torch.dtype, int] = {}
        for name, value in example.items():
            if not isinstance(value, Tensor) or value.dim() == 0:
                raise ValueError(f"Example field {name!r} must be a tensor whose first axis is the environments.")
            start = self.widths.get(value.dtype, 0)
            self.widths[value.dtype] = stop = start + value.shape[1:].numel()
            self.fields[name] = Field(tuple(value.shape[1:]), value.dtype, start, stop)
        counts = {name: len(value) for name, value in example.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"The example's fields differ in their first axis, the environments: {counts}.")
        self.row_bytes = sum(width * dtype.itemsize for dtype, width in self.widths.items())

    def allocate(self, rows: int, device: torch.device) -> dict[torch.dtype, Tensor]:
        return {dtype: torch.empty(rows, width, dtype=dtype, device=device) for dtype, width in self.widths.items()}

    def check(self, values: Mapping[str, Tensor], count: int | None = None) -> int:
        """How many rows the values hold, which must be `count` if that is given. Nothing is broadcast or cast."""
        if set(values) != set(self.fields):
            raise ValueError(f"This buffer stores {sorted(self.fields)}, but was given {sorted(values)}.")
        count = count or next(iter(values.values())).shape[0]
        for name, field in self.fields.items():
            value = values[name]
            if value.dtype != field.dtype:
                raise TypeError(f"Field {name!r} is stored as {field.dtype}, but was given {value.dtype}.")
            if tuple(value.shape) != (count, *field.shape):
                raise ValueError(f"Field {name!r} should have shape {(count, *field.shape)}, not {tuple(value.shape)}.")
        return count

    def pack(self, values: Mapping[str, Tensor]) -> dict[torch.dtype, Tensor]:
        """Fields [n, ...] that have been checked, to blocks [n, width]."""
        count = next(iter(values.values())).shape[0]
        columns: dict[torch.dtype, list[Tensor]] = {dtype: [] for dtype in self.widths}
        for name, field in self.fields.items():
            columns[field.dtype].append(values[name].detach().reshape(count, field.stop - field.start))
        return {dtype: torch.cat(parts, dim=1) for dtype, parts in columns.items()}

    def unpack(self, blocks: dict[torch.dtype, Tensor]) -> Batch:
        """Blocks [n, width] to fields [n, ...], without copying."""
        batch = Batch()
        batch.blocks = blocks
        for name, field in self.fields.items():
            block = blocks[field.dtype]
            batch[name] = block[:, field.start : field.stop].view(block.shape[0], *field.shape)
        return batch
