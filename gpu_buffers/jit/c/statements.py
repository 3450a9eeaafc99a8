"""The few kinds of loop that every operation is written in."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..trace import Buffer, Line, View

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
POSITION = Buffer(0)
"""A view of this is worth its own address, so it counts along its axes and takes no memory."""
TO_BF16, FROM_BF16 = "to_bf16({0})", "from_bf16({0})"
# Sums of more float32 terms than this are kept in float64. Along the innermost axis, it is that many in each lane.
SHORT_SUM, LANES = 32, 16
LARGE_SUM, PARTIAL_SUM = 4096, 16


class Unsupported(Exception):
    """This use of an operation is left to torch."""


class Failure(NamedTuple):
    condition: str
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Statement:
    """`target = code` at every position. The views all have one shape, and `{0}` in the code is the first source.

    map      as it says
    reduce   the target repeats along the summed axes; `{own}` is its value so far, at first `initial`
    scan     the same along the last axis, storing each value so far
    gather   the first source is read as many elements further on as the second says
    scatter  the target is written, and read as `{own}`, as many elements further on as the second source says
    product  of [batch, rows, depth] by [batch, depth, columns]; an int32 there is two bfloat16 along the depth
    """

    kind: str
    target: View
    code: str
    sources: tuple[View, ...]
    line: Line
    initial: str = ""
    failure: Failure | None = None


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    strides, size = [0] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if order is None else order)):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def memory_order(view: View) -> list[int]:
    """The axes from the outermost to the innermost."""
    axes = range(len(view.shape))
    repeats = any(size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True))
    return list(axes) if repeats else sorted(axes, key=lambda axis: -view.strides[axis])


def permuted(view: View, order: Sequence[int]) -> View:
    return view._replace(shape=tuple(view.shape[i] for i in order), strides=tuple(view.strides[i] for i in order))


def expanded(view: View, shape: Sequence[int]) -> View:
    strides = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    return view._replace(shape=tuple(shape), strides=(*[0] * (len(shape) - len(strides)), *strides))


def spliced(view: View, axis: int, count: int, sizes: Sequence[int]) -> View:
    """With `count` axes from `axis` on replaced by new ones, along which it repeats."""
    shape = (*view.shape[:axis], *sizes, *view.shape[axis + count :])
    return view._replace(shape=shape, strides=(*view.strides[:axis], *[0] * len(sizes), *view.strides[axis + count :]))


def narrowed(view: View, axis: int, start: int, size: int) -> View:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return view._replace(offset=view.offset + start * view.strides[axis], shape=shape)


def reshaped(view: View, shape: Sequence[int]) -> View:
    """Where only axes of size 1 come or go."""
    strides = iter([stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1])
    return view._replace(shape=tuple(shape), strides=tuple(next(strides) if size > 1 else 0 for size in shape))


def position(shape: Sequence[int], axis: int | None) -> View:
    """The index along that axis, or into the flattened whole."""
    strides = dense_strides(shape) if axis is None else tuple(int(each == axis) for each in range(len(shape)))
    return View(POSITION, torch.int32 if math.prod(shape) < 2**31 else torch.int64, 0, tuple(shape), strides)


def is_short_in_lanes(x: View, axes: Sequence[int]) -> bool:
    order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
    terms = math.prod(x.shape[axis] for axis in order if axis in axes)
    return bool(order) and order[-1] in axes and x.shape[order[-1]] % LANES == 0 and terms <= LANES * SHORT_SUM


def c_type(dtype: torch.dtype) -> str:
    if dtype not in TYPES:
        raise Unsupported
    return TYPES[dtype]


def literal(value: Any, dtype: torch.dtype) -> str:
    if not isinstance(value, int | float):
        raise Unsupported
    if dtype == torch.bool:
        return str(int(bool(value)))
    if isinstance(value, int) or (math.isfinite(value) and not dtype.is_floating_point):
        return f"(({c_type(dtype)})(i64){int(value) % 2**64}ull)"
    text = value.hex() if math.isfinite(value) else repr(value).upper()
    return f"(({c_type(dtype)}){text})"


def cast(code: str, source: torch.dtype, dtype: torch.dtype) -> str:
    c_type(source)
    if source == dtype:
        return code
    if dtype == torch.bool:
        return f"({code} != 0)"
    if source.is_floating_point and dtype.itemsize < 4:  # as torch does, through a wider integer
        return f"(({c_type(dtype)})({'i32' if source == torch.float32 else 'i64'}){code})"
    return f"(({c_type(dtype)}){code})"


class Builder:
    """Collects the statements of one operation."""

    def __init__(self, line: Line) -> None:
        self.statements: list[Statement] = []
        self.line = line

    def new(self, shape: Sequence[int], dtype: torch.dtype, like: View | None = None) -> View:
        strides = dense_strides(shape, memory_order(like) if like else None)
        return View(Buffer(math.prod(shape) * dtype.itemsize), dtype, 0, tuple(shape), strides)

    def add(self, kind: str, target: View, code: str, *sources: View, **details: Any) -> View:
        if target.dtype not in TYPES and all(x.dtype in (target.dtype, torch.int64) for x in sources) and code == "{0}":
            if target.dtype.itemsize != 2:
                raise Unsupported
            # Half-precision numbers can be moved as bits.
            target, first = (x._replace(dtype=torch.int16) for x in (target, sources[0]))
            sources = (first, *sources[1:])
        for view in (target, *sources):
            c_type(view.dtype)
        self.statements.append(Statement(kind, target, code, sources, self.line, **details))
        return target

    def map(
        self,
        code: str,
        /,
        out: View | None = None,
        within: torch.dtype | None = None,
        gives: torch.dtype | None = None,
        failure: Failure | None = None,
        **operands: Any,
    ) -> View:
        """`code` names its operands, which are views or numbers, and are first converted to the dtype `within`.

        That is by default the first view's. `{T}` is its C type and `{f}` its suffix for the C library. An operand
        named `mask` or `condition` stays as it is. The code's value has the dtype `gives`, by default the same.
        """
        views = {name: value for name, value in operands.items() if isinstance(value, View)}
        within = within or next(iter(views.values())).dtype
        if out is None:
            shape = broadcast([view.shape for view in views.values()])
            like = next((view for view in views.values() if view.shape == shape), None)
            out = self.new(shape, gives or within, like)
        words = {name: literal(value, within) for name, value in operands.items() if name not in views}
        for number, (name, view) in enumerate(views.items()):
            words[name] = cast(f"{{{number}}}", view.dtype, view.dtype if name in ("mask", "condition") else within)
        words |= {"T": c_type(within), "f": "f" * (within == torch.float32)}
        code = f"({code.format(**words)})"
        # C computes with ints where torch has narrower types.
        code = f"({code} != 0)" if (gives or within) == torch.bool else f"(({c_type(gives or within)}){code})"
        failure = failure and failure._replace(condition=failure.condition.format(**words))
        sources = [expanded(view, out.shape) for view in views.values()]
        return self.add("map", out, cast(code, gives or within, out.dtype), *sources, failure=failure)

    def copy(self, value: Any, out: View) -> View:
        if not isinstance(value, View):
            return self.add("map", out, literal(value, out.dtype))
        code = "{0}" if value.dtype == out.dtype else cast("{0}", value.dtype, out.dtype)
        return self.add("map", out, code, expanded(value, out.shape))

    def reduce(self, how: str, x: View, axes: Sequence[int]) -> View:
        """A sum, MAX or MIN that keeps its axes. A long sum of float32 is float64."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        rounds = how == "sum" and x.dtype == torch.float32 and not is_short_in_lanes(x, axes)
        if rounds and x.size >= LARGE_SUM:
            x = self.partial_sums(x, axes)
        wide = rounds and x.size > SHORT_SUM * math.prod(shape)
        result = self.new(shape, torch.float64 if wide else x.dtype, x)
        if how == "sum":
            code, initial = "{own} + {0}", "0"
        elif x.dtype.is_floating_point:
            code, initial = f"{how}({{own}}, {{0}})", "-INF" if how == "MAX" else "INF"
        else:
            least, most = (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
            code, initial = f"{how}({{own}}, {{0}})", literal(least if how == "MAX" else most, x.dtype)
        self.add("reduce", expanded(result, x.shape), code, x, initial=initial)
        return result

    def partial_sums(self, x: View, axes: Sequence[int]) -> View:
        """`x` with a few terms at a time summed in float32, which fills twice the lanes and converts nothing."""
        order = [axis for axis in memory_order(x) if x.shape[axis] > 1]
        axis = max(axes, key=x.shape.__getitem__, default=None)
        if axis is None or x.shape[axis] % PARTIAL_SUM or x.shape[axis] < 8 * PARTIAL_SUM:
            return x
        terms, rest, stride = PARTIAL_SUM, x.shape[axis] // PARTIAL_SUM, x.strides[axis]
        # The innermost axis stays whole and is not summed, so that it vectorises.
        innermost = axis == order[-1]
        if innermost and rest < PARTIAL_SUM:  # it would fill only part of a register
            terms, rest = rest, PARTIAL_SUM
        sizes = (terms, rest) if innermost else (rest, terms)
        strides = (*x.strides[:axis], sizes[1] * stride, stride, *x.strides[axis + 1 :])
        split = spliced(x, axis, 1, sizes)._replace(strides=strides)
        sums = self.new(
            [*x.shape[:axis], *((1, rest) if innermost else (rest, 1)), *x.shape[axis + 1 :]], x.dtype, split
        )
        self.add("reduce", expanded(sums, split.shape), "{own} + {0}", split, initial="0")
        return reshaped(sums, (*x.shape[:axis], rest, *x.shape[axis + 1 :]))

    def offsets(self, index: View, x: View, axis: int, wraps: bool = False) -> View:
        """How many elements into `x` each index along that axis lies. One out of range stops the program."""
        if index.dtype not in (torch.int64, torch.int32):
            raise Unsupported
        size = x.shape[axis]
        message = f"An index is out of range for an axis of size {size}"
        failure = Failure(f"({{i}} < {-size * wraps}) | ({{i}} >= {size})", IndexError, message)
        code = f"({{i}} < 0 ? {{i}} + {size} : {{i}})" if wraps else "{i}"
        return self.map(f"{code} * {x.strides[axis]}", within=torch.int64, failure=failure, i=index)


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    return tuple(map(max, zip([1] * rank, *[(*[1] * (rank - len(shape)), *shape) for shape in shapes], strict=True)))
