"""Operations on each element alone, and the optimiser steps that are made of them."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...trace import View
from ..statements import (
    Builder,
    Failure,
    Unsupported,
    c_type,
    expanded,
)
from .table import ROWS, row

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


@row("gelu", code="{x} * {cdf}")
@row("gelu_backward", code="{g} * ({cdf} + {x} * 0.3989422804014327f * exp_f32(-0.5f * {x} * {x}))")
def gelu(b: Builder, out: View, self: View, code: str, grad_output: Any = 0) -> None:
    if self.dtype != torch.float32:
        raise Unsupported
    b.map(code, out, x=self, cdf=b.map("normal_cdf_f32({x})", x=self), g=grad_output)


@row("silu_backward")
def silu_backward(b: Builder, out: View, grad_output: View, self: View) -> None:
    b.map("{g} * {s} * (1 + {x} * (1 - {s}))", out, g=grad_output, s=b.map("sigmoid_{T}({x})", x=self), x=self)


@row("leaky_relu_backward")
def leaky_backward(
    b: Builder, out: View, grad_output: View, self: View, negative_slope: Any, self_is_result: bool
) -> None:
    b.map("{x} > 0 ? {g} : {g} * {slope}", out, g=grad_output, x=self, slope=negative_slope)


@row("_assert_async")
def require(b: Builder, out: None, self: View, assert_msg: str = "A tensor was asserted to be true") -> None:
    b.map("{x}", failure=Failure("{x} == 0", RuntimeError, assert_msg.rstrip(".")), x=self)


@row("_foreach_lerp")
def lerp_each(b: Builder, out: Any, self: Sequence[View], tensors1: Sequence[View], weight: Any = None) -> None:
    if not isinstance(weight, float | int):
        raise Unsupported
    for target, start, end in zip(out or self, self, tensors1, strict=True):
        ROWS["lerp"](b, target, self=start, end=end, weight=weight)


@row("_fused_adam")
def adam(
    b: Builder, out: None, self: Any, grads: Any, exp_avgs: Any, exp_avg_sqs: Any, max_exp_avg_sqs: Any,
    state_steps: Any, lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float, amsgrad: bool,
    maximize: bool,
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
