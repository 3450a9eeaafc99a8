"""A compiler pass for CPU, which leaves to the matrix library only the products that it does well."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern

aten = torch.ops.aten
# Up to this size, calling the library takes longer than the arithmetic.
FEW_MULTIPLICATIONS = 2**15
PATTERNS: Any = PatternMatcherPass()


def is_cheap(match: Match) -> bool:
    left, right = (node.meta["val"] for node in match.args[-2:])
    cheap = left.shape[-1] == 1 or left.numel() * right.shape[-1] <= FEW_MULTIPLICATIONS
    return cheap and is_plain(match)


def is_plain(match: Match) -> bool:
    return not match.kwargs and match.args[-1].meta["val"].dtype == torch.float32


def as_loop(*operands: Tensor) -> Tensor:
    """Fuses with the operations before and after it."""
    *bias, left, right = operands
    product = (left[..., None] * right[..., None, :, :]).sum(-2)
    return product + bias[0] if bias else product


def with_bias_apart(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The library would first copy the bias all over the output. Apart, it fuses with the activation."""
    return (torch.mm if left.dim() == 2 else torch.bmm)(left, right) + bias


def rewrite(match: Match, *operands: Any) -> None:
    match.replace_by_example(as_loop if is_cheap(match) else with_bias_apart, operands)


for operations, check in (((aten.mm, aten.bmm), is_cheap), ((aten.addmm, aten.baddbmm), is_plain)):
    for operation in operations:
        register_graph_pattern(CallFunctionVarArgs(operation.default), check, pass_dict=PATTERNS)(rewrite)


class FuseProducts(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        PATTERNS.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
