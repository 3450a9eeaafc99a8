"""Where each attribute of a copy is, in a row of one of four tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCKS = ("reals", "wholes", "flags", "observations")
REALS, WHOLES, FLAGS, OBSERVATIONS = range(4)


class Field(NamedTuple):
    block: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> "Field | None":
        """None for what no copy can hold. A single bool is a whole number, since it may count up later."""
        if not isinstance(value, int | float | np.generic | np.ndarray):
            return None
        value = np.asarray(value)
        block = {"f": REALS, "i": WHOLES, "u": WHOLES, "b": FLAGS if value.shape else WHOLES}.get(value.dtype.kind)
        return None if block is None or not value.size else cls(block, value.shape)


class Layout:
    """A kernel sees a row as a record. `real` is the dtype of every number with a fraction."""

    def __init__(self, fields: Mapping[str, Field], real: Any, observed: Any) -> None:
        self.fields, self.dtypes = dict(fields), [np.dtype(each) for each in (real, np.int64, np.uint8, observed)]

    def records(self) -> list[np.dtype]:
        entries = [
            [(name, dtype, field.shape) for name, field in self.fields.items() if field.block == block]
            for block, dtype in enumerate(self.dtypes)
        ]
        return [
            np.dtype(own or [("_", dtype, ())], align=True) for own, dtype in zip(entries, self.dtypes, strict=True)
        ]

    def columns(self, name: str) -> slice:
        block, shape = self.fields[name]
        places: Any = self.records()[block].fields
        start = places[name][1] // self.dtypes[block].itemsize
        return slice(start, start + math.prod(shape))

    def pack(self, copies: Sequence[Mapping[str, Any]]) -> list[Tensor]:
        """A row for each copy, with zeros for the attributes that it lacks."""
        blocks = [np.zeros(len(copies), record) for record in self.records()]
        for row, values in enumerate(copies):
            for name in self.fields.keys() & values.keys():
                blocks[self.fields[name].block][name][row] = values[name]
        pairs = zip(blocks, self.dtypes, strict=True)
        return [torch.from_numpy(block.view(dtype).reshape(len(copies), -1)).clone() for block, dtype in pairs]

    def view(self, blocks: Sequence[Tensor], name: str) -> Tensor:
        """[copies, *shape]."""
        block, shape = self.fields[name]
        return blocks[block][:, self.columns(name)].view(-1, *shape)
