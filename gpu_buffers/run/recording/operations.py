"""torch's operations as statements, one row each. An operation without a row runs through torch.

A row serves every overload of its name, in place or not. It may name any argument of the overload's schema, and one
that it does not name must have its default.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .statements import (
    Builder,
    Failure,
    Statement,
    Unsupported,
    broadcast,
    c_type,
    expanded,
    narrowed,
    permuted,
    position,
    reshaped,
    spliced,
)
from .trace import Operation, View, leaves

# Multiplications in the largest float32 product that our own kernel makes, and in the largest of another dtype.
LARGEST_PRODUCT, LARGEST_PLAIN_PRODUCT = 2**30, 2**14
# The results' views already say all that these do.
DESCRIBE_RESULTS = {
    "out",
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "keepdim",
    "size",
}

# In the dtype that the operands promote to.
ARITHMETIC = {
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "{self} <= 0 ? 0 - {self} : {self}",
    "sign": "({self} > 0) - ({self} < 0)",
    "sgn": "({self} > 0) - ({self} < 0)",
    "relu": "{self} < 0 ? 0 : {self}",
    "maximum": "MAX({self}, {other})",
    "minimum": "MIN({self}, {other})",
    "clamp_min": "MAX({self}, {min})",
    "clamp_max": "MIN({self}, {max})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
}
# The same, but integers become floats.
REAL = {
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "sqrt": "__builtin_sqrt{f}({self})",
    "rsqrt": "1 / __builtin_sqrt{f}({self})",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "__builtin_fabs{f}({weight}) < 0.5f ? {self} + {weight} * ({end} - {self})"
    " : {end} - ({end} - {self}) * (1 - {weight})",
    "atan2": "__builtin_atan2{f}({self}, {other})",
    "silu": "{self} * sigmoid_{T}({self})",
    "softplus": "{self} * {beta} > {threshold} ? {self} : log1p_{T}(exp_{T}({self} * {beta})) / {beta}",
    "elu": "{self} > 0 ? {self} * {scale} : expm1_{T}({self} * {input_scale}) * ({alpha} * {scale})",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "softplus_backward": "{grad_output} * ({self} * {beta} > {threshold} ? 1 : sigmoid_{T}({self} * {beta}))",
    **{name: f"{name}_{{T}}({{self}})" for name in "exp expm1 log log1p sigmoid tanh".split()},
    **{name: f"__builtin_{name}{{f}}({{self}})" for name in "sin cos tan asin acos atan asinh erf".split()},
}
# The same, with a bool for a result.
TESTS = {
    **{
        name: f"{{self}} {sign} {{other}}"
        for name, sign in zip("eq ne lt le gt ge".split(), "== != < <= > >=".split(), strict=True)
    },
    "isnan": "{self} != {self}",
    "isinf": "({self} == INF) | ({self} == -INF)",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
    "logical_xor": "({self} != 0) ^ ({other} != 0)",
}
# In the result's dtype.
SELECTIONS = {"where": "{condition} ? {self} : {other}", "masked_fill": "{mask} ? {value} : {self}"}
# These round nothing.
MOVES = {
    *SELECTIONS,
    *"clone copy _to_copy cat stack repeat constant_pad_nd index index_select gather embedding".split(),
    *"index_copy index_put scatter fill zeros_like ones_like full_like empty_like rand_like randn_like".split(),
    *"new_zeros new_ones new_full new_empty".split(),
}
ROWS: dict[str, Callable[..., object]] = {}


def lower(op: Operation) -> list[Statement] | None:
    """None if the operation is left to torch."""
    if op.on_host or op.function.namespace != "aten" or not is_regular(op):
        return None
    name = op.function._opname
    name = name if name.endswith("__") else name.removesuffix("_")
    given = dict(zip((each.name for each in op.function._schema.arguments), op.args, strict=False)) | op.kwargs
    defaults = {each.name: each.default_value for each in op.function._schema.arguments if each.has_default_value()}
    arguments = defaults | given
    if name not in ROWS or (len(op.written) > 1 and not name.startswith("_f")):
        return None
    used = parameters(ROWS[name])
    if any(key not in used | DESCRIBE_RESULTS and value != defaults.get(key, ...) for key, value in given.items()):
        return None
    builder = Builder(op.line)
    try:
        ROWS[name](builder, op.results, **{key: value for key, value in arguments.items() if key in used})
    except Unsupported:
        return None
    return builder.statements


def is_regular(op: Operation) -> bool:
    """Whether it has elements, and its result cannot depend on the order in which they are visited."""
    views = op.views()
    for out in op.written:
        reach = 0
        for stride, size in sorted(pair for pair in zip(out.strides, out.shape, strict=True) if pair[1] > 1):
            if stride <= reach:
                return False
            reach += stride * (size - 1)
        for view in views:
            if (
                view.buffer is out.buffer
                and view != out
                and span(view)[0] < span(out)[1]
                and span(out)[0] < span(view)[1]
            ):
                return False
    return all(view.size for view in (leaves(View, op.results) if op.function._opname == "cat" else views))


def span(view: View) -> tuple[int, int]:
    """In bytes."""
    last = view.offset + sum(stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True))
    return view.offset * view.dtype.itemsize, (last + 1) * view.dtype.itemsize


@functools.cache
def parameters(function: Any) -> set[str]:
    return getattr(function, "names", None) or set(list(inspect.signature(function).parameters)[2:])


def row(names: str, **fixed: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        ROWS.update(dict.fromkeys(names.split(), functools.partial(function, **fixed)))
        return function

    return register


def promoted(*operands: Any) -> torch.dtype:
    """Tensors with axes decide, then those without, then numbers. A later kind counts if its category is higher."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, View):
            c_type(x.dtype)
            ranks[not x.shape].append(x.dtype)
        else:
            ranks[2].append({bool: torch.bool, int: torch.int64}.get(type(x), torch.get_default_dtype()))
    dtypes = [functools.reduce(torch.promote_types, rank) for rank in ranks if rank]
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def pointwise(code: str, table: dict[str, str]) -> Callable[..., object]:
    def lower_it(b: Builder, out: View, **operands: Any) -> None:
        if len(operands) < len(lower_it.names):  # type: ignore[attr-defined]
            raise Unsupported
        within = (
            out.dtype
            if table is SELECTIONS
            else promoted(*[x for n, x in operands.items() if n not in ("alpha", "value")])
        )
        within = real(within) if table is REAL else within
        b.map(code, out, within, torch.bool if table is TESTS else None, **operands)

    lower_it.names = set(re.findall(r"{(\w\w+)}", code))  # type: ignore[attr-defined]
    return lower_it


for table in (ARITHMETIC, REAL, TESTS, SELECTIONS):
    ROWS.update({name: pointwise(code, table) for name, code in table.items()})


@row("bitwise_not")
def invert(b: Builder, out: View, self: View) -> None:
    b.map("!{x}" if self.dtype == torch.bool else "~{x}", out, x=self)


@row("floor", name="floor")
@row("ceil", name="ceil")
@row("trunc", name="trunc")
@row("round", name="rint")
def rounding(b: Builder, out: View, self: View, name: str) -> None:
    b.map(f"__builtin_{name}{{f}}({{x}})" if self.dtype.is_floating_point else "{x}", out, x=self)


@row("clamp")
def clamp(b: Builder, out: View, self: View, min: Any, max: Any) -> None:
    within = promoted(*[x for x in (self, min, max) if x is not None])
    if min is not None:
        self = b.map("MAX({x}, {low})", out if max is None else None, within, x=self, low=min)
    if max is not None:
        b.map("MIN({x}, {high})", out, within, x=self, high=max)


@row("remainder", name="remainder")
@row("floor_divide", name="quotient")
def divide(b: Builder, out: View, self: Any, other: Any, name: str) -> None:
    if (within := promoted(self, other)).is_floating_point:
        b.map(f"{name}_{{T}}({{x}}, {{y}})", out, within, x=self, y=other)
    else:
        failure = Failure("{y} == 0", RuntimeError, "ZeroDivisionError") if isinstance(other, View) else None
        b.map(f"{name}_int({{x}}, {{y}})", out, within, failure=failure, x=self, y=other)


@row("pow")
def power(b: Builder, out: View, self: Any, exponent: Any) -> None:
    within = promoted(self, exponent)
    simple = {0: "1", 1: "{x}", 2: "{x} * {x}", 3: "{x} * {x} * {x}", -1: "1 / {x}", -2: "1 / ({x} * {x})"}
    simple |= {0.5: "__builtin_sqrt{f}({x})", -0.5: "1 / __builtin_sqrt{f}({x})"}  # type: ignore[dict-item]
    if not (within.is_floating_point or exponent in (0, 1, 2, 3)) or within == torch.bool:
        raise Unsupported
    b.map(simple.get(exponent, "__builtin_pow{f}({x}, {y})"), out, within, x=self, y=exponent)


@row("elu_backward")
def elu_backward(
    b: Builder,
    out: View,
    grad_output: View,
    alpha: Any,
    scale: Any,
    input_scale: Any,
    is_result: bool,
    self_or_result: View,
) -> None:
    slope = "({x} + {a})" if is_result else "{a} * exp_{T}({x} * {i})"
    code = f"{{x}} <= 0 ? {{g}} * {{i}} * {slope} : {{g}} * {{s}}"
    b.map(code, out, g=grad_output, x=self_or_result, a=alpha * scale, s=scale, i=input_scale)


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


@row("_assert_async")
def require(b: Builder, out: None, self: View, assert_msg: str = "A tensor was asserted to be true") -> None:
    b.map("{x}", failure=Failure("{x} == 0", RuntimeError, assert_msg.rstrip(".")), x=self)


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


def multiply(b: Builder, left: View, right: View) -> View:
    """[batch, rows, depth] by [batch, depth, columns]. Either may lack its batch."""
    left, right = (spliced(x, 0, 0, [1] * (3 - len(x.shape))) for x in (left, right))
    (batch, rows, depth), columns = left.shape, right.shape[2]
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


@row("_foreach_lerp")
def lerp_each(b: Builder, out: Any, self: Sequence[View], tensors1: Sequence[View], weight: Any = None) -> None:
    if not isinstance(weight, float | int):
        raise Unsupported
    for target, start, end in zip(out or self, self, tensors1, strict=True):
        ROWS["lerp"](b, target, self=start, end=end, weight=weight)


@row("_fused_adam")
def adam(
    b: Builder, out: None, self: Any, grads: Any, exp_avgs: Any, exp_avg_sqs: Any, max_exp_avg_sqs: Any, state_steps: Any,
    lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float, amsgrad: bool, maximize: bool,
) -> None:  # fmt: skip
    if out or weight_decay or amsgrad or maximize:
        raise Unsupported

    @functools.cache
    def corrections(steps: View, dtype: torch.dtype) -> tuple[View, View]:
        rate = b.map(
            "{lr} / (1 - __builtin_pow({beta}, {t}))", b.new((), dtype), torch.float64, t=steps, lr=lr, beta=beta1
        )
        code = "1 / __builtin_sqrt(1 - __builtin_pow({beta}, {t}))"
        return rate, b.map(code, b.new((), dtype), torch.float64, t=steps, beta=beta2)

    for weights, g, mean, square, steps in zip(self, grads, exp_avgs, exp_avg_sqs, state_steps, strict=True):
        # torch's kernel walks the memory of all four alike, whatever their strides.
        if len({expanded(x, x.shape).strides for x in (weights, g, mean, square)}) > 1 or steps.shape:
            raise Unsupported
        rate, scale = corrections(steps, weights.dtype)
        ROWS["lerp"](b, mean, self=mean, end=g, weight=1 - beta1)
        b.map("{v} * {keep} + {rest} * {g} * {g}", square, v=square, g=g, keep=beta2, rest=1 - beta2)
        code = "{w} - {rate} * {m} / (__builtin_sqrt{f}({v}) * {scale} + {eps})"
        b.map(code, weights, w=weights, m=mean, v=square, rate=rate, scale=scale, eps=eps)
