"""Operations that fill a tensor, or piece it together from others."""

from collections.abc import Sequence
from typing import Any

import torch

from ...trace import View
from ..statements import (
    Builder,
    Unsupported,
    narrowed,
    position,
    spliced,
)
from .table import row


@row("clone _to_copy")
def clone(b: Builder, out: View, self: Any) -> None:
    b.copy(self, out)


@row("copy")
def copy(b: Builder, out: View, self: View, src: Any) -> None:
    b.copy(src, out)


@row("zeros zeros_like new_zeros zero", value=0)
@row("ones ones_like new_ones", value=1)
@row("fill full full_like new_full scalar_tensor")
def fill(b: Builder, out: View, self: Any = None, value: Any = None, fill_value: Any = None, s: Any = None) -> None:
    b.copy(next(each for each in (value, fill_value, s) if each is not None), out)


@row("empty empty_like new_empty empty_strided new_empty_strided")
def empty(b: Builder, out: View, self: Any = None, stride: Any = None) -> None:
    """Nothing to do."""


@row("arange")
def arange(b: Builder, out: View, end: Any, start: Any = 0, step: Any = 1) -> None:
    if not (out.dtype.is_floating_point or all(isinstance(each, int) for each in (start, step))):
        raise Unsupported
    within = torch.float64 if out.dtype.is_floating_point else torch.int64
    b.map("{start} + {step} * {i}", out, within, i=position(out.shape, 0), start=start, step=step)


@row("cat", stacks=False)
@row("stack", stacks=True)
def cat(b: Builder, out: View, tensors: Sequence[View], dim: int, stacks: bool) -> None:
    axis, start = dim % len(out.shape), 0
    for part in (spliced(x, axis, 0, [1]) if stacks else x for x in tensors if x.size):
        b.copy(part, narrowed(out, axis, start, part.shape[axis]))
        start += part.shape[axis]


@row("constant_pad_nd")
def pad(b: Builder, out: View, self: View, pad: Sequence[int], value: Any) -> None:
    b.copy(value, out)
    for axis, before in zip(reversed(range(len(out.shape))), pad[::2], strict=False):
        if (size := min(self.shape[axis] + min(before, 0), out.shape[axis] - max(before, 0))) <= 0:
            return
        self, out = narrowed(self, axis, max(-before, 0), size), narrowed(out, axis, max(before, 0), size)
    b.copy(self, out)


@row("select_backward")
def select_backward(b: Builder, out: View, grad_output: View, input_sizes: Any, dim: int, index: int) -> None:
    b.copy(0, out)
    b.copy(
        spliced(grad_output, dim % len(out.shape), 0, [1]),
        narrowed(out, dim % len(out.shape), index % out.shape[dim], 1),
    )


@row("slice_backward")
def slice_backward(
    b: Builder, out: View, grad_output: View, input_sizes: Any, dim: int, start: int, end: int, step: int
) -> None:
    axis = dim % len(out.shape)
    part = narrowed(out, axis, slice(start, end, step).indices(out.shape[axis])[0], grad_output.shape[axis])
    b.copy(0, out)
    b.copy(grad_output, part._replace(strides=tuple(s * step if i == axis else s for i, s in enumerate(part.strides))))


@row("repeat")
def repeat(b: Builder, out: View, self: View, repeats: Sequence[int]) -> None:
    self = spliced(self, 0, 0, [1] * (len(repeats) - len(self.shape)))
    shape = tuple(size for pair in zip(repeats, self.shape, strict=True) for size in pair)
    strides = tuple(
        each for size, stride in zip(self.shape, out.strides, strict=True) for each in (size * stride, stride)
    )
    source = self._replace(shape=shape, strides=tuple(each for stride in self.strides for each in (0, stride)))
    b.copy(source, out._replace(shape=shape, strides=strides))
