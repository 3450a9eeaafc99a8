"""Sums, extremes and matrix products, and what is built from them."""

from collections.abc import Sequence
from typing import Any

import torch

from ...trace import View
from ..compiler import multiplies_pairs
from ..statements import (
    Builder,
    Unsupported,
    permuted,
    position,
    reshaped,
    spliced,
)
from .bfloat16 import as_bits, widened
from .table import ROWS, row

# Multiplications in the largest float32 product that our own kernel makes, and in the largest of another dtype.
LARGEST_PRODUCT, LARGEST_PLAIN_PRODUCT = 2**30, 2**14
SMALLEST_IN_PAIRS = 16


def axes_of(x: View, dim: Any) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim
    return [axis % max(len(x.shape), 1) for axis in listed] if listed else list(range(len(x.shape)))


def as_dtype(b: Builder, x: View, dtype: torch.dtype) -> View:
    return x if x.dtype == dtype else b.copy(x, b.new(x.shape, dtype, x))


def total(b: Builder, x: View, axes: Sequence[int], code: str = "{x}", out: View | None = None, **numbers: Any) -> View:
    """A function of the sum, which is `{x}`, and of the number of its terms, `{n}`. It keeps its axes."""
    summed = b.reduce("sum", x, axes)
    out = reshaped(out, summed.shape) if out else b.new(summed.shape, x.dtype, summed)
    return b.map(code, out, x=summed, n=x.size // summed.size, **numbers)


@row("sum", code="{x}")
@row("mean", code="{x} / {n}")
def add_up(b: Builder, out: View, self: View, code: str, dim: Any = None) -> None:
    total(b, as_dtype(b, self, out.dtype), axes_of(self, dim), code, out)


@row("var", code="{x} / {freedom}")
@row("std", code="__builtin_sqrt({x} / {freedom})")
def spread(b: Builder, out: View, self: View, code: str, dim: Any = None, correction: Any = None) -> None:
    x, axes = as_dtype(b, self, torch.float64), axes_of(self, dim)
    squares = b.map("({x} - {mean}) * ({x} - {mean})", x=x, mean=total(b, x, axes, "{x} / {n}"))
    total(b, squares, axes, code, out, freedom=max(0, x.size // out.size - (1 if correction is None else correction)))


@row("linalg_vector_norm")
def norm(b: Builder, out: View, self: View, ord: Any, dim: Any) -> None:
    if ord != 2:
        raise Unsupported
    total(b, b.map("{x} * {x}", within=out.dtype, x=self), axes_of(self, dim), "__builtin_sqrt{f}({x})", out)


@row("any", how="MAX", truth=True)
@row("all", how="MIN", truth=True)
@row("amax max", how="MAX")
@row("amin min", how="MIN")
@row("argmax", how="MAX", only_index=True)
@row("argmin", how="MIN", only_index=True)
def extreme(
    b: Builder, out: Any, self: View, how: str, dim: Any = None, truth: bool = False, only_index: bool = False
) -> None:
    if truth and dim == []:
        raise Unsupported
    value, index = (None, out) if only_index else (out, None) if isinstance(out, View) else out
    best = b.reduce(how, as_dtype(b, self, torch.bool) if truth else self, axes := axes_of(self, dim))
    if value:
        b.copy(best, reshaped(value, best.shape))
    if index:  # the first of a tie, or the first NaN
        places = position(self.shape, None if dim is None else axes[0])
        wins = b.map("({x} == {best}) | ({x} != {x})", gives=torch.bool, x=self, best=best)
        first = b.map(
            "{mask} ? {i} : {n}", b.new(self.shape, places.dtype, self), places.dtype, mask=wins, i=places, n=self.size
        )
        b.copy(b.reduce("MIN", first, axes), reshaped(index, best.shape))


@row("cumsum")
def cumsum(b: Builder, out: View, self: View, dim: int) -> None:
    if not self.shape or out.dtype == torch.bool:
        raise Unsupported
    order = sorted(range(len(self.shape)), key=lambda axis: axis == dim % len(self.shape))
    b.add("scan", permuted(out, order), "{own} + {0}", permuted(as_dtype(b, self, out.dtype), order), initial="0")


@row("_softmax", log=False)
@row("_log_softmax", log=True)
def softmax(b: Builder, out: View, self: View, dim: int, half_to_float: bool, log: bool) -> None:
    shifted = b.map("{x} - {most}", x=self, most=b.reduce("MAX", self, axes := axes_of(self, dim)))
    powers = b.map("exp_{T}({x})", x=shifted)
    if log:
        b.map("{x} - {y}", out, x=shifted, y=b.map("log_{T}({x})", x=total(b, powers, axes)))
    else:
        b.map("{x} * {y}", out, x=powers, y=total(b, powers, axes, "1 / {x}"))


@row("_softmax_backward_data", terms="{g} * {y}", code="{y} * ({g} - {sum})")
@row("_log_softmax_backward_data", terms="{g}", code="{g} - exp_{T}({y}) * {sum}")
def softmax_backward(
    b: Builder, out: View, grad_output: View, output: View, dim: int, input_dtype: Any, terms: str, code: str
) -> None:
    b.map(code, out, y=output, g=grad_output, sum=total(b, b.map(terms, y=output, g=grad_output), axes_of(out, dim)))


@row("native_layer_norm")
def layer_norm(b: Builder, out: Any, input: View, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> None:
    axes = range(len(input.shape) - len(normalized_shape), len(input.shape))
    centred = b.map("{x} - {mean}", x=input, mean=total(b, input, axes, "{x} / {n}", out[1]))
    scale = total(b, b.map("{x} * {x}", x=centred), axes, "1 / __builtin_sqrt{f}({x} / {n} + {eps})", out[2], eps=eps)
    b.map("{x} * {scale} * {weight} + {bias}", out[0], x=centred, scale=scale, weight=weight or 1, bias=bias or 0)


@row("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    out: Any,
    grad_out: View,
    input: View,
    normalized_shape: Any,
    mean: View,
    rstd: View,
    weight: Any,
    bias: Any,
    output_mask: Any,
) -> None:
    outer = range(len(input.shape) - len(normalized_shape))
    axes = range(len(outer), len(input.shape))
    unit = b.map("({x} - {mean}) * {scale}", x=input, mean=mean, scale=rstd)
    if out[0]:
        g = b.map("{g} * {weight}", g=grad_out, weight=weight or 1)
        level, slope = (total(b, x, axes, "{x} / {n}") for x in (g, b.map("{g} * {x}", g=g, x=unit)))
        b.map("({g} - {level} - {x} * {slope}) * {scale}", out[0], g=g, level=level, x=unit, slope=slope, scale=rstd)
    if out[1]:
        total(b, b.map("{g} * {x}", g=grad_out, x=unit), outer, out=out[1])
    if out[2]:
        total(b, grad_out, outer, out=out[2])


def paired(b: Builder, x: View, axis: int) -> View:
    """Each two bfloat16 along that axis as one int32."""
    shape = tuple(size // 2 if number == axis else size for number, size in enumerate(x.shape))
    others = [stride for number, stride in enumerate(x.strides) if number != axis and x.shape[number] > 1]
    if x.strides[axis] == 1 and not any(each % 2 for each in (x.offset, *others)):
        strides = tuple(1 if number == axis else stride // 2 for number, stride in enumerate(x.strides))
        return View(x.buffer, torch.int32, x.offset // 2, shape, strides)
    even = as_bits(x)._replace(shape=shape, strides=tuple(s * (1 + (n == axis)) for n, s in enumerate(x.strides)))
    odd = even._replace(offset=x.offset + x.strides[axis])
    return b.map("({low} & 0xffff) | {high} * 65536", within=torch.int32, low=even, high=odd)


def multiply(b: Builder, left: View, right: View) -> View:
    """[batch, rows, depth] by [batch, depth, columns]. Either may lack its batch."""
    left, right = (spliced(x, 0, 0, [1] * (3 - len(x.shape))) for x in (left, right))
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if left.dtype == torch.bfloat16:
        if torch.cpu._is_amx_tile_supported() and rows * depth * columns >= 2**18:  # torch's kernel then beats ours
            raise Unsupported
        if (
            multiplies_pairs()
            and depth % 2 == 0
            and min(rows, depth, columns) >= SMALLEST_IN_PAIRS
            and left.size * columns <= batch * LARGEST_PRODUCT
        ):
            return b.add(
                "product", b.new((batch, rows, columns), torch.float32), "", paired(b, left, 2), paired(b, right, 1)
            )
        left, right = widened(b, left), widened(b, right)
    if depth == 1:
        return b.map("{x} * {y}", b.new((batch, rows, columns), left.dtype), x=left, y=right)
    if left.dtype == torch.float32 and rows * depth * columns <= LARGEST_PRODUCT:
        return b.add("product", b.new((batch, rows, columns), left.dtype), "", left, right)
    if left.size * columns > LARGEST_PLAIN_PRODUCT:
        raise Unsupported
    terms = b.map("{x} * {y}", x=spliced(left, 3, 0, [1]), y=spliced(right, 1, 0, [1]))
    return reshaped(total(b, terms, [2]), (batch, rows, columns))


@row("mm bmm mv")
def product(b: Builder, out: View, self: View, mat2: Any = None, vec: Any = None) -> None:
    b.copy(reshaped(multiply(b, self, mat2 or spliced(vec, 1, 0, [1])), out.shape), out)


@row("addmm baddbmm")
def affine(b: Builder, out: View, self: View, beta: Any, alpha: Any, **factors: View) -> None:
    if beta == 0 or alpha == 0:  # torch then does not read that side, so its NaNs do not spread
        raise Unsupported
    result = reshaped(multiply(b, *factors.values()), out.shape)
    b.map("{alpha} * {x} + {beta} * {bias}", out, x=result, bias=self, alpha=alpha, beta=beta)


for name in ("addmm", "baddbmm"):
    ROWS[name].names = {"self", "beta", "alpha", "mat1", "mat2", "batch1", "batch2"}  # type: ignore[attr-defined]
