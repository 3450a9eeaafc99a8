"""torch's operations as statements, one row each. An operation without a row runs through torch.

A row serves every overload of its name, in place or not. It may name any argument of the overload's schema, and one
that it does not name must have its default.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...trace import Operation, View, leaves
from ..statements import (
    Builder,
    Statement,
    Unsupported,
)
from .bfloat16 import in_float32, needs_conversion

# The results' views already say all that these do.
DESCRIBE_RESULTS = set("out dtype layout device pin_memory memory_format non_blocking keepdim size".split())
ROWS: dict[str, Callable[..., object]] = {}


def lower(op: Operation) -> list[Statement] | None:
    """None if the operation is left to torch."""
    if op.on_host or op.function.namespace != "aten":
        return None
    if not (op.written or op.draws) and isinstance(op.results, View) and not op.results.size:
        return []
    if not is_regular(op):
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
    builder, arguments = Builder(op.line), {key: value for key, value in arguments.items() if key in used}
    try:
        if needs_conversion(name, op):
            in_float32(builder, name, ROWS[name], op, arguments)
        else:
            ROWS[name](builder, op.results, **arguments)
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
        start, end = span(out)
        others = (span(view) for view in views if view.buffer is out.buffer and view != out)
        if any(first < end and start < last for first, last in others):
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
