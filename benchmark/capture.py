"""Two stand-ins for CUDA graph capture that need no GPU."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpu_buffers.run import RunError
from gpu_buffers.run.execution import WARM_UP_CALLS

aten = torch.ops.aten


class CaptureError(RunError):
    """Code that a CUDA graph would refuse, or would replay wrongly."""


class DeviceOnly(TorchDispatchMode):
    """Rejects CPU operands, which the `meta` device lets through and a captured graph would freeze."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            raise RuntimeError(f"{func} has an operand on the CPU")
        if func is aten._local_scalar_dense.default:
            raise RuntimeError("a tensor's value is needed in Python")
        if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            if masked:
                raise RuntimeError("indexing with a boolean mask reads the mask on the host")
        return func(*args, **(kwargs or {}))


class NoHostData(torch.overrides.TorchFunctionMode):
    """Rejects `torch.tensor(data, device=...)`: a copy from the host, which `meta` skips before any dispatch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            raise RuntimeError(f"torch.{func.__name__} copies from the host")
        return func(*args, **(kwargs or {}))


def call_on_meta(function: Callable[[], Any], name: str) -> Any:
    """Call a closure whose tensors are on `meta`, where any read by the host raises."""
    try:
        with NoHostData(), DeviceOnly():
            return function()
    except (RuntimeError, NotImplementedError, TypeError) as error:
        libraries = (Path(torch.__file__).parent, Path(__file__).parent)
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(Path(f.filename).is_relative_to(folder) for folder in libraries)]
        place = f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        raise CaptureError(
            f"{name} reads from the device or uses a CPU tensor ({str(error).splitlines()[0]}).{place}\n"
            "Replace .item(), `if tensor` and boolean indexing by torch.where, and create tensors on the device: "
            "constants once, during set-up."
        ) from error


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # The same memory under the shape that it has now: a later squeeze_() must not change this record.
        self.operations.append((func, *tree_map_only(Tensor, lambda x: x.data, (args, kwargs or {}, result))))
        return result


class Replayed:
    """A CUDA graph's behaviour on the CPU: after warm-up, one call's operations are recorded and then repeated.

    The closure's Python never runs again, and each replay writes to the memory of the recorded call.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.calls = 0
        self.recorder = Recorder()

    def __call__(self) -> Any:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            return self.function()
        if self.calls == WARM_UP_CALLS + 1:
            with self.recorder:
                self.outputs = self.function()
            return self.outputs
        with torch.no_grad():
            for func, args, kwargs, recorded in self.recorder.operations:
                if func.is_view or torch.Tag.inplace_view in func.tags:
                    continue  # the recorded view still looks at the right memory
                for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return self.outputs


def identical(a: Any, b: Any) -> bool:
    """Bit-for-bit equality of nested tensors and numbers. NaN equals NaN."""
    left, right = tree_leaves(a), tree_leaves(b)
    return len(left) == len(right) and all(
        x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all()) if isinstance(x, Tensor) else x == y
        for x, y in zip(left, right, strict=True)
    )
