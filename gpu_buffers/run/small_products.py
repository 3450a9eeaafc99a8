"""A compiler pass for CPU: tiny matrix products become loops that fuse with their neighbours."""

from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern

aten = torch.ops.aten
# Up to this many multiplications, calling the matrix library takes longer than the arithmetic.
MAX_MULTIPLICATIONS = 2**15
PATTERNS: Any = PatternMatcherPass()


def is_small(match: Match) -> bool:
    left, right = (node.meta["val"] for node in match.args[-2:])
    return not match.kwargs and left.dtype == torch.float32 and left.numel() * right.shape[1] <= MAX_MULTIPLICATIONS


def as_sum(*operands: torch.Tensor) -> torch.Tensor:
    *bias, left, right = operands
    product = (left[:, :, None] * right).sum(1)
    return product + bias[0] if bias else product


for operation in (aten.mm.default, aten.addmm.default):
    register_graph_pattern(CallFunctionVarArgs(operation), extra_check=is_small, pass_dict=PATTERNS)(
        lambda match, *operands: match.replace_by_example(as_sum, operands)
    )


class FuseSmallProducts(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        PATTERNS.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
