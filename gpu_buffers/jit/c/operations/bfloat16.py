"""An operation on bfloat16 is its float32 row between two conversions, as in torch.

Within one loop the conversions cancel, so a chain of such operations is rounded only where it is stored.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...trace import Operation, View, leaves, replace
from ..statements import FROM_BF16, TO_BF16, Builder, Unsupported

# These move bits, which takes no conversion and reads no more of a large table than it must.
MOVES = set("index index_select gather embedding index_copy index_put scatter".split())
FACTORS = {"mm": "self mat2", "bmm": "self mat2", "addmm": "mat1 mat2", "baddbmm": "batch1 batch2"}


def needs_conversion(name: str, op: Operation) -> bool:
    return name not in MOVES and any(view.dtype == torch.bfloat16 for view in op.views())


def as_bits(x: View) -> View:
    return x._replace(dtype=torch.int16)


def widened(b: Builder, x: View) -> View:
    if x.dtype != torch.bfloat16:
        return x
    once = x._replace(
        shape=tuple(size if stride else min(size, 1) for size, stride in zip(x.shape, x.strides, strict=True))
    )
    wide = b.add("map", b.new(once.shape, torch.float32, once), FROM_BF16, as_bits(once))
    strides = tuple(stride * (size == own) for size, own, stride in zip(x.shape, wide.shape, wide.strides, strict=True))
    return wide._replace(shape=x.shape, strides=strides)


def in_float32(b: Builder, name: str, row: Callable[..., object], op: Operation, arguments: Mapping[str, Any]) -> None:
    """A product keeps its factors as they are, for an instruction that takes them so."""
    narrow = [view for view in leaves(View, op.results) if view.dtype == torch.bfloat16]
    if any(view.dtype == torch.bfloat16 and view not in narrow for view in op.written):
        raise Unsupported
    wide = {view: b.new(view.shape, torch.float32, view) for view in narrow}
    given = {
        key: value if key in FACTORS.get(name, "").split() else replace(View, lambda x: widened(b, x), value)
        for key, value in arguments.items()
    }
    if op.written and narrow and name.startswith(("index", "scatter")):  # they write only a part
        raise Unsupported
    row(b, replace(View, lambda x: wide.get(x, x), op.results), **given)
    for view, value in wide.items() if b.statements else ():
        b.add("map", as_bits(view), TO_BF16, value)
