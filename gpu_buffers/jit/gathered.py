"""A replay's outputs as parts of one tensor, so that whoever logs them can take them all at once."""

import functools
from collections.abc import Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

MOST_GATHERED = 2**11


@functools.lru_cache(256)
def starts_of(sizes: tuple[int, ...]) -> np.ndarray:
    """Two rows: where each part starts, and its size."""
    return np.array([np.cumsum([0, *sizes[:-1]]), sizes])


class Layout(NamedTuple):
    names: tuple[str, ...]
    starts: np.ndarray
    places: list[tuple[Any, ...]]
    """The arguments of `as_strided` for each."""

    @classmethod
    def of(cls, outputs: Mapping[str, Any]) -> "Layout":
        starts = starts_of(tuple(each.size for each in outputs.values()))
        like = [torch.empty(each.shape, device="meta") for each in outputs.values()]
        places = [(tuple(x.shape), x.stride(), start) for x, start in zip(like, starts[0].tolist(), strict=True)]
        return cls(tuple(outputs), starts, places)


class Gathered(dict[str, Tensor]):
    whole: Tensor
    layout: Layout
    parts: list[Tensor] | None = None

    @classmethod
    def cut(cls, whole: Tensor, layout: Layout) -> "Gathered":
        parts = [whole.as_strided(*place) for place in layout.places]
        made = cls(zip(layout.names, parts, strict=True))
        made.whole, made.layout, made.parts = whole, layout, parts
        return made

    def is_as_cut(self) -> bool:
        """Whether no entry has been added, renamed, replaced or removed."""
        return bool(self.parts and tuple(self) == self.layout.names and all(map(is_, self.values(), self.parts)))


_pytree.register_pytree_node(
    Gathered, lambda x: ([*x.values()], [*x]), lambda values, names: dict(zip(names, values, strict=True))
)
