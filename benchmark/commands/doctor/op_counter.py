"""Count what some code asks of a device."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
INDEXING = (aten.index, aten.index_put, aten.index_put_)
# The size of the result, or the result itself, is needed on the host.
HOST_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount)


class OpCounter(TorchDispatchMode):
    """Counts operations on `device`, the times that the host waits for it, and exchanges between ranks."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch imports its compiler, which takes seconds."""
        return False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.operations: Counter[str] = Counter()
        self.waits = self.exchanges = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.overloadpacket
        tensors = [x for each in (*args, result) for x in (each if isinstance(each, list | tuple) else [each])]
        here = {x.device.type == self.device.type for x in tensors if isinstance(x, Tensor)}
        if "c10d" in func.namespace:
            self.exchanges += 1
        elif name is aten.lift_fresh:  # torch.tensor(data), whose copy from the host is not dispatched
            self.waits += here == {True} and self.device.type != "cpu"
        elif True in here and not func.is_view and name not in ALLOCATIONS:
            self.operations[name.__name__] += 1
            crossing = name in COPIES and len(here) == 2
            blocking = crossing and not (kwargs.get("non_blocking") or any(args[2:]))
            masked = name in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
            self.waits += name in HOST_READS or masked or blocking
        return result
