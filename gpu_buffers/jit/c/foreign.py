"""A function that another compiler has made, as one of the runtime's kernels.

The operator `gatherrl::over_rows(address, tensors, grain)` changes each row of its tensors by itself. The function at
that address has a kernel's parameters. After it has failed, a call of the operator raises the error.
"""

from typing import NamedTuple

from ..trace import CPU, Operation, View
from .source import share


class Foreign(NamedTuple):
    body: int
    pointers: list[View]
    numbers: list[int]
    op: Operation


def foreign(op: Operation, threads: int) -> Foreign | None:
    if op.on_host or op.function.name() != "gatherrl::over_rows" or op.args[1][0].buffer.device != CPU:
        return None
    address, views, grain = op.args
    rows = views[0].shape[0]
    step = share(rows, max(1, min(rows // grain, 4 * threads)) if threads > 1 else 1)
    return Foreign(address, views, [1, share(rows, step), rows, step, 1, 1, *[0] * 9], op)
