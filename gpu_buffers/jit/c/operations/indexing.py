"""Reading and writing at the places that a tensor of indices names."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...trace import View
from ..statements import (
    Builder,
    Unsupported,
    broadcast,
    expanded,
    permuted,
    reshaped,
    spliced,
)
from .table import row


def along(b: Builder, x: View, dim: int, index: View) -> tuple[View, View]:
    """`x` and offsets into it, both shaped as `x.index_select(dim, index)` would be, with the axes of `index`."""
    if not x.shape:
        raise Unsupported
    axis = dim % len(x.shape)
    start, offsets = spliced(x, axis, 1, index.shape), b.offsets(index, x, axis)
    return start, expanded(spliced(offsets, len(index.shape), 0, [1] * (len(x.shape) - axis - 1)), start.shape)


def elementwise(b: Builder, x: View, dim: int, index: View) -> tuple[View, View]:
    """The same for `x.gather(dim, index)`."""
    if not x.shape or len(x.shape) != len(index.shape):
        raise Unsupported
    return spliced(x, dim % len(x.shape), 1, [1])._replace(shape=index.shape), b.offsets(index, x, dim)


def indexed(b: Builder, x: View, indices: Sequence[View | None]) -> tuple[View, View]:
    """The same for `x[indices]`."""
    axes = [axis for axis, index in enumerate(indices) if index]
    parts = [b.offsets(index, x, axis, wraps=True) for axis, index in enumerate(indices) if index]
    offsets = functools.reduce(lambda first, second: b.map("{x} + {y}", x=first, y=second), parts)
    if axes[-1] - axes[0] >= len(axes):  # indices with a slice between them put their axes first
        x, axes = permuted(x, sorted(range(len(x.shape)), key=lambda axis: axis not in axes)), list(range(len(axes)))
    start = spliced(x, axes[0], len(axes), broadcast([part.shape for part in parts]))
    return start, expanded(spliced(offsets, len(offsets.shape), 0, [1] * (len(x.shape) - axes[-1] - 1)), start.shape)


@row("index_select", places=along)
@row("gather", places=elementwise)
def gather(b: Builder, out: View, self: View, dim: int, index: View, places: Any, sparse_grad: bool = False) -> None:
    start, offsets = places(b, self, dim, index)
    b.add("gather", reshaped(out, start.shape), "{0}", start, offsets)


@row("embedding")
def embedding(b: Builder, out: View, weight: View, indices: View, padding_idx: int) -> None:
    gather(b, out, weight, 0, indices, along)


@row("index")
def index(b: Builder, out: View, self: View, indices: Sequence[View | None]) -> None:
    b.add("gather", out, "{0}", *indexed(b, self, indices))


def scatter(b: Builder, out: View, self: View, places: tuple[View, View], value: View, adds: bool) -> None:
    if value.dtype != out.dtype or (adds and out.dtype == torch.bool) or len(value.shape) > len(places[0].shape):
        raise Unsupported
    if out != self:
        b.copy(self, out)
    b.add("scatter", places[0], "{own} + {0}" if adds else "{0}", expanded(value, places[0].shape), places[1])


@row("index_copy", adds=False)
@row("index_add", adds=True)
def write_along(b: Builder, out: View, self: View, dim: int, index: View, source: View, adds: bool) -> None:
    scatter(b, out, self, along(b, out, dim, reshaped(index, [index.size])), source, adds)


@row("scatter", adds=False)
@row("scatter_add", adds=True)
def write_elements(
    b: Builder, out: View, self: View, dim: int, index: View, adds: bool, src: Any = None, value: Any = None
) -> None:
    places = elementwise(b, out, dim, index)
    scatter(b, out, self, places, src._replace(shape=index.shape) if src else b.copy(value, b.new((), out.dtype)), adds)


@row("index_put")
def write_indexed(b: Builder, out: View, self: View, indices: Any, values: View, accumulate: bool) -> None:
    scatter(b, out, self, indexed(b, out, indices), values, accumulate)


@row("index_fill")
def fill_along(b: Builder, out: View, self: View, dim: int, index: View, value: Any) -> None:
    """What newer releases of torch make of `x[index] = number`."""
    if not self.shape:
        raise Unsupported
    indices = [*[None] * (dim % len(self.shape)), reshaped(index, [index.size])]
    write_indexed(b, out, self, indices, b.copy(value, b.new((), out.dtype)), False)
